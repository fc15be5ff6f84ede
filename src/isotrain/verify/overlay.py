"""Let a script write, move and delete files without touching the user's.

Its changes go to a shadow tree, through which it sees them. This covers what goes through Python's
own file functions and the usual savers. `fence` stops the rest.
"""

from __future__ import annotations

import builtins
import errno
import functools
import hashlib
import importlib
import io
import os
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_LOOKING = ("stat", "access", "listxattr", "getxattr", "chdir")
_TOUCHING = ("chmod", "chown", "utime", "truncate", "setxattr")
# Functions whose compiled code opens the file: where to find them, the place and the name of the
# path among their arguments, and whether they replace the file, edit it or read it.
_NATIVE = (
    ("torch", "save", 1, "f", "replace"),
    ("torch.jit", "save", 1, "f", "replace"),
    ("torch", "load", 0, "f", "read"),
    ("safetensors.torch", "serialize_file", 1, "filename", "replace"),
    ("safetensors", "safe_open", 0, "filename", "read"),
    ("sqlite3", "connect", 0, "database", "edit"),
)


class Overlay:
    """All ranks of a run share one `root`. Paths under `open_to` are written as they are."""

    def __init__(self, root: Path, open_to: Sequence[Path]) -> None:
        self._shadow, self._deleted = str(root / "shadow"), str(root / "deleted")
        self._open_to = tuple(os.path.join(path.resolve(), "") for path in (root, *open_to))
        # While this is set, the functions are the real ones: they call each other.
        self._inside = threading.local()

    def install(self) -> None:
        opening = self._guarded(io.open, self._open)
        builtins.open = io.open = opening
        shutil.rmtree = self._guarded(shutil.rmtree, self._remove_tree)
        handlers: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(_LOOKING, functools.partial(self._at, "read", 0, "path")),
            **dict.fromkeys(_TOUCHING, functools.partial(self._at, "edit", 0, "path")),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self._remove),
            **dict.fromkeys(("rename", "replace"), self._rename),
            "open": self._open_descriptor,
            "mkdir": functools.partial(self._at, "create", 0, "path"),
            "symlink": functools.partial(self._at, "create", 1, "dst"),
            "link": self._link,
            **dict.fromkeys(("lstat", "readlink"), functools.partial(self._at, "peek", 0, "path")),
            "listdir": self._list,
            "scandir": self._scan,
        }
        for name, handler in handlers.items():
            if (real := getattr(os, name, None)) is not None:
                setattr(os, name, guarded := self._guarded(real, handler))
                for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                    able.update([guarded] * (real in able))
        for home, name, place, keyword, purpose in _NATIVE:
            with suppress(ImportError, AttributeError):
                real = getattr(importlib.import_module(home), name)
                guarded = self._guarded(real, functools.partial(self._at, purpose, place, keyword))
                # Some modules have already imported it by name.
                for module in list(sys.modules.values()):
                    if getattr(module, "__dict__", {}).get(name) is real:
                        setattr(module, name, guarded)

    def _guarded(self, real: Callable[..., Any], handler: Callable[..., Any]) -> Any:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            # A path that is relative to a descriptor was decided when that was opened.
            relative = any(key.endswith("dir_fd") and kwargs[key] is not None for key in kwargs)
            if relative or vars(self._inside):
                return real(*args, **kwargs)
            self._inside.is_set = True
            try:
                call = handler(real, *args, **kwargs)
            finally:
                del self._inside.is_set
            return call()

        # Not a function, which would turn into a method where a class keeps it as an attribute.
        return functools.update_wrapper(functools.partial(guarded), real, updated=())

    def _own(self, path: Any, follow: bool = True) -> str | None:
        """The absolute form of a path that needs protecting, or None."""
        if not isinstance(path, str | bytes | os.PathLike) or path in ("", ":memory:"):
            return None
        folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
        inside = os.path.join(folder, "")
        if inside.startswith(("/proc/", "/sys/", "/dev/")) and not inside.startswith("/dev/shm/"):
            return None
        whole = os.path.join(os.path.realpath(folder), name)
        if follow and not self._is_deleted(whole) and not os.path.lexists(self._shadow + whole):
            whole = os.path.realpath(whole)
        return None if (whole + os.sep).startswith(self._open_to) else whole

    def _marker(self, path: str) -> str:
        return os.path.join(self._deleted, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _is_deleted(self, path: str) -> bool:
        if not os.path.isdir(self._deleted):
            return False
        return any(os.path.exists(self._marker(str(p))) for p in (path, *Path(path).parents))

    def _is_real(self, path: str) -> bool:
        return os.path.lexists(path) and not self._is_deleted(path)

    def _seen(self, path: str) -> str:
        """Where the script's view of a path is. A folder that really exists stands for itself."""
        shadow = self._shadow + path
        if self._is_real(path):
            return shadow if os.path.lexists(shadow) and not os.path.isdir(shadow) else path
        return shadow

    def _place(self, path: Any, purpose: str) -> Any:
        """The path to use in place of `path`, to read, create, replace or edit it.

        To peek is to read without following a link.
        """
        reads = purpose in ("read", "peek")
        if reads and not (os.path.isdir(self._shadow) or os.path.isdir(self._deleted)):
            return path
        if (own := self._own(path, follow=purpose in ("replace", "edit"))) is None:
            return path
        seen, shadow = self._seen(own), self._shadow + own
        if reads:
            if purpose == "read" and seen == own and os.path.islink(own):
                target = os.path.realpath(own)
                return path if self._seen(target) == target else self._seen(target)
            is_changed = seen == shadow and (os.path.lexists(shadow) or os.path.lexists(own))
            return shadow if is_changed else path
        if purpose == "create" and os.path.lexists(seen):
            raise _error(errno.EEXIST, path)
        if not os.path.isdir(self._seen(os.path.dirname(own))):
            raise _error(errno.ENOENT, path)
        if seen == own and not (os.path.isfile(own) or os.path.isdir(own)):
            return path
        os.makedirs(shadow if os.path.isdir(seen) else os.path.dirname(shadow), exist_ok=True)
        if purpose == "edit" and seen == own and os.path.isfile(own):
            shutil.copy2(own, shadow)
        return shadow

    def _at(
        self, purpose: str, place: int, keyword: str, real: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if purpose == "read" and kwargs.get("follow_symlinks") is False:
            purpose = "peek"
        if len(args) > place:
            args = (*args[:place], self._place(args[place], purpose), *args[place + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = self._place(kwargs[keyword], purpose)
        return functools.partial(real, *args, **kwargs)

    def _open(self, real: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        purposes = {"w": "replace", "x": "create", "a": "edit", "+": "edit"}
        purpose = next((purposes[letter] for letter in purposes if letter in mode), "read")
        # An opener decides for itself what to open, through `os.open`.
        path = file if kwargs.get("opener") else self._place(file, purpose)

        def opened() -> Any:
            stream = real(path, mode, *args, **kwargs)
            if path is not file:
                raw = getattr(getattr(stream, "buffer", stream), "raw", stream)
                raw.name = os.fspath(file)
            return stream

        return opened

    def _open_descriptor(self, real: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        purpose = "edit" if flags & _WRITING else "read"
        purpose = "create" if flags & os.O_EXCL and flags & os.O_CREAT else purpose
        purpose = "replace" if flags & os.O_TRUNC and purpose == "edit" else purpose
        return functools.partial(real, self._place(path, purpose), flags, *args, **kwargs)

    def _link(self, real: Any, src: Any, dst: Any, **kwargs: Any) -> Any:
        return functools.partial(real, self._place(src, "edit"), self._place(dst, "create"))

    def _remove(self, real: Any, path: Any, **kwargs: Any) -> Any:
        if (own := self._own(path, follow=False)) is None:
            return functools.partial(real, path)
        if stat.S_ISDIR(os.lstat(self._seen(own)).st_mode) and self._entries(own):
            raise _error(errno.ENOTEMPTY, path)
        return self._delete(own)

    def _remove_tree(self, real: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        own = self._own(path, follow=False)
        if own is None or not os.path.lexists(self._seen(own)):
            return functools.partial(
                real, path if own is None else self._seen(own), *args, **kwargs
            )
        return self._delete(own)

    def _delete(self, path: str) -> Callable[[], None]:
        if os.path.isdir(shadow := self._shadow + path) and not os.path.islink(shadow):
            shutil.rmtree(shadow)
        elif os.path.lexists(shadow):
            os.unlink(shadow)
        if os.path.lexists(path):
            os.makedirs(self._deleted, exist_ok=True)
            Path(self._marker(path)).touch()
        return lambda: None

    def _rename(self, real: Any, src: Any, dst: Any, **kwargs: Any) -> Any:
        source, target = self._own(src, follow=False), self._own(dst, follow=False)
        if source is not None and source == target:
            return lambda: None
        if target is not None:
            if not os.path.isdir(self._seen(os.path.dirname(target))):
                raise _error(errno.ENOENT, dst)
            os.lstat(src if source is None else self._seen(source))
            self._delete(target)
            os.makedirs(os.path.dirname(dst := self._shadow + target), exist_ok=True)
        if source is None or not self._is_real(source):
            shutil.move(src if source is None else self._shadow + source, dst)
            return lambda: None
        self._copy(source, os.fspath(dst))
        return self._delete(source)

    def _copy(self, source: str, target: str) -> None:
        if not stat.S_ISDIR(os.lstat(seen := self._seen(source)).st_mode):
            shutil.copy2(seen, target, follow_symlinks=False)
            return
        os.makedirs(target, exist_ok=True)
        for name in self._entries(source):
            self._copy(os.path.join(source, name), os.path.join(target, name))

    def _entries(self, folder: str) -> list[str]:
        real = os.listdir(folder) if self._is_real(folder) else []
        shadow = os.listdir(self._shadow + folder) if os.path.isdir(self._shadow + folder) else []
        kept = [name for name in real if not self._is_deleted(os.path.join(folder, name))]
        return list(dict.fromkeys(kept + shadow))

    def _changed_folder(self, path: Any) -> list[str] | None:
        """The entries of a folder, unless the real function would give the same."""
        if (own := self._own(path)) is None or isinstance(path, bytes):
            return None
        if not os.path.isdir(self._seen(own)):
            raise _error(errno.ENOTDIR if os.path.exists(self._seen(own)) else errno.ENOENT, path)
        changed = os.path.isdir(self._shadow + own) or os.path.isdir(self._deleted)
        return self._entries(own) if changed else None

    def _list(self, real: Any, path: Any = ".") -> Any:
        names = self._changed_folder(path)
        return functools.partial(real, path) if names is None else lambda: names

    def _scan(self, real: Any, path: Any = ".") -> Any:
        if (names := self._changed_folder(path)) is None:
            return functools.partial(real, path)
        return lambda: _Listing(_Entry(os.path.join(path, name)) for name in names)


class _Listing:
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> _Listing:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        """It holds nothing open."""

    __enter__, __exit__ = __iter__, close


class _Entry:
    """An `os.DirEntry` that asks the overlay."""

    def __init__(self, path: str) -> None:
        self.path, self.name = path, os.path.basename(path)

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))
