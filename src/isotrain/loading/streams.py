"""Load a stream. It has no indexes to divide, so whichever rank reads a batch deals it out.

The first rank reads for all, unless the data divides itself by rank. Then each reads its own part,
and they take turns to supply a global batch, as the workers of one DataLoader do.
"""

from __future__ import annotations

import copy
import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from isotrain.batch import splitting
from isotrain.batch.tracker import RowTracker
from isotrain.errors import IsotrainError
from isotrain.loading import comparing, fetching, inspection, seeking
from isotrain.loading.collating import Collator
from isotrain.loading.dealing import Dealer
from isotrain.loading.fetching import WorkerStart
from isotrain.loading.inspection import Difference, RankWatch
from isotrain.loading.sampling import samplers_of
from isotrain.loading.seeking import Bookmark
from isotrain.loading.source import Item, Start, distinct_readers
from isotrain.rng import generators
from isotrain.runtime import objects
from isotrain.runtime.rollcall import NEXT_BATCH

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Read:
    """A global batch's shards, and the state of the worker that read it."""

    shards: list[Any]
    digest: int
    worker: int = 0
    state: Any = None
    is_full: bool = True

    def pin_memory(self) -> _Read:
        return replace(self, shards=[loaded.pin_memory() for loaded in self.shards])


@dataclass
class _Reading:
    """Takes the place of the collate function."""

    collate: Callable[[Any], Any]
    collator: Collator
    dataset: Any
    batch_size: int | None
    is_batched: bool
    is_sent: bool
    # A digest is needed of the first batch, and of each one that a resume may read again.
    seeks: bool
    _is_first: bool = True

    def __call__(self, samples: Any) -> _Read:
        if not self.is_batched:
            read = self.ready(self.collate(samples))
        else:
            is_full = self.batch_size in (None, len(samples))
            read = replace(
                self._read(*self.collator.collate(samples, len(samples))), is_full=is_full
            )
        dataset = self.dataset if (info := get_worker_info()) is None else info.dataset
        if not (isinstance(dataset, IterableDataset) and seeking.can_seek(dataset)):
            return read
        seeking.forget_start(dataset)
        own = generators.get_states(generators.on_host()) if info else None
        state = copy.deepcopy(dataset.state_dict()), own  # type: ignore[attr-defined]
        return replace(read, worker=fetching.worker_number(), state=state)

    def ready(self, whole: Any) -> _Read:
        return self._read(whole, self.collator.cut(whole, splitting.count_rows(whole) or 1))

    def _read(self, whole: Any, shards: list[Any]) -> _Read:
        digest = comparing.digest(whole) if self.seeks or self._is_first else 0
        self._is_first = False
        return _Read([*map(objects.dumps, shards)] if self.is_sent else shards, digest)


def _resume_worker(states: dict[int, Any], worker: int) -> None:
    if worker in states and (info := get_worker_info()) is not None:
        state, own = states[worker]
        info.dataset.load_state_dict(state)  # type: ignore[attr-defined]
        generators.set_states(generators.on_host(), own)


