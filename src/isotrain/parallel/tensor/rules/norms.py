"""Layer norm and RMS norm, also over a hidden dimension that is sharded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.parallel.first_order import first_order
from isotrain.parallel.tensor.placed import local_shard, place, placement_of
from isotrain.parallel.tensor.placement import Placement
from isotrain.parallel.tensor.registry import OpCall, rule
from isotrain.parallel.tensor.rules.reductions import upcast_dtype
from isotrain.runtime.group import Group


@rule("layer_norm")
def layer_norm(
    call: OpCall,
    tensor: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    return _norm(call, tensor, tuple(normalized_shape), weight, bias, eps)


@rule("rms_norm")
def rms_norm(
    call: OpCall,
    tensor: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Any:
    return _norm(call, tensor, tuple(normalized_shape), weight, None, eps)


def _norm(
    call: OpCall,
    tensor: Tensor,
    shape: tuple[int, ...],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
) -> Any:
    source = placement_of(tensor)
    first = len(source.shape) - len(shape)
    if source.shape[first:] != shape or tensor.is_complex():
        return NotImplemented
    width = Placement(
        shape, tuple(shard.at(shard.dim - first) for shard in source.shards if shard.dim >= first)
    )
    local = local_shard(call.submesh, tensor, source)
    scale, shift = (
        None if value is None else local_shard(call.submesh, value, width, source.axes)
        for value in (weight, bias)
    )
    centers = call.name == "layer_norm"
    eps = torch.finfo(upcast_dtype(local.dtype)).eps if eps is None else eps
    if width.shards:
        if centers and local.is_cuda and torch.is_autocast_enabled("cuda"):
            local = local.to(upcast_dtype(local.dtype))
        dims = tuple(range(first, local.ndim))
        how = _Norm(call.submesh.group(width.axes), dims, math.prod(shape), centers, eps)
        local = _ShardedNorm.apply(local, scale, shift, how)  # type: ignore[no-untyped-call]
    elif centers:
        local = F.layer_norm(local, shape, scale, shift, eps)
    else:
        local = F.rms_norm(local, shape, scale, eps)
    return place(call.submesh, local, source)


class _Norm(NamedTuple):
    group: Group
    dims: tuple[int, ...]
    width: int
    centers: bool
    eps: float

    def means(self, *terms: Tensor) -> tuple[Tensor, ...]:
        """Each term's mean over the whole width."""
        sums = torch.stack([term.sum(self.dims, keepdim=True) for term in terms]).contiguous()
        if sums.numel():
            self.group.all_reduce(sums)
        return (sums / self.width).unbind()


class _ShardedNorm(torch.autograd.Function):
    """Ranks exchange two sums for each token in each direction, and save only their input."""

    @staticmethod
    def forward(
        ctx: Any, local: Tensor, scale: Tensor | None, shift: Tensor | None, how: _Norm
    ) -> Tensor:
        values = local.to(upcast_dtype(local.dtype))
        (mean,) = how.means(values) if how.centers else (values.new_zeros(()),)
        values = values - mean
        factor = (how.means(values.square())[0] + how.eps).rsqrt()
        ctx.how = how
        ctx.save_for_backward(local, scale, mean, factor)
        values *= factor
        values = values if scale is None else values.mul_(scale)
        return (values if shift is None else values.add_(shift)).to(local.dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        local, scale, mean, factor = ctx.saved_tensors
        normal, gradient = (local.to(factor.dtype) - mean) * factor, gradient.to(factor.dtype)
        of_normal = gradient if scale is None else gradient * scale
        along, average = ctx.how.means(of_normal * normal, of_normal)
        width = local.shape[ctx.how.dims[0] :]
        return (
            (of_normal - normal * along - average * ctx.how.centers) * factor,
            (gradient * normal).sum_to_size(width) if ctx.needs_input_grad[1] else None,
            gradient.sum_to_size(width) if ctx.needs_input_grad[2] else None,
            None,
        )
