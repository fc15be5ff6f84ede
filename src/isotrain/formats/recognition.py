"""Which format a path holds."""

import atexit
import os
import re
import shutil
import tempfile
from pathlib import Path

from isotrain.errors import InputError
from isotrain.formats import accelerate, dcp, hub, huggingface, native, pytorch
from isotrain.formats.base import CheckpointError, NoCheckpoint, Reader
from isotrain.formats.files import copy_file, files_under, locate
from isotrain.formats.mlc.cache import INDEX_FILES
from isotrain.formats.mlc.reader import MlcReader
from isotrain.formats.native.manifest import MANIFEST_FILE
from isotrain.formats.orbax import metadata as orbax
from isotrain.formats.orbax.reader import OrbaxReader, ShardingReader
from isotrain.formats.remote import RemotePath
from isotrain.formats.untrusted import file_size, read_json

_KNOWN = "isotrain, Hugging Face, Orbax, MLC, DCP, Accelerate and torch.save"


def open_checkpoint(path: str | os.PathLike[str]) -> Reader:
    """Opens a folder, a single file, a URL, or a Hub name such as `owner/model[@revision]`.

    Raises `CheckpointError` for a damaged checkpoint, and `NoCheckpoint` for none.
    """
    location = locate(path)
    try:
        if not location.exists():
            if isinstance(location, RemotePath) or not hub.is_hub_name(os.fspath(path)):
                hint = "" if "/" in os.fspath(path) else " A Hub name has the form owner/name."
                raise NoCheckpoint(location, f"does not exist.{hint}")
            location = hub.download(os.fspath(path))
        reader = _open_folder(location) if location.is_dir() else _open_file(location)
    except OSError as error:
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror}.") from None
    if reader is None:
        raise NoCheckpoint(location, f"is not a checkpoint in a known format: {_KNOWN}.")
    return reader


def _open_folder(folder: Path) -> Reader | None:
    if native.is_native(folder):
        return native.NativeReader(folder)
    if accelerate.is_accelerate(folder):
        return accelerate.AccelerateReader(folder)
    if dcp.is_dcp(folder):
        return dcp.DcpReader(folder)
    if (folder / orbax.TREE_FILE).exists():
        return _open_orbax(folder)
    named = (folder / name for name in (*INDEX_FILES, *pytorch.FILE_NAMES))
    if file := huggingface.find_weights(folder) or next((f for f in named if f.exists()), None):
        return _open_file(file)
    if (folder / orbax.SHARDING_FILE).exists() and not (folder / orbax.STEP_FILE).exists():
        return ShardingReader(folder / orbax.SHARDING_FILE)
    if orbax.is_orbax(folder):
        return _open_orbax(folder)
    for pattern, index in (
        ("model-*-of-*.safetensors", huggingface.INDEX_FILE),
        ("params_shard_*.bin", INDEX_FILES[0]),
    ):
        if any(folder.glob(pattern)):
            raise CheckpointError(folder / index, "is missing, and the shards mean nothing alone.")
    # Accelerate numbers its saves within a folder of them.
    saves = {
        int(match[1]): child
        for child in folder.iterdir()
        if (match := re.fullmatch(r"checkpoint_([0-9]+)", child.name))
        and accelerate.is_accelerate(child)
    }
    return accelerate.AccelerateReader(saves[max(saves)]) if saves else None


def _open_orbax(folder: Path) -> Reader:
    """tensorstore reads its arrays, and has no use for our client: a store's are copied here."""
    if not isinstance(folder, RemotePath):
        return OrbaxReader(folder)
    if steps := orbax.finished_steps(folder):
        folder = steps[max(steps)]
    copy = Path(tempfile.mkdtemp(prefix="isotrain-")) / folder.name
    try:
        for file in files_under(folder):
            (target := copy / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            copy_file(file, target)
        reader = OrbaxReader(copy)
    except BaseException:
        shutil.rmtree(copy.parent)
        raise
    atexit.register(shutil.rmtree, copy.parent, ignore_errors=True)
    reader.path = folder
    return reader


def _open_file(file: Path) -> Reader | None:
    file_size(file)
    if file.name == MANIFEST_FILE:
        return native.NativeReader(file.parent)
    if file.name.endswith((".safetensors", ".safetensors.index.json")):
        return huggingface.HuggingFaceReader(file)
    if file.name == orbax.SHARDING_FILE:
        whole = file.with_name(orbax.TREE_FILE).exists()
        return _open_orbax(file.parent) if whole else ShardingReader(file)
    if file.name in (orbax.TREE_FILE, dcp.METADATA_FILE):
        return _open_folder(file.parent)
    if file.name.endswith((".bin.index.json", ".bin", ".pt", ".pth", ".ckpt")):
        return pytorch.PyTorchReader(file)
    if file.name in INDEX_FILES or (file.suffix == ".json" and "records" in read_json(file)):
        return MlcReader(file)
    return None
