"""The parts of a tensor that this rank holds, whether it is sharded or plain."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from isotrain.formats.base import TensorInfo
from isotrain.formats.native.boxes import Offset, bounded
from isotrain.sharding.sharded import Sharded
from isotrain.sharding.state import ModelState

EXTRA_STATE = "_extra_state"


def held_boxes(tensor: Tensor) -> Iterator[tuple[Offset, Tensor]]:
    """Views of bounded size that cover what this rank holds, each with its offset in the whole."""
    if isinstance(tensor, Sharded):
        for offset, box in tensor.spread.boxes(tensor.local.detach()):
            yield from bounded(offset, box)
    else:
        yield from bounded((0,) * tensor.ndim, tensor.detach())


def is_whole_here(tensor: Tensor) -> bool:
    return not isinstance(tensor, Sharded) or tensor.local.numel() == tensor.numel()


def weights_of(model: ModelState) -> dict[str, Tensor]:
    """Weights and buffers, without the entries that modules make in `get_extra_state`."""
    return {name: t for name, t in model.tensors().items() if not name.endswith(EXTRA_STATE)}


def tied_names(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The names of each distinct tensor."""
    names: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    return list(names.values())


def fits(stored: TensorInfo, tensor: Tensor) -> bool:
    """Whether `tensor` can take the stored values, losing at most precision."""
    return stored.shape == tuple(tensor.shape) and _kind(stored.dtype) == _kind(tensor.dtype)


def _kind(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype.is_floating_point, dtype.is_complex
