"""Boxes of a tensor: cutting them to a bounded size, and checking that they cover it."""

import math
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from isotrain.formats.base import Box

Offset = tuple[int, ...]

PIECE_BYTES = 16 * 2**20


def box_at(offset: Sequence[int], shape: Sequence[int]) -> Box:
    return tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))


def bounded(offset: Offset, box: Tensor, axis: int = 0) -> Iterator[tuple[Offset, Tensor]]:
    """`box` as views of at most `PIECE_BYTES`, cut along its leading axes. None is empty."""
    if box.nbytes <= PIECE_BYTES:
        if box.numel():
            yield offset, box
        return
    rows = max(1, PIECE_BYTES * box.size(axis) // box.nbytes)
    for start in range(0, box.size(axis), rows):
        part = box.narrow(axis, start, min(rows, box.size(axis) - start))
        corner = (*offset[:axis], offset[axis] + start, *offset[axis + 1 :])
        yield from bounded(corner, part, axis + 1)


def tile(boxes: Iterable[Box], shape: Sequence[int]) -> bool:
    """Whether the boxes hold each element of a tensor exactly once.

    Comparing volumes would let a gap and an overlap cancel. So each axis is measured with a ruler
    whose marks are at pseudo-random places, where they cancel with a chance of about 2**-60.
    """

    def volume(box: Box) -> int:
        return math.prod(
            hash((side.stop, axis)) - hash((side.start, axis)) for axis, side in enumerate(box)
        )

    return sum(map(volume, boxes)) == volume(box_at((0,) * len(shape), shape))
