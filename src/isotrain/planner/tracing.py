"""Trace one rank's forward and backward pass on fake tensors.

Tensor parallelism, the ring and recomputation are the code that trains, so what a trace sends
and keeps is what a run does. A block is run twice at most; its likes repeat the second record.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import warnings
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from isotrain import pytree
from isotrain.layout import Layout
from isotrain.nn.moe import Experts
from isotrain.parallel.data.graph import collect_terms, shared_leaf, walk
from isotrain.parallel.intercept import Forward, swapped
from isotrain.parallel.plan import ParamPlan, Plan
from isotrain.parallel.recompute import recompute
from isotrain.parallel.tensor import Placed, TensorParallel
from isotrain.planner.fake import FakeMode, FakeTensor
from isotrain.planner.meta_model import MetaModel
from isotrain.planner.recorder import CallCounter, FakeMesh, Recorder, TraceSegment
from isotrain.planner.sample import undisturbed
from isotrain.planner.work import Message
from isotrain.sharding.regions import region_shape
from isotrain.sharding.wrapper import full_tensor_of
from isotrain.torch_internals import in_backward, own_parameters, run_backward, without_modes


@dataclass(frozen=True)
class Trace:
    """Each segment in the order of the forward pass, with its block's name or else ""."""

    calls: list[tuple[str, TraceSegment]]
    # The blocks that were run, and not copied.
    ran: frozenset[str]
    # The names of the weights that each call gives a gradient.
    trained: list[list[str]]
    # For each call, such names with the sum over `cp` and `tp` ranks that each needs, unsized.
    shared: list[list[tuple[str, Message]]]

    @property
    def dispatches(self) -> int:
        segments = {segment for _, segment in self.calls}
        return sum(s.forward.work.dispatches + s.backward.work.dispatches for s in segments)


def traced_layout(layout: Layout) -> Layout:
    """The keys that change what one rank's pass over a micro-batch looks like."""
    grid = {key: getattr(layout, key) for key in ("tp", "tp_mode", "depth", "sp", "cp")}
    return Layout(dp=layout.ep, ep=layout.ep, recompute=layout.recompute, **grid)


