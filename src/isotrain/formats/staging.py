"""A destination folder that appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from isotrain.errors import InputError


@contextmanager
def staged_folder(
    destination: Path, *, replace: bool = False, durable: bool = True
) -> Iterator[Path]:
    """Yields a hidden folder that is renamed to `destination` if the block succeeds.

    With `replace`, what was at `destination` is deleted, but only after the new data is on disk.
    Otherwise, `durable=False` leaves flushing to the operating system, as `cp` does.
    """
    destination = destination.resolve()
    if is_occupied(destination) and not replace:
        raise InputError(f"{destination} already exists. Choose another name, or use --force.")
    destination.parent.mkdir(parents=True, exist_ok=True)
    stem = f".{destination.name[:100]}.{secrets.token_hex(4)}"
    staging = destination.with_name(f"{stem}.partial")
    previous = destination.with_name(f"{stem}.previous")
    staging.mkdir()
    try:
        yield staging
        if durable or is_occupied(destination):
            for path in [*staging.rglob("*"), staging]:
                sync(path)
        if replace and destination.exists():
            destination.rename(previous)
        staging.rename(destination)
        if durable or previous.exists():
            sync(destination.parent)
    except BaseException:
        if previous.exists() and not destination.exists():
            previous.rename(destination)
        shutil.rmtree(staging, ignore_errors=True)
        raise
    if previous.is_dir():
        shutil.rmtree(previous)
    else:
        previous.unlink(missing_ok=True)


def is_occupied(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


def sync(path: Path) -> None:
    """Waits until a file's data, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
