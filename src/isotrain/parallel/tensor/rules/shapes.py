"""Operations that rearrange elements, which stay on their ranks."""

from __future__ import annotations

from collections.abc import Sequence
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrain.parallel.tensor.placed import Placed, local_of, part, place, placement_of, stay_put
from isotrain.parallel.tensor.placement import (
    Cut,
    Placement,
    align,
    local_shape,
    remembered,
    reshaped,
)
from isotrain.parallel.tensor.registry import Call, LocalCall, rule


def outline(tensor: Placed) -> Tensor:
    """A tensor without data, on which torch works out a result's shape and checks arguments."""
    return torch.empty(tensor.placement.shape, dtype=torch.uint8, device="meta")


@rule("view reshape _unsafe_view flatten unflatten squeeze unsqueeze", unary=True)
def reshape(call: Call, tensor: Placed, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        return NotImplemented
    target = reshaped(tensor.placement, tuple(call.func(outline(tensor), *args, **kwargs).shape))
    run = methodcaller("reshape", local_shape(target, call.grid.rank))
    if len(target.cuts) == len(tensor.placement.cuts):
        return LocalCall(run, target, is_view=True)
    lost = set(tensor.placement.axes) - set(target.axes)
    # A single key head is meant to reach every rank.
    if any(cut.axis in lost and len(cut.array) > 1 for cut in tensor.placement.cuts):
        call.grid.report_gather(call.name, tensor.placement.shape)
    return tensor.view_of(run(tensor.view_under(tensor.placement.without(lost)).local), target)


@rule("view_as reshape_as expand_as")
def shape_as(call: Call, tensor: Tensor, other: Tensor) -> Tensor:
    result: Tensor = getattr(tensor, call.name.removesuffix("_as"))(other.shape)
    return result


@rule("transpose permute t T mT swapaxes swapdims movedim moveaxis", unary=True)
def permute(call: Call, tensor: Placed, *args: Any, **kwargs: Any) -> LocalCall:
    shape, cuts, _ = tensor.placement
    # Each dimension's stride is its number, which shows where it goes.
    numbered = torch.empty_strided(shape, tuple(range(len(shape))), device="meta")
    order = call.func(numbered, *args, **kwargs).stride()
    target = Placement(
        tuple(shape[dim] for dim in order), tuple(cut.at(order.index(cut.dim)) for cut in cuts)
    )
    return LocalCall(methodcaller("permute", order), target, is_view=True)


@rule("expand broadcast_to", unary=True)
def expand(call: Call, tensor: Placed, *args: Any, **kwargs: Any) -> Tensor:
    shape = tuple(call.func(outline(tensor), *args, **kwargs).shape)
    old = tensor.placement
    added = len(shape) - len(old.shape)
    kept = old.with_cuts(cut for cut in old.cuts if old.shape[cut.dim] == shape[cut.dim + added])
    source = tensor if kept == old else tensor.view_under(kept)
    target = Placement(shape, tuple(cut.at(cut.dim + added) for cut in kept.cuts))
    return tensor.view_of(local_of(source).expand(local_shape(target, call.grid.rank)), target)


@rule("repeat_interleave", unary=True)
def repeat_interleave(call: Call, tensor: Placed, repeats: int, dim: int | None = None) -> Any:
    if dim is None:
        return NotImplemented
    old = tensor.placement
    cuts = [Cut.of(cut.axis, cut.dim, cut.array.repeat(repeats)) for cut in old.on(dim)]
    target = old.resized(dim, old.shape[dim] * repeats, cuts)
    return place(call.grid, tensor.local.repeat_interleave(repeats, dim), target)


@rule("repeat", unary=True)
def repeat(call: Call, tensor: Placed, *args: Any) -> Any:
    counts = tuple(args[0] if isinstance(args[0], Sequence) else args)
    old = tensor.placement
    if len(counts) != len(old.shape):
        return NotImplemented
    target = Placement(
        tuple(size * count for size, count in zip(old.shape, counts, strict=True)),
        tuple(Cut(cut.axis, cut.dim, cut.owners * counts[cut.dim]) for cut in old.cuts),
    )
    return place(call.grid, tensor.local.repeat(counts), target)


@rule("view_as_complex view_as_real", unary=True)
def complex_view(call: Call, tensor: Placed) -> Any:
    shape, cuts, _ = tensor.placement
    to_complex = call.name == "view_as_complex"
    if to_complex and tensor.placement.on(-1):
        return NotImplemented
    target = Placement(shape[:-1] if to_complex else (*shape, 2), cuts)
    return tensor.view_of(call.func(tensor.local), target)


@rule("cat concat concatenate")
def cat(call: Call, tensors: Sequence[Tensor], dim: int = 0, axis: int | None = None) -> Any:
    dim = dim if axis is None else axis
    # torch skips these, and transformers starts its caches with them.
    placeholders = [tensor for tensor in tensors if tensor.shape == (0,)]
    tensors = [tensor for tensor in tensors if tensor.shape != (0,)]
    if len({tensor.ndim for tensor in tensors}) != 1:
        return NotImplemented
    operands, target = _joined(tuple(map(placement_of, tensors)), dim % tensors[0].ndim)
    if type(dim) is int and not placeholders and stay_put(tensors, operands):
        return LocalCall(lambda *shards: torch.cat(shards, dim), target)
    parts = [part(call.grid, t, operand) for t, operand in zip(tensors, operands, strict=True)]
    return place(call.grid, torch.cat(parts + [local_of(t) for t in placeholders], dim), target)


@remembered
def _joined(operands: tuple[Placement, ...], dim: int) -> tuple[list[Placement], Placement]:
    labels = range(len(operands[0].shape))
    aligned = align(operands, [labels] * len(operands), labels, range(len(operands)), {dim})
    # A cut along the seam survives if every operand has one on that axis.
    seams = [{cut.axis: cut for cut in operand.on(dim)} for operand in operands]
    axes = set(seams[0]).intersection(*seams) - set(aligned.axes)
    targets = [
        operand.with_cuts((*operand.cuts, *(seam[axis] for axis in axes)))
        for operand, seam in zip(aligned.operands, seams, strict=True)
    ]
    cuts = [Cut.of(a, dim, np.concatenate([seam[a].array for seam in seams])) for a in axes]
    return targets, aligned.result.resized(dim, sum(p.shape[dim] for p in operands), cuts)


@rule("stack")
def stack(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)
