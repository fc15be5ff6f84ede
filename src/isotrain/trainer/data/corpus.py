"""Text files, tokenised once into a flat file of tokens. Memory use does not grow with them."""

import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from isotrain.errors import InputError
from isotrain.formats.staging import sync
from isotrain.trainer.data import records
from isotrain.trainer.data.files import open_text, suffix
from isotrain.trainer.data.tokenizers import Tokenizer

SUFFIXES = (".txt", ".md", ".rst", *records.SUFFIXES)

_VERSION = 1
_ANNOUNCED_BYTES = 20_000_000
_PIECE = 1 << 16  # characters
_BATCH = 1 << 20
# Tokenizers start a new word at a lone space, so a cut before one changes no token.
_UP_TO_LAST_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)


def token_dtype(tokenizer: Tokenizer) -> np.dtype[np.unsignedinteger]:
    return np.dtype("<u2" if tokenizer.size <= 1 << 16 else "<u4")


def tokenised(
    paths: Sequence[Path], tokenizer: Tokenizer, column: str, encoding: str | None, cache: Path
) -> Path:
    """The file in `cache` that holds every document's tokens, each followed by the end token."""
    sources = [(p.resolve(), (s := p.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for p in paths]
    key = ascii((_VERSION, sources, tokenizer.fingerprint, column, encoding))
    target = cache / f"{xxhash.xxh3_128_hexdigest(key.encode())}.tokens"
    if (size := sum(source[1] for source in sources)) > _ANNOUNCED_BYTES and not target.exists():
        print(f"Tokenising {size / 1e6:,.0f} MB once, into {target}", file=sys.stderr)
    pieces = (piece for path in paths for piece in _pieces(path, column, encoding))
    write_once(target, (_encode(batch, tokenizer) for batch in _batches(pieces)))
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


def _pieces(path: Path, column: str, encoding: str | None) -> Iterator[tuple[str, bool]]:
    """Text of bounded length, and whether a document ends with it."""
    if suffix(path) not in records.SUFFIXES:
        yield from _cut(_plain_text(path, encoding))
        return
    for record in records.read_records(path, [column], encoding):
        text = record.values[column]
        if not isinstance(text, str):
            found = "null" if text is None else f"of type {type(text).__name__}"
            raise record.error(f"{column!r} is {found}, where text was expected.")
        if re.search("[\ud800-\udfff]", text):
            raise record.error(f"{column!r} holds half of a surrogate pair, which is not text.")
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        yield from _cut(text[start : start + _PIECE] for start in range(0, len(text), _PIECE))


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
