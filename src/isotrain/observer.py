"""How a tool such as `isotrain verify` looks on while somebody else's script trains."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

# Inside `pause(name)`, all ranks are at that call, and can read gradients and weights.
Pause = Callable[[str], AbstractContextManager[None]]


class Observer:
    """Each method is called on every rank, and does nothing unless it is overridden."""

    # A trial run writes no checkpoint, and sends nothing to trackers.
    is_trial = False

    def settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """The `layout` and `exact_random` for a new Engine, from those that the script gave."""
        return given

    def on_engine(self, engine: Any, pause: Pause) -> None:
        """An Engine has been made."""

    def on_batch(self, rows: Any, batch: Any) -> None:
        """A prepared loader gives out this rank's shard of a batch."""

    def on_loss(self, loss: Tensor) -> None:
        """The backward pass of this global loss has finished."""

    def on_gradients(self, parameters: Sequence[Tensor]) -> None:
        """These parameters' gradients are about to be clipped, or used for an update."""

    def on_norm(self, norm: Tensor) -> None:
        """The gradients had this norm before they were clipped."""

    def before_update(self, optimizer: Optimizer) -> None:
        """The script has called `optimizer.step`."""

    def after_update(self, optimizer: Optimizer) -> None:
        """That call is about to return."""

    def on_log(self, values: Any) -> None:
        """The script has called `engine.log`."""

    def on_warning(self, message: str) -> None:
        """Also for a warning that the script filters out."""


NOBODY = Observer()
_observers = [NOBODY]


def current() -> Observer:
    return _observers[-1]


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """The Engines that are made inside, on any thread, report to `observer`."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)
