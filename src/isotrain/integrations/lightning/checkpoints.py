"""Lightning's checkpoints: one ordinary file, or a folder in which each rank writes its part."""

import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isotrain import pytree
from isotrain.checkpoint.agreement import on_main
from isotrain.engine import Engine
from isotrain.formats import files
from isotrain.formats.native import folders, values
from isotrain.formats.native.manifest import read_manifest
from isotrain.formats.remote import RemotePath
from isotrain.integrations.lightning.loader import has_read_epoch
from isotrain.sharding.wrapper import Wrapper
from isotrain.torch_internals import without_modes

Checkpoint = dict[str, Any]
_OURS, _LOADERS = "isotrain", "combined_loader"


def with_own_state(checkpoint: Checkpoint, engine: Engine) -> Checkpoint:
    """The generators and the loaders' positions, in a form that Lightning alone passes over."""
    own = {name: item.state_dict() for name, item in engine.checkpointer.small_objects().items()}
    own[_LOADERS] = _of_fit_loop(checkpoint).pop(_LOADERS, [])
    tensors: dict[str, Tensor] = {}

    def keep(place: str, tensor: Tensor) -> str:
        tensors[place] = tensor
        return place

    return checkpoint | {_OURS: (values.encode(own, _OURS, keep), tensors)}


def restore_own_state(checkpoint: Checkpoint, engine: Engine, fit_loop: Any) -> None:
    if _OURS in checkpoint:
        tree, tensors = checkpoint[_OURS]
        own = values.decode(tree, lambda name, _: tensors[name])
        for name, item in engine.checkpointer.small_objects().items():
            if name in own:
                item.load_state_dict(own[name])
        _reopen_loaders(fit_loop, own[_LOADERS])


def _reopen_loaders(loop: Any, states: list[Any]) -> None:
    """Lightning drops the states between two epochs, or if it has already counted the batches."""
    loop._combined_loader, loop._combined_loader_states_to_load = None, states
    was_restarting, loop._restarting = loop._restarting, True
    loop.setup_data()
    loop._restarting = was_restarting
    epochs = loop.epoch_progress.current
    if has_read_epoch(loop) and epochs.ready == epochs.processed:
        # Under `max_steps`, it would add a batch to the epoch that has ended.
        loop._restarting = loop.epoch_loop.restarting = False


def _of_fit_loop(checkpoint: Checkpoint) -> dict[str, Any]:
    state: dict[str, Any] = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
    return state


def gathered(checkpoint: Checkpoint, engine: Engine) -> Checkpoint:
    """With whole tensors on the main process's host, gathered one at a time."""

    def whole(tensor: Tensor) -> Tensor | None:
        full = engine.gather(tensor.full_tensor() if isinstance(tensor, Wrapper) else tensor)
        return full.cpu() if engine.is_main_process else None

    # Hyperparameters may be of any class, and hold no shard.
    return checkpoint | {
        key: pytree.map_tensors(whole, part)
        for key, part in checkpoint.items()
        if key != _OURS and pytree.tensors(part)
    }


def save_file(
    checkpoint: Checkpoint, path: Path, engine: Engine, write: Callable[[Checkpoint, Path], None]
) -> None:
    def save() -> None:
        if not isinstance(path, RemotePath):
            write(whole, path)
            return
        with tempfile.TemporaryDirectory(prefix="isotrain-") as folder:
            write(whole, local := Path(folder, path.name))
            files.copy_file(local, path)

    whole = gathered(checkpoint, engine)
    on_main(engine.mesh.host_world, f"Saving {path}", save)


def save_folder(
    checkpoint: Checkpoint, folder: Path, engine: Engine, module: Any, optimizers: list[Any]
) -> None:
    """Lightning's own part is named by its step, so the Engine's one commit covers both."""
    step, group, doing = checkpoint["global_step"], engine.mesh.host_world, f"Saving {folder}"
    rest = gathered(checkpoint | {"state_dict": {}, "optimizer_states": []}, engine)
    file = _lightnings_part(folder, step)

    def begin() -> None:
        files.make_folder(folder)
        torch.save(rest, data := io.BytesIO())
        files.replace_file(file, data.getvalue(), file.with_suffix(".saving"))

    on_main(group, doing, begin)
    covered = optimizers if "optimizer_states" in checkpoint else []
    with without_modes(), engine.checkpointer.covering([module], covered):
        engine.checkpointer.save_to(folder, step)
    on_main(group, doing, lambda: files.remove({*folder.glob("lightning-*.pt")} - {file}))


def read(path: Path) -> Checkpoint:
    """A file in a store, or Lightning's own part of a folder."""
    if path.is_dir():
        training = read_manifest(path).training
        path = _lightnings_part(path, training and training.step)
    with path.open("rb") as stream:
        checkpoint: Checkpoint = torch.load(stream, "cpu", weights_only=True)
    return checkpoint


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        folders.delete(path)
    files.remove([path])


def _lightnings_part(folder: Path, step: object) -> Path:
    return folder / f"lightning-{step}.pt"
