"""Where a prepared loader's batches come from. The first rank alone decides their order."""

from __future__ import annotations

import copy
import itertools
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from isotrain import pytree
from isotrain.batch import splitting
from isotrain.batch.tracker import RowTracker
from isotrain.errors import IsotrainError
from isotrain.loading.fetching import CountingCollate, Fetcher, Ticket, WorkerStart, unchanged
from isotrain.rng import generators
from isotrain.sharding.batch import BatchShard

# This rank's rows, their shard, and a digest of the epoch's order so far.
Item = tuple[Any, BatchShard, int]


@dataclass
class Start:
    """Begin an epoch at batch `position`. The earlier batches are passed inside `passing`."""

    position: int = 0
    order: int = 0
    passing: Callable[[], AbstractContextManager[None]] = nullcontext


def _from_first_rank(items: Iterator[Any], batch: RowTracker) -> Iterator[Any]:
    """The first rank's items on every rank, each with the shared random stream as it left it."""
    mesh, randomness = batch.mesh, batch.randomness
    if mesh.job.size == 1:
        yield from items
        return
    while True:
        mesh.rollcall.meet("the loader's next batch")
        message = None
        if mesh.job.rank == 0:
            message = list(itertools.islice(items, 1)), randomness.snapshot(everything=True)
        found, snapshot = mesh.host_world.broadcast_object(message)
        randomness.restore(snapshot)
        if not found:
            return
        yield found[0]


class Indexed:
    """A data set with indexes: each rank loads only its own rows."""

    def __init__(self, loader: DataLoader[Any], batch: RowTracker) -> None:
        self._original, self._batch = loader, batch
        mesh, exact = batch.mesh, batch.randomness.exact
        self._isolated = mesh.job.size > 1 or exact
        is_by_row = mesh.data.size == 1 or loader.collate_fn is default_collate
        self._loads_all = batch.view == "global" and not is_by_row
        self._compares = not (is_by_row or self._loads_all)
        self._together: bool | None = True if exact else None
        self._rows_first = True
        self._fetcher = Fetcher(loader.dataset, loader.collate_fn, exact, self._compares)
        self._tickets = _Tickets(self._open)
        self._start: Start | None = None
        self._seed = 0
        self._started = False
        self._inner = DataLoader(
            self._fetcher,
            batch_size=None,
            sampler=self._tickets,
            collate_fn=unchanged,
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            worker_init_fn=WorkerStart(loader.worker_init_fn),
            multiprocessing_context=loader.multiprocessing_context,
            generator=loader.generator,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )

    def warm_up(self) -> None:
        """Start persistent workers, as an earlier epoch would have."""
        if self._inner.persistent_workers and not self._started:
            if not self._isolated:
                self._batch.warn(
                    "persistent workers",
                    "The generators of persistent workers are not saved, so any random numbers "
                    "that they draw differ from the unbroken run's. Pass exact_random=True to the "
                    "Engine, or leave persistent_workers out.",
                )
            self._start, self._started = None, True
            iter(self._inner)

    def epoch(self, start: Start) -> Iterator[Item]:
        """Opened at once, as torch does: zipped loaders must draw their seeds in its order."""
        # Workers that draw from their own streams must draw for the passed batches too.
        reloads = start.position if self._inner.num_workers and not self._isolated else 0
        self._start = Start() if reloads else start
        self._seed, self._started = generators.fingerprint(), True
        fetched = iter(self._inner)
        if reloads:
            passed = [ticket.order for ticket, _, _ in itertools.islice(fetched, reloads)]
            _check_order(passed[-1] if passed else 0, start)
        return self._items(fetched)

    def _items(self, fetched: Iterator[tuple[Ticket, Any, Any]]) -> Iterator[Item]:
        for ticket, rows, samples in fetched:
            shard = ticket.shard
            if self._compares:
                rows = self._as_in_one_process(rows, samples, shard, ticket)
            yield rows, replace(shard, rows_first=self._rows_first), ticket.order

    def _open(self) -> Iterator[Ticket]:
        if self._start is None:
            return iter(())
        # Opened at once, as torch does, since a sampler may draw here.
        assert self._original.batch_sampler is not None
        first = self._batch.mesh.job.rank == 0
        numbered = self._numbered(iter(self._original.batch_sampler if first else ()), self._start)
        return (self._ticket(*item) for item in _from_first_rank(numbered, self._batch))

    def _numbered(self, batches: Iterator[Any], start: Start) -> Iterator[tuple[Any, int, int]]:
        order = 0

        def digested() -> Iterator[Any]:
            nonlocal order
            for indexes in batches:
                indexes = indexes.tolist() if hasattr(indexes, "tolist") else list(indexes)
                order = zlib.crc32(repr(indexes).encode(), order)
                yield indexes

        remaining = digested()
        _pass_earlier(remaining, start)
        _check_order(order, start)
        for position, indexes in enumerate(remaining, start.position):
            yield indexes, generators.mix(self._seed, position), order

    def _ticket(self, indexes: list[Any], seed: int, order: int) -> Ticket:
        data = self._batch.mesh.data
        place = (0, 1) if self._loads_all else (data.index, data.size)
        rows, shard = BatchShard(len(indexes), 0, len(indexes)).split(*place)
        own_seed = seed if self._isolated else None
        return Ticket(indexes[rows], shard, own_seed, order)

    def _as_in_one_process(self, rows: Any, samples: Any, shard: BatchShard, ticket: Ticket) -> Any:
        """Collate all ranks' samples together where a row depends on the others, as in padding."""
        mesh = self._batch.mesh
        shapes = zlib.crc32(repr(splitting.row_shapes(rows, shard.rows)).encode())
        # With the sequence first, the whole batch's length could match its row count by chance.
        said = [shapes, splitting.has_rows_first(rows, shard.rows)]
        by_rank = mesh.rollcall.meet_data("the loader's next batch", said)
        same_shapes = all(row == by_rank[0] for row in by_rank)
        rows_first = all(first for _, first in by_rank)
        self._rows_first &= rows_first
        if not rows_first or (self._together is False and same_shapes):
            return rows
        gathered = mesh.host_data.gather_objects([] if shard.dummy else samples)
        whole = self._fetcher.collate_together([s for some in gathered for s in some], ticket.seed)
        try:
            own = splitting.take_rows(
                whole, shard.total or 0, slice(shard.offset, shard.offset + shard.rows)
            )
        except splitting.NotRowsError:
            # Packed or ragged batches have no rows to cut: each rank's own is as good.
            self._together = self._rows_first = False
            return rows
        if self._together is None and same_shapes:
            differs = any(map(_differ, pytree.leaves(own), pytree.leaves(rows)))
            self._together = [1] in mesh.host_data.gather_numbers([differs])
        return own


