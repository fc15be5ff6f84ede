"""Load a data set with indexes, with each rank doing 1/N of the work.

Under the default collate function, rows do not depend on each other, and each rank loads its own.
Any other must see the whole batch: in a round of N steps, each rank loads and collates one step's,
and one all-to-all deals out the shards.
"""

from __future__ import annotations

import functools
import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, default_collate

from isotrain.batch.splitting import Loaded
from isotrain.batch.tracker import RowTracker
from isotrain.loading import fetching, inspection
from isotrain.loading.collating import Collator
from isotrain.loading.dealing import Dealer
from isotrain.loading.fetching import Fetcher, Rows, WorkerStart
from isotrain.loading.sampling import Batch, Order, check_order
from isotrain.loading.source import Item, Start
from isotrain.rng import generators
from isotrain.runtime import objects
from isotrain.sharding.batch import BatchShard


@dataclass
class _Done:
    """A round's batches, what was loaded for it, and the state of the worker's generators."""

    batches: list[Batch]
    result: Any
    states: dict[int, Any]

    def pin_memory(self) -> _Done:
        return replace(self, result=self.result and self.result.pin_memory())


class _Loading(Fetcher):
    """The work for one round. Each worker has a copy."""

    _collator: Collator | None
    _place: tuple[int, int]

    def __init__(self, loader: DataLoader[Any], tracker: RowTracker, takes_turns: bool) -> None:
        super().__init__(loader.dataset, tracker.randomness.exact)
        is_default, data = loader.collate_fn is default_collate, tracker.mesh.data
        collator = None if is_default else Collator(loader.collate_fn, tracker, takes_turns)
        vars(self).update(_collator=collator, _place=(data.index, data.size))

    def own_shard(self, batch: Batch, seed: int | None) -> Loaded:
        if self._collator is not None:
            return self._shards(batch, seed)[self._place[0]]
        count = len(batch.indexes)
        selection, shard = BatchShard(count, 0, count).split(*self._place)
        rows = Rows(batch.indexes[selection], shard.offset, seed)
        return Loaded(self.collated(rows, default_collate), shard, count)

    def all_shards(self, batch: Batch, seed: int | None) -> list[bytes] | None:
        shards = self._shards(batch, seed)
        try:
            return [*map(objects.dumps, shards)]
        except (pickle.PicklingError, AttributeError, TypeError):
            # Each rank will then load this batch for itself.
            return None

    def _shards(self, batch: Batch, seed: int | None) -> list[Loaded]:
        assert self._collator is not None
        collate = functools.partial(self._collator.collate, count=len(batch.indexes))
        shards: list[Loaded] = self.collated(Rows(batch.indexes, 0, seed), collate)[1]
        return shards

    def generators(self) -> list[Any]:
        return fetching.worker_generators(self._dataset, self._collator)


@dataclass(frozen=True)
class _Ticket:
    """Tells a worker to `load` one of a round's `batches`, if any."""

    batches: list[Batch]
    load: Callable[[_Loading], Any] | None
    # Unless None, the worker draws from its own generators, and first sets them to its entry.
    states: dict[int, Any] | None

    def __call__(self, loading: _Loading) -> _Done:
        worker, own = fetching.worker_number(), [] if self.states is None else loading.generators()
        if self.states and len(self.states.get(worker, ())) == len(own):
            generators.set_states(own, self.states[worker])
        result = self.load and self.load(loading)
        return _Done(self.batches, result, {worker: generators.get_states(own)} if own else {})


