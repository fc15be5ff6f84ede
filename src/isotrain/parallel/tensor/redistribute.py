"""Redistribute between placements, by all-reduce, all-gather, reduce-scatter or all-to-all."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isotrain.parallel.tensor.placement import (
    Axes,
    Coordinates,
    Placement,
    local_shape,
    remembered,
    spans,
)
from isotrain.parallel.tensor.submesh import SubMesh
from isotrain.sharding.regions import take
from isotrain.torch_internals import direct_apply, is_whole_pass


def redistribute(
    submesh: SubMesh,
    local: Tensor,
    source: Placement,
    target: Placement,
    summed: Axes = (),
    shared: Axes = (),
) -> Tensor:
    """A differentiable `transfer`, for ranks along `shared` that do different work with a copy.

    Their gradients are added up, so that each rank has the true gradient of all that it holds.
    """
    tracked = local.requires_grad and torch.is_grad_enabled()
    if source.shards == target.shards and not summed and not (shared and tracked):
        return local
    if submesh.traced_redistribute is not None:
        return submesh.traced_redistribute(local, source, target, summed, shared)
    if not tracked:
        return transfer(submesh, local, source, target, summed)
    moved: Tensor = _redistribute(local, (submesh, source, target, summed, shared))
    return moved


class _Redistribute(torch.autograd.Function):
    """Where its backward pass is a mere all-reduce, a `collector` may take that over."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, route: Any) -> Tensor:
        submesh, source, target, summed, _ = ctx.route = route
        if source.shards == target.shards and not summed:
            ctx.collector = None
        return transfer(submesh, local, source, target, summed).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None]:
        submesh, source, target, summed, shared = ctx.route
        # A hook may run `torch.autograd.grad` through this node, and must get the sum.
        if getattr(ctx, "collector", None) is not None and is_whole_pass():
            ctx.collector(submesh.group(shared), gradient)
            return None, None
        return redistribute(submesh, gradient, target, source, shared, summed), None


_redistribute = direct_apply(_Redistribute)


def transfer(
    submesh: SubMesh, local: Tensor, source: Placement, target: Placement, summed: Axes = ()
) -> Tensor:
    """This rank's shard under `target`. Along `summed`, the ranks' `local` are terms of a sum."""
    if source.shards == target.shards and not summed:
        return local
    if source.shards == target.shards and not any(shard.axis in summed for shard in target.shards):
        return _all_reduce(submesh, local, tuple(sorted(summed)))
    route = _route(source, target, summed, submesh.sizes, submesh.rank, local.device)
    if route.reduce_first:
        local = _all_reduce(submesh, local, route.reduced)
    local = _exchange(submesh, local, route) if route.axes else route.sent[0].read(local)
    if route.reduced and not route.reduce_first:
        local = _all_reduce(submesh, local, route.reduced)
    return local


def sliced(local: Tensor, source: Placement, target: Placement, rank: Coordinates) -> Tensor:
    """`transfer` to a placement that only adds shards, in a form that a compiler can trace."""
    dims = range(local.ndim)
    return take(local, tuple(spans(target.held(d, rank)[source.held(d, rank)]) for d in dims))


class _Selection(NamedTuple):
    """Some of a local tensor: a box, and index lists for the dimensions that have gaps."""

    shape: tuple[int, ...]
    box: tuple[slice, ...]
    indices: tuple[tuple[int, Tensor], ...]

    @staticmethod
    def of(chosen: list[NDArray[np.bool_]], device: torch.device) -> _Selection:
        box, indices = [], []
        for dim, mask in enumerate(chosen):
            runs = spans(mask) or ((0, 0),)
            box.append(slice(*runs[0]) if len(runs) == 1 else slice(None))
            if len(runs) > 1:
                indices.append((dim, torch.tensor(np.flatnonzero(mask), device=device)))
        return _Selection(tuple(int(mask.sum()) for mask in chosen), tuple(box), tuple(indices))

    def read(self, tensor: Tensor) -> Tensor:
        tensor = tensor[self.box]
        for dim, index in self.indices:
            tensor = tensor.index_select(dim, index)
        return tensor

    def write(self, tensor: Tensor, values: Tensor, add: bool) -> None:
        values = values.view(self.shape)
        if add:
            values = values + self.read(tensor)
        if not self.indices:
            tensor[self.box] = values
            return
        dims, lists = zip(*self.indices, strict=True)
        front = tuple(range(len(dims)))
        mesh = torch.meshgrid(*lists, indexing="ij")
        tensor[self.box].movedim(dims, front)[mesh] = values.movedim(dims, front)


