"""The strategy of each `tp_mode` (1d, 2d, 2.5d, 3d): which mesh axis shards which dimension."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from isotrain.layout import Layout
from isotrain.parallel.plan import ParamPlan
from isotrain.parallel.tensor.placement import CONTEXT, Axes, DimShard, Placement, reshaped


class TPStrategy(NamedTuple):
    """The axes' jobs. One linear layer reads them off its weight's placement, in every mode."""

    sizes: tuple[int, ...]
    # Shards heads, the MLP's width and the vocabulary.
    inner: int
    # Shards the width of the residual stream.
    outer: int | None = None
    # Shard the batch. The last also shards weights, which are gathered along it for each use.
    batch: Axes = ()
    # Partial sums are scattered over this, the "batch" or the "sequence", rather than copied.
    scatter: str | None = None

    @staticmethod
    def of(layout: Layout) -> TPStrategy:
        sizes = (layout.cp, *layout.tp_grid)
        return {
            "1d": TPStrategy(sizes, inner=1, scatter="sequence" if layout.sp else None),
            "2d": TPStrategy(sizes, inner=2, outer=2, batch=(1,)),
            "2.5d": TPStrategy(sizes, inner=3, outer=3, batch=(1, 2)),
            "3d": TPStrategy(sizes, inner=2, outer=3, batch=(1,), scatter="batch"),
        }[layout.tp_mode]

    def parameter(self, entry: ParamPlan) -> Placement:
        """Where a parameter is stored."""
        placement = Placement(entry.shape)
        if entry.dim is None or self.sizes[self.inner] == 1:
            return placement
        units = DimShard.of(self.inner, entry.dim, entry.owners(self.sizes[self.inner]))
        if len(entry.shape) != 2 or entry.of_experts:
            return placement.with_shards([units])
        other = 1 - entry.dim
        inputs = entry.dim if entry.role == "row" else other
        # On a square, one axis cannot shard both sides: outputs keep it, and inputs are gathered.
        if self.outer != self.inner or entry.role != "row":
            placement = placement.with_shards([units])
        if self.outer is not None:
            placement = self._divided(placement, (self.outer,), other)
        return self._divided(placement, self.batch[-1:], inputs)

    def stream(self, shape: tuple[int, ...]) -> Placement:
        """Where the activations lie between blocks."""
        placement = Placement(shape)
        sequence, ranks = _sequence_dim(placement), self.sizes[CONTEXT]
        if ranks > 1 and shape[sequence] > 1:
            # Each rank takes an early and a late chunk, for equal work under a causal mask.
            chunks = np.arange(shape[sequence]) * 2 * ranks // shape[sequence]
            zigzag = np.minimum(chunks, 2 * ranks - 1 - chunks)
            placement = placement.with_shards([DimShard.of(CONTEXT, sequence, zigzag)])
        if self.outer is not None:
            placement = self._divided(placement, (self.outer,), len(shape) - 1)
        return self.scattered(self.by_batch(placement), (self.inner,))

    def by_batch(self, placement: Placement) -> Placement:
        """With the batch sharded along each of its axes that is still free."""
        return self._on_tokens(placement, self.batch, "batch")

    def scattered(self, placement: Placement, axes: Axes) -> Placement:
        """Where a sum over `axes` ends up."""
        return self._on_tokens(placement, axes, self.scatter) if self.scatter else placement

    def _on_tokens(self, placement: Placement, axes: Axes, along: str) -> Placement:
        if len(placement.shape) < 2:
            return placement
        tokens = reshaped(
            placement, (*(placement.folded or placement.shape[:-1]), placement.shape[-1])
        )
        if tokens.axes != placement.axes:
            tokens = placement
        dim = _sequence_dim(tokens) if along == "sequence" else 0
        result = reshaped(self._divided(tokens, axes, dim), placement.shape)
        return result if set(placement.axes) <= set(result.axes) else placement

    def _divided(self, placement: Placement, axes: Axes, dim: int) -> Placement:
        for axis in axes:
            placement = placement.divided(axis, dim, self.sizes[axis])
        return placement


def _sequence_dim(placement: Placement) -> int:
    return 1 if len(placement.shape) > 2 else 0
