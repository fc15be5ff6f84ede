"""The observer through which `isotrain verify` records a script's run, or compares it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor, nn, optim

from isotrain.engine import Engine
from isotrain.observer import Observer, Pause
from isotrain.sharding.batch import BatchShard
from isotrain.verify import journal
from isotrain.verify.record import Record, row_digests

# Logged values with such names measure the machine, and are not compared.
_OF_THE_MACHINE = re.compile(
    r"time|elapsed|duration|latency|speed|throughput|memory|flop"
    r"|(?<![a-z])(s|ms|secs?|seconds?|eta|mfu|mem|[gm]i?b|rss|ranks?|processes|world)(?![a-z])",
    re.IGNORECASE,
)


class Witness(Observer):
    """Notes one process's run, or, on a rank of the layout, how its own run compares."""

    is_trial = True

    def __init__(self, folder: Path, name: str, steps: int, layout: str | None) -> None:
        self._layout, self._steps = layout, steps
        # A step lasts until every optimizer has stepped, or until one is about to step again.
        self._step = 1
        self._journal, self._record = journal.Journal(folder, name), Record(folder)
        self._reference = None
        if name != journal.REFERENCE:
            self._reference = journal.read(folder, journal.REFERENCE)
        self._heard: set[str] = set()

    def note(self, kind: str, **fields: Any) -> None:
        self._journal.note(self._step, kind, **fields)

    def settings(self, given: dict[str, Any]) -> dict[str, Any]:
        return {"layout": self._layout or given["layout"], "exact_random": True}

    def on_engine(self, engine: Engine, pause: Pause) -> None:
        self._engine, self._pause, self._has_started = engine, pause, False
        self._stepped: set[optim.Optimizer] = set()
        self._seen: set[int] = set()
        own_batches = not engine.has_global_batch and engine.mesh.data.size > 1
        layout, precision = str(engine.mesh.layout), engine.precision.dtype
        self.note("engine", layout=layout, precision=precision, own_batches=own_batches)

    def on_batch(self, rows: Any, batch: BatchShard) -> None:
        digests = [] if batch.dummy else row_digests(rows, batch.rows)
        self.note("batch", offset=batch.offset, total=batch.total, rows=digests)

    def on_loss(self, loss: Tensor) -> None:
        self.note("loss", value=loss.item())
        self._seen.clear()

    def on_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Each once, and before clipping, which would hide a wrong factor and spread any fault."""
        if not self._has_started:
            self._has_started = True
            self._look_at("start", self._parameters)
        names = {id(tensor): name for name, tensor in self._weights().items()}
        fresh = {names[id(p)]: p for p in parameters if id(p) in names and id(p) not in self._seen}
        self._seen.update(map(id, parameters))
        self._look_at("gradient", lambda: {name: p.grad for name, p in fresh.items()})

    def on_norm(self, norm: Tensor) -> None:
        self.note("norm", value=norm.item())

    def before_update(self, optimizer: optim.Optimizer) -> None:
        if optimizer in self._stepped:
            self._end_step()

    def after_update(self, optimizer: optim.Optimizer) -> None:
        self._look_at("weight", self._weights)
        self._stepped.add(optimizer)
        if len(self._stepped) == len(self._engine.checkpointer.optimizers):
            self._end_step()

    def on_log(self, values: Mapping[str, Any]) -> None:
        """Only the main process's values reach the trackers."""
        if self._engine.is_main_process:
            numbers = {
                str(name): float(value.detach() if isinstance(value, Tensor) else value)
                for name, value in values.items()
                if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
                if not _OF_THE_MACHINE.search(str(name))
            }
            self.note("log", values=numbers)

    def on_warning(self, message: str) -> None:
        if message not in self._heard:
            self._heard.add(message)
            self.note("warning", message=message)

    def _end_step(self) -> None:
        self._stepped.clear()
        self._step += 1
        if self._step > self._steps:
            self._engine.wait_for_everyone()
            raise SystemExit(0)

    def _look_at(self, kind: str, collect: Callable[[], dict[str, Tensor | None]]) -> None:
        with self._pause(f"verify's look at each {kind}"):
            if self._reference is None:
                found = self._record.write(collect(), evolving=kind != "gradient")
            else:
                recorded = self._reference.get(self._journal.next_key(self._step, kind), {})
                found = self._record.compare(collect(), recorded.get("tensors", {}))
            self.note(kind, tensors=found)
            for model in self._engine.checkpointer.models:
                model.loaded()

    def _parameters(self) -> dict[str, Tensor | None]:
        return {name: t for name, t in self._weights().items() if isinstance(t, nn.Parameter)}

    def _weights(self) -> dict[str, Tensor | None]:
        found: dict[int, tuple[str, Tensor]] = {}
        for number, model in enumerate(self._engine.checkpointer.models):
            for name, tensor in model.tensors().items():
                found.setdefault(id(tensor), (f"model_{number}/{name}" if number else name, tensor))
        for optimizer in self._engine.checkpointer.optimizers:
            for group in optimizer.parameters():
                found |= {id(p): (name, p) for name, p in group.items()}
        return {name: t for name, t in found.values() if isinstance(t, Tensor)}
