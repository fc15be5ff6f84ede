"""Optimizer offload: step state that is on the CPU or a disk, a bounded portion at a time."""

from __future__ import annotations

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, optim

from isotrain.parallel.data.offload_buffers import OffloadBuffer

# The elements that are stepped together. A power of two, so that vector kernels meet the same
# remainder as they do in a full tensor, and round alike.
PORTION = 1 << 22

# A flat tensor, and the span of it to step; None for a parameter that is stepped as it is.
_Span = tuple[Tensor, slice | None]


class Offload:
    def __init__(self, optimizer: optim.Optimizer, buffer: OffloadBuffer) -> None:
        self._optimizer, self._buffer = optimizer, buffer
        self._homes: dict[tuple[int, str, int, torch.dtype], Tensor] = {}

    def home(self, parameter: Tensor, key: str, count: int, dtype: torch.dtype) -> Tensor:
        """The place of one entry of a parameter's state. Loading a state uses it again."""
        name = id(parameter), key, count, dtype
        if name not in self._homes:
            self._homes[name] = self._buffer.allocate(count, dtype)
        return self._homes[name]

    def step(self, hooked_step: Callable[..., Any], originals: Mapping[Tensor, Tensor]) -> None:
        """Step the optimizer, which holds the flat proxies in `originals`.

        The portions run as the closure of one call, so that the user's step hooks run once. That
        call then finds no gradient left.
        """
        optimizer = self._optimizer
        groups, state = optimizer.param_groups, optimizer.state
        loose = {p: p.grad for g in groups for p in g["params"] if p not in originals}

        def in_portions() -> None:
            try:
                with torch.no_grad():
                    for group in groups:
                        self._step_group(group, state, originals)
            finally:
                optimizer.param_groups, optimizer.state = groups, state
                self._buffer.settle()
            for group in groups:
                for tensor in group["params"]:
                    tensor.grad = None

        hooked_step(in_portions)
        for parameter, gradient in loose.items():
            parameter.grad = gradient

    def _step_group(
        self, group: dict[str, Any], state: Any, originals: Mapping[Tensor, Tensor]
    ) -> None:
        optimizer = self._optimizer
        # Every span of a tensor starts from the counts that the tensor had before this step.
        before = {tensor: dict(state.get(tensor, {})) for tensor in group["params"]}
        for portion in _portions(group["params"], originals):
            optimizer.state = defaultdict(dict)
            pieces = [self._fetch(tensor, span, before[tensor]) for tensor, span in portion]
            optimizer.param_groups = [{**group, "params": pieces}]
            inspect.unwrap(type(optimizer).step)(optimizer)
            for (tensor, span), unsharded in zip(portion, pieces, strict=True):
                for key, value in optimizer.state.pop(unsharded, {}).items():
                    if span is not None and _has_elements(value):
                        home = self.home(originals[tensor], key, len(tensor), value.dtype)
                        self._buffer.write(home[span], value)
                        value = home
                    state[tensor][key] = value

    def _fetch(self, tensor: Tensor, span: slice | None, entries: dict[str, Any]) -> Tensor:
        unsharded = tensor
        if span is not None:
            assert tensor.grad is not None
            unsharded = tensor[span]
            unsharded.grad = tensor.grad[span]
            entries = {
                key: self._buffer.read(value[span])
                if _has_elements(value)
                else copy.deepcopy(value)
                for key, value in entries.items()
            }
        self._optimizer.state[unsharded] = entries
        return unsharded


def _has_elements(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 1


def _portions(tensors: list[Tensor], flat: Mapping[Tensor, Tensor]) -> Iterator[list[_Span]]:
    portion: list[_Span] = []
    room = PORTION
    for tensor in (tensor for tensor in tensors if tensor.grad is not None):
        if tensor not in flat:
            portion.append((tensor, None))
            continue
        # A rank that holds no element of a parameter still counts its steps.
        for start in range(0, max(len(tensor), 1), PORTION):
            count = min(len(tensor) - start, PORTION)
            if count > room:
                yield portion
                portion, room = [], PORTION
            portion.append((tensor, slice(start, start + count)))
            room -= count
    if portion:
        yield portion
