"""Ring attention: queries stay, keys and values travel, and a running softmax joins the parts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from isotrain.runtime.group import Group, Pending
from isotrain.sharding.regions import Spans

# Scores exist for this many queries and keys at a time, so memory grows linearly with length.
_TILE = 1024


@dataclass(frozen=True)
class Ring:
    """The ranks that share a sequence: the positions of this one's queries, and of each's keys."""

    group: Group
    queries: Spans
    keys: tuple[Spans, ...]

    def owner(self, hops: int) -> int:
        """The rank whose keys are here after `hops` steps."""
        return (self.group.index - hops) % self.group.size

    def pass_on(self, tensor: Tensor, hops: int) -> _Arrival:
        """Send keys or their gradients on, and start to receive those that have made `hops`."""
        group, length = self.group, sum(b - a for a, b in self.keys[self.owner(hops)])
        arriving = tensor.new_empty((*tensor.shape[:-2], length, tensor.size(-1)))
        calls = [(group.send, tensor, self.owner(-1)), (group.receive, arriving, self.owner(1))]
        # NCCL runs a pair's messages in order, so neighbours must not both send first.
        calls = calls[::-1] if group.index % 2 else calls
        return _Arrival(arriving, tensor, [call(t, peer) for call, t, peer in calls if t.numel()])


class _Arrival(NamedTuple):
    arriving: Tensor
    leaving: Tensor
    messages: list[Pending]

    def wait(self) -> Tensor:
        for message in self.messages:
            message.wait()
        return self.arriving


def ring_attention(
    ring: Ring,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    dropout: float,
    seed: int,
) -> Tensor:
    """Attention of this rank's queries over all keys. `mask` has its rows, and all columns."""
    # Query heads that share a key head get a dimension of their own, over which keys broadcast.
    heads = key.size(-3)
    groups = (heads, query.size(-3) // heads if heads else 1)
    if mask is not None:
        mask = mask[(None,) * (query.ndim - mask.ndim)]
        mask = mask.unsqueeze(-3) if mask.size(-3) == 1 else mask.unflatten(-3, groups)
    settings = _Settings(ring, causal, scale, dropout, seed)
    grouped = query.unflatten(-3, groups), key.unsqueeze(-3), value.unsqueeze(-3)
    result: Tensor = _RingAttention.apply(*grouped, mask, settings)  # type: ignore[no-untyped-call]
    return result.flatten(-4, -3)


class _Tile(NamedTuple):
    """Some local queries and keys, and the positions of the first of each in the sequence."""

    rows: slice
    columns: slice
    first_row: int
    first_column: int

    @property
    def width(self) -> int:
        return int(self.columns.stop - self.columns.start)

    def of_mask(self, mask: Tensor) -> Tensor:
        rows = self.rows if mask.size(-2) > 1 else slice(None)
        columns = slice(self.first_column, self.first_column + self.width)
        return mask[..., rows, columns if mask.size(-1) > 1 else slice(None)]


def _stretches(spans: Spans) -> Iterator[tuple[slice, int]]:
    """Where stretches of consecutive positions are stored, and the first position of each."""
    stored = 0
    for start, stop in spans:
        for first in range(start, stop, _TILE):
            length = min(_TILE, stop - first)
            yield slice(stored, stored + length), first
            stored += length


@dataclass(frozen=True)
class _Settings:
    ring: Ring
    causal: bool
    scale: float
    dropout: float
    seed: int

    def tiles(self, hops: int) -> Iterator[_Tile]:
        """The work on the keys that are here after `hops`, less what a causal mask hides."""
        for rows, first_row in _stretches(self.ring.queries):
            for columns, first_column in _stretches(self.ring.keys[self.ring.owner(hops)]):
                if not self.causal or first_column < first_row + rows.stop - rows.start:
                    yield _Tile(rows, columns, first_row, first_column)

    def scores(self, tile: _Tile, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
        scores = (query @ key.mT).mul_(self.scale)
        if mask is not None and mask.dtype == torch.bool:
            scores.masked_fill_(~tile.of_mask(mask), -torch.inf)
        elif mask is not None:
            scores += tile.of_mask(mask)
        if self.causal and tile.first_column + tile.width - 1 > tile.first_row:
            ahead = scores.new_ones(scores.shape[-2:], dtype=torch.bool)
            scores.masked_fill_(ahead.triu_(tile.first_row - tile.first_column + 1), -torch.inf)
        return scores

    def kept(self, tile: _Tile, scores: Tensor) -> Tensor:
        """Dropout's factors for a tile, the same in the forward and the backward pass."""
        generator = torch.Generator(scores.device)
        generator.manual_seed(hash((self.seed, tile.first_row, tile.first_column)) % (1 << 62))
        kept = torch.empty_like(scores).bernoulli_(1 - self.dropout, generator=generator)
        return kept.div_(1 - self.dropout) if self.dropout < 1 else kept


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, how: _Settings
    ) -> Tensor:
        dtype = torch.promote_types(query.dtype, torch.float32)
        queries, widths = query.to(dtype), [key.size(-1), value.size(-1)]
        result = queries.new_zeros((*query.shape[:-1], widths[1]))
        # The peak and the total stay apart: their logarithm would lose the total beside the
        # huge negative numbers that masks hold.
        peaks = queries.new_full((*query.shape[:-1], 1), torch.finfo(dtype).min)
        totals = torch.zeros_like(peaks)
        visiting = torch.cat([key, value], -1)
        with torch.autocast(query.device.type, enabled=False):
            for hops in range(how.ring.group.size):
                last = hops == how.ring.group.size - 1
                arrival = None if last else how.ring.pass_on(visiting, hops + 1)
                for tile in how.tiles(hops):
                    rows = (..., tile.rows, slice(None))
                    keys, values = visiting[..., tile.columns, :].to(dtype).split(widths, -1)
                    scores = how.scores(tile, queries[rows], keys, mask)
                    peak = torch.maximum(peaks[rows], scores.amax(-1, keepdim=True))
                    powers, decay = scores.sub_(peak).exp_(), (peaks[rows] - peak).exp_()
                    peaks[rows] = peak
                    totals[rows].mul_(decay).add_(powers.sum(-1, keepdim=True))
                    if how.dropout:
                        powers *= how.kept(tile, powers)
                    result[rows].mul_(decay).add_(powers @ values)
                visiting = visiting if arrival is None else arrival.wait()
        # A query that may see nothing gives zeros, as in torch.
        totals.masked_fill_(totals == 0, 1)
        result = result.div_(totals).to(query.dtype)
        ctx.how = how
        ctx.save_for_backward(query, key, value, mask, result, peaks, totals)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, result, peaks, totals = ctx.saved_tensors
        how, dtype, widths = ctx.how, peaks.dtype, [key.size(-1), value.size(-1)]
        ring, size = how.ring, how.ring.group.size
        queries, gradient = query.to(dtype), gradient.to(dtype)
        expected = (gradient * result).sum(-1, keepdim=True)
        of_queries = torch.zeros_like(queries)
        of_mask = torch.zeros_like(mask, dtype=dtype) if ctx.needs_input_grad[3] else None

        # This rank's own keys come last, so that their gradient ends its round at home.
        own = torch.cat([key, value], -1)
        arrival, earlier = ring.pass_on(own, 1), None
        with torch.autocast(query.device.type, enabled=False):
            for hops in range(1, size + 1):
                visiting = own if hops == size else arrival.wait()
                if hops < size - 1:
                    arrival = ring.pass_on(visiting, hops + 1)
                of_visiting = visiting.new_zeros(visiting.shape, dtype=dtype)
                for tile in how.tiles(hops):
                    rows = (..., tile.rows, slice(None))
                    keys, values = visiting[..., tile.columns, :].to(dtype).split(widths, -1)
                    of_keys, of_values = of_visiting[..., tile.columns, :].split(widths, -1)
                    weights = how.scores(tile, queries[rows], keys, mask)
                    weights.sub_(peaks[rows]).exp_().div_(totals[rows])
                    of_weights, used = gradient[rows] @ values.mT, weights
                    if how.dropout:
                        kept = how.kept(tile, weights)
                        of_weights, used = of_weights * kept, weights * kept
                    of_values += (used.mT @ gradient[rows]).sum_to_size(values.shape)
                    of_scores = of_weights.sub_(expected[rows]).mul_(weights)
                    if of_mask is not None:
                        window = tile.of_mask(of_mask)
                        window += of_scores.sum_to_size(window.shape)
                    of_scores *= how.scale
                    of_queries[rows].add_(of_scores @ keys)
                    of_keys += (of_scores.mT @ queries[rows]).sum_to_size(keys.shape)
                if earlier is not None:
                    of_visiting += earlier.wait()
                if hops < size:
                    earlier = ring.pass_on(of_visiting, hops + 1)
        return of_queries, *of_visiting.split(widths, -1), of_mask, None
