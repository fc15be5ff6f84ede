"""What a data file's name says of it, and opening it as text in whichever way it was saved."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from isotrain import environment
from isotrain.errors import InputError
from isotrain.extras import zstd
from isotrain.formats.untrusted import file_size
from isotrain.text import encoding_of

_COMPRESSIONS: dict[str, Any] = {".gz": gzip, ".gzip": gzip, ".bz2": bz2, ".xz": lzma}
_COMPRESSIONS |= {".zst": zstd, ".zstd": zstd}
_ENDINGS = re.compile(rf"({'|'.join(map(re.escape, _COMPRESSIONS))}|[.-]\d+(-of-\d+)?)+$")


def suffix(path: Path) -> str:
    """The suffix that names the format: in lower case, and before any `.gz` or part number."""
    return Path(_ENDINGS.sub("", path.name.lower())).suffix


def note(message: str) -> None:
    if environment.membership().rank == 0:
        print(message, file=sys.stderr)


@contextmanager
def open_text(
    path: Path, encoding: str | None, spreadsheet: bool = False
) -> Iterator[io.TextIOWrapper]:
    """The file with plain line ends. A byte order mark beats `encoding`, which beats UTF-8.

    Excel writes Windows-1252 unless asked otherwise, so a `spreadsheet` may be in that too.
    """
    file_size(path)  # Refuses a git-lfs pointer.
    try:
        with _COMPRESSIONS.get(path.suffix.lower(), io).open(path, "rb") as stream:
            found = encoding_of(stream.read(4), windows=False)
            if found == "utf-8":
                found = encoding or (_spreadsheet_encoding(stream, path) if spreadsheet else found)
            stream.seek(0)
            try:
                file = io.TextIOWrapper(stream, found)
            except LookupError:
                raise InputError(f"{found!r} is not a text encoding. Try cp1252.") from None
            try:
                yield file
            except UnicodeError:
                file.seek(0)
                file.reconfigure(errors="replace")
                line = next((n for n, text in enumerate(file, 1) if "\ufffd" in text), 1)
                raise InputError(
                    f"{path}, line {line}: this is not {found.removesuffix('-sig').upper()} text. "
                    "Save the file as UTF-8, or give its `encoding`, such as cp1252."
                ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from None


def _spreadsheet_encoding(stream: io.BufferedReader, path: Path) -> str:
    stream.seek(0)
    line = next((line for line in stream if not line.isascii()), b"")
    runs = re.findall(rb"[\x80-\xff]+", line)
    # Western words are mostly ASCII. Any other script would be garbled.
    found = encoding_of(b" %b " % b" ".join(runs), windows=all(len(run) < 4 for run in runs))
    if found == "utf-8":
        return "utf-8"
    note(f"{path} is not UTF-8: reading it as {found}. If that is wrong, give its `encoding`.")
    return found
