"""A shard of the global batch: the rows of one data-parallel rank, or of one micro-batch."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any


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
    # The rows of a padding-free batch are its tokens. These are the edges of this shard's
    # documents, from 0 to `rows`, and each data rank's number of tokens.
    documents: tuple[int, ...] = ()
    counts: tuple[int, ...] = ()
    # A `splitting.Collated`, where micro-batches cannot be cut from the loaded tensors.
    collated: Any = None

    def dim_in(self, shape: Sequence[int]) -> int | None:
        """The dimension of a loaded tensor that has these rows, as far as its sizes tell."""
        dims = [dim for dim, size in enumerate(shape[:2]) if size == self.rows]
        return dims[0 if self.rows_first else -1] if dims else None

    def split(self, index: int, count: int) -> tuple[slice, BatchShard]:
        """Shard `index` of `count` nearly equal ones, and its place among these rows."""
        if self.documents:
            return self.shards(count)[index]
        size, extra = divmod(self.rows, count)
        start, rows = index * size + min(index, extra), size + (index < extra)
        even = not extra and (self.even or self.rows == self.total)
        if rows == 0:
            return slice(0, 1), replace(self, rows=1, dummy=True, even=False)
        shard = replace(self, rows=rows, offset=self.offset + start, even=even)
        return slice(start, start + rows), shard

    def shards(self, count: int) -> list[tuple[slice, BatchShard]]:
        """All `count` shards. Tokens are cut at the document edges nearest to equal shares."""
        if not (edges := self.documents):
            return [self.split(index, count) for index in range(count)]
        documents, cuts = len(edges) - 1, [0]
        real = min(count, documents)
        for index in range(1, real):
            after = bisect.bisect_left(edges, share := self.rows * index / real)
            nearest = after - (share - edges[after - 1] < edges[after] - share)
            cuts.append(min(max(nearest, cuts[-1] + 1), documents - real + index))
        found = [self._of_documents(*pair) for pair in itertools.pairwise([*cuts, documents])]
        first, shard = self._of_documents(0, 1)
        return found + [(first, replace(shard, dummy=True))] * (count - real)

    def _of_documents(self, first: int, stop: int) -> tuple[slice, BatchShard]:
        start, end = self.documents[first], self.documents[stop]
        edges = tuple(edge - start for edge in self.documents[first : stop + 1])
        shard = replace(self, rows=end - start, offset=self.offset + start, documents=edges)
        return slice(start, end), shard
