"""The config and tokenizer files that travel with a model's weights."""

import shutil
from collections.abc import Mapping
from pathlib import Path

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
            shutil.copyfile(source, folder / name)
