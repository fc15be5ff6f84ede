"""Find the rows in a batch, and take some of them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrain import pytree
from isotrain.batch import packing
from isotrain.batch.states import Replicated, Shard, Unknown, set_state, state_of
from isotrain.errors import IsotrainError
from isotrain.sharding.batch import BatchShard
from isotrain.torch_internals import pinned, version


class NotRowsError(Exception):
    """Something in a batch does not have one entry for each row."""


@dataclass
class Loaded:
    """What a loader has for one rank of a global batch of `samples`."""

    rows: Any
    shard: BatchShard
    samples: int
    # For the global view: of each tensor, its shard and dimension, or None if it is whole.
    placements: list[tuple[BatchShard, int] | None] | None = None
    # Why it may differ from this rank's rows of the reference's batch.
    warning: str | None = None

    def pin_memory(self) -> Loaded:
        return replace(self, rows=pinned(self.rows))


class Collated:
    """What the collate function makes of the samples of a rank, and of its `count` micro-batches.

    For batches with tensors that have no entry for each row, such as a row's varying images. If
    they `line_up`, the tensors that do have rows hold what the whole batch's hold.
    """

    def __init__(self, count: int, by_shard: dict[Any, Any], line_up: bool) -> None:
        self.count, self.by_shard, self.line_up = count, by_shard, line_up
        self._sources: dict[int, tuple[weakref.ref[Tensor], int, tuple[Any, ...]]] = {}
        self._leaves: list[int] = []

    @staticmethod
    def key(shard: BatchShard) -> tuple[int, int, bool]:
        return shard.offset, shard.rows, shard.dummy

    def bind(self, rows: Any, device: torch.device) -> None:
        """From now on the tensors of `rows`, while they are unchanged, stand for those here."""
        # Aliases, since a tensor's row state leads back here, and a cycle would hold its memory.
        self.by_shard = pytree.to_device(pytree.map_tensors(Tensor.detach, self.by_shard), device)
        self._leaves = [*map(id, pytree.leaves(rows))]
        self._note(rows)

    def _note(self, nest: Any) -> None:
        for path, x in _tensors_by_path(nest).items():
            self._sources[id(x)] = weakref.ref(x), 0 if x.is_inference() else version(x), path

    def knows(self, x: Tensor) -> bool:
        if id(x) not in self._sources:
            return False
        source, seen, _ = self._sources[id(x)]
        return source() is x and (x.is_inference() or version(x) == seen)

    def is_loaded(self, nest: Any) -> bool:
        """Whether this is the loader's whole batch, as it was given."""
        is_same = [*map(id, pytree.leaves(nest))] == self._leaves
        return is_same and all(map(self.knows, pytree.tensors(nest)))

    def batch_of(self, shard: BatchShard) -> Any:
        nest = pytree.map_tensors(Tensor.detach, self.by_shard[self.key(shard)])
        self._note(nest)
        for x in pytree.tensors(nest):
            set_state(x, as_loaded(x, shard))
        return nest

    def replacing(self, shard: BatchShard) -> Callable[[Tensor], Tensor | None]:
        """Gives `shard`'s version of a known tensor; None where its samples have no such thing."""
        own = _tensors_by_path(self.batch_of(shard))
        return lambda x: own.get(self._sources[id(x)][2])


def _tensors_by_path(nest: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Tensor]:
    if isinstance(nest, Tensor):
        return {path: nest}
    inner = (_tensors_by_path(x, (*path, key)) for key, x in (pytree.children(nest) or {}).items())
    return {path: x for found in inner for path, x in found.items()}


