"""Batches that the main process reads for everyone: Accelerate's way with iterable datasets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from isotrain import pytree
from isotrain.accelerate.dealing import Deal, filled, in_rounds
from isotrain.batch import splitting
from isotrain.errors import InputError
from isotrain.runtime.mesh import Mesh
from isotrain.runtime.rollcall import NEXT_BATCH


class Dispatcher:
    """Yields this process's batch of each round. `remainder` is the newest round's real rows."""

    def __init__(self, loader: Iterable[Any], deal: Deal, mesh: Mesh) -> None:
        self._loader, self._deal, self._mesh = loader, deal, mesh
        self.remainder = 0

    def __iter__(self) -> Iterator[Any]:
        deal, first = self._deal, None
        for batches in self._rounds():
            if deal.drop_last and len(batches) < deal.batches:
                return
            counts = [splitting.count_rows(batch) or 0 for batch in batches]
            first = first or batches
            self.remainder = sum(counts)
            if len(batches) == deal.processes and len(set(counts)) == 1:
                yield batches[deal.index]
            else:
                yield self._redealt(batches, first)

    def _rounds(self) -> Iterator[list[Any]]:
        mesh = self._mesh
        if mesh.job.rank == 0:
            rounds = in_rounds(self._loader, self._deal.batches)
        else:
            # Starting a loader draws a seed, and the ranks' generators should stay level.
            torch.empty((), dtype=torch.int64).random_()
            rounds = iter(())
        while True:
            mesh.rollcall.meet(NEXT_BATCH)
            if (batches := mesh.host_world.broadcast_object(next(rounds, None))) is None:
                return
            yield batches

    def _redealt(self, batches: list[Any], first: list[Any]) -> Any:
        """An equal share of the rows, which the pass's first rows make divisible."""
        deal = self._deal
        try:
            each, left_over = divmod(self.remainder, deal.processes)
            if len(batches) == 1 and not left_over:
                own = slice(deal.index * each, (deal.index + 1) * each)
                return splitting.take_rows(batches[0], self.remainder, own)
            rows = _rows(batches)
            each += bool(left_over and not deal.drop_last)
            if each * deal.processes > len(rows):
                rows = filled(rows, each * deal.processes, _rows(first))
            return _joined(rows[deal.index * each : (deal.index + 1) * each])
        except (splitting.NotRowsError, RuntimeError, IndexError) as error:
            raise InputError(
                f"Cannot divide a batch of this loader among the processes: {error}. Pad its rows "
                "to one length, or use DataLoaderConfiguration(dispatch_batches=False)."
            ) from None


def _rows(batches: list[Any]) -> list[Any]:
    """Each row, as a batch of one."""
    counted = [(batch, splitting.count_rows(batch) or 0) for batch in batches]
    return [splitting.take_rows(b, n, slice(row, row + 1)) for b, n in counted for row in range(n)]


def _joined(rows: list[Any]) -> Any:
    def is_column(value: Any) -> bool:
        return isinstance(value, list | tuple) and not pytree.tensors(value)

    columns: list[list[Any]] = [[] for _ in rows]
    for found, row in zip(columns, rows, strict=True):
        pytree.map_leaves(found.append, row, is_column)
    pending = iter(zip(*columns, strict=True))

    def join(value: Any) -> Any:
        parts = next(pending)
        if is_column(value):
            return type(value)(entry for part in parts for entry in part)
        if not getattr(value, "ndim", 0):
            return value
        return torch.cat(parts) if isinstance(value, torch.Tensor) else np.concatenate(parts)

    return pytree.map_leaves(join, rows[0], is_column)
