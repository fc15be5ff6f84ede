"""Attention: each rank takes its own rows and heads, with ring attention over the sequence."""

from __future__ import annotations

import contextlib
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.parallel.context import Ring, ring_attention
from isotrain.parallel.tensor.placed import local_shard, place, placement_of
from isotrain.parallel.tensor.placement import (
    Axes,
    DimShard,
    Placement,
    align,
    remembered,
    spans,
)
from isotrain.parallel.tensor.registry import OpCall, rule
from isotrain.sharding.regions import Spans


class _AttentionSharding(NamedTuple):
    operands: tuple[Placement, ...]
    result: Placement
    axes: Axes
    # The axis along which keys travel, and each of its ranks' positions of queries and of keys.
    ring: int | None = None
    queries: tuple[Spans, ...] = ()
    keys: tuple[Spans, ...] = ()


@remembered
def _scheme(
    operands: tuple[Placement, ...], group: int, sizes: tuple[int, ...]
) -> _AttentionSharding | None:
    """Place query, key, value and mask, unless sharding would part the heads that share a key."""
    query, key, value, *mask = operands
    if group > 1:
        key, value = (p.resized(-3, query.shape[-3]) for p in (key, value))
    rank = len(query.shape)
    batch = tuple(range(rank - 2))
    labels = [(*batch, "q", "d"), (*batch, "k", "d"), (*batch, "k", "e")]
    labels += [(*batch, "q", "k")[rank - len(p.shape) :] for p in mask]
    # One axis may go on cutting the sequence. The others would need rings within the ring.
    ring = next((shard.axis for shard in query.on(-2)), None)
    query = query.without([shard.axis for shard in query.on(-2) if shard.axis != ring])
    aligned = align(
        (query, key, value, *mask), labels, (*batch, "q", "e"), range(3), {"k", "d", "e"}
    )
    query, *pair = aligned.operands[:3]
    if group > 1:
        heads = query.on(-3)
        if any((shard.array[::group].repeat(group) != shard.array).any() for shard in heads):
            return None
        shards = [DimShard.of(shard.axis, shard.dim, shard.array[::group]) for shard in heads]
        pair = [p.resized(-3, p.shape[-3] // group, shards) for p in pair]
    if ring is None:
        return _AttentionSharding(
            (query, *pair, *aligned.operands[3:]), aligned.result, aligned.axes
        )

    length = key.shape[-2]
    even = DimShard.of(ring, 0, [index * sizes[ring] // length for index in range(length)])
    candidates = (*operands[1].on(-2), *query.on(-2) * (length == query.shape[-2]), even)
    keys = next(shard for shard in candidates if shard.axis == ring)
    pair = [p.resized(-2, length, [keys]) for p in pair]
    queries, keys_by_rank = (
        tuple(spans(shard.array == index) for index in range(sizes[ring]))
        for shard in (query.on(-2)[0], keys)
    )
    targets = (query, *pair, *aligned.operands[3:])
    return _AttentionSharding(targets, aligned.result, aligned.axes, ring, queries, keys_by_rank)


@rule("scaled_dot_product_attention")
def attention(
    call: OpCall,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    submesh = call.submesh
    tensors = [query, key, value] + ([] if attn_mask is None else [attn_mask])
    operands = tuple(map(placement_of, tensors))
    shapes = [operand.shape for operand in operands]
    if len(shapes[0]) < 3 or len(shapes[0]) != len(shapes[1]) or shapes[1][:-1] != shapes[2][:-1]:
        return NotImplemented
    group, spare = divmod(shapes[0][-3], shapes[1][-3]) if enable_gqa else (1, 0)
    if spare or len(shapes[-1]) > len(shapes[0]):
        return NotImplemented
    scheme = _scheme(operands, group, submesh.sizes)
    if scheme is None:
        key, value = (tensor.repeat_interleave(group, -3) for tensor in (key, value))
        return attention(call, query, key, value, attn_mask, dropout_p, is_causal, scale=scale)

    if torch.is_autocast_enabled(query.device.type):
        half = torch.get_autocast_dtype(query.device.type)
        tensors = [t if t.dtype in (torch.bool, torch.float64) else t.to(half) for t in tensors]
    pairs = zip(tensors, scheme.operands, strict=True)
    query, key, value, *masks = (
        local_shard(submesh, t, target, scheme.axes) for t, target in pairs
    )
    mask = masks[0] if masks else None
    if scheme.ring is not None:
        peers = submesh.group((scheme.ring,))
        ring = Ring(peers, scheme.queries[peers.index], scheme.keys)
        seed = submesh.draw_seed(scheme.axes) if dropout_p else 0
        scale = 1 / math.sqrt(query.size(-1)) if scale is None else scale
        local = ring_attention(ring, query, key, value, mask, is_causal, scale, dropout_p, seed)
        return place(submesh, local, scheme.result)

    with submesh.own_random(scheme.axes) if dropout_p else contextlib.nullcontext():
        if query.numel():
            local = F.scaled_dot_product_attention(
                query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=group > 1
            )
        else:
            # Fused kernels fail on nothing, and this rank must stay in the backward pass.
            key, value = (tensor.repeat_interleave(group, -3) for tensor in (key, value))
            scores = query @ key.mT
            local = (scores if mask is None else scores + mask.to(scores.dtype)) @ value
    return place(submesh, local, scheme.result)


@rule("multi_head_attention_forward")
def multi_head_attention(
    call: OpCall,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor | None,
    in_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    **options: Any,
) -> Any:
    """`nn.MultiheadAttention` reaches a tensor subclass as one operation."""
    extras = (bias_k, bias_v, options.get("static_k"), options.get("static_v"))
    if in_weight is None or query.ndim != 3 or add_zero_attn or any(e is not None for e in extras):
        return NotImplemented
    if query is key is value:
        projected = F.linear(query.transpose(0, 1), in_weight, in_bias).chunk(3, -1)
    else:
        biases = [None] * 3 if in_bias is None else in_bias.chunk(3)
        inputs = (tensor.transpose(0, 1) for tensor in (query, key, value))
        projected = tuple(map(F.linear, inputs, in_weight.chunk(3), biases))
    query, key, value = (p.unflatten(-1, (heads, -1)).transpose(1, 2) for p in projected)

    mask, padding = (
        torch.zeros_like(m, dtype=query.dtype).masked_fill(m, -torch.inf)
        if m is not None and m.dtype == torch.bool
        else m
        for m in (options.get("attn_mask"), options.get("key_padding_mask"))
    )
    need_weights = options.get("need_weights", True)
    if options.get("is_causal") and mask is None:
        return NotImplemented
    causal = bool(options.get("is_causal")) and padding is None and not need_weights
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, (-1, heads))
    if padding is not None:
        mask = padding[:, None, None] if mask is None else mask + padding[:, None, None]
    dropout_p = dropout_p if options.get("training", True) else 0.0

    weights = None
    if need_weights:
        scores = query / math.sqrt(query.size(-1)) @ key.mT
        weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout_p)
        mixed = weights @ value
        weights = weights.mean(1) if options.get("average_attn_weights", True) else weights
    else:
        mask = None if causal else mask
        mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout_p, causal)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias).transpose(0, 1), weights
