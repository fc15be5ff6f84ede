"""Reads a pickle as data.

Nothing that a pickle names is imported or called. Each allowed name becomes a fresh, inert
`Record` class that only remembers its arguments; any other name is refused.
"""

import io
import pickle
import pickletools
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from isotrain.formats.base import CheckpointError

# What walking through well-formed pickle data of the wrong structure can raise.
MALFORMED = (TypeError, ValueError, LookupError, AttributeError, OverflowError, RecursionError)
MAX_OBJECTS, MAX_DEPTH = 10_000_000, 64
PAST_LIMITS = f"it is past the limit of {MAX_OBJECTS} objects or {MAX_DEPTH} levels of them"

_FILLS = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}


class ForbiddenPickle(CheckpointError):
    """The pickle names something that is not on the allow-list."""


class Record:
    """Stands in for an object of the class, or the result of the function, named `kind`."""

    kind: ClassVar[str]
    args: tuple[Any, ...]
    items: dict[Any, Any]
    state: Any

    def __new__(cls, *args: Any) -> "Record":
        record = super().__new__(cls)
        record.args, record.items, record.state = args, {}, None
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value


class _StorageReference(Record):
    kind = "storage"


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, allowed: Container[str], file: Path) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self._allowed = allowed
        self._file = file

    def find_class(self, module: str, name: str) -> type[Record]:
        kind = f"{module}.{name}"
        if kind not in self._allowed:
            raise ForbiddenPickle(
                self._file,
                f"is a pickle that names {kind[:200]!r}, which is not on the allow-list. "
                "Nothing was run.",
            )
        return type("Record", (Record,), {"kind": kind})

    def persistent_load(self, pid: Any) -> Record:
        return _StorageReference(*pid)


def load_pickle(stream: io.BytesIO | io.RawIOBase, allowed: Container[str], file: Path) -> Any:
    """Reads the next pickle of `stream` into plain values and records."""
    start = stream.tell()
    try:
        _scan(stream)
        end = stream.tell()
        stream.seek(start)
        return _Unpickler(stream.read(end - start), allowed, file).load()
    except CheckpointError:
        raise
    except (*MALFORMED, pickle.UnpicklingError, EOFError, MemoryError) as error:
        raise CheckpointError(file, f"is not a valid pickle: {str(error)[:200]}.") from None


@dataclass(slots=True)
class _Extent:
    """How many objects one stands for, with all that it holds, and in how many levels."""

    objects: int = 1
    depth: int = 0


def _scan(stream: Any) -> None:
    """Follow the unpickler's stack, building nothing.

    The unpickler allocates whatever lengths and memo slots claim. It also hashes each key, and a
    tuple of references to tuples can stand for more objects than would ever be hashed.
    """
    stack, marks, memo, repeated = list[_Extent](), list[int](), dict[Any, _Extent](), 0
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        name, operands = opcode.name, opcode.stack_before
        if name.startswith("EXT"):
            raise ValueError("it uses the extension registry")
        if name.endswith(("PUT", "MEMOIZE")):
            if int(argument or 0) > count:
                raise ValueError("a memo slot is out of range")
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith(("GET", "DUP")):
            stack.append(stack[-1] if argument is None else memo[argument])
            if (repeated := repeated + stack[-1].objects - 1) > MAX_OBJECTS:
                raise ValueError(PAST_LIMITS)
        elif name == "MARK":
            marks.append(len(stack))
        else:
            start = len(stack) - len(operands)
            if pickletools.markobject in operands:
                start = marks.pop() - operands.index(pickletools.markobject)
            whole = stack.pop(start) if name in _FILLS else _Extent()
            for part in stack[start:]:
                whole.objects += part.objects
                whole.depth = max(whole.depth, part.depth + 1)
            if whole.depth > 2 * MAX_DEPTH:  # A record's arguments are a level of their own.
                raise ValueError(PAST_LIMITS)
            stack[start:] = [whole] * len(opcode.stack_after)
