"""The zoo's usual sizes, by name."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.errors import InputError, suggest
from isotrain.models.language import BERT, GPT, MoEGPT, TextEmbedding
from isotrain.models.vision import Mixer, Patches, ViT, WideNet

# The "nano" sizes are for tests and trials: they run in milliseconds.
_NANO_TEXT: dict[str, Any] = {"vocab_size": 67, "context": 32, "width": 32, "depth": 4}
_NANO_IMAGE: dict[str, Any] = {"image_size": 8, "patch_size": 2, "channels": 1, "classes": 10}

PRESETS: Mapping[str, Callable[..., nn.Module]] = MappingProxyType(
    {
        "gpt2-nano": partial(GPT, **_NANO_TEXT, heads=4),
        "gpt2-small": partial(GPT, width=768, depth=12, heads=12),
        "gpt2-medium": partial(GPT, width=1024, depth=24, heads=16),
        "gpt2-large": partial(GPT, width=1280, depth=36, heads=20),
        "gpt2-xl": partial(GPT, width=1600, depth=48, heads=25),
        "gpt2-8b": partial(GPT, width=3072, depth=72, heads=24),
        "gpt3": partial(GPT, context=2048, width=12288, depth=96, heads=96),
        "moe-nano": partial(MoEGPT, **_NANO_TEXT, heads=4, experts=4),
        "moe-small": partial(MoEGPT, width=768, depth=12, heads=12, experts=8),
        "moe-medium": partial(MoEGPT, width=1024, depth=24, heads=16, experts=16),
        "bert-nano": partial(BERT, **_NANO_TEXT, heads=4),
        "bert-tiny": partial(BERT, width=128, depth=2, heads=2),
        "bert-base": partial(BERT, width=768, depth=12, heads=12),
        "bert-large": partial(BERT, width=1024, depth=24, heads=16),
        "vit-nano": partial(ViT, **_NANO_IMAGE, width=32, depth=4, heads=4),
        "vit-tiny": partial(ViT, width=192, depth=12, heads=3),
        "vit-small": partial(ViT, width=384, depth=12, heads=6),
        "vit-base": partial(ViT, width=768, depth=12, heads=12),
        "vit-large": partial(ViT, width=1024, depth=24, heads=16),
        "vit-huge": partial(ViT, patch_size=14, width=1280, depth=32, heads=16),
        "mixer-nano": partial(Mixer, **_NANO_IMAGE, width=32, depth=4),
        "mixer-small": partial(Mixer, width=512, depth=8),
        "mixer-base": partial(Mixer, width=768, depth=12),
        "mixer-large": partial(Mixer, width=1024, depth=24),
        "widenet-nano": partial(WideNet, **_NANO_IMAGE, width=32, depth=4, heads=4, hidden=64),
        "widenet-base": partial(WideNet, width=768, depth=12, heads=12),
        "widenet-large": partial(WideNet, width=1024, depth=24, heads=16),
    }
)


def build(name: str, **overrides: Any) -> nn.Module:
    """A model of the zoo in one of its usual sizes, with random weights.

    Args:
        name: A key of `PRESETS`, such as `gpt2-small`.
        **overrides: Arguments of the model's class.

    Examples:
        >>> model = build("gpt2-nano", dropout=0.1)
    """
    if name not in PRESETS:
        raise InputError(f"There is no model named {name!r}. {suggest(name, PRESETS)}")
    return PRESETS[name](**overrides)


def example_batch(model: nn.Module, rows: int, length: int | None = None) -> dict[str, Tensor]:
    """Random keyword arguments for a model of the zoo, with labels.

    Args:
        model: The model.
        rows: The batch size.
        length: The tokens in a row of text. By default the model's context.

    Examples:
        >>> example_batch(build("gpt2-nano"), rows=8)["input_ids"].shape
        torch.Size([8, 32])
    """
    first, weight = next(model.children(), None), next(model.parameters())
    if isinstance(first, TextEmbedding):
        shape = (rows, length or first.positions.num_embeddings)
        tokens = torch.randint(first.tokens.num_embeddings, shape, device=weight.device)
        return {"input_ids": tokens, "labels": tokens.clone()}
    if isinstance(model, ViT | Mixer | WideNet) and isinstance(first, Patches):
        images = torch.randn(rows, *first.image_shape, dtype=weight.dtype, device=weight.device)
        labels = torch.randint(model.head.out_features, (rows,), device=weight.device)
        return {"pixel_values": images, "labels": labels}
    raise InputError(f"example_batch knows the zoo's models only, not {type(model).__name__}.")