def _differ(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return not torch.equal(first, second)
    # Such as a count of the batch's tokens.
    numeric = isinstance(first, int | float | np.generic | np.ndarray)
    return numeric and not np.array_equal(first, second)


@dataclass
class _Tickets:
    open: Callable[[], Iterator[Ticket]]

    def __iter__(self) -> Iterator[Ticket]:
        return self.open()


def _pass_earlier(items: Iterator[Any], start: Start) -> None:
    with start.passing():
        for _ in itertools.islice(items, start.position):
            pass


def _check_order(order: int, start: Start) -> None:
    if order != start.order:
        raise IsotrainError(
            f"Cannot resume at batch {start.position}: the loader does not repeat the order that "
            "it had. Keep the data set, batch size and sampler as they were, and let the sampler "
            "draw from a generator that it holds as an attribute, or from torch's own."
        )


class Streamed:
    """A stream has no indexes to divide, so the first rank reads it for all."""

    def __init__(self, loader: DataLoader[Any], batch: RowTracker) -> None:
        self._batch = batch
        self._counted = (
            type(loader).__iter__ is DataLoader.__iter__ and loader.batch_sampler is not None
        )
        self._loader = copy.copy(loader)
        self._loader.worker_init_fn = WorkerStart(loader.worker_init_fn)
        if self._counted:
            self._loader.collate_fn = CountingCollate(loader.collate_fn)

    def warm_up(self) -> None:
        """A stream's workers start with its first epoch."""

    def epoch(self, start: Start) -> Iterator[Item]:
        mesh = self._batch.mesh
        mesh.rollcall.meet("iterating over a loader")
        read = self._read(iter(self._loader if mesh.job.rank == 0 else ()), start)
        self._batch.randomness.align(mesh.host_world, everything=True)
        return self._items(_from_first_rank(read, self._batch))

    def _items(self, batches: Iterator[tuple[int, Any]]) -> Iterator[Item]:
        data = self._batch.mesh.data
        for count, whole in batches:
            if self._batch.view == "global":
                yield whole, BatchShard(count, 0, count), 0
                continue
            selection, shard = BatchShard(count, 0, count).split(data.index, data.size)
            try:
                yield (
                    splitting.take_rows(whole, count, selection) if data.size > 1 else whole,
                    shard,
                    0,
                )
            except splitting.NotRowsError as error:
                raise IsotrainError(
                    f"Cannot divide the loader's batch among the ranks: it holds {error}. Give "
                    "every array and list one entry for each row, or use a data set with indexes."
                ) from None

    def _read(self, items: Iterator[Any], start: Start) -> Iterator[tuple[int, Any]]:
        _pass_earlier(items, start)
        for item in items:
            yield tuple(item) if self._counted else (splitting.count_rows(item) or 1, item)
