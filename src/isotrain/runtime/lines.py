"""Find the file and line of the user's code on the stack, for messages."""

import functools
import gc
import itertools
import sys
import sysconfig
import threading
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import torch

_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (Path(__file__).parent, torch.__file__))
_STANDARD = sysconfig.get_path("stdlib") + "/"


class Site(NamedTuple):
    """A call in the user's code, in a form that is the same on every host."""

    line: str
    # These tell the calls of one line apart.
    columns: tuple[int | None, ...] = ()

    def __str__(self) -> str:
        return self.line


@functools.cache
def _is_users(file: str) -> bool:
    standard = file.startswith((_STANDARD, "<frozen")) and "site-packages" not in file
    return not standard and not file.startswith(_LIBRARIES)


def user_frame(frame: FrameType | None = None) -> FrameType | None:
    """The innermost frame of the user's code that led to `frame`, by default the caller's."""
    frame = frame or sys._getframe(1)
    while frame is not None and not _is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def user_line(frame: FrameType | None = None) -> str:
    frame = user_frame(frame or sys._getframe(1))
    return "an unknown line" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def user_site() -> Site:
    frame = user_frame()
    return (
        Site("an unknown line")
        if frame is None
        else _site(frame.f_code, frame.f_code.co_filename, frame.f_lasti)
    )


@functools.lru_cache(maxsize=4096)
def _site(code: CodeType, file: str, offset: int) -> Site:
    line, _, *columns = next(itertools.islice(code.co_positions(), offset // 2, None))
    return Site(f"{Path(file).name}:{line}", tuple(columns))


def is_called_by(package: str) -> bool:
    """Whether `user_line` lies in a package of this name."""
    return Path(user_line()).parent.name == package


def main_thread_line() -> str:
    """`user_line` of the main thread, from another."""
    # In Python 3.11, a collection during the walk can let that thread free a frame under it.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return user_line(sys._current_frames().get(threading.main_thread().ident or 0))
    finally:
        if collecting:
            gc.enable()
