"""`save_state` and `load_state` with Accelerate's habits: named folders, hooks, one caller."""

from __future__ import annotations

import contextlib
import io
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isotrain import pytree
from isotrain.accelerate.arguments import Location, ProjectConfiguration
from isotrain.accelerate.unsupported import unsupported
from isotrain.accelerate.weights import get_state_dict
from isotrain.engine import Engine
from isotrain.errors import InputError
from isotrain.formats import files
from isotrain.formats.native import folders
from isotrain.formats.native.manifest import MANIFEST_FILE, read_manifest
from isotrain.layout import Layout
from isotrain.rng import generators
from isotrain.runtime.mesh import Mesh
from isotrain.torch_internals import without_modes

_NUMBERED = re.compile(r"checkpoint_(\d+)")


def is_sharded(layout: Layout) -> bool:
    """Whether a run's state is split between processes."""
    return layout.model_ranks * layout.ep > 1 or bool(layout.zero and layout.processes > 1)


def refuse_each_node(project: ProjectConfiguration, mesh: Mesh, call: str) -> None:
    if project.save_on_each_node and mesh.job.local_size < mesh.job.size:
        raise unsupported(f"save_on_each_node in {call}", "Use a folder that hosts share.")


class Checkpoints:
    """Where the main process holds all state, it saves alone, and the others may stay away.

    Those that do come add their random state, as in Accelerate.
    """

    def __init__(self, project: ProjectConfiguration) -> None:
        self._project = project
        self.save_hooks: OrderedDict[int, Callable[..., None]] = OrderedDict()
        self.load_hooks: OrderedDict[int, Callable[..., None]] = OrderedDict()

    def save(self, engine: Engine, output_dir: Location | None) -> Path:
        mesh, alone = engine.mesh, not is_sharded(engine.layout)
        refuse_each_node(self._project, mesh, "save_state")
        if not alone:
            mesh.rollcall.meet(
                f"save_state, which needs every process since the layout '{engine.layout}' shards "
                "the state (do not put it under `if is_main_process`),"
            )
        folder = self._new_folder(engine, output_dir)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot save to {folder}: {error.strerror}.") from None
        with _covering(engine, self._run_save_hooks(engine, folder)), without_modes():
            if not alone or engine.is_main_process:
                engine.checkpointer.save_to(folder, engine.step, alone=alone)
            else:
                _save_generators(mesh, folder, engine.step)
        self._project.iteration += 1
        if self._project.automatic_checkpoint_naming and engine.is_main_process:
            self._prune(folder)
        return folder

    def load(self, engine: Engine, input_dir: Location | None) -> None:
        mesh = engine.mesh
        mesh.rollcall.meet("load_state")
        folder = self._saved_folder(input_dir)
        models = [state.module for state in engine.checkpointer.models]
        left = list(models)
        for hook in self.load_hooks.values():
            hook(left, str(folder))

        manifest = read_manifest(folder) if folders.is_checkpoint(folder) else None
        has_all = manifest and manifest.training and len(manifest.training.models) >= len(models)
        chosen = generators.all_generators(mesh.device)
        own = generators.get_states(chosen)
        differs = (
            mesh.host_world.broadcast_object(generators.fingerprint()) != generators.fingerprint()
        )
        with _covering(engine, models if has_all else left):
            engine.load_state(folder)
        if manifest and manifest.mesh and not is_sharded(Layout.parse(manifest.layout or "")):
            # Only the main process's generators are in there. A process with its own seed keeps it.
            saved = _saved_generators(mesh, folder, engine.step)
            if states := saved or (own if differs else None):
                generators.set_states(chosen, states)

    def _run_save_hooks(self, engine: Engine, folder: Path) -> list[nn.Module]:
        """The models to save. A hook that has saved a model itself removes its weights."""
        models = [state.module for state in engine.checkpointer.models]
        if not self.save_hooks:
            return models
        weights = [get_state_dict(engine, model) for model in models]
        left = list(weights)
        for hook in self.save_hooks.values():
            hook(list(models), left, str(folder))
        # A hook sees neither the other ranks' shards nor float32 master copies.
        if len(left) >= len(models) or is_sharded(engine.layout) or _has_masters(engine):
            return models
        return [m for m, own in zip(models, weights, strict=True) if any(own is w for w in left)]

    def _new_folder(self, engine: Engine, output_dir: Location | None) -> Path:
        if not self._project.automatic_checkpoint_naming:
            if output_dir is None:
                raise InputError("save_state needs a folder, or automatic_checkpoint_naming=True.")
            return files.locate(output_dir)
        folder = self._root() / f"checkpoint_{self._project.iteration}"
        if engine.is_main_process and _is_finished(folder):
            raise InputError(
                f"{folder} exists. Resume with load_state(), or set ProjectConfiguration's "
                "iteration past the newest checkpoint."
            )
        return folder

    def _saved_folder(self, input_dir: Location | None) -> Path:
        automatic = self._project.automatic_checkpoint_naming
        if input_dir is not None:
            folder = files.locate(input_dir)
        elif not automatic:
            raise InputError("load_state needs a folder, or automatic_checkpoint_naming=True.")
        elif found := self._numbered():
            folder = next(filter(_is_finished, reversed(found)), found[-1])
        else:
            raise InputError(f"There is no checkpoint in {self._root()}.")
        if not folder.is_dir():
            raise InputError(f"Cannot load {folder}: there is no such folder.")
        if automatic and folder.parent == self._root() and _NUMBERED.fullmatch(folder.name):
            self._project.iteration = _number(folder) + 1
        return folder

    def _root(self) -> Path:
        if self._project.project_dir is None:
            raise InputError("automatic_checkpoint_naming needs a project_dir.")
        return files.locate(self._project.project_dir) / "checkpoints"

    def _numbered(self) -> list[Path]:
        found = self._root().glob("checkpoint_*")
        return sorted((path for path in found if _NUMBERED.fullmatch(path.name)), key=_number)

    def _prune(self, newest: Path) -> None:
        """Only once the new checkpoint is whole, so that a crash never leaves none."""
        if limit := self._project.total_limit:
            earlier = [path for path in self._numbered() if _number(path) <= _number(newest)]
            for path in earlier[:-limit]:
                files.remove([path])


