"""Blockwise attention from plain matrix products, with an online softmax over the tiles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from isotrain.sharding.regions import Spans

# Scores exist for this many queries and keys at a time, so memory grows linearly with length.
TILE = 1024


class Tile(NamedTuple):
    """Where some queries and keys are stored, and their positions in the sequence."""

    rows: slice
    columns: slice
    queries: range
    keys: range

    def of_mask(self, mask: Tensor) -> Tensor:
        """The tile's part of a mask that has this rank's rows and all columns."""
        rows = self.rows if mask.size(-2) > 1 else slice(None)
        columns = slice(self.keys.start, self.keys.stop) if mask.size(-1) > 1 else slice(None)
        return mask[..., rows, columns]


class Softmax(NamedTuple):
    """Attention over some of the keys: `values / totals`, from scores less their `peaks`.

    Peaks and totals stay apart, since one logarithm of both would lose the total beside the huge
    negative numbers that masks hold.
    """

    values: Tensor
    peaks: Tensor
    totals: Tensor

    def rows(self, rows: slice) -> Softmax:
        return Softmax(*(tensor[..., rows, :] for tensor in self))

    def absorb(self, other: Softmax) -> None:
        peaks = torch.maximum(self.peaks, other.peaks)
        ours, theirs = (self.peaks - peaks).exp_(), (other.peaks - peaks).exp_()
        self.values.mul_(ours).addcmul_(other.values, theirs)
        self.totals.mul_(ours).addcmul_(other.totals, theirs)
        self.peaks.copy_(peaks)


@dataclass(frozen=True)
class TiledAttention:
    """Queries have the dimensions (..., key heads, group, position, width); keys a group of 1."""

    causal: bool
    scale: float
    dropout: float
    seed: int

    def tiles(self, queries: Spans, keys: Spans) -> Iterator[Tile]:
        """All the work, less what a causal mask hides."""
        for rows, query_positions in _stretches(queries):
            for columns, key_positions in _stretches(keys):
                if not self.causal or key_positions[0] <= query_positions[-1]:
                    yield Tile(rows, columns, query_positions, key_positions)

    def forward(
        self, tile: Tile, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> Softmax:
        dtype = precise(query.dtype)
        scores = self._scores(tile, query.to(dtype), key.to(dtype), mask)
        peaks = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(dtype).min)
        powers = scores.sub_(peaks).exp_()
        totals = powers.sum(-1, keepdim=True)
        if self.dropout:
            powers *= self._kept(tile, powers)
        return Softmax(powers @ value.to(dtype), peaks, totals)

    def backward(
        self,
        tile: Tile,
        operands: tuple[Tensor, Tensor, Tensor],
        mask: Tensor | None,
        whole: Softmax,
        gradient: Tensor,
        of_mask: Tensor | None,
    ) -> list[Tensor]:
        """The tile's share of the operands' gradients. `whole.values` is the finished output."""
        query, key, value, gradient = (t.to(whole.peaks.dtype) for t in (*operands, gradient))
        weights = self._scores(tile, query, key, mask).sub_(whole.peaks).exp_()
        weights /= whole.totals
        of_weights, used = gradient @ value.mT, weights
        if self.dropout:
            kept = self._kept(tile, weights)
            of_weights, used = of_weights * kept, weights * kept
        of_scores = of_weights.sub_((gradient * whole.values).sum(-1, True)).mul_(weights)
        if of_mask is not None:
            window = tile.of_mask(of_mask)
            window += of_scores.sum_to_size(window.shape)
        of_scores *= self.scale
        shares = [of_scores @ key, of_scores.mT @ query, used.mT @ gradient]
        return [share.sum_to_size(of.shape) for share, of in zip(shares, operands, strict=True)]

    def _scores(self, tile: Tile, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
        scores = (query @ key.mT).mul_(self.scale)
        if mask is not None and mask.dtype == torch.bool:
            scores.masked_fill_(~tile.of_mask(mask), -torch.inf)
        elif mask is not None:
            scores += tile.of_mask(mask)
        if self.causal and tile.keys[-1] > tile.queries[0]:
            ahead = scores.new_ones(scores.shape[-2:], dtype=torch.bool)
            scores.masked_fill_(ahead.triu_(tile.queries[0] - tile.keys[0] + 1), -torch.inf)
        return scores

    def _kept(self, tile: Tile, scores: Tensor) -> Tensor:
        """Dropout's factors for a tile, the same in the forward and the backward pass."""
        generator = torch.Generator(scores.device)
        generator.manual_seed(hash((self.seed, tile.queries[0], tile.keys[0])) % (1 << 62))
        kept = torch.empty_like(scores).bernoulli_(1 - self.dropout, generator=generator)
        return kept.div_(1 - self.dropout) if self.dropout < 1 else kept


def precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _stretches(spans: Spans) -> Iterator[tuple[slice, range]]:
    """Runs of consecutive positions, and where each is stored."""
    stored = 0
    for start, stop in spans:
        for first in range(start, stop, TILE):
            positions = range(first, min(first + TILE, stop))
            yield slice(stored, stored + len(positions)), positions
            stored += len(positions)
