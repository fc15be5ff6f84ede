"""Run a block's graph as compiled segments, between operations that stay eager.

The compiler traces the block as one process would run it, with split tensors taken as whole. What
communicates, draws random numbers or multiplies by a weight then runs as it does uncompiled, and
so in the same order on every rank, whatever each rank's compiler makes of the rest.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from isotrain.parallel.compiling.local import CompiledSegment, home_of, local_run, returns_tensors
from isotrain.parallel.pipeline.deferred import PRODUCTS, DeferredWeightGradients
from isotrain.parallel.tensor import Placed
from isotrain.torch_internals import (
    forcing_backend,
    function_modes,
    never_compile_alone,
    set_function_modes,
    trace_as_plain,
    tree_leaves,
    version,
)


class InSegments:
    """`torch.compile(forward)` for tp, cp and zero-bubble."""

    # A backend that the user forces is meant for the segments, not for cutting them.
    forced_backend: Any = None

    def __init__(self, forward: Callable[..., Any]) -> None:
        # A placement lists the owner of each index, so it has no form for a symbolic size.
        self._traced = torch.compile(forward, backend=_cut_into_segments, dynamic=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with forcing_backend(None) as InSegments.forced_backend:
            return self._traced(*args, **kwargs)


class _GraphStep(NamedTuple):
    run: Callable[..., Sequence[Any]]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    # How many of the graph's operations it covers.
    length: int


class _SegmentedGraph:
    def __init__(self, module: fx.GraphModule) -> None:
        nodes = list(module.graph.nodes)
        self._module, self._output = module, nodes[-1]
        self._inputs = [node for node in nodes if node.op == "placeholder"]
        self._nodes = _products_together([n for n in nodes[:-1] if n.op != "placeholder"])
        self._plans: dict[Hashable, dict[int, _GraphStep]] = {}

    def __call__(self, *inputs: Any) -> Any:
        # The graph holds what the other modes did when it was traced.
        modes = function_modes()
        set_function_modes([mode for mode in modes if isinstance(mode, DeferredWeightGradients)])
        try:
            return self._run(inputs)
        finally:
            set_function_modes(modes)

    def _run(self, inputs: Sequence[Any]) -> Any:
        plan = self._plans.setdefault(tuple(map(home_of, inputs)), {})
        values = dict(zip(self._inputs, inputs, strict=True))
        position = 0
        while position < len(self._nodes):
            # Where a result lies is known only once its operation has run.
            if position not in plan:
                plan[position] = self._step_at(position, values)
            step = plan[position]
            results = step.run(*(values[node] for node in step.inputs))
            values.update(zip(step.outputs, results, strict=True))
            position += step.length
        return fx.map_arg(self._output.args[0], values.__getitem__)

    def _step_at(self, position: int, values: dict[fx.Node, Any]) -> _GraphStep:
        rest = self._nodes[position:]
        stop = next((index for index, node in enumerate(rest) if node.target in PRODUCTS), None)
        length, computes = local_run(self._module, rest[:stop], values)
        # Compiled code may save for the backward pass what eager code would not.
        while torch.is_grad_enabled() and _is_overwritten(rest[:length], rest[length:]):
            length, computes = local_run(self._module, rest[: length - 1], values)
        step = self._extract(rest[: max(length, 1)])
        if not (computes and step.outputs):
            return step
        given = [values[node] for node in step.inputs]
        return step._replace(run=CompiledSegment(step.run, given, InSegments.forced_backend))

    def _extract(self, nodes: list[fx.Node]) -> _GraphStep:
        graph, inside = fx.Graph(), set(nodes)
        used = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
        inputs = [source for source in used if source not in inside]
        outputs = [node for node in nodes if not inside.issuperset(node.users)]
        copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(inputs)}
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in outputs))
        run = fx.GraphModule(self._module, graph).forward
        _take_line_of(nodes[0], run)
        return _GraphStep(run, inputs, outputs, len(nodes))


def _take_line_of(node: fx.Node, run: Any) -> None:
    """Have warnings and tracebacks name the model's line, and not generated code."""
    if places := re.findall(r'File "(.+)", line (\d+)', node.stack_trace or ""):
        file, line = places[-1]
        code = run.__func__.__code__
        run.__func__.__code__ = code.replace(co_filename=file, co_firstlineno=max(int(line) - 1, 1))


def _products_together(nodes: list[fx.Node]) -> list[fx.Node]:
    """Put products of one input, such as gate and up, side by side, for longer segments."""
    ordered: list[fx.Node] = []
    for node in nodes:
        position = len(ordered)
        if node.target in PRODUCTS and all(map(_never_changes, node.all_input_nodes)):
            for index in reversed(range(position)):
                earlier = ordered[index]
                # What returns no tensor may switch autocast or gradients on or off.
                if node in earlier.users or not returns_tensors(earlier):
                    break
                if earlier.target in PRODUCTS:
                    position = index + 1
                    break
        ordered.insert(position, node)
    return ordered


def _is_overwritten(nodes: list[fx.Node], later: list[fx.Node]) -> bool:
    """Whether `later` changes, in place, a tensor that `nodes` read or make."""
    written = [
        _example(source).untyped_storage()
        for node in later
        for source in node.all_input_nodes
        if isinstance(_example(source), Tensor) and not _never_changes(source)
        # An operation in place returns its operand, or nothing.
        if _example(node) is _example(source) or not returns_tensors(node)
    ]
    touched = [_example(source) for node in nodes for source in (node, *node.all_input_nodes)]
    tensors = (x for x in tree_leaves(touched) if isinstance(x, Tensor))
    return any(x.untyped_storage() is storage for x in tensors for storage in written)


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _never_changes(node: fx.Node) -> bool:
    example = _example(node)
    return isinstance(example, Tensor) and not example.is_inference() and not version(example)


def _cut_into_segments(module: fx.GraphModule, examples: Any) -> _SegmentedGraph:
    return _SegmentedGraph(module)


trace_as_plain(Placed, _cut_into_segments)
for _entry in (Placed.__torch_function__, Placed.__torch_dispatch__):
    never_compile_alone(_entry)
