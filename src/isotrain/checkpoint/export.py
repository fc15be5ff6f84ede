"""A model's weights on their way out: whole tensors, and Hugging Face folders."""

import functools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from isotrain.checkpoint import adapters, pretrained
from isotrain.checkpoint.agreement import on_main, together
from isotrain.checkpoint.parts import tied_names
from isotrain.checkpoint.provenance import Rewrite, dry_run, stand_ins
from isotrain.errors import InputError
from isotrain.formats.base import Contents, TensorInfo
from isotrain.formats.huggingface import (
    INDEX_FILE,
    MAX_SHARD_BYTES,
    SINGLE_FILE,
    HuggingFaceWriter,
)
from isotrain.formats.staging import local_path, sync
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.sharded import Sharded
from isotrain.sharding.state import ModelState

_STAGING = ".saving-model"
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")


def whole_state_dict(model: ModelState, mesh: Mesh) -> dict[str, Tensor]:
    """Copies of the whole weights and buffers on the main process's CPU; empty on the others."""
    mesh.rollcall.meet("get_state_dict")
    tensors = model.tensors()
    copies: dict[str, Tensor] = {}
    for names in tied_names(tensors):
        tensor = tensors[names[0]]
        whole = _whole(tensor) if isinstance(tensor, Tensor) else tensor
        if mesh.job.rank == 0:
            copy = whole.to("cpu", copy=True) if isinstance(whole, Tensor) else whole
            copies |= dict.fromkeys(names, copy)
    return {name: copies[name] for name in tensors if name in copies}


def save_model(
    model: ModelState,
    mesh: Mesh,
    directory: str | os.PathLike[str],
    max_shard_bytes: int = MAX_SHARD_BYTES,
) -> None:
    """Write what `save_pretrained` would, gathering one tensor at a time. Other files stay."""
    mesh.rollcall.meet("save_model")
    folder = local_path(directory)
    module, tensors = model.module, model.tensors()
    with _staged(folder, mesh) as staging:
        if adapters.has_adapters(module):
            _write_adapters(module, tensors, mesh, staging)
        else:
            _write_weights(module, tensors, mesh, staging, max_shard_bytes)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor().detach() if isinstance(tensor, Sharded) else tensor.detach()


def _write_weights(
    module: Any, tensors: Mapping[str, Tensor], mesh: Mesh, folder: Path, max_shard_bytes: int
) -> None:
    rewrite: Rewrite = dict
    if pretrained.is_pretrained(module):
        tensors = pretrained.without_implied(module, tensors)
        rewrite = functools.partial(pretrained.as_stored, module)
    stored = dry_run(rewrite, tensors)
    batches: dict[tuple[str, ...], list[str]] = {}
    for name, (_, sources, _) in stored.items():
        batches.setdefault(sources, []).append(name)
    infos = {name: TensorInfo.of(stored[name][0]) for names in batches.values() for name in names}
    gathered = ({name: _whole(tensors[name]) for name in sources} for sources in batches)

    def write() -> None:
        configs = pretrained.config_files(module, tensors.values())
        contents = Contents(infos, files={name: text.encode() for name, text in configs.items()})
        writer = HuggingFaceWriter(folder, contents, max_shard_bytes)
        for names, sources in zip(batches.values(), gathered, strict=True):
            converted = rewrite(sources) if any(stored[name][2] for name in names) else {}
            for name in names:
                _, origin, computed = stored[name]
                writer.write(name, converted[name] if computed else sources[origin[0]])
        writer.finish()
        if pretrained.is_pretrained(module) and module.is_remote_code():
            _write_code(module, folder)

    def take_part() -> None:
        try:
            if mesh.job.rank == 0:
                write()
        finally:
            # After a failure too, or the other ranks would wait in a gather for ever.
            for _ in gathered:
                pass

    together(mesh.host_world, f"Saving the model in {folder.parent}", take_part)


def _write_code(module: Any, folder: Path) -> None:
    from transformers.dynamic_module_utils import custom_object_save

    custom_object_save(module, folder)
    custom_object_save(module.config, folder)


def _write_adapters(module: Any, tensors: Mapping[str, Tensor], mesh: Mesh, folder: Path) -> None:
    doing, main = f"Saving the adapters in {folder.parent}", mesh.job.rank == 0
    names = together(mesh.host_world, doing, lambda: adapters.adapter_sources(module, tensors))[0]
    state = stand_ins(tensors) | {
        name: _whole(tensors[name]).to("cpu", copy=True) for name in names
    }

    # Every rank calls peft, which runs the prompt encoder if there is one.
    def write() -> None:
        with tempfile.TemporaryDirectory() as unused:
            target = str(folder) if main else unused
            module.save_pretrained(target, is_main_process=main, state_dict=state)

    together(mesh.host_world, doing, write)


@contextmanager
def _staged(folder: Path, mesh: Mesh) -> Iterator[Path]:
    """Yields a hidden folder of the main process, whose files move into `folder` on success."""
    staging, doing = folder / _STAGING, f"Saving the model in {folder}"

    def begin() -> None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. Give save_model a folder.")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)

    def publish() -> None:
        try:
            _publish(staging, folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    on_main(mesh.host_world, doing, begin)
    try:
        yield staging
    except BaseException:
        if mesh.job.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)
        raise
    on_main(mesh.host_world, doing, publish)


def _publish(staging: Path, folder: Path) -> None:
    """Move the files in so that, at any moment, a reader finds one save's weights or none."""
    files = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
    if (folder / "README.md").exists():
        files = [file for file in files if file.name != "README.md"]
    for file in files:
        sync(staging / file)
    names = {str(file) for file in files}
    has_weights = not names.isdisjoint((SINGLE_FILE, INDEX_FILE))
    if has_weights:
        (folder / INDEX_FILE).unlink(missing_ok=True)
    for file in sorted(files, key=lambda file: file.name in (SINGLE_FILE, INDEX_FILE)):
        (folder / file).parent.mkdir(exist_ok=True)
        (staging / file).replace(folder / file)
    for path in folder.iterdir() if has_weights else ():
        if path.name not in names and (path.name == SINGLE_FILE or _SHARD.fullmatch(path.name)):
            path.unlink()
    sync(folder)
