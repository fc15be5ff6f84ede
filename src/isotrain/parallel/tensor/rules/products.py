"""Matrix products. One linear layer serves every mode, led by its weight's placement."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain import kernels
from isotrain.kernels.dispatch import is_tiny
from isotrain.parallel.first_order import first_order
from isotrain.parallel.pipeline.deferred import Deferring
from isotrain.parallel.tensor.grid import Grid
from isotrain.parallel.tensor.placed import local_of, part, placement_of, summed_to
from isotrain.parallel.tensor.placement import Alignment, Axes, Placement, align, remembered
from isotrain.parallel.tensor.registry import Call, rule
from isotrain.parallel.tensor.table import Table
from isotrain.parallel.tensor.transfer import move, transfer

_Postpone = Callable[[Callable[[], Tensor]], None]


class _Scheme(NamedTuple):
    """Where a linear layer's operands lie while it multiplies, and where its result goes."""

    input: Placement
    weight: Placement
    bias: Placement
    product: Placement
    result: Placement
    axes: Axes
    summed: Axes
    # Whether the input or the weight is all-gathered for the product.
    gathers: bool


@remembered
def _scheme(table: Table, given: Placement, stored: Placement) -> _Scheme:
    weight = stored.without(table.batch)
    split_inputs = weight.on(1)
    adopted = [cut.at(1) for cut in given.on(-1) if cut.axis not in weight.axes]
    weight = weight.with_cuts((*weight.cuts, *adopted))
    tokens = given.without(weight.axes)
    tokens = tokens.resized(-1, given.shape[-1], weight.on(1))
    if stored.cuts:
        tokens = table.by_batch(tokens)
    product = tokens.resized(-1, stored.shape[0], weight.on(0))
    return _Scheme(
        tokens,
        weight,
        Placement(stored.shape[:1], weight.on(0)),
        product,
        table.scattered(product, tuple(cut.axis for cut in split_inputs)),
        tuple(sorted({*tokens.axes, *weight.axes})),
        tuple(cut.axis for cut in weight.on(1)),
        _gathers(given, tokens) or _gathers(stored, weight),
    )


def _gathers(stored: Placement, used: Placement) -> bool:
    return not set(stored.axes) <= set(used.axes)


@rule("linear")
def linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    grid, given, stored = call.grid, placement_of(input), placement_of(weight)
    if len(stored.shape) != 2 or given.shape[-1:] != stored.shape[1:]:
        return NotImplemented
    if bias is not None and placement_of(bias).shape != stored.shape[:1]:
        return NotImplemented
    grid.stay_eager()
    scheme = _scheme(grid.table, given, stored)
    inputs, input_source = _shared_input(grid, input, scheme)
    postpone = _postponing(call, inputs, weight, scheme)
    with nullcontext() if postpone is None else torch.no_grad():
        weights = part(grid, weight, scheme.weight, scheme.axes)
    biases = None if bias is None or scheme.summed else part(grid, bias, scheme.bias, scheme.axes)
    if torch.is_grad_enabled() and (postpone or scheme.gathers):
        weight_source = _Source(grid, stored, scheme.weight)
        kept = input_source.keep(input, inputs), weight_source.keep(weight, weights)
        how = kept, (input_source, weight_source), postpone
        local = _Linear.apply(inputs, weights.detach() if postpone else weights, biases, *how)  # type: ignore[no-untyped-call]
    else:
        is_small = is_tiny(inputs.numel()) and is_tiny(weights.numel())
        local = (F.linear if is_small else kernels.linear)(inputs, weights, biases)
    result = summed_to(grid, local, scheme.product, scheme.summed, scheme.result)
    return result + bias.to(result.dtype) if bias is not None and scheme.summed else result


def _postponing(call: Call, inputs: Tensor, weight: Tensor, scheme: _Scheme) -> _Postpone | None:
    """Under zero-bubble, what takes the work for a weight's gradient, and adds its summing."""
    deferring, grid, own, stored = call.func, call.grid, local_of(weight), placement_of(weight)
    if not isinstance(deferring, Deferring) or not deferring.can_wait(inputs, own):
        return None
    summed = tuple(axis for axis in scheme.axes if axis not in scheme.weight.axes)
    if stored.cuts == scheme.weight.cuts:

        def postpone(gradient: Callable[[], Tensor]) -> None:
            # Through a node of its own, so that the sum can join those of other weights.
            with torch.enable_grad():
                deferring.postpone(move(grid, own, stored, stored, shared=summed), gradient)

        return postpone
    return lambda gradient: deferring.postpone(
        own, lambda: transfer(grid, gradient().to(own.dtype), scheme.weight, stored, summed)
    )


@dataclass
class _Source:
    """Gathers an operand again for the backward pass, once for all the layers that use it."""

    grid: Grid
    stored: Placement
    used: Placement
    users: int = 0
    gathered: Tensor | None = None

    @property
    def gathers(self) -> bool:
        return _gathers(self.stored, self.used)

    def keep(self, stored: Tensor, used: Tensor) -> Tensor:
        return (local_of(stored) if self.gathers else used).detach()

    def restore(self, kept: Tensor) -> Tensor:
        if not self.gathers:
            return kept
        gathered = self.gathered
        if gathered is None:
            gathered = transfer(self.grid, kept, self.stored, self.used)
        self.users -= 1
        self.gathered = gathered if self.users > 0 else None
        return gathered