def _is_finished(folder: Path) -> bool:
    """A save that was killed leaves its folder, and perhaps data, but no manifest."""
    return (folder / MANIFEST_FILE).is_file()


def _number(folder: Path) -> int:
    return int(folder.name.removeprefix("checkpoint_"))


def _has_masters(engine: Engine) -> bool:
    return engine.precision.weights == "half"


@contextlib.contextmanager
def _covering(engine: Engine, modules: list[nn.Module]) -> Iterator[None]:
    """Leave the other models out. Their trained parameters are still saved, with the optimizer."""
    states = engine.checkpointer.models
    everything = list(states)
    states[:] = [state for state in everything if state.module in modules]
    try:
        yield
    finally:
        states[:] = everything


def _generators_file(mesh: Mesh, folder: Path) -> Path:
    return folder / f"random_states_{mesh.data.index}.pt"


def _save_generators(mesh: Mesh, folder: Path, step: int) -> None:
    """With tensors in place of arrays, so that loading needs to run no code."""
    states = generators.get_states(generators.all_generators(mesh.device))
    states = pytree.map_leaves(
        lambda v: torch.tensor(v) if isinstance(v, np.ndarray) else v, states
    )
    torch.save({"step": step, "states": states}, data := io.BytesIO())
    file = _generators_file(mesh, folder)
    files.replace_file(file, data.getvalue(), file.with_suffix(".saving"))


def _saved_generators(mesh: Mesh, folder: Path, step: int) -> list[Any] | None:
    if not (file := _generators_file(mesh, folder)).is_file():
        return None
    saved = torch.load(io.BytesIO(file.read_bytes()), weights_only=True)
    if saved["step"] != step or len(saved["states"]) != len(generators.all_generators(mesh.device)):
        return None
    states: list[Any] = pytree.map_tensors(Tensor.numpy, saved["states"])
    return states
