"""Load this rank's rows of one global batch, in the main process or in a loader's worker."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Dataset

from isotrain.rng import generators
from isotrain.sharding.batch import BatchShard


@dataclass(frozen=True)
class Ticket:
    """Which rows to load. With a `seed`, their augmentation does not touch the shared stream."""

    indexes: Sequence[Any]
    shard: BatchShard
    seed: int | None
    order: int


def _isolated(seed: int | None) -> AbstractContextManager[None]:
    host = generators.all_generators(torch.device("cpu"))
    return nullcontext() if seed is None else generators.forked(host)


class Fetcher(Dataset[Any]):
    """Stands in for the user's dataset, and takes a whole ticket as its index."""

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], by_row: bool, keep_samples: bool
    ) -> None:
        self._dataset = dataset
        self._collate = collate
        self._by_row = by_row
        self._keep_samples = keep_samples

    def __getattr__(self, name: str) -> Any:
        # Workers reach the dataset through `get_worker_info().dataset`.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __getitem__(self, ticket: Ticket) -> tuple[Ticket, Any, Any]:
        with _isolated(ticket.seed):
            if self._by_row and ticket.seed is not None:
                samples = []
                for row, index in enumerate(ticket.indexes, ticket.shard.offset):
                    generators.seed_host(generators.mix(ticket.seed, row))
                    samples += self._load([index])
                generators.seed_host(ticket.seed)
            else:
                if ticket.seed is not None:
                    generators.seed_host(generators.mix(ticket.seed, ticket.shard.offset))
                samples = self._load(ticket.indexes)
            # A collate function may change its samples.
            kept = [copied(sample) for sample in samples] if self._keep_samples else None
            return ticket, self._collate(samples), kept

    def collate_together(self, samples: list[Any], seed: int | None) -> Any:
        with _isolated(seed):
            if seed is not None:
                generators.seed_host(seed)
            return self._collate(samples)

    def _load(self, indexes: Sequence[Any]) -> Any:
        if getattr(self._dataset, "__getitems__", None):
            return self._dataset.__getitems__(indexes)
        return [self._dataset[index] for index in indexes]


def copied(sample: Any) -> Any:
    return sample.copy() if isinstance(sample, dict | list) else sample


def unchanged(value: Any) -> Any:
    return value


@dataclass
class CountingCollate:
    """Collates as the user's function does, and says how many samples there were."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> tuple[int, Any]:
        return len(samples), self.collate(samples)


@dataclass
class WorkerStart:
    """Lets a worker outlive a SIGTERM to the whole job, so that the job can save first."""

    then: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        if hasattr(signal, "sigwaitinfo"):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=_obey_only_the_parent, daemon=True).start()
        if self.then is not None:
            self.then(worker)


def _obey_only_the_parent() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)
