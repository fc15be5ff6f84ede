"""Rules for indexing, gathering and scattering."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrain.batch.rules.shapes import chosen, some_segments
from isotrain.batch.rules.signature import Call, Operand, Signature, all_but, broadcast
from isotrain.batch.states import Positional, Shard, is_untraced, state_of


def _is_mask(entry: Any) -> bool:
    return entry.dtype in (torch.bool, torch.uint8, np.bool_) if hasattr(entry, "dtype") else False


@dataclass
class _Index:
    """The labels of `x[index]`. The index tensors' joint dimensions are labelled -1, -2, ..."""

    call: Call
    x: Tensor
    source: list[Hashable | None] = field(default_factory=list)
    result: list[Hashable | None] = field(default_factory=list)
    operands: list[Operand] = field(default_factory=list)
    row_numbers: list[Tensor] = field(default_factory=list)
    # What the sharded dimension becomes, if that is not itself.
    regroup: Any = None
    is_local: bool = False
    # A slice of whole segments, with its start and its stop.
    segments: tuple[slice, int, int] | None = None

    def read(self, index: Any) -> _Index:
        given = index if isinstance(index, tuple) else (index,)
        entries = [np.asarray(entry) if isinstance(entry, list) else entry for entry in given]
        named = sum(e.ndim if _is_mask(e) else e is not None and e is not ... for e in entries)
        if not any(entry is ... for entry in entries):
            entries.append(...)
        arrays = [entry for entry in entries if getattr(entry, "ndim", 0)]
        places = []
        for entry in entries:
            dim = len(self.source)
            if entry is None:
                self.result.append(("new", len(self.result)))
            elif entry is ...:
                self._keep(range(dim, dim + self.x.ndim - named))
            elif isinstance(entry, slice):
                self._slice(entry, dim)
            elif getattr(entry, "ndim", 0):
                places.append(len(self.result))
                if _is_mask(entry):
                    self._mask(entry, dim, alone=len(arrays) == 1)
                else:
                    self._array(entry, dim, arrays)
            elif (
                isinstance(entry, Integral | Tensor)
                and not isinstance(entry, bool)
                and not _is_mask(entry)
            ):
                self.source.append(None)
            else:
                raise TypeError("no rule for this index")
        if arrays:
            count = max(1 if _is_mask(array) else array.ndim for array in arrays)
            place = places[0] if len(set(places)) == 1 else 0
            self.result[place:place] = range(-count, 0)
        return self

    def _keep(self, dims: range) -> None:
        self.source += dims
        self.result += dims

    def _slice(self, entry: slice, dim: int) -> None:
        state = state_of(self.x)
        kept = entry.start in (None, 0) and entry.stop is None and entry.step in (None, 1)
        if not kept and isinstance(state, Shard) and state.dim == dim and self.call.knows_sizes:
            length = self.call.shape(self.x)[dim]
            start, stop, step = entry.indices(length)
            # A stop beyond these rows may be short of the global batch's.
            if (
                step == 1
                and (entry.stop or 0) <= length
                and (some := some_segments(state, length, start, stop))
            ):
                kept, self.segments = True, (entry, start, stop)
                self.regroup = lambda shard, _: replace(some, dim=shard.dim)
        self.source.append(dim if kept else None)
        self.result.append(dim if kept else None)

    def _mask(self, mask: Any, first: int, alone: bool) -> None:
        """The chosen entries keep their order, so each rank's stay together."""
        labels: list[Hashable | None] = [None] * mask.ndim
        of_mask, of_x = state_of(mask) if isinstance(mask, Tensor) else None, state_of(self.x)
        dim = (
            of_mask.dim
            if isinstance(of_mask, Shard)
            else of_x.dim - first
            if isinstance(of_x, Shard)
            else -1
        )
        if alone and 0 <= dim < mask.ndim:
            labels[dim], leading = -1, math.prod(mask.shape[:dim])
            self.regroup = lambda shard, _: chosen(shard, shard.dim, mask, leading)
            self.is_local |= not isinstance(mask, Tensor)
        self.source += labels
        self.operands.append((mask, labels))

    def _array(self, array: Any, dim: int, arrays: list[Any]) -> None:
        state = state_of(array) if isinstance(array, Tensor) else None
        labels = range(-array.ndim, 0)
        states = [
            state_of(x) for x in (self.x, *arrays, *self.call.args[2:]) if isinstance(x, Tensor)
        ]
        has_rows = any(isinstance(state, Shard) for state in states)
        if isinstance(state, Positional) and state.counts and len(state.dims) == 1 and has_rows:
            (along,), selection = state.dims, state.selection
            own = states[0] if isinstance(states[0], Shard) and states[0].dim == dim else None
            label = labels[along]
            is_among = own is not None and state.among == (self.x.size(dim), own.mask)
            if selection is not None and own and is_among and selection.lines_up_with(own):
                self.regroup = lambda shard, _: chosen(shard, shard.dim, selection.mask)
                self.is_local = True
                self.source.append(label)
                return
            is_whole = selection is None and array.size(along) == self.call.shape(self.x)[dim]
            pairs = any(
                isinstance(s, Shard) and s.dim - x.ndim == label
                for x in arrays
                if isinstance(x, Tensor)
                for s in [state_of(x)]
            )
            if is_whole and (own or (pairs and not isinstance(states[0], Shard))):
                self.row_numbers.append(array)
                self.source.append(label)
                return
        self.source.append(None)
        self.operands.append((array, labels))


