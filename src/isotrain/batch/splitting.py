"""Find the rows in a batch, and take some of them."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from isotrain import pytree
from isotrain.batch.states import Replicated, Shard, Unknown, set_state, state_of
from isotrain.errors import IsotrainError
from isotrain.sharding.batch import BatchShard


class NotRowsError(Exception):
    """Something in a batch does not have one entry for each row."""


def count_rows(batch: Any) -> int | None:
    """The length of the first array in a batch, or failing that, of the first list."""
    for leaf in pytree.leaves(batch):
        if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim:
            return len(leaf)
    lists: list[Any] = []
    pytree.map_leaves(lists.append, batch, lambda value: isinstance(value, list))
    return next((len(value) for value in lists if isinstance(value, list)), None)


def take_rows(batch: Any, rows: int, selection: slice) -> Any:
    """Some of the rows of a batch that has `rows`. Single values belong to all of them."""

    def take(leaf: Any) -> Any:
        if _is_single_value(leaf):
            return leaf
        if not isinstance(leaf, Tensor | np.ndarray | list | tuple):
            raise NotRowsError(f"a {type(leaf).__name__}")
        if len(leaf) != rows:
            raise NotRowsError(f"an array of shape {tuple(np.shape(leaf))} among {rows} rows")
        return leaf[selection]

    return pytree.map_leaves(take, batch, lambda value: _lists_rows(value, rows))


def micro_batches(
    nest: Any, batch: BatchShard, rows: int, count: int, is_call: bool = False
) -> list[tuple[Any, BatchShard]]:
    """A batch in `count` parts. In a model's call, what has no rows goes to each whole."""
    if rows != batch.rows:
        shape = next(iter(pytree.tensors(nest)), np.empty(0)).shape
        if batch.total and shape[1:2] == (batch.rows,):
            raise IsotrainError(
                f"Micro-batches are cut along the first dimension, but a batch of {batch.rows} "
                f"rows has the shape {tuple(shape)}. Put the rows first, or use micro=1."
            )
        batch = BatchShard(rows, batch.offset, None, batch.dummy)
    parts = []
    for selection, part in (batch.split(index, count) for index in range(count)):
        part = replace(part, packed=False, rows_first=True)

        def cut(x: Tensor, selection: slice = selection) -> Tensor:
            has_rows = x.shape[:1] == (rows,) and not isinstance(state_of(x), Replicated)
            return x[selection] if has_rows else x

        piece = pytree.map_tensors(cut, nest) if is_call else take_rows(nest, rows, selection)
        for whole, own in zip(pytree.tensors(nest), pytree.tensors(piece), strict=False):
            if own is not whole and own.ndim:
                causes = state.causes if isinstance(state := state_of(whole), Unknown) else ()
                set_state(own, Unknown(part, causes) if causes else Shard(part))
        parts.append((piece, part))
    return parts


def has_rows_first(batch: Any, rows: int) -> bool:
    try:
        take_rows(batch, rows, slice(None))
    except NotRowsError:
        return False
    return True


def row_shapes(batch: Any, rows: int) -> list[tuple[int, ...]]:
    """The shape of one row of each array in a batch."""
    found: list[Any] = []
    pytree.map_leaves(found.append, batch, lambda value: _lists_rows(value, rows))
    return [tuple(leaf.shape[1:]) for leaf in found if isinstance(leaf, Tensor | np.ndarray)]


def _is_single_value(leaf: Any) -> bool:
    scalar = isinstance(leaf, str | bytes | int | float | np.generic | None)
    return scalar or getattr(leaf, "ndim", None) == 0


def _lists_rows(value: Any, rows: int) -> bool:
    """Whether a sequence has an entry for each row, as against being a record such as (x, y)."""
    if not isinstance(value, list | tuple) or len(value) != rows or hasattr(value, "_fields"):
        return False
    # A tuple may also hold something of the whole batch, such as its count of tokens.
    fields = [x for x in value if isinstance(value, list) or not _is_single_value(x)]
    return not fields or not all(_has_rows(entry, rows) for entry in fields)


def _has_rows(value: Any, rows: int) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0 and len(value) == rows
    if isinstance(value, list | tuple) and all(isinstance(entry, str) for entry in value):
        return len(value) == rows
    return not _is_single_value(value) and count_rows(value) == rows and bool(pytree.tensors(value))
