"""Attention's weights, for the attention that cannot be left to torch's fused kernel."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from isotrain.kernels.dispatch import are_alike, kernel_for, with_saved
from isotrain.torch_internals import softmax_backward


def _addend(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """What a mask adds to the scores, and which queries it lets see any key."""
    allowed = mask if mask.dtype == torch.bool else mask > -math.inf
    seeing = allowed.any(-1, keepdim=True)
    added = torch.zeros_like(mask, dtype=dtype) if mask.dtype == torch.bool else mask
    return added.masked_fill(~allowed, -math.inf).masked_fill(~seeing, 0), seeing


def _future(scores: Tensor) -> Tensor:
    shape = scores.shape[-2:]
    return torch.full(shape, -math.inf, dtype=scores.dtype, device=scores.device).triu(1)


def _scaled_softmax(
    scores: Tensor, scale: float, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    if causal or mask is None:
        return (scores * scale + _future(scores) if causal else scores * scale).softmax(-1)
    added, seeing = _addend(mask, scores.dtype)
    return (scores * scale + added).softmax(-1) * seeing


@kernel_for(_scaled_softmax)
def scaled_softmax(
    scores: Tensor, scale: float, mask: Tensor | None = None, causal: bool = False
) -> Any:
    """The softmax of `scores * scale`, under a boolean or added `mask`, or else `causal`.

    As in torch's fused attention, a query that may see no key gets zeros.
    """
    if not (scores.is_cpu and are_alike(scores) and scores.dtype in (torch.float32, torch.float64)):
        return NotImplemented
    if mask is not None and (mask.requires_grad or mask.dtype not in (torch.bool, scores.dtype)):
        return NotImplemented
    if causal or mask is None:
        added, seeing = _future(scores) if causal else scores.new_zeros(()), None
    else:
        added, seeing = _addend(mask, scores.dtype)
    return _ScaledSoftmax.apply(scores, scale, added, seeing)  # type: ignore[no-untyped-call]


class _ScaledSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, scale: float, added: Tensor, seeing: Tensor | None
    ) -> Tensor:
        weights = torch.add(added, scores, alpha=scale).contiguous()
        torch.softmax(weights, -1, out=weights)
        ctx.save_for_backward(weights if seeing is None else weights.mul_(seeing))
        ctx.scale = scale
        return weights

    @staticmethod
    @with_saved
    def backward(ctx: Any, gradient: Tensor, weights: Tensor) -> tuple[Tensor, None, None, None]:
        return softmax_backward(gradient, weights).mul_(ctx.scale), None, None, None