def _shared_input(grid: Grid, tensor: Tensor, scheme: _Scheme) -> tuple[Tensor, _Source]:
    """Layers that read one tensor, as q, k and v do, gather it and sum its gradient once."""
    source = _Source(grid, placement_of(tensor), scheme.input)
    local = local_of(tensor)
    is_ready = (scheme.input.cuts, scheme.axes) == (source.stored.cuts, source.stored.axes)
    if is_ready or not grid.in_step or local.is_inference():
        return part(grid, tensor, scheme.input, scheme.axes), source
    tracked = local.requires_grad and torch.is_grad_enabled()
    key = (id(tensor), local._version, tracked, scheme.input, scheme.axes)
    for known, alive, moved, known_source in grid.recent_inputs:
        if known == key and alive() is tensor:
            return moved, known_source
    moved = part(grid, tensor, scheme.input, scheme.axes)
    grid.recent_inputs.append((key, weakref.ref(tensor), moved, source))
    return moved, source


class _Linear(torch.autograd.Function):
    """`F.linear` that saves this rank's shards for the backward pass, not what it gathered."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weights: Tensor,
        biases: Tensor | None,
        kept: tuple[Tensor, Tensor],
        sources: tuple[_Source, _Source],
        postpone: _Postpone | None,
    ) -> Tensor:
        for_inputs, for_weights = ctx.needs_input_grad[0], ctx.needs_input_grad[1] or bool(postpone)
        ctx.sources, ctx.postpone = sources, postpone
        sources[0].users += for_weights
        ctx.save_for_backward(kept[0] if for_weights else None, kept[1] if for_inputs else None)
        return kernels.linear(inputs, weights, biases).detach()

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weights), (input_source, weight_source) = ctx.saved_tensors, ctx.sources
        rows = _rows(gradient)

        def of_weights() -> Tensor:
            return kernels.matmul(rows.T, _rows(input_source.restore(inputs)).to(rows.dtype))

        of_inputs = None
        if weights is not None:
            matrix = weight_source.restore(weights).to(rows.dtype)
            of_inputs = kernels.matmul(rows, matrix).view(*gradient.shape[:-1], matrix.size(1))
        if ctx.postpone is not None:
            ctx.postpone(of_weights)
        return (
            of_inputs,
            of_weights() if ctx.needs_input_grad[1] else None,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
            *[None] * 3,
        )


def _rows(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0).flatten(0, -2)


@rule("addmm")
def addmm(call: Call, bias: Tensor, rows: Tensor, matrix: Tensor) -> Any:
    if bias.shape != matrix.shape[1:] or rows.ndim != 2:
        return NotImplemented
    return linear(call, rows, matrix.t(), bias)


@rule("baddbmm")
def baddbmm(
    call: Call, start: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    product = torch.bmm(batch1, batch2) * alpha
    return product + start.to(product.dtype) * beta if beta else product


@rule("matmul mm bmm")
def matmul(call: Call, left: Tensor, right: Tensor) -> Any:
    if call.func.__name__ == "__rmatmul__":
        left, right = right, left
    if right.ndim == 2:
        return linear(call, left, right.t())
    if min(left.ndim, right.ndim) < 2 or left.size(-1) != right.size(-2):
        return NotImplemented
    batches = [tuple(range(2 - operand.ndim, 0)) for operand in (left, right)]
    labels = (*batches[0], "m", "k"), (*batches[1], "k", "n")
    result = (*max(batches, key=len), "m", "n")
    return _contract(call.grid, torch.matmul, (left, right), labels, result)


@rule("einsum")
def einsum(call: Call, equation: Any, *operands: Any) -> Any:
    tensors = (
        operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    )
    if not isinstance(equation, str) or not re.fullmatch(r"[A-Za-z, ]+->[A-Za-z ]*", equation):
        return NotImplemented
    inputs, _, result = equation.replace(" ", "").partition("->")
    labels = tuple(tuple(names) for names in inputs.split(","))
    # A label given twice takes a diagonal.
    if [len(set(names)) for names in labels] != [tensor.ndim for tensor in tensors]:
        return NotImplemented
    return _contract(
        call.grid, lambda *parts: torch.einsum(equation, *parts), tensors, labels, tuple(result)
    )


def _contract(
    grid: Grid,
    multiply: Any,
    tensors: Sequence[Tensor],
    labels: tuple[tuple[Hashable, ...], ...],
    result: tuple[Hashable, ...],
) -> Tensor:
    alignment = _contraction(tuple(map(placement_of, tensors)), labels, result)
    pairs = zip(tensors, alignment.operands, strict=True)
    local = multiply(*(part(grid, tensor, target, alignment.axes) for tensor, target in pairs))
    return summed_to(grid, local, alignment.result, alignment.summed)


@remembered
def _contraction(
    operands: tuple[Placement, ...],
    labels: tuple[tuple[Hashable, ...], ...],
    result: tuple[Hashable, ...],
) -> Alignment:
    return align(operands, labels, result, range(len(operands)))
