"""JSON, CSV, Parquet and Arrow files as streams of records that know where they stand."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from isotrain.errors import InputError, suggest
from isotrain.extras import require
from isotrain.formats.untrusted import file_size
from isotrain.trainer.data.files import note, open_text, suffix

MAX_RECORD_CHARACTERS = 1 << 26
MAX_TITLE_LINES = 20

_JSON = (".jsonl", ".json", ".ndjson", ".jsonlines", ".jl", ".ldjson")
_CSV = (".csv", ".tsv", ".tab")
_PARQUET = (".parquet", ".pq", ".parq")
SUFFIXES = (*_JSON, *_CSV, *_PARQUET, ".arrow", ".feather")

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
# Files that were joined with `cat` have a byte order mark at each seam.
_BETWEEN_OBJECTS = re.compile(r"[\s,\ufeff\x1a]*")
_STRAY_QUOTE = re.compile(r'(?:^|\t) *"(?!(?:[^"\t]|"")*+" *(?:\t|$))')
# No name, or the one that pandas or R gives to its row index.
_UNNAMED = re.compile(r"|unnamed: [\d.]+|__index_level_\d+__|\.\.\.\d+")

Columns = Sequence[Sequence[str]]
"""Sets of column names, of which the first that a record has is read."""


class Record(NamedTuple):
    """The values by column, and the place to name in an error."""

    values: dict[str, Any]
    place: str

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place}: {problem}")


def read_records(
    path: Path, columns: Columns, encoding: str | None = None, others: bool = False
) -> Iterator[Record]:
    """The values of `columns`, which match names in any case, and with `others` all the rest."""
    if suffix(path) not in SUFFIXES:
        raise InputError(f"Cannot tell the format of {path}. Name it with {', '.join(SUFFIXES)}.")
    if suffix(path) in (*_JSON, *_CSV):
        is_csv = suffix(path) in _CSV
        with open_text(path, encoding, spreadsheet=is_csv) as file:
            yield from (_csv if is_csv else _json)(file, path, columns, others)
    else:
        yield from _arrow(path, columns, others)


def _select(names: Sequence[str], choices: Columns, others: bool, place: str) -> dict[str, int]:
    """The position among `names` of each column to read."""
    positions = {}
    for column in _present(names, choices) or choices[0]:
        matches = [i for i, name in enumerate(names) if name == column]
        matches = matches or [i for i, name in enumerate(names) if _key(name) == _key(column)]
        if not matches:
            advice = suggest(column, [name[:40] for name in names[:40]]) if names else ""
            raise InputError(f"{place}: there is no {column!r}. {advice}".strip())
        if len(matches) > 1:
            raise InputError(f"{place}: {column!r} is there twice. Keep one.")
        positions[column] = matches[0]
    taken = set(positions.values())
    for position, name in enumerate(names if others else ()):
        if position in taken or _UNNAMED.fullmatch(_key(name)):
            continue
        if positions.setdefault(_key(name), position) != position:
            raise InputError(f"{place}: {name!r} is there twice. Keep one.")
    return positions


def _present(names: Sequence[str], choices: Columns) -> Sequence[str]:
    keys = set(map(_key, names))
    return next((columns for columns in choices if keys.issuperset(map(_key, columns))), ())


def _key(name: str) -> str:
    return name.strip().casefold()


def _json(file: TextIO, path: Path, columns: Columns, others: bool) -> Iterator[Record]:
    """Objects one after another, or in one array. Only one is in memory at a time."""
    decode = json.JSONDecoder(strict=False).raw_decode
    text, in_array = re.subn(r"\A(\s*)\[", r"\1", file.read(1 << 16))
    at, line = 0, 1
    while True:
        start = _BETWEEN_OBJECTS.match(text, at).end()  # type: ignore[union-attr]
        at, line = start, line + text.count("\n", at, start)
        place = f"{path}, line {line}"
        try:
            record, at = decode(text, start)
        except (ValueError, RecursionError) as error:
            text, at = text[start:], 0
            if len(text) <= MAX_RECORD_CHARACTERS and (more := file.read(len(text) + (1 << 16))):
                text += more
                continue
            if re.fullmatch("]" * in_array + _BETWEEN_OBJECTS.pattern, text):
                return
            problem = getattr(error, "msg", "too deeply nested") if text else "it is cut short"
            raise InputError(
                f"{place}: not valid JSON ({problem}). Write one object on each line, or an array "
                f"of objects, each of at most {MAX_RECORD_CHARACTERS:,} characters."
            ) from None
        if not isinstance(record, dict):
            raise InputError(f'{place}: expected an object, as in {{"{columns[0][0]}": ...}}.')
        values, positions = list(record.values()), _select(list(record), columns, others, place)
        yield Record({name: values[i] for name, i in positions.items()}, place)
        line += text.count("\n", start, at)


def _csv(file: TextIO, path: Path, columns: Columns, others: bool) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    top = list(itertools.islice(_lines(file, path), MAX_TITLE_LINES + 1))
    titles, delimiter = _find_header(top, columns)
    dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    if delimiter == "\t" and _has_bare_quotes(_lines(file, path, titles)):
        note(f"{path} has unpaired quotes: reading each line as a row, and quotes as text.")
        dialect["quoting"] = csv.QUOTE_NONE
    reader = csv.reader(_lines(file, path, titles), skipinitialspace=True, **dialect)
    header: list[str] = []
    while True:
        place = f"{path}, line {titles + reader.line_num + 1}"
        try:
            cells = [cell.strip().strip("\x1a") for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise InputError(
                f"{place}: not valid CSV ({error}). Close each quote, and double those inside."
            ) from None
        if not any(cells):
            continue
        if not header:
            header = cells[: max(i for i, cell in enumerate(cells, 1) if cell)]
            positions = _select(header, columns, others, place)
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise InputError(
                f"{place}: {len(cells)} fields, but the header has {len(header)}. "
                f"Put quotes around a value that holds {delimiter!r} or a line break."
            )
        if cells[: len(header)] != header:
            yield Record({name: cells[i] for name, i in positions.items()}, place)


def _lines(file: TextIO, path: Path, skipped: int = 0) -> Iterator[str]:
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise InputError(f"{path}, line {number}: over {MAX_RECORD_CHARACTERS:,} characters.")
        if number > skipped:
            yield line.removeprefix("\ufeff")


def _find_header(lines: Sequence[str], columns: Columns) -> tuple[int, str]:
    """How many lines stand above the first that names the columns, and its delimiter."""
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if _present(names, columns):
                # With one column, nothing shows which character the writer would have quoted.
                return number, delimiter if len(names) > 1 else _NO_DELIMITER
    first = next((line for line in lines if line.strip()), "")
    return 0, max(_DELIMITERS, key=first.count)


def _has_bare_quotes(lines: Iterator[str]) -> bool:
    """Many TSV files quote nothing: each line is a whole row, though a quote may start a field."""
    if '"' in (header := next(lines)):
        return False
    tabs, stray = header.rstrip().count("\t"), False
    for line in filter(str.strip, lines):
        if not line.rstrip().count("\t") <= tabs <= line.count("\t"):
            return False
        stray = stray or bool(_STRAY_QUOTE.search(line))
    return stray


def _arrow(path: Path, columns: Columns, others: bool) -> Iterator[Record]:
    arrow = require("pyarrow", "recipes", "Reading Parquet and Arrow")
    kind = "Parquet" if suffix(path) in _PARQUET else "Arrow"
    file_size(path)  # Refuses a git-lfs pointer.
    try:
        with (arrow.OSFile if kind == "Parquet" else arrow.memory_map)(str(path)) as source:
            if kind == "Parquet":
                file = require("pyarrow.parquet", "recipes", "Reading Parquet").ParquetFile(source)
                schema = file.schema_arrow
            else:  # The `datasets` library writes streams.
                is_stream = source.read_at(6, 0) != b"ARROW1"
                file = (arrow.ipc.open_stream if is_stream else arrow.ipc.open_file)(source)
                schema = file.schema
            index = (schema.pandas_metadata or {}).get("index_columns", ())
            asked = set(map(_key, _present(schema.names, columns)))
            names = [name for name in schema.names if name not in index or _key(name) in asked]
            stored = {c: names[i] for c, i in _select(names, columns, others, str(path)).items()}
            if kind == "Parquet":
                batches = file.iter_batches(1024, columns=list(stored.values()))
            else:
                batches = file.read_all().select(list(stored.values())).to_batches(1024)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, row in enumerate(rows, 1):
                yield Record({c: row[name] for c, name in stored.items()}, f"{path}, row {number}")
    except (OSError, UnicodeError, arrow.ArrowException) as error:
        raise InputError(f"Cannot read {path} as {kind}: {error}") from None
