"""Trade compute for memory: run a block's forward again in the backward pass."""

from __future__ import annotations

import random
import types
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from isotrain.parallel.attributes import attribute_tables, copied, rewound
from isotrain.parallel.intercept import Forward, intercept, swapped
from isotrain.rng import generators
from isotrain.sharding.wrapper import operation_name
from isotrain.torch_internals import own_buffers, without_dispatch_modes

# Selective recomputation keeps the products with weights, which cost most to make again.
_KEPT = [
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    torch.ops.aten.convolution.default,
]
# torch's checkpoint restores only its own generators.
_HOST_GENERATORS = [np.random, random]


def recompute(block: nn.Module, mode: str) -> None:
    tables = attribute_tables(block.modules())
    buffer_tables = [own_buffers(module) for module in block.modules()]
    options: dict[str, Any] = {}
    if mode == "selective":
        options["context_fn"] = _selective_contexts

    def around(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        buffers = [(t, name) for t in buffer_tables for name, x in t.items() if x is not None]
        values = [table[name].clone() for table, name in buffers]
        attributes = [table.copy() for table in tables]
        draws = generators.get_states(_HOST_GENERATORS)
        # The checkpoint holds the tensors among `args` itself, where saved-tensor hooks see them.
        count, has_run = len(args), False
        others = copied([None if isinstance(x, torch.Tensor) else x for x in args])
        keywords = copied(kwargs)

        def run(*given: Any) -> Any:
            nonlocal has_run
            if not has_run:
                has_run = True
                return forward(*given[:count], **kwargs)
            # The second run starts from what the first found, and changes only copies.
            pairs = zip(given, copied(others), strict=False)
            # Selective recomputation expects the operations of the first run, and no others.
            with without_dispatch_modes():
                copies = [value.clone() for value in values]
            with (
                rewound(tables, attributes),
                swapped(buffers, copies),
                generators.forked(_HOST_GENERATORS),
            ):
                generators.set_states(_HOST_GENERATORS, draws)
                again = [x if isinstance(x, torch.Tensor) else other for x, other in pairs]
                return forward(*again, **copied(keywords))

        # Keyword tensors go along unused, so that checkpoint finds their device's generator.
        extra = [value for value in kwargs.values() if isinstance(value, torch.Tensor)]
        return checkpoint(run, *args, *extra, use_reentrant=False, **options)

    intercept(block, around)


def _selective_contexts() -> tuple[_Adapted, _Adapted]:
    """torch's modes that keep products and hand them out, for blocks that change some in place.

    torch refuses such a product, or misses the change if it came by way of `matmul`'s reshaping.
    """
    keeping, recalling = create_selective_checkpoint_contexts(_KEPT)
    intact: set[int] = set()

    def keep(mode: Any, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = type(mode).__torch_dispatch__(mode, func, kinds, args, kwargs)
        if func in _KEPT:
            intact.update(_addresses(result))
        elif operation_name(func).endswith("_") or "out" in (kwargs or ()):
            intact.difference_update(_addresses(result))
        return result

    def recall(mode: Any, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _KEPT:
            return type(mode).__torch_dispatch__(mode, func, kinds, args, kwargs)
        # It also raises for a product that an earlier backward pass has used up.
        with suppress(RuntimeError):
            result = type(mode).__torch_dispatch__(mode, func, kinds, args, kwargs)
            if intact.issuperset(_addresses(result)):
                return result
        return func(*args, **(kwargs or {}))

    return _Adapted(keeping, keep), _Adapted(recalling, recall)


def _addresses(result: Any) -> list[int]:
    dense = type(result) is torch.Tensor and result.layout == torch.strided
    return [result.untyped_storage().data_ptr()] if dense else []


class _Adapted:
    """A mode with another handler. Not a subclass: higher-order operations go by a mode's class."""

    def __init__(self, mode: Any, handler: Forward) -> None:
        self._mode, self._handler = mode, handler

    def __enter__(self) -> None:
        self._mode.__torch_dispatch__ = types.MethodType(self._handler, self._mode)
        self._mode.__enter__()

    def __exit__(self, *error: object) -> None:
        self._mode.__exit__(*error)
        del self._mode.__torch_dispatch__
