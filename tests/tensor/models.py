"""Tiny models of real families, in float64, and batches for them."""

import torch
import transformers

from isotrain import models

WORDS = 67
_TEXT = {
    "vocab_size": WORDS,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 32,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {**_TEXT, "num_key_value_heads": 2}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_GPT2 = {"n_inner": 40, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_IMAGE = {"image_size": 8, "patch_size": 4, "num_channels": 1, "num_labels": 5}

FAMILIES = {
    "llama": ("CausalLM", {**_GROUPED, "tie_word_embeddings": True}),
    "gpt2": ("CausalLM", {**_TEXT, **_GPT2}),
    "bert": ("MaskedLM", {**_TEXT, **_NO_DROPOUT}),
    "vit": ("ImageClassification", {**_TEXT, **_NO_DROPOUT, **_IMAGE}),
    "mixtral": (
        "CausalLM",
        {**_GROUPED, "num_local_experts": 4, "experts_implementation": "eager"},
    ),
}
_T5 = {"d_model": 24, "d_kv": 6, "d_ff": 40, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
# Between them: fused projections in three orders, a single key head, norms over all heads, biased
# attention, and an encoder with a decoder.
OTHERS = {
    "phi3": ("CausalLM", _GROUPED),
    "bloom": ("CausalLM", _TEXT),
    "falcon": ("CausalLM", _TEXT),
    "olmo2": ("CausalLM", _GROUPED),
    "t5": ("Seq2SeqLM", {**_T5, "vocab_size": WORDS, "decoder_start_token_id": 0}),
}


def build(name, **changes):
    """A preset of the zoo, or one of transformers' families."""
    torch.manual_seed(0)
    if name in models.PRESETS:
        return models.build(name, **{"depth": 2, **changes}).double()
    task, settings = (FAMILIES | OTHERS)[name]
    config = transformers.AutoConfig.for_model(name, **{**settings, **changes})
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config).double()
    with torch.no_grad():  # A bias of zero would hide one that is added twice.
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.05)
    return model


def batch_for(model, rows=4, length=11, padded=False):
    """On the model's device."""
    if not hasattr(model, "config"):
        return models.example_batch(model, rows, length)
    return {name: x.to(model.device) for name, x in _drawn(model, rows, length, padded).items()}


def _drawn(model, rows, length, padded):
    if model.main_input_name == "pixel_values":
        images = torch.randn(rows, 1, 8, 8, dtype=model.dtype)
        return {"pixel_values": images, "labels": torch.randint(5, (rows,))}
    tokens = torch.randint(WORDS, (rows, length))
    if not padded:
        return {"input_ids": tokens, "labels": tokens}
    mask = torch.arange(length) < torch.randint(2, length, (rows, 1))
    labels = tokens.where(mask, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}
