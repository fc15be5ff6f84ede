"""`mlc-chat-config.json`, made from a Hugging Face model's config and tokenizer files."""

from pathlib import Path
from typing import Any

from isotrain.formats.mlc.models import Model
from isotrain.formats.side_files import side_json

CHAT_CONFIG_FILE = "mlc-chat-config.json"

_TOKENIZER_FILES = (
    "tokenizer.model",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "tokenizer_config.json",
)
_PREFILL_TOKENS = 2048

# The token that marks a kind of chat -> MLC's name for it, how a turn begins, and what follows
# the role's name. The mark also ends a turn, with a suffix.
_CHATS = {
    "<|im_end|>": ("chatml", "<|im_start|>", "\n", "\n"),
    "<|eot_id|>": ("llama-3", "<|start_header_id|>", "<|end_header_id|>\n\n", ""),
}


def chat_config(
    model_type: str, model: Model, scheme: str, files: dict[str, Path | bytes], notes: list[str]
) -> dict[str, Any]:
    settings = side_json(files, "config.json") | side_json(files, "generation_config.json")
    settings = {key: value for key, value in settings.items() if value is not None}
    prefill = min(model.context_window_size, _PREFILL_TOKENS)
    tokenizer_files = [name for name in _TOKENIZER_FILES if name in files]
    if not {"tokenizer.json", "tokenizer.model"} & files.keys():
        notes.append("MLC will need a tokenizer.json, which the source lacks. See --config-from.")
    tokenizer = side_json(files, "tokenizer.json")
    tokens = ("pad_token_id", "bos_token_id", "eos_token_id")
    return {
        "version": "0.1.0",
        "model_type": model_type,
        "quantization": scheme,
        "model_config": model.model_dump()
        | {"prefill_chunk_size": prefill, "tensor_parallel_shards": 1, "max_batch_size": 1},
        "vocab_size": model.vocab_size,
        "context_window_size": model.context_window_size,
        "sliding_window_size": -1,
        "prefill_chunk_size": prefill,
        "attention_sink_size": -1,
        "tensor_parallel_shards": 1,
        "pipeline_parallel_stages": 1,
        "temperature": settings.get("temperature", 1.0),
        "top_p": settings.get("top_p", 1.0),
        "repetition_penalty": settings.get("repetition_penalty", 1.0),
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "tokenizer_files": tokenizer_files,
        "tokenizer_info": _tokenizer_info(tokenizer),
        "conv_template": _conversation(settings, tokenizer, files, notes),
        **{key: settings[key] for key in tokens if key in settings},
    }


def _steps(stage: Any, key: str) -> list[dict[str, Any]]:
    """The steps of one stage of a tokenizer, whether or not it is a sequence."""
    steps = stage.get(key, [stage]) if isinstance(stage, dict) else []
    return [step for step in steps if isinstance(step, dict)]


def _tokenizer_info(tokenizer: dict[str, Any]) -> dict[str, Any]:
    decoders = _steps(tokenizer.get("decoder"), "decoders")
    normalizers = _steps(tokenizer.get("normalizer"), "normalizers")
    byte_level = any(step.get("type") == "ByteLevel" for step in decoders)
    return {
        "token_postproc_method": "byte_level" if byte_level else "byte_fallback",
        "prepend_space_in_encode": {"type": "Prepend", "prepend": "▁"} in normalizers,
        "strip_space_in_decode": {"type": "Strip", "content": " ", "start": 1, "stop": 0}
        in decoders,
    }


def _conversation(
    settings: dict[str, Any],
    tokenizer: dict[str, Any],
    files: dict[str, Path | bytes],
    notes: list[str],
) -> dict[str, Any]:
    """Plain completion, unless the model's chat template is of a known kind."""
    stops = settings.get("eos_token_id")
    stops = [] if stops is None else stops if isinstance(stops, list) else [stops]
    starts = [
        step["special_tokens"][marker["SpecialToken"]["id"]]["ids"]
        for step in _steps(tokenizer.get("post_processor"), "processors")
        for marker in step.get("single", [])[:1]
        if "SpecialToken" in marker
    ]
    conversation = {
        "name": "LM",
        "system_template": "{system_message}",
        "system_message": "",
        "system_prefix_token_ids": starts[0] if starts else None,
        "add_role_after_system_message": True,
        "roles": {"user": "", "assistant": ""},
        "messages": [],
        "seps": [""],
        "role_content_sep": "",
        "role_empty_sep": "",
        "stop_str": [],
        "stop_token_ids": stops,
    }
    source = files.get("chat_template.jinja", b"")
    template = (source if isinstance(source, bytes) else source.read_bytes()).decode(
        errors="ignore"
    )
    template = template or str(side_json(files, "tokenizer_config.json").get("chat_template") or "")
    for mark, (name, opening, after_role, suffix) in _CHATS.items():
        if mark in template:
            return conversation | {
                "name": name,
                "system_template": f"{opening}system{after_role}{{system_message}}{mark}{suffix}",
                "system_message": "You are a helpful assistant.",
                "roles": {role: opening + role for role in ("user", "assistant")},
                "seps": [mark + suffix],
                "role_content_sep": after_role,
                "role_empty_sep": after_role,
                "stop_str": [mark],
            }
    if template:
        notes.append(
            f"The chat template is neither ChatML nor Llama 3, so {CHAT_CONFIG_FILE} is set for "
            "plain completion. Edit its conv_template to chat."
        )
    return conversation
