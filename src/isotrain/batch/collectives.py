"""Collectives over the rows of the global batch, with gradients."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrain.batch.states import REPLICATED, Replicated, Shard, set_state, state_of
from isotrain.errors import IsotrainError
from isotrain.pytree import leaves, map_leaves
from isotrain.runtime.mesh import Mesh


class _Sum(torch.autograd.Function):
    """Each rank's backward pass yields its own part of a gradient, so the parts add up."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mesh: Mesh, call: str) -> Tensor:
        ctx.mesh, ctx.call = mesh, call
        mesh.rollcall.check_data(call)
        total = tensor.clone(memory_format=torch.contiguous_format)
        mesh.data.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return sum_over_ranks(gradient, ctx.mesh, f"the backward pass of {ctx.call}"), None, None


def sum_over_ranks(tensor: Tensor, mesh: Mesh, call: str) -> Tensor:
    total: Tensor = _Sum.apply(tensor, mesh, call)  # type: ignore[no-untyped-call]
    return total


class _Concatenate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, mesh: Mesh, lengths: list[int]) -> Tensor:
        ctx.mesh, ctx.start, ctx.length = mesh, sum(lengths[: mesh.data.index]), len(rows)
        # As bytes, which every backend carries whatever the dtype.
        padded = rows.new_zeros((max(lengths), *rows.shape[1:]), device=mesh.device)
        padded[: len(rows)] = rows
        table = padded.new_empty((len(lengths), *padded.shape))
        if padded.numel():
            mesh.data.all_gather(
                table.view(-1).view(torch.uint8), padded.view(-1).view(torch.uint8)
            )
        parts = [part[:length] for part, length in zip(table, lengths, strict=True)]
        return torch.cat(parts).to(rows.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = sum_over_ranks(gradient, ctx.mesh, "the backward pass of gather")
        return total[ctx.start : ctx.start + ctx.length], None, None


def gather_rows(nest: Any, mesh: Mesh, is_dummy: bool) -> Any:
    """Join every rank's rows of each tensor and each list of objects, in order."""
    items: list[Any] = []
    map_leaves(items.append, nest, _lists_objects)
    described = [
        (item.dtype, (*_rows_first(item).shape[1:],), _segments_in(item, is_dummy))
        if isinstance(item, Tensor) and item.ndim
        else (item[:0] if is_dummy and (_lists_objects(item) or _is_array(item)) else item)
        for item in items
    ]
    by_rank = mesh.host_data.gather_objects(described)
    if len({len(some) for some in by_rank}) > 1:
        raise IsotrainError(
            "gather was given nests of different sizes on the ranks. To gather a list of tensors "
            "whose length differs, join it with torch.cat first, or convert them with .tolist()."
        )
    pending = iter(zip(*by_rank, strict=True))

    def join(item: Any) -> Any:
        cases = next(pending)
        if isinstance(item, Tensor) and isinstance(state_of(item), Replicated):
            return item
        if _lists_objects(item):
            return type(item)(entry for case in cases for entry in case)
        if _is_array(item):
            return np.concatenate(cases)
        if not isinstance(item, Tensor) or not item.ndim:
            return _same_everywhere(item, cases)
        if len({case[:2] for case in cases}) > 1:
            shapes = ", ".join(f"{dtype} rows of {shape}" for dtype, shape, _ in cases)
            raise IsotrainError(
                f"gather needs the same rows on every rank, but got {shapes}. Pad them."
            )
        whole = concatenate(_rows_first(item), [case[2] for case in cases], mesh)
        set_state(whole := whole.movedim(0, _dim_of(item)), REPLICATED)
        return whole

    return map_leaves(join, nest, _lists_objects)


def _dim_of(tensor: Tensor) -> int:
    return state.dim if isinstance(state := state_of(tensor), Shard) else 0


def _rows_first(tensor: Tensor) -> Tensor:
    return tensor.movedim(_dim_of(tensor), 0)


def _segments_in(tensor: Tensor, is_dummy: bool) -> tuple[tuple[int, bool], ...]:
    if not isinstance(state := state_of(tensor), Shard):
        return ((len(tensor), is_dummy),)
    dummies = (segment.dummy for segment in state.all_segments())
    return tuple(zip(state.lengths(tensor.size(state.dim)), dummies, strict=True))


def concatenate(tensor: Tensor, by_rank: list[tuple[tuple[int, bool], ...]], mesh: Mesh) -> Tensor:
    """Every rank's rows: segment by segment, and within each rank by rank, without dummies."""
    if len({len(batches) for batches in by_rank}) > 1:
        # Each rank joined its own rows, one by one.
        by_rank = [((sum(size for size, _ in some), all(f for _, f in some)),) for some in by_rank]
    lengths = [sum(size for size, _ in batches) for batches in by_rank]
    joined: Tensor = _Concatenate.apply(tensor, mesh, lengths)  # type: ignore[no-untyped-call]
    flat = [batch for batches in by_rank for batch in batches]
    parts, count = joined.split([size for size, _ in flat]), len(by_rank[0])
    order = sorted(range(len(flat)), key=lambda place: place % count)
    return torch.cat([parts[place][: 0 if flat[place][1] else None] for place in order])


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0


def _lists_objects(value: Any) -> bool:
    if not isinstance(value, list | tuple) or hasattr(value, "_fields"):
        return False
    if isinstance(value, tuple) and any(isinstance(leaf, Tensor) for leaf in leaves(value)):
        return False
    return not any(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves(value))


def _same_everywhere(item: Any, cases: tuple[Any, ...]) -> Any:
    if any(case != cases[0] for case in cases):
        raise IsotrainError(
            f"gather joins rows, but got the single values {list(cases)}. Gather a value for each "
            "row and reduce afterwards, or wrap the value in a list to get each rank's."
        )
    return item
