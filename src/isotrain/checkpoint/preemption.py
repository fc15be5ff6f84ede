"""Turning SIGTERM into a request that the training loop can act on."""

import atexit
import os
import signal
import threading
import time
from contextlib import suppress
from types import FrameType

from isotrain.runtime.phase import Phase

EXIT_STATUS = 128 + signal.SIGTERM

# A scheduler and a launcher often both signal at once. Only a later repeat means "now".
_REPEAT_SECONDS = 10.0


class Preemption:
    """Notes SIGTERM, from `listen` on. A handler that the program had set is still called."""

    def __init__(self, phase: Phase) -> None:
        self._phase = phase
        self._since: float | None = None
        self._listener: int | None = None
        self._previous = signal.getsignal(signal.SIGTERM)
        self._has_stopped = self._speaks = self.saving = self.has_saved = False

    @property
    def requested(self) -> bool:
        return self._since is not None

    def listen(self, speaks: bool) -> None:
        # Python lets only the main thread set a handler.
        if self._listener is None and threading.current_thread() is threading.main_thread():
            self._listener, self._speaks = os.getpid(), speaks
            self._previous = signal.signal(signal.SIGTERM, self._handle)
            atexit.register(self._admit)

    def stop(self) -> None:
        """Put the program's own handler back, or else pass through to it from now on."""
        self._has_stopped = True
        atexit.unregister(self._admit)
        self._admit()
        is_on_top = signal.getsignal(signal.SIGTERM) == self._handle
        if is_on_top and threading.current_thread() is threading.main_thread():
            previous = self._previous
            while (
                isinstance(earlier := getattr(previous, "__self__", None), Preemption)
                and earlier._has_stopped
            ):
                previous = earlier._previous
            signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)

    def _admit(self) -> None:
        """A process that is killed cannot, and then its launcher does."""
        if self._speaks and self.requested and not self.has_saved and os.getpid() == self._listener:
            self._speaks = False
            # In a signal handler, where the lock of sys.stderr may be held.
            with suppress(OSError):
                os.write(2, b"isotrain: nothing was saved after SIGTERM.\n")

    def _handle(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        self._since = now if self._since is None else self._since
        self._phase.is_terminated = True
        insistent = now - self._since > _REPEAT_SECONDS and not self.saving
        # Unless a later Engine listens, nothing is left that would act on it.
        is_on_top = signal.getsignal(signal.SIGTERM) == self._handle
        insistent |= self._has_stopped and is_on_top and self._previous == signal.SIG_DFL
        # A forked child inherits this handler but has no loop that would stop it.
        if insistent or os.getpid() != self._listener:
            self._admit()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        if callable(self._previous):
            self._previous(number, frame)