class _Route(NamedTuple):
    """An exchange along `axes`, with an all-reduce along `reduced` before or after it."""

    axes: Axes
    collective: str
    adds: bool
    sent: list[_Selection]
    received: list[_Selection]
    shape: tuple[int, ...]
    reduced: Axes
    reduce_first: bool


@remembered
def _route(
    source: Placement,
    target: Placement,
    summed: Axes,
    sizes: tuple[int, ...],
    rank: Coordinates,
    device: torch.device,
) -> _Route:
    leaving = {shard.axis for shard in source.shards if shard not in target.shards}
    scattered = set(summed) & set(target.axes)
    axes = tuple(sorted(leaving | scattered))
    reduced = tuple(sorted(set(summed) - scattered))
    choices = (range(size) if axis in axes else [rank[axis]] for axis, size in enumerate(sizes))
    peers = list(itertools.product(*choices))

    def overlap(ours: Placement, theirs: Placement, peer: Coordinates) -> _Selection:
        dims = range(len(ours.shape))
        return _Selection.of([theirs.held(d, peer)[ours.held(d, rank)] for d in dims], device)

    sent = [overlap(source, target, peer) for peer in peers]
    received = [overlap(target, source, peer) for peer in peers]
    collective = "all_to_all"
    if not set(axes) & set(target.axes) and len({math.prod(s.shape) for s in received}) == 1:
        collective = "all_gather"
    elif not leaving and len({math.prod(s.shape) for s in sent}) == 1:
        collective = "reduce_scatter"
    reduce_first = bool(reduced) and len(source.shards) > len(target.shards)
    shape = local_shape(target, rank)
    return _Route(axes, collective, bool(scattered), sent, received, shape, reduced, reduce_first)


def _all_reduce(submesh: SubMesh, local: Tensor, axes: Axes) -> Tensor:
    total, group = local.clone(memory_format=torch.contiguous_format), submesh.group(axes)
    if total.numel():
        group.all_reduce(total)
    return total


def _exchange(submesh: SubMesh, local: Tensor, route: _Route) -> Tensor:
    if local.dtype == torch.bool:
        return _exchange(submesh, local.to(torch.uint8), route).bool()
    group = submesh.group(route.axes)
    counts = [math.prod(selection.shape) for selection in route.received]
    if route.collective == "all_gather":
        arrived = local.new_empty(sum(counts))
        if arrived.numel():
            group.all_gather(arrived, route.sent[0].read(local).contiguous())
    else:
        sent_counts = [math.prod(selection.shape) for selection in route.sent]
        packed = local.new_empty(sum(sent_counts))
        for selection, slot in zip(route.sent, packed.split(sent_counts), strict=True):
            slot.view(selection.shape).copy_(selection.read(local))
        if route.collective == "reduce_scatter":
            result = local.new_empty(route.shape)
            if result.numel():
                group.reduce_scatter(result, packed)
            return result
        arrived = group.all_to_all(packed, sent_counts, counts)
    result = local.new_zeros(route.shape) if route.adds else local.new_empty(route.shape)
    for selection, values in zip(route.received, arrived.split(counts), strict=True):
        selection.write(result, values, route.adds)
    return result
