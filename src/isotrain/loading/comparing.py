"""Learn how a collate function arranges its samples, by comparing batches that it has made."""

from __future__ import annotations

import contextlib
import enum
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from isotrain import pytree
from isotrain.batch import splitting
from isotrain.formats.raw import as_bytes


class Match(enum.IntEnum):
    """How samples that were collated apart compare with their part of the whole batch."""

    SAME = 0
    PADDED = 1
    # Offsets or indexes that count from the part's start, or an object that only its class reads.
    SELF_CONTAINED = 2
    DIFFERENT = 3


def digest(nest: Any, objects: bool = True) -> int:
    """A hash of the contents. Pickles of equal `objects` may differ."""
    found = xxhash.xxh3_64()
    for leaf in pytree.leaves(nest):
        if type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested:
            found.update(as_bytes(leaf.detach().cpu().contiguous()))
        elif pytree.is_single_value(leaf):
            found.update(repr(leaf).encode(errors="replace"))
        elif objects or isinstance(leaf, np.ndarray):
            with contextlib.suppress(Exception):
                found.update(pickle.dumps(leaf))
    return found.intdigest() >> 1


def _pairs(whole: Any, part: Any) -> Iterator[tuple[Any, Any]]:
    """Corresponding leaves. A sequence whose length differs is one, since it lists samples."""
    ours, theirs = pytree.children(whole), pytree.children(part)
    is_list = isinstance(whole, list | tuple) and len(whole) != len(theirs or ())
    if ours is None or theirs is None or is_list or isinstance(whole, PackedSequence):
        yield whole, part
    else:
        for key, value in ours.items():
            yield from _pairs(value, theirs.get(key))


def _shape(leaf: Any) -> tuple[int, ...]:
    if isinstance(leaf, Tensor | np.ndarray):
        return tuple(leaf.shape)
    return (len(leaf),) if type(leaf) in (list, tuple) else ()


def find_rows(
    whole: Any, count: int, part: Any, few: int
) -> tuple[int, list[tuple[Any, int]] | None]:
    """The number of rows, and each leaf that has them with its dimension; None if it is ragged.

    `whole` was collated from `count` samples, and `part` from the first `few` of them.
    """
    pairs = [pair for pair in _pairs(whole, part) if not pytree.is_single_value(pair[0])]
    # The rest is the same for any samples, such as a table of class weights.
    varying = [(a, b) for a, b in pairs if _shape(a) != _shape(b) or not _is_constant(a, b)]
    sizes = [[*zip(_shape(a)[:2], _shape(b), strict=False)] for a, b in varying]
    if (varying or not pairs) and all((count, few) in each for each in sizes):
        dims = (each.index((count, few)) for each in sizes)
        return count, [(leaf, dim) for (leaf, _), dim in zip(varying, dims, strict=True)]
    rows = splitting.count_rows(whole) or 1
    # The collate function has dropped samples, or has joined them into fewer rows.
    if 1 < rows < count and all(each and each[0][0] == rows > each[0][1] for each in sizes):
        return rows, [(leaf, 0) for leaf, _ in varying]
    return rows, None


def _is_constant(first: Any, second: Any) -> bool:
    return bool(_shape(first)) and digest(first) == digest(second)


def taken(dims: list[tuple[Any, int]], selection: slice) -> dict[int, Any]:
    return {id(leaf): leaf[:, selection] if dim else leaf[selection] for leaf, dim in dims}


def replaced(nest: Any, by_identity: dict[int, Any]) -> Any:
    def is_leaf(value: Any) -> bool:
        return id(value) in by_identity or isinstance(value, PackedSequence)

    return pytree.map_leaves(lambda leaf: by_identity.get(id(leaf), leaf), nest, is_leaf)


def compare(whole: Any, parts: list[Any], places: list[slice]) -> tuple[list[Any], Match]:
    """How well `parts`, collated from these `places` among the samples, make up `whole`.

    Returns them too, with the whole batch's padding if they differ in nothing else.
    """
    columns = [{id(ours): theirs for ours, theirs in _pairs(whole, part)} for part in parts]
    leaves = {id(ours): ours for part in parts for ours, _ in _pairs(whole, part)}
    padded: list[dict[int, Any]] = [{} for _ in parts]
    matches = {Match.SAME}
    for key, leaf in leaves.items():
        if isinstance(leaf, Tensor) and leaf.ndim:
            pieces = [column.get(key) for column in columns]
            match, cuts = _best_cuts(leaf, pieces, places)
            matches.add(match)
            for own, piece, cut in zip(padded, pieces, cuts, strict=True):
                own |= {id(piece): cut} if isinstance(piece, Tensor) else {}
        elif not (pytree.is_single_value(leaf) or type(leaf) in (list, tuple)):
            matches.add(Match.SELF_CONTAINED)
    if max(matches) <= Match.PADDED:
        return [replaced(*pair) for pair in zip(parts, padded, strict=True)], max(matches)
    return parts, Match.DIFFERENT if Match.PADDED in matches else max(matches)


def _best_cuts(whole: Tensor, pieces: list[Any], places: list[slice]) -> tuple[Match, list[Any]]:
    if not all(x is None or (isinstance(x, Tensor) and x.ndim == whole.ndim) for x in pieces):
        return Match.DIFFERENT, pieces
    count, options = places[-1].stop, [[whole] * len(pieces)]
    for dim, length in enumerate(whole.shape[:2]):
        if sum(sizes := [0 if x is None else x.size(dim) for x in pieces]) == length:
            options.append([*whole.split(sizes, dim)])
    if len(whole) > count and not len(whole) % count:
        # Stacked, such as all chosen replies and then all rejected ones.
        options.append([whole.unflatten(0, (-1, count))[:, at].flatten(0, 1) for at in places])
    judged = [(max(map(_match, cuts, pieces)), cuts) for cuts in options]
    # Cumulative lengths have one entry more than there are samples.
    is_offsets = whole.ndim == 1 and not whole.is_floating_point() and len(options) == 1
    judged.append((Match.SELF_CONTAINED if is_offsets else Match.DIFFERENT, pieces))
    return min(judged, key=lambda option: option[0])


def _match(cut: Tensor, own: Tensor | None) -> Match:
    if own is None:
        return Match.DIFFERENT if cut.numel() else Match.SAME
    if cut.shape == own.shape:
        if _equal(cut, own):
            return Match.SAME
        shift = cut.double() - own.double()
        is_even = any(bool((shift.diff(dim=dim) == 0).all()) for dim in range(min(own.ndim, 2)))
        return Match.SELF_CONTAINED if is_even and _equal(shift, shift.round()) else Match.DIFFERENT
    if all(size <= most for size, most in zip(own.shape, cut.shape, strict=True)):
        on_right = cut[tuple(slice(size) for size in own.shape)]
        on_left = cut[tuple(slice(a - b, None) for a, b in zip(cut.shape, own.shape, strict=True))]
        if len(cut) == len(own) and (_equal(on_right, own) or _equal(on_left, own)):
            return Match.PADDED
    return Match.DIFFERENT


def _equal(first: Tensor, second: Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
