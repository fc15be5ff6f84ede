"""The Engine that a script gets under `isotrain verify`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn, optim

from isotrain.batch.loader import PreparedLoader
from isotrain.engine import Engine
from isotrain.layout import Layout
from isotrain.torch_internals import without_modes
from isotrain.verify import journal
from isotrain.verify.record import Record, row_digests

Parameters = Tensor | Iterable[Tensor]


class Witness:
    """Notes one process's run, or, on a rank of the layout, how its own run compares."""

    def __init__(self, folder: Path, name: str, steps: int, layout: str | None) -> None:
        self.layout, self.steps = layout, steps
        # A step lasts until every optimizer has stepped, or until one is about to step again.
        self.step = 1
        self._journal, self._record = journal.Journal(folder, name), Record(folder)
        self._reference = None
        if name != journal.REFERENCE:
            self._reference = journal.read(folder, journal.REFERENCE)

    def note(self, kind: str, **fields: Any) -> None:
        self._journal.note(self.step, kind, **fields)

    def look_at(self, kind: str, tensors: dict[str, Tensor | None]) -> None:
        if self._reference is None:
            found = self._record.write(tensors, evolving=kind != "gradient")
        else:
            recorded = self._reference.get(self._journal.next_key(self.step, kind), {})
            found = self._record.compare(tensors, recorded.get("tensors", {}))
        self.note(kind, tensors=found)


class WatchedEngine(Engine):
    witness: ClassVar[Witness]

    def __init__(self, layout: Layout | str | None = None, *args: Any, **settings: Any) -> None:
        chosen = layout if self.witness.layout is None else self.witness.layout
        super().__init__(chosen, *args, **{**settings, "exact_random": True})
        self._stepped: set[optim.Optimizer] = set()
        self._seen: set[int] = set()
        self._has_started = False
        self.witness.note(
            "engine",
            layout=str(self.mesh.layout),
            precision=self.precision.dtype,
            own_batches=not self._batch.exact and self.mesh.data.size > 1,
        )

    def _prepare(self, item: Any, plan: Any) -> Any:
        item = super()._prepare(item, plan)
        if isinstance(item, PreparedLoader):
            item.__class__ = _WatchedLoader
        elif isinstance(item, optim.Optimizer):
            inner = item.step

            @functools.wraps(inner)
            def step(optimizer: optim.Optimizer, closure: Any = None, **kwargs: Any) -> Any:
                return self._step(optimizer, functools.partial(inner, **kwargs), closure)

            item.step = types.MethodType(step, item)  # type: ignore[method-assign]
        return item

    def _noted(self, loss: Tensor) -> Tensor:
        self.witness.note("loss", value=loss.item())
        self._seen.clear()
        return super()._noted(loss)

    def clip_grad_norm_(self, parameters: Parameters, *args: Any, **kwargs: Any) -> Tensor:
        norm = super().clip_grad_norm_(self._before_clipping(parameters), *args, **kwargs)
        self.witness.note("norm", value=norm.item())
        return norm

    def clip_grad_value_(self, parameters: Parameters, clip_value: float) -> None:
        super().clip_grad_value_(self._before_clipping(parameters), clip_value)

    def _before_clipping(self, parameters: Parameters) -> list[Tensor]:
        """Clipping would hide a wrong factor, and spread one gradient's fault to all."""
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self._look_at_gradients(listed)
        return listed

    def log(self, values: Any, step: int | None = None) -> None:
        """A trial run is nothing for the user's trackers."""

    def _step(self, optimizer: optim.Optimizer, step: Callable[..., Any], closure: Any) -> Any:
        if optimizer in self._stepped:
            self._end_step()

        def evaluate() -> Any:
            loss = closure and closure()
            self._look_at_gradients([p for g in optimizer.param_groups for p in g["params"]])
            return loss

        if closure is None:
            evaluate()
        result = step() if closure is None else step(evaluate)
        self._look_at("weight", self._weights)
        self._stepped.add(optimizer)
        if len(self._stepped) == len(self._run.optimizers):
            self._end_step()
        return result

    def _end_step(self) -> None:
        self._stepped.clear()
        self.witness.step += 1
        if self.witness.step > self.witness.steps:
            self.wait_for_everyone()
            raise SystemExit(0)

    def _look_at(self, kind: str, collect: Callable[[], dict[str, Tensor | None]]) -> None:
        with self._whole_gradients(f"verify's look at each {kind}"):
            self.witness.look_at(kind, collect())
            for model in self._run.models:
                model.loaded()

    def _look_at_gradients(self, parameters: list[Tensor]) -> None:
        """Each gradient once after a backward pass."""
        if not self._has_started:
            self._has_started = True
            self._look_at("start", self._parameters)
        names = self._run.parameter_names()
        fresh = {names[id(p)]: p for p in parameters if id(p) in names and id(p) not in self._seen}
        self._seen.update(map(id, parameters))
        self._look_at("gradient", lambda: {name: p.grad for name, p in fresh.items()})

    def _parameters(self) -> dict[str, Tensor | None]:
        return {name: t for name, t in self._weights().items() if isinstance(t, nn.Parameter)}

    def _weights(self) -> dict[str, Tensor | None]:
        found: dict[int, tuple[str, Tensor]] = {}
        for number, model in enumerate(self._run.models):
            for name, tensor in model.tensors().items():
                found.setdefault(id(tensor), (f"model_{number}/{name}" if number else name, tensor))
        for optimizer in self._run.optimizers:
            for group in optimizer.parameters():
                found |= {id(p): (name, p) for name, p in group.items()}
        return {name: t for name, t in found.values() if isinstance(t, Tensor)}


class _WatchedLoader(PreparedLoader):
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        for batch in super().__iter__():
            share = next(reversed(self._batch.loaded.values()))
            with without_modes():
                rows = [] if share.filler else row_digests(batch, share.rows)
            WatchedEngine.witness.note("batch", offset=share.offset, total=share.total, rows=rows)
            yield batch
