"""Hugging Face model folders: safetensors, in one file or in shards with an index."""

import math
import re
import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from isotrain.formats.base import CheckpointError, Contents, TensorInfo, Writer
from isotrain.formats.files import NewFile
from isotrain.formats.raw import as_bytes
from isotrain.formats.safetensors_file import SafetensorsFile, encode_header, in_file_order
from isotrain.formats.side_files import find_side_files, json_bytes, side_bytes, write_side_files
from isotrain.formats.tree import Lazy, Tree, TreeReader
from isotrain.formats.untrusted import inside, read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MAX_SHARD_BYTES = 5 * 10**9
ADAPTER_CONFIG = "adapter_config.json"
# diffusers keeps an adapter's config in the header of its weights. In between it is this file.
LORA_CONFIG, _LORA_KEY = "lora_adapter_config.json", "lora_adapter_metadata"
_ADAPTER_STEMS = ("adapter_model", "pytorch_lora_weights")
_WEIGHTS = re.compile(
    rf"(model|diffusion_pytorch_model|{'|'.join(_ADAPTER_STEMS)})"
    r"(-\d+-of-\d+(-[0-9a-f]{8})?)?\.safetensors(\.index\.json)?"
)


def stem_of(file: Path) -> str | None:
    """For a file of weights or their index, the start of its name, which tells the library."""
    return match[1] if (match := _WEIGHTS.fullmatch(file.name)) else None


def is_adapter(contents: Contents) -> bool:
    return _stem(contents) in _ADAPTER_STEMS


def _stem(contents: Contents) -> str:
    """Each library looks for its weights under a name of its own."""
    if LORA_CONFIG in contents.files:
        return "pytorch_lora_weights"
    of_peft = (name.startswith(("base_model.", "prompt_embeddings")) for name in contents.tensors)
    if ADAPTER_CONFIG in contents.files and any(of_peft):
        return "adapter_model"
    of_diffusers = b'"_diffusers_version"' in side_bytes(contents.files, "config.json")
    return "diffusion_pytorch_model" if of_diffusers else "model"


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
        files = find_side_files(path.parent)
        metadata = None if is_index else SafetensorsFile(path).metadata
        if isinstance(metadata, dict) and isinstance(config := metadata.get(_LORA_KEY), str):
            files[LORA_CONFIG] = config.encode(errors="replace")
        super().__init__(path, Tree(tensors, files=files))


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
        self._stem, filled = _stem(contents), 0
        limit = math.inf if is_adapter(contents) else max_shard_bytes  # peft reads no shards.
        for name in self.order:
            info = contents.tensors[name]
            if shards[-1] and filled + info.nbytes > limit:
                shards.append({})
                filled = 0
            shards[-1][name] = info
            filled += info.nbytes
        self._sharded = len(shards) > 1
        suffix = f"-of-{len(shards):05}"
        if store is not None and any(store.glob(f"{self._stem}-*{suffix}.safetensors")):
            suffix += f"-{secrets.token_hex(4)}"
        numbers = [f"-{n + 1:05}{suffix}" for n in range(len(shards))] if self._sharded else [""]
        paths = [(store or folder) / f"{self._stem}{number}.safetensors" for number in numbers]
        self.sent = paths if store else []
        config = side_bytes(contents.files, LORA_CONFIG).decode(errors="replace")
        headers = [encode_header(shard, {_LORA_KEY: config} if config else {}) for shard in shards]
        self._files = list(zip(paths, headers, shards, strict=True))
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
        files = self.contents.files
        write_side_files(self.folder, {name: files[name] for name in files.keys() - {LORA_CONFIG}})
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
            (self.folder / f"{self._stem}.safetensors.index.json").write_bytes(json_bytes(index))
