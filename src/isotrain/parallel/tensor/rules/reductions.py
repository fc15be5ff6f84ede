"""Reductions over dimensions that may be sharded: sums, extremes and softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isotrain.batch.reductions import root
from isotrain.parallel.tensor.placed import Placed, local_shard, place, summed_to
from isotrain.parallel.tensor.placement import Placement, remembered
from isotrain.parallel.tensor.registry import OpCall, rule

Dims = int | Sequence[int] | None


def upcast_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which torch's kernels add up values of `dtype`."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _dims(dim: Dims, tensor: Tensor) -> tuple[int, ...]:
    every = range(tensor.ndim)
    return (every[dim],) if isinstance(dim, int) else tuple(every[d] for d in dim or every)


@remembered
def _reduced(old: Placement, dims: tuple[int, ...], keepdim: bool) -> Placement:
    kept = [dim for dim in range(len(old.shape)) if keepdim or dim not in dims]
    return Placement(
        tuple(1 if dim in dims else old.shape[dim] for dim in kept),
        tuple(shard.at(kept.index(shard.dim)) for shard in old.shards if shard.dim not in dims),
    )


def _replicated_on(call: OpCall, tensor: Placed, dims: tuple[int, ...]) -> tuple[Tensor, Placement]:
    target = tensor.placement.replicated_on(dims)
    if target != tensor.placement:
        call.submesh.report_gather(call.name, target.shape)
    return local_shard(call.submesh, tensor, target), target


@rule("sum mean", unary=True)
def total(
    call: OpCall,
    tensor: Placed,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Any:
    dims, old, local = _dims(dim, tensor), tensor.placement, tensor.local
    target = _reduced(old, dims, keepdim)
    reduce = getattr(torch, call.name)
    summed = tuple(shard.axis for shard in old.shards if shard.dim in dims)
    if not summed:
        return place(call.submesh, reduce(local, dims, keepdim, dtype=dtype), target)
    dtype = reduce(local.new_empty(0), dtype=dtype).dtype
    terms = local.sum(dims, keepdim, dtype=upcast_dtype(dtype))
    if call.name == "mean":
        terms = terms / math.prod(old.shape[dim] for dim in dims)
    return summed_to(call.submesh, terms, target, summed).to(dtype)


@rule("var std", unary=True)
def variance(
    call: OpCall,
    tensor: Placed,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    if isinstance(dim, bool) or not tensor.is_floating_point():
        return NotImplemented
    dims = _dims(dim, tensor)
    correction = int(unbiased) if correction is None else correction
    values = tensor.to(upcast_dtype(tensor.dtype))
    count = max(math.prod(tensor.size(dim) for dim in dims) - correction, 0)
    result = (values - values.mean(dims, keepdim=True)).square().sum(dims, keepdim) / count
    return (root(result, 0.5) if call.name == "std" else result).to(tensor.dtype)


@rule("amax amin max min argmax argmin logsumexp any all prod", unary=True)
def reduce_along(call: OpCall, tensor: Placed, dim: Dims = None, keepdim: bool = False) -> Any:
    if dim is None:
        return NotImplemented
    dims = _dims(dim, tensor)
    local, source = _replicated_on(call, tensor, dims)
    result, target = call.func(local, dim, keepdim), _reduced(source, dims, keepdim)
    if isinstance(result, Tensor):
        return place(call.submesh, result, target)
    return type(result)([place(call.submesh, item, target) for item in result])


@rule("softmax log_softmax cumsum cumprod", unary=True)
def scan(call: OpCall, tensor: Placed, dim: int | None = None, *args: Any, **kwargs: Any) -> Any:
    if dim is None:
        return NotImplemented
    local, target = _replicated_on(call, tensor, _dims(dim, tensor))
    return place(call.submesh, call.func(local, dim, *args, **kwargs), target)


@rule("normalize", unary=True)
def normalize(call: OpCall, tensor: Placed, p: float = 2.0, dim: Dims = 1, **kwargs: Any) -> Tensor:
    local, target = _replicated_on(call, tensor, _dims(dim, tensor))
    return place(call.submesh, call.func(local, p, dim, **kwargs), target)
