"""What `torch.save` wrote, as plain values and unread tensors.

`torch.load` cannot serve: it reads or maps a whole file, and DCP's archives lie inside others.
"""

import io
import struct
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isotrain.errors import IsotrainError
from isotrain.formats.base import CheckpointError
from isotrain.formats.boxes import Box, box_shape
from isotrain.formats.pickles import (
    MALFORMED,
    MAX_DEPTH,
    MAX_OBJECTS,
    PAST_LIMITS,
    Record,
    load_pickle,
)
from isotrain.formats.raw import as_bytes, map_bytes
from isotrain.formats.tree import Lazy
from isotrain.formats.untrusted import MAX_INDEX_BYTES, claimed_tensor, file_size

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.storage.UntypedStorage": torch.uint8,
}
PICKLED_DTYPES = {str(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}
_MAPPINGS = {"collections.OrderedDict", "collections.Counter"}
_TENSORS = {"torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"}
_NUMPY_SCALARS = {"numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"}
_ALLOWED = {
    *_STORAGES,
    *PICKLED_DTYPES,
    *_MAPPINGS,
    *_TENSORS,
    *_NUMPY_SCALARS,
    "torch._utils._rebuild_parameter",
    "torch.Size",
    "numpy.dtype",
    "_codecs.encode",
}


@dataclass
class _Storage:
    offset: int
    nbytes: int
    unchecked_crc: int = 0  # torch writes 0 when told to skip checksums.


def load_archive(file: Path, offset: int = 0, length: int | None = None) -> Any:
    """The object saved in `file`, or in `length` bytes of it, with a `Lazy` for each tensor."""
    size = file_size(file)
    length = size if length is None else length
    if offset < 0 or length < 4 or offset + length > size:
        raise CheckpointError(file, f"is cut short: it has {size} bytes, too few for its data.")
    try:
        with file.open("rb") as stream:
            stream.seek(offset)
            opener = _open_zip if stream.read(2) == b"PK" else _open_legacy
            root, storages = opener(_Window(stream, offset, length), offset, file)
        if any(s.offset + s.nbytes > offset + length for s in storages.values()):
            raise CheckpointError(file, "is cut short: its tensors end after it does.")
        return _Decoder(file, storages).decode(root)
    except IsotrainError:
        raise
    except (*MALFORMED, zipfile.BadZipFile, struct.error, OSError, EOFError, RuntimeError) as error:
        raise CheckpointError(file, f"is not a whole torch.save archive: {error}.") from None


class _Window(io.RawIOBase):
    """Part of an open file, as a file."""

    def __init__(self, stream: io.BufferedReader, start: int, length: int) -> None:
        self._stream, self._start, self._length, self._position = stream, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._length)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._length - self._position)
        self._stream.seek(self._start + self._position)
        data = self._stream.read(left if size < 0 else min(size, left))
        self._position += len(data)
        return data


def _open_zip(window: _Window, offset: int, file: Path) -> tuple[Any, dict[str, _Storage]]:
    with zipfile.ZipFile(window) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
            raise ValueError("it was compressed after saving")
        if members["data.pkl"].file_size > MAX_INDEX_BYTES:
            raise ValueError(f"its pickle is over the limit of {MAX_INDEX_BYTES} bytes")

    def locate(member: zipfile.ZipInfo) -> _Storage:
        window.seek(member.header_offset + 26)  # The lengths of the name and the padding.
        start = member.header_offset + 30 + sum(struct.unpack("<HH", window.read(4)))
        return _Storage(offset + start, member.file_size, member.CRC)

    def read(name: str) -> bytes:
        place = locate(members[name])
        window.seek(place.offset - offset)
        data = window.read(place.nbytes)
        if place.unchecked_crc not in (0, zlib.crc32(data)):
            raise CheckpointError(file, f"is damaged: the CRC-32 of its {name} is wrong.")
        return data

    if "byteorder" in members and read("byteorder") != b"little":
        raise ValueError("it is not little-endian")
    storages = {name[5:]: locate(m) for name, m in members.items() if name.startswith("data/")}
    return load_pickle(io.BytesIO(read("data.pkl")), _ALLOWED, file), storages


def _open_legacy(data: _Window, offset: int, file: Path) -> tuple[Any, dict[str, _Storage]]:
    """Before torch 1.6: five pickles, then each storage after its length in elements."""
    if load_pickle(data, _ALLOWED, file) != _LEGACY_MAGIC:
        raise ValueError("it is some other pickle")
    _version, _system, root, keys = (load_pickle(data, _ALLOWED, file) for _ in range(4))
    survey = _Decoder(file, None)
    survey.decode(root)
    storages = {}
    for key in keys:
        nbytes = int.from_bytes(data.read(8), "little") * survey.itemsizes[key]
        storages[key] = _Storage(offset + data.tell(), nbytes)
        data.seek(nbytes, io.SEEK_CUR)
    return root, storages