def getitem(call: Call) -> Signature:
    index, given = _Index(call, call.x).read(call.args[1]), call.args[1]

    def rescaled(scale: Any) -> Any:
        assert index.segments is not None
        entry, start, stop = index.segments
        entries = given if isinstance(given, tuple) else (given,)
        return call.x[tuple(slice(scale(start), scale(stop)) if e is entry else e for e in entries)]

    return Signature(
        [(call.x, index.source), *index.operands],
        tuple(index.result),
        regroup=index.regroup,
        rearranges=not index.operands,
        row_numbers=index.row_numbers,
        rescaled=rescaled if index.segments else None,
        is_local=index.is_local,
    )


def setitem(call: Call) -> Signature:
    index, value = _Index(call, call.x).read(call.args[1]), call.args[2]
    # Leading dimensions of length 1 are dropped from a value that has too many.
    labels = [*[None] * getattr(value, "ndim", 0), *index.result]
    values = broadcast([value], labels) if isinstance(value, Tensor) else []
    own, has_rows = state_of(call.x), getattr(value, "ndim", 0)

    def as_before(shard: Shard, _: int) -> Shard:
        return own if isinstance(own, Shard) else shard

    return Signature(
        [(call.x, index.source), *index.operands, *values],
        tuple(index.source),
        regroup=index.regroup and as_before,
        row_numbers=index.row_numbers,
        is_local=index.is_local or bool(index.segments or (index.regroup and has_rows)),
    )


def index_select(call: Call) -> Signature:
    x, dim = call.x, call.get(1, "dim") % call.x.ndim
    entries = (*[slice(None)] * dim, call.get(2, "index"))
    return getitem(replace(call, args=(x, entries)))


def index_update(call: Call) -> Signature:
    """`index_add`, `index_copy` and `index_fill`, along a dimension that is not the rows."""
    labels = all_but([call.get(1, "dim") % call.x.ndim], call.x.ndim)
    source = call.get(3, "source", "tensor")
    return Signature([(x, labels) for x in (call.x, source) if getattr(x, "ndim", 0)], labels)


def gather(call: Call) -> Signature:
    along_dim = call.name == "take_along_dim"
    index = call.get(1 if along_dim else 2, "index", "indices")
    dim, ndim = call.get(2 if along_dim else 1, "dim"), call.x.ndim
    across = [dim % ndim, *(() if along_dim else _shorter(call, index))]
    return Signature([(call.x, all_but(across, ndim)), (index, range(ndim))], range(ndim))


def _shorter(call: Call, index: Tensor) -> list[int]:
    """Where an index stops short of the tensor, it does not broadcast, but takes the first part."""
    sizes = enumerate(zip(call.shape(call.x), call.shape(index), strict=True))
    return [dim for dim, (size, own) in sizes if size != own]


def scatter(call: Call) -> Signature:
    x, index, source = call.x, call.get(2, "index"), call.get(3, "src")
    adds = call.name.startswith("scatter_add") and x.ndim == 1 and not source.requires_grad
    # Counts by class, as balance losses make them. A short index numbers this rank's own rows.
    if adds and is_untraced(x) and call.shape(index)[0] > len(x):
        return Signature([(index, (0,)), (source, (0,))], (None,), summed=(0,))
    labels = all_but([call.get(1, "dim") % x.ndim, *_shorter(call, index)], x.ndim)
    return Signature([(t, labels) for t in (x, index, source) if isinstance(t, Tensor)], labels)


def histogram(call: Call) -> Signature | None:
    """Only with fixed bins, which do not depend on the rows at hand."""
    if call.name == "bincount":
        fixed = call.get(2, "minlength")
    else:
        fixed = call.get(2, "min", default=0) != call.get(3, "max", default=0)
    labels = range(call.x.ndim)
    # `bincount` adds bins for larger values, and so may give each rank another length.
    operands, may_grow = broadcast(call.tensors(), labels), call.name == "bincount"
    return Signature(operands, (None,), summed=labels, is_local=may_grow) if fixed else None


def lookup(call: Call) -> Signature | None:
    """`embedding` and `one_hot`, which without a number of classes looks at all rows."""
    if call.name == "one_hot" and call.get(1, "num_classes", default=-1) < 0:
        return None
    indexes = call.x if not call.x.is_floating_point() else call.args[1]
    return Signature([(indexes, range(indexes.ndim))], (*range(indexes.ndim), "new"))


def masked_select(call: Call) -> Signature | None:
    mask = call.get(1, "mask")
    if mask.shape != call.x.shape:
        return None
    return getitem(replace(call, args=(call.x, mask)))


def masked_scatter(call: Call) -> Signature | None:
    """Exact if each rank uses all of its source, as where images take their tokens' places."""
    x, mask, source = call.x, call.get(1, "mask"), call.get(2, "source", "tensor")
    states = [state for t in (x, mask, source) if isinstance(state := state_of(t), Shard)]
    if any(state.dim or state.segments or state.scattered for state in states):
        return None
    if not states or mask.expand(x.shape).sum() != source.numel():
        return None
    labels = (0, *[None] * (x.ndim - 1))
    operands = [*broadcast([x, mask], labels), (source, (0,))]
    return Signature(
        operands, labels, regroup=lambda shard, _: replace(shard, mask=None), is_local=True
    )
