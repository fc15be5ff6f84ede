"""How the elements of a parameter, and of whatever has its shape, lie on the ranks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from isotrain.runtime.group import Group
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.regions import Region, boxes, region_shape, take, whole_region, window


@dataclass(frozen=True)
class Spread:
    """Two cuts, one after the other.

    The ranks of `model` each hold a region, their *piece*; two regions are equal or disjoint.
    The ranks of `shards` then divide that piece, flattened, at `bounds`. The remaining ranks hold
    copies, of which `first_copy` marks one.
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
        """The whole tensor, on every rank."""
        piece = local.new_empty(self.bounds[-1])
        piece[self.start : self.stop] = local
        for index in range(self.shards.size):
            if self.bounds[index] < self.bounds[index + 1]:
                self.shards.broadcast(piece[self.bounds[index] : self.bounds[index + 1]], index)
        return self.join(piece)

    def join(self, piece: Tensor) -> Tensor:
        """The whole tensor, from the model ranks' flat pieces."""
        if set(self.regions) == {whole_region(self.shape)}:
            return piece.view(self.shape)
        whole = piece.new_empty(self.shape)
        for index, region in enumerate(self.regions):
            if region is None or self.regions.index(region) != index:
                continue
            size = math.prod(region_shape(region))
            part = piece if index == self.model.index else piece.new_empty(size)
            if size:
                self.model.broadcast(part.view(torch.uint8), index)
            for offset, box in boxes(part, region):
                window(whole, offset, box.shape).copy_(box)
        return whole