class _Decoder:
    """Turns records into values. With no `storages`, it only notes their element sizes."""

    def __init__(self, file: Path, storages: dict[str, _Storage] | None) -> None:
        self.itemsizes: dict[str, int] = {}
        self._file = file
        self._storages = storages
        self._budget = MAX_OBJECTS  # A list may have been filled after references were made to it.

    def decode(self, node: Any, depth: int = 0) -> Any:
        self._budget -= 1
        if self._budget < 0 or depth > MAX_DEPTH:
            raise ValueError(PAST_LIMITS)
        if node is None or isinstance(node, int | float | str | bytes):
            return node
        if isinstance(node, list | tuple):
            return type(node)(self.decode(child, depth + 1) for child in node)
        if isinstance(node, dict):
            return {self.decode(k, depth + 1): self.decode(v, depth + 1) for k, v in node.items()}
        if node.kind in PICKLED_DTYPES:
            return node.kind
        if node.kind in _MAPPINGS:
            return self.decode(dict(*node.args) | node.items, depth + 1)
        if node.kind in _TENSORS:
            return self._tensor(node)
        if node.kind == "_codecs.encode":
            return node.args[0].encode("latin-1")
        if node.kind in _NUMPY_SCALARS and node.args[0].args[0] in ("f4", "f8", "i4", "i8", "b1"):
            return np.frombuffer(self.decode(node.args[1], depth + 1), node.args[0].args[0]).item()
        if node.kind in ("torch._utils._rebuild_parameter", "torch.Size"):
            return self.decode(node.args[0], depth + 1)
        raise ValueError(f"it holds a {node.kind} where a value should be")

    def _tensor(self, record: Record) -> Lazy | None:
        reference, first, shape, strides, _requires_grad, _hooks, *extra = record.args
        _, storage_class, key, *_ = reference.args
        dtype = _STORAGES[storage_class.kind]
        self.itemsizes[key] = dtype.itemsize
        if self._storages is None:
            return None
        if record.kind.endswith("v3"):
            dtype = PICKLED_DTYPES[extra.pop(0).kind]
        if extra and extra[0]:
            raise ValueError("it holds a lazily conjugated or negated tensor")
        file, storage = self._file, self._storages[key]
        info = claimed_tensor(f"storage {key}", shape, dtype, file)
        if not all(type(number) is int and number >= 0 for number in (first, *strides)):
            raise ValueError("a tensor has impossible strides")
        if info.numel and (first + _span(info.shape, strides)) * dtype.itemsize > storage.nbytes:
            raise ValueError(f"a tensor, {info}, reaches beyond its {storage.nbytes} bytes")
        if info.nbytes > max(storage.nbytes, MAX_INDEX_BYTES):
            raise ValueError(f"it expands {storage.nbytes} bytes to {info}")
        strides = tuple(s if n > 1 else 1 for n, s in zip(info.shape, strides, strict=True))

        def fetch(box: Box) -> torch.Tensor:
            sizes = box_shape(box)
            skipped = first + sum(p.start * s for p, s in zip(box, strides, strict=True))
            start = storage.offset + skipped * dtype.itemsize
            length = _span(sizes, strides) * dtype.itemsize
            data = map_bytes(file, start, length, all_needed=sizes == info.shape)
            if storage.unchecked_crc and sizes == info.shape:
                _verify(file, storage, data)
            if start % dtype.itemsize:
                data = data.clone()
            return data.view(dtype).as_strided(sizes, strides)

        return Lazy(info, fetch)


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _verify(file: Path, storage: _Storage, mapped: torch.Tensor) -> None:
    if mapped.numel() == storage.nbytes:
        crc = zlib.crc32(as_bytes(mapped))
    else:  # The tensor is a view of a storage that may be far larger than it.
        crc, step = 0, 2**26
        for done in range(0, storage.nbytes, step):
            block = map_bytes(file, storage.offset + done, min(step, storage.nbytes - done))
            crc = zlib.crc32(as_bytes(block), crc)
    if crc != storage.unchecked_crc:
        raise CheckpointError(file, f"is damaged: the CRC-32 at byte {storage.offset} is wrong.")
    storage.unchecked_crc = 0
