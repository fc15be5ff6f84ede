"""Between shards and replicated tensors: global shapes, slicing, all-gather and all-reduce."""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from isotrain import pytree
from isotrain.batch.collectives import concatenate, sum_over_ranks
from isotrain.batch.states import RowState, Shard, set_state, state_of
from isotrain.errors import IsotrainError
from isotrain.runtime.lines import user_site
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.batch import BatchShard
from isotrain.sharding.wrapper import full_tensor_of
from isotrain.torch_internals import has_memory, version, without_transforms

_KNOWN = "_isotrain_known"
Stamp = tuple[int, int]


@dataclass(eq=False)
class _Known(RowState):
    """What the ranks have exchanged about one shard."""

    # Each rank's length, where a mask has chosen the rows.
    lengths: list[int] | None = None
    whole: Tensor | None = None
    stamp: Stamp | None = None


@dataclass(eq=False)
class ViewOfWhole(RowState):
    """A view of a shard's gathered copy, such as `x[0]`. A change to either reaches the other."""

    shard: Tensor
    known: _Known


class Redistributor:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._phase = mesh, mesh.phase
        # Counts the changes that autograd's versions miss, such as those through `.data`.
        self._writes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def own_rows(self, total: int) -> BatchShard:
        return _own_rows(total, self._mesh.data.index, self._mesh.data.size)

    def length(self, x: Tensor, shard: Shard) -> int:
        """The global length of the sharded dimension."""
        if shard.mask is not None:
            return sum(self._lengths(x, shard))
        return x.size(shard.dim) // shard.batch.rows * (shard.batch.total or 0)

    def shape(self, x: Tensor) -> tuple[int, ...]:
        shape = x.shape
        if type(shard := state_of(x)) is not Shard:
            return shape
        return (*shape[: shard.dim], self.length(x, shard), *shape[shard.dim + 1 :])

    def cut(self, whole: Tensor, shard: Shard, like: Tensor | None = None) -> Tensor:
        """This rank's shard of a replicated tensor. Under a mask, it is as long as `like`."""
        dim, batch = shard.dim, shard.batch
        if shard.mask is not None:
            assert like is not None
            own = _shard_of(like)
            earlier = sum(self._lengths(like, own)[: self._mesh.data.index])
            local = whole.narrow(dim, 0 if batch.dummy else earlier, like.size(own.dim))
        else:
            local = _rows_of(whole, shard, batch.total or 1, batch.offset)
        set_state(local, shard)
        return local

    def narrowed(self, x: Tensor, shard: Shard, part: BatchShard) -> Tensor:
        """A micro-batch's rows of a tensor that has all of this rank's."""
        own = replace(shard, batch=part, segments=_segments_for(shard, part))
        local = _rows_of(x, own, shard.batch.rows, part.offset - shard.batch.offset)
        set_state(local, own)
        return local

    def split(self, nest: Any, batch: BatchShard) -> Any:
        """With each replicated tensor that begins with the batch's length as a shard."""
        begins = (1, batch.total) if batch.documents else (batch.total,)

        def own(x: Tensor) -> Tensor:
            if not is_replicated(x) or x.shape[: len(begins)] != begins:
                return x
            # A copy, so that a change in place cannot make the ranks' originals differ.
            set_state(local := self.cut(x, shard := Shard(batch, len(begins) - 1)).clone(), shard)
            return local

        return pytree.map_tensors(own, nest) if (batch.total or 0) > 1 else nest

    def gather(self, x: Tensor, why: str) -> Tensor:
        """The whole tensor, with gradients. It is kept until the shard changes."""
        known = _known(x)
        whole, wants_graph = known.whole, x.requires_grad and torch.is_grad_enabled()
        if whole is not None and (known.stamp, whole.requires_grad) == (self.stamp(x), wants_graph):
            return whole
        if whole is not None or (x.requires_grad and x.is_leaf):
            # Views keep the old copy. And a leaf would be kept alive by its own graph.
            known = x.__dict__[_KNOWN] = _Known(known.lengths)
        whole = self._all_gather(x, why)
        known.whole, known.stamp = whole, self.stamp(x)
        if x.requires_grad and x.is_leaf:
            del x.__dict__[_KNOWN]
        return whole

    def is_gathered(self, x: Tensor) -> bool:
        return _known(x).stamp == self.stamp(x)

    def as_view(self, view: Tensor, x: Tensor, whole: Tensor) -> Tensor:
        """Link a view of `whole` to the shard `x` that it was gathered from."""
        known = _known(x) if _known(x).whole is whole else _Known(None, whole, self.stamp(x))
        # Only the shard may hold its copy, or they would keep each other alive.
        view = view.view_as(view) if view is whole else view
        set_state(view, ViewOfWhole(x, known))
        return view

    def refresh(self, state: ViewOfWhole) -> None:
        known = state.known
        if known.stamp != self.stamp(state.shard) and known.whole is not None:
            known.whole.copy_(self._all_gather(state.shard, "reading a view"))
            known.stamp = self.stamp(state.shard)

    def write_back(self, x: Tensor, whole: Tensor, known: _Known | None = None) -> None:
        """Give a shard the change that was made to its gathered copy."""
        if whole.shape != self.shape(x):
            raise IsotrainError(
                f"{user_site()} reshapes the batch in place. Use the form without the underscore."
            )
        x.copy_(self.cut(whole, _shard_of(x), x))
        self.note_write(x)
        (known or _known(x)).stamp = self.stamp(x)

    def note_write(self, x: Tensor) -> None:
        if has_memory(x):
            storage = x.untyped_storage()
            self._writes[storage] = self._writes.get(storage, 0) + 1

    def stamp(self, x: Tensor) -> Stamp:
        writes = self._writes.get(x.untyped_storage(), 0) if has_memory(x) else 0
        return 0 if x.is_inference() else version(x), writes

    def all_reduce(self, x: Tensor, why: str) -> Tensor:
        """The sum over the ranks, with gradients."""
        self.require_whole_batch(why)
        if self._mesh.data.size == 1:
            return x
        call = f"{why} over the global batch, to shape {[*x.shape]}"
        return sum_over_ranks(x.to(self._mesh.device), self._mesh, call).to(x.device)

    def require_whole_batch(self, why: str) -> None:
        if self._phase.in_micro_batch:
            raise IsotrainError(
                f"At {user_site()}, {why} needs the rows of the whole batch, which a micro-batch "
                "cannot reach. Do it before or after forward_backward, or use micro=1."
            )

    def _lengths(self, x: Tensor, shard: Shard) -> list[int]:
        if (known := _known(x)).lengths is None:
            self.require_whole_batch(why := "the number of rows that a mask chose")
            own = 0 if shard.batch.dummy else x.size(shard.dim)
            known.lengths = [n for (n,) in self._mesh.rollcall.meet_data(f"reading {why}", [own])]
        return known.lengths

    def _all_gather(self, x: Tensor, why: str) -> Tensor:
        self.require_whole_batch(why)
        shard = _shard_of(x)
        data, total = self._mesh.data, shard.batch.total or 0
        by_rank: list[tuple[tuple[int, bool], ...]]
        if shard.mask is not None:
            by_rank = [((length, False),) for length in self._lengths(x, shard)]
        else:
            units = shard.lengths(x.size(shard.dim) // shard.batch.rows)
            even = (total // data.size + (rank < total % data.size) for rank in range(data.size))
            rows = shard.batch.counts or even
            by_rank = [tuple((unit * count, False) for unit in units) for count in rows]
        self._mesh.rollcall.meet_data(f"{why} on the global batch's {[*self.shape(x)]}")
        with without_transforms():
            local = full_tensor_of(x).movedim(shard.dim, 0)[: 0 if shard.batch.dummy else None]
            whole = concatenate(local, by_rank, self._mesh)
            if shard.dim:
                # No view, so that the views of it have it as their base.
                whole = whole.movedim(0, shard.dim).clone(memory_format=torch.contiguous_format)
        return whole


def is_replicated(x: Tensor) -> bool:
    """Whether a tensor could be sharded by slicing it."""
    is_data = x.layout == torch.strided and not isinstance(x, nn.Parameter) and not x.is_nested
    return is_data and type(state_of(x)) is not Shard


def moved(shard: Shard, dim: int) -> Shard:
    return shard if shard.dim == dim else replace(shard, dim=dim)


@functools.lru_cache(maxsize=256)
def _own_rows(total: int, index: int, count: int) -> BatchShard:
    return BatchShard(total, 0, total).split(index, count)[1]


def _shard_of(x: Tensor) -> Shard:
    return cast(Shard, state_of(x))


def _known(x: Tensor) -> _Known:
    # A copy of a tensor has a blank in its place.
    if type(known := x.__dict__.get(_KNOWN)) is not _Known:
        known = x.__dict__[_KNOWN] = _Known()
    return known


def _rows_of(x: Tensor, shard: Shard, rows: int, first: int) -> Tensor:
    """Of each segment, which has `rows`, the shard's rows from `first` on."""
    start, parts = 0, []
    for length in shard.lengths(x.size(shard.dim)):
        unit = length // rows
        parts.append(x.narrow(shard.dim, start + unit * first, unit * shard.batch.rows))
        start += length
    return torch.cat(parts, shard.dim) if parts[1:] else parts[0]


def _segments_for(shard: Shard, batch: BatchShard) -> tuple[Any, ...]:
    return tuple(segment._replace(dummy=batch.dummy) for segment in shard.segments)
