"""Two habits of transformers' models that a prepared model must do without."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def drop_hub_kernels(model: nn.Module) -> None:
    """Give layers their own code back, where `from_pretrained` has turned on the Hub's kernels.

    Those cannot take split tensors. And each `train()` or `eval()` would choose them anew, which
    discards what has since been wrapped around a layer's forward.
    """
    module: Any
    for module in model.modules():
        if hasattr(type(module), "use_kernels") and module.use_kernels:
            module.use_kernels = False


@contextmanager
def assuming_unpacked_rows() -> Iterator[None]:
    """Skip the search for packed sequences, which makes the host wait for the device.

    transformers makes it only when there is no key-value cache.
    """
    masking: Any = sys.modules.get("transformers.masking_utils")
    if (search := getattr(masking, "find_packed_sequence_indices", None)) is None:
        yield
        return
    masking.find_packed_sequence_indices = lambda *_, **__: None
    try:
        yield
    finally:
        masking.find_packed_sequence_indices = search


def without_cache(generate: Any) -> Any:
    """A key-value cache cannot span pipeline stages, so each token runs the whole sequence."""
    return functools.wraps(generate)(functools.partial(generate, use_cache=False))
