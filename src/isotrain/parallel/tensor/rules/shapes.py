"""Views, reshapes and concatenation, in which elements stay on their ranks."""

from __future__ import annotations

from collections.abc import Sequence
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrain.parallel.tensor.placed import (
    Placed,
    local_of,
    local_shard,
    place,
    placement_of,
    stay_put,
)
from isotrain.parallel.tensor.placement import (
    DimShard,
    Placement,
    align,
    local_shape,
    remembered,
    reshaped,
)
from isotrain.parallel.tensor.registry import LocalCall, OpCall, rule


def outline(tensor: Placed) -> Tensor:
    """A tensor without data, on which torch works out a result's shape and checks arguments."""
    return torch.empty(tensor.placement.shape, dtype=torch.uint8, device="meta")


@rule("view reshape _unsafe_view flatten unflatten squeeze unsqueeze", unary=True)
def reshape(call: OpCall, tensor: Placed, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        return NotImplemented
    target = reshaped(tensor.placement, tuple(call.func(outline(tensor), *args, **kwargs).shape))
    run = methodcaller("reshape", local_shape(target, call.submesh.rank))
    if len(target.shards) == len(tensor.placement.shards):
        return LocalCall(run, target, is_view=True)
    lost = set(tensor.placement.axes) - set(target.axes)
    # A single key head is meant to reach every rank.
    if any(shard.axis in lost and len(shard.array) > 1 for shard in tensor.placement.shards):
        call.submesh.report_gather(call.name, tensor.placement.shape)
    return tensor.view_of(run(tensor.view_under(tensor.placement.without(lost)).local), target)


@rule("view_as reshape_as expand_as")
def shape_as(call: OpCall, tensor: Tensor, other: Tensor) -> Tensor:
    result: Tensor = getattr(tensor, call.name.removesuffix("_as"))(other.shape)
    return result


@rule("transpose permute t T mT swapaxes swapdims movedim moveaxis", unary=True)
def permute(call: OpCall, tensor: Placed, *args: Any, **kwargs: Any) -> LocalCall:
    shape, shards, _ = tensor.placement
    # Each dimension's stride is its number, which shows where it goes.
    numbered = torch.empty_strided(shape, tuple(range(len(shape))), device="meta")
    order = call.func(numbered, *args, **kwargs).stride()
    target = Placement(
        tuple(shape[dim] for dim in order),
        tuple(shard.at(order.index(shard.dim)) for shard in shards),
    )
    return LocalCall(methodcaller("permute", order), target, is_view=True)


@rule("expand broadcast_to", unary=True)
def expand(call: OpCall, tensor: Placed, *args: Any, **kwargs: Any) -> Tensor:
    shape = tuple(call.func(outline(tensor), *args, **kwargs).shape)
    old = tensor.placement
    added = len(shape) - len(old.shape)
    kept = old.with_shards(
        shard for shard in old.shards if old.shape[shard.dim] == shape[shard.dim + added]
    )
    source = tensor if kept == old else tensor.view_under(kept)
    target = Placement(shape, tuple(shard.at(shard.dim + added) for shard in kept.shards))
    return tensor.view_of(local_of(source).expand(local_shape(target, call.submesh.rank)), target)


@rule("repeat_interleave", unary=True)
def repeat_interleave(call: OpCall, tensor: Placed, repeats: int, dim: int | None = None) -> Any:
    if dim is None:
        return NotImplemented
    old = tensor.placement
    shards = [
        DimShard.of(shard.axis, shard.dim, shard.array.repeat(repeats)) for shard in old.on(dim)
    ]
    target = old.resized(dim, old.shape[dim] * repeats, shards)
    return place(call.submesh, tensor.local.repeat_interleave(repeats, dim), target)


@rule("repeat", unary=True)
def repeat(call: OpCall, tensor: Placed, *args: Any) -> Any:
    counts = tuple(args[0] if isinstance(args[0], Sequence) else args)
    old = tensor.placement
    if len(counts) != len(old.shape):
        return NotImplemented
    target = Placement(
        tuple(size * count for size, count in zip(old.shape, counts, strict=True)),
        tuple(
            DimShard(shard.axis, shard.dim, shard.owners * counts[shard.dim])
            for shard in old.shards
        ),
    )
    return place(call.submesh, tensor.local.repeat(counts), target)


@rule("view_as_complex view_as_real", unary=True)
def complex_view(call: OpCall, tensor: Placed) -> Any:
    shape, shards, _ = tensor.placement
    to_complex = call.name == "view_as_complex"
    if to_complex and tensor.placement.on(-1):
        return NotImplemented
    target = Placement(shape[:-1] if to_complex else (*shape, 2), shards)
    return tensor.view_of(call.func(tensor.local), target)


@rule("cat concat concatenate")
def cat(call: OpCall, tensors: Sequence[Tensor], dim: int = 0, axis: int | None = None) -> Any:
    dim = dim if axis is None else axis
    # torch skips these, and transformers starts its caches with them.
    placeholders = [tensor for tensor in tensors if tensor.shape == (0,)]
    tensors = [tensor for tensor in tensors if tensor.shape != (0,)]
    if len({tensor.ndim for tensor in tensors}) != 1:
        return NotImplemented
    operands, target = _joined(tuple(map(placement_of, tensors)), dim % tensors[0].ndim)
    if type(dim) is int and not placeholders and stay_put(tensors, operands):
        return LocalCall(lambda *shards: torch.cat(shards, dim), target)
    parts = [
        local_shard(call.submesh, t, operand) for t, operand in zip(tensors, operands, strict=True)
    ]
    return place(call.submesh, torch.cat(parts + [local_of(t) for t in placeholders], dim), target)


@remembered
def _joined(operands: tuple[Placement, ...], dim: int) -> tuple[list[Placement], Placement]:
    labels = range(len(operands[0].shape))
    aligned = align(operands, [labels] * len(operands), labels, range(len(operands)), {dim})
    # A shard along the seam survives if every operand has one on that axis.
    seams = [{shard.axis: shard for shard in operand.on(dim)} for operand in operands]
    axes = set(seams[0]).intersection(*seams) - set(aligned.axes)
    targets = [
        operand.with_shards((*operand.shards, *(seam[axis] for axis in axes)))
        for operand, seam in zip(aligned.operands, seams, strict=True)
    ]
    shards = [DimShard.of(a, dim, np.concatenate([seam[a].array for seam in seams])) for a in axes]
    return targets, aligned.result.resized(dim, sum(p.shape[dim] for p in operands), shards)


@rule("stack")
def stack(call: OpCall, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)
