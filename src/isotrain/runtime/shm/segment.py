"""Memory that a group's ranks share, and semaphores to wait on inside it."""

from __future__ import annotations

import ctypes
import fcntl
import json
import mmap
import os
import secrets
import sys
import time
from collections.abc import Callable, Sequence

import torch.distributed as dist

from isotrain.errors import IsotrainError
from isotrain.runtime import host

# Each rank has this much address space for its messages. Only touched pages take memory.
AREA = 1 << 38
LINE = 64

_NAP = 0.1
_SPIN = 300e-6

# Calls that cannot block keep the GIL: giving it up could cost a whole switch interval.
_instant, _blocking = ctypes.PyDLL(None), ctypes.CDLL(None)


class Unavailable(Exception):
    """The ranks cannot share memory, for the reason given."""


class Mismatch(IsotrainError):
    """The ranks do not agree on what they exchange."""


class Semaphore:
    """A POSIX semaphore in shared memory. It also orders memory accesses, on any processor."""

    def __init__(self, memory: mmap.mmap, offset: int) -> None:
        self._pointer = ctypes.byref(ctypes.c_char.from_buffer(memory, offset))

    def create(self, value: int = 0) -> None:
        """Initialise it. One rank does so, before any other uses it."""
        if _instant.sem_init(self._pointer, 1, value):
            raise OSError("this system has no semaphores between processes")

    def post(self) -> None:
        _instant.sem_post(self._pointer)

    def take(self) -> bool:
        """Decrement it if that needs no wait."""
        return not _instant.sem_trywait(self._pointer)

    def take_within(self, seconds: float) -> bool:
        """Sleep until it can be decremented, the time is over or a signal arrives."""
        deadline = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
        return not _blocking.sem_timedwait(self._pointer, deadline)


class SharedSegment:
    """A file with no name, which the kernel frees when its last rank ends, however it ends.

    It does not count against /dev/shm. Each rank holds a lock on the byte at its index, which
    tells the others that it is still there.
    """

    def __init__(self, descriptor: int, index: int, ranks: Sequence[int], timeout: float) -> None:
        self.index = index
        self.ranks = tuple(ranks)
        self.size = len(ranks)
        self.timeout = timeout
        self.may_spin = False
        self._descriptor = descriptor
        # Closing any mapping would drop the lock, so all are kept.
        self._mappings: list[mmap.mmap] = []
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, index)

    def map(self, area: int, length: int) -> mmap.mmap:
        """The first `length` bytes of an area."""
        self._mappings.append(mmap.mmap(self._descriptor, length, offset=area * AREA))
        return self._mappings[-1]

    def take(self, semaphore: Semaphore) -> bool:
        """Decrement `semaphore` if that can be done soon. Spin briefly if allowed, then sleep."""
        if self.may_spin:
            end = time.monotonic() + _SPIN
            while time.monotonic() < end:
                if semaphore.take():
                    return True
        return semaphore.take_within(_NAP)

    def wait(self, semaphore: Semaphore, awaited: Callable[[], list[int]]) -> None:
        """Decrement `semaphore`. `awaited` lists the peers that have yet to do their part."""
        if not semaphore.take():
            start = time.monotonic()
            while not self.take(semaphore):
                self.check(awaited, start)

    def check(
        self, awaited: Callable[[], list[int]], start: float, timeout: float | None = None
    ) -> None:
        """Raise if a wait that began at `start` is in vain, or has taken too long."""
        gone = [peer for peer in awaited() if self.has_left(peer)]
        # A peer may have done its part just before it left.
        if gone := [peer for peer in gone if peer in awaited()]:
            raise dist.DistBackendError(f"{self.name(gone)} left the job while it was awaited.")
        if time.monotonic() - start > (timeout := timeout or self.timeout):
            late = self.name(awaited()) or "the other ranks"
            raise dist.DistBackendError(f"Timed out after {timeout:g} s waiting for {late}.")

    def name(self, peers: Sequence[int]) -> str:
        """Peers by their ranks in the job."""
        return ", ".join(f"rank {self.ranks[peer]}" for peer in peers)

    def has_left(self, peer: int) -> bool:
        if peer == self.index:
            return False
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, peer)
        except OSError:
            return False
        return True

    def close(self) -> None:
        """Leave the group. The memory goes with the last view of it."""
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor = -1
        self._mappings.clear()


def share(store: dist.Store, index: int, size: int) -> int:
    """Open on every rank a file that the first one makes. Raises OSError or Unavailable."""
    if index == 0:
        try:
            name = f"isotrain-{secrets.token_hex(8)}"
            descriptor = _create(name, (size + 1) * AREA)
        except OSError as error:
            store.set("segment", json.dumps({"problem": str(error)}))
            raise
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
        store.set("segment", json.dumps({"host": host.identity(), "path": path, "name": name}))
        return descriptor
    offer = json.loads(store.get("segment"))
    if "problem" in offer:
        raise Unavailable(offer["problem"])
    if offer["host"] != host.identity():
        raise Unavailable("they are on different hosts")
    # The name proves that the path is not a stranger's, left by a rank that has since died.
    if offer["name"] not in os.readlink(offer["path"]):  # noqa: PTH115
        raise Unavailable("the first rank has gone")
    return os.open(offer["path"], os.O_RDWR)


def _create(name: str, length: int) -> int:
    if sys.platform != "linux":
        raise OSError("it needs Linux")
    # Not every build of Python has os.memfd_create.
    descriptor: int = _blocking.memfd_create(name.encode(), 1)  # MFD_CLOEXEC
    if descriptor < 0:
        raise OSError("memfd_create failed")
    try:
        os.ftruncate(descriptor, length)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
