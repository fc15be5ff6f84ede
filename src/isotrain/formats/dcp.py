"""torch.distributed.checkpoint folders: a pickled `.metadata` and `torch.save` archives."""

import io
import pickle
import tempfile
from collections import ChainMap
from pathlib import Path
from typing import Any, NamedTuple

import torch

from isotrain.extras import zstd
from isotrain.formats.base import CheckpointError, Contents, KeyPath, TensorInfo, Writer
from isotrain.formats.boxes import Box, box_at, cover_exactly, lies_inside
from isotrain.formats.huggingface import safetensors_in
from isotrain.formats.pickles import MALFORMED, ForbiddenPickle, load_pickle
from isotrain.formats.raw import as_bytes, map_bytes
from isotrain.formats.safetensors_file import SafetensorsFile
from isotrain.formats.side_files import find_side_files, write_side_files
from isotrain.formats.torch_archive import PICKLED_DTYPES, load_archive
from isotrain.formats.training import find_training
from isotrain.formats.tree import Lazy, Tree, TreeReader, dotted, flatten, tiled
from isotrain.formats.untrusted import (
    MAX_INDEX_BYTES,
    claimed_tensor,
    inside,
    parse_json,
    read_index,
    require_memory,
)

METADATA_FILE = ".metadata"

_DATA_FILE = "__0_0.distcp"
_SAFETENSORS_SHARDS = "shard-*-model-*-of-*.safetensors"
_CLASSES = "Metadata MetadataIndex StorageMeta TensorProperties _MEM_FORMAT_ENCODING"
_STORAGE_CLASSES = "TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata"
_ALLOWED = {
    *(
        f"torch.distributed.checkpoint.metadata.{name}"
        for name in f"{_CLASSES} {_STORAGE_CLASSES}".split()
    ),
    *(
        f"{module}.{name}"
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    ),
    *PICKLED_DTYPES,
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.serialization._get_layout",
    "torch.Size",
}


class _Place(NamedTuple):
    """Where an archive lies, and the extensions that it was written through."""

    file: Path
    offset: int
    length: int
    extensions: tuple[str, ...]


def is_dcp(folder: Path) -> bool:
    patterns = (METADATA_FILE, "*.distcp", _SAFETENSORS_SHARDS)
    return any(any(folder.glob(pattern)) for pattern in patterns)


class DcpReader(TreeReader):
    format = "dcp"

    def __init__(self, folder: Path) -> None:
        self._index = folder / METADATA_FILE
        self._chunk_counts: dict[str, int] = {}
        self._notes: list[str] = []
        tree = Tree(files=find_side_files(folder))
        try:
            if shards := sorted(folder.glob(_SAFETENSORS_SHARDS)):
                self._index = folder
                self._fill_from_safetensors(tree, shards)
            else:
                files = [(io.BytesIO(read_index(file)), file) for file in self._indexes(folder)]
                self._fill(tree, [load_pickle(data, _ALLOWED, file).state for data, file in files])
        except CheckpointError:
            raise
        except MALFORMED as error:
            raise CheckpointError(self._index, f"is not DCP metadata: {error!r}.") from None
        tree.training = find_training(tree)
        super().__init__(folder, tree)
        self.notes += self._notes

    def _indexes(self, folder: Path) -> list[Path]:
        """With `use_collectives=False`, each rank writes its own."""
        if self._index.exists() or not any(folder.glob("__*.metadata")):
            return [self._index]
        ranks = len({file.name.split("_")[2].split(".")[0] for file in folder.glob("__[0-9]*")})
        if ranks > 1:
            self._notes.append(
                "Ranks saved alone. What several of them hold is read from the first."
            )
        return [folder / f"__{rank}.metadata" for rank in range(ranks)]

    def _fill(self, tree: Tree, indexes: list[dict[str, Any]]) -> None:
        places: dict[tuple[str, tuple[int, ...] | None], _Place] = {}
        items: dict[str, list[Any]] = {}
        for metadata in indexes:
            for index, storage in metadata["storage_data"].items():
                offset, state = index.state.get("offset"), storage.state
                file = inside(self._index.parent, state["relative_path"], self._index)
                extensions = tuple(state.get("transform_descriptors") or ())
                place = _Place(file, int(state["offset"]), int(state["length"]), extensions)
                places.setdefault((index.state["fqn"], offset and _numbers(offset)), place)
            for name, item in metadata["state_dict_metadata"].items():
                items.setdefault(name, []).append(item)

        paths = ChainMap(*(metadata.get("planner_data") or {} for metadata in indexes))
        for name, copies in items.items():
            path: KeyPath = tuple(paths.get(name, (name,)))
            if dotted(path) != name or not all(isinstance(key, str | int) for key in path):
                raise ValueError(f"{name!r} has the path {path}")
            if copies[0].kind.endswith("TensorStorageMetadata"):
                tree.add(path, self._tensor(name, [item.state for item in copies], places))
                continue
            try:
                for leaf_path, leaf in _leaves(places[name, None], path, MAX_INDEX_BYTES):
                    tree.add(leaf_path, leaf)
            except ForbiddenPickle as error:
                self._notes.append(f"{name!r} was left out. {error}")

    def _tensor(self, name: str, items: list[dict[str, Any]], places: dict[Any, _Place]) -> Lazy:
        properties, shape = items[0]["properties"].state, _numbers(items[0]["size"])
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        info = claimed_tensor(name, shape, PICKLED_DTYPES[dtype.kind], self._index)
        chunks: dict[tuple[int, ...], Lazy] = {}
        for chunk in (chunk.state for item in items for chunk in item["chunks"]):
            starts, sizes = _numbers(chunk["offsets"]), _numbers(chunk["sizes"])
            if (name, starts) in places:
                chunks.setdefault(
                    starts, _chunk(TensorInfo(sizes, info.dtype), places[name, starts])
                )
        return self._joined(name, info, chunks)

    def _fill_from_safetensors(self, tree: Tree, files: list[Path]) -> None:
        """What `HuggingFaceStorageWriter(save_distributed=True)` leaves has no index."""
        found: dict[str, dict[tuple[int, ...], Lazy]] = {}
        for file in files:
            offsets = parse_json(SafetensorsFile(file).metadata["DCP_SHARDING_INFO"], file)
            for name, chunk in safetensors_in(file).items():
                found.setdefault(name, {})[tuple(offsets[name]["saved_offsets"])] = chunk
        for name, chunks in found.items():
            boxes = [box_at(starts, chunk.info.shape) for starts, chunk in chunks.items()]
            shape = [max(part.stop for part in axis) for axis in zip(*boxes, strict=True)]
            (dtype,) = {chunk.info.dtype for chunk in chunks.values()}
            info = claimed_tensor(name, shape, dtype, self._index)
            tree.add((name,), self._joined(name, info, chunks))
        self._notes.append(
            "Shapes are worked out from the shards: a lost last shard cannot be seen."
        )

    def _joined(self, name: str, info: TensorInfo, chunks: dict[tuple[int, ...], Lazy]) -> Lazy:
        pieces = [(box_at(at, c.info.shape), c) for at, c in chunks.items() if c.info.numel]
        boxes = [box for box, _ in pieces]
        if not (
            all(lies_inside(b, info.shape) for b in boxes) and cover_exactly(boxes, info.shape)
        ):
            raise CheckpointError(self._index, f"has chunks that do not make up {name!r}, {info}.")
        self._chunk_counts[name] = len(pieces)
        return tiled(info, pieces)

    def placement(self, name: str) -> str | None:
        count = self._chunk_counts.get(name, 1)
        return f"{count} chunks" if count > 1 else None


