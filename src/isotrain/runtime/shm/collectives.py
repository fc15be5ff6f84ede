"""Collectives in rounds: each rank fills its slot, all synchronise, and each reads the others'.

Two sets of slots take turns, so a round needs one meeting: by the time a rank writes to a set
again, a later meeting has shown that everyone is done with it. Slots are small enough to stay in
the cache, which makes the extra copy nearly free.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from isotrain.runtime.shm.arrays import Bytes, Reduction
from isotrain.runtime.shm.segment import LINE, Mismatch, Semaphore, SharedSegment

SLOT = 1 << 20
_LABEL = 2 * LINE
# Up to here it is quicker for every rank to do the whole sum than to meet twice.
_ONE_ROUND = 1 << 15


class Collectives:
    """Each takes a `label` that describes the call, and raises if the ranks' labels differ."""

    def __init__(self, segment: SharedSegment) -> None:
        self._segment = segment
        self._index, self._size = index, size = segment.index, segment.size
        # The lock, the count of arrivals, then for each rank a gate and its latest round.
        labels = LINE * (2 + 2 * size)
        slots = labels + 2 * size * _LABEL
        self._memory = memory = segment.map(0, slots + 2 * size * SLOT)
        self._lock = Semaphore(memory, 0)
        self._gates = [Semaphore(memory, LINE * (2 + peer)) for peer in range(size)]
        self._words = memoryview(memory)[:labels].cast("q")[:: LINE // 8]
        self._labels = (labels, labels + size * _LABEL)
        self._slots = [list(turn) for turn in self._array(slots).reshape(2, size, SLOT)]
        self._round = 0
        if index == 0:
            self._lock.create(1)
            for gate in self._gates:
                gate.create()

    def barrier(self, label: str) -> None:
        self._meet(label)

    def exchange(self, label: str, message: bytes) -> list[bytes]:
        """Every rank's equally long message, of at most `SLOT` bytes."""
        length, slots = len(message), self._slots[self._round & 1]
        slots[self._index].data[:length] = message
        self._meet(label)
        return [slot.data[:length].tobytes() for slot in slots]

    def broadcast(self, label: str, data: Bytes, source: int) -> None:
        for piece, slots, check in self._rounds(label, len(data), SLOT):
            own = data[piece]
            if self._index == source:
                slots[source][: len(own)] = own
            self._meet(check)
            if self._index != source:
                own[:] = slots[source][: len(own)]

    def all_gather(self, label: str, results: Sequence[Bytes], part: Bytes) -> None:
        """`part` may be this rank's one of `results`."""
        for piece, slots, check in self._rounds(label, max(map(len, results)), SLOT):
            own = part[piece]
            slots[self._index][: len(own)] = own
            # NumPy skips this when the two are the same memory.
            results[self._index][piece] = own
            self._meet(check)
            for peer, result in enumerate(results):
                if peer != self._index:
                    target = result[piece]
                    target[:] = slots[peer][: len(target)]

    def reduce_scatter(
        self, label: str, result: Bytes, parts: Sequence[Bytes], reduce: Reduction
    ) -> None:
        """`result` may be this rank's one of `parts`."""
        index, share = self._index, SLOT // self._size // LINE * LINE
        for piece, slots, check in self._rounds(label, max(map(len, parts)), share):
            for peer, part in enumerate(parts):
                # The first two terms of a sum are read before the result is written.
                if peer != index or index >= 2:
                    own = part[piece]
                    slots[index][peer * share : peer * share + len(own)] = own
            self._meet(check)
            target = result[piece]
            terms = [slot[index * share : index * share + len(target)] for slot in slots]
            if index < 2:
                terms[index] = parts[index][piece]
            reduce(target, terms)

    def all_reduce(self, label: str, data: Bytes, reduce: Reduction) -> None:
        index, size = self._index, self._size
        if size > 2 and len(data) > _ONE_ROUND:
            for start in range(0, len(data), step := SLOT // size // LINE * LINE * size):
                piece = data[start : start + step]
                share = -(-len(piece) // (size * LINE)) * LINE
                parts = [piece[peer * share : (peer + 1) * share] for peer in range(size)]
                self.reduce_scatter(label, parts[index], parts, reduce)
                self.all_gather(label, parts, parts[index])
            return
        for piece_range, slots, check in self._rounds(label, len(data), SLOT):
            own = data[piece_range]
            terms = [slot[: len(own)] for slot in slots]
            terms[index][:] = own
            self._meet(check)
            if index < 2:
                terms[index] = own
            reduce(own, terms)

    def all_to_all(self, label: str, results: Sequence[Bytes], parts: Sequence[Bytes]) -> None:
        """Send one of `parts` to each rank. Their lengths may differ."""
        index, share = self._index, SLOT // self._size // LINE * LINE
        lengths = np.array([[*map(len, parts)], [*map(len, results)]], np.int64)
        table = np.frombuffer(b"".join(self.exchange(label, lengths.tobytes())), np.int64)
        sent, expected = table.reshape(self._size, 2, self._size).transpose(1, 0, 2)
        for source, target in np.argwhere(sent != expected.T).tolist():
            raise Mismatch(
                f"In {label}, {self._segment.name([source])} sends {sent[source, target]} bytes "
                f"to {self._segment.name([target])}, which expects {expected[target, source]}."
            )
        for piece, slots, _ in self._rounds(label, int(sent.max()), share):
            for peer, part in enumerate(parts):
                if peer != index:
                    own = part[piece]
                    slots[index][peer * share : peer * share + len(own)] = own
            results[index][piece] = parts[index][piece]
            self._meet(None)
            for peer, result in enumerate(results):
                if peer != index:
                    into = result[piece]
                    into[:] = slots[peer][index * share : index * share + len(into)]

    def _array(self, offset: int) -> Bytes:
        return np.frombuffer(self._memory, np.uint8, offset=offset)

    def _rounds(
        self, label: str, length: int, step: int
    ) -> Iterator[tuple[slice, list[Bytes], str | None]]:
        """For each round, the bytes that it moves, its slots, and the label to check, if any."""
        for start in range(0, length or 1, step):
            yield slice(start, start + step), self._slots[self._round & 1], None if start else label

    def _meet(self, label: str | None) -> None:
        """Wait for all ranks. The last to arrive wakes the others, so each sleeps at most once."""
        memory, words, labels = self._memory, self._words, self._labels[self._round & 1]
        if label is not None:
            own, start = label.encode().ljust(_LABEL), labels + self._index * _LABEL
            memory[start : start + _LABEL] = own
        self._round += 1
        self._segment.wait(self._lock, self._absent)
        words[1] = arrived = (words[1] + 1) % self._size
        self._lock.post()
        if not arrived:
            for peer, gate in enumerate(self._gates):
                if peer != self._index:
                    gate.post()
        words[2 + self._size + self._index] = self._round
        if arrived:
            self._segment.wait(self._gates[self._index], self._absent)
        if label is not None and memory[labels : labels + self._size * _LABEL] != own * self._size:
            raise self._mismatch(labels)

    def _absent(self) -> list[int]:
        rounds = self._words[2 + self._size :]
        return [peer for peer in range(self._size) if rounds[peer] < self._round]

    def _mismatch(self, labels: int) -> Mismatch:
        lines = ""
        for peer in range(self._size):
            label = self._memory[labels + peer * _LABEL : labels + (peer + 1) * _LABEL]
            lines += f"\n  {self._segment.name([peer])}: {label.decode().strip()}"
        return Mismatch(f"The ranks started different collectives:{lines}")
