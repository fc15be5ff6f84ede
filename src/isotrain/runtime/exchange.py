"""An all-gather of a few integers over gloo, in log N hops where gloo's own ring takes N - 1."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

Table = list[list[int]]
# Apart from the group's other point-to-point messages.
_TAG = 1 << 20


def all_gather_numbers(process_group: Any, numbers: Sequence[int]) -> Table:
    """Bruck's algorithm: each hop doubles the rows that a rank has, those of the ranks after it."""
    index, size = process_group.rank(), process_group.size()
    table = np.empty((size, len(numbers)), np.int64)
    table[0] = numbers
    for hop in (1 << bit for bit in range((size - 1).bit_length()) if numbers):
        count = min(hop, size - hop)
        sent, received = torch.from_numpy(table[:count]), torch.from_numpy(table[hop : hop + count])
        receiving = process_group.recv([received], (index + hop) % size, _TAG)
        process_group.send([sent], (index - hop) % size, _TAG).wait()
        receiving.wait()
    if (table == table[0]).all():
        return [table[0].tolist()] * size
    rows: Table = np.roll(table, index, 0).tolist()
    return rows


def in_background(function: Callable[[], Table], after: Future[Table] | None) -> Future[Table]:
    """On a daemon thread: an executor's would keep a failed rank from exiting."""
    future: Future[Table] = Future()

    def run() -> None:
        try:
            if after is not None:
                after.result()
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="isotrain-exchange", daemon=True).start()
    return future
