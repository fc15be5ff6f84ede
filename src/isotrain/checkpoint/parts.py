"""The parts of a tensor that this rank holds, whether it is sharded or plain."""

import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from isotrain.errors import InputError
from isotrain.formats.base import TensorInfo
from isotrain.formats.boxes import Box, Offset, box_at
from isotrain.formats.native.cutting import bounded
from isotrain.sharding.sharded import Sharded, local_elements
from isotrain.sharding.state import ModelState

ReadInto = Callable[[str, Offset, Tensor], None]
"""Fills a tensor with the box of a stored one, which it names, at an offset."""


def held_boxes(tensor: Tensor) -> Iterator[tuple[Offset, Tensor]]:
    """Views of bounded size that cover what this rank holds, each with its offset in the whole."""
    if isinstance(tensor, Sharded):
        for offset, box in tensor.spec.boxes(tensor.local.detach()):
            yield from bounded(offset, box)
    else:
        yield from bounded((0,) * tensor.ndim, tensor.detach())


def fill(tensor: Tensor, read_into: ReadInto, name: str) -> None:
    """Read the part of the stored `name` that this rank holds in `tensor`."""
    for offset, box in held_boxes(tensor):
        read_into(name, offset, box)
    # torch does not see a read straight into memory, and half-precision copies follow the version.
    # A rank that holds nothing counts too, since all ranks make those copies together.
    increment_version(local_elements(tensor))


def live_tensors(model: ModelState) -> dict[str, Tensor]:
    """The model's tensors, to load into. A copy, which would be filled in vain, is refused."""
    tensors, again = model.tensors(), model.tensors()
    for name, tensor in tensors.items():
        if tensor is not again[name] and _memory(tensor) is not _memory(again[name]):
            raise InputError(
                f"{type(model.module).__name__}.state_dict() gives a copy of {name}, so loading "
                "would not reach the model. Have it return the model's own tensors."
            )
    return tensors


def trained(model: ModelState) -> dict[str, Tensor]:
    """The model's tensors less its buffers, each under one name."""
    tensors, buffers = model.tensors(), {id(buffer) for buffer in model.module.buffers()}
    firsts = {names[0]: tensors[names[0]] for names in tied_names(tensors)}
    return {name: t for name, t in firsts.items() if isinstance(t, Tensor) and id(t) not in buffers}


def boxes_of(name: str, tensor: Tensor) -> Iterator[tuple[str, Box]]:
    """What `fill` will read."""
    return ((name, box_at(offset, box.shape)) for offset, box in held_boxes(tensor))


def is_finite(box: Tensor) -> bool:
    if box.is_complex():
        box = torch.view_as_real(box.resolve_conj())
    if not box.is_floating_point():
        return True
    # A NaN spreads to both ends, and they need no tensor of flags.
    ends = torch.aminmax(box.float() if box.itemsize == 1 else box)
    return all(math.isfinite(end.item()) for end in ends)


def _memory(tensor: Tensor) -> object:
    plain = isinstance(tensor, Tensor) and tensor.layout == torch.strided
    return local_elements(tensor).untyped_storage() if plain else None


def is_whole_here(tensor: Tensor) -> bool:
    return not isinstance(tensor, Sharded) or tensor.local.numel() == tensor.numel()


def tied_names(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The names of each distinct tensor."""
    names: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    return list(names.values())


def holds_alike(tensor: Tensor, read_into: ReadInto, first: str, second: str) -> bool:
    """Whether two stored tensors agree where this rank holds `tensor`."""
    for offset, box in held_boxes(tensor):
        a, b = (torch.empty(box.shape, dtype=box.dtype, device="cpu") for _ in range(2))
        read_into(first, offset, a)
        read_into(second, offset, b)
        if not torch.allclose(a, b, rtol=0, atol=0, equal_nan=True):
            return False
    return True


def fits(stored: TensorInfo, tensor: Tensor) -> bool:
    """Whether `tensor` can take the stored values, losing at most precision."""
    return stored.shape == tuple(tensor.shape) and _kind(stored.dtype) == _kind(tensor.dtype)


def _kind(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype.is_floating_point, dtype.is_complex
