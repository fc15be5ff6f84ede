"""A prepared DataLoader: this rank's rows of the reference's batches, from where it left off."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from typing import Any, Protocol

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from isotrain.batch.splitting import Loaded
from isotrain.batch.tracker import RowTracker
from isotrain.checkpoint import Checkpointer
from isotrain.checkpoint.run import DROPPED
from isotrain.errors import InputError
from isotrain.loading import comparing, inspection, seeking
from isotrain.loading.indexed import Indexed
from isotrain.loading.inspection import Difference
from isotrain.loading.sampling import own_generators, samplers_of
from isotrain.loading.source import Item, Source, Start
from isotrain.loading.streams import Streamed
from isotrain.rng import generators
from isotrain.runtime.group import Group
from isotrain.runtime.phase import Phase
from isotrain.torch_internals import without_modes


class Training(Protocol):
    """What a loader needs of the training that it feeds."""

    tracker: RowTracker
    phase: Phase
    checkpointer: Checkpointer

    def between_steps(self) -> bool: ...

    def next_batch(self, source: object, loaded: Loaded) -> Any: ...


@dataclasses.dataclass(eq=False)
class _Pass:
    """How a pass began, how many batches it has given, and what a resume needs of the latest."""

    start: dict[str, Any]
    position: int = 0
    order: int = 0
    place: dict[str, Any] = dataclasses.field(default_factory=dict)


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
        tracker = training.tracker
        self.original, self._tracker, self._training = loader, tracker, training
        self._samplers = samplers_of(loader)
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
        # Of data that each rank has a part of, the ranks' loaders give this many batches in all.
        self._length: int | None = None
        self._source: Source
        if self._streamed or self._has_own_part(loader):
            self._source = Streamed(loader, tracker, training.checkpointer.covers)
        else:
            self._source = Indexed(loader, tracker)
        self.entry = LoaderState(self)
        self.epoch = 0
        self.rows: int | None = None
        # The passes that a checkpoint could resume, the latest to give a batch last.
        self._passes: list[_Pass] = []
        self._loaded: _Pass | None = None
        self._resumed_at: int | None = None
        self._feeds_steps = False

    def _has_own_part(self, loader: DataLoader[Any]) -> bool:
        """Otherwise the same indexes must mean the same rows on every rank."""
        group = self._tracker.mesh.host_world
        if not (parts := _distinct_parts(loader.dataset, group)):
            return False
        lengths = group.gather_numbers([len(loader)])
        self._length = sum(lengths[rank][0] for rank in parts)
        return True

    def __len__(self) -> int:
        return len(self.original) if self._length is None else self._length

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A sampler draws when it is opened, or else for its first batch: both states are kept.
        with without_modes():
            if self._training.between_steps():
                self._training.checkpointer.pause(may_be_edited=True)
            # A resumed pass that the script still holds may have been trained on.
            if self._loaded and self._resumed_at not in (None, self._training.phase.step):
                self._loaded = None
            if self._loaded is None:
                this = _Pass(
                    {**self._own_state(), "opened": generators.get_states(generators.on_host())}
                )
                items = self._source.epoch(Start(passing=lambda: self._noting(this, "first")))
            else:
                this = dataclasses.replace(self._loaded)
                self._set_own_state(this.start)
                self._resumed_at = self._training.phase.step
                start = Start(this.position, this.order, this.place)
                start.opening = lambda: self._rewound(this, "opened")
                start.passing = lambda: self._rewound(this, "first")
                with start.opening():
                    items = self._source.epoch(start)
            return self._batches(items, this)

    def _batches(self, items: Iterator[Item], this: _Pass) -> Iterator[Any]:
        tracker, first_step, resumed = self._tracker, self._training.phase.step, this.position > 0
        finished = False
        try:
            while True:
                with without_modes():
                    has_step_ended = self._training.between_steps()
                    if (item := next(items, None)) is None:
                        if has_step_ended:
                            self._training.checkpointer.pause(may_be_edited=False)
                        break
                    loaded, this.order, this.place = item
                    if loaded.warning:
                        tracker.warn(loaded.warning, loaded.warning)
                    rows, self.rows = self._training.next_batch(items, loaded), loaded.samples
                this.position += 1
                self._passes = [*(other for other in self._passes if other is not this), this]
                yield rows
                self._loaded = None
            finished = True
        finally:
            tracker.loaded.pop(items, None)
            trained = self._training.phase.step != first_step or (resumed and finished)
            if trained and (finished or this in self._passes[-1:]):
                self._passes, self._loaded, self._feeds_steps = [this] * (not finished), None, True
            else:
                # A look at the first batch, or an evaluation, is no place to resume from.
                self._passes = [other for other in self._passes if other is not this]
            self.epoch += finished and (trained or not self._feeds_steps)

    @contextmanager
    def _noting(self, this: _Pass, moment: str) -> Iterator[None]:
        this.start[moment] = generators.get_states(generators.on_host())
        yield

    @contextmanager
    def _rewound(self, this: _Pass, moment: str) -> Iterator[None]:
        with generators.forked(generators.on_host()):
            generators.set_states(generators.on_host(), this.start[moment])
            yield

    def _deciders(self) -> list[Any]:
        """The objects whose state decides the order."""
        return [self.original, *self._samplers, *([self.dataset] * self._streamed)]

    def _generators(self) -> list[Any]:
        return own_generators(*self._deciders())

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
        latest = self._passes[-1] if self._passes else _Pass(self._own_state())
        state: dict[str, Any] = {"epoch": self.epoch, **vars(latest)}
        place = {key: x for key, x in state.pop("place").items() if seeking.is_storable(x)}
        return state | {"place": place} if place else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        loaded = _Pass(state["start"], state["position"], state["order"], state.get("place", {}))
        self.epoch, self._loaded = state["epoch"], loaded if loaded.position else None
        self._resumed_at = None
        self._passes = [loaded] if loaded.position else []
        if self.epoch:
            with without_modes(), generators.forked(generators.on_host()):
                self._source.warm_up()
        self._set_own_state(loaded.start)


class LoaderState:
    """A loader's entry in a checkpoint, which does not keep its data set or its workers alive."""

    def __init__(self, loader: PreparedLoader) -> None:
        self._loader = weakref.ref(loader)

    def state_dict(self) -> dict[str, Any]:
        loader = self._loader()
        return DROPPED if loader is None else loader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (loader := self._loader()) is not None and state != DROPPED:
            loader.load_state_dict(state)


def _distinct_parts(dataset: Any, group: Group) -> list[int]:
    """The ranks that have a part of the data of their own. Empty if all have the same rows."""
    length = len(dataset) if isinstance(dataset, Sized) else 0
    difference = inspection.between_ranks(group, dataset, range(length))
    if difference is Difference.NONE:
        return []
    with generators.forked(generators.on_host()):
        generators.seed_host(0)
        ends = [dataset[index] for index in (0, length // 2, length - 1) if length]
    digests = group.gather_numbers([length, comparing.digest(ends)])
    parts = [rank for rank, digest in enumerate(digests) if digests.index(digest) == rank]
    if parts[1:] and difference is not Difference.DISJOINT:
        raise InputError(
            "The loader's data set differs between ranks. Give every rank the whole data set, and "
            "if it is split at random, seed first or make the Engine first."
        )
    return parts if parts[1:] else []
