"""Shards of a tensor, described by the index ranges that they cover."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

# Half-open ranges along one dimension, in the order in which they are stored.
Spans = tuple[tuple[int, int], ...]
# One entry for each dimension. The shard is their product, stored as one dense tensor.
Region = tuple[Spans, ...]


def full_region(shape: Sequence[int]) -> Region:
    return tuple(((0, size),) for size in shape)


def region_shape(region: Region) -> tuple[int, ...]:
    return tuple(sum(stop - start for start, stop in spans) for spans in region)


def take(full: Tensor, region: Region) -> Tensor:
    """The shard of `full` that `region` covers; a view where one span a dimension allows it."""
    for dim, spans in enumerate(region):
        if spans != ((0, full.size(dim)),):
            parts = [full.narrow(dim, start, stop - start) for start, stop in spans or ((0, 0),)]
            full = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    return full


def boxes(flat: Tensor, region: Region, start: int = 0) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """Split elements `start` onward of a flattened shard into boxes of the full tensor.

    Yields each box's offset in the full tensor, and the view of `flat` that holds it.
    """
    taken = 0
    for corner, shape in _dense_boxes(region_shape(region), start, start + flat.numel()):
        box = flat[taken : taken + math.prod(shape)].view(shape)
        taken += box.numel()
        cuts = (_cut(*dimension) for dimension in zip(region, corner, shape, strict=True))
        for pieces in itertools.product(*cuts):
            yield tuple(offset for offset, _ in pieces), box[tuple(at for _, at in pieces)]


def window(full: Tensor, offset: Sequence[int], shape: Sequence[int]) -> Tensor:
    """The view of the box at `offset`."""
    return full[tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))]


def _cut(spans: Spans, first: int, count: int) -> list[tuple[int, slice]]:
    """Where `count` stored positions from `first` lie in the full tensor, run by run."""
    runs, position = [], 0
    for start, stop in spans:
        low, high = max(first, position), min(first + count, position + stop - start)
        if low < high:
            runs.append((start + low - position, slice(low - first, high - first)))
        position += stop - start
    return runs


def _dense_boxes(
    shape: tuple[int, ...], start: int, stop: int
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The corners and shapes of the boxes that make up a flat range of a dense tensor."""
    if not shape and start < stop:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if within == 0 and stop - start >= row:
            rows = (stop - start) // row
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(stop, (index + 1) * row)
            for corner, box in _dense_boxes(shape[1:], within, end - index * row):
                yield (index, *corner), (1, *box)
            start = end
