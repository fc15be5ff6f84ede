"""The ways in which an attempt at a job can end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from isotrain.errors import IsotrainError

# 128 + SIGTERM: what a rank exits with when it has saved its state for a pre-emption.
PREEMPTED = 143


@dataclass(frozen=True)
class AttemptOutcome:
    """Why the ranks stopped, or must stop."""

    # "lost": a host went silent. "left": a launcher got a signal. "grown": a host wants to join.
    kind: Literal["done", "failed", "preempted", "lost", "left", "grown"]
    message: str = ""
    rank: int | None = None
    # The error came from another rank's trouble, so a better explanation may yet arrive.
    is_echo: bool = False
    # No restart can follow, because the host that holds the rendezvous has gone.
    is_final: bool = False

    @property
    def is_orderly(self) -> bool:
        """Whether all ranks are alive, and so can save their state before they stop."""
        return self.kind in ("preempted", "left", "grown")


class JobFailed(IsotrainError):
    """A launched job did not finish. The message holds the first failure's rank and traceback."""

    def __init__(self, message: str, rank: int | None = None, exit_code: int = 1) -> None:
        super().__init__(message)
        self.rank = rank
        self.exit_code = exit_code
