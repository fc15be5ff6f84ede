"""The config and tokenizer files that travel with a model's weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from isotrain.formats.untrusted import file_size, parse_json, read_json

PATTERNS = (
    "config.json",
    "*_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "normalizer.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "*.model",
    "*.spm",
    "*.tiktoken",
)


def find_side_files(folder: Path) -> dict[str, Path | bytes]:
    found = {path for pattern in PATTERNS for path in folder.glob(pattern) if path.is_file()}
    return {path.name: path for path in sorted(found) if not path.name.startswith(".")}


def write_side_files(folder: Path, files: Mapping[str, Path | bytes]) -> None:
    for name, source in files.items():
        if isinstance(source, bytes):
            (folder / name).write_bytes(source)
        else:
            file_size(source)  # Tokenizers are often left as git-lfs pointers.
            (folder / name).write_bytes(source.read_bytes())


def side_bytes(files: Mapping[str, Path | bytes], name: str) -> bytes:
    """What one of the files holds, or nothing if there is no such file."""
    source = files.get(name, b"")
    return source if isinstance(source, bytes) else source.read_bytes()


def side_json(files: Mapping[str, Path | bytes], name: str) -> dict[str, Any]:
    """The object in one of the files, or an empty one if there is no such file."""
    source = files.get(name, b"{}")
    return parse_json(source, Path(name)) if isinstance(source, bytes) else read_json(source)


def json_bytes(value: dict[str, Any]) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
