"""Checks on what a checkpoint's files claim, made before anything is opened or allocated."""

import json
import math
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import pydantic
import torch

from isotrain.formats.base import CheckpointError, TensorInfo, dtype_name

MAX_INDEX_BYTES = 256 * 2**20
_MAX_TENSOR_BYTES = 2**40
_MAX_AXES = 32

DTYPES = {
    dtype_name(dtype): dtype
    for dtype in (
        *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
        *(torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu),
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        *(torch.complex64, torch.complex128),
    )
}

_LFS_POINTER = b"version https://git-lfs"

_Schema = TypeVar("_Schema", bound=pydantic.BaseModel)


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Inside, the system's errors become errors of the checkpoint that name `file`."""
    try:
        yield
    except FileNotFoundError:
        raise CheckpointError(file, "is missing.") from None
    except OSError as error:
        raise CheckpointError(file, f"cannot be read: {error.strerror}.") from None


def file_size(path: Path) -> int:
    """The size of a regular file that holds real data."""
    with reading(path):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(path, "is not a regular file.")
        if status.st_size < 1024 and path.read_bytes().startswith(_LFS_POINTER):
            raise CheckpointError(
                path, "is a git-lfs pointer, not the data. Run `git lfs pull` in its repository."
            )
    return status.st_size


def require_size(file: Path, expected: int) -> None:
    if (size := file_size(file)) != expected:
        problem = "is cut short" if size < expected else "is too long"
        raise CheckpointError(file, f"{problem}: it has {size} bytes and should have {expected}.")


def inside(folder: Path, relative: object, index: Path) -> Path:
    """`folder / relative`, for a name that the file `index` gave.

    Symbolic links are followed, because the Hugging Face cache is made of them.
    """
    if isinstance(relative, str) and relative.isprintable():
        path = PurePosixPath(relative.replace("\\", "/"))
        if path.parts and not path.is_absolute() and ".." not in path.parts:
            return folder / relative
    raise CheckpointError(index, f"names {relative!r}, which is not a path inside its folder.")


def parse_json(data: bytes | str, file: Path) -> dict[str, Any]:
    try:
        parsed = json.loads(data, object_pairs_hook=_without_duplicates)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(file, f"is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise CheckpointError(file, f"should hold a JSON object, not {type(parsed).__name__}.")
    return parsed


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for key, value in pairs:
        if key in parsed and parsed[key] != value:
            raise ValueError(f"the key {key!r} has two different values")
        parsed[key] = value
    return parsed


def read_index(file: Path) -> bytes:
    """The bytes of a file that describes data and so has no reason to be huge."""
    if (size := file_size(file)) > MAX_INDEX_BYTES:
        raise CheckpointError(file, f"has {size} bytes; the limit is {MAX_INDEX_BYTES}.")
    with reading(file):
        return file.read_bytes()


def read_json(file: Path) -> dict[str, Any]:
    return parse_json(read_index(file), file)


def validated(schema: type[_Schema], data: object, file: Path) -> _Schema:
    try:
        return schema.model_validate(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top level"
        raise CheckpointError(file, f"is not valid at {place}: {first['msg']}.") from None


def claimed_tensor(name: str, shape: object, dtype: torch.dtype, file: Path) -> TensorInfo:
    """The tensor that `file` describes, unless no real one could be like that."""
    if (
        not isinstance(shape, list | tuple)
        or len(shape) > _MAX_AXES
        or not all(type(size) is int and size >= 0 for size in shape)
    ):
        raise CheckpointError(file, f"gives {name!r} the impossible shape {str(shape)[:200]}.")
    if dtype_name(dtype).startswith("q"):  # Such as qint8, which means nothing without its scale.
        raise CheckpointError(file, f"gives {name!r} the unsupported dtype {dtype_name(dtype)}.")
    # Axes of length 0 count as 1: torch's strides overflow on [0, 2**62, 2**62] too.
    if math.prod(size or 1 for size in shape) * dtype.itemsize > _MAX_TENSOR_BYTES:
        raise CheckpointError(
            file, f"claims the shape {list(shape)} for {name!r}; the limit is 1 TiB a tensor."
        )
    return TensorInfo(tuple(shape), dtype)


def require_memory(name: str, info: TensorInfo, file: Path) -> None:
    """For compressed data, where the size of a file says nothing of the size of its tensor."""
    if info.nbytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise CheckpointError(file, f"claims {info} for {name!r}: more than this machine's memory.")
