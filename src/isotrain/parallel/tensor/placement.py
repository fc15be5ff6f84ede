"""Placements: which rank holds which elements of a tensor, as data that all ranks share."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isotrain.sharding.regions import Region, Spans

# Axis 0 of the sub-mesh is `cp`, and the axes of `Layout.tp_grid` follow.
CONTEXT = 0
Axes = tuple[int, ...]
Coordinates = tuple[int, ...]

# A reshape that would need a longer table of owners gathers instead.
_LONGEST_SHARD = 1 << 22

# Decisions depend only on placements, so each is worked out once for a given batch shape.
remembered = functools.lru_cache(maxsize=2048)


class DimShard(NamedTuple):
    """Index `i` of dimension `dim` lies on the ranks whose coordinate on `axis` is `array[i]`."""

    axis: int
    dim: int
    owners: bytes

    @staticmethod
    def of(axis: int, dim: int, owners: ArrayLike) -> DimShard:
        return DimShard(axis, dim, np.asarray(owners, np.uint16).tobytes())

    @property
    def array(self) -> NDArray[np.uint16]:
        return np.frombuffer(self.owners, np.uint16)

    def at(self, dim: int) -> DimShard:
        return DimShard(self.axis, dim, self.owners)

    def __repr__(self) -> str:
        return f"Cut(axis={self.axis}, dim={self.dim}, sizes={np.bincount(self.array).tolist()})"


class Placement(NamedTuple):
    """At most one `DimShard` for each axis of the sub-mesh. On the others, it is replicated.

    A rank stores its elements densely and in the full tensor's order. `folded` gives the
    dimensions that a matrix's rows were flattened from, so that they can be sharded as before.
    """

    shape: tuple[int, ...]
    shards: tuple[DimShard, ...] = ()
    folded: tuple[int, ...] = ()

    @property
    def axes(self) -> Axes:
        return tuple(shard.axis for shard in self.shards)

    def on(self, dim: int) -> tuple[DimShard, ...]:
        dim %= len(self.shape)
        return tuple(shard for shard in self.shards if shard.dim == dim)

    def with_shards(self, shards: Iterable[DimShard]) -> Placement:
        return Placement(self.shape, tuple(sorted(shards)), self.folded)

    def without(self, axes: Collection[int]) -> Placement:
        return self.with_shards(shard for shard in self.shards if shard.axis not in axes)

    def replicated_on(self, dims: Collection[int]) -> Placement:
        return self.with_shards(shard for shard in self.shards if shard.dim not in dims)

    def resized(self, dim: int, size: int, shards: Iterable[DimShard] = ()) -> Placement:
        """With another size and other shards for one dimension."""
        dim %= len(self.shape)
        shape = (*self.shape[:dim], size, *self.shape[dim + 1 :])
        kept = [shard for shard in self.shards if shard.dim != dim]
        folded = self.folded if dim else ()
        return Placement(shape, tuple(sorted(kept + [shard.at(dim) for shard in shards])), folded)

    def divided(self, axis: int, dim: int, count: int) -> Placement:
        """With each rank's share of `dim` dealt out evenly to the `count` ranks of `axis`."""
        if count == 1 or self.shape[dim] <= 1 or axis in self.axes:
            return self
        shares = np.zeros(self.shape[dim], np.int64)
        for shard in self.on(dim):
            shares = shares << 16 | shard.array
        owners = np.empty_like(shares)
        for share in np.unique(shares):
            size = int(np.count_nonzero(shares == share))
            owners[shares == share] = np.arange(size) * count // size
        return self.with_shards((*self.shards, DimShard.of(axis, dim, owners)))

    def held(self, dim: int, rank: Coordinates) -> NDArray[np.bool_]:
        """For each index of `dim`, whether `rank` holds it."""
        held = np.ones(self.shape[dim], bool)
        for shard in self.on(dim):
            held &= shard.array == rank[shard.axis]
        return held

    def region(self, rank: Coordinates) -> Region:
        return tuple(spans(self.held(dim, rank)) for dim in range(len(self.shape)))


