"""What runs in a loader's workers, or in the main process if it has none."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset, get_worker_info

from isotrain.loading.inspection import RankWatch, held_generators
from isotrain.rng import generators


@dataclass(frozen=True)
class Rows:
    """Samples to load, the first of which is row `offset` of the global batch.

    With a `seed`, their augmentation does not touch the shared stream.
    """

    indexes: Sequence[Any]
    offset: int
    seed: int | None


class Fetcher(Dataset[Any]):
    """Stands in for the user's data set. Its index is a function to call with it, in a worker."""

    _dataset: Any
    _by_row: bool

    def __init__(self, dataset: Any, seeds_by_row: bool) -> None:
        vars(self).update(_dataset=dataset, _by_row=seeds_by_row)

    # Workers reach the data set through `get_worker_info().dataset`.
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __getitem__(self, work: Any) -> Any:
        return work(self)

    def collated(self, rows: Rows, collate: Callable[[Any], Any]) -> Any:
        with nullcontext() if rows.seed is None else generators.forked(generators.on_host()):
            if rows.seed is not None and self._by_row:
                samples = []
                for row, index in enumerate(rows.indexes, rows.offset):
                    generators.seed_host(generators.mix(rows.seed, row))
                    samples += self._load([index])
                generators.seed_host(rows.seed)
            else:
                if rows.seed is not None:
                    generators.seed_host(generators.mix(rows.seed, rows.offset))
                samples = self._load(rows.indexes)
            return collate(samples)

    def _load(self, indexes: Sequence[Any]) -> Any:
        if getattr(self._dataset, "__getitems__", None):
            return self._dataset.__getitems__(indexes)
        return [self._dataset[index] for index in indexes]


def worker_number() -> int:
    return 0 if (info := get_worker_info()) is None else info.id


def worker_generators(*owners: Any) -> list[Any]:
    """All that a worker's data set and collate function may draw from."""
    return [*generators.on_host(), *held_generators(*owners)]


@dataclass
class WorkerStart:
    """Lets a worker outlive a SIGTERM to the whole job, so that the job can save first.

    Around the user's `worker_init_fn`, it may begin to `watch`, and may `resume` the worker.
    """

    then: Callable[[int], None] | None
    watch: RankWatch | None = None
    resume: Callable[[int], None] | None = None

    def __call__(self, worker: int) -> None:
        if hasattr(signal, "sigwaitinfo"):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=_obey_only_the_parent, daemon=True).start()
        if self.watch is not None:
            self._watching = ExitStack()
            self._watching.enter_context(self.watch.watching())
        for function in filter(None, (self.then, self.resume)):
            function(worker)


def _obey_only_the_parent() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)
