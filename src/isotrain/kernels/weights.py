"""Linear layers and embeddings that write their weight's gradient where it is going to be summed.

Autograd would make a new tensor for each use of a weight, and then add or copy it. Whoever runs
the backward pass may instead give each of these nodes a `destination`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from isotrain.kernels.blas import matmul, matmul_into
from isotrain.kernels.checks import Outcomes, checks, outcome, sample
from isotrain.kernels.dispatch import (
    are_alike,
    autocast_dtype,
    can_skip_rows,
    kernel_for,
    needs_gradient,
    with_saved,
)
from isotrain.torch_internals import is_whole_pass, without_overrides

# The tensor that collects a weight's gradient, and whether it holds a part of it already.
Destination = Callable[[], tuple[Tensor, bool]]


def direct_weight(node: Node) -> Tensor | None:
    """The leaf whose gradient `node` is able to write to a destination, if there is one."""
    if not hasattr(node, "destination"):
        return None
    return getattr(node.next_functions[1][0], "variable", None)


def send_to(node: Node, destination: Destination | None) -> None:
    vars(node)["destination"] = destination


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


@kernel_for(_linear)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """`F.linear`, with the bias added by the product."""
    dtype = autocast_dtype(x)
    if not are_alike(x, weight, bias, dtype=dtype) or not fits_linear(x, weight, bias):
        return NotImplemented
    recorded = needs_gradient(x, weight, bias)
    if dtype is not None and not recorded:
        return NotImplemented
    if not x.is_cpu and not (recorded and _linear_agrees(x.device, dtype or x.dtype)):
        return NotImplemented
    rows, cast = x.reshape(-1, x.size(-1)), None
    if dtype is not None:
        rows, cast, bias = (
            rows.to(dtype),
            weight.to(dtype),
            bias if bias is None else bias.to(dtype),
        )
    if recorded:
        product = _Linear.apply(rows, weight, bias, cast)  # type: ignore[no-untyped-call]
    else:
        with torch.no_grad():
            product = matmul(rows, weight.T, bias)
    return product if x.ndim == 2 else product.view(*x.shape[:-1], -1)


@checks("isotrain's linear layer", "Please report this. fuse=False turns all kernels off.")
def _linear_agrees(device: torch.device, dtype: torch.dtype) -> Outcomes:
    rows, weight, biases = sample(device, dtype, 3, 16, 16)
    found = outcome(lambda *given: _Linear.apply(*given, None), rows, weight, biases[0])  # type: ignore[no-untyped-call]
    return found, outcome(_linear, rows, weight, biases[0])


def fits_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the shapes are the usual ones. torch has the messages for all others."""
    fits_bias = bias is None or bias.shape == weight.shape[:1]
    return weight.ndim == 2 and x.shape[-1:] == weight.shape[1:] and fits_bias


class _Linear(torch.autograd.Function):
    """Under autocast it computes with `cast`, and the gradient goes to `weight` all the same."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, cast: Tensor | None
    ) -> Tensor:
        (for_rows, for_weight, *_), weight = ctx.needs_input_grad, weight if cast is None else cast
        ctx.save_for_backward(rows if for_weight else None, weight if for_rows else None)
        ctx.destination = None
        return matmul(rows, weight.T, bias)

    @staticmethod
    @with_saved
    def backward(
        ctx: Any, gradient: Tensor, rows: Tensor | None, weight: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        # Over all rows: leaving out zeros would change the order of the sum, and so its rounding.
        of_bias = gradient.sum(0) if ctx.needs_input_grad[2] else None
        count, live = len(gradient), _rows_with_gradient(gradient, rows)
        if live is not None:
            gradient, rows = gradient[live], None if rows is None else rows[live]
        of_rows = None if weight is None else matmul(gradient, weight)
        if live is not None and of_rows is not None:
            of_rows = of_rows.new_zeros(count, of_rows.size(1)).index_copy_(0, live, of_rows)
        if rows is None or not _has_destination(ctx):
            return of_rows, None if rows is None else matmul(gradient.T, rows), of_bias, None
        total, started = ctx.destination()
        matmul_into(total, gradient.T, rows, add=started)
        return of_rows, None, of_bias, None


def linear_without_values(rows: Tensor, weight: Tensor) -> Tensor:
    """Has the shape of `linear(rows, weight)`, and gives `weight` the same gradient."""
    with torch.enable_grad(), without_overrides():
        return _LinearWithoutValues.apply(rows.detach(), weight, None, None)  # type: ignore[no-untyped-call,no-any-return]


class _LinearWithoutValues(_Linear):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, cast: Any) -> Tensor:
        ctx.save_for_backward(rows, None)
        ctx.destination = None
        return rows.new_empty_strided((len(rows), len(weight)), (0, 0))


def _rows_with_gradient(gradient: Tensor, rows: Tensor | None) -> Tensor | None:
    """Their indexes, if enough others, such as padding, have none and can be left out."""
    if not can_skip_rows(gradient) or torch.is_grad_enabled():
        return None
    # A few columns rule out most batches.
    is_live = gradient[:, :16].any(1)
    if not 0 < is_live.sum() < 0.9 * len(gradient) or gradient[~is_live].any():
        return None
    # Zero times infinity is not zero.
    return is_live.nonzero()[:, 0] if rows is None or rows[~is_live].sum().isfinite() else None


def _has_destination(ctx: Any) -> bool:
    # A hook may run `torch.autograd.grad` through the same node, which is to leave weights alone.
    return ctx.destination is not None and is_whole_pass()


def _embedding(indexes: Tensor, weight: Tensor, padding: int | None = None) -> Tensor:
    return F.embedding(indexes, weight, padding)


@kernel_for(_embedding)
def embedding(indexes: Tensor, weight: Tensor, padding: int | None = None) -> Any:
    """`F.embedding`, whose gradient touches only the rows that were looked up."""
    # In half precision, torch's kernel adds up a row's gradients in float32.
    if not needs_gradient(weight) or weight.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    # On a GPU only torch's own kernel adds in a fixed order, and fast, when an index repeats.
    if not weight.is_cpu or indexes.is_nested or not indexes.numel() or not are_alike(weight):
        return NotImplemented
    return _Embedding.apply(indexes, weight, padding)  # type: ignore[no-untyped-call]


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indexes: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(indexes)
        ctx.shape, ctx.padding, ctx.destination = weight.shape, padding, None
        # Not a view, so that the caller may change it in place.
        return F.embedding(indexes, weight, padding).detach()

    @staticmethod
    @with_saved
    def backward(ctx: Any, gradient: Tensor, indexes: Tensor) -> tuple[None, Tensor | None, None]:
        indexes = indexes.flatten()
        rows = gradient.reshape(len(indexes), -1)
        if ctx.padding is not None:
            rows = rows.masked_fill((indexes == ctx.padding % ctx.shape[0]).unsqueeze(1), 0)
        if not _has_destination(ctx):
            return None, rows.new_zeros(ctx.shape).index_add_(0, indexes, rows), None
        total, started = ctx.destination()
        (total if started else total.zero_()).index_add_(0, indexes, rows)
        return None, None, None