def spans(held: NDArray[np.bool_]) -> Spans:
    """The runs of true values."""
    edges = np.flatnonzero(np.diff(held, prepend=False, append=False)).tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))


@remembered
def local_shape(placement: Placement, rank: Coordinates) -> tuple[int, ...]:
    return tuple(
        int(placement.held(dim, rank).sum()) if placement.on(dim) else size
        for dim, size in enumerate(placement.shape)
    )


@remembered
def reshaped(placement: Placement, shape: tuple[int, ...]) -> Placement:
    """The same elements under another shape, less the shards that fall on no single dimension."""
    shards = (_reshaped_shard(shard, placement.shape, shape) for shard in placement.shards)
    folds = len(shape) == 2 < len(placement.shape) and shape[-1] == placement.shape[-1]
    folded = placement.shape[:-1] if folds else placement.folded * (shape == placement.shape)
    return Placement(shape, tuple(shard for shard in shards if shard is not None), folded)


def _reshaped_shard(shard: DimShard, old: tuple[int, ...], new: tuple[int, ...]) -> DimShard | None:
    if 0 in old:
        return None
    stride, period = math.prod(old[shard.dim + 1 :]), math.prod(old[shard.dim :])
    # The new dimensions from `first` to `last` are the fewest that cover the old one.
    periods = [math.prod(new[dim:]) for dim in range(len(new) + 1)]
    first = max(dim for dim, size in enumerate(periods) if size % period == 0)
    last = min(dim for dim, size in enumerate(periods) if stride % size == 0)
    if first >= last or periods[first] // periods[last] > _LONGEST_SHARD:
        return None
    owners = np.tile(shard.array.repeat(stride // periods[last]), periods[first] // period)
    owners = owners.reshape(new[first:last])
    for dim in range(owners.ndim):
        lines = np.moveaxis(owners, dim, 0).reshape(owners.shape[dim], -1)
        if (lines == lines[:, :1]).all():
            return DimShard.of(shard.axis, first + dim, lines[:, 0])
    return None


class OpSharding(NamedTuple):
    """Where the operands must lie for each rank to work on its own, and what comes of it.

    The ranks along `axes` do different work. Along `summed`, their results must be added up.
    """

    operands: tuple[Placement, ...]
    result: Placement
    axes: Axes
    summed: Axes


def align(
    operands: Sequence[Placement],
    labels: Sequence[Sequence[Hashable]],
    result: Sequence[Hashable],
    leaders: Iterable[int],
    full: Collection[Hashable] = (),
) -> OpSharding:
    """Align operands whose dimensions are named by `labels`, as in `einsum`.

    Each axis keeps the shard of the first of the `leaders` that has one outside the `full` labels.
    """
    sizes: dict[Hashable, int] = {}
    for operand, names in zip(operands, labels, strict=True):
        for name, size in zip(names, operand.shape, strict=True):
            known = sizes.get(name, 1)
            if size != known and 1 not in (size, known) and name not in full:
                shapes = " and ".join(str(operand.shape) for operand in operands)
                raise RuntimeError(f"The shapes {shapes} do not match.")
            sizes[name] = size if known == 1 else known

    chosen: dict[int, tuple[Hashable, DimShard]] = {}
    for leader in leaders:
        for shard in operands[leader].shards:
            name = labels[leader][shard.dim]
            if name not in full and operands[leader].shape[shard.dim] == sizes[name]:
                chosen.setdefault(shard.axis, (name, shard))

    def placed(operand: Placement, names: Sequence[Hashable]) -> Placement:
        pairs = itertools.product(enumerate(names), chosen.values())
        return operand.with_shards(
            shard.at(dim)
            for (dim, name), (label, shard) in pairs
            if name == label and operand.shape[dim] == sizes[name]
        )

    shape = tuple(sizes[name] for name in result)
    folded = next((p.folded for p in operands if p.folded and p.shape == shape), ())
    return OpSharding(
        tuple(map(placed, operands, labels)),
        placed(Placement(shape, (), folded), result),
        tuple(sorted(chosen)),
        tuple(sorted(axis for axis, (name, _) in chosen.items() if name not in result)),
    )
