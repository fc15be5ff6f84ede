"""The handles that torch.distributed gives back, and the order in which operations run."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from isotrain.runtime.shm.mail import Mail, Receipt
from isotrain.runtime.shm.segment import Mismatch, SharedSegment


class FinishedWork(dist.Work):
    """An operation that is already complete."""

    def __init__(self, tensors: Any) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> Any:
        self.wait()
        return self._tensors

    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self.result())
        return future


class QueuedWork(FinishedWork):
    """A collective on the group's thread."""

    def __init__(self, tensors: Any, outcome: Future[None], hurry: Callable[[], None]) -> None:
        super().__init__(tensors)
        self._outcome = outcome
        self._hurry = hurry

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._outcome.done():
            self._hurry()
        self._outcome.result(timeout.total_seconds() if timeout else None)
        return True

    def is_completed(self) -> bool:
        return self._outcome.done()

    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()
        tensors = self._tensors

        def settle(outcome: Future[None]) -> None:
            if isinstance(error := outcome.exception(), Exception):
                future.set_exception(error)
            else:
                future.set_result(tensors)

        self._outcome.add_done_callback(settle)
        return future


class Receiving(FinishedWork):
    """A receive, whose copy is made by the thread that waits for it."""

    def __init__(self, tensors: Any, mail: Mail, receipt: Receipt) -> None:
        super().__init__(tensors)
        self._mail, self._receipt = mail, receipt

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._mail.wait(self._receipt, timeout.total_seconds() if timeout else None)
        return True

    def is_completed(self) -> bool:
        return self._mail.poll(self._receipt) and self.wait()

    def source_rank(self) -> int:
        assert self._receipt.source is not None, "the receive has been waited for"
        return self._receipt.source

    _source_rank = source_rank


class Lane:
    """Runs a group's collectives in the order that they were started.

    Asynchronous ones go to a thread that sleeps while it waits for its peers. It overlaps the
    caller's work where a core is spare, and where none is it takes only the time of its copies.
    """

    def __init__(self, segment: SharedSegment, spin: bool) -> None:
        self._segment = segment
        self._spin = segment.may_spin = spin
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._latest: Future[Any] | None = None
        self._failure: str | None = None

    def run(self, operation: Callable[[], Any]) -> Any:
        """Run `operation` on this thread, after those that are queued."""
        if self._latest is not None:
            self.hurry()
            self._latest.exception()
            self._latest = None
        return self._attempt(operation)

    def submit(self, operation: Callable[[], Any]) -> Future[Any]:
        """Queue `operation` for the group's thread."""
        self._check()
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="isotrain-shm", daemon=True)
            self._thread.start()
        self._segment.may_spin = False
        self._latest = Future()
        self._queue.put((operation, self._latest))
        return self._latest

    def hurry(self) -> None:
        """The caller has nothing else to do, so its core may be spent on spinning."""
        self._segment.may_spin = self._spin

    def close(self) -> None:
        """Abandon what has not finished, and end the thread."""
        self._failure = "it was destroyed"
        self._segment.timeout = 0
        if self._thread is not None:
            self._queue.put(None)
            self._thread.join()
            self._thread = None

    def _serve(self) -> None:
        while (entry := self._queue.get()) is not None:
            try:
                entry[1].set_result(self._attempt(entry[0]))
            except Exception as error:
                entry[1].set_exception(error)
            del entry

    def _attempt(self, operation: Callable[[], Any]) -> Any:
        self._check()
        try:
            return operation()
        except Mismatch:
            # Every rank finds it in the same round, so they are still in step.
            raise
        except BaseException as error:
            self._failure = f"an earlier collective was cut short by {error!r}"
            raise

    def _check(self) -> None:
        if self._failure is not None:
            raise dist.DistBackendError(f"This process group cannot be used: {self._failure}.")
