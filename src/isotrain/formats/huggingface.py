"""Hugging Face model folders: safetensors, in one file or in shards with an index."""

import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from isotrain.formats.base import CheckpointError, Contents, TensorInfo, Writer
from isotrain.formats.files import NewFile
from isotrain.formats.raw import as_bytes
from isotrain.formats.safetensors_file import SafetensorsFile, encode_header, in_file_order
from isotrain.formats.side_files import find_side_files, json_bytes, write_side_files
from isotrain.formats.tree import Lazy, Tree, TreeReader
from isotrain.formats.untrusted import inside, read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MAX_SHARD_BYTES = 5 * 10**9


def find_weights(folder: Path) -> Path | None:
    """The file or index that holds a folder's model, in transformers' order of preference."""
    for name in (SINGLE_FILE, INDEX_FILE):
        if (folder / name).exists() or (folder / name).is_symlink():
            return folder / name
    # diffusers and peft have their own names.
    for pattern in ("[!.]*.safetensors.index.json", "[!.]*.safetensors"):
        found = list(folder.glob(pattern))
        if len(found) == 1 and "-of-" not in found[0].name:
            return found[0]
    return None


def safetensors_in(path: Path) -> dict[str, Lazy]:
    file = SafetensorsFile(path)
    return {name: Lazy(info, partial(file.read, name)) for name, info in file.tensors.items()}


def read_shards(index: Path, open_shard: Callable[[Path], dict[str, Lazy]]) -> dict[str, Lazy]:
    """The tensors of the shards that `index` names."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(index, "has no weight_map.")
    shards: dict[Path, dict[str, Lazy]] = {}
    tensors = {}
    for name, relative in weight_map.items():
        path = inside(index.parent, relative, index)
        if path not in shards:
            shards[path] = open_shard(path)
        if name not in shards[path]:
            raise CheckpointError(path, f"lacks {name!r}, which {index.name} places there.")
        tensors[name] = shards[path][name]
    for path, shard in shards.items():
        if unlisted := shard.keys() - tensors.keys():
            raise CheckpointError(index, f"omits {min(unlisted)!r}, which {path.name} holds.")
    return tensors


class HuggingFaceReader(TreeReader):
    """`path` is a safetensors file or an index of them."""

    format = "hf"

    def __init__(self, path: Path) -> None:
        is_index = path.suffix == ".json"
        tensors = read_shards(path, safetensors_in) if is_index else safetensors_in(path)
        super().__init__(path, Tree(tensors, files=find_side_files(path.parent)))


class HuggingFaceWriter(Writer):
    """Writes every tensor of `contents`, and its side files, as `save_pretrained` lays them out.

    With `store`, the weights go straight there. Shards then leave those of an older save alone.
    """

    def __init__(
        self,
        folder: Path,
        contents: Contents,
        max_shard_bytes: int = MAX_SHARD_BYTES,
        store: Path | None = None,
    ) -> None:
        super().__init__(folder, contents, in_file_order(contents.tensors))
        shards: list[dict[str, TensorInfo]] = [{}]
        filled = 0
        for name in self.order:
            info = contents.tensors[name]
            if shards[-1] and filled + info.nbytes > max_shard_bytes:
                shards.append({})
                filled = 0
            shards[-1][name] = info
            filled += info.nbytes
        self._sharded = len(shards) > 1
        suffix = f"-of-{len(shards):05}"
        if store is not None and any(store.glob(f"model-*{suffix}.safetensors")):
            suffix += f"-{secrets.token_hex(4)}"
        names = [f"model-{n + 1:05}{suffix}.safetensors" for n in range(len(shards))]
        paths = [(store or folder) / name for name in (names if self._sharded else [SINGLE_FILE])]
        self.sent = paths if store else []
        self._files = list(zip(paths, map(encode_header, shards), shards, strict=True))
        self._unopened = iter(self._files)
        self._open_next()

    def _open_next(self) -> None:
        path, header, self._shard = next(self._unopened)
        self._file = NewFile(path, len(header) + sum(info.nbytes for info in self._shard.values()))
        self._file.write(header)

    def _write(self, name: str, tensor: torch.Tensor) -> None:
        if name not in self._shard:
            self._file.close(durably=False)
            self._open_next()
        self._file.write(as_bytes(tensor))

    def _finish(self) -> None:
        write_side_files(self.folder, self.contents.files)
        self._file.close(durably=False)
        if self._sharded:
            infos = self.contents.tensors.values()
            index = {
                "metadata": {
                    "total_parameters": sum(info.numel for info in infos),
                    "total_size": sum(info.nbytes for info in infos),
                },
                "weight_map": {name: path.name for path, _, shard in self._files for name in shard},
            }
            (self.folder / INDEX_FILE).write_bytes(json_bytes(index))
