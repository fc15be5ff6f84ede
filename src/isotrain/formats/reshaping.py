"""Operations on unread tensors. Each reads only what the box asked of it needs."""

import math
from collections.abc import Sequence

import torch

from isotrain.errors import InputError
from isotrain.formats.base import TensorInfo, dtype_name
from isotrain.formats.boxes import Box, box_shape, full_box
from isotrain.formats.tree import Lazy, tiled

_MOST_UNSTACKED = 2**16


def transpose(source: Lazy, axes: Sequence[int]) -> Lazy:
    shape = source.info.shape
    order = [_axis(axis, len(shape)) for axis in axes]
    if sorted(order) != list(range(len(shape))):
        raise InputError(f"{list(axes)} is not an order of the {len(shape)} axes of {source.info}")

    def fetch(box: Box) -> torch.Tensor:
        inverse = tuple(box[order.index(axis)] for axis in range(len(order)))
        return source.read(inverse).permute(order)

    return Lazy(TensorInfo(tuple(shape[axis] for axis in order), source.info.dtype), fetch)


def reshape(source: Lazy, sizes: Sequence[int]) -> Lazy:
    known = math.prod(size for size in sizes if size != -1)
    shape = tuple(source.info.numel // (known or 1) if size == -1 else size for size in sizes)
    if sizes.count(-1) > 1 or min(shape, default=0) < 0 or math.prod(shape) != source.info.numel:
        raise InputError(f"{source.info} cannot take the shape {list(sizes)}")
    old = source.info.shape
    kept = 0
    while kept < min(len(old), len(shape)) and old[kept] == shape[kept]:
        kept += 1

    def fetch(box: Box) -> torch.Tensor:
        block = source.read(box[:kept]).reshape((*box_shape(box[:kept]), *shape[kept:]))
        return block[(slice(None),) * kept + box[kept:]]

    return Lazy(TensorInfo(shape, source.info.dtype), fetch)


def narrow(source: Lazy, axis: int, start: int, length: int) -> Lazy:
    shape = source.info.shape

    def fetch(box: Box) -> torch.Tensor:
        moved = slice(box[axis].start + start, box[axis].stop + start)
        return source.read((*box[:axis], moved, *box[axis + 1 :]))

    return Lazy(TensorInfo((*shape[:axis], length, *shape[axis + 1 :]), source.info.dtype), fetch)


def split(source: Lazy, axis: int, parts: int | Sequence[int]) -> list[Lazy]:
    """Cuts into a number of equal parts, or into parts of the given sizes."""
    axis = _axis(axis, len(source.info.shape))
    length = source.info.shape[axis]
    sizes = [length // parts] * parts if isinstance(parts, int) else list(parts)
    if sum(sizes) != length or min(sizes) < 0:
        raise InputError(f"axis {axis} of {source.info} does not split into {parts} parts")
    return [narrow(source, axis, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def unstack(source: Lazy, axis: int) -> list[Lazy]:
    shape = source.info.shape
    axis = _axis(axis, len(shape))
    info = TensorInfo(shape[:axis] + shape[axis + 1 :], source.info.dtype)
    if shape[axis] > _MOST_UNSTACKED:
        raise InputError(f"it would make {shape[axis]} tensors; the limit is {_MOST_UNSTACKED}")

    def layer(index: int) -> Lazy:
        place = slice(index, index + 1)
        return Lazy(info, lambda box: source.read((*box[:axis], place, *box[axis:])).squeeze(axis))

    return [layer(index) for index in range(shape[axis])]


def join(sources: Sequence[Lazy], axis: int) -> Lazy:
    first = sources[0].info
    axis = _axis(axis, len(first.shape))
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    pieces, end = [], 0
    for source in sources:
        length = sum(source.info.shape[axis : axis + 1])
        if source.info != TensorInfo((*before, length, *after), first.dtype):
            raise InputError(f"{first} and {source.info} do not join along axis {axis}")
        pieces.append(((*full_box(before), slice(end, end + length), *full_box(after)), source))
        end += length
    return tiled(TensorInfo((*before, end, *after), first.dtype), pieces)


def stack(sources: Sequence[Lazy], axis: int) -> Lazy:
    first = sources[0].info
    if odd := [source.info for source in sources if source.info != first]:
        raise InputError(f"{first} and {odd[0]} do not stack")
    axis = _axis(axis, len(first.shape) + 1)
    shape = (*first.shape[:axis], 1, *first.shape[axis:])
    return join([reshape(source, shape) for source in sources], axis)


def cast(source: Lazy, dtype: torch.dtype, name: str) -> Lazy:
    """Rounds a floating-point tensor to `dtype`, but never a finite number to infinity."""
    if not source.info.dtype.is_floating_point or source.info.dtype == dtype:
        return source

    def fetch(box: Box) -> torch.Tensor:
        original = source.read(box)
        rounded = original.to(dtype)
        low, high = torch.aminmax(rounded)
        if not (low.isfinite() and high.isfinite()) and original.dtype.itemsize > 1:
            overflowed = original[rounded.isinf() & original.isfinite()]
            if overflowed.numel():
                raise InputError(
                    f"{name!r} holds {overflowed[0].item():g}, which is too large for "
                    f"{dtype_name(dtype)}. Choose a dtype with a wider range."
                )
        return rounded

    return Lazy(TensorInfo(source.info.shape, dtype), fetch)


def _axis(axis: int, count: int) -> int:
    if not -count <= axis < count:
        raise InputError(f"a tensor with {count} axes has no axis {axis}")
    return axis % count
