"""Naming and writing files in ways that disks, mounted buckets and object stores all allow.

A file is opened once and written in order.
"""

import errno
import itertools
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from isotrain.errors import InputError
from isotrain.formats.remote import RemotePath
from isotrain.formats.stores import SCHEMES

# With one slash, if it has been through `Path`.
_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+]+):/+(?P<bucket>[^/]*)(?P<key>.*)", re.DOTALL)
_FLUSH_BYTES = 2**24
# How file systems say that they lack an operation. gcsfuse answers EMFILE for renaming a folder.
_LACKING = {errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EPERM, errno.EXDEV, errno.EMFILE}


def locate(location: str | os.PathLike[str]) -> Path:
    """A path or a URL that a user gave. `Path` would take `s3://bucket` for a folder `s3:`."""
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise InputError(f"Give the path of a folder, not {location!r}.")
    if (url := _URL.match(os.fspath(location))) is None:
        try:
            return Path(location).expanduser()
        except RuntimeError:
            raise InputError(f"{location} starts with the home of an unknown user.") from None
    # These messages do not quote the URL, which may hold a credential.
    if (scheme := url["scheme"].lower()) not in SCHEMES:
        known = ", ".join(f"{known}://" for known in SCHEMES)
        raise InputError(f"The path is a URL with {scheme}://. Give a folder, or one of {known}.")
    if not re.fullmatch(r"\w[\w.-]*", url["bucket"]) or re.search(r"\?|/\.\.(/|$)", url["key"]):
        raise InputError(
            f"Write the URL as {scheme}://BUCKET/FOLDER, with no '..', query or credentials. Those "
            "go in the store's environment variables."
        )
    return RemotePath(f"{scheme}://{url['bucket']}{url['key']}")


class NewFile:
    """A file of `size` bytes. In a store it appears, whole, when it is closed."""

    def __init__(self, path: Path, size: int) -> None:
        self._upload = path.bucket.upload(path.key, size) if isinstance(path, RemotePath) else None
        self._written = self._flushed = 0
        if self._upload is None:
            self._stream = path.open("wb", buffering=0)

    def write(self, data: bytes | memoryview) -> None:
        if self._upload is not None:
            self._upload.write(data)
            return
        self._written += len(data)
        while data:
            data = data[self._stream.write(data) :]

    def start_flushing(self) -> None:
        """Start the disk now, rather than leave all the work to `close`."""
        waiting = self._written - self._flushed
        if waiting >= _FLUSH_BYTES and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._stream.fileno(), self._flushed, waiting, os.POSIX_FADV_DONTNEED)
            self._flushed = self._written

    def close(self, durably: bool) -> None:
        if self._upload is not None:
            self._upload.close()
            return
        with self._stream:
            if durably:
                os.fsync(self._stream.fileno())


def replace_file(path: Path, data: bytes, draft: Path) -> None:
    """Write a file in one step, on a disk by way of `draft`."""
    if isinstance(path, RemotePath):
        path.write_bytes(data)
        return
    draft.unlink(missing_ok=True)
    file = NewFile(draft, len(data))
    file.write(data)
    file.close(durably=True)
    sync(path.parent)
    move_file(draft, path)
    sync(path.parent)


def copy_file(source: Path, target: Path) -> None:
    file = NewFile(target, source.stat().st_size)
    with source.open("rb") as stream:
        while chunk := stream.read(_FLUSH_BYTES):
            file.write(chunk)
    file.close(durably=True)


def try_rename(source: Path, target: Path) -> bool:
    """Rename, unless the file system has no such operation."""
    if isinstance(source, RemotePath) or isinstance(target, RemotePath):
        return False
    try:
        source.replace(target)
    except OSError as error:
        if error.errno in _LACKING:
            return False
        raise
    return True


def move_file(source: Path, target: Path) -> None:
    """In one step: a mounted bucket that cannot rename shows a new file only when it is whole."""
    if not try_rename(source, target):
        copy_file(source, target)
        source.unlink()


def children(folder: Path) -> list[Path]:
    """What a folder holds; nothing if there is no such folder."""
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def files_under(folder: Path) -> list[Path]:
    if isinstance(folder, RemotePath):
        return list(folder.files())
    return [path for path in folder.rglob("*") if path.is_file()]


def remove(paths: Iterable[Path]) -> None:
    """Delete files, and folders with all that they hold."""
    for folder, siblings in itertools.groupby(paths, lambda path: path.parent):
        if isinstance(folder, RemotePath):
            folder.remove([path.name for path in siblings])
            continue
        for path in siblings:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def make_folder(folder: Path) -> None:
    """Make it and its parents, so that they outlast a power cut."""
    if isinstance(folder, RemotePath):
        return
    for path in (folder, *folder.parents):
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file, so it cannot hold a checkpoint.")
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in new:
        sync(path.parent)


def sync(path: Path) -> None:
    """Waits until a file's data, or a folder's list of names, is on disk."""
    if isinstance(path, RemotePath):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # SMB has no such call for a folder, whose changes are on the server already.
        if error.errno not in _LACKING or not path.is_dir():
            raise
    finally:
        os.close(descriptor)
