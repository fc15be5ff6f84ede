"""One step of ring attention in a fused kernel: this rank's queries over another rank's keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from isotrain.parallel.context.tiles import Softmax, TiledAttention, precise
from isotrain.sharding.regions import Spans, full_region, take
from isotrain.torch_internals import fused_attention, fused_attention_backward

# GPU kernels read 16 bytes at a time: this many elements in half precision.
_VECTOR = 8


class AttentionBlock(NamedTuple):
    """Where some queries and keys are stored. If `causal`, they have the same positions."""

    rows: slice
    columns: slice
    keys: Spans
    causal: bool


@dataclass(frozen=True)
class FusedAttention:
    """Like `TiledAttention`. `efficient` picks the GPU's memory-efficient kernel over flash."""

    blocks: dict[Spans, list[AttentionBlock]]
    scale: float
    efficient: bool

    @staticmethod
    def of(
        attention: TiledAttention,
        queries: Spans,
        keys: Sequence[Spans],
        operands: tuple[Tensor, Tensor, Tensor],
        mask: Tensor | None,
    ) -> FusedAttention | None:
        """None if no kernel takes this call."""
        query, _, value = operands
        if attention.dropout or not query.numel():
            return None
        if mask is not None and mask.requires_grad and torch.is_grad_enabled():
            return None
        if mask is not None and torch.promote_types(mask.dtype, query.dtype) != query.dtype:
            return None
        blocks = {own: _blocks(queries, own, attention.causal) for own in keys}
        usable = {own: found for own, found in blocks.items() if found is not None}
        if len(usable) < len(blocks):
            return None
        if query.is_cpu and query.size(-1) == value.size(-1):
            return FusedAttention(usable, attention.scale, efficient=False)
        if not query.is_cuda or query.size(-1) % _VECTOR or value.size(-1) % _VECTOR:
            return None
        # Stand-ins, since the answer depends on dtypes and widths, and on there being a gradient.
        q, v = (query.new_empty(1, 1, _VECTOR, t.size(-1)).requires_grad_() for t in (query, value))
        cuda = torch.backends.cuda
        with torch.enable_grad():
            call = cuda.SDPAParams(q, q, v, None, 0.0, False, False)
            flash = mask is None and cuda.can_use_flash_attention(call)
            if flash or cuda.can_use_efficient_attention(call):
                return FusedAttention(usable, attention.scale, efficient=not flash)
        return None

    def tiles(self, queries: Spans, keys: Spans) -> list[AttentionBlock]:
        return self.blocks[keys]

    def forward(
        self, block: AttentionBlock, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> Softmax:
        bias, floors = _bias(block, query, mask)
        heads = self._as_heads(query, key, value, floors)
        causal = block.causal and bias is None
        output, logsumexp = fused_attention(heads, bias, causal, self.scale, self.efficient)
        peaks = logsumexp.reshape(*query.shape[:-1], 1)
        values, totals = output.reshape(*query.shape[:-1], -1), torch.ones_like(peaks)
        if floors is None:
            return Softmax(values, peaks, totals)
        # The kernels give a query that sees nothing a logsumexp of 0, like one that sees a key.
        ordinary = floors == 0
        totals = totals.where(ordinary, peaks.exp())
        return Softmax(values * totals, peaks.where(ordinary, floors), totals)

    def backward(
        self,
        block: AttentionBlock,
        operands: tuple[Tensor, Tensor, Tensor],
        mask: Tensor | None,
        whole: Softmax,
        gradient: Tensor,
        of_mask: None,
    ) -> list[Tensor]:
        query = operands[0]
        bias, floors = _bias(block, query, mask)
        heads = self._as_heads(*operands, floors)
        peaks = whole.peaks if floors is None else whole.peaks - floors.nan_to_num(neginf=0)
        logsumexp = (peaks + whole.totals.log()).reshape(heads[0].shape[:-1])
        gradient, output = (_flat(tensor, query.shape[:-2]) for tensor in (gradient, whole.values))
        causal = block.causal and bias is None
        shares = fused_attention_backward(
            heads, bias, causal, self.scale, self.efficient, gradient, output, logsumexp
        )
        return [
            share.reshape(*query.shape[:-3], -1, *share.shape[-2:]).sum_to_size(of.shape)
            for share, of in zip(shares, operands, strict=True)
        ]

    def _as_heads(
        self, query: Tensor, key: Tensor, value: Tensor, floors: Tensor | None
    ) -> list[Tensor]:
        # Only the memory-efficient kernel needs a copy of the keys for each head of a group.
        shared = (*query.shape[:-3], query.size(-3) if self.efficient else 1)
        if floors is not None:
            query = query.masked_fill((floors != 0) & floors.isfinite(), 0)
        return [_flat(query, query.shape[:-2]), _flat(key, shared), _flat(value, shared)]


def _blocks(queries: Spans, keys: Spans, causal: bool) -> list[AttentionBlock] | None:
    """None if a causal mask leaves a shape that is neither a rectangle nor a triangle."""
    if not keys:
        return []
    if not causal or queries == keys:
        return [AttentionBlock(slice(None), slice(None), keys, causal)]
    first, end = keys[0][0], queries[-1][1]
    seen = tuple((start, min(stop, end)) for start, stop in keys if start < end)
    if not seen:
        return []
    if seen[-1][1] - 1 > next(max(start, first) for start, stop in queries if stop > first):
        return None
    blind = sum(min(stop, first) - start for start, stop in queries if start < first)
    return [AttentionBlock(slice(blind, None), slice(sum(b - a for a, b in seen)), seen, False)]


def _bias(
    block: AttentionBlock, query: Tensor, mask: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """The block's part of the mask as the kernels add it, and each row's floor.

    A floor is 0, unless the row hides every key. Then it is the row's largest number: minus
    infinity, or one so low that adding it erases the scores. The kernel then gets a query of zeros
    and the row less its floor, so that the keys count alike and their number is not lost.
    """
    if mask is None:
        return None, None
    length = sum(stop - start for start, stop in block.keys)
    mask = mask[..., block.rows, :] if mask.size(-2) > 1 else mask
    mask = take(mask, (*full_region(mask.shape[:-1]), block.keys)) if mask.size(-1) > 1 else mask
    rows = length if block.causal else mask.size(-2)
    bias = query.new_zeros(*mask.shape[:-2], rows, -(-length // _VECTOR) * _VECTOR)
    used = bias[..., :length]
    if mask.dtype == torch.bool:
        used.masked_fill_(~mask, -math.inf)
    else:
        used.copy_(mask)
    if block.causal:
        used.masked_fill_(mask.new_ones(rows, rows, dtype=torch.bool).triu_(1), -math.inf)
    floors = used.amax(-1, keepdim=True).to(precise(query.dtype))
    floors = floors.where(floors < -1 / torch.finfo(floors.dtype).eps, 0)
    if mask.dtype != torch.bool:
        used -= floors.nan_to_num(neginf=0).to(used.dtype)
    heads = query.shape[-4:-2] if bias.shape[-4:-2] != (1, 1) else (1, 1)
    bias = _flat(bias, (*query.shape[:-4], *heads))[..., :length]
    return bias.expand(-1, math.prod(query.shape[-4:-2]), query.size(-2), -1), floors


def _flat(tensor: Tensor, leading: Sequence[int]) -> Tensor:
    """Broadcast to `leading`, in the kernels' form: (batch, head, position, width)."""
    tensor = tensor.expand(*leading, -1, -1).flatten(-4, -3)
    tensor = tensor.reshape(-1, *tensor.shape[-3:])
    *steps, last = tensor.stride()
    aligned = tensor.is_cpu or not any(n % _VECTOR for n in (*steps, tensor.storage_offset()))
    return tensor if aligned and last == 1 else tensor.clone(memory_format=torch.contiguous_format)
