"""How checkpoints appear and go. No folder is renamed: a checkpoint exists while its manifest does.

A marker lies in a folder while it is being filled or emptied. It tells what a kill has left from a
checkpoint that has lost its manifest.
"""

import re
import secrets
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotrain.errors import InputError, IsotrainError
from isotrain.formats import files
from isotrain.formats.base import CheckpointError
from isotrain.formats.native.manifest import MANIFEST_FILE, Manifest, encode_manifest, read_manifest
from isotrain.formats.remote import RemotePath
from isotrain.formats.stores import StoreError

MARKER = ".unfinished"

_PENDING = f".{MANIFEST_FILE}.saving"
_STEP = re.compile(r"step-([0-9]{8,})")
_DATA = re.compile(r"rank-[0-9]+-[0-9a-f]{8}\.safetensors")
# Release 0.1 filled and emptied folders under these names.
_HIDDEN = re.compile(r"\.step-[0-9]{8,}\.[0-9a-f]{8}\.(saving|deleting)")
_SIGNATURE = re.compile(rb'"format"\s*:\s*"isotrain"')


def step_folder(root: Path, step: int) -> Path:
    return root / f"step-{step:08}"


def step_of(folder: Path) -> int | None:
    match = _STEP.fullmatch(folder.name)
    return int(match[1]) if match else None


def steps_in(root: Path, after: int = -1) -> list[Path]:
    """The checkpoints of a root, whole or damaged, newest first."""
    return [path for path in _step_folders(root, after) if not _is_unfinished(_names(path))]


def is_checkpoint(folder: Path) -> bool:
    """Whether `folder` is, or before some damage was, one checkpoint."""
    names = _names(folder)
    if _is_unfinished(names):
        return False
    return any(map(_DATA.fullmatch, names)) or (MANIFEST_FILE in names and _has_manifest(folder))


def is_native(path: Path) -> bool:
    """Whether `path` is a checkpoint or a root of them."""
    return is_checkpoint(path) or any(map(is_checkpoint, _step_folders(path)))


def data_file(folder: Path, rank: int, token: str) -> Path:
    return folder / f"rank-{rank:05}-{token}.safetensors"


@dataclass(frozen=True)
class Draft:
    """A save under way. Its data goes beside any older data, under names with a new `token`."""

    folder: Path
    token: str
    # In a store, the manifest that the commit may replace.
    condition: Any

    @classmethod
    def begin(cls, folder: Path) -> "Draft":
        """One process calls it."""
        manifest = folder / MANIFEST_FILE
        files.make_folder(folder)
        if manifest.is_file() and not is_checkpoint(folder):
            raise InputError(
                f"{manifest} is not isotrain's and would be overwritten. Save to another folder."
            )
        _mark(folder)
        condition = None
        if isinstance(manifest, RemotePath):
            condition = manifest.bucket.version(manifest.key)
        return cls(folder, secrets.token_hex(4), condition)

    def data_file(self, rank: int) -> Path:
        return data_file(self.folder, rank, self.token)

    def prepare(self, manifest: Manifest) -> bytes:
        """The bytes to commit. The data files have been synced."""
        if unseen := sorted({file.name for file in manifest.files} - _names(self.folder)):
            raise IsotrainError(
                f"The main process cannot see {self.folder / unseen[0]}, which another rank wrote. "
                "Save to a folder that all hosts share, or to an object store."
            )
        return encode_manifest(manifest)

    def commit(self, manifest: bytes) -> None:
        """Make the checkpoint visible."""
        target = self.folder / MANIFEST_FILE
        if isinstance(target, RemotePath):
            target.bucket.put(target.key, manifest, self.condition)
        else:
            files.replace_file(target, manifest, self.folder / _PENDING)


def tidy(folder: Path) -> None:
    """Remove what unfinished or replaced saves left in a folder. None may be under way.

    What cannot be removed now stays marked, for a later call.
    """
    with suppress(OSError, StoreError):
        names = _names(folder)
        listed = (folder / MANIFEST_FILE).read_bytes() if MANIFEST_FILE in names else b""
        unlisted = {name for name in names if _DATA.fullmatch(name) and name.encode() not in listed}
        files.remove(folder / name for name in unlisted | (names & {_PENDING}))
        files.sync(folder)
        (folder / MARKER).unlink(missing_ok=True)
        files.remove_if_empty(folder)


def tidy_root(root: Path) -> None:
    """Remove what killed jobs left."""
    files.remove(path for path in files.children(root) if _HIDDEN.fullmatch(path.name))
    for folder in _step_folders(root):
        if MARKER in (names := _names(folder)) or not names:
            tidy(folder)


def outdated(newest: Path, keep: int, damaged: Collection[Path], is_finite: bool) -> Iterator[Path]:
    """The checkpoints before `newest` that are not among `keep` in all. Damaged ones do not count.

    If all that are kept hold infinities or NaNs, the last that does not is kept too.
    """
    steps, room = _step_folders(newest.parent), keep - 1
    for folder in steps[steps.index(newest) + 1 :]:
        if _is_unfinished(_names(folder)):
            tidy(folder)
        elif is_checkpoint(folder):
            is_kept = folder not in damaged and room > 0
            room -= is_kept
            if not is_finite and folder not in damaged:
                # Where that was not recorded, it may be the last, and so may an earlier one.
                finite = _is_finite(folder)
                is_kept, is_finite = is_kept or finite is not False, finite is True
            if not is_kept and not folder.is_symlink():
                yield folder


def delete(folder: Path) -> None:
    _mark(folder)
    (folder / MANIFEST_FILE).unlink(missing_ok=True)
    files.sync(folder)
    files.remove(path for path in files.children(folder) if path.name != MARKER)
    tidy(folder)


def _mark(folder: Path) -> None:
    if MARKER not in _names(folder):
        (folder / MARKER).write_bytes(b"")
        files.sync(folder)


def _is_finite(folder: Path) -> bool | None:
    try:
        training = read_manifest(folder).training
    except CheckpointError:
        return False
    return training.finite if training else None


def _step_folders(root: Path, after: int = -1) -> list[Path]:
    steps = [(step, path) for path in files.children(root) if (step := step_of(path)) is not None]
    return [path for step, path in sorted(steps, reverse=True) if step > after]


def _names(folder: Path) -> set[str]:
    return {path.name for path in files.children(folder)}


def _is_unfinished(names: set[str]) -> bool:
    return MANIFEST_FILE not in names and (MARKER in names or not names)


def _has_manifest(folder: Path) -> bool:
    if not (folder / MANIFEST_FILE).is_file():
        return False
    with (folder / MANIFEST_FILE).open("rb") as stream:
        return _SIGNATURE.search(stream.read(256)) is not None