class FakeRun:
    """`needed` names the blocks that an earlier trace had to run."""

    def __init__(self, workload: MetaModel, layout: Layout, needed: frozenset[str] | None) -> None:
        self._workload, self._layout, self._needed = workload, layout, needed
        self._model, self._recorder = workload.model, Recorder()
        self._tensor: TensorParallel | None = None
        # For each kind of call: how often it ran, its latest record, and the shape of its result.
        self._seen: dict[Hashable, tuple[int, TraceSegment, Hashable]] = {}
        self._output: Any = None
        self._ran: set[str] = set()

    def run(self, rows: int, fuses: bool) -> Trace:
        workload, recorder = self._workload, self._recorder
        with _quietly(), undisturbed(), without_modes(), torch.enable_grad(), self._installed():
            torch.default_generator.manual_seed(0)
            batch = workload.sample.with_rows(rows)
            inside = {m for block in workload.blocks.values() for m in block.modules()}
            outside = [(n, m) for n, m in self._model.named_modules() if m not in inside]
            show, mode = self._shards(outside), FakeMode(recorder, workload.known_shapes)
            with mode, CallCounter(recorder, workload.on_gpu, fuses):
                with show():
                    loss = workload.loss(self._model, batch)
                self._output = None
                loss = full_tensor_of(loss)
                if loss.requires_grad:
                    self._collect_terms(loss)
                    run_backward([loss], [torch.ones_like(loss)])
            recorder.finish()
        trained, shared = [], []
        for block, segment in recorder.calls:
            names = {n: workload.first_names[f"{block}.{n}".lstrip(".")] for n in segment.trained}
            trained.append([names[name] for name in segment.trained])
            shared.append([(names[name], message) for name, message in segment.shared])
        return Trace(recorder.calls, frozenset(self._ran), trained, shared)

    def _collect_terms(self, loss: Tensor) -> None:
        for node in walk([loss]).custom:
            if (leaf := shared_leaf(node)) is not None:
                collect_terms(node, functools.partial(self._recorder.add_term, leaf))

    @contextlib.contextmanager
    def _installed(self) -> Iterator[None]:
        workload, layout = self._workload, self._layout
        if layout.tp * layout.cp > 1:
            mesh = FakeMesh(layout, self._recorder)
            self._tensor = TensorParallel(self._model, mesh, self._plan_of_what_runs())
            mesh.phase.in_lockstep = True
        spread = list(workload.experts.values()) if layout.ep > 1 else []
        forwards = {module: module.forward for module in (*spread, *workload.blocks.values())}
        try:
            for module in spread:
                module.forward = functools.partial(self._run_experts, module, module.forward)
            for name, block in workload.blocks.items():
                block.forward = functools.partial(self._run_block, name, block, block.forward)
            yield
        finally:
            for module, forward in forwards.items():
                module.forward = forward

    def _plan_of_what_runs(self) -> Plan:
        """Placing the weights of the blocks that are only copied would take most of the time."""
        workload, entries = self._workload, dict(self._workload.plan.entries)
        for weight in workload.weights.values():
            if weight.block and self._needed is not None and weight.block not in self._needed:
                entries[weight.name] = ParamPlan(weight.shape)
        return Plan(entries)

    def _shards(self, modules: Iterable[tuple[str, nn.Module]]) -> Any:
        """A context manager that shows the modules this rank's shards. No two uses are tied."""
        places, pairs, tensor = [], [], self._tensor
        for prefix, module in modules:
            table = own_parameters(module)
            for name, parameter in ((n, p) for n, p in table.items() if p is not None):
                weight = self._workload.weight_of(parameter)
                regions = tensor and tensor.regions(parameter)
                shape = region_shape(regions[0]) if regions else weight.shape
                if weight.of_experts:
                    shape = (-(-shape[0] // self._layout.ep), *shape[1:])
                shard = FakeTensor.of(shape, weight.compute_dtype).requires_grad_(weight.trainable)
                if weight.trainable:
                    arrived = functools.partial(
                        self._recorder.arrived, f"{prefix}.{name}".lstrip(".")
                    )
                    shard.register_post_accumulate_grad_hook(arrived)
                places.append((table, name))
                pairs.append((parameter, shard))
        return lambda: swapped(places, [tensor.wrap(*p) if tensor else p[1] for p in pairs])

    def _run_block(
        self, name: str, block: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        recorder, tensor = self._recorder, self._tensor
        with without_modes():
            kind = self._workload.kinds[name], _forms((args, kwargs))
            count, segment, result = self._seen.get(kind, (0, TraceSegment(), None))
            copies = name not in self._needed if self._needed is not None else count > 1
            if copies and count and _forms(self._output) == result:
                recorder.calls.append((name, segment))
                return self._output
            self._ran.add(name)
            self._output, segment = None, recorder.begin(name)
            show = self._shards(block.named_modules())

        def shown(*args: Any, **kwargs: Any) -> Any:
            recorder.recomputing = in_backward()
            try:
                with show():
                    return forward(*args, **kwargs)
            finally:
                recorder.recomputing = False

        outermost, block.forward = block.forward, shown
        if self._layout.recompute != "none":
            recompute(block, self._layout.recompute)
        run, block.forward = block.forward, outermost
        if tensor is not None:
            args, kwargs = tensor.enter_block(name, args, kwargs)
        output = run(*args, **kwargs)
        self._output = output = output if tensor is None else tensor.leave_block(name, output)
        with without_modes():
            segment.handed = [(_bytes(x), _bytes(_own(x))) for x in pytree.tensors(output)]
            segment.length = next((x.size(1) for x in pytree.tensors(output) if x.ndim > 2), 0)
            self._seen[kind] = count + 1, segment, _forms(output)
            recorder.leave_block()
        return output

    def _run_experts(
        self, module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any
    ) -> Tensor:
        """With even routing, a rank's few experts get as many tokens as it sends out."""
        ranks, recorder = self._layout.ep, self._recorder
        given = inspect.signature(forward).bind(*args, **kwargs).args
        tokens, choices, *gates = map(full_tensor_of, given)
        held = len(next(module.parameters()))

        def exchanged(compute: Any, rows: Tensor) -> Tensor:
            order = torch.arange(len(rows))
            arrived = _FakeAllToAll.apply(rows, recorder, ranks)  # type: ignore[no-untyped-call]
            results: Tensor = _FakeAllToAll.apply(compute(arrived[order])[order], recorder, ranks)  # type: ignore[no-untyped-call]
            return results

        if isinstance(module, Experts):
            counts = [sum(choices[first::held]) for first in range(held)]
            return exchanged(lambda rows: forward(rows, counts), tokens)
        order, owners = torch.arange(choices.numel()), choices.reshape(-1, 1) % held
        experts, module.num_experts = module.num_experts, held  # type: ignore[assignment]
        try:
            results = exchanged(
                lambda rows: forward(rows, owners, gates[0].new_ones(owners.shape)),
                tokens[order // choices.size(1)],
            )
        finally:
            module.num_experts = experts
        mixed: Tensor = results[order].unflatten(0, choices.shape) * gates[0].unsqueeze(-1)
        return mixed.sum(1).to(tokens.dtype)


class _FakeAllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, recorder: Recorder, ranks: int) -> Tensor:
        ctx.way_back = recorder, ranks
        sent = _bytes(rows) * (ranks - 1) // ranks
        recorder.work.messages[Message("ep", ("ep",), "all_to_all", sent)] += 1
        return rows.new_empty(rows.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _FakeAllToAll.apply(gradient, *ctx.way_back), None, None  # type: ignore[no-untyped-call]


def _forms(nest: Any) -> tuple[Any, ...]:
    return tuple(
        (tuple(x.shape), x.dtype, x.requires_grad) if isinstance(x, Tensor) else type(x)
        for x in pytree.leaves(nest)
    )


def _own(tensor: Tensor) -> Tensor:
    return tensor.local if isinstance(tensor, Placed) else tensor


def _bytes(tensor: Tensor) -> int:
    return tensor.shape.numel() * tensor.dtype.itemsize


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Advice about a layout is for the run that uses it."""
    log = logging.getLogger("isotrain")
    before, log.disabled = log.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.disabled = before
