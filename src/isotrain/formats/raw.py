"""Tensors as plain little-endian bytes in C order."""

import ctypes
import mmap
import sys
from contextlib import suppress
from pathlib import Path

import torch

from isotrain.formats.base import CheckpointError, TensorInfo
from isotrain.formats.boxes import Box, box_shape
from isotrain.formats.remote import RemotePath
from isotrain.formats.untrusted import reading

_MIN_MAPPED_BYTES = 2**16  # A mapping holds a file descriptor, and reading less is quicker.
_MADV_POPULATE_READ = 22  # One call in place of a fault for every few pages.
_MIN_TRIMMED_BYTES = 2**20
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, without a copy."""
    flat = tensor.detach().resolve_conj().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def release_freed(nbytes: int) -> None:
    """Give the kernel the pages of a large tensor that has just been freed.

    Small blocks settle in the gaps that such tensors leave in glibc's heap, so a stream of
    tensors would otherwise take ever more memory.
    """
    if _malloc_trim and nbytes >= _MIN_TRIMMED_BYTES:
        _malloc_trim(0)


def map_bytes(file: Path, offset: int, length: int, *, all_needed: bool = True) -> torch.Tensor:
    """A private mapping of part of a file, which ends with the last tensor that views it.

    Mapping each tensor apart, rather than the file once, keeps resident memory flat.
    """
    start = offset - offset % mmap.ALLOCATIONGRANULARITY
    with reading(file), file.open("rb", buffering=0) as stream:
        try:
            if length < _MIN_MAPPED_BYTES or isinstance(file, RemotePath):
                stream.seek(offset)
                if stream.readinto(data := bytearray(length)) < length:
                    raise ValueError
                return torch.frombuffer(data, dtype=torch.uint8)
            mapping = mmap.mmap(
                stream.fileno(), offset + length - start, offset=start, access=mmap.ACCESS_COPY
            )
        except (ValueError, OverflowError):
            needed = offset + length
            raise CheckpointError(file, f"is cut short: it needs {needed} bytes.") from None
    if all_needed and sys.platform == "linux":
        with suppress(OSError):  # Only a hint, which kernels before 5.14 lack.
            mapping.madvise(_MADV_POPULATE_READ)
    return torch.frombuffer(mapping, dtype=torch.uint8, offset=offset - start)


def read_box(file: Path, offset: int, info: TensorInfo, box: Box) -> torch.Tensor:
    """A non-empty full `box` of the tensor at `offset`. Only the box's pages are touched."""
    if not box:
        return map_bytes(file, offset, info.nbytes).clone().view(info.dtype).reshape(())
    row_bytes = info.nbytes // info.shape[0]
    rows = box[0].stop - box[0].start
    start = offset + box[0].start * row_bytes
    data = map_bytes(file, start, rows * row_bytes, all_needed=box_shape(box)[1:] == info.shape[1:])
    # Cut as bytes, so that only the box is copied if the data is not aligned to its dtype.
    data = data.view(rows, *info.shape[1:], info.dtype.itemsize)[(slice(None), *box[1:])]
    if start % info.dtype.itemsize or not data.is_contiguous():
        data = data.clone(memory_format=torch.contiguous_format)
    return data.reshape(-1).view(info.dtype).view(box_shape(box))
