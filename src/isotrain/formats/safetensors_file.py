"""One safetensors file, read by box, and the header from which to write one a tensor at a time.

The safetensors library writes only from a dict of all tensors and maps a whole file to read it,
so neither direction would have bounded memory. The tests hold this module to that library.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import torch

from isotrain.errors import InputError
from isotrain.formats.base import CheckpointError, TensorInfo
from isotrain.formats.boxes import Box
from isotrain.formats.raw import read_box
from isotrain.formats.untrusted import claimed_tensor, file_size, parse_json, reading, require_size

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
# These came later, so isotrain's own checkpoints hold them as bytes.
_ALL_DTYPES = DTYPES | {
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F4": torch.float4_e2m1fn_x2,
}
_CODES = {dtype: code for code, dtype in _ALL_DTYPES.items()}


class SafetensorsFile:
    """A validated header."""

    def __init__(self, path: Path) -> None:
        self.path = path
        size = file_size(path)
        with reading(path), path.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            if length > min(size - 8, _MAX_HEADER_BYTES):
                raise CheckpointError(
                    path,
                    f"is cut short or not safetensors: it has {size} bytes "
                    f"and claims a header of {length}.",
                )
            header = parse_json(stream.read(length), path)
        self.metadata = header.pop("__metadata__", None)
        self.tensors: dict[str, TensorInfo] = {}
        self._offsets: dict[str, int] = {}

        entries = [(*self._entry(name, entry), name) for name, entry in header.items()]
        end = 8 + length
        for start, info, name in sorted(entries, key=lambda entry: (entry[0], entry[1].nbytes)):
            if 8 + length + start != end:
                raise CheckpointError(path, f"has a gap or an overlap before {name!r}.")
            self.tensors[name], self._offsets[name] = info, end
            end += info.nbytes
        require_size(path, end)

    def _entry(self, name: str, entry: object) -> tuple[int, TensorInfo]:
        match entry:
            case {"dtype": str(code), "shape": shape, "data_offsets": [int(start), int(stop)]}:
                if code not in _ALL_DTYPES:
                    raise CheckpointError(self.path, f"{name!r} has the unsupported dtype {code}.")
                info = claimed_tensor(name, shape, _ALL_DTYPES[code], self.path)
                if code == "F4" and info.shape:  # The header counts values, and torch pairs.
                    info = TensorInfo((*info.shape[:-1], info.shape[-1] // 2), info.dtype)
                if stop - start == info.nbytes:
                    return start, info
                raise CheckpointError(self.path, f"gives {stop - start} bytes to {name!r}, {info}.")
        raise CheckpointError(self.path, f"has a malformed entry for {name!r}.")

    def read(self, name: str, box: Box) -> torch.Tensor:
        """`box` is full and not empty."""
        return read_box(self.path, self._offsets[name], self.tensors[name], box)


def in_file_order(tensors: Mapping[str, TensorInfo]) -> list[str]:
    """The widest dtype first keeps every tensor aligned, since the format allows no padding."""
    return sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)


def encode_header(
    tensors: Mapping[str, TensorInfo], metadata: Mapping[str, str] | None = None
) -> bytes:
    """The first bytes of a file in which the tensors follow in this order."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for name, info in tensors.items():
        if info.dtype not in _CODES or name == "__metadata__":
            raise InputError(f"safetensors cannot hold {name!r}, {info}.")
        span = [end, end := end + info.nbytes]
        code, shape = _CODES[info.dtype], info.shape
        shape = (*shape[:-1], 2 * math.prod(shape[-1:])) if code == "F4" else shape
        header[name] = {"dtype": code, "shape": shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
