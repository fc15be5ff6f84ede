"""Stacks of experts, each of which is split like an MLP."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrain.parallel.tensor.placed import part, placement_of, summed_to, whole_of
from isotrain.parallel.tensor.placement import Placement
from isotrain.parallel.tensor.registry import Call, rule


@rule("run_experts")
def run_experts(
    call: Call,
    tokens: Tensor,
    counts: Sequence[int],
    expert: Callable[..., Tensor],
    *stacks: Tensor,
) -> Tensor:
    shares = zip(whole_of(tokens).split(list(counts)), *(s.unbind() for s in stacks), strict=True)
    return torch.cat([whole_of(expert(*share)) for share in shares])


@rule("_grouped_mm grouped_mm_fallback")
def grouped_product(
    call: Call,
    rows: Tensor,
    stack: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """Consecutive groups of rows, each times its own matrix."""
    grid, weight = call.grid, placement_of(stack)
    if rows.ndim != 2 or stack.ndim != 3 or offs is None or weight.on(0):
        return NotImplemented
    has_idle_ranks = any(len(np.unique(cut.array)) < grid.sizes[cut.axis] for cut in weight.cuts)
    if has_idle_ranks or bias is not None or out_dtype is not None:
        return NotImplemented
    tokens = Placement(tuple(rows.shape), tuple(cut.at(1) for cut in weight.on(1)))
    operands = part(grid, rows, tokens, weight.axes).contiguous(), part(grid, stack, weight)
    product = tokens.resized(1, stack.size(2), weight.on(2))
    return summed_to(grid, call.func(*operands, offs=whole_of(offs)), product, tokens.axes)
