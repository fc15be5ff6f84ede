"""How Accelerate deals a loader's rows to processes.

A round is what all processes take in one step: one batch each, or with `split`, one batch between
them. A short last round is filled with the first rows of the pass, and `gather_for_metrics` cuts
them off again.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, cast

from torch.utils.data import IterableDataset

from isotrain.errors import InputError


@dataclass(frozen=True)
class Deal:
    index: int
    processes: int
    batch_size: int | None  # None if batches vary
    split: bool
    drop_last: bool

    def __post_init__(self) -> None:
        if self.split and self.batch_size and self.batch_size % self.processes:
            raise InputError(
                f"With split_batches, the batch size ({self.batch_size}) must be a multiple of "
                f"the number of processes ({self.processes})."
            )

    @property
    def batches(self) -> int:
        """The loader's batches in a round."""
        return 1 if self.split else self.processes

    @property
    def rows(self) -> int:
        """The rows in a whole round, if batches have a size."""
        return (self.batch_size or 0) * self.batches

    def rounds(self, batches: int) -> int:
        return batches // self.batches if self.drop_last else math.ceil(batches / self.batches)

    def share(self, rows: list[Any]) -> list[Any]:
        """This process's rows of a round."""
        each = self.rows // self.processes
        return rows[self.index * each : (self.index + 1) * each]


def in_rounds(items: Iterable[Any], count: int) -> Iterator[list[Any]]:
    source = iter(items)
    while taken := list(itertools.islice(source, count)):
        yield taken


def filled(items: list[Any], count: int, first: list[Any]) -> list[Any]:
    return list(itertools.islice(itertools.chain(items, itertools.cycle(first)), count))


class DealtBatches:
    """This process's batches of indices. `remainder` is the real rows of a short last round."""

    def __init__(self, source: Iterable[Any], deal: Deal, even: bool) -> None:
        if deal.split and not deal.batch_size and deal.processes > 1:
            raise InputError("split_batches needs a loader or a batch sampler with a batch_size.")
        self.batch_sampler = source
        self.batch_size = deal.batch_size
        self.skip = 0
        self.remainder = 0
        self._deal = deal
        self.even_batches = even

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.batch_sampler, name)

    @property
    def _even(self) -> bool:
        return self.even_batches and self._deal.processes > 1

    def __len__(self) -> int:
        deal, batches = self._deal, len(cast(Sized, self.batch_sampler))
        if self._even or deal.drop_last or deal.split:
            return deal.rounds(batches)
        return len(range(deal.index, batches, deal.processes))

    def __iter__(self) -> Iterator[Any]:
        self.remainder = 0
        yield from itertools.islice(self._batches(), self.skip, None)

    def _batches(self) -> Iterator[Any]:
        deal, first = self._deal, list[Any]()
        rounds = in_rounds(self.batch_sampler, deal.batches)
        current = next(rounds, None)
        while current is not None:
            first = first or current
            whole = len(current) == deal.batches and (
                deal.batch_size is None or len(current[-1]) >= deal.batch_size
            )
            # Only a short round looks ahead, since a sampler may draw when it is read.
            following = None if whole else next(rounds, None)
            if not whole and following is None:
                yield from self._last(current, first)
                return
            split = deal.split and deal.processes > 1
            yield (
                deal.share(list(current[0])) if split else current[0 if deal.split else deal.index]
            )
            current = next(rounds, None) if whole else following

    def _last(self, batches: list[Any], first: list[Any]) -> Iterator[Any]:
        deal = self._deal
        if deal.drop_last:
            return
        if all(isinstance(batch, Sized) for batch in batches):
            self.remainder = sum(map(len, batches))
        if deal.batch_size is None:
            batches = filled(batches, deal.processes, first) if self._even else batches
            yield from batches[deal.index : deal.index + 1]
            return
        rows = [*itertools.chain(*batches)]
        if self._even:
            rows = filled(rows, deal.rows, [*itertools.chain(*first)])
        if own := deal.share(rows):
            yield own


class DealtStream(IterableDataset[Any]):
    """This process's rows of an iterable dataset that every process reads."""

    def __init__(self, dataset: Any, deal: Deal) -> None:
        self.dataset = dataset
        self._deal = deal

    def __len__(self) -> int:
        deal, rows = self._deal, len(self.dataset)
        rounds = rows // deal.rows if deal.drop_last else math.ceil(rows / deal.rows)
        return rounds * deal.rows // deal.processes

    def __iter__(self) -> Iterator[Any]:
        deal, first = self._deal, list[Any]()
        for rows in in_rounds(self.dataset, deal.rows):
            first = first or rows
            if len(rows) == deal.rows or not deal.drop_last:
                yield from deal.share(filled(rows, deal.rows, first))
