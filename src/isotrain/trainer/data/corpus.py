"""Text files, tokenised once into a flat file of tokens. Memory use does not grow with them."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from isotrain import environment
from isotrain.errors import InputError
from isotrain.formats.files import sync
from isotrain.trainer.data import records
from isotrain.trainer.data.files import note, open_text, suffix
from isotrain.trainer.data.tokenizers import Tokenizer

SUFFIXES = (".txt", ".md", ".rst", *records.SUFFIXES)

# What `column="text"` stands for in records that have no such column.
_USUAL_COLUMNS = (["text"], ["messages"], ["conversations"], ["prompt", "completion"])
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_NOT_PROSE = re.compile(r'\s*[\[{]\s*["{]|(.*[,;\t|])?"?text"?[,;\t|\n]|[^\0]*\0')
_VERSION = 2
_ANNOUNCED_BYTES = 20_000_000
_PIECE = 1 << 16  # characters
_BATCH = 1 << 20
# Tokenizers start a new word at a lone space, so a cut before one changes no token.
_UP_TO_LAST_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)


def token_dtype(tokenizer: Tokenizer) -> np.dtype[np.unsignedinteger]:
    return np.dtype("<u2" if tokenizer.size <= 1 << 16 else "<u4")


def tokenised(
    paths: Sequence[Path],
    tokenizer: Tokenizer,
    column: str | Sequence[str],
    encoding: str | None,
    cache: Path,
) -> Path:
    """The file in `cache` that holds every document's tokens, each followed by the end token."""
    target = cache_file(paths, (tokenizer.fingerprint, column, encoding), cache)
    if unknown := [path for path in paths if suffix(path) not in SUFFIXES]:
        for path in unknown:
            _require_prose(path, encoding)
        note(f"{unknown[0]} has no known ending: reading it as plain text.")
    named = [column] if isinstance(column, str) else column
    columns = _USUAL_COLUMNS if column == "text" else [named]
    pieces = (piece for path in paths for piece in _pieces(path, columns, encoding, tokenizer))
    write_once(target, (_encode(batch, tokenizer) for batch in _batches(pieces)))
    return target


def cache_folder(cache: Path | None) -> Path:
    return Path(cache) if cache else environment.user_cache_folder() / "tokens"


def cache_file(paths: Sequence[Path], settings: tuple[Any, ...], cache: Path) -> Path:
    """Where these files' tokens are kept. It changes with the files, and with the `settings`."""
    sources = [(p.resolve(), (s := p.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for p in paths]
    key = ascii((_VERSION, sources, *settings))
    target = cache / f"{xxhash.xxh3_128_hexdigest(key.encode())}.tokens"
    if (size := sum(source[1] for source in sources)) > _ANNOUNCED_BYTES and not target.exists():
        note(f"Tokenising {size / 1e6:,.0f} MB once, into {target}")
    return target


def write_once(target: Path, blocks: Iterable[bytes]) -> None:
    """Write a file of the cache unless it is there. Nobody ever sees a part of it."""
    if target.exists():
        return
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, suffix=".partial") as folder:
            partial = Path(folder, target.name)
            with partial.open("wb") as file:
                file.writelines(blocks)
            sync(partial)
            partial.replace(target)
    except OSError as error:
        raise InputError(
            f"Cannot write to {target.parent}: {error.strerror}. Give another `cache` folder."
        ) from None


def _encode(batch: Sequence[tuple[str, bool]], tokenizer: Tokenizer) -> bytes:
    tokens: list[int] = []
    for encoded, (_, last) in zip(tokenizer.encode([t for t, _ in batch]), batch, strict=True):
        tokens += encoded
        if last:
            tokens.append(tokenizer.end)
    return np.array(tokens, token_dtype(tokenizer)).tobytes()


def _batches(pieces: Iterable[tuple[str, bool]]) -> Iterator[list[tuple[str, bool]]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0]) + 64
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _pieces(
    path: Path, columns: records.Columns, encoding: str | None, tokenizer: Tokenizer
) -> Iterator[tuple[str, bool]]:
    """Text of bounded length, and whether a document ends with it."""
    if suffix(path) not in records.SUFFIXES:
        yield from _cut(_plain_text(path, encoding))
        return
    for record in records.read_records(path, columns, encoding):
        text = _document(record, tokenizer)
        if re.search("[\ud800-\udfff]", text):
            raise record.error(
                f"{_names(record)} holds half of a surrogate pair, which is not text."
            )
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        yield from _cut(text[start : start + _PIECE] for start in range(0, len(text), _PIECE))


def _document(record: records.Record, tokenizer: Tokenizer) -> str:
    """The texts of a record's columns joined, or their chat. A null is an empty text."""
    parts = [value for value in record.values.values() if value not in (None, "")]
    if all(isinstance(part, str) for part in parts):
        return ("" if list(record.values) == ["prompt", "completion"] else "\n").join(parts)
    try:
        chat = [_message(message) for part in parts for message in part]
        if getattr(tokenizer.pretrained, "chat_template", None) and chat:
            return str(tokenizer.pretrained.apply_chat_template(chat, tokenize=False))
        return "\n".join(message["role"] + ": " + message["content"] for message in chat)
    except Exception as error:  # A template may raise anything.
        raise record.error(
            f"{_names(record)} is neither text nor messages with a role and a content ({error!r})."
        ) from None


def _message(given: dict[str, Any]) -> dict[str, Any]:
    if "role" not in given:
        given = {"role": given["from"], "content": given["value"]}
    role = given["role"].strip().lower()
    return given | {"role": _SHAREGPT_ROLES.get(role, role)}


def _names(record: records.Record) -> str:
    return " with ".join(map(repr, record.values))


def _require_prose(path: Path, encoding: str | None) -> None:
    """A name without a known ending may hide records, or no text at all."""
    with open_text(path, encoding) as file:
        file.reconfigure(errors="replace")
        if _NOT_PROSE.match(start := file.read(4096)) or start.count("\ufffd") > len(start) / 20:
            raise InputError(
                f"Cannot tell the format of {path}. Name it with {', '.join(SUFFIXES)}."
            )


def _plain_text(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as file:
        line = 1
        while block := file.read(_PIECE):
            before, nul, _ = block.partition("\0")
            line += before.count("\n")
            if nul:
                raise InputError(
                    f"{path}, line {line}: a NUL byte. This is not text, or is UTF-16 without a "
                    "byte order mark: then give its `encoding`, such as utf-16-le."
                )
            yield block.replace("\ufeff", "").replace("\x1a", "")


def _cut(blocks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """One document, without the white space around it, in pieces that end between words."""
    rest, begun = "", False
    for block in blocks:
        rest += block if begun else block.lstrip()
        begun = begun or bool(rest)
        if len(rest) > _PIECE:
            match = _UP_TO_LAST_SPACE.match(rest, len(rest) - _PIECE)
            end = match.end() if match else max(len(rest.rstrip()), len(rest) - _PIECE)
            yield rest[:end], False
            rest = rest[end:]
    if begun:
        yield rest.rstrip(), True
