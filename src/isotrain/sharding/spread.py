"""How the elements of a parameter, and of whatever has its shape, lie on the ranks."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from isotrain.runtime.group import Group
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.regions import Region, boxes, take, whole_region, window


@dataclass(frozen=True)
class Spread:
    """Two cuts, one after the other.

    The ranks of `model` each hold a region, their *piece*; two regions are equal or disjoint.
    The ranks of `shards` then divide that piece, flattened, at `bounds`, as equal shards of a
    longer buffer would. The remaining ranks hold copies, of which `first_copy` marks one.
    """

    mesh: Mesh
    shape: tuple[int, ...]
    model: Group
    regions: tuple[Region | None, ...]
    shards: Group
    bounds: tuple[int, ...]
    first_copy: bool

    @property
    def region(self) -> Region | None:
        return self.regions[self.model.index]

    @property
    def start(self) -> int:
        return self.bounds[self.shards.index]

    @property
    def stop(self) -> int:
        return self.bounds[self.shards.index + 1]

    @functools.cached_property
    def is_replicated(self) -> bool:
        """Whether every rank of `model` has the full tensor as its piece."""
        return set(self.regions) == {whole_region(self.shape)}

    @property
    def owned(self) -> bool:
        """True on exactly one of the ranks that hold the same elements."""
        return self.first_copy and self.regions.index(self.region) == self.model.index

    def boxes(self, local: Tensor) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """Each box that this rank holds: its offset in the whole, and a view of `local`."""
        if self.region is not None:
            yield from boxes(local, self.region, self.start)

    def select(self, whole: Tensor) -> Tensor:
        """This rank's elements of a whole tensor, flat."""
        if self.region is None:
            return whole.new_empty(0)
        return take(whole, self.region).reshape(-1)[self.start : self.stop]

    def gather(self, local: Tensor) -> Tensor:
        """The whole tensor, on every rank, by one collective for each of the two cuts."""
        piece = self._gather_piece(local)
        regions = set(self.regions) - {None}
        if regions == {whole_region(self.shape)}:
            whole = (
                piece.view(self.shape) if self.region is not None else local.new_empty(self.shape)
            )
            if None in self.regions and whole.numel():
                self.model.broadcast(_bytes(whole), self.regions.index(whole_region(self.shape)))
            return whole
        # Pieces differ in size, and some ranks have none. Adding zeros to bytes keeps every bit.
        whole = local.new_zeros(self.shape)
        if self.region is not None and self.regions.index(self.region) == self.model.index:
            for offset, box in boxes(piece, self.region):
                window(whole, offset, box.shape).copy_(box)
        if whole.numel():
            self.model.all_reduce(_bytes(whole))
        return whole

    def _gather_piece(self, local: Tensor) -> Tensor:
        size, first = self.bounds[-1], bisect.bisect_right(self.bounds, 0) - 1
        if not size or self.bounds[first + 1] == size:
            piece = local.new_empty(size)
            piece[self.start : self.stop] = local
            if size:
                self.shards.broadcast(_bytes(piece), first)
            return piece
        # With the first shard at the end of its row, the piece lies in the rows without a gap.
        width = max(self.bounds[first + 1], self.bounds[first + 2] - self.bounds[first + 1])
        lead, index = (first + 1) * width - self.bounds[first + 1], self.shards.index
        rows = local.new_empty(self.shards.size, width)
        piece = rows.view(-1)[lead : lead + size]
        piece[self.start : self.stop] = local
        self.shards.all_gather(_bytes(rows), _bytes(rows[index]))
        return piece if size == rows.numel() else piece.clone()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
