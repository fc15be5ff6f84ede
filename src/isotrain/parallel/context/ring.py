"""Ring attention: queries stay, keys and values travel, and an online softmax joins the results."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isotrain.parallel.context.fused import FusedAttention
from isotrain.parallel.context.tiles import Softmax, TiledAttention, precise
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

    def pass_on(self, *leaving: tuple[Tensor, int]) -> _PendingRecv:
        """Send keys or their gradients on, and start to receive the like that have made `hops`.

        It is one batch, and each rank waits for it before the next, so no two can wait in a circle.
        """
        arriving = []
        for tensor, hops in leaving:
            length = sum(stop - start for start, stop in self.keys[self.owner(hops)])
            arriving.append(tensor.new_empty((*tensor.shape[:-2], length, tensor.size(-1))))
        # A rank without keys sends a token: NCCL needs every rank in a group's first batch.
        sends, receives = (
            [(t if t.numel() else t.new_zeros(1), self.owner(step)) for t in tensors]
            for tensors, step in (([tensor for tensor, _ in leaving], -1), (arriving, 1))
        )
        return _PendingRecv(arriving, (sends, receives), self.group.send_receive(sends, receives))


class _PendingRecv(NamedTuple):
    arriving: list[Tensor]
    in_use: object
    pending: Pending

    def wait(self) -> list[Tensor]:
        self.pending.wait()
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
    grouped = query.unflatten(-3, groups), key.unsqueeze(-3), value.unsqueeze(-3)
    tiled = TiledAttention(causal, scale, dropout, seed)
    how = ring, FusedAttention.of(tiled, ring.queries, ring.keys, grouped, mask) or tiled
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
        how: tuple[Ring, Any],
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
                arrival = ring.pass_on(*[(visiting, hops + 1)] * (hops + 1 < ring.group.size))
                for tile in attention.tiles(ring.queries, ring.keys[ring.owner(hops)]):
                    keys, values = visiting[..., tile.columns, :].split(widths, -1)
                    found = attention.forward(tile, query[..., tile.rows, :], keys, values, mask)
                    running.rows(tile.rows).absorb(found)
                (visiting,) = arrival.wait() or [visiting]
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
        (visiting,) = ring.pass_on((own, 1)).wait()
        earlier: list[tuple[Tensor, int]] = []
        with torch.autocast(query.device.type, enabled=False):
            for hops in range(1, size + 1):
                arrival = ring.pass_on(*[(visiting, hops + 1)] * (hops + 1 < size), *earlier)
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
                arrived = arrival.wait()
                if earlier:
                    of_visiting += arrived.pop()
                (visiting,), earlier = arrived or [own], [(of_visiting, hops + 1)]
        return of_query, *of_visiting.split(widths, -1), of_mask, None
