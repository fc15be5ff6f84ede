"""A linear layer and its cross-entropy, a few rows of logits at a time."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.kernels import liger
from isotrain.kernels.blas import matmul, matmul_into
from isotrain.kernels.checks import Outcomes, checks, sample
from isotrain.kernels.dispatch import (
    are_alike,
    can_skip_rows,
    differentiate,
    kernel_for,
    needs_gradient,
    with_saved,
)
from isotrain.torch_internals import in_autocast, keeps_graph


def chunk_rows(width: int) -> int:
    """Enough rows to outweigh a pass over the weight, with logits no larger than the weight."""
    return max(width, 256)


def _gpu_chunk_rows(weight: Tensor) -> int:
    """A GiB of logits, since each chunk reads the weight twice and adds to its gradient."""
    rows = (1 << 30) // (len(weight) * weight.itemsize)
    return max(chunk_rows(weight.size(1)), rows - rows % 256)


def has_kernel(rows: Tensor, classes: int, dtype: torch.dtype) -> bool:
    """For logits in `dtype`. On a GPU, chunks of eager operators would be slower than eager."""
    # Unscaled, fp16 gradients could underflow.
    if dtype == torch.float16:
        return False
    return _liger_agrees(rows.device, dtype, classes) if liger.takes(rows) else rows.is_cpu


@checks("Liger's cross-entropy", liger.REMEDY)
def _liger_agrees(device: torch.device, dtype: torch.dtype, classes: int) -> Outcomes:
    # Spread widely, so that the probabilities weigh as much in the gradient as the labels do.
    logits = (sample(device, dtype, 8, classes) * 4).requires_grad_()
    labels = torch.tensor([-100, *range(-3, 4)], device=device)
    labels[1:] %= classes
    losses = F.cross_entropy(logits.float(), labels, reduction="none")
    gradient = logits.detach().clone()
    found = liger.cross_entropy_(gradient, labels, -100), gradient
    return found, (losses, *torch.autograd.grad(losses.sum(), logits))


def _linear_cross_entropy(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int = -100,
    dtype: torch.dtype | None = None,
) -> Tensor:
    logits = F.linear(rows, weight, bias).to(dtype or rows.dtype)
    return F.cross_entropy(logits, target, ignore_index=ignore_index, reduction="sum")


@kernel_for(_linear_cross_entropy)
def linear_cross_entropy(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int = -100,
    dtype: torch.dtype | None = None,
) -> Any:
    """The summed cross-entropy of `F.linear(rows, weight, bias)`, taken in `dtype`.

    The gradients are found along with the loss, so no logit is kept or computed twice.
    """
    fits = rows.ndim == 2 and target.shape == rows.shape[:1] and target.dtype == torch.int64
    if not fits or in_autocast() or not are_alike(rows, weight, bias):
        return NotImplemented
    if target.device != rows.device or not has_kernel(rows, len(weight), rows.dtype):
        return NotImplemented
    if dtype == torch.float64 and liger.takes(rows):
        return NotImplemented
    # Padding and prompts need no logits, unless an infinite one would spoil the gradient.
    skips = can_skip_rows(rows) and not liger.takes(rows)
    skips = skips and bool(0 < (counted := target != ignore_index).sum() < 0.9 * len(rows))
    if skips and rows.detach()[~counted].sum().isfinite():
        rows, target = rows[counted], target[counted]
    wanted = tuple(needs_gradient(x) for x in (rows, weight, bias))
    options = ignore_index, dtype or rows.dtype
    return _LinearCrossEntropy.apply(rows, weight, bias, target, options, wanted)  # type: ignore[no-untyped-call]


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        options: tuple[int, torch.dtype],
        wanted: tuple[bool, bool, bool],
    ) -> Tensor:
        (ignore_index, dtype), by_liger = options, liger.takes(rows)
        step = _gpu_chunk_rows(weight) if by_liger else chunk_rows(rows.size(1))
        wide = torch.promote_types(rows.dtype, torch.float32)
        of_rows = rows.new_empty(rows.shape) if wanted[0] else None
        of_weight = weight.new_empty(weight.shape, dtype=wide) if wanted[1] else None
        of_bias = weight.new_zeros(len(weight), dtype=wide) if wanted[2] else None
        losses = []
        for start in range(0, len(rows), step):
            part, labels = rows[start : start + step], target[start : start + step]
            gradient = scores = matmul(part, weight.T, bias)
            if by_liger:
                losses.append(liger.cross_entropy_(scores, labels, ignore_index))
            else:
                gradient = scores = scores.to(dtype)
                torch.log_softmax(scores, 1, out=scores)
                losses.append(
                    F.nll_loss(scores, labels, ignore_index=ignore_index, reduction="none")
                )
                if any(wanted):
                    gradient = _of_logits(scores, labels, ignore_index).to(rows.dtype)
            if of_rows is not None:
                matmul_into(of_rows[start : start + step], gradient, weight, add=False)
            if of_weight is not None:
                matmul_into(of_weight, gradient.T, part, add=start > 0)
            if of_bias is not None:
                of_bias += gradient.sum(0, dtype=wide)
            del scores, gradient
        ctx.save_for_backward(rows, weight, bias, target, of_rows, of_weight, of_bias)
        ctx.options = options
        return torch.cat(losses).sum().to(dtype)

    @staticmethod
    @with_saved
    def backward(ctx: Any, gradient: Tensor, *saved: Any) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return differentiate(_linear_cross_entropy, gradient, *saved[:4], *ctx.options)
        scale = torch.mul if keeps_graph() else Tensor.mul_
        scaled = (x if x is None else scale(x, gradient) for x in saved[4:])
        return *scaled, None, None, None


def _of_logits(log_probabilities: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """The loss's gradient, in place: the probabilities, less one at each label."""
    counted = (labels != ignore_index).unsqueeze(1)
    weights = counted.to(log_probabilities.dtype)
    probabilities = log_probabilities.exp_().mul_(weights)
    return probabilities.scatter_add_(1, labels.unsqueeze(1) * counted, -weights)
