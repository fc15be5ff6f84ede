"""What a process notes during its run, as JSON lines. Reading it needs no torch."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

Entry = dict[str, Any]
# The step, the kind of entry, and which one of that kind within the step.
Key = tuple[int, str, int]

REFERENCE = "reference"


class Journal:
    def __init__(self, folder: Path, name: str) -> None:
        self._path = folder / f"{name}.jsonl"
        self._counts: Counter[tuple[int, str]] = Counter()

    def next_key(self, step: int, kind: str) -> Key:
        return step, kind, self._counts[step, kind]

    def note(self, step: int, kind: str, **fields: Any) -> None:
        entry = {"key": self.next_key(step, kind), **fields}
        self._counts[step, kind] += 1
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")


def read(folder: Path, name: str) -> dict[Key, Entry]:
    """The entries in the order in which they happened."""
    path = folder / f"{name}.jsonl"
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    return {tuple(entry["key"]): entry for entry in map(json.loads, lines)}
