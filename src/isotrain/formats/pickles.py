"""Reads a pickle as data.

Nothing that a pickle names is imported or called. Each allowed name becomes a fresh, inert
`Record` class that only remembers its arguments; any other name is refused.
"""

import io
import pickle
import pickletools
from collections.abc import Container
from pathlib import Path
from typing import Any, ClassVar

from isotrain.formats.base import CheckpointError

# What walking through well-formed pickle data of the wrong structure can raise.
MALFORMED = (TypeError, ValueError, LookupError, AttributeError, OverflowError, RecursionError)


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
        # The unpickler allocates whatever lengths and memo slots claim, so scan them first.
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):  # type: ignore[arg-type]
            if opcode.name.endswith("PUT") and int(argument or 0) > count:
                raise ValueError("a memo slot is out of range")
            if opcode.name.startswith("EXT"):
                raise ValueError("it uses the extension registry")
        end = stream.tell()
        stream.seek(start)
        return _Unpickler(stream.read(end - start), allowed, file).load()
    except CheckpointError:
        raise
    except (*MALFORMED, pickle.UnpicklingError, EOFError, MemoryError) as error:
        raise CheckpointError(file, f"is not a valid pickle: {str(error)[:200]}.") from None
