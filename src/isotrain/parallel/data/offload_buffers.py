"""Offload buffers for optimizer state: host memory, or a file."""

from __future__ import annotations

import bisect
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from isotrain import environment
from isotrain.errors import InputError, IsotrainError
from isotrain.formats.raw import as_bytes

# The file is mapped this much at a time. Only what is handed out takes room on the disk.
_WINDOW = 1 << 30


def offload_buffer_for(offload: str, device: torch.device) -> OffloadBuffer | None:
    """None where the state is already where `offload` wants it."""
    if offload == "disk":
        folder = environment.setting("offload_dir") or environment.user_cache_folder()
        return DiskOffloadBuffer(device, Path(folder).expanduser())
    return OffloadBuffer(device) if offload == "cpu" and device.type != "cpu" else None


class OffloadBuffer:
    """Pinned host memory. Its tensors are flat, and any code can use them after `settle`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        if self._device.type != "cuda" or not count:
            return torch.empty(count, dtype=dtype, device="cpu")
        # Pinned by hand: torch's allocator would round each size up to a power of two.
        tensor = torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize), dtype=dtype)
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
        weakref.finalize(self, lambda: runtime.cudaHostUnregister(tensor.data_ptr())).atexit = False
        return tensor

    def read(self, kept: Tensor) -> Tensor:
        """A copy, on the device, of a slice of something allocated here."""
        return kept.to(self._device, non_blocking=True, copy=True)

    def write(self, kept: Tensor, value: Tensor) -> None:
        kept.copy_(value, non_blocking=True)

    def settle(self) -> None:
        """Finish the writes."""
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)


class DiskOffloadBuffer(OffloadBuffer):
    """A file without a name, which goes when the process does, however that ends.

    Its tensors map the file, for checkpoints and for the user to look at. Steps use `read` and
    `write` instead, which leave the map out of the process's memory and report a failing disk.
    """

    def __init__(self, device: torch.device, folder: Path) -> None:
        super().__init__(device)
        self._folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise InputError(self._trouble(error)) from None
        # By address: each window's address, its offset in the file, and its map.
        self._windows: list[tuple[int, int, mmap.mmap]] = []
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._size = 0

    def allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        if not (size := count * dtype.itemsize):
            return torch.empty(0, dtype=dtype, device="cpu")
        try:
            if size > len(self._free):
                self._open_window(max(_WINDOW, _round_up(size, mmap.ALLOCATIONGRANULARITY)))
            # Otherwise a full disk would be a bus error at some later write through the map.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.fileno(), self._offset(self._free), size)
        except OSError as error:
            raise IsotrainError(self._trouble(error)) from None
        # A storage of its own, since pickling or copying a tensor takes its whole storage along.
        tensor = torch.frombuffer(as_bytes(self._free[:size]), dtype=dtype)
        self._free = self._free[_round_up(size, 64) :]
        return tensor

    def _open_window(self, size: int) -> None:
        self._file.truncate(self._size + size)
        window = mmap.mmap(self._file.fileno(), size, offset=self._size)
        self._free = torch.frombuffer(window, dtype=torch.uint8)
        bisect.insort(self._windows, (self._free.data_ptr(), self._size, window))
        self._size += size

    def _offset(self, kept: Tensor) -> int:
        place = bisect.bisect_right(self._windows, kept.data_ptr(), key=lambda window: window[0])
        address, offset, _ = self._windows[place - 1]
        return offset + kept.data_ptr() - address

    def read(self, kept: Tensor) -> Tensor:
        value = torch.empty_like(kept, pin_memory=self._device.type != "cpu")
        self._transfer(os.preadv, kept, value)
        return value.to(self._device, non_blocking=True)

    def write(self, kept: Tensor, value: Tensor) -> None:
        self._transfer(os.pwritev, kept, value.cpu())

    def _transfer(self, call: Callable[..., int], kept: Tensor, value: Tensor) -> None:
        if not len(kept):
            return
        buffer, offset = as_bytes(value), self._offset(kept)
        try:
            while buffer:
                done = call(self._file.fileno(), [buffer], offset)
                buffer, offset = buffer[done:], offset + done
        except OSError as error:
            raise IsotrainError(self._trouble(error)) from None

    def settle(self) -> None:
        """Give back the pages that a checkpoint has touched. The file keeps their contents."""
        for _, _, window in self._windows:
            window.madvise(mmap.MADV_DONTNEED)

    def _trouble(self, error: OSError) -> str:
        return (
            f"offload=disk cannot keep the optimizer's state in {self._folder}: {error.strerror}. "
            "Set ISOTRAIN_OFFLOAD_DIR to a folder on a local disk with room."
        )


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
