"""Resume a stream through its own `state_dict`, where it has one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from isotrain.errors import IsotrainError
from isotrain.formats.native.values import encode


def can_seek(stream: Any) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def forget_start(stream: Any) -> bool:
    """Hugging Face's streams would begin every later pass at a loaded state. True for those."""
    if has_start := hasattr(stream, "_starting_state_dict"):
        stream._starting_state_dict = None
    return has_start


@dataclass(frozen=True)
class Bookmark:
    """Where one rank's stream stands: each worker's state, and the `digests` of the batches since.

    The states are those after the last whole turn of the workers, since a DataLoader always begins
    with the first. Reading the later batches again shows whether the states are complete: a shuffle
    buffer, for one, is not in them.
    """

    states: dict[int, Any] = field(default_factory=dict)
    digests: tuple[int, ...] = ()
    # Without workers, the main process's generators before the first of those batches.
    generators: Any = None
    _latest: dict[int, Any] = field(default_factory=dict)
    # A stream may have reset itself by the time that its last, short batch is collated.
    _is_ending: bool = False

    def after(self, worker: int, state: Any, digest: int, is_full: bool, before: Any) -> Bookmark:
        is_ending = self._is_ending or not is_full
        if self._is_ending or worker > max(self._latest, default=-1):
            latest = self._latest | {worker: state}
            generators = self.generators if self.digests else before
            return Bookmark(self.states, (*self.digests, digest), generators, latest, is_ending)
        return Bookmark(self.states | self._latest, (digest,), before, {worker: state}, is_ending)

    def stored(self) -> dict[str, Any]:
        return {"states": self.states, "digests": self.digests, "generators": self.generators}


def is_storable(value: Any) -> bool:
    """Checkpoints hold no pickles."""
    try:
        encode(value, "loader", lambda place, _: place)
    except IsotrainError:
        return False
    return True
