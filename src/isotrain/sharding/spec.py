"""The sharding spec of a parameter, and of whatever has its shape: which rank holds what."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from isotrain.runtime.group import Group
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.regions import Region, boxes, full_region, take, window


@dataclass(frozen=True)
class ShardingSpec:
    """Two shardings, one after the other.

    The ranks of `model` each hold a region of the tensor; two regions are equal or disjoint.
    The ranks of `shards` then divide that region, flattened, at `bounds`, as equal shards of a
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
        """Whether every rank of `model` has the full tensor as its region."""
        return set(self.regions) == {full_region(self.shape)}

    @property
    def owned(self) -> bool:
        """True on exactly one of the ranks that hold the same elements."""
        return self.first_copy and self.regions.index(self.region) == self.model.index

    def boxes(self, local: Tensor) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """Each box that this rank holds: its offset in the full tensor, and a view of `local`."""
        if self.region is not None:
            yield from boxes(local, self.region, self.start)

    def select(self, full: Tensor) -> Tensor:
        """This rank's elements of a full tensor, flat."""
        if self.region is None:
            return full.new_empty(0)
        return take(full, self.region).reshape(-1)[self.start : self.stop]

    def gather(self, local: Tensor) -> Tensor:
        """The full tensor, on every rank, by one collective for each of the two shardings."""
        model_shard = self._gather_model_shard(local)
        regions = set(self.regions) - {None}
        if regions == {full_region(self.shape)}:
            full = (
                model_shard.view(self.shape)
                if self.region is not None
                else local.new_empty(self.shape)
            )
            if None in self.regions and full.numel():
                self.model.broadcast(_bytes(full), self.regions.index(full_region(self.shape)))
            return full
        # Regions differ in size, and some ranks have none. Adding zeros to bytes keeps every bit.
        full = local.new_zeros(self.shape)
        if self.region is not None and self.regions.index(self.region) == self.model.index:
            for offset, box in boxes(model_shard, self.region):
                window(full, offset, box.shape).copy_(box)
        if full.numel():
            self.model.all_reduce(_bytes(full))
        return full

    def _gather_model_shard(self, local: Tensor) -> Tensor:
        size, first = self.bounds[-1], bisect.bisect_right(self.bounds, 0) - 1
        if not size or self.bounds[first + 1] == size:
            model_shard = local.new_empty(size)
            model_shard[self.start : self.stop] = local
            if size:
                self.shards.broadcast(_bytes(model_shard), first)
            return model_shard
        # With the first shard at the end of its row, the region lies in the rows without a gap.
        width = max(self.bounds[first + 1], self.bounds[first + 2] - self.bounds[first + 1])
        lead, index = (first + 1) * width - self.bounds[first + 1], self.shards.index
        rows = local.new_empty(self.shards.size, width)
        model_shard = rows.view(-1)[lead : lead + size]
        model_shard[self.start : self.stop] = local
        self.shards.all_gather(_bytes(rows), _bytes(rows[index]))
        return model_shard if size == rows.numel() else model_shard.clone()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