class Indexed:
    def __init__(self, loader: DataLoader[Any], tracker: RowTracker) -> None:
        self._original, self._tracker, self._mesh = loader, tracker, tracker.mesh
        self._is_seeded = self._mesh.job.size > 1 or tracker.randomness.exact
        takes_turns = self._mesh.data.size > 1 and loader.collate_fn is not default_collate
        self._dealer = Dealer(self._mesh, loader.pin_memory) if takes_turns else None
        self._order = Order(loader, tracker, self._mesh.job.size if takes_turns else 1)
        self._loading = _Loading(loader, tracker, takes_turns)
        self._start: Start | None = None
        self._seed, self._started = 0, False
        self._inner = DataLoader(
            self._loading,
            batch_size=None,
            sampler=_Reopened(self._tickets),
            collate_fn=_unchanged,
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory and not takes_turns,
            timeout=loader.timeout,
            worker_init_fn=WorkerStart(loader.worker_init_fn),
            multiprocessing_context=loader.multiprocessing_context,
            generator=loader.generator,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )

    @property
    def _workers_draw(self) -> bool:
        """Whether the workers' own generators are in use, as in the reference."""
        return self._inner.num_workers > 0 and not self._is_seeded

    def warm_up(self) -> None:
        if self._inner.persistent_workers and not self._started:
            if not self._is_seeded:
                self._tracker.warn(
                    "persistent workers",
                    "The generators of persistent workers are not saved between passes, so any "
                    "random numbers that they draw differ from the unbroken run's. Pass "
                    "exact_random=True to the Engine, or leave persistent_workers out.",
                )
            self._start, self._started = None, True
            iter(self._inner)

    def epoch(self, start: Start) -> Iterator[Item]:
        if not isinstance(start.place.get("workers"), dict):
            # A conversion to another format has taken the states apart.
            start = replace(start, place={})
        # Without their generators' states, workers must draw for the passed batches again.
        reloads = start.position if self._workers_draw and not start.place else 0
        self._order.align()
        self._start = Start() if reloads else start
        self._seed, self._started = generators.fingerprint(), True
        fetched = iter(self._inner)
        items = self._own(fetched, start.place) if self._dealer is None else self._dealt(fetched)
        if reloads:
            check_order([0, *(item.order for item in itertools.islice(items, reloads))][-1], start)
        return items

    def _tickets(self) -> Iterator[_Ticket]:
        if (start := self._start) is None:
            return iter(())
        rounds, seed = self._order.rounds(start), self._seed
        states = start.place.get("workers", {}) if self._workers_draw else None
        # Empty tickets, so that each batch goes to the worker that it went to before.
        idle = start.position % self._inner.num_workers if states else 0

        def tickets() -> Iterator[_Ticket]:
            yield from [_Ticket([], None, None)] * idle
            for number, batches in enumerate(rounds):
                is_first = states is None or number < self._inner.num_workers
                yield _Ticket(batches, self._work(batches, seed), states if is_first else {})

        return tickets()

    def _work(self, batches: list[Batch], seed: int) -> Callable[[_Loading], Any] | None:
        own = [b for b in batches if self._dealer is None or self._owner(b) == self._mesh.job.rank]
        if not own:
            return None
        load = _Loading.own_shard if self._dealer is None else _Loading.all_shards
        return functools.partial(load, batch=own[0], seed=self._seed_for(own[0], seed))

    def _owner(self, batch: Batch) -> int:
        return batch.position % self._mesh.job.size

    def _seed_for(self, batch: Batch, seed: int) -> int | None:
        return generators.mix(seed, batch.position) if self._is_seeded else None

    def _own(self, fetched: Iterator[_Done], place: dict[str, Any]) -> Iterator[Item]:
        workers = place.get("workers", {})
        for done in (done for done in fetched if done.batches):
            workers = workers | done.states
            yield Item(done.result, done.batches[0].order, {"workers": workers} if workers else {})

    def _dealt(self, fetched: Iterator[_Done]) -> Iterator[Item]:
        dealer, loader, seed = self._dealer, self._original, self._seed
        assert dealer is not None
        # The loop's changes do not reach workers, in the reference either.
        watched = () if loader.num_workers else (loader.dataset, loader.collate_fn)
        for done in fetched:
            batches, shards = done.batches, done.result
            messages = dealer.exchange([shards[i] if shards else b"" for i in dealer.shard_of])
            loaded_with = inspection.stamp(*watched)
            for batch in batches:
                message = messages[self._owner(batch)]
                if len(message) and (
                    batch is batches[0] or inspection.stamp(*watched) == loaded_with
                ):
                    loaded = dealer.opened(message)
                else:
                    loaded = self._loading.own_shard(batch, self._seed_for(batch, seed))
                try:
                    yield Item(loaded, batch.order, {})
                except GeneratorExit:
                    self._order.rewind(batch.position + 1)
                    raise


@dataclass
class _Reopened:
    open: Callable[[], Iterator[_Ticket]]

    def __iter__(self) -> Iterator[_Ticket]:
        return self.open()


def _unchanged(value: Any) -> Any:
    return value
