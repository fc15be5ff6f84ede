"""Train for a few steps in a layout, and measure what the planner predicts."""

from __future__ import annotations

import ctypes
import gc
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from isotrain import pytree
from isotrain.engine import Engine
from isotrain.planner.sample import Loss, Sample
from isotrain.planner.workload import STEPPERS, Stepper
from isotrain.sharding.wrapper import Wrapper
from isotrain.torch_internals import TorchDispatchMode, without_overrides

# Steps before the optimizer has its state and every cache is filled.
_WARM_UP = 2
_GROUPS = ("dp", "tp", "cp", "ep", "pp")


@dataclass(frozen=True)
class Trial:
    """A model in a layout. Every rank makes one, and calls the same methods."""

    build: Callable[[], nn.Module]
    sample: Sample
    loss: Loss
    layout: str
    precision: str = "fp32"
    stepper: Stepper = STEPPERS["adamw"]

    def seconds(self, steps: int) -> float:
        """The median step, as the slowest rank saw it."""
        step = self._start(engine := self._engine())
        times = []
        for _ in range(_WARM_UP + steps):
            engine.wait_for_everyone()
            start = time.perf_counter()
            step()
            if engine.device.type != "cpu":
                torch.accelerator.synchronize(engine.device)
            times.append(time.perf_counter() - start)
        own = statistics.median(times[_WARM_UP:])
        return float(max(engine.mesh.host_world.gather_objects(own)))

    def footprint(self) -> tuple[int, list[dict[str, int]]]:
        """The fullest rank's peak bytes in a step, and the bytes that each rank sends in it.

        Libraries allocate on their first use, so run something like it in this process before.
        """
        engine = self._engine()
        memory, step = MemoryWatch(engine.device), self._start(engine)
        step()
        before = Counter(engine.mesh.traffic)
        with memory:
            step()
        sent = engine.mesh.traffic - before
        own = memory.peak, {group: sent[group] for group in sorted(_GROUPS) if sent[group]}
        peaks, traffic = zip(*engine.mesh.host_world.gather_objects(own), strict=True)
        return max(peaks), list(traffic)

    def _engine(self) -> Engine:
        engine = Engine(self.layout, self.precision)
        # Only now can the Engine before it, and its model, be freed.
        gc.collect()
        return engine

    def _start(self, engine: Engine) -> Callable[[], None]:
        torch.manual_seed(0)
        model = self.build()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        loader = DataLoader(
            range(self.sample.rows),  # type: ignore[arg-type,var-annotated]
            self.sample.rows,
            collate_fn=lambda rows: pytree.map_tensors(
                torch.Tensor.contiguous, self.sample.with_rows(len(rows))
            ),
        )
        optimizer: torch.optim.Optimizer = torch.optim.AdamW(trained, lr=1e-5)
        if not self.stepper.fuses:
            optimizer = torch.optim.SGD(trained, lr=1e-5, momentum=0.9 * self.stepper.states)
        model, optimizer, loader = engine.prepare(model.train(), optimizer, loader)

        def step() -> None:
            for batch in loader:
                engine.forward_backward(lambda part: self.loss(model, part), batch)
                optimizer.step()
                optimizer.zero_grad()

        return step


class _HeapFacts(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())


class MemoryWatch(TorchDispatchMode):
    """Inside, `peak` follows the bytes that the allocator has handed out since this was made.

    On a CPU that is all of malloc, read after each operator. It stays 0 without glibc.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_gpu = device.type == "cuda"
        self._heap = getattr(ctypes.CDLL(None), "mallinfo2", None)
        if self._heap is not None:
            self._heap.restype = _HeapFacts
        self._before, self.peak = self._in_use(), 0

    def _in_use(self) -> int:
        if self._on_gpu:
            return torch.cuda.memory_allocated()
        facts = self._heap() if self._heap else _HeapFacts()
        return int(facts.uordblks + facts.hblkhd)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, Wrapper) for kind in types):
            return NotImplemented
        with without_overrides():
            result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.peak = max(self.peak, self._in_use() - self._before)
        return result
