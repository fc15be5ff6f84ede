"""One safetensors file, read by box and written a tensor at a time.

The safetensors library writes only from a dict of all tensors and maps a whole file to read it,
so neither direction would have bounded memory. The tests hold this module to that library.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import torch

from isotrain.errors import InputError
from isotrain.formats.base import Box, CheckpointError, TensorInfo, box_shape, full_box
from isotrain.formats.raw import as_bytes, read_box
from isotrain.formats.untrusted import claimed_tensor, file_size, parse_json

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.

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
_CODES = {dtype: code for code, dtype in DTYPES.items()}


class SafetensorsFile:
    """A validated header. `offsets` gives where in the file each tensor's bytes start."""

    def __init__(self, path: Path) -> None:
        self.path = path
        size = file_size(path)
        try:
            with path.open("rb") as stream:
                length = int.from_bytes(stream.read(8), "little")
                if length > min(size - 8, MAX_HEADER_BYTES):
                    raise CheckpointError(
                        path,
                        f"is cut short or not safetensors: it has {size} bytes "
                        f"and claims a header of {length}.",
                    )
                header = parse_json(stream.read(length), path)
        except OSError as error:
            raise CheckpointError(path, f"cannot be read: {error.strerror}.") from None
        metadata = header.pop("__metadata__", None)
        self.metadata: dict[str, str] = metadata if isinstance(metadata, dict) else {}
        self.tensors: dict[str, TensorInfo] = {}
        self.offsets: dict[str, int] = {}

        entries = [(*self._entry(name, entry), name) for name, entry in header.items()]
        end = 8 + length
        for start, info, name in sorted(entries, key=lambda entry: (entry[0], entry[1].nbytes)):
            if 8 + length + start != end:
                raise CheckpointError(path, f"has a gap or an overlap before {name!r}.")
            self.tensors[name], self.offsets[name] = info, end
            end += info.nbytes
        if end != size:
            problem = "is cut short" if size < end else "is too long"
            raise CheckpointError(path, f"{problem}: it has {size} bytes and should have {end}.")

    def _entry(self, name: str, entry: object) -> tuple[int, TensorInfo]:
        match entry:
            case {"dtype": str(code), "shape": shape, "data_offsets": [int(start), int(stop)]}:
                if code not in DTYPES:
                    raise CheckpointError(self.path, f"{name!r} has the unsupported dtype {code}.")
                info = claimed_tensor(name, shape, DTYPES[code], self.path)
                if stop - start == info.nbytes:
                    return start, info
                raise CheckpointError(self.path, f"gives {stop - start} bytes to {name!r}, {info}.")
        raise CheckpointError(self.path, f"has a malformed entry for {name!r}.")

    def read(self, name: str, box: Box | None = None) -> torch.Tensor:
        info = self.tensors[name]
        box = full_box(info.shape, box)
        if 0 in box_shape(box):
            return torch.empty(box_shape(box), dtype=info.dtype)
        return read_box(self.path, self.offsets[name], info, box)


def encode_header(
    tensors: Mapping[str, TensorInfo], metadata: Mapping[str, str] | None = None
) -> tuple[bytes, dict[str, int]]:
    """A file's first bytes, and where in the file each tensor then starts."""
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    starts, end = {}, 0
    # Widest dtype first keeps every tensor aligned, since the format allows no padding.
    for name, info in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        if info.dtype not in _CODES or name == "__metadata__":
            raise InputError(f"safetensors cannot hold {name!r}, {info}.")
        span = [end, end + info.nbytes]
        header[name] = {"dtype": _CODES[info.dtype], "shape": info.shape, "data_offsets": span}
        starts[name], end = span
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    prefix = len(text).to_bytes(8, "little") + text
    return prefix, {name: len(prefix) + start for name, start in starts.items()}


class SafetensorsWriter:
    """Writes the header at once, then the announced tensors in any order. It does not sync."""

    def __init__(
        self,
        path: Path,
        tensors: Mapping[str, TensorInfo],
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        self.path = path
        header, self.offsets = encode_header(tensors, metadata)
        self._unwritten = dict(tensors)
        path.write_bytes(header)

    def write(self, name: str, tensor: torch.Tensor) -> None:
        if self._unwritten.pop(name, None) != TensorInfo.of(tensor):
            raise ValueError(f"{self.path} does not expect {name!r}, {TensorInfo.of(tensor)}.")
        with self.path.open("r+b") as stream:
            stream.seek(self.offsets[name])
            stream.write(as_bytes(tensor.cpu().contiguous()))

    def finish(self) -> None:
        if self._unwritten:
            raise ValueError(f"{self.path} still lacks {list(self._unwritten)}.")
