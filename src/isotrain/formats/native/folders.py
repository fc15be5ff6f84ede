"""How checkpoints appear in, and leave, the file system: each time in one atomic step."""

import re
import secrets
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from isotrain.errors import InputError, IsotrainError
from isotrain.formats.native.manifest import MANIFEST_FILE, Manifest, encode_manifest
from isotrain.formats.staging import sync

_STEP = re.compile(r"step-([0-9]{8,})")
_DATA = re.compile(r"rank-[0-9]+-[0-9a-f]{8}\.safetensors")
_LEFTOVER = re.compile(r"\.(?P<of>.+)\.[0-9a-f]{8}\.(saving|deleting)")
_SIGNATURE = re.compile(rb'"format"\s*:\s*"isotrain"')


def step_folder(root: Path, step: int) -> Path:
    return root / f"step-{step:08}"


def step_of(folder: Path) -> int | None:
    match = _STEP.fullmatch(folder.name)
    return int(match[1]) if match else None


def steps_in(root: Path) -> list[Path]:
    """The checkpoints of a root, whole or not, newest first."""
    folders = root.iterdir() if root.is_dir() else ()
    steps = [(step, path) for path in folders if (step := step_of(path)) is not None]
    return [path for _, path in sorted(steps, reverse=True) if path.is_dir()]


def is_checkpoint(folder: Path) -> bool:
    """Whether `folder` is, or before some damage was, one checkpoint."""
    return folder.is_dir() and (_has_manifest(folder) or bool(_data_files(folder)))


def is_native(path: Path) -> bool:
    """Whether `path` is a checkpoint or a root of them."""
    return is_checkpoint(path) or any(map(is_checkpoint, steps_in(path)))


@dataclass(frozen=True)
class Draft:
    """A save under way.

    A new checkpoint is filled under a hidden name and renamed. A folder that exists cannot be
    replaced in one step on every file system, so there the data goes beside the old data, under
    new names, and the step is the replacement of the manifest.
    """

    destination: Path
    folder: Path
    token: str

    @classmethod
    def begin(cls, destination: Path) -> "Draft":
        """Also removes what killed saves left. One process calls it."""
        for path in (destination, *destination.parents):
            if path.exists() and not path.is_dir():
                raise InputError(f"{path} is a file, so it cannot hold a checkpoint.")
        if (destination / MANIFEST_FILE).exists() and not is_checkpoint(destination):
            raise InputError(
                f"{destination / MANIFEST_FILE} is not isotrain's and would be overwritten. "
                "Save to another folder."
            )
        created = [path for path in destination.parents if not path.exists()]
        destination.parent.mkdir(parents=True, exist_ok=True)
        for path in created:
            sync(path.parent)
        for path in destination.parent.iterdir():
            match = _LEFTOVER.fullmatch(path.name)
            if match and (match["of"] == destination.name or _STEP.fullmatch(match["of"])):
                shutil.rmtree(path, ignore_errors=True)
        token = secrets.token_hex(4)
        if destination.is_dir():
            return cls(destination, destination, token)
        return cls(destination, _hidden(destination, token, "saving"), token)

    def data_file(self, rank: int) -> Path:
        return self.folder / f"rank-{rank:05}-{self.token}.safetensors"

    def commit(self, manifest: Manifest) -> None:
        """Make the checkpoint visible. Its data files have been synced."""
        names = {file.name for file in manifest.files}
        if unseen := sorted(names - {path.name for path in _data_files(self.folder)}):
            raise IsotrainError(
                f"The main process cannot see {self.folder / unseen[0]}, which another rank wrote. "
                "Save to a folder that all hosts share."
            )
        self._pending.write_bytes(encode_manifest(manifest))
        sync(self._pending)
        sync(self.folder)
        self._pending.replace(self.folder / MANIFEST_FILE)
        sync(self.folder)
        if self.folder != self.destination:
            self.folder.rename(self.destination)
            sync(self.destination.parent)
        for path in _data_files(self.destination):
            if path.name not in names:
                with suppress(OSError):
                    path.unlink()

    def abandon(self) -> None:
        """Remove what this save wrote, unless it got as far as being visible."""
        if self.folder != self.destination:
            shutil.rmtree(self.folder, ignore_errors=True)
            return
        with suppress(OSError):
            manifest = self.folder / MANIFEST_FILE
            if not manifest.exists() or self.token.encode() not in manifest.read_bytes():
                for path in self.folder.glob(f"rank-*-{self.token}.safetensors"):
                    path.unlink()
            self._pending.unlink(missing_ok=True)

    @property
    def _pending(self) -> Path:
        return self.folder / f".{MANIFEST_FILE}.saving"


def prune(newest: Path, keep: int, damaged: Collection[Path]) -> None:
    """Delete the checkpoints before `newest`, all but `keep` in all. Damaged ones do not count."""
    steps = steps_in(newest.parent)
    older = [path for path in steps[steps.index(newest) + 1 :] if is_checkpoint(path)]
    kept = [path for path in older if path not in damaged][: keep - 1]
    for path in older:
        if path not in kept and not path.is_symlink():
            # Renamed first, so that a kill cannot leave half a checkpoint under a step's name.
            doomed = path.rename(_hidden(path, secrets.token_hex(4), "deleting"))
            shutil.rmtree(doomed, ignore_errors=True)


def _hidden(folder: Path, token: str, state: str) -> Path:
    return folder.with_name(f".{folder.name}.{token}.{state}")


def _has_manifest(folder: Path) -> bool:
    if not (folder / MANIFEST_FILE).is_file():
        return False
    with (folder / MANIFEST_FILE).open("rb") as stream:
        return _SIGNATURE.search(stream.read(256)) is not None


def _data_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _DATA.fullmatch(path.name)]
