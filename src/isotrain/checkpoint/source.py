"""Finding the checkpoint that a load means, and making sure that it is whole."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from isotrain.checkpoint.agreement import listing, on_each, on_main
from isotrain.checkpoint.parts import ReadInto, fill
from isotrain.errors import InputError
from isotrain.formats import CheckpointError, NoCheckpoint, open_checkpoint
from isotrain.formats.boxes import Box
from isotrain.formats.native import folders
from isotrain.formats.native.manifest import MANIFEST_FILE, Manifest, read_manifest
from isotrain.formats.native.pieces import open_data
from isotrain.formats.native.values import decode, encode
from isotrain.formats.native.writer import describe
from isotrain.runtime.group import Group
from isotrain.sharding.sharded import Sharded

T = TypeVar("T")


@dataclass(frozen=True)
class Source:
    """A whole checkpoint, of any format, in the terms of the native one."""

    path: Path
    manifest: Manifest
    read_into: ReadInto
    notes: tuple[str, ...] = ()
    # Downloads and checks what will be read, where that is not done yet.
    fetch: Callable[[Iterable[tuple[str, Box]]], None] = lambda boxes: None

    @property
    def converted(self) -> bool:
        """Whether another program wrote it, so that it may lack things."""
        return self.manifest.mesh is None

    def fill(self, name: str, tensor: Tensor) -> None:
        fill(tensor, self.read_into, name)

    def value(self, tree: Any, device: torch.device, sharded: dict[str, Sharded]) -> Any:
        """A stored value with its tensors: spread like those in `sharded`, or else whole."""

        def fetch(name: str, on_accelerator: bool) -> Tensor:
            info, like = self.manifest.tensors[name].info, sharded.get(name)
            tensor: Tensor
            if like is not None and like.spec.shape == info.shape:
                tensor = Sharded(torch.empty_like(like.local, dtype=info.dtype), like.spec)
            else:
                place = device if on_accelerator else "cpu"
                tensor = torch.empty(info.shape, dtype=info.dtype, device=place)
            self.fill(name, tensor)
            return tensor

        try:
            return decode(tree, fetch)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise CheckpointError(self.path, f"holds a bad value: {error!r}") from None


def sharded_tensors(name: str, state: Any) -> dict[str, Sharded]:
    """The sharded tensors in an object's state, by the names that a save would give them."""
    found: dict[str, Sharded] = {}

    def keep(place: str, tensor: Tensor) -> str:
        if isinstance(tensor, Sharded):
            found[place] = tensor
        return place

    encode(state, name, keep)
    return found


@dataclass(frozen=True)
class Found(Generic[T]):
    opened: T | None
    is_root: bool
    damaged: dict[Path, CheckpointError]


def find(path: Path, group: Group, begin: Callable[[Source], T]) -> Found[T]:
    """`begin` of the checkpoint at `path`, or of the newest whole one under it, if there ever was.

    `begin` changes nothing, and may be the first to see damage.
    """

    def attempt(opener: Callable[[Path, Group], Source], folder: Path) -> T:
        source = on_each(group, f"Loading {folder}", lambda: opener(folder, group))
        return on_each(group, f"Loading {folder}", lambda: begin(source))

    kind, steps = on_main(group, f"Loading {path}", lambda: _survey(path))
    if kind != "root":
        return Found(attempt(_open_native if kind == "native" else _open_foreign, path), False, {})
    damaged: dict[Path, CheckpointError] = {}
    for folder in steps:
        try:
            return Found(attempt(_open_native, folder), True, damaged)
        except CheckpointError as error:
            damaged[folder] = error
    if damaged:
        raise CheckpointError(
            path,
            "has checkpoints, but none is whole."
            + listing("damaged", map(str, damaged.values()))
            + "\nRestore one from a copy, or move them away to start afresh.",
        )
    return Found(None, True, {})


def _survey(path: Path) -> tuple[str, list[Path]]:
    if folders.is_checkpoint(path):
        return "native", []
    if (steps := folders.steps_in(path)) or not path.exists():
        return "root", steps
    try:
        if open_checkpoint(path).contents.training is not None:
            return "foreign", []
    except NoCheckpoint:
        if path.is_file():
            raise
    if path.is_file():
        raise InputError(f"{path} holds only weights. Use load_weights, not load_state.")
    return ("native" if folders.step_of(path) is not None else "root"), []


def _open_native(folder: Path, group: Group) -> Source:
    manifest = read_manifest(folder)
    if manifest.training is None:
        raise InputError(
            f"{folder / MANIFEST_FILE} describes only weights. Use load_weights, not load_state."
        )
    data = open_data(folder, manifest)
    data.check_share(group.index, group.size)
    return Source(folder, manifest, data.read_into, fetch=data.fetch)


def _open_foreign(path: Path, group: Group) -> Source:
    reader = open_checkpoint(path)
    if group.index == 0 and (problems := reader.check()):
        raise CheckpointError(path, "is damaged." + listing("problems", problems))
    return Source(path, describe(reader.contents), reader.read_into, tuple(reader.notes))