class Reader:
    """This rank's reading of the user's loader. Each batch comes with the place after it."""

    def __init__(
        self, loader: DataLoader[Any], tracker: RowTracker, is_registered: Callable[[Any], bool]
    ) -> None:
        self._original, self._is_registered = loader, is_registered
        is_sent = tracker.mesh.job.size > 1
        self._reading = _Reading(
            *(loader.collate_fn, Collator(loader.collate_fn, tracker), loader.dataset),
            *(loader.batch_size, loader.batch_sampler is not None, is_sent),
            seeks=seeking.can_seek(loader) or seeking.can_seek(loader.dataset),
        )
        # A subclass's own `__iter__` may do anything with what is collated.
        self._is_plain = type(loader).__iter__ is DataLoader.__iter__
        self._pins = loader.pin_memory and not is_sent
        self.watch = RankWatch() if is_sent else None
        self._loader = self._copy()

    def _copy(self) -> Any:
        loader = copy.copy(self._original)
        loader.worker_init_fn = WorkerStart(loader.worker_init_fn)
        loader.pin_memory = self._pins
        if self._is_plain:
            loader.collate_fn = self._reading
        return loader

    @property
    def _in_main(self) -> Any:
        """What has a `state_dict` that follows the reading in this process, if anything."""
        stream = self._loader.dataset if self._is_plain else self._loader
        is_here = isinstance(stream, IterableDataset) and not self._loader.num_workers
        is_here |= not self._is_plain
        return stream if is_here and seeking.can_seek(stream) else None

    def open(self, start: Start) -> Iterator[tuple[_Read, dict[str, Any]]]:
        # Released checkpoints have only the position.
        taken, place = start.place.get("taken", start.position), start.place
        # A conversion to another format takes the states apart.
        is_whole = isinstance(place.get("bookmark", {}).get("states"), dict)
        is_alike = is_whole and place.get("workers") == self._loader.num_workers
        bookmark = Bookmark(**place["bookmark"]) if is_alike else Bookmark()
        stream, initial = self._in_main, place.get("initial")
        if stream is not None and not taken and self._is_plain:
            initial = copy.deepcopy(stream.state_dict())
        if bookmark.states:
            return self._sought(self._opened(bookmark.states), bookmark, taken, initial, start)
        if taken and initial is None and stream is not None and self._is_registered(stream):
            # Loading the checkpoint has moved it already.
            return self._placed(self._opened({}), taken, Bookmark(), None)
        return self._replayed(taken, initial, start)

    def _opened(self, states: dict[int, Any]) -> Iterator[_Read]:
        hook = self._loader.worker_init_fn
        if states and (stream := self._in_main) is not None:
            stream.load_state_dict(copy.deepcopy(states[0][0]))
        elif states:
            hook.resume = functools.partial(_resume_worker, states)
        hook.watch = self.watch
        try:
            with self.watch.watching() if self.watch else nullcontext():
                batches = iter(self._loader)
        finally:
            hook.resume = hook.watch = None
        return batches if self._is_plain else map(self._finished, batches)

    def _finished(self, whole: Any) -> _Read:
        read, stream = self._reading.ready(whole), self._in_main
        return read if stream is None else replace(read, state=(stream.state_dict(), None))

    def _sought(
        self, reads: Iterator[_Read], bookmark: Bookmark, taken: int, initial: Any, start: Start
    ) -> Iterator[tuple[_Read, dict[str, Any]]]:
        count = len(bookmark.digests)
        placed = self._placed(reads, taken - count, Bookmark(bookmark.states), initial)
        with generators.forked(host := generators.on_host()):
            if bookmark.generators is not None:
                generators.set_states(host, bookmark.generators)
            digests = tuple(read.digest for read, _ in itertools.islice(placed, count))
        if digests != bookmark.digests:
            _log.warning(
                "The stream's state_dict does not restore all that decides its rows, such as a "
                "shuffle buffer. So its first %d batches are read again.",
                taken,
            )
            self._loader = self._copy()
            with start.opening():
                placed = self._replayed(taken, initial, start)
        yield from placed

    def _replayed(
        self, taken: int, initial: Any, start: Start
    ) -> Iterator[tuple[_Read, dict[str, Any]]]:
        stream = self._in_main if taken else None
        if stream is not None and not seeking.forget_start(stream) and initial is not None:
            stream.load_state_dict(copy.deepcopy(initial))
        placed = self._placed(self._opened({}), 0, Bookmark(), initial)

        def later() -> Iterator[tuple[_Read, dict[str, Any]]]:
            with start.passing():
                for _ in itertools.islice(placed, taken):
                    pass
            yield from placed

        return later()

    def _placed(
        self, reads: Iterator[_Read], taken: int, bookmark: Bookmark, initial: Any
    ) -> Iterator[tuple[_Read, dict[str, Any]]]:
        draws_here = self._in_main is not None
        while True:
            before = generators.get_states(generators.on_host()) if draws_here else None
            if (read := next(reads, None)) is None:
                return
            place: dict[str, Any] = {"taken": (taken := taken + 1)}
            if read.state is not None:
                bookmark = bookmark.after(
                    read.worker, read.state, read.digest, read.is_full, before
                )
                place |= {"bookmark": bookmark.stored(), "initial": initial}
                place["workers"] = self._loader.num_workers
            yield read, place


