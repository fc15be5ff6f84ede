"""The order of a pass over a data set with indexes, which every rank must know."""

from __future__ import annotations

import itertools
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils import data

from isotrain.batch.tracker import RowTracker
from isotrain.errors import IsotrainError
from isotrain.loading import inspection
from isotrain.loading.inspection import Difference, RankWatch
from isotrain.loading.source import Start, distinct_readers
from isotrain.rng import generators
from isotrain.runtime.rollcall import NEXT_BATCH

# Their order follows from their attributes and the generators' state at their first batch.
_REPEATABLE = (
    *(data.BatchSampler, data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler),
    *(data.WeightedRandomSampler, list, tuple, range),
)
# A custom sampler is not read ahead until the loop has taken this many batches from it.
_OBSERVED = 2


class Batch(NamedTuple):
    """A global batch's `indexes`, and a digest of the pass's order up to it."""

    position: int
    indexes: list[Any]
    order: int


def samplers_of(loader: data.DataLoader[Any]) -> list[Any]:
    inner = getattr(loader.batch_sampler, "sampler", None)
    return [each for each in (loader.sampler, loader.batch_sampler, inner) if each is not None]


def own_generators(*owners: Any) -> list[Any]:
    held = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    return [*filter(generators.is_generator, held)]


class Order:
    """Gives a pass's batches in rounds of up to `ahead`, alike on every rank.

    torch's samplers run on every rank, with nothing to exchange. Any other runs on the first, which
    broadcasts each round, unless it divides the data by rank.
    """

    def __init__(self, loader: data.DataLoader[Any], tracker: RowTracker, ahead: int) -> None:
        self._loader, self._tracker, self._ahead = loader, tracker, ahead
        self._samplers, self._group = samplers_of(loader), tracker.mesh.host_world
        self._own = own_generators(loader, *self._samplers)
        # How far the reference has run its sampler ahead of the loop.
        self._prefetched = loader.num_workers * (loader.prefetch_factor or 0)
        self._states: deque[tuple[int, Any]] = deque(maxlen=ahead * (self._prefetched + 1) + 1)
        self._watch = RankWatch() if self._group.size > 1 else None

    def align(self) -> None:
        """Give every rank the first one's generators."""
        if self._group.size > 1:
            self._tracker.mesh.rollcall.meet(NEXT_BATCH)
            found = [*generators.all_generators(self._tracker.mesh.device), *self._own]
            generators.set_states(found, self._group.broadcast_object(generators.get_states(found)))

    def rewind(self, taken: int) -> None:
        """Undo what reading ahead drew from the samplers' generators, when a pass is abandoned."""
        if states := dict(self._states).get(taken + self._prefetched):
            generators.set_states(self._own, states)

    def rounds(self, start: Start) -> Iterator[list[Batch]]:
        """Opened at once, as torch does, since a sampler may draw here."""
        assert self._loader.batch_sampler is not None
        if self._watch is None:
            return self._rounds(map(_listed, iter(self._loader.batch_sampler)), start)
        with self._watch.watching():
            return self._rounds(map(_listed, iter(self._loader.batch_sampler)), start)

    def _rounds(self, batches: Iterator[list[Any]], start: Start) -> Iterator[list[Batch]]:
        self._states.clear()
        self.align()
        with start.passing():
            batches, is_everywhere = self._agreed(batches)
            numbered = self._numbered(batches)
            passed = deque(itertools.islice(numbered, start.position), maxlen=1)
        order = passed[0].order if passed else 0
        check_order(order if is_everywhere else self._group.broadcast_object(order), start)
        if all(type(each) in _REPEATABLE for each in self._samplers):
            rounds = iter(lambda: [*itertools.islice(numbered, self._ahead)], [])
        else:
            rounds = self._observed(numbered, 1 if is_everywhere else self._ahead)
        yield from rounds if is_everywhere else self._from_first_rank(rounds)

    def _agreed(self, batches: Iterator[list[Any]]) -> tuple[Iterator[list[Any]], bool]:
        """Draws the first batch. Returns all of them, and whether every rank has the right ones."""
        if self._watch is None:
            first = [*itertools.islice(batches, 1)]
            return itertools.chain(first, batches), True
        dataset = self._loader.dataset
        difference = inspection.between_ranks(self._group, *self._samplers, without=dataset)
        with self._watch.watching():
            first = [*itertools.islice(batches, 1)]
        batches = itertools.chain(first, batches)
        said = self._group.gather_numbers([self._watch.has_asked, _digest(first)])
        if difference is Difference.DISJOINT or any(asked for asked, _ in said):
            readers = distinct_readers(self._tracker, _digest(first) if first else None)
            if readers != [0]:
                return self._in_turn(batches, readers), True
        is_alike = difference is Difference.NONE and all(each == said[0] for each in said)
        if is_alike and all(type(each) in _REPEATABLE for each in self._samplers):
            return batches, True
        return batches if self._group.index == 0 else iter(()), False

    def _in_turn(self, batches: Iterator[list[Any]], readers: list[int]) -> Iterator[list[Any]]:
        own = batches if self._group.index in readers else iter(())
        while True:
            self._tracker.mesh.rollcall.meet(NEXT_BATCH)
            found = [*filter(None, self._group.gather_objects(next(own, None)))]
            self.align()
            if not found:
                return
            yield from found

    def _numbered(self, batches: Iterator[list[Any]]) -> Iterator[Batch]:
        order = 0
        for position, indexes in enumerate(batches):
            order = _digest(indexes, order)
            if self._own and self._ahead > 1:
                self._states.append((position + 1, generators.get_states(self._own)))
            yield Batch(position, indexes, order)

    def _observed(self, batches: Iterator[Batch], most: int) -> Iterator[list[Batch]]:
        """A custom sampler is read ahead only while that changes nothing."""
        ahead, seen = 1, None
        for count in itertools.count(1):
            is_edited = most > 1 and seen not in (None, self._stamp())
            before = most > 1 and _shared_stream()
            if not (found := [*itertools.islice(batches, 1 if is_edited else ahead)]):
                return
            if is_edited or (before and _shared_stream() != before):
                if ahead > 1:
                    self._tracker.warn(
                        "sampler read ahead",
                        f"The loader's sampler was read {ahead} batches ahead, and has since been "
                        "changed by the loop, or has begun to draw from the loop's generators. So "
                        "some batches differ from one process's. Change it between passes, and "
                        "give it a generator of its own.",
                    )
                most = 1
            ahead = most if count >= _OBSERVED + self._prefetched else 1
            seen = self._stamp() if most > 1 else None
            yield found

    def _stamp(self) -> Any:
        return inspection.stamp(*self._samplers, without=self._loader.dataset)

    def _from_first_rank(self, rounds: Iterator[list[Batch]]) -> Iterator[list[Batch]]:
        """With the shared stream as the sampler has left it."""
        randomness, is_first = self._tracker.randomness, self._group.index == 0
        while True:
            self._tracker.mesh.rollcall.meet(NEXT_BATCH)
            message = (next(rounds, []), randomness.snapshot(everything=True)) if is_first else None
            found, snapshot = self._group.broadcast_object(message)
            randomness.restore(snapshot)
            if not found:
                return
            yield found


def _listed(indexes: Any) -> list[Any]:
    return indexes.tolist() if hasattr(indexes, "tolist") else list(indexes)


def _digest(indexes: list[Any], earlier: int = 0) -> int:
    return zlib.crc32(repr(indexes).encode(), earlier)


def _shared_stream() -> int:
    return generators.digest(generators.on_host())


def check_order(order: int, start: Start) -> None:
    if order != start.order:
        raise IsotrainError(
            f"Cannot resume at batch {start.position}: the loader does not repeat the order that "
            "it had. Keep the data set, batch size and sampler as they were, and let the sampler "
            "draw from a generator that it holds as an attribute, or from torch's own."
        )