def most_parts(batch: BatchShard, rows: int) -> int:
    """How many micro-batches a shard can make, whose first tensor has `rows`."""
    if batch.documents:
        return len(batch.documents) - 1
    return int(batch.collated.count) if batch.collated else rows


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
        if pytree.is_single_value(leaf):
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
    if batch.documents and any(packing.has_tokens(x, batch.rows) for x in pytree.tensors(nest)):
        return [_of_documents(nest, batch, *shard) for shard in batch.shards(count)]
    if batch.collated:
        return _as_collated(nest, batch, is_call)
    if rows != batch.rows:
        shape = next(iter(pytree.tensors(nest)), np.empty(0)).shape
        if batch.total and shape[1:2] == (batch.rows,):
            raise IsotrainError(
                f"Micro-batches are cut along the first dimension, but a batch of {batch.rows} "
                f"rows has the shape {tuple(shape)}. Put the rows first, or use micro=1."
            )
        batch = BatchShard(rows, batch.offset, None, batch.dummy)
    parts = []
    for selection, part in batch.shards(count):
        part = replace(part, packed=False, rows_first=True)

        def cut(x: Tensor, selection: slice = selection) -> Tensor:
            has_rows = x.shape[:1] == (rows,) and not isinstance(state_of(x), Replicated)
            return x[selection] if has_rows else x

        piece = pytree.map_tensors(cut, nest) if is_call else take_rows(nest, rows, selection)
        parts.append((_with_states(piece, nest, Shard(part)), part))
    return parts


def _with_states(piece: Any, nest: Any, shard: Shard) -> Any:
    for whole, own in zip(pytree.tensors(nest), pytree.tensors(piece), strict=False):
        if own is not whole and own.ndim:
            causes = state.causes if isinstance(state := state_of(whole), Unknown) else ()
            set_state(own, Unknown(shard.batch, causes) if causes else shard)
    return piece


def _of_documents(
    nest: Any, batch: BatchShard, selection: slice, part: BatchShard
) -> tuple[Any, BatchShard]:
    piece = _with_states(packing.take_tokens(nest, batch.rows, selection), nest, Shard(part, 1))
    return packing.describing(piece, part), part


def _as_collated(nest: Any, batch: BatchShard, is_call: bool) -> list[tuple[Any, BatchShard]]:
    """One part, if the loop has made tensors from the loader's that cannot be cut by rows."""
    collated: Collated = batch.collated
    shards = batch.shards(collated.count)
    if collated.is_loaded(nest):
        return [(collated.batch_of(part), part) for _, part in shards]
    states = ((x, state_of(x)) for x in pytree.tensors(nest) if x.ndim and not collated.knows(x))
    made = {id(x): (x, state) for x, state in states if isinstance(state, Shard | Unknown)}
    have_rows = (getattr(s, "dim", None) == 0 and len(x) == batch.rows for x, s in made.values())
    if made and not (collated.line_up and all(have_rows)):
        return [(nest, batch)]
    if not (is_call or all(map(_is_tensor_or_single, pytree.leaves(nest)))):
        return [(nest, batch)]

    def of_part(selection: slice, part: BatchShard) -> Any:
        replace_known = collated.replacing(part)

        def own(x: Tensor) -> Tensor | None:
            if id(x) in made:
                set_state(x := x[selection], Shard(part))
            return replace_known(x) if x.ndim and collated.knows(x) else x

        return pytree.map_tensors(own, nest)

    return [(of_part(selection, part), part) for selection, part in shards]


def _is_tensor_or_single(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) or pytree.is_single_value(leaf)


def as_loaded(tensor: Tensor, batch: BatchShard) -> Shard | None:
    """The state of a tensor from a loader. Only here do sizes decide where the rows are."""
    if not tensor.ndim:
        return None
    if (dim := batch.dim_in(tensor.shape)) is not None:
        return Shard(batch, dim)
    dim = next((dim for dim, size in enumerate(tensor.shape) if size != 1), 0)
    return Shard(replace(batch, packed=True), dim)


def has_rows_first(batch: Any, rows: int) -> bool:
    try:
        take_rows(batch, rows, slice(None))
    except NotRowsError:
        return False
    return True


def _lists_rows(value: Any, rows: int) -> bool:
    """Whether a sequence has an entry for each row, as against being a record such as (x, y)."""
    if not isinstance(value, list | tuple) or len(value) != rows or hasattr(value, "_fields"):
        return False
    # A tuple may also hold something of the whole batch, such as its count of tokens.
    fields = [x for x in value if isinstance(value, list) or not pytree.is_single_value(x)]
    return not fields or not all(_has_rows(entry, rows) for entry in fields)


def _has_rows(value: Any, rows: int) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0 and len(value) == rows
    if isinstance(value, list | tuple) and all(isinstance(entry, str) for entry in value):
        return len(value) == rows
    return (
        not pytree.is_single_value(value)
        and count_rows(value) == rows
        and bool(pytree.tensors(value))
    )
