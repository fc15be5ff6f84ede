"""P2P send and receive over shared memory.

A sender copies a message into its own area of the segment and is done: it never waits for the
receiver, and no thread has to keep the transfer going. The envelopes for each receiver form a
linked list, whose last entry is reserved but not yet written.
"""

from __future__ import annotations

import mmap
import struct
import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np

from isotrain.runtime.shm.arrays import Bytes, Views
from isotrain.runtime.shm.segment import LINE, Mismatch, Semaphore, SharedSegment

# An envelope: a line for a semaphore that says "read", and a line for these fields.
_FIELDS = struct.Struct("qqqq32s")  # payload's offset and length, tag, next envelope, dtype
_ENVELOPE = 2 * LINE
# The pages of a longer message go back to the system once it is read. Others are used again.
_KEPT = 64 << 20


@dataclass(eq=False)
class Receipt:
    """A receive that has been posted. `source` is None until known, if any will do."""

    views: Views
    data: Bytes
    dtype: str
    source: int | None
    tag: int
    done: bool = False
    error: Mismatch | None = None


class Mail:
    """Messages with the same sender and tag arrive in the order that they were sent."""

    def __init__(self, segment: SharedSegment) -> None:
        self._segment = segment
        index, size = segment.index, segment.size
        # An area starts with each receiver's bell, then each receiver's first envelope.
        self._end = size * (LINE + _ENVELOPE)
        self._areas: dict[int, mmap.mmap] = {}
        self._tails = [size * LINE + peer * _ENVELOPE for peer in range(size)]
        self._heads = [self._tails[index]] * size
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._unread: list[deque[tuple[Semaphore, int, int, int]]] = [deque() for _ in range(size)]
        self._posted: list[Receipt] = []
        self._unclaimed: list[tuple[int, int, int]] = []
        self._lock = threading.Lock()
        self._bells = [Semaphore(self._area(index, self._end), peer * LINE) for peer in range(size)]
        for bell in self._bells:
            bell.create()

    def send(self, data: Bytes, dtype: str, peer: int, tag: int) -> None:
        with self._lock:
            self._reclaim()
            envelope, payload = self._tails[peer], self._allocate(len(data))
            self._tails[peer] = following = self._allocate(_ENVELOPE)
            area = self._area(self._segment.index, self._end)
            np.frombuffer(area, np.uint8, len(data), payload)[:] = data
            fields = (payload, len(data), tag, following, dtype.encode())
            _FIELDS.pack_into(area, envelope + LINE, *fields)
            read = Semaphore(area, envelope)
            read.create()
            self._unread[peer].append((read, envelope, payload, len(data)))
            self._bells[peer].post()

    def post(self, views: Views, data: Bytes, dtype: str, source: int | None, tag: int) -> Receipt:
        """Claim the next message with this tag. It is copied when polled or waited for."""
        receipt = Receipt(views, data, dtype, source, tag)
        with self._lock:
            for message in self._unclaimed:
                if _fits(receipt, *message[:2]):
                    self._unclaimed.remove(message)
                    self._deliver(receipt, message[0], message[2])
                    return receipt
            self._posted.append(receipt)
        return receipt

    def poll(self, receipt: Receipt) -> bool:
        """Whether the message has arrived."""
        for peer in self._senders(receipt):
            while not receipt.done and self._bell(peer).take():
                self._collect(peer)
        return receipt.done

    def wait(self, receipt: Receipt, timeout: float | None) -> None:
        start, senders = time.monotonic(), self._senders(receipt)

        def awaited() -> list[int]:
            if self.poll(receipt):
                return []
            return [peer for peer in senders if not self._segment.has_left(peer)] or senders

        while not self.poll(receipt):
            if receipt.source is None:
                time.sleep(1e-3)
            elif self._segment.take(self._bell(receipt.source)):
                self._collect(receipt.source)
                continue
            self._segment.check(awaited, start, timeout)
        if receipt.error is not None:
            raise receipt.error

    def _senders(self, receipt: Receipt) -> list[int]:
        if receipt.source is not None:
            return [receipt.source]
        return [peer for peer in range(self._segment.size) if peer != self._segment.index]

    def _bell(self, sender: int) -> Semaphore:
        start = self._segment.index * LINE
        return Semaphore(self._area(sender, start + LINE), start)

    def _collect(self, sender: int) -> None:
        """Take the next envelope from `sender`, whose bell has rung."""
        with self._lock:
            envelope = self._heads[sender]
            area = self._area(sender, envelope + _ENVELOPE)
            _, _, tag, self._heads[sender], _ = _FIELDS.unpack_from(area, envelope + LINE)
            for receipt in self._posted:
                if _fits(receipt, sender, tag):
                    self._posted.remove(receipt)
                    self._deliver(receipt, sender, envelope)
                    return
            self._unclaimed.append((sender, tag, envelope))

    def _deliver(self, receipt: Receipt, sender: int, envelope: int) -> None:
        payload, length, _, _, name = _FIELDS.unpack_from(self._areas[sender], envelope + LINE)
        area, dtype = self._area(sender, payload + length), name.rstrip(b"\0").decode()
        if (length, dtype) == (len(receipt.data), receipt.dtype):
            receipt.data[:] = np.frombuffer(area, np.uint8, length, payload)
            receipt.views.finish()
        else:
            receipt.error = Mismatch(
                f"{self._segment.name([sender])} sent {length} bytes of {dtype}, but "
                f"{self._segment.name([self._segment.index])} expected {len(receipt.data)} bytes "
                f"of {receipt.dtype}."
            )
        if length > _KEPT:
            area.madvise(mmap.MADV_REMOVE, payload, length)
        Semaphore(area, envelope).post()
        receipt.source, receipt.done = sender, True

    def _area(self, owner: int, length: int) -> mmap.mmap:
        """A rank's area, mapped at least this far."""
        if len(self._areas.get(owner, b"")) < length:
            self._areas[owner] = self._segment.map(owner + 1, max(2 * length, 1 << 22))
        return self._areas[owner]

    def _allocate(self, length: int) -> int:
        block = _block(length)
        if self._free[block]:
            return self._free[block].pop()
        alignment = min(block, mmap.PAGESIZE)
        offset = -(-self._end // alignment) * alignment
        self._end = offset + block
        return offset

    def _reclaim(self) -> None:
        for unread in self._unread:
            while unread and unread[0][0].take():
                _, envelope, payload, length = unread.popleft()
                self._free[_ENVELOPE].append(envelope)
                self._free[_block(length)].append(payload)


def _block(length: int) -> int:
    """Blocks are powers of two, so that messages of varying length can use them again."""
    return max(_ENVELOPE, 1 << (length - 1).bit_length())


def _fits(receipt: Receipt, sender: int, tag: int) -> bool:
    return receipt.source in (None, sender) and receipt.tag == tag
