"""Compile operations on split tensors as what their rules do with this rank's parts."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks

from isotrain.parallel.tensor.placed import Placed, local_of, wrap
from isotrain.parallel.tensor.placement import Axes, Placement, local_shape
from isotrain.parallel.tensor.redistribute import redistribute, sliced
from isotrain.parallel.tensor.submesh import NotLocalError, SubMesh
from isotrain.torch_internals import (
    TorchDispatchMode,
    draws_random_numbers,
    fake_tensors,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
    version,
    without_dispatch_modes,
    without_modes,
)

# The arguments of `redistribute` after the grid and the tensor.
_Route = tuple[Placement, Placement, Axes, Axes]
_INPUTS = (Tensor, torch.nn.Parameter, Placed)


def home_of(value: Any) -> tuple[SubMesh, Placement] | None:
    return (value.submesh, value.placement) if isinstance(value, Placed) else None


def returns_tensors(node: fx.Node) -> bool:
    return all(isinstance(x, Tensor) for x in _listed(node.meta.get("example_value")))


def local_run(
    module: fx.GraphModule, nodes: Sequence[fx.Node], values: dict[fx.Node, Any]
) -> tuple[int, bool]:
    """How many of `nodes`, from the first, can be compiled, and whether those compute anything."""
    interpreter, tracer = fx.Interpreter(module), _LocalTracer()
    computes = False
    with _on_blanks(), _OperatorCheck() as operators:  # type: ignore[no-untyped-call]
        for count, node in enumerate(nodes):
            given = [source for source in node.all_input_nodes if source not in interpreter.env]
            known = all(type(x) in _INPUTS for source in given for x in _listed(values[source]))
            # What returns no tensor may be a switch, as of autocast, and must not be thrown here.
            if node.op == "get_attr" or not known or not returns_tensors(node):
                return count, computes
            try:
                for source in given:
                    interpreter.env[source] = tree_map_only(Tensor, tracer.blank, values[source])
                operators.computed = False
                interpreter.env[node] = interpreter.run_node(node)
            except Exception:
                # Whatever else needs data fails in its own way. A real fault comes up when it runs.
                return count, computes
            # A change to an input must reach the tensors that stand for views of it.
            if tracer.has_changed_inputs():
                return count, computes
            computes |= operators.computed
    return len(nodes), computes


class CompiledSegment:
    """A compiled function of tensors that `local_run` has allowed, for inputs like `examples`."""

    def __init__(
        self, function: Callable[..., Sequence[Any]], examples: Sequence[Any], backend: Any
    ) -> None:
        tensors, nesting = tree_flatten(tuple(examples))
        self._function, self._expected = function, _describe(tensors)
        with _on_blanks():
            tracer = _LocalTracer()
            blanks = [*map(tracer.blank, tensors)]
            results, self._nesting = tree_flatten(function(*tree_unflatten(blanks, nesting)))
        self._submesh, self._moves = tracer.submesh, tracer.moves
        self._results = [
            (x.placement, _alias(x, blanks + results[:index])) if isinstance(x, Placed) else None
            for index, x in enumerate(results)
        ]
        homes = [*map(home_of, tensors)]

        def on_parts(*parts: Tensor) -> tuple[Tensor, ...]:
            tracer = _LocalTracer(moved=parts[len(homes) :])
            given = [tracer.enter(part, home) for part, home in zip(parts, homes, strict=False)]
            return tuple(map(local_of, tree_leaves(function(*tree_unflatten(given, nesting)))))

        self._compiled = _compile_as_a_whole(on_parts, len(homes) + len(self._moves), backend)

    def __call__(self, *inputs: Any) -> Any:
        with without_modes():
            tensors = [x for value in inputs for x in _listed(value)]
            if _describe(tensors) != self._expected:  # A size that depends on the data.
                return self._function(*inputs)
            parts = [*map(local_of, tensors)]
            parts += [
                redistribute(submesh, parts[index], *route) for submesh, index, route in self._moves
            ]
            for local, result in zip(self._compiled(*parts), self._results, strict=True):
                tensors.append(local if result is None else self._placed(local, *result, tensors))
            return tree_unflatten(tensors[len(self._expected) :], self._nesting)

    def _placed(
        self, local: Tensor, placement: Placement, alias: int | None, earlier: list[Any]
    ) -> Tensor:
        assert self._submesh is not None, "a split result comes from a split input"
        if alias is None:
            return wrap(self._submesh, local, placement)
        view: Tensor = earlier[alias].view_of(local, placement)
        return view


class _LocalTracer:
    """Places a segment's inputs on a grid that cannot communicate.

    An input may still move, as a norm's weight does to have its gradient summed: that is noted in
    `moves` and done ahead of the segment, which gets the results as `moved`.
    """

    def __init__(self, moved: Sequence[Tensor] | None = None) -> None:
        self.submesh: SubMesh | None = None
        self.moves: list[tuple[SubMesh, int, _Route]] = []
        self._moved = None if moved is None else iter(moved)
        self._traced_submesh: SubMesh | None = None
        self._parts: list[Tensor] = []
        self._versions: list[int] = []

    def blank(self, tensor: Tensor) -> Tensor:
        """An input like `tensor`, without its data."""
        real = tensor.stored if isinstance(tensor, Placed) else tensor
        with torch.inference_mode(False):
            part = torch.empty_strided(
                real.shape, real.stride(), dtype=real.dtype, device=real.device
            ).requires_grad_(tensor.requires_grad)
        self._versions.append(version(part))
        return self.enter(part, home_of(tensor))

    def enter(self, part: Tensor, home: tuple[SubMesh, Placement] | None) -> Tensor:
        """The input of which this rank holds `part`."""
        if home is None:
            self._parts.append(part)
            return part
        if self._traced_submesh is None:
            self.submesh, self._traced_submesh = home[0], copy.copy(home[0])
            self._traced_submesh.traced_redistribute = self._move
        placed = wrap(self._traced_submesh, part, home[1])
        self._parts.append(placed.stored)
        return placed

    def has_changed_inputs(self) -> bool:
        return [*map(version, self._parts)] != self._versions

    def _move(self, local: Tensor, *route: Any) -> Tensor:
        assert self.submesh is not None
        source, target, summed, _ = route
        tracked = local.requires_grad and torch.is_grad_enabled()
        if not tracked and not summed and set(source.shards) <= set(target.shards):
            return sliced(local, source, target, self.submesh.rank)
        if self._moved is not None:
            return next(self._moved)
        index = next((index for index, part in enumerate(self._parts) if part is local), None)
        if index is None or tracked != local.requires_grad:
            raise NotLocalError
        self.moves.append((self.submesh, index, route))
        return local.new_empty(local_shape(target, self.submesh.rank)).requires_grad_(tracked)


class _OperatorCheck(TorchDispatchMode):
    """Tells computation from views, and refuses random numbers, on which ranks must agree."""

    computed = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if draws_random_numbers(func, args, kwargs or {}):
            raise NotLocalError
        result = func(*args, **(kwargs or {}))
        # Rules work out shapes on the meta device.
        is_data = any(isinstance(x, Tensor) and not x.is_meta for x in _listed(result))
        self.computed |= is_data and not func.is_view
        return result


@contextmanager
def _on_blanks() -> Iterator[None]:
    """Inside, nothing is computed, and recomputation does not count what is saved."""
    with (
        without_modes(),
        without_dispatch_modes(),
        saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        fake_tensors(),
    ):
        yield


def _compile_as_a_whole(function: Callable[..., Any], arguments: int, backend: Any) -> Any:
    """Compile the operators that `function` runs, without reading its Python."""
    # Each graph has its own code object, and so its own limit on recompiling.
    graph = fx.Graph()
    inputs = tuple(graph.placeholder(f"part_{number}") for number in range(arguments))
    graph.output(graph.call_function(torch.compiler.allow_in_graph(function), inputs))
    options = {} if backend is None else {"backend": backend}
    return torch.compile(fx.GraphModule({}, graph).forward, dynamic=False, **options)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else (value,)


def _describe(tensors: Sequence[Tensor]) -> list[Hashable]:
    return [x.placement if isinstance(x, Placed) else x.shape for x in tensors]


def _alias(tensor: Placed, others: Sequence[Tensor]) -> int | None:
    """The first of `others` that would share memory with `tensor` in one process."""
    return next((index for index, other in enumerate(others) if tensor.is_alias_of(other)), None)
