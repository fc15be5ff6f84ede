"""Grouped matrix products for a mixture of experts, each of which is sharded like an MLP."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrain.parallel.tensor.placed import local_shard, placement_of, summed_to
from isotrain.parallel.tensor.placement import Placement
from isotrain.parallel.tensor.registry import OpCall, rule
from isotrain.sharding.wrapper import full_tensor_of


@rule("run_experts")
def run_experts(
    call: OpCall,
    tokens: Tensor,
    counts: Sequence[int],
    expert: Callable[..., Tensor],
    *stacks: Tensor,
) -> Tensor:
    shares = zip(
        full_tensor_of(tokens).split(list(counts)), *(s.unbind() for s in stacks), strict=True
    )
    return torch.cat([full_tensor_of(expert(*share)) for share in shares])


@rule("_grouped_mm grouped_mm_fallback")
def grouped_product(
    call: OpCall,
    rows: Tensor,
    stack: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """Consecutive groups of rows, each times its own matrix."""
    submesh, weight = call.submesh, placement_of(stack)
    if rows.ndim != 2 or stack.ndim != 3 or offs is None or weight.on(0):
        return NotImplemented
    has_idle_ranks = any(
        len(np.unique(shard.array)) < submesh.sizes[shard.axis] for shard in weight.shards
    )
    if has_idle_ranks or bias is not None or out_dtype is not None:
        return NotImplemented
    tokens = Placement(tuple(rows.shape), tuple(shard.at(1) for shard in weight.on(1)))
    operands = (
        local_shard(submesh, rows, tokens, weight.axes).contiguous(),
        local_shard(submesh, stack, weight),
    )
    product = tokens.resized(1, stack.size(2), weight.on(2))
    return summed_to(submesh, call.func(*operands, offs=full_tensor_of(offs)), product, tokens.axes)
