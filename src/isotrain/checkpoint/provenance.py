"""Which weights each tensor of an export comes from, found by a dry run that holds no data."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isotrain.torch_internals import TorchDispatchMode, tree_leaves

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


def makings(rewrite: Rewrite, tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
    """How each result of `rewrite` is cut from `tensors`, as `formats.published` reads it.

    None if `rewrite` does more than rearrange.
    """
    inputs = stand_ins(tensors)
    with _Recorder(inputs) as recorder:
        outputs = rewrite(dict(inputs))
    found = {name: recorder.making(tensor) for name, tensor in outputs.items()}
    return found if all(found.values()) else None


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._seen: dict[int, tuple[Tensor, Any]] = {id(t): (t, name) for name, t in inputs.items()}

    def making(self, tensor: Tensor) -> Any:
        return self._seen.get(id(tensor), (None, None))[1]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if (name := func.overloadpacket.__name__).endswith("_"):
            self._seen.clear()  # A change in place reaches views that are not followed.
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        sources = [self.making(leaf) for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        steps = _steps(name, args, sources, results) if all(sources) else []
        for tensor, step in itertools.zip_longest(results, steps):
            self._seen[id(tensor)] = tensor, step
        return result


def _steps(name: str, args: tuple[Any, ...], sources: list[Any], results: list[Tensor]) -> Any:
    """The making of each result of an aten operation, or nothing if it computes."""
    match name, args[1:]:
        case "clone" | "detach" | "alias", _:
            return sources
        case "view" | "_unsafe_view" | "squeeze" | "unsqueeze", () | (int() | list(),):
            return [["reshape", sources[0], list(results[0].shape)]]
        case "permute", (axes,):
            return [["transpose", sources[0], list(axes)]]
        case "transpose" | "t", swapped:
            axes, (a, b) = list(range(args[0].ndim)), swapped or (0, -1)
            axes[a], axes[b] = axes[b], axes[a]
            return [["transpose", sources[0], axes]]
        case "split" | "split_with_sizes", (_, *given):
            axis = given[0] if given else 0
            sizes = [part.shape[axis] for part in results]
            starts = itertools.accumulate(sizes, initial=0)
            return [
                ["narrow", sources[0], axis, *span] for span in zip(starts, sizes, strict=False)
            ]
        case "slice", (axis, start, stop):
            span = range(args[0].shape[axis])[start:stop]
            return [["narrow", sources[0], axis, span.start, len(span)]]
        case "select", (axis, index):
            row = ["narrow", sources[0], axis, index % args[0].shape[axis], 1]
            return [["reshape", row, list(results[0].shape)]]
        case "unbind", given:
            rows = (["narrow", sources[0], *(given or [0]), i, 1] for i in range(len(results)))
            return [["reshape", row, list(results[0].shape)] for row in rows]
        case "cat", given:
            return [["join", sources, *(given or [0])]]
        case "stack", given:
            shape = list(args[0][0].unsqueeze(*(given or [0])).shape)
            return [["join", [["reshape", each, shape] for each in sources], *(given or [0])]]
    return []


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
