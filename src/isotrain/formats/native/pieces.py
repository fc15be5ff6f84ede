"""Data files: pieces of tensors in safetensors form, each with a checksum."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import RawIOBase
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from isotrain.errors import IsotrainError
from isotrain.formats.base import CheckpointError, TensorInfo
from isotrain.formats.boxes import Box, Offset, box_at, overlap
from isotrain.formats.files import NewFile
from isotrain.formats.native.cutting import PIECE_BYTES
from isotrain.formats.native.manifest import DataFile, Manifest, Piece, StoredTensor
from isotrain.formats.raw import as_bytes
from isotrain.formats.remote import RemotePath
from isotrain.formats.safetensors_file import DTYPES, encode_header
from isotrain.formats.untrusted import reading, require_size

# Small enough to stay in the processor's cache between being hashed and being copied.
_CHUNK_BYTES = 2**19

Part = tuple[str, Offset, Tensor]
"""A tensor's name, and the offset and data of one of its pieces."""

_Span = tuple[int, int, str, str]
"""The start, the size and the checksum of some bytes of a file, and what they are."""


class DataWriter:
    """Writes one data file: the announced pieces in their order, widest dtype first."""

    def __init__(self, path: Path, parts: Iterable[Part]) -> None:
        infos = {_key(name, offset): _in_header(TensorInfo.of(box)) for name, offset, box in parts}
        header = encode_header(infos)
        self._described = DataFile(
            name=path.name,
            size=len(header) + sum(info.nbytes for info in infos.values()),
            header_size=len(header),
            header_xxh3=xxhash.xxh3_64_hexdigest(header),
        )
        self._pieces: list[tuple[str, Piece]] = []
        self._file, self._end = NewFile(path, self._described.size), len(header)
        self._file.write(header)

    def write(self, parts: Iterable[Part]) -> None:
        for name, offset, box in parts:
            data, digest = as_bytes(box.cpu().resolve_neg().contiguous()), xxhash.xxh3_64()
            for at in range(0, len(data), _CHUNK_BYTES):
                digest.update(data[at : at + _CHUNK_BYTES])
                self._file.write(data[at : at + _CHUNK_BYTES])
            piece = Piece(
                offset=offset, shape=box.shape, file=0, start=self._end, xxh3=digest.hexdigest()
            )
            self._pieces.append((name, piece))
            self._end += len(data)
            self._file.start_flushing()

    def finish(self, durably: bool) -> tuple[DataFile, list[tuple[str, Piece]]]:
        """What the manifest records."""
        self._file.close(durably)
        return self._described, self._pieces


class DataReader:
    """Checks and reads the data files of one checkpoint, holding at most one piece."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder = folder
        self._manifest = manifest
        self._chunk = memoryview(bytearray(_CHUNK_BYTES))

    def damage(self, share: int = 0, shares: int = 1) -> Iterator[CheckpointError]:
        """At most one problem for each file. The `shares` together read every byte once."""
        spans = [[(0, f.header_size, f.header_xxh3, "its header")] for f in self._manifest.files]
        for name, tensor in self._manifest.tensors.items():
            for piece in tensor.pieces:
                spans[piece.file].append(self._span(name, piece))
        total, before = sum(file.size for file in self._manifest.files), 0
        for number, file in enumerate(self._manifest.files):
            ours = [s for s in sorted(spans[number]) if (before + s[0]) * shares // total == share]
            before += file.size
            try:
                # Every share looks for every file, since hosts may not see the same folder.
                require_size(self._folder / file.name, file.size)
                if ours:
                    self._verify(number, ours)
            except CheckpointError as error:
                yield error

    def check_share(self, share: int, shares: int) -> None:
        """A rank's part of the check before a load. `fetch` is the rest."""
        for error in self.damage(share, shares):
            raise error

    def fetch(self, boxes: Iterable[tuple[str, Box]]) -> None:
        """Say which boxes of which tensors will be read."""

    def read_into(self, name: str, offset: Offset, target: Tensor, verify: bool = False) -> None:
        """Fill `target` with the box of `name` at `offset`."""
        tensor, wanted = self._manifest.tensors[name], box_at(offset, target.shape)
        for piece in tensor.pieces:
            if (met := overlap(wanted, piece.box)) is not None:
                if verify:
                    self._verify(piece.file, [self._span(name, piece)])
                with self._opened(piece) as (stream, start):
                    _copy(stream, start, tensor, piece, met[1], target[met[0]])

    def _span(self, name: str, piece: Piece) -> _Span:
        return piece.start, self._manifest.tensors[name].bytes_in(piece), piece.xxh3, repr(name)

    def _path(self, number: int) -> Path:
        return self._folder / self._manifest.files[number].name

    @contextmanager
    def _opened(self, piece: Piece) -> Iterator[tuple[RawIOBase, int]]:
        """A file that holds the piece, and where."""
        with reading(path := self._path(piece.file)), path.open("rb", buffering=0) as stream:
            yield stream, piece.start

    def _verify(self, number: int, spans: list[_Span]) -> None:
        with reading(path := self._path(number)), path.open("rb", buffering=0) as stream:
            for start, size, checksum, what in spans:
                digest = xxhash.xxh3_64()
                for at in range(0, size, _CHUNK_BYTES):
                    chunk = self._chunk[: size - at]
                    _fill(stream, start + at, chunk)
                    digest.update(chunk)
                _require(digest.hexdigest() == checksum, path, what)


