"""Trackers that write files: JSON Lines and TensorBoard."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from isotrain.tracking.base import Tracker, warn_left_out


class JsonLines(Tracker):
    """Appends one JSON object for each call to `metrics.jsonl`, so a resumed run carries on."""

    name = "jsonl"

    def __init__(self, directory: Path, project: str | None = None) -> None:
        self._folder = directory / (project or "")
        self._folder.mkdir(parents=True, exist_ok=True)
        self._file = (self._folder / "metrics.jsonl").open("ab+", buffering=0)
        if self._file.tell():
            self._file.seek(-1, os.SEEK_END)
            if self._file.read(1) != b"\n":
                self._file.write(b"\n")  # A killed run left half a line.

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        record: dict[str, Any] = {"step": step, "timestamp": round(time.time(), 3)}
        for key, value in values.items():
            taken = record.get(key) is not None and record[key] != value
            record[f"logged/{key}" if taken else key] = value
        self._file.write(_encode(record))

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        (self._folder / "settings.json").write_bytes(_encode(settings))

    def close(self) -> None:
        self._file.close()


def _encode(record: Mapping[str, Any]) -> bytes:
    values = {key: _finite(value) for key, value in record.items()}
    text = json.dumps(values, ensure_ascii=False, default=str)
    return (text + "\n").encode(errors="backslashreplace")


def _finite(value: Any) -> Any:
    """JSON has no NaN or Infinity, so those become the strings that `float` reads."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return [_finite(item) for item in value] if isinstance(value, list) else value


class TensorBoard(Tracker):
    """Numbers become scalars, and strings text."""

    name = "tensorboard"

    def __init__(self, directory: Path, project: str | None = None, **options: Any) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Scripts add images through `writer`.
        self.tracker = self.writer = SummaryWriter(
            str(directory / (project or "")), **({"flush_secs": 5} | options)
        )

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        for key, value in values.items():
            if isinstance(value, int | float):
                self.writer.add_scalar(key, value, step)
            elif isinstance(value, str):
                self.writer.add_text(key, value, step)
            elif value is not None:
                warn_left_out("TensorBoard", key, value)

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        simple = {k: v if isinstance(v, int | float) else str(v) for k, v in settings.items()}
        self.writer.add_hparams(simple, {}, run_name=".")

    def close(self) -> None:
        self.writer.close()
