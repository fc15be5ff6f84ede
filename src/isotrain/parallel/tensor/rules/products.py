"""Matrix products: column-parallel and row-parallel linear layers, by the weight's placement."""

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
from isotrain.parallel.tensor.placed import local_of, local_shard, placement_of, summed_to
from isotrain.parallel.tensor.placement import Axes, OpSharding, Placement, align, remembered
from isotrain.parallel.tensor.redistribute import redistribute, transfer
from isotrain.parallel.tensor.registry import OpCall, rule
from isotrain.parallel.tensor.strategy import TPStrategy
from isotrain.parallel.tensor.submesh import SubMesh

_Postpone = Callable[[Callable[[], Tensor]], None]


class _LinearSharding(NamedTuple):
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
def _scheme(strategy: TPStrategy, given: Placement, stored: Placement) -> _LinearSharding:
    weight = stored.without(strategy.batch)
    split_inputs = weight.on(1)
    adopted = [shard.at(1) for shard in given.on(-1) if shard.axis not in weight.axes]
    weight = weight.with_shards((*weight.shards, *adopted))
    tokens = given.without(weight.axes)
    tokens = tokens.resized(-1, given.shape[-1], weight.on(1))
    if stored.shards:
        tokens = strategy.by_batch(tokens)
    product = tokens.resized(-1, stored.shape[0], weight.on(0))
    return _LinearSharding(
        tokens,
        weight,
        Placement(stored.shape[:1], weight.on(0)),
        product,
        strategy.scattered(product, tuple(shard.axis for shard in split_inputs)),
        tuple(sorted({*tokens.axes, *weight.axes})),
        tuple(shard.axis for shard in weight.on(1)),
        _gathers(given, tokens) or _gathers(stored, weight),
    )


def _gathers(stored: Placement, used: Placement) -> bool:
    return not set(stored.axes) <= set(used.axes)


