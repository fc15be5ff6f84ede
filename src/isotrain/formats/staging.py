"""Folders in other programs' formats, made so that a reader finds one whole save or none."""

import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from isotrain.formats import files
from isotrain.formats.remote import RemotePath

# The files by which each format's readers take a folder for a checkpoint.
_INDEXES = (
    *("manifest.json", "model.safetensors", "model.safetensors.index.json"),
    *("adapter_model.safetensors", ".metadata", "ndarray-cache.json", "tensor-cache.json"),
    *("_METADATA", "_CHECKPOINT_METADATA"),
)


def begin_staging(hidden: Path) -> Path:
    """An empty folder to write in: `hidden`, or a temporary one if files cannot leave that."""
    if not isinstance(hidden, RemotePath):
        shutil.rmtree(hidden, ignore_errors=True)
        hidden.mkdir(parents=True)
        (probe := hidden / "probe").write_bytes(b"")
        can_move = files.try_rename(probe, hidden / "moved")
        files.remove(files.children(hidden))
        if can_move:
            return hidden
        files.remove_if_empty(hidden)
    return Path(tempfile.mkdtemp(prefix="isotrain-"))


def move_in(staging: Path, folder: Path, withdrawn: Iterable[Path]) -> list[Path]:
    """Delete the old indexes that are `withdrawn`, and move the files, the new indexes last."""
    staged = sorted(files.files_under(staging), key=lambda file: file.name in _INDEXES)
    targets = [folder / file.relative_to(staging) for file in staged]
    for file in staged:
        files.sync(file)
    files.remove(withdrawn)
    for file, target in zip(staged, targets, strict=True):
        target.parent.mkdir(parents=True, exist_ok=True)
        files.move_file(file, target)
    files.sync(folder)
    return targets


@contextmanager
def staged_folder(destination: Path, *, replace: bool) -> Iterator[tuple[Path, list[Path]]]:
    """Yields a folder whose files go to `destination` if the block succeeds.

    The block lists any that it has sent straight there. With `replace`, what was there is deleted,
    but only after the new data is on disk. Otherwise flushing is left to the system, as `cp` does.
    """
    destination = destination.resolve()
    hidden = destination.parent / f".{destination.name[:100]}.{secrets.token_hex(4)}.partial"
    staging, sent = begin_staging(hidden), list[Path]()
    try:
        yield staging, sent
        if not replace and set(files.children(destination)) - set(sent):
            raise FileExistsError("something else has filled it meanwhile.")
        if staging != hidden or not swap_in(staging, destination):
            if destination.is_file():
                destination.unlink()
            old = set(files.files_under(destination)) - set(sent)
            withdrawn = [] if sent else [file for file in old if file.name in _INDEXES]
            stale = old - set(move_in(staging, destination, withdrawn))
            files.remove(file for file in stale if file.name in _INDEXES)
            files.remove(sorted(stale))
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def swap_in(staging: Path, destination: Path) -> bool:
    """Put one folder in the place of another, unless folders cannot be renamed."""
    if not is_occupied(destination):
        return files.try_rename(staging, destination)
    for path in [*staging.rglob("*"), staging]:
        files.sync(path)
    previous = staging.with_suffix(".previous")
    try:
        if not files.try_rename(destination, previous) or not files.try_rename(
            staging, destination
        ):
            return False
    finally:
        if previous.exists() and not destination.exists():
            previous.rename(destination)
    files.sync(destination.parent)
    files.remove([previous])
    return True


def is_occupied(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()
