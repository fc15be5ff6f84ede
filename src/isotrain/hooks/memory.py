"""Peak memory of the ranks, and a trace of memory by module."""

from __future__ import annotations

import bisect
import contextlib
import functools
import resource
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from isotrain import torch_internals
from isotrain.hooks.base import Hook, Run, Window, check_count

MIB = 2**20


class Memory(Hook):
    """`memory/peak_mib` on the fullest rank: the device's allocations, or the resident set.

    Examples:
        >>> Trainer(model, optimizer, hooks=[Memory()]).fit(loader)["memory/peak_mib"]
    """

    priority = 30

    def report(self, run: Run) -> None:
        if run.engine.device.type == "cpu":
            unit = 1 if sys.platform == "darwin" else 1024
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        else:
            peak = torch.accelerator.max_memory_allocated(run.engine.device)
        run.engine.mesh.rollcall.meet_data("the peak memory")
        peaks = run.engine.mesh.host_world.gather_numbers([peak])
        run.metrics["memory/peak_mib"] = max(peaks)[0] / MIB


@dataclass
class Span:
    """A stretch of work in one module. Bytes are of the live tensors made since the trace began."""

    phase: str  # "forward", "backward", or "other": the loss, the optimizer
    module: str
    before: int
    peak: int
    after: int


@dataclass
class MemoryTrace:
    """This rank's spans, in the order in which they ran. It prints as a table."""

    spans: list[Span] = field(default_factory=list)

    @property
    def peak(self) -> int:
        return max((span.peak for span in self.spans), default=0)

    def __str__(self) -> str:
        width = max((len(span.module) for span in self.spans), default=0) + 6
        lines = [f"{'phase':9} {'module':{width}}  change MiB    live MiB    peak MiB"]
        peak = max(self.spans, key=lambda span: span.peak, default=None)
        for span in self.spans:
            lines.append(
                f"{span.phase:9} {span.module:{width}} {(span.after - span.before) / MIB:+11.3f} "
                f"{span.after / MIB:11.3f} {span.peak / MIB:11.3f}{'  <- peak' * (span is peak)}"
            )
        return "\n".join(lines)


@contextlib.contextmanager
def memory_trace(model: nn.Module, depth: int = 2) -> Iterator[MemoryTrace]:
    """Follow the tensors that the `with` block makes, by module. The result prints as a table.

    It counts the same way on every device, and sees no scratch space inside an operation.

    Args:
        model: The module whose parts are told apart.
        depth: The levels of names to go down.

    Examples:
        >>> with memory_trace(model) as trace:
        ...     model(**batch).loss.backward()
        >>> trace.peak > 0
        True
    """
    tracer = _MemoryTracer()
    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if not name or name.count(".") < depth:
                enter = functools.partial(tracer.enter, name or type(model).__name__)
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(tracer.leave, always_call=True))
        stack.callback(tracer.end_span)
        with tracer:
            yield tracer.trace


class _MemoryTracer(torch_internals.TorchDispatchMode):
    """Sees each operation's new storage. Backward work belongs to the module that made its node."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = MemoryTrace()
        self._live = 0
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._modules = [""]
        self._first_nodes, self._owners = [0], [""]

    def enter(self, name: str, *_: Any) -> None:
        self._modules.append(name)
        self._note_owner()

    def leave(self, *_: Any) -> None:
        self._modules.pop()
        self._note_owner()

    def end_span(self) -> None:
        if self.trace.spans:
            self.trace.spans[-1].after = self._live

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_internals.without_overrides():
            given = {id(storage): storage for storage in _storages((args, kwargs))}
        span = self._span()
        result = func(*args, **(kwargs or {}))
        with torch_internals.without_overrides():
            for storage in _storages(result):
                if (key := id(storage)) not in given and key not in self._storages:
                    self._live += storage.nbytes()
                    freed = functools.partial(self._freed, key, storage.nbytes())
                    self._storages[key] = weakref.ref(storage, freed)
        span.peak = max(span.peak, self._live)
        return result

    def _freed(self, key: int, size: int, _: Any) -> None:
        self._live -= size
        del self._storages[key]

    def _note_owner(self) -> None:
        # Autograd numbers nodes by thread, and recomputation may run on another.
        if not torch_internals.in_backward():
            self._first_nodes.append(torch_internals.next_sequence_number())
            self._owners.append(self._modules[-1])

    def _span(self) -> Span:
        spans, module = self.trace.spans, self._modules[-1]
        phase = "forward" if module else "other"
        if (node := torch_internals.running_node()) is not None:
            number = torch_internals.sequence_number(node)
            # A node that adds to a parameter's gradient has the highest number of all.
            if number >= 2**63 and spans and not module:
                return spans[-1]
            owner = self._owners[bisect.bisect_right(self._first_nodes, number) - 1]
            phase, module = "backward", module or owner
        if not spans or (spans[-1].phase, spans[-1].module) != (phase, module):
            self.end_span()
            spans.append(Span(phase, module, self._live, self._live, self._live))
        return spans[-1]


def _storages(nest: Any) -> Iterator[torch.UntypedStorage]:
    for leaf in torch_internals.tree_leaves(nest):
        if (
            type(leaf) in (Tensor, nn.Parameter)
            and leaf.layout == torch.strided
            and not leaf.is_meta
        ):
            yield leaf.untyped_storage()


class TraceMemory(Window):
    """Writes each rank's `memory_trace` of one step to `memory/rank-N.txt` in the run's folder.

    Args:
        step: The step to trace, counted from 1.
        depth: The levels of module names to go down.

    Examples:
        >>> Trainer(model, optimizer, hooks=[TraceMemory(depth=3)], folder="run")
    """

    def __init__(self, step: int = 2, depth: int = 2) -> None:
        super().__init__(step, 1)
        check_count("depth", depth)
        self.depth = depth

    def attach(self, run: Run) -> None:
        self._file = run.path("memory", self) / f"rank-{run.engine.process_index}.txt"

    @contextlib.contextmanager
    def _around(self, run: Run) -> Iterator[None]:
        with memory_trace(run.model, self.depth) as trace:
            yield
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._file.write_text(f"{trace}\n", encoding="utf-8")
