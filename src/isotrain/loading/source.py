"""What a prepared loader asks of the source of its batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from isotrain.batch.splitting import Loaded
from isotrain.batch.tracker import RowTracker


class Item(NamedTuple):
    """This rank's shard, a digest of the pass's order so far, and what else a resume needs."""

    loaded: Loaded
    order: int
    place: dict[str, Any]


@dataclass
class Start:
    """Begin a pass at batch `position`, which followed an item with this `order` and `place`.

    The generators are as when the pass was first opened inside `opening`, and as at its first
    batch inside `passing`.
    """

    position: int = 0
    order: int = 0
    place: dict[str, Any] = field(default_factory=dict)
    opening: Callable[[], AbstractContextManager[None]] = nullcontext
    passing: Callable[[], AbstractContextManager[None]] = nullcontext


class Source(Protocol):
    def warm_up(self) -> None:
        """Start persistent workers, as an earlier pass would have."""

    def epoch(self, start: Start) -> Iterator[Item]:
        """Opened at once, as torch does: zipped loaders must draw their seeds in its order."""


def distinct_readers(tracker: RowTracker, first: int | None) -> list[int]:
    """The ranks with a part of their own, by the digest of each one's `first` batch, if it has one.

    Every rank calls it.
    """
    digests = tracker.mesh.host_world.gather_numbers([-1 if first is None else first])
    by_digest = {digest: rank for rank, (digest,) in reversed([*enumerate(digests)]) if digest >= 0}
    if len(readers := sorted(by_digest.values())) > 1:
        tracker.warn(
            "data by rank",
            "The loader's data differs by rank, so each rank reads its own part, and the ranks "
            "take turns to supply a global batch. Every row is trained on once, but not in one "
            "process's order. For that order, give every rank the whole data set, seeded alike.",
        )
    return readers or [0]