class Streamed:
    def __init__(
        self, loader: DataLoader[Any], tracker: RowTracker, is_registered: Callable[[Any], bool]
    ) -> None:
        self._tracker, self._mesh, self._rank = tracker, tracker.mesh, tracker.mesh.job.rank
        self._original, self._reader = loader, Reader(loader, tracker, is_registered)
        self._dealer = Dealer(self._mesh, loader.pin_memory)
        # Unknown until the first batch has been read.
        self._readers: list[int] | None = [0] if self._mesh.job.size == 1 else None
        self._differs = False

    def warm_up(self) -> None:
        """A stream's workers start with its first pass."""

    def epoch(self, start: Start) -> Iterator[Item]:
        mesh, randomness = self._mesh, self._tracker.randomness
        if start.position:
            self._readers = self._saved_readers(start.place)
        if mesh.job.size == 1:
            return (Item(read.shards[0], 0, place) for read, place in self._reader.open(start))
        mesh.rollcall.meet("iterating over a loader")
        randomness.align(mesh.host_world, everything=True)
        if self._readers is None:
            loader = self._original
            held = loader.dataset, loader.worker_init_fn, *samplers_of(loader)
            self._differs = inspection.between_ranks(mesh.host_world, *held) is Difference.DISJOINT
        opening = generators.get_states(generators.on_host())
        reads = self._reader.open(start) if self._rank in (self._readers or [0]) else iter(())
        randomness.align(mesh.host_world, everything=True)
        return self._items(reads, start, opening)

    def _saved_readers(self, place: dict[str, Any]) -> list[int]:
        readers: list[int] = place.get("readers", [0])
        if readers != [0] and place["mesh"] != self._mesh.sizes:
            raise IsotrainError(
                "Cannot resume inside a pass in another layout, since the loader's data divides "
                "itself by rank. Resume in the saved layout, or from the end of a pass."
            )
        return readers

    def _items(self, reads: Iterator[Any], start: Start, opening: Any) -> Iterator[Item]:
        randomness, is_first = self._tracker.randomness, self._rank == 0
        own, last = {"taken": 0} | start.place, start.place.get("last", -1)
        if self._readers is None:
            reads = self._settled(reads, start, opening)
        readers = self._readers or [0]
        # A lone reader's workers have a batch each ready, so one exchange can deal them all.
        most = max(self._original.num_workers, 1) if len(readers) == 1 else 1
        last = -1 if last == readers[-1] else last
        while True:
            with nullcontext() if is_first else generators.forked(generators.on_host()):
                found = [*itertools.islice(reads, most if self._rank > last else 0)]
            snapshot = randomness.snapshot(everything=True) if is_first else None
            by_shard = [
                objects.dumps(([read.shards[shard] for read, _ in found], snapshot))
                for shard in range(self._mesh.data.size if found or is_first else 0)
            ]
            sent = [by_shard[shard] if by_shard else b"" for shard in self._dealer.shard_of]
            received = [
                (r, objects.loads(m)) for r, m in enumerate(self._dealer.exchange(sent)) if len(m)
            ]
            randomness.restore(received[0][1][1])
            if last < 0 and not any(shards for _, (shards, _) in received):
                return
            for rank, (shards, _) in received:
                for number, shard in enumerate(shards):
                    own = found[number][1] if rank == self._rank else own
                    place = own | {"readers": readers, "last": rank, "mesh": self._mesh.sizes}
                    yield Item(self._dealer.opened(shard), 0, place)
            last = -1

    def _settled(self, reads: Iterator[Any], start: Start, opening: Any) -> Iterator[Any]:
        """Finds out which ranks read. The others only try if the data may depend on the rank."""
        group, watch, host = self._mesh.host_world, self._reader.watch, generators.on_host()
        assert watch is not None
        self._mesh.rollcall.meet(NEXT_BATCH)
        with watch.watching():
            first = [*itertools.islice(reads, 1)]
        self._readers = [0]
        if group.broadcast_object(watch.has_asked) or self._differs:
            if self._rank:
                with generators.forked(host):
                    with generators.forked(host):
                        generators.set_states(host, opening)
                        reads = self._reader.open(start)
                    first = [*itertools.islice(reads, 1)]
            self._readers = distinct_readers(self._tracker, first[0][0].digest if first else None)
        self._reader.watch = None
        return itertools.chain(first, reads) if self._rank in self._readers else iter(())
