"""Ring attention: queries stay, keys and values travel, and a running softmax joins the parts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isotrain.parallel.context.tiles import Attention, Softmax, precise
from isotrain.parallel.first_order import first_order
from isotrain.runtime.group import Group, Pending
from isotrain.sharding.regions import Spans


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
    how = ring, Attention(causal, scale, dropout, seed)
    grouped = query.unflatten(-3, groups), key.unsqueeze(-3), value.unsqueeze(-3)
    result: Tensor = _RingAttention.apply(*grouped, mask, how)  # type: ignore[no-untyped-call]
    return result.flatten(-4, -3)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        how: tuple[Ring, Attention],
    ) -> Tensor:
        ring, attention = ctx.how = how
        dtype, widths = precise(query.dtype), [key.size(-1), value.size(-1)]
        peaks = query.new_full((*query.shape[:-1], 1), torch.finfo(dtype).min, dtype=dtype)
        # Positions come before heads in memory, so that joining the heads again needs no copy.
        values = peaks.new_zeros(
            (*query.shape[:-4], query.size(-2), *query.shape[-4:-2], widths[1])
        )
        values = values.movedim(-4, -2)
        running = Softmax(values, peaks, torch.zeros_like(peaks))
        visiting = torch.cat([key, value], -1).contiguous()
        with torch.autocast(query.device.type, enabled=False):
            for hops in range(ring.group.size):
                arrival = ring.pass_on(visiting, hops + 1) if hops + 1 < ring.group.size else None
                for tile in attention.tiles(ring.queries, ring.keys[ring.owner(hops)]):
                    keys, values = visiting[..., tile.columns, :].split(widths, -1)
                    found = attention.forward(tile, query[..., tile.rows, :], keys, values, mask)
                    running.rows(tile.rows).absorb(found)
                visiting = visiting if arrival is None else arrival.wait()
        # A query that may see nothing gives zeros, as in torch.
        totals = running.totals.masked_fill_(running.totals == 0, 1)
        result = running.values.div_(totals).to(query.dtype)
        ctx.save_for_backward(query, key, value, mask, result, peaks, totals)
        return result

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, *softmax = ctx.saved_tensors
        (ring, attention), whole = ctx.how, Softmax(*softmax)
        dtype, widths, size = whole.peaks.dtype, [key.size(-1), value.size(-1)], ring.group.size
        of_query = torch.zeros_like(query, dtype=dtype)
        of_mask = torch.zeros_like(mask, dtype=dtype) if ctx.needs_input_grad[3] else None

        # This rank's own keys come last, so that their gradient ends its round at home.
        own = torch.cat([key, value], -1).contiguous()
        arrival, earlier = ring.pass_on(own, 1), None
        with torch.autocast(query.device.type, enabled=False):
            for hops in range(1, size + 1):
                visiting = own if hops == size else arrival.wait()
                if hops + 1 < size:
                    arrival = ring.pass_on(visiting, hops + 1)
                of_visiting = visiting.new_zeros(visiting.shape, dtype=dtype)
                for tile in attention.tiles(ring.queries, ring.keys[ring.owner(hops)]):
                    rows, columns = (..., tile.rows, slice(None)), (..., tile.columns, slice(None))
                    operands = query[rows], *visiting[columns].split(widths, -1)
                    shares = attention.backward(
                        tile, operands, mask, whole.rows(tile.rows), gradient[rows], of_mask
                    )
                    totals = of_query[rows], *of_visiting[columns].split(widths, -1)
                    for total, share in zip(totals, shares, strict=True):
                        total += share
                if earlier is not None:
                    of_visiting += earlier.wait()
                if hops < size:
                    earlier = ring.pass_on(of_visiting, hops + 1)
        return of_query, *of_visiting.split(widths, -1), of_mask, None
