"""A shard of the global batch: the rows of one data-parallel rank, or of one micro-batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True, eq=False)
class BatchShard:
    """Rows `offset` to `offset + rows` of a global batch of `total`, where that is known."""

    rows: int
    offset: int = 0
    total: int | None = None
    # A shard with no row of its own runs on a dummy sample, which counts for nothing.
    dummy: bool = False
    # Whether all shards of this batch have as many rows.
    even: bool = False
    # False once a loader has shown tensors that begin with something else, such as the sequence.
    rows_first: bool = True
    # The collate function has packed or stacked the samples, in an order that only it knows.
    packed: bool = False

    def dim_in(self, shape: Sequence[int]) -> int | None:
        """The dimension of a loaded tensor that has these rows, as far as its sizes tell."""
        dims = [dim for dim, size in enumerate(shape[:2]) if size == self.rows]
        return dims[0 if self.rows_first else -1] if dims else None

    def split(self, index: int, count: int) -> tuple[slice, BatchShard]:
        """Shard `index` of `count` nearly equal ones, and its place among these rows."""
        size, extra = divmod(self.rows, count)
        start, rows = index * size + min(index, extra), size + (index < extra)
        even = not extra and (self.even or self.rows == self.total)
        if rows == 0:
            return slice(0, 1), replace(self, rows=1, dummy=True, even=False)
        shard = replace(self, rows=rows, offset=self.offset + start, even=even)
        return slice(start, start + rows), shard