@rule("linear")
def linear(call: OpCall, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    submesh, given, stored = call.submesh, placement_of(input), placement_of(weight)
    if len(stored.shape) != 2 or given.shape[-1:] != stored.shape[1:]:
        return NotImplemented
    if bias is not None and placement_of(bias).shape != stored.shape[:1]:
        return NotImplemented
    submesh.stay_eager()
    scheme = _scheme(submesh.strategy, given, stored)
    inputs, input_source = _shared_input(submesh, input, scheme)
    postpone = _postponing(call, inputs, weight, scheme)
    with nullcontext() if postpone is None else torch.no_grad():
        weights = local_shard(submesh, weight, scheme.weight, scheme.axes)
    biases = (
        None
        if bias is None or scheme.summed
        else local_shard(submesh, bias, scheme.bias, scheme.axes)
    )
    if torch.is_grad_enabled() and (postpone or scheme.gathers):
        weight_source = _Regather(submesh, stored, scheme.weight)
        kept = input_source.keep(input, inputs), weight_source.keep(weight, weights)
        how = kept, (input_source, weight_source), postpone
        local = _ParallelLinear.apply(
            inputs, weights.detach() if postpone else weights, biases, *how
        )  # type: ignore[no-untyped-call]
    else:
        is_small = is_tiny(inputs.numel()) and is_tiny(weights.numel())
        local = (F.linear if is_small else kernels.linear)(inputs, weights, biases)
    result = summed_to(submesh, local, scheme.product, scheme.summed, scheme.result)
    return result + bias.to(result.dtype) if bias is not None and scheme.summed else result


def _postponing(
    call: OpCall, inputs: Tensor, weight: Tensor, scheme: _LinearSharding
) -> _Postpone | None:
    """Under zero-bubble, what takes the work for a weight's gradient, and adds its summing."""
    deferring, submesh, own, stored = (
        call.func,
        call.submesh,
        local_of(weight),
        placement_of(weight),
    )
    if not isinstance(deferring, Deferring) or not deferring.can_wait(inputs, own):
        return None
    summed = tuple(axis for axis in scheme.axes if axis not in scheme.weight.axes)
    if stored.shards == scheme.weight.shards:

        def postpone(gradient: Callable[[], Tensor]) -> None:
            # Through a node of its own, so that the sum can join those of other weights.
            with torch.enable_grad():
                deferring.postpone(
                    redistribute(submesh, own, stored, stored, shared=summed), gradient
                )

        return postpone
    return lambda gradient: deferring.postpone(
        own, lambda: transfer(submesh, gradient().to(own.dtype), scheme.weight, stored, summed)
    )


@dataclass
class _Regather:
    """Gathers an operand again for the backward pass, once for all the layers that use it."""

    submesh: SubMesh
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
            gathered = transfer(self.submesh, kept, self.stored, self.used)
        self.users -= 1
        self.gathered = gathered if self.users > 0 else None
        return gathered


def _shared_input(
    submesh: SubMesh, tensor: Tensor, scheme: _LinearSharding
) -> tuple[Tensor, _Regather]:
    """Layers that read one tensor, as q, k and v do, gather it and sum its gradient once."""
    source = _Regather(submesh, placement_of(tensor), scheme.input)
    local = local_of(tensor)
    is_ready = (scheme.input.shards, scheme.axes) == (source.stored.shards, source.stored.axes)
    if is_ready or not submesh.in_step or local.is_inference():
        return local_shard(submesh, tensor, scheme.input, scheme.axes), source
    tracked = local.requires_grad and torch.is_grad_enabled()
    key = (id(tensor), local._version, tracked, scheme.input, scheme.axes)
    for known, alive, moved, known_source in submesh.recent_inputs:
        if known == key and alive() is tensor:
            return moved, known_source
    moved = local_shard(submesh, tensor, scheme.input, scheme.axes)
    submesh.recent_inputs.append((key, weakref.ref(tensor), moved, source))
    return moved, source


class _ParallelLinear(torch.autograd.Function):
    """`F.linear` that saves this rank's shards for the backward pass, not what it gathered."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weights: Tensor,
        biases: Tensor | None,
        kept: tuple[Tensor, Tensor],
        sources: tuple[_Regather, _Regather],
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
            return kernels.matmul(rows.T, _rows(input_source.restore(inputs)).to(rows.dtype).conj())

        of_inputs = None
        if weights is not None:
            matrix = weight_source.restore(weights).to(rows.dtype).conj()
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
def addmm(call: OpCall, bias: Tensor, rows: Tensor, matrix: Tensor) -> Any:
    if bias.shape != matrix.shape[1:] or rows.ndim != 2:
        return NotImplemented
    return linear(call, rows, matrix.t(), bias)


@rule("baddbmm")
def baddbmm(
    call: OpCall,
    start: Tensor,
    batch1: Tensor,
    batch2: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
) -> Tensor:
    product = torch.bmm(batch1, batch2) * alpha
    return product + start.to(product.dtype) * beta if beta else product


@rule("matmul mm bmm")
def matmul(call: OpCall, left: Tensor, right: Tensor) -> Any:
    if call.func.__name__ == "__rmatmul__":
        left, right = right, left
    if right.ndim == 2:
        return linear(call, left, right.t())
    if min(left.ndim, right.ndim) < 2 or left.size(-1) != right.size(-2):
        return NotImplemented
    batches = [tuple(range(2 - operand.ndim, 0)) for operand in (left, right)]
    labels = (*batches[0], "m", "k"), (*batches[1], "k", "n")
    result = (*max(batches, key=len), "m", "n")
    return _contract(call.submesh, torch.matmul, (left, right), labels, result)


@rule("einsum")
def einsum(call: OpCall, equation: Any, *operands: Any) -> Any:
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
        call.submesh, lambda *parts: torch.einsum(equation, *parts), tensors, labels, tuple(result)
    )


def _contract(
    submesh: SubMesh,
    multiply: Any,
    tensors: Sequence[Tensor],
    labels: tuple[tuple[Hashable, ...], ...],
    result: tuple[Hashable, ...],
) -> Tensor:
    alignment = _contraction(tuple(map(placement_of, tensors)), labels, result)
    pairs = zip(tensors, alignment.operands, strict=True)
    local = multiply(
        *(local_shard(submesh, tensor, target, alignment.axes) for tensor, target in pairs)
    )
    return summed_to(submesh, local, alignment.result, alignment.summed)


@remembered
def _contraction(
    operands: tuple[Placement, ...],
    labels: tuple[tuple[Hashable, ...], ...],
    result: tuple[Hashable, ...],
) -> OpSharding:
    return align(operands, labels, result, range(len(operands)))
