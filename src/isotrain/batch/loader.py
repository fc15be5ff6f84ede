"""A prepared DataLoader: this rank's rows of the reference's batches, from where it left off."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from isotrain.batch import nests, streams
from isotrain.batch.context import GlobalBatch
from isotrain.batch.sources import Indexed, Item, Start, Streamed
from isotrain.errors import InputError
from isotrain.torch_internals import without_modes


class Progress(Protocol):
    """What a loader needs to know of the training that it feeds."""

    step: int

    def between_steps(self) -> None: ...


class PreparedLoader(DataLoader[Any]):
    """Has the attributes and the length of the user's loader.

    `epoch` counts finished passes, and `rows` is the size of the latest global batch.
    """

    def __init__(self, loader: DataLoader[Any], batch: GlobalBatch, progress: Progress) -> None:
        self.__dict__.update(vars(loader))
        self._original, self._batch, self._progress = loader, batch, progress
        inner = getattr(loader.batch_sampler, "sampler", None)
        self._samplers = [s for s in (loader.sampler, loader.batch_sampler, inner) if s is not None]
        if any(isinstance(s, DistributedSampler) and s.num_replicas > 1 for s in self._samplers):
            raise InputError(
                "The loader has a DistributedSampler, but isotrain divides each batch among the "
                "ranks itself. Remove the sampler, and set batch_size to the global batch."
            )
        self._streamed = (
            isinstance(loader.dataset, IterableDataset)
            or loader.batch_sampler is None
            or type(loader).__iter__ is not DataLoader.__iter__
        )
        self._source = (Streamed if self._streamed else Indexed)(loader, batch)
        self.epoch = 0
        self.rows: int | None = None
        self._position = self._order = 0
        self._at_start: dict[str, Any] = {}
        self._resuming = False

    def __len__(self) -> int:
        return len(self._original)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        with without_modes():
            return self._batches(self._open())

    def _batches(self, items: Iterator[Item]) -> Iterator[Any]:
        batch, first_step = self._batch, self._progress.step
        try:
            while True:
                with without_modes():
                    self._progress.between_steps()
                    if (item := next(items, None)) is None:
                        break
                    rows, share, self._order = item
                    batch.loaded.pop(items, None)
                    batch.loaded[items], self.rows = share, share.total
                    rows = nests.to_device(rows, batch.mesh.device)
                    batch.mark(rows, share, overwrite=True)
                self._position += 1
                yield rows
                self._resuming = False
            self.epoch, self._position, self._order, self._resuming = self.epoch + 1, 0, 0, False
        except GeneratorExit:
            # A look at the first batch, or an evaluation cut short, is no place to resume from.
            if self._progress.step == first_step:
                self._position, self._order = self._resume_at if self._resuming else (0, 0)
            else:
                self._resuming = False
            raise
        finally:
            batch.loaded.pop(items, None)

    def _open(self) -> Iterator[Item]:
        """A sampler draws when it is opened, or else for its first batch: both states are kept."""
        if not self._resuming:
            self._position = self._order = 0
            self._at_start = {**self._own_state(), "opened": streams.get_states(self._host)}
            return self._source.epoch(Start(passing=self._noting_the_stream))
        self._position, self._order = self._resume_at
        self._set_own_state(self._at_start)
        with self._rewound("opened"):
            return self._source.epoch(Start(*self._resume_at, lambda: self._rewound("first")))

    @contextmanager
    def _noting_the_stream(self) -> Iterator[None]:
        self._at_start["first"] = streams.get_states(self._host)
        yield

    @contextmanager
    def _rewound(self, moment: str) -> Iterator[None]:
        with streams.forked(self._host):
            streams.set_states(self._host, self._at_start[moment])
            yield

    @property
    def _host(self) -> list[Any]:
        return streams.all_generators(torch.device("cpu"))

    def _deciders(self) -> list[Any]:
        """The objects whose state decides the order."""
        return [self._original, *self._samplers, *([self.dataset] * self._streamed)]

    def _generators(self) -> list[Any]:
        attributes = (getattr(decider, "__dict__", {}).values() for decider in self._deciders())
        return [value for values in attributes for value in values if streams.is_generator(value)]

    def _own_state(self) -> dict[str, Any]:
        epochs = [getattr(decider, "__dict__", {}).get("epoch") for decider in self._deciders()]
        return {
            "generators": streams.get_states(self._generators()),
            "epochs": [epoch if type(epoch) is int else None for epoch in epochs],
        }

    def _set_own_state(self, state: dict[str, Any]) -> None:
        if len(state["generators"]) != len(self._generators()):
            raise InputError(
                "The checkpoint's loader had other random generators than this one. Build the "
                "loader and its sampler as the saved run did."
            )
        streams.set_states(self._generators(), state["generators"])
        for decider, epoch in zip(self._deciders(), state["epochs"], strict=False):
            if epoch is not None:
                decider.epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        """Only the first rank's decides the order, since it alone runs the sampler."""
        return {
            "epoch": self.epoch,
            "position": self._position,
            "order": self._order,
            "start": self._at_start if self._position else self._own_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self._position, self._order = state["epoch"], state["position"], state["order"]
        self._at_start, self._resume_at = state["start"], (self._position, self._order)
        self._resuming = self._position > 0
        if self.epoch:
            with without_modes(), streams.forked(self._host):
                self._source.warm_up()
        self._set_own_state(self._at_start)
