"""Which weights each tensor of an export comes from, found by a dry run that holds no data."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isotrain.torch_internals import tree_leaves

Rewrite = Callable[[dict[str, Tensor]], dict[str, Tensor]]


def stand_ins(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {n: torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in tensors.items()}


def dry_run(
    rewrite: Rewrite, tensors: Mapping[str, Tensor]
) -> dict[str, tuple[Tensor, tuple[str, ...], bool]]:
    """For each result of `rewrite`: a stand-in, its sources' names, and whether it is computed."""
    inputs = stand_ins(tensors)
    with _Tracer(inputs) as tracer:
        outputs = rewrite(dict(inputs))
    given = {id(tensor) for tensor in inputs.values()}
    return {
        name: (tensor, tuple(sorted(tracer.sources(tensor))), id(tensor) not in given)
        for name, tensor in outputs.items()
    }


class _Tracer(TorchFunctionMode):
    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        super().__init__()
        # Holding each tensor keeps its id from being used again.
        self._seen = {id(tensor): (tensor, {name}) for name, tensor in inputs.items()}

    def sources(self, value: object) -> set[str]:
        return self._seen[id(value)][1] if id(value) in self._seen else set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        sources = set().union(*map(self.sources, tree_leaves((args, kwargs))))
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                self._seen[id(leaf)] = leaf, sources
        return result
