"""Indexing, slices and splits of a sharded tensor."""

from __future__ import annotations

import itertools
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from isotrain.parallel.tensor.placed import Placed, place
from isotrain.parallel.tensor.placement import Coordinates, DimShard, Placement, remembered
from isotrain.parallel.tensor.registry import LocalCall, OpCall, rule
from isotrain.parallel.tensor.rules.shapes import outline

# A slice's start, stop and step. Slices themselves cannot be hashed before Python 3.12.
_Range = tuple[int, int, int]


@rule("getitem")
def getitem(call: OpCall, tensor: Tensor, index: Any) -> Any:
    if not isinstance(tensor, Placed):
        return NotImplemented
    if isinstance(index, Tensor):
        return _rows(call, tensor, index)
    items = _spelled_out(index, tensor.placement.shape)
    if items is None:
        return NotImplemented
    entries = [item for item in items if item is not None]
    # One position of a sharded dimension lies on one rank, so the others must fetch it.
    fetched = {c.dim for c in tensor.placement.shards if isinstance(entries[c.dim], int)}
    if any(
        shard.dim not in fetched and entries[shard.dim][2] != 1 for shard in tensor.placement.shards
    ):
        return NotImplemented
    if not fetched:
        local_index, target = _indexed(tensor.placement, items, call.submesh.rank)
        return LocalCall(itemgetter(local_index), target, is_view=True)
    box = tuple(
        slice(entry, entry + 1) if dim in fetched else slice(None)
        for dim, entry in enumerate(entries)
    )
    strip: Any = tensor[box]
    dims = itertools.count()
    rest = tuple(
        None if item is None else 0 if next(dims) in fetched else _as_index(item) for item in items
    )
    return strip.view_under(strip.placement.replicated_on(fetched))[rest]


def _rows(call: OpCall, tensor: Placed, index: Tensor) -> Any:
    """Rows chosen by number, as a router chooses tokens or an expert's weights."""
    if isinstance(index, Placed) or index.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    if not index.ndim:
        return tensor[int(index)]
    shape, shards, _ = tensor.placement
    if tensor.placement.on(0):
        return NotImplemented
    moved = tuple(shard.at(shard.dim + index.ndim - 1) for shard in shards)
    return place(call.submesh, tensor.local[index], Placement((*index.shape, *shape[1:]), moved))


def _spelled_out(index: Any, shape: tuple[int, ...]) -> tuple[Any, ...] | None:
    """An entry for each dimension and each new one, unless the index is an advanced one."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(item is None or item is ... or type(item) in (int, slice) for item in items):
        return None
    missing = len(shape) - sum(item is not None and item is not ... for item in items)
    if missing < 0 or items.count(...) > 1:
        return None
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * missing
    sizes = iter(shape)
    for position, item in enumerate(items):
        if isinstance(item, slice):
            items[position] = item.indices(next(sizes))
        elif item is not None:
            items[position] = range(next(sizes))[item]
    return tuple(items)


def _as_index(item: int | _Range) -> int | slice:
    return item if isinstance(item, int) else slice(*item)


@remembered
def _indexed(
    old: Placement, items: tuple[Any, ...], rank: Coordinates
) -> tuple[tuple[Any, ...], Placement]:
    """The local index and the result's placement."""
    index: list[Any] = []
    shape: list[int] = []
    shards: list[DimShard] = []
    dims = itertools.count()
    for item in items:
        if item is None:
            index.append(None)
            shape.append(1)
            continue
        dim = next(dims)
        index.append(_as_index(item))
        if isinstance(item, int):
            continue
        if old.on(dim):
            held = old.held(dim, rank)
            index[-1] = slice(int(held[: item[0]].sum()), int(held[: item[1]].sum()))
            shards += [DimShard.of(c.axis, len(shape), c.array[slice(*item)]) for c in old.on(dim)]
        shape.append(len(range(*item)))
    return tuple(index), Placement(tuple(shape), tuple(sorted(shards)))


@rule("narrow", unary=True)
def narrow(call: OpCall, tensor: Placed, dim: int, start: int, length: int) -> Tensor:
    outline(tensor).narrow(dim, start, length)
    start += tensor.size(dim) if start < 0 else 0
    return tensor[(*[slice(None)] * (dim % tensor.ndim), slice(start, start + length))]


@rule("select", unary=True)
def select(call: OpCall, tensor: Placed, dim: int, index: int) -> Tensor:
    before: list[Any] = [slice(None)] * (dim % tensor.ndim)
    return tensor[(*before, index)]


@rule("split chunk split_with_sizes tensor_split", unary=True)
def split(call: OpCall, tensor: Placed, *args: Any, dim: int = 0, **kwargs: Any) -> Any:
    dim = args[1] if len(args) > 1 else dim
    pieces = call.func(outline(tensor), *args[:1], dim=dim, **kwargs)
    sizes = tuple(piece.size(dim) for piece in pieces)
    if sum(sizes) != tensor.placement.shape[dim]:
        return NotImplemented
    local_sizes, targets = _pieces(tensor.placement, dim, sizes, call.submesh.rank)
    return tuple(map(tensor.view_of, tensor.local.split_with_sizes(local_sizes, dim), targets))


@remembered
def _pieces(
    old: Placement, dim: int, sizes: tuple[int, ...], rank: Coordinates
) -> tuple[list[int], list[Placement]]:
    held = old.held(dim, rank)
    local_sizes, targets = [], []
    for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
        shards = [
            DimShard.of(shard.axis, shard.dim, shard.array[start:stop]) for shard in old.on(dim)
        ]
        local_sizes.append(int(held[start:stop].sum()))
        targets.append(old.resized(dim, stop - start, shards))
    return local_sizes, targets


@rule("unbind", unary=True)
def unbind(call: OpCall, tensor: Placed, dim: int = 0) -> Any:
    shape, shards, _ = tensor.placement
    dim %= len(shape)
    if tensor.placement.on(dim):
        return NotImplemented
    target = Placement(
        (*shape[:dim], *shape[dim + 1 :]),
        tuple(shard.at(shard.dim - (shard.dim > dim)) for shard in shards),
    )
    return tuple(tensor.view_of(piece, target) for piece in tensor.local.unbind(dim))
