"""Hugging Face Hub names, resolved to folders of the local cache."""

import re
from pathlib import Path

from isotrain.errors import InputError
from isotrain.formats import side_files

_NAME = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
_WEIGHTS = (
    ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    ("ndarray-cache.json", "tensor-cache.json", "params_shard_*.bin", "mlc-chat-config.json"),
)


def is_hub_name(text: str) -> bool:
    """True for `owner/name[@revision]`, unless `owner` is a folder here and so it is a typo."""
    return "/" in text and bool(_NAME.fullmatch(text)) and not Path(text.split("/")[0]).exists()


def download(name: str) -> Path:
    """Fetches one kind of weights, the config and the tokenizer, unless they are cached."""
    for weights in _WEIGHTS:
        folder = _fetch(name, [*weights, *side_files.PATTERNS])
        if any(any(folder.glob(pattern)) for pattern in weights):
            return folder
    raise InputError(f"{name} on the Hub has no safetensors, PyTorch or MLC weights.")


def download_side_files(name: str) -> Path:
    return _fetch(name, list(side_files.PATTERNS))


def _fetch(name: str, patterns: list[str]) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise InputError(
            f"{name} does not exist. If it is a Hub name: pip install 'isotrain[hub]'."
        ) from None
    repo, _, revision = name.partition("@")
    try:
        folder = huggingface_hub.snapshot_download(
            repo, revision=revision or None, allow_patterns=patterns, ignore_patterns=["*/*"]
        )
    except Exception as error:  # Its HTTP client's errors share no narrower base.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} does not exist here, nor did the Hub give it: {reason}") from None
    return Path(str(folder))
