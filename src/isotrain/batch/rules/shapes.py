"""Rules for operations that rearrange dimensions, join tensors or split them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from isotrain.batch.rules.signature import Call, Labels, Signature, all_but, broadcast, dims_of
from isotrain.batch.states import RowState, Shard, segments_of, state_of


def _moved(call: Call, results: Labels, **more: Any) -> Signature:
    return Signature([(call.x, range(call.x.ndim))], results, rearranges=True, **more)


def _resized(method: Any, x: Tensor, shape: Sequence[int], rows: int | None) -> Any:
    return lambda scale: method(x, [scale(n) if dim == rows else n for dim, n in enumerate(shape)])


def _times(shard: Shard, count: int) -> Shard:
    """The state of `count` such tensors laid end to end."""
    if count == 1:
        return shard
    return replace(shard, segments=shard.all_segments() * count, scattered=shard.mask is not None)


def permute(call: Call) -> Signature:
    ndim = call.x.ndim
    order = call.rest(1, "dims") or range(ndim)[::-1]
    return _moved(call, tuple(dim % ndim for dim in order))


def transpose(call: Call) -> Signature:
    order = list(range(call.x.ndim))
    first = call.get(1, "dim0", "axis0", default=max(len(order) - 2, 0))
    second = call.get(2, "dim1", "axis1", default=-1)
    order[first], order[second] = order[second], order[first]
    return _moved(call, tuple(order))


def movedim(call: Call) -> Signature:
    ndim, given = call.x.ndim, (call.get(1, "source"), call.get(2, "destination"))
    listed = (x if isinstance(x, Sequence) else [x] for x in given)
    sources, targets = ([int(dim) % ndim for dim in dims] for dims in listed)
    moved = dict(zip(targets, sources, strict=True))
    others = iter(sorted({*range(ndim)} - {*sources}))
    return _moved(call, tuple(moved[dim] if dim in moved else next(others) for dim in range(ndim)))


def unsqueeze(call: Call) -> Signature:
    labels: list[Any] = list(range(call.x.ndim))
    labels.insert(call.get(1, "dim", "axis") % (len(labels) + 1), "new")
    return _moved(call, tuple(labels))


def squeeze(call: Call) -> Signature:
    shape = call.shape(call.x)
    names_none = call.get(1, "dim", "axis") in ([], ())
    named = () if names_none else dims_of(call.rest(1, "dim", "axis"), len(shape))
    results = tuple(dim for dim, size in enumerate(shape) if size != 1 or dim not in named)
    dropped = [dim for dim in range(len(shape)) if dim not in results]
    return _moved(call, results, rescaled=lambda _: call.x.squeeze(dropped))


def flatten(call: Call) -> Signature:
    x, state = call.x, state_of(call.x)
    start, end = call.get(1, "start_dim", default=0), call.get(2, "end_dim", default=-1)
    start, end = start % x.ndim, end % x.ndim
    inside = isinstance(state, Shard) and start <= state.dim <= end
    joined = state.dim if isinstance(state, Shard) and inside else start if start == end else None
    count = math.prod(x.shape[start:joined]) if inside else 1
    results = (*range(start), joined, *range(end + 1, x.ndim))
    return _moved(call, results, regroup=lambda shard, _: _times(shard, count))


def reshape(call: Call) -> Signature | None:
    old = call.shape(call.x)
    if call.name.endswith("_as"):
        sizes = call.shape(other := call.get(1, "other"))
        if isinstance(like := state_of(other), Shard):
            sizes = (*sizes[: like.dim], -1, *sizes[like.dim + 1 :])
    elif call.name == "unflatten":
        dim = call.get(1, "dim") % len(old)
        sizes = (*old[:dim], *call.get(2, "sizes"), *old[dim + 1 :])
        if isinstance(state := state_of(call.x), Shard) and state.dim != dim:
            results = (
                *range(dim),
                *[None] * (len(sizes) - len(old) + 1),
                *range(dim + 1, len(old)),
            )
            return _moved(call, results)
    else:
        sizes = call.rest(1, "size", "shape")
    inferred = sizes.index(-1) if -1 in sizes else None
    new = tuple(math.prod(old) // -math.prod(sizes) if size == -1 else size for size in sizes)
    if not isinstance(state := state_of(call.x), Shard):
        return _moved(call, _unchanged_dims(old, new, inferred))
    if (found := _reshaped(call, state, old, new, inferred)) is None:
        return None
    results = tuple(state.dim if dim == found.dim else None for dim in range(len(new)))
    rescaled = _resized(Tensor.reshape, call.x, new, found.dim)
    return _moved(call, results, regroup=lambda *_: found, rescaled=rescaled)


def _unchanged_dims(old: Sequence[int], new: Sequence[int], inferred: int | None) -> Labels:
    """For each new dimension, the old one with the same stride and size, if there is one."""
    dims = {(math.prod(old[:dim]), size): dim for dim, size in reversed([*enumerate(old)])}
    order = sorted(range(len(new)), key=lambda dim: dim != inferred)
    found = {dim: dims.pop((math.prod(new[:dim]), new[dim]), None) for dim in order}
    return tuple(found[dim] for dim in range(len(new)))


def _reshaped(
    call: Call, shard: Shard, old: Sequence[int], new: Sequence[int], inferred: int | None
) -> Shard | None:
    """Flattened, the tensor is `count` stretches that are each sharded, before and after."""
    segments = shard.all_segments()
    uniform = len(set(segments)) == 1 and not shard.scattered
    stretch = segments[:1] if uniform else segments
    own = len(segments) // len(stretch)
    count, length = math.prod(old[: shard.dim]) * own, old[shard.dim] // own
    found = []
    for dim, size in enumerate(new):
        inside, rest = divmod(count, math.prod(new[:dim]))
        if rest or size % inside or not call.scales(shard, length, size // inside, dim == inferred):
            continue
        if uniform or not (size // inside) % (length or 1):
            found.append((dim, inside))
    if not found:
        return None
    # There are several only for a single row, which fits any dimension of length 1.
    intact = [(dim, inside) for dim, inside in found if (inside, new[dim]) == (own, length * own)]
    if length > 1 and len(new) > len(old):
        # Rows that were flattened with their tokens get their own dimension back.
        intact = [(dim, inside) for dim, inside in intact if dim == inferred]
    if (
        (shard.dim, own) in intact
        and new[: shard.dim] == old[: shard.dim]
        and found[0][0] != inferred
    ):
        dim, inside = shard.dim, own
    elif intact and found[0][0] != inferred:
        dim, inside = intact[0]
    elif count > 1 and inferred in [dim for dim, _ in found[1:]]:
        return None
    elif len(new) >= len(old) and (shard.dim, own) in found and found[0][0] != inferred:
        # As where attention puts the heads beside the rows.
        dim, inside = shard.dim, own
    else:
        dim, inside = found[0]
    doubled = (
        dim != inferred
        and (dim + 1, inside) in intact
        and old[shard.dim + 1 : shard.dim + 2] != (1,)
    )
    one = replace(shard, dim=dim, segments=() if uniform else stretch, ambiguous=doubled)
    return _times(one, inside)


def expand(call: Call) -> Signature:
    if call.name == "expand_as":
        tensors = call.tensors()
        labels = range(len(shape := call.shape(tensors[1])))
        return Signature(broadcast(tensors, labels), labels, rearranges=True)
    sizes, old = call.rest(1, "size"), call.shape(call.x)
    shape = tuple(old[dim] if size == -1 else size for dim, size in enumerate(sizes, -len(sizes)))
    labels = range(len(shape))
    rows = (
        state.dim + len(shape) - len(old) if isinstance(state := state_of(call.x), Shard) else None
    )
    rescaled = _resized(Tensor.expand, call.x, shape, rows)
    return Signature(broadcast([call.x], labels), labels, rearranges=True, rescaled=rescaled)


def repeat(call: Call) -> Signature:
    counts = call.rest(1, "repeats", "dims")
    counts = (1,) * (call.x.ndim - len(counts)) + counts
    labels = range(len(counts))
    return Signature(
        broadcast([call.x], labels),
        labels,
        regroup=lambda shard, _: _times(shard, counts[shard.dim]),
    )


def repeat_interleave(call: Call) -> Signature | None:
    x, counts, dim = call.x, call.get(1, "repeats"), call.get(2, "dim")
    if counts is None or (dim is None and x.ndim != 1):
        return None
    labels = range(x.ndim)
    if not isinstance(counts, Tensor):
        return Signature([(x, labels)], labels, regroup=lambda shard, _: shard)
    dim = (dim or 0) % x.ndim
    operands = [(x, labels), (counts, (dim,)[: counts.ndim])]
    return Signature(
        operands, labels, regroup=lambda shard, _: chosen(shard, dim, counts), is_local=True
    )


def chosen(shard: Shard, dim: int, mask: object, leading: int = 1) -> Shard:
    """The state after `mask` has chosen along `dim` of the result, from `leading` stretches."""
    if shard.dim != dim:
        return shard
    scattered = shard.scattered or bool(shard.segments) or leading > 1
    # Not the mask itself, which a state would keep alive.
    token = (
        vars(mask).setdefault("_isotrain_mask", RowState()) if isinstance(mask, Tensor) else mask
    )
    return replace(shard, segments=(), mask=token, scattered=scattered)


def stack(call: Call) -> Signature:
    labels = range(call.x[0].ndim)
    dim = call.get(1, "dim", "axis", default=0) % (len(labels) + 1)
    return Signature([(x, labels) for x in call.x], (*labels[:dim], "new", *labels[dim:]))


def cat(call: Call) -> Signature | None:
    # torch skips these, and loops and caches start with them.
    tensors = [x for x in call.x if x.shape != (0,) or state_of(x) is not None]
    ndim = tensors[0].ndim
    if call.name in ("vstack", "row_stack", "column_stack") and min(x.ndim for x in tensors) < 2:
        return None
    given = call.get(1, "dim", "axis", default=int(call.name in ("hstack", "column_stack")))
    dim, states = given % ndim, [*map(state_of, tensors)]
    if not any(isinstance(state, Shard) and state.dim == dim for state in states):
        labels = all_but([dim], ndim)
        return Signature([(x, labels) for x in tensors], labels)
    pairs = [(x, state) for x, state in zip(tensors, states, strict=True) if x.size(dim) or state]
    shards = [(x, state) for x, state in pairs if isinstance(state, Shard) and state.dim == dim]
    if len(shards) < len(pairs):
        return None
    segments = segments_of(
        (length, segment.dummy)
        for x, shard in shards
        for length, segment in zip(shard.lengths(x.size(dim)), shard.all_segments(), strict=True)
    )
    first, scattered = shards[0][1], any(shard.scattered for _, shard in shards)
    joined = replace(
        first, segments=segments, scattered=scattered, mask=object() if scattered else None
    )
    alike = all(s.batch.total == first.batch.total and s.mask is None for _, s in shards)
    # The operands differ in their segments, which `joined` has taken in.
    operands = [(x, range(ndim)) for x, _ in shards]
    return Signature(
        operands, range(ndim), regroup=lambda *_: joined, joins=True, is_local=not alike
    )


def some_segments(shard: Shard, length: int, start: int, stop: int) -> Shard | None:
    """The state of a slice along the sharded dimension, if it consists of whole segments."""
    lengths = shard.lengths(length)
    edges = [0, *itertools.accumulate(lengths)]
    if shard.scattered or start not in edges or stop not in edges or start >= stop:
        return shard if (start, stop) == (0, length) else None
    parts = [*zip(lengths, (segment.dummy for segment in shard.all_segments()), strict=True)]
    parts = parts[edges.index(start) : edges.index(stop)]
    batch = (
        shard.batch if parts[0][1] == shard.batch.dummy else replace(shard.batch, dummy=parts[0][1])
    )
    return replace(shard, batch=batch, segments=segments_of(parts))


def split(call: Call) -> Signature:
    """Also `chunk` and `narrow`. Along the rows they are exact where they undo a `cat`."""
    x, state, narrows = call.x, state_of(call.x), call.name == "narrow"
    dim = call.get(1 if narrows else 2, "dim", default=0) % x.ndim
    if not isinstance(state, Shard) or state.dim != dim:
        return Signature([(x, kept := all_but([dim], x.ndim))], kept)
    length, given = (
        call.shape(x)[dim],
        call.get(1, "chunks", "split_size_or_sections", "split_size"),
    )
    if call.name == "chunk":
        fits = len(state.segments) % given == 0 and bool(state.segments)
        edges = [length * index // given for index in range(given + 1)] if fits else []
    elif not call.knows_sizes:
        edges = []
    elif narrows:
        edges = [start := call.get(2, "start") % length, start + call.get(3, "length")]
    elif isinstance(given, Sequence):
        edges = [0, *itertools.accumulate(given)]
    else:
        edges = [*range(0, length, given), length]
    pieces = [some_segments(state, length, *ends) for ends in itertools.pairwise(edges)]
    if not pieces or None in pieces:
        return Signature([], ())

    def rescaled(scale: Any) -> Any:
        ends = itertools.pairwise(map(scale, edges))
        views = tuple(x.narrow(dim, start, stop - start) for start, stop in ends)
        return views[0] if narrows else views

    labels = range(x.ndim)
    return Signature([(x, labels)], labels, regroup=lambda _, n: pieces[n], rescaled=rescaled)
