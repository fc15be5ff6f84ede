"""Tensors as bytes, and arithmetic on those bytes."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from isotrain import torch_internals

Bytes = npt.NDArray[np.uint8]

NOTHING: Bytes = np.empty(0, np.uint8)

_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200

_NUMPY_TYPES = {
    getattr(torch, name): np.dtype(name)
    for name in (
        *("bool", "float32", "float64", "complex64", "complex128"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
}
_FUNCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


class Views:
    """The bytes of one operation's tensors, which it keeps alive.

    `Tensor.numpy` would do, but it forbids resizing the storage ever after.
    """

    def __init__(self) -> None:
        self._kept: list[Tensor] = []
        self._copies: list[tuple[Tensor, Tensor]] = []

    def of(self, tensor: Tensor, written: bool = False) -> Bytes:
        """The tensor's elements in order. A strided one is copied, and copied back by `finish`."""
        with torch_internals.without_overrides():
            return self._view(tensor, written)

    def _view(self, tensor: Tensor, written: bool) -> Bytes:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            raise ValueError(
                f"This group carries dense CPU tensors, not {tensor.layout} on {tensor.device}."
            )
        if not (size := tensor.nbytes):
            return NOTHING
        dense = tensor.detach()
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            target, dense = dense, dense.resolve_conj().resolve_neg().contiguous()
            if written:
                self._copies.append((target, dense))
        if dense.untyped_storage().nbytes() < size or not (pointer := dense.data_ptr()):
            raise ValueError("A collective was given a tensor that has no data.")
        self._kept.append(dense)
        return np.frombuffer(_memory_at(pointer, size, _WRITABLE), np.uint8)

    def finish(self) -> None:
        for target, dense in self._copies:
            with torch.inference_mode(target.is_inference()):
                target.copy_(dense)
        self._copies.clear()
        self._kept.clear()


class Reduction:
    """Combines the ranks' values in rank order, so the result depends on nothing else."""

    def __init__(self, operation: str, dtype: torch.dtype) -> None:
        inexact = dtype.is_floating_point or dtype.is_complex
        bitwise = operation in ("band", "bor", "bxor")
        if (
            operation not in _FUNCTIONS
            or (operation == "avg" and not inexact)
            or (bitwise and inexact)
            or not (dtype in _NUMPY_TYPES or dtype.is_floating_point)
        ):
            raise ValueError(f"Cannot take the {operation} of {dtype} over ranks.")
        self.operation = operation
        self._dtype = dtype

    def __call__(self, result: Bytes, parts: Sequence[Bytes]) -> None:
        """Fill `result`, which may be the first or the second of `parts`."""
        if not len(result):
            return
        if (dtype := _NUMPY_TYPES.get(self._dtype)) is not None:
            self._combine(result.view(dtype), [part.view(dtype) for part in parts])
            return
        # Narrow floats are combined in float32 and rounded once.
        with torch_internals.without_overrides():
            wide = [torch.frombuffer(part, dtype=self._dtype).float() for part in parts]
            self._combine(wide[0].numpy(), [values.numpy() for values in wide])
            torch.frombuffer(result, dtype=self._dtype).copy_(wide[0])

    def _combine(
        self, result: npt.NDArray[np.generic], parts: Sequence[npt.NDArray[np.generic]]
    ) -> None:
        function, total = _FUNCTIONS[self.operation], parts[0]
        with np.errstate(all="ignore"):
            for part in parts[1:]:
                total = function(total, part, out=result)
            if self.operation == "avg":
                np.divide(total, len(parts), out=result)
            elif len(parts) == 1:
                result[:] = total