def _numbers(size: Any) -> tuple[int, ...]:
    numbers = tuple(size.args[0])
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError(f"{numbers} is not a size")
    return numbers


def _leaves(place: _Place, path: KeyPath, most_bytes: int) -> list[tuple[KeyPath, Any]]:
    if not place.extensions:
        return list(flatten(load_archive(*place[:3]), path))
    if place.extensions != ("stream.zstd/1",):
        raise CheckpointError(place.file, f"needs the unknown extension {place.extensions}.")
    packed = io.BytesIO(as_bytes(map_bytes(*place[:3])))
    with tempfile.NamedTemporaryFile(prefix=f"{place.file.name}.") as copy:
        try:
            copy.write(zstd.ZstdFile(packed).read(most_bytes))
        except (zstd.ZstdError, EOFError) as error:
            raise CheckpointError(place.file, f"is damaged at {place.offset}: {error}.") from None
        copy.flush()
        leaves = flatten(load_archive(Path(copy.name)), path)
        return [(at, Lazy.of(x.read()) if isinstance(x, Lazy) else x) for at, x in leaves]


def _chunk(info: TensorInfo, place: _Place) -> Lazy:
    def fetch(box: Box) -> torch.Tensor:
        if place.extensions:
            require_memory("a chunk", info, place.file)
        match _leaves(place, (), info.nbytes + 2**20):
            case [((), Lazy() as saved)] if saved.info == info:
                return saved.read(box)
        raise CheckpointError(place.file, f"does not hold {info} at byte {place.offset}.")

    return Lazy(info, fetch)


class DcpWriter(Writer):
    """Writes what one process would, which `dcp.load` reshards to any number of them."""

    def __init__(self, folder: Path, contents: Contents) -> None:
        super().__init__(folder, contents)
        self._spans: dict[str, tuple[int, int]] = {}

    def _write(self, name: str, tensor: torch.Tensor) -> None:
        # torch.save writes a view's whole storage.
        is_view = tensor.untyped_storage().nbytes() != tensor.nbytes
        self._append(name, tensor.clone() if is_view else tensor)

    def _append(self, name: str, item: Any) -> None:
        with (self.folder / _DATA_FILE).open("ab") as stream:
            start = stream.tell()
            torch.save(item, stream)
            self._spans[name] = (start, stream.tell() - start)

    def _finish(self) -> None:
        # Slow to import, and only writing needs them.
        from torch.distributed.checkpoint import metadata as dcp

        from isotrain.torch_internals import dcp_storage_info

        items: dict[str, Any] = {}
        storage: dict[dcp.MetadataIndex, Any] = {}
        paths: dict[str, KeyPath] = {}
        for name, info in self.contents.tensors.items():
            size, origin = torch.Size(info.shape), torch.Size([0] * len(info.shape))
            chunks = [dcp.ChunkStorageMetadata(origin, size)]
            items[name] = dcp.TensorStorageMetadata(dcp.TensorProperties(info.dtype), size, chunks)
            place = dcp_storage_info(_DATA_FILE, *self._spans[name])
            storage[dcp.MetadataIndex(name, origin, 0)] = place
            paths[name] = self.contents.paths.get(name, (name,))
        for key, value in self.contents.values.items():
            for path, leaf in flatten(value, self.contents.paths.get(key, (key,))):
                name = dotted(path)
                self._append(name, leaf)
                items[name], paths[name] = dcp.BytesStorageMetadata(), path
                storage[dcp.MetadataIndex(name)] = dcp_storage_info(_DATA_FILE, *self._spans[name])
        metadata = dcp.Metadata(items, paths, storage, dcp.StorageMeta(), version="1.0.0")
        (self.folder / METADATA_FILE).write_bytes(pickle.dumps(metadata, protocol=4))
        write_side_files(self.folder, self.contents.files)
