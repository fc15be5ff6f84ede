"""A place in an object store, as a `Path`, so that the readers of folders work on it."""

import io
import os
import stat
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import PosixPath
from typing import Any, Self

from isotrain.errors import InputError
from isotrain.formats import stores

_READ_AHEAD = 2**12  # Enough for a small header. Larger reads ask for exactly their range.


class RemotePath(PosixPath):
    """Such as `s3://bucket/run`. A folder exists while some object lies under it."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)

    @property
    def bucket(self) -> stores.Bucket:
        return stores.bucket(f"{self.parts[0]}//{self.parts[1]}")

    @property
    def key(self) -> str:
        return "/".join(self.parts[2:])

    @property
    def parent(self) -> Self:
        return super().parent if self.key else self

    def absolute(self, *_: Any, **__: Any) -> Self:
        return self

    resolve = expanduser = absolute

    def is_symlink(self) -> bool:
        return False

    is_mount = is_symlink

    def stat(self, **_: Any) -> os.stat_result:
        """Of a file only."""
        size = self.bucket.size(self.key)
        return os.stat_result((stat.S_IFREG, 0, 0, 1, 0, 0, size, 0, 0, 0))

    def is_file(self, **_: Any) -> bool:
        try:
            return bool(self.key and self.stat())
        except FileNotFoundError:
            return False

    def is_dir(self, **_: Any) -> bool:
        return bool(self.bucket.listing(self.key)) or not self.key

    def exists(self, **_: Any) -> bool:
        return self.is_dir() or self.is_file()

    def iterdir(self) -> Any:
        return (self / name for name in self.bucket.listing(self.key))

    def glob(self, pattern: Any, **_: Any) -> Any:
        first, slash, rest = pattern.partition("/")
        for name, size in self.bucket.listing(self.key).items():
            if fnmatchcase(name, first) and not (slash and size is not None):
                yield from (self / name).glob(rest) if slash else [self / name]

    def files(self) -> Iterator[Self]:
        """The objects under it, at any depth."""
        for name, size in self.bucket.listing(self.key).items():
            yield from (self / name).files() if size is None else [self / name]

    def open(self, mode: str = "r", buffering: int = -1, *text: Any, **options: Any) -> Any:
        stream: Any
        if mode in ("w", "wb"):
            stream = _Written(self)
        elif mode in ("r", "rb"):
            stream = io.BufferedReader(_Ranges(self), _READ_AHEAD) if buffering else _Ranges(self)
        else:
            raise InputError(f"{self} is in an object store, which has no mode {mode!r}.")
        return stream if "b" in mode else io.TextIOWrapper(stream, *text, **options)

    def read_bytes(self) -> bytes:
        return self.bucket.read(self.key)

    def write_bytes(self, data: Any) -> int:
        self.bucket.put(self.key, data)
        return len(data)

    def unlink(self, missing_ok: bool = False) -> None:
        self.bucket.delete([self.key])

    def remove(self, names: list[str]) -> None:
        """Delete these of its files and folders, many in one request."""
        sizes = self.bucket.listing(self.key)
        doomed: list[RemotePath] = []
        for name in filter(sizes.__contains__, names):
            doomed += (self / name).files() if sizes[name] is None else [self / name]
        self.bucket.delete([file.key for file in doomed])

    def mkdir(self, *_: Any, **__: Any) -> None:
        """A store has no folders to make, or to remove."""

    rmdir = mkdir


class _Written(io.BytesIO):
    """A small file, sent when it is closed."""

    def __init__(self, path: RemotePath) -> None:
        self._path = path

    def close(self) -> None:
        if not self.closed:
            data = self.getvalue()
            super().close()
            self._path.write_bytes(data)


class _Ranges(io.RawIOBase):
    def __init__(self, path: RemotePath) -> None:
        self._path, self._size, self._position = path, path.stat().st_size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = memoryview(buffer)[: max(self._size - self._position, 0)]
        self._path.bucket.read_into(self._path.key, self._position, part)
        self._position += len(part)
        return len(part)
