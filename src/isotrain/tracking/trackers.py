"""A run's trackers behind one `log`."""

from __future__ import annotations

import atexit
import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from isotrain.errors import InputError, WarnOnce, suggest
from isotrain.formats.files import locate
from isotrain.formats.remote import RemotePath
from isotrain.tracking.base import Tracker, plain
from isotrain.tracking.local import JsonLines, TensorBoard
from isotrain.tracking.services import MLflow, WeightsAndBiases

LogWith = str | Tracker | Sequence[str | Tracker] | None
Options = Mapping[str, Mapping[str, Any]]

_BUILT_IN: dict[str, Callable[..., Tracker]] = {
    "jsonl": JsonLines,
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
}


class Trackers:
    """Every rank checks the choice of trackers; the main process opens them when first used.

    `log_with` holds names, `"all"` for every installed one, and `Tracker` objects. A `directory`
    without `log_with` means JSON Lines. A tracker's failure is a warning, and never ends the run.
    """

    def __init__(
        self,
        log_with: LogWith = None,
        directory: str | os.PathLike[str] | None = None,
        is_main: bool = True,
    ) -> None:
        self.choices = _choices(log_with or ("jsonl" if directory else ()))
        self.directory = locate(directory or "logs").absolute()
        if self.choices and isinstance(self.directory, RemotePath):
            raise InputError(
                f"Trackers append to their files, which {self.directory} does not allow. Give the "
                "logs a folder on a disk."
            )
        self._is_main = is_main
        self._open: list[Tracker] | None = None
        self._warn = WarnOnce()
        self._paused_until: dict[str, float] = {}

    def open(self, project: str | None = None, options: Options | None = None) -> list[Tracker]:
        """Start the trackers, unless they run already. `options` go to each library, by name."""
        if self._is_main and self.choices and self._open is None:
            self._open = []
            for choice in self.choices:
                if not isinstance(choice, str):
                    self._open.append(choice)
                    continue
                with self.guard(choice, "start, and records nothing"):
                    own = (options or {}).get(choice, {})
                    self._open.append(_BUILT_IN[choice](self.directory, project, **own))
            # Registered after the libraries' own exit handlers, so that it runs before them.
            atexit.register(self.close)
        return self._open or []

    def log(
        self, values: Mapping[str, Any], step: int | None = None, options: Options | None = None
    ) -> None:
        if not isinstance(values, Mapping):
            raise InputError(
                f"log takes names with values, as in {{'loss': loss}}, not {type(values).__name__}."
            )
        if trackers := self.open():
            values, step = plain(values), None if step is None else int(step)
        for tracker in trackers:
            if time.monotonic() >= self._paused_until.get(tracker.name, 0):
                with self.guard(tracker.name, "record some values"):
                    tracker.log(values, step, **(options or {}).get(tracker.name, {}))

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        for tracker in self.open():
            with self.guard(tracker.name, "record the settings"):
                tracker.log_settings(plain(settings))

    def close(self) -> None:
        atexit.unregister(self.close)
        trackers, self._open = self._open or [], None
        for tracker in reversed(trackers):
            with self.guard(tracker.name, "close"):
                tracker.close()

    @contextlib.contextmanager
    def guard(self, name: str, task: str) -> Iterator[None]:
        """Warn once of each kind of failure."""
        start = time.monotonic()
        try:
            yield
        except Exception as error:
            # A server that is down fails slowly, while every rank waits.
            if (lost := time.monotonic() - start) > 5:
                self._paused_until[name] = start + 20 * lost
            problem = f"The tracker {name} could not {task}: {type(error).__name__}"
            self._warn(problem, f"{problem}: {error}. The run goes on.")


def _choices(log_with: LogWith) -> list[str | Tracker]:
    choices: list[str | Tracker] = []
    for entry in log_with if isinstance(log_with, list | tuple) else [log_with]:
        if isinstance(entry, str):
            for word in filter(None, map(str.strip, entry.lower().split(","))):
                choices += [name for name in _names(word) if name not in choices]
        elif isinstance(entry, Tracker):
            choices.append(entry)
        else:
            raise InputError(
                f"log_with takes names and instances of isotrain.Tracker, not {entry!r}."
            )
    return choices


def _names(word: str) -> list[str]:
    if word in ("all", "none"):
        return [name for name in _BUILT_IN if word == "all" and _is_installed(name)]
    if word not in _BUILT_IN:
        raise InputError(
            f"isotrain has no tracker {word!r}. {suggest(word, _BUILT_IN)} "
            "For another service, pass an instance of isotrain.Tracker."
        )
    if not _is_installed(word):
        raise InputError(f"log_with={word!r} needs a package: pip install 'isotrain[{word}]'")
    return [word]


def _is_installed(name: str) -> bool:
    if name == "jsonl":
        return True
    # A folder of logs named `wandb` looks like a namespace package, which has no origin.
    spec = find_spec(name)
    return spec is not None and spec.origin is not None