class StoreReader(DataReader):
    """Downloads a piece once, checks it, and keeps it in a temporary file for its readers."""

    def __init__(self, folder: RemotePath, manifest: Manifest) -> None:
        super().__init__(folder, manifest)
        self._bucket, self._key = folder.bucket, folder.key
        self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        # Where each piece lies in it, by the number of its file and its start there.
        self._places: dict[tuple[int, int], int] = {}
        self._latest: str | None = None

    def check_share(self, share: int, shares: int) -> None:
        if share == 0:
            sizes = self._bucket.listing(self._key)
            for number, file in enumerate(self._manifest.files):
                if sizes.get(file.name) != file.size:
                    require_size(self._path(number), file.size)

    def fetch(self, boxes: Iterable[tuple[str, Box]]) -> None:
        spans: dict[int, set[_Span]] = {}
        for name, box in boxes:
            for piece in self._manifest.tensors[name].pieces:
                if overlap(box, piece.box) is not None and _id(piece) not in self._places:
                    spans.setdefault(piece.file, set()).add(self._span(name, piece))
        for number, wanted in spans.items():
            for start, data in self._download(number, sorted(wanted)):
                self._places[number, start] = self._spool.seek(0, os.SEEK_END)
                try:
                    while data:
                        data = data[self._spool.write(data) :]
                except OSError as error:
                    raise IsotrainError(
                        f"This rank's part of {self._folder} does not fit in "
                        f"{tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a larger disk."
                    ) from None

    def read_into(self, name: str, offset: Offset, target: Tensor, verify: bool = False) -> None:
        """With `verify`, nothing was announced, and only the latest tensor's pieces are kept."""
        if verify and name != self._latest:
            self._latest = name
            self._places.clear()
            self._spool.truncate(0)
        self.fetch([(name, box_at(offset, target.shape))])
        super().read_into(name, offset, target)

    @contextmanager
    def _opened(self, piece: Piece) -> Iterator[tuple[RawIOBase, int]]:
        yield self._spool, self._places[_id(piece)]

    def _verify(self, number: int, spans: list[_Span]) -> None:
        for _ in self._download(number, spans):
            pass

    def _download(self, number: int, spans: list[_Span]) -> Iterator[tuple[int, memoryview]]:
        """Each span's start and its checked bytes. Neighbours are asked for together."""
        runs: list[list[_Span]] = []
        for span in spans:
            follows = runs and span[0] == sum(runs[-1][-1][:2])
            if follows and sum(span[:2]) - runs[-1][0][0] <= PIECE_BYTES:
                runs[-1].append(span)
            else:
                runs.append([span])
        path = self._path(number)
        for run in runs:
            first = run[0][0]
            buffer = memoryview(bytearray(sum(run[-1][:2]) - first))
            with reading(path):
                self._bucket.read_into(f"{self._key}/{path.name}".lstrip("/"), first, buffer)
            for start, size, checksum, what in run:
                data = buffer[start - first : start - first + size]
                _require(xxhash.xxh3_64_hexdigest(data) == checksum, path, what)
                yield start, data


def open_data(folder: Path, manifest: Manifest) -> DataReader:
    if isinstance(folder, RemotePath):
        return StoreReader(folder, manifest)
    return DataReader(folder, manifest)


def _id(piece: Piece) -> tuple[int, int]:
    return piece.file, piece.start


def _require(is_intact: bool, file: Path, what: str) -> None:
    if not is_intact:
        raise CheckpointError(file, f"is damaged: the checksum of {what} is wrong.")


def _copy(
    stream: RawIOBase, start: int, tensor: StoredTensor, piece: Piece, box: Box, target: Tensor
) -> None:
    """Read the rows of `piece` that `box` touches, straight into `target` where it can be."""
    shape, dtype = piece.shape, tensor.info.dtype
    if box:
        start += box[0].start * (tensor.bytes_in(piece) // shape[0])
        shape = (box[0].stop - box[0].start, *shape[1:])
        box = (slice(None), *box[1:])
    plain = target.is_cpu and target.is_contiguous() and not (target.is_conj() or target.is_neg())
    if plain and (target.shape, target.dtype) == (shape, dtype):
        _fill(stream, start, as_bytes(target))
    else:
        rows = torch.empty(shape, dtype=dtype, device="cpu")
        _fill(stream, start, as_bytes(rows))
        target.copy_(rows[box])


def _fill(stream: RawIOBase, start: int, buffer: memoryview) -> None:
    stream.seek(start)
    while buffer:
        if not (count := stream.readinto(buffer)):
            raise CheckpointError(getattr(stream, "name", ""), "is cut short.")
        buffer = buffer[count:]


def _key(name: str, offset: Offset) -> str:
    return f"{name}[{','.join(map(str, offset))}]"


def _in_header(info: TensorInfo) -> TensorInfo:
    """safetensors has no code for some dtypes, such as complex128. It sees those as bytes."""
    if info.dtype in DTYPES.values():
        return info
    return TensorInfo((*info.shape, info.dtype.itemsize), torch.uint8)
