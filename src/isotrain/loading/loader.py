"""A prepared DataLoader: this rank's rows of the reference's batches, from where it left off."""

from __future__ import annotations

import dataclasses
import weakref
import zlib
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from isotrain.batch.tracker import RowTracker
from isotrain.checkpoint import Checkpointer
from isotrain.errors import InputError
from isotrain.loading.sources import Indexed, Item, Start, Streamed
from isotrain.rng import generators
from isotrain.runtime.phase import Phase
from isotrain.sharding.batch import BatchShard
from isotrain.torch_internals import without_modes


class Training(Protocol):
    """What a loader needs of the training that it feeds."""

    tracker: RowTracker
    phase: Phase
    checkpointer: Checkpointer

    def between_steps(self) -> bool: ...

    def next_batch(self, source: object, rows: Any, batch: BatchShard) -> Any: ...


@dataclasses.dataclass(eq=False)
class _Pass:
    """How a pass began, how many batches it has given, and a digest of their order."""

    start: dict[str, Any]
    position: int = 0
    order: int = 0


class PreparedLoader(DataLoader[Any]):
    """Has the attributes and the length of the user's loader.

    `epoch` counts finished passes, but not those that only evaluate on a training loader.
    `rows` is the size of the latest global batch.
    """

    def __init__(self, loader: DataLoader[Any], training: Training) -> None:
        self.__dict__.update(vars(loader))
        # The same loader under another identity, so that the Engine can tell when it is dropped.
        attributes, loader = vars(loader), object.__new__(type(loader))
        object.__setattr__(loader, "__dict__", attributes)
        batch = training.tracker
        self.original, self._batch, self._training = loader, batch, training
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
        self.entry = LoaderState(self)
        self.epoch = 0
        self.rows: int | None = None
        # The passes that a checkpoint could resume, the latest to give a batch last.
        self._passes: list[_Pass] = []
        self._loaded: _Pass | None = None
        self._feeds_steps = False
        if not self._streamed:
            _check_same_rows(loader.dataset, batch)

    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A sampler draws when it is opened, or else for its first batch: both states are kept.
        with without_modes():
            if self._training.between_steps():
                self._training.checkpointer.pause(may_be_edited=True)
            if self._loaded is None:
                this = _Pass({**self._own_state(), "opened": generators.get_states(self._host)})
                items = self._source.epoch(Start(passing=lambda: self._noting(this, "first")))
            else:
                this = dataclasses.replace(self._loaded)
                self._set_own_state(this.start)
                start = Start(this.position, this.order, lambda: self._rewound(this, "first"))
                with self._rewound(this, "opened"):
                    items = self._source.epoch(start)
            return self._batches(items, this)

    def _batches(self, items: Iterator[Item], this: _Pass) -> Iterator[Any]:
        batch, first_step, resumed = self._batch, self._training.phase.step, this.position > 0
        finished = False
        try:
            while True:
                with without_modes():
                    has_step_ended = self._training.between_steps()
                    if (item := next(items, None)) is None:
                        if has_step_ended:
                            self._training.checkpointer.pause(may_be_edited=False)
                        break
                    rows, shard, this.order = item
                    rows, self.rows = self._training.next_batch(items, rows, shard), shard.total
                this.position += 1
                self._passes = [*(other for other in self._passes if other is not this), this]
                yield rows
                self._loaded = None
            finished = True
        finally:
            batch.loaded.pop(items, None)
            trained = self._training.phase.step != first_step or (resumed and finished)
            if trained and (finished or this in self._passes[-1:]):
                self._passes, self._loaded, self._feeds_steps = [this] * (not finished), None, True
            else:
                # A look at the first batch, or an evaluation, is no place to resume from.
                self._passes = [other for other in self._passes if other is not this]
            self.epoch += finished and (trained or not self._feeds_steps)

    @contextmanager
    def _noting(self, this: _Pass, moment: str) -> Iterator[None]:
        this.start[moment] = generators.get_states(self._host)
        yield

    @contextmanager
    def _rewound(self, this: _Pass, moment: str) -> Iterator[None]:
        with generators.forked(self._host):
            generators.set_states(self._host, this.start[moment])
            yield

    @property
    def _host(self) -> list[Any]:
        return generators.all_generators(torch.device("cpu"))

    def _deciders(self) -> list[Any]:
        """The objects whose state decides the order."""
        return [self.original, *self._samplers, *([self.dataset] * self._streamed)]

    def _generators(self) -> list[Any]:
        attributes = (getattr(decider, "__dict__", {}).values() for decider in self._deciders())
        return [
            value for values in attributes for value in values if generators.is_generator(value)
        ]

    def _own_state(self) -> dict[str, Any]:
        epochs = [getattr(decider, "__dict__", {}).get("epoch") for decider in self._deciders()]
        return {
            "generators": generators.get_states(self._generators()),
            "epochs": [epoch if type(epoch) is int else None for epoch in epochs],
        }

    def _set_own_state(self, state: dict[str, Any]) -> None:
        if len(state["generators"]) != len(self._generators()):
            raise InputError(
                "The checkpoint's loader had other random generators than this one. Build the "
                "loader and its sampler as the saved run did."
            )
        generators.set_states(self._generators(), state["generators"])
        for decider, epoch in zip(self._deciders(), state["epochs"], strict=False):
            if epoch is not None:
                decider.epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        """Only the first rank's decides the order, since it alone runs the sampler."""
        latest = self._passes[-1] if self._passes else _Pass(self._own_state())
        return {"epoch": self.epoch, **vars(latest)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        loaded = _Pass(state["start"], state["position"], state["order"])
        self.epoch, self._loaded = state["epoch"], loaded if loaded.position else None
        self._passes = [loaded] if loaded.position else []
        if self.epoch:
            with without_modes(), generators.forked(self._host):
                self._source.warm_up()
        self._set_own_state(loaded.start)


class LoaderState:
    """A loader's entry in a checkpoint, which does not keep its data set or its workers alive."""

    def __init__(self, loader: PreparedLoader) -> None:
        self._loader = weakref.ref(loader)

    def state_dict(self) -> dict[str, Any]:
        loader = self._loader()
        return {"dropped": True} if loader is None else loader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (loader := self._loader()) is not None and "dropped" not in state:
            loader.load_state_dict(state)


def _check_same_rows(dataset: Any, batch: RowTracker) -> None:
    """The first rank's indexes must mean the same rows everywhere."""
    digest = zlib.crc32(str(len(dataset) if isinstance(dataset, Sized) else 0).encode())
    while isinstance(dataset, Subset):
        digest, dataset = zlib.crc32(np.asarray(dataset.indices).tobytes(), digest), dataset.dataset
    if any(other != [digest] for other in batch.mesh.host_world.gather_numbers([digest])):
        raise InputError(
            "The loader's data set differs between ranks. Give every rank the whole data set, and "
            "if it is split at random, seed first or make the Engine first."
        )
