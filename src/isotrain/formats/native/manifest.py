"""The JSON file that describes a checkpoint. Its appearance is what makes a checkpoint exist."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import xxhash
from pydantic import BaseModel, Field, NonNegativeInt

from isotrain.errors import InputError, IsotrainError
from isotrain.formats import untrusted
from isotrain.formats.base import CheckpointError, Export, TensorInfo, dtype_name
from isotrain.formats.boxes import Box, box_at, cover_exactly, lies_inside
from isotrain.formats.native.cutting import PIECE_BYTES

MANIFEST_FILE = "manifest.json"
FORMAT = "isotrain"
VERSION = 1

# Any of torch's, unlike the other formats.
DTYPES = {dtype_name(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}

_FILE_NAME = r"^\w[\w.-]{0,199}$"
FileName = Annotated[str, Field(pattern=_FILE_NAME)]


class NewerVersion(InputError):
    """The checkpoint is whole, but this release cannot read it."""


class DataFile(BaseModel):
    name: FileName
    size: NonNegativeInt
    header_size: NonNegativeInt
    header_xxh3: str


class Piece(BaseModel):
    """A box of a tensor, in C order from byte `start` of `files[file]`."""

    offset: tuple[NonNegativeInt, ...]
    shape: tuple[NonNegativeInt, ...]
    file: NonNegativeInt
    start: NonNegativeInt
    xxh3: str

    @property
    def box(self) -> Box:
        return box_at(self.offset, self.shape)


class StoredTensor(BaseModel):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    placement: str | None = None
    pieces: list[Piece] = []

    @classmethod
    def of(cls, info: TensorInfo, placement: str | None = None) -> "StoredTensor":
        return cls(dtype=dtype_name(info.dtype), shape=info.shape, placement=placement)

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(self.shape, DTYPES[self.dtype])

    def bytes_in(self, piece: Piece) -> int:
        return TensorInfo(piece.shape, DTYPES[self.dtype]).nbytes


class Group(BaseModel):
    params: list[str]
    settings: dict[str, Any]


class Optimizer(BaseModel):
    kind: str | None = None
    by_position: bool = False
    groups: list[Group] = []
    state: dict[str, dict[str, str]] = {}


class Training(BaseModel):
    step: int | None = None
    finite: bool | None = None
    models: list[dict[str, str]] = []
    optimizers: list[Optimizer] = []
    exports: dict[int, Export] = {}


class Manifest(BaseModel):
    layout: str | None = None
    mesh: dict[str, int] | None = None
    files: list[DataFile] = []
    tensors: dict[str, StoredTensor] = {}
    values: dict[str, Any] = {}
    ranks: dict[str, list[NonNegativeInt]] = {}
    paths: dict[str, tuple[str | int, ...]] = {}
    training: Training | None = None
    side_files: dict[FileName, str] = {}

    def add(self, file: DataFile, pieces: list[tuple[str, Piece]]) -> None:
        """Record a data file that has been written."""
        for name, piece in pieces:
            piece.file = len(self.files)
            self.tensors[name].pieces.append(piece)
        self.files.append(file)


def of_rank(name: str, rank: int) -> str:
    """The name of a rank's own version of a value."""
    return f"{name}@{rank}" if rank else name


def encode_manifest(manifest: Manifest) -> bytes:
    """The file's bytes. What could not be read back is refused, while the old one still exists."""
    for problem in _problems(manifest):
        raise IsotrainError(f"The checkpoint was not saved, because its manifest {problem}")
    body = {"format": FORMAT, "version": VERSION, **manifest.model_dump()}
    text = _compact(body)
    data = f'{text[:-1]},"xxh3":"{xxhash.xxh3_64_hexdigest(text.encode())}"}}\n'.encode()
    if len(data) > untrusted.MAX_INDEX_BYTES:
        raise IsotrainError(
            f"The checkpoint was not saved, because its manifest would have {len(data)} bytes and "
            f"the limit is {untrusted.MAX_INDEX_BYTES}. Keep large state in tensors, not in lists."
        )
    return data


def read_manifest(folder: Path) -> Manifest:
    file = folder / MANIFEST_FILE
    body = untrusted.read_json(file)
    checksum = body.pop("xxh3", None)
    if checksum is None and body.get("format") != FORMAT:
        raise CheckpointError(file, "is not the manifest of an isotrain checkpoint.")
    try:
        intact = checksum == xxhash.xxh3_64_hexdigest(_compact(body).encode())
    except (ValueError, RecursionError):
        intact = False
    if not intact:
        raise CheckpointError(file, "is damaged or was edited: its checksum does not match.")
    if body.get("version") != VERSION:
        raise NewerVersion(
            f"{file} has format version {body.get('version')}, and this release reads version "
            f"{VERSION}. Upgrade isotrain."
        )
    manifest = untrusted.validated(Manifest, body, file)
    for name, tensor in manifest.tensors.items():
        if tensor.dtype not in DTYPES:
            raise CheckpointError(file, f"gives {name!r} the unknown dtype {tensor.dtype!r}.")
        untrusted.claimed_tensor(name, tensor.shape, DTYPES[tensor.dtype], file)
    for problem in _problems(manifest):
        raise CheckpointError(file, problem)
    return manifest


def _compact(body: dict[str, Any]) -> str:
    # The checksum covers this form, so that indenting the file or changing its line ends is safe.
    return json.dumps(body, separators=(",", ":"), allow_nan=False)


def _problems(manifest: Manifest) -> Iterator[str]:
    filled = [file.header_size for file in manifest.files]
    for name, tensor in manifest.tensors.items():
        for piece in tensor.pieces:
            if not _lies_inside(piece, tensor, manifest.files):
                yield f"has a piece of {name!r} that lies outside its tensor or its file."
                return
            filled[piece.file] += tensor.bytes_in(piece)
        if not cover_exactly((piece.box for piece in tensor.pieces), tensor.shape):
            yield f"has pieces of {name!r} that leave a gap or overlap."
    for file, size in zip(manifest.files, filled, strict=True):
        if size != file.size:
            yield f"accounts for {size} of the {file.size} bytes of {file.name}."
    training = manifest.training or Training()
    for name in (name for export in training.exports.values() for name in export.files):
        if not re.fullmatch(_FILE_NAME, name):
            yield f"has a model's file with the impossible name {name!r}."
    tensors = [stored for model in training.models for stored in model.values()]
    leaves = [s for o in training.optimizers for slots in o.state.values() for s in slots.values()]
    leaves += [of_rank(name, rank) for name, ranks in manifest.ranks.items() for rank in ranks]
    for name in tensors + [leaf for leaf in leaves if leaf not in manifest.values]:
        if name not in manifest.tensors:
            yield f"refers to {name!r}, which it does not hold."


def _lies_inside(piece: Piece, tensor: StoredTensor, files: list[DataFile]) -> bool:
    return (
        piece.file < len(files)
        and len(piece.offset) == len(piece.shape)
        and lies_inside(piece.box, tensor.shape)
        and 0 < (size := tensor.bytes_in(piece)) <= PIECE_BYTES
        and piece.start + size <= files[piece.file].size
    )
