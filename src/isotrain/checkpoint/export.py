"""A model's weights on their way out: whole tensors, and Hugging Face folders."""

import functools
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from isotrain.checkpoint import adapters, pretrained, replicas
from isotrain.checkpoint.agreement import on_main, together
from isotrain.checkpoint.parts import tied_names, trained
from isotrain.checkpoint.provenance import Rewrite, dry_run, makings, stand_ins
from isotrain.errors import InputError
from isotrain.formats import files
from isotrain.formats.base import Contents, Export, TensorInfo
from isotrain.formats.huggingface import MAX_SHARD_BYTES, HuggingFaceWriter, stem_of
from isotrain.formats.raw import release_freed
from isotrain.formats.remote import RemotePath
from isotrain.formats.safetensors_file import in_file_order
from isotrain.formats.staging import begin_staging, move_in
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.sharded import Sharded
from isotrain.sharding.state import ModelState

_STAGING = ".saving-model"


@dataclass
class _Staging:
    """The main process writes into `folder`, but for the files that it has `sent` straight on."""

    destination: Path
    folder: Path
    sent: list[Path] = field(default_factory=list)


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
    folder = files.locate(directory)
    module, tensors = model.module, model.tensors()
    if drifted := replicas.differences(trained(model), mesh.host_world):
        raise replicas.drift_error(drifted, mesh.phase.step, ", so the model was not saved")
    with _staged(folder, mesh) as staging:
        # diffusers has no call that saves its adapters from given tensors.
        if adapters.has_adapters(module) and not pretrained.is_diffusers(module):
            _write_adapters(module, tensors, mesh, staging)
        else:
            _write_weights(module, tensors, mesh, staging, max_shard_bytes)


def describe_export(module: Any, tensors: Mapping[str, Tensor]) -> Export | None:
    """For a checkpoint, so that `ckpt convert` writes what `save_model` does, without the model."""
    try:
        if not (configs := _config_files(module, tensors)):
            return None
        if getattr(getattr(module, "active_peft_config", None), "is_prompt_learning", False):
            return Export({}, None)  # peft runs the prompt encoder to save it.
        return Export(configs, makings(*_rewriting(module, tensors)))
    except Exception:  # Whatever the model's library makes of a dry run, the run must be saved.
        return Export({}, None)


def _config_files(module: Any, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    if adapters.has_adapters(module):
        return adapters.config_files(module)
    return pretrained.config_files(module, tensors.values())


def _rewriting(module: Any, tensors: Mapping[str, Tensor]) -> tuple[Rewrite, Mapping[str, Tensor]]:
    """What turns tensors of the model into those of its library's files, and which it takes."""
    if adapters.has_adapters(module):
        return functools.partial(adapters.as_stored, module, adapters.active(module)), tensors
    if pretrained.is_pretrained(module):
        kept = pretrained.without_implied(module, tensors)
        return functools.partial(pretrained.as_stored, module), kept
    return dict, tensors


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor().detach() if isinstance(tensor, Sharded) else tensor.detach()


def _write_weights(
    module: Any, tensors: Mapping[str, Tensor], mesh: Mesh, staging: _Staging, max_shard_bytes: int
) -> None:
    rewrite, tensors = _rewriting(module, tensors)
    stored = dry_run(rewrite, tensors)
    by_sources: dict[tuple[str, ...], list[str]] = {}
    for name, (_, sources, _) in stored.items():
        by_sources.setdefault(sources, []).append(name)
    infos = {name: TensorInfo.of(stored[name][0]) for each in by_sources.values() for name in each}
    runs = itertools.groupby(in_file_order(infos), key=lambda name: stored[name][1])
    batches = [(sources, list(names)) for sources, names in runs]
    gathered = ({name: _whole(tensors[name]) for name in sources} for sources, _ in batches)

    def write() -> None:
        configs = _config_files(module, tensors)
        contents = Contents(infos, files={name: text.encode() for name, text in configs.items()})
        store = staging.destination if isinstance(staging.destination, RemotePath) else None
        writer = HuggingFaceWriter(staging.folder, contents, max_shard_bytes, store)
        staging.sent += writer.sent
        for (_, names), sources in zip(batches, gathered, strict=True):
            converted = rewrite(sources) if any(stored[name][2] for name in names) else {}
            for name in names:
                _, origin, computed = stored[name]
                writer.write(name, converted[name] if computed else sources[origin[0]])
                release_freed(infos[name].nbytes)
        writer.finish()
        if pretrained.is_pretrained(module) and module.is_remote_code():
            _write_code(module, staging.folder)

    def take_part() -> None:
        try:
            if mesh.job.rank == 0:
                write()
        finally:
            # After a failure too, or the other ranks would wait in a gather for ever.
            for _ in gathered:
                pass

    together(mesh.host_world, f"Saving the model in {staging.destination}", take_part)


def _write_code(module: Any, folder: Path) -> None:
    from transformers.dynamic_module_utils import custom_object_save

    custom_object_save(module, folder)
    custom_object_save(module.config, folder)


def _write_adapters(
    module: Any, tensors: Mapping[str, Tensor], mesh: Mesh, staging: _Staging
) -> None:
    doing, main = f"Saving the adapters in {staging.destination}", mesh.job.rank == 0
    names = together(mesh.host_world, doing, lambda: adapters.adapter_sources(module, tensors))[0]
    state = stand_ins(tensors) | {
        name: _whole(tensors[name]).to("cpu", copy=True) for name in names
    }

    # Every rank calls peft, which runs the prompt encoder if there is one.
    def write() -> None:
        with tempfile.TemporaryDirectory() as unused:
            target = str(staging.folder) if main else unused
            module.save_pretrained(target, is_main_process=main, state_dict=state)

    together(mesh.host_world, doing, write)


@contextmanager
def _staged(folder: Path, mesh: Mesh) -> Iterator[_Staging]:
    """The files move into `folder` on success."""
    doing = f"Saving the model in {folder}"

    def begin() -> Path:
        if folder.is_file():
            raise InputError(f"{folder} is a file. Give save_model a folder.")
        return begin_staging(folder / _STAGING)

    staging = _Staging(folder, on_main(mesh.host_world, doing, begin))
    try:
        yield staging
        on_main(mesh.host_world, doing, lambda: _publish(staging))
    except BaseException:
        if mesh.job.rank == 0:
            shutil.rmtree(staging.folder, ignore_errors=True)
        raise


def _publish(staging: _Staging) -> None:
    """Move the files in so that, at any moment, a reader finds one save's weights or none."""
    folder = staging.destination
    if (folder / "README.md").exists():
        for file in staging.folder.rglob("README.md"):
            file.unlink()
    stems = set(map(stem_of, [*staging.sent, *staging.folder.iterdir()])) - {None}
    withdrawn = [folder / f"{stem}.safetensors.index.json" for stem in stems if not staging.sent]
    new = {*staging.sent, *move_in(staging.folder, folder, withdrawn)}
    old = sorted(path for path in set(files.children(folder)) - new if stem_of(path) in stems)
    files.remove(path for path in old if "-of-" not in path.name)
    files.remove(path for path in old if "-of-" in path.name)
    files.sync(folder)
    shutil.rmtree(staging.folder, ignore_errors=True)
