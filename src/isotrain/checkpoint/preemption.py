"""Turning SIGTERM into a request that the training loop can act on."""

import os
import signal
import threading
import time
from types import FrameType

EXIT_STATUS = 128 + signal.SIGTERM

# A scheduler and a launcher often both signal at once. Only a later repeat means "now".
_REPEAT_SECONDS = 10.0


class Preemption:
    """Notes SIGTERM, from `listen` on. A handler that the program had set is still called."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._listener: int | None = None
        self._previous = signal.getsignal(signal.SIGTERM)
        self._has_stopped = self.saving = False

    @property
    def requested(self) -> bool:
        return self._since is not None

    def listen(self) -> None:
        # Python lets only the main thread set a handler.
        if self._listener is None and threading.current_thread() is threading.main_thread():
            self._listener = os.getpid()
            self._previous = signal.signal(signal.SIGTERM, self._handle)

    def stop(self) -> None:
        """Put the program's own handler back, or else pass through to it from now on."""
        self._has_stopped = True
        is_on_top = signal.getsignal(signal.SIGTERM) == self._handle
        if is_on_top and threading.current_thread() is threading.main_thread():
            previous = self._previous
            while (
                isinstance(earlier := getattr(previous, "__self__", None), Preemption)
                and earlier._has_stopped
            ):
                previous = earlier._previous
            signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        self._since = now if self._since is None else self._since
        insistent = now - self._since > _REPEAT_SECONDS and not self.saving
        # Unless a later Engine listens, nothing is left that would act on it.
        is_on_top = signal.getsignal(signal.SIGTERM) == self._handle
        insistent |= self._has_stopped and is_on_top and self._previous == signal.SIG_DFL
        # A forked child inherits this handler but has no loop that would stop it.
        if insistent or os.getpid() != self._listener:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        if callable(self._previous):
            self._previous(number, frame)
