"""Records the operators, collectives and memory of a forward and backward pass, by block."""

from __future__ import annotations

import bisect
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isotrain.layout import Layout
from isotrain.nn.functional import batch_counts
from isotrain.planner.work import Message, Operation, Work
from isotrain.runtime.group import FINISHED, Group, Pending
from isotrain.runtime.job import Job
from isotrain.runtime.mesh import Mesh
from isotrain.runtime.rollcall import Rounds
from isotrain.sharding.wrapper import Wrapper
from isotrain.torch_internals import next_sequence_number, running_node, sequence_number

_KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")


@dataclass(eq=False)
class TraceSpan:
    """One direction of one segment. Bytes are relative to what was alive when it began."""

    work: Work = field(default_factory=Work)
    change: int = 0
    peak: int = 0
    # The first two leave out weights' gradients once they are complete; this peak keeps them.
    gradients: int = 0
    peak_with_gradients: int = 0


@dataclass(eq=False)
class TraceSegment:
    """A call of a block, or what runs between two."""

    forward: TraceSpan = field(default_factory=TraceSpan)
    backward: TraceSpan = field(default_factory=TraceSpan)
    # The weights that get a gradient here, named from the block or else from the model.
    trained: list[str] = field(default_factory=list)
    # Pairs of such a name and the ranks over which the store sums that weight's gradient.
    shared: list[tuple[str, Message]] = field(default_factory=list)
    recomputed: Work = field(default_factory=Work)
    # The length of the sequence that a block returns, if it returns one.
    length: int = 0
    # Bytes of each tensor that a block returns: full, and this rank's shard.
    handed: list[tuple[int, int]] = field(default_factory=list)


class Recorder:
    def __init__(self) -> None:
        # Each segment in the order of the forward pass, with its block's name or else "".
        self.calls: list[tuple[str, TraceSegment]] = []
        self._segments: list[TraceSegment] = []
        self._first_nodes: list[int] = []
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._terms: dict[int, set[Message]] = {}
        self.recomputing = False
        self.begin("")

    def begin(self, block: str) -> TraceSegment:
        self._segment = segment = TraceSegment()
        self._span, self._left_block = segment.forward, False
        self.calls.append((block, segment))
        self._segments.append(segment)
        self._first_nodes.append(next_sequence_number())
        return segment

    def leave_block(self) -> None:
        """What is freed before the next operation still counts for the block."""
        self._left_block, self._next_node = True, next_sequence_number()

    @property
    def work(self) -> Work:
        """That of the span which is running now."""
        if (node := running_node()) is not None:
            # A node that adds to a weight's gradient has the highest number of all.
            if (number := sequence_number(node)) < 2**63:
                self._segment = self._segments[bisect.bisect_right(self._first_nodes, number) - 1]
                self._span = self._segment.backward
        elif self._left_block:
            self.begin("")
            self._first_nodes[-1] = self._next_node
        return self._segment.recomputed if self.recomputing else self._span.work

    def called(self, split: bool) -> None:
        self._span.work.calls += 1
        self._span.work.split_calls += split

    def dispatched(self, operation: Operation | None, made: list[Tensor]) -> None:
        work, span = self.work, self._span
        work.dispatches += 1
        if operation is not None:
            work.operations[operation] += 1
        for tensor in made:
            storage = tensor.untyped_storage()
            if (key := id(storage)) not in self._storages:
                span.change += storage.nbytes()
                freed = functools.partial(self._freed, key, storage.nbytes())
                self._storages[key] = weakref.ref(storage, freed)
        span.peak = max(span.peak, span.change)
        span.peak_with_gradients = max(span.peak_with_gradients, span.change + span.gradients)

    def add_term(self, weight: Tensor, group: Group, _: Tensor) -> None:
        axes = cast(_FakeGroup, group).axes
        self._terms.setdefault(id(weight), set()).add(Message(group.name, axes, "all_reduce", 0))

    def arrived(self, name: str, weight: Tensor) -> None:
        self._segment.shared += [(name, ranks) for ranks in self._terms.pop(id(weight), ())]
        self._segment.trained.append(name)
        self._span.gradients += weight.numel() * weight.itemsize
        weight.grad = None

    def finish(self) -> None:
        self._storages.clear()

    def _freed(self, key: int, size: int, _: Any) -> None:
        self._span.change -= size
        del self._storages[key]


class CallCounter(TorchFunctionMode):
    """Counts calls from Python. With `fused_dropout`, attention is one kernel, as on a GPU."""

    def __init__(self, recorder: Recorder, fused_dropout: bool, fuses: bool) -> None:
        super().__init__()
        self._recorder, self._fused_dropout = recorder, fused_dropout
        self.takes_kernels_whole = fuses

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and self._fused_dropout:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs = {**kwargs, "dropout_p": 0.0}
        if func is batch_counts:
            self._recorder.work.shared_counts += args[0].numel() * args[0].dtype.itemsize
        result = func(*args, **kwargs)
        if func.__name__ != "__get__":
            self._recorder.called(any(issubclass(kind, Wrapper) for kind in types))
        return result


@dataclass
class _LoneJob:
    size: int
    rank: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    rounds: Rounds = field(default_factory=Rounds)

    def finish_serving(self) -> None:
        """No other rank can need this one."""


class FakeMesh(Mesh):
    """The first rank's view of a mesh whose collectives are noted, and move nothing."""

    def __init__(self, layout: Layout, recorder: Recorder) -> None:
        self._recorder = recorder
        super().__init__(cast(Job, _LoneJob(layout.processes)), layout)

    def along(self, name: str, *axes: str, purpose: str = "", host: bool = False) -> Group:
        size = 1
        for axis in () if host else axes:
            size *= self.sizes[axis]
        group = _FakeGroup(name, tuple(range(size)), 0, None, Counter())
        group.axes, group.recorder = axes, self._recorder
        return group


class _FakeGroup(Group):
    axes: tuple[str, ...]
    recorder: Recorder

    def send_receive(
        self, sends: Sequence[tuple[Tensor, int]] = (), receives: Sequence[tuple[Tensor, int]] = ()
    ) -> Pending:
        for tensor, _ in sends:
            self.recorder.work.messages[Message(self.name, self.axes, "send", tensor.nbytes)] += 1
        return FINISHED

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        kind = next((kind for kind in _KINDS if kind in function.__name__), "send")
        if sent := self.traffic.pop(self.name, 0):
            self.recorder.work.messages[Message(self.name, self.axes, kind, sent)] += 1
