"""A training loader whose saved position is that of Lightning's loop."""

import copy
from collections.abc import Iterator
from typing import Any

from isotrain.engine import Engine


class TrainingLoader:
    """Lightning reads one batch ahead in a stream, and never asks for one after an epoch's last."""

    def __init__(self, loader: Any, engine: Engine, loop: Any) -> None:
        self._original, self._engine, self._loop = loader, engine, loop
        self._prepared: Any = engine.prepare(loader)
        self._pass: Any = None
        self._before_latest: dict[str, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._prepared, name)

    def __len__(self) -> int:
        return len(self._prepared)

    def __iter__(self) -> Iterator[Any]:
        # Lightning still holds the last pass, which the loader would take for an unfinished one.
        if self._pass is not None:
            self._pass.close()
        # Opened at once, as torch does, since a sampler may draw here.
        self._pass = iter(self._prepared)
        return self._batches(self._pass)

    def _batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            yield batch
            if self._loop._data_fetcher.length is None:
                self._before_latest = self._prepared.state_dict()

    def state_dict(self) -> Any:
        if has_read_epoch(self._loop):
            # A loader that has not been read is at the start of a pass.
            return self._engine.prepare(copy.copy(self._original)).state_dict()
        return self._before_latest or self._prepared.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._prepared.load_state_dict(state)


def has_read_epoch(loop: Any) -> bool:
    progress = loop.epoch_loop.batch_progress
    return bool(progress.is_last_batch or progress.current.ready >= loop.max_batches)
