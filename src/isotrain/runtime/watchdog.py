"""The watchdog: a thread in each rank that tells a dead, frozen or departed rank from a slow one.

Ranks report up a tree to rank 0, which sends the news down. A silent rank may only be holding the
GIL, so the verdicts rest on what the kernel says where it can: a closed link, or a stopped process.
"""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from isotrain import environment
from isotrain.errors import IsotrainError, PeerError
from isotrain.runtime import host
from isotrain.runtime.lines import main_thread_line, user_line
from isotrain.runtime.links import Connection, parent_of

T = TypeVar("T")

# Time for the main thread to raise an error of its own, before the process is ended for it.
_LAST_WORDS = 3.0
_LISTED = 8
_LONGER = "To wait longer, pass Engine(timeout=SECONDS) or set ISOTRAIN_TIMEOUT."
# A process that takes less than this share of a core only waits.
_IDLE_SHARE = 0.05


@dataclass
class Peer:
    """What is known of a rank."""

    host: str
    pid: int
    line: str = "an unknown line"
    waited: float = 0.0
    # Seconds at this line with no word to another rank, and how many of the last were idle.
    stood: float = 0.0
    idled: float = 0.0
    heard_at: float = 0.0
    farewell: str | None = None


class _Queued(NamedTuple):
    """A group's latest collective on a device."""

    since: float
    ranks: Sequence[int]
    is_done: Callable[[], bool]


class _Standstill:
    """How long this process has been in one place, and how long idle there."""

    def __init__(self) -> None:
        self._place: object = None
        self._since = self._idle_since = self._used = 0.0

    def at(self, place: object, now: float) -> tuple[float, float]:
        used = time.process_time() - time.thread_time()  # Less the watchdog's own thread.
        if place != self._place:
            self._place, self._since = place, now
        # One second in addition, so that a library's threads may wake now and then.
        if self._since == now or used - self._used > _IDLE_SHARE * (1 + now - self._idle_since):
            self._idle_since, self._used = now, used
        return now - self._since, now - self._idle_since


class Watchdog:
    """Watches over the waits that go through `watch`, and over the other ranks."""

    def __init__(
        self, rank: int, peers: Sequence[Peer], links: dict[int, Connection], timeout: float
    ) -> None:
        self.timeout = timeout
        self.calls = 0
        self.latest_call = ""
        self._rank, self._peers, self._links = rank, peers, links
        self._slow_after = environment.seconds("slow_after", 60)
        self._frozen_after = host.frozen_after()
        self._tick = min(max(0.25, len(peers) / 128), 2.0)
        # `isotrain launch` sees exit codes and stopped processes, and ends the job itself.
        self._supervised = environment.setting("supervised") is not None
        mates = [n for n, peer in enumerate(peers) if peer.host == peers[rank].host]
        neighbours = {mates[0], mates[(mates.index(rank) + 1) % len(mates)]} - {rank}
        self._seen_running = dict.fromkeys(neighbours, 0.0)
        self._host_sizes = Counter(peer.host for peer in peers)
        self._seen_stopped: set[int] = set()
        self._waits: dict[int, float] = {}
        self._queued: dict[object, _Queued] = {}
        self._clock = 0.0
        self._watched = 0
        self._standstill = _Standstill()
        self._stuck_reported = False
        self._slow: str | None = None
        self._slow_reported = self._has_left = False
        self._verdict: str | None = None
        self._end_at = 0.0
        self._pid = os.getpid()
        self._stop, self._stopper = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._stop, selectors.EVENT_READ)
        for peer, link in links.items():
            self._selector.register(link.socket, selectors.EVENT_READ, peer)
        # A loader's worker would keep the links open after this process had died.
        os.register_at_fork(after_in_child=self._close_links)
        self._thread = threading.Thread(target=self._run, name="isotrain-watchdog", daemon=True)
        self._thread.start()

    def watch(self, ranks: Sequence[int], wait: Callable[..., T], *arguments: Any) -> T:
        """Call something that waits for `ranks`. If it fails because of them, say who and why."""
        if self._has_left:
            raise IsotrainError(
                f"{user_line()} needs the other ranks, but the Engine is closed. Save or copy "
                "sharded weights and optimizer state before closing it."
            )
        thread = threading.get_ident()
        self._watched += 1
        self._waits[thread] = start = time.monotonic()
        try:
            return wait(*arguments)
        except IsotrainError:
            raise
        except RuntimeError as error:
            if (explained := self._explain(error, ranks, start)) is None:
                raise
            raise explained from None
        finally:
            self._waits.pop(thread, None)

    def watch_queued(
        self, group: object, ranks: Sequence[int], is_done: Callable[[], bool]
    ) -> None:
        """Count this rank as waiting for `ranks` until `is_done`, or the group's next collective.

        The host gets stuck later, in some read from the device, where it cannot be interrupted.
        """
        self._queued[group] = _Queued(time.monotonic(), ranks, is_done)

    def leave(self, failure: BaseException | None = None) -> None:
        """Answer the last roll call: a rank that still needs this one will learn why it is gone."""
        if os.getpid() != self._pid or not self._thread.is_alive():
            return
        self._has_left = True
        self._stopper.send(b".")
        self._thread.join()
        if failure is not None:
            self._condemn(f"rank {self._rank} failed with {failure!r}.", self._frozen_after)
        else:
            last = f", the last being {self.latest_call}" if self.calls else ""
            self._tell(left=self._rank, farewell=f"exited after {self.calls} Engine calls{last}")
        for link in self._links.values():
            # Closing with unread data would reset the link, and could lose the farewell.
            while link.receive():
                pass
        self._close_links()

    def _explain(self, error: Exception, ranks: Sequence[int], start: float) -> Exception | None:
        now = time.monotonic()
        if "timed out" in str(error).lower() and self._verdict is None:
            return IsotrainError(self._timed_out(now - start, error))
        # The news may be a moment behind the error.
        while time.monotonic() < now + _LAST_WORDS / 2 and self._thread.is_alive():
            if self._verdict is not None:
                return PeerError(self._verdict)
            if departure := self._departure(ranks, user_line()):
                return PeerError(departure)
            time.sleep(0.02)
        return None

    def _timed_out(self, seconds: float, cause: object) -> str:
        return (
            f"rank {self._rank} timed out after {seconds:.0f} s. {self._slow or cause}\n{_LONGER}"
        )

    def _departure(self, ranks: Sequence[int], line: str) -> str | None:
        """The error for this rank, at `line`, if any of `ranks` has exited."""
        if not (calls := {n: farewell for n in ranks if (farewell := self._peers[n].farewell)}):
            return None
        calls[self._rank] = f"{self.latest_call or 'a collective'}, its call {self.calls}"
        if not self.latest_call.endswith(line):
            calls[self._rank] = f"a collective at {line}"
        return (
            f"The ranks made different calls:{_listing(sorted(calls.items()))}\n"
            "Every rank must run the same number of steps, and make every Engine call."
        )

    def _stuck_on_device(self, now: float) -> list[float]:
        """When each unfinished collective was queued. Ends this rank if one will not finish."""
        starts = []
        for group, queued in self._queued.copy().items():
            if now - queued.since < self._tick:
                continue
            # After a device error, the main thread gets the same one, and reports it.
            is_done = True
            with contextlib.suppress(RuntimeError):
                is_done = queued.is_done()
            if is_done:
                if self._queued.get(group) is queued:
                    del self._queued[group]
                continue
            starts.append(queued.since)
            waited, problem = now - queued.since, None
            if waited > self.timeout:
                problem = self._timed_out(waited, "A collective on its GPU did not finish.")
            elif waited > self._frozen_after:
                problem = self._departure(queued.ranks, main_thread_line())
            if problem and not self._waits:
                _say(problem)
                os._exit(1)
        return starts

    def _run(self) -> None:
        clock, next_tick = host.WakingClock(2 * self._tick), 0.0
        while True:
            events = self._selector.select(max(next_tick - self._clock, 0))
            self._clock = clock.now()
            for key, _ in events:
                if key.data is None:
                    return
                self._receive(key.data)
            if self._clock >= next_tick:
                next_tick = self._clock + self._tick
                self._report()
                if not self._supervised:
                    self._look_for_frozen()
                    self._end_if_due()

    def _receive(self, sender: int) -> None:
        peer, messages = self._peers[sender], self._links[sender].receive()
        silence, peer.heard_at = self._clock - peer.heard_at, self._clock
        if messages is None:
            self._selector.unregister(self._links[sender].socket)
            self._links.pop(sender).socket.close()
            if peer.farewell is None and sender in self._seen_stopped:
                # Another rank found it frozen a moment sooner, and ended it.
                self._condemn_frozen(sender)
            elif peer.farewell is None:
                # A host that stopped answering has already had its time.
                delay = max(self._frozen_after - silence, _LAST_WORDS)
                self._condemn(f"rank {sender} died, or its host was lost.", delay)
        for message in messages or ():
            self._seen_stopped.discard(sender)
            if "verdict" in message:
                self._condemn(message["verdict"], message["delay"])
            elif "left" in message:
                self._peers[message["left"]].farewell = message["farewell"]
                self._tell([other for other in self._links if other != sender], **message)
            elif "slow" in message:
                self._slow = message["slow"]
                self._tell([child for child in self._links if child > self._rank], **message)
            else:
                source = self._peers[message["rank"]]
                source.line, source.waited = message["line"], message["waited"]
                source.stood, source.idled = message["stood"], message["idled"]
                source.heard_at = self._clock
                self._tell([parent_of(self._rank)], **message)

    def _report(self) -> None:
        own, now = self._peers[self._rank], time.monotonic()
        own.waited = now - min([*self._waits.copy().values(), *self._stuck_on_device(now), now])
        own.line = main_thread_line()
        own.stood, own.idled = self._standstill.at((own.line, self._watched), self._clock)
        if self._rank > 0:
            times = {"waited": own.waited, "stood": own.stood, "idled": own.idled}
            self._tell([parent_of(self._rank)], rank=self._rank, line=own.line, **times)
            return
        self._look_for_standstill()
        present = [(rank, peer) for rank, peer in enumerate(self._peers) if not peer.farewell]
        longest = max(peer.waited for _, peer in present)
        self._slow = None
        if longest > min(self._slow_after, self.timeout) / 2:
            slow = [(n, f"at work at {p.line}") for n, p in present if p.waited < longest / 4]
            waiting = [(n, f"waiting at {p.line}") for n, p in present if p.waited >= longest / 4]
            culprit = f"rank {slow[0][0]} is slow" if slow else "all ranks are waiting"
            self._slow = f"{culprit}:{_listing(slow)}{_listing(waiting)}"
        is_long = longest > self._slow_after
        if is_long and not self._slow_reported and self._verdict is None:
            _say(f"after {longest:.0f} s of a possible {self.timeout:g}, {self._slow}")
        self._slow_reported = is_long
        self._tell(slow=self._slow)

    def _look_for_standstill(self) -> None:
        """No rank waits for another, and none moves: as when the data's storage stops answering."""
        peers = self._peers
        is_still = not any(peer.farewell or peer.waited > self._tick for peer in peers)
        stood, idled = min(peer.stood for peer in peers), min(peer.idled for peer in peers)
        was_reported = self._stuck_reported
        self._stuck_reported = is_still and stood > self._slow_after
        if self._stuck_reported and not was_reported:
            _say(f"for {stood:.0f} s no rank has left its line:{self._lines()}")
        if is_still and idled > self.timeout:
            _say(verdict := f"all ranks have been stuck and idle for {idled:.0f} s:{self._lines()}")
            _say(_LONGER)
            self._condemn(verdict, 0)
            os._exit(1)

    def _lines(self) -> str:
        return _listing((rank, f"at {peer.line}") for rank, peer in enumerate(self._peers))

    def _look_for_frozen(self) -> None:
        for rank, seen in self._seen_running.items():
            peer = self._peers[rank]
            if peer.farewell or not host.is_stopped(peer.pid):
                self._seen_running[rank] = self._clock
                continue
            self._seen_stopped.add(rank)
            if self._clock - seen > self._frozen_after:
                self._condemn_frozen(rank)
                # It could act on no gentler signal, and its launcher would wait for it.
                with contextlib.suppress(OSError):
                    os.kill(peer.pid, signal.SIGKILL)
        # Where every rank of another host is silent, none is left to look at the processes.
        silent = [rank for rank in range(len(self._peers)) if self._is_silent(rank)]
        counts = Counter(self._peers[rank].host for rank in silent)
        for rank in silent:
            if counts[name := self._peers[rank].host] == self._host_sizes[name]:
                self._condemn(f"rank {rank} is frozen: its host does not answer.", _LAST_WORDS)

    def _is_silent(self, rank: int) -> bool:
        """Whether a rank has said nothing for long, although it would have been heard."""

        def is_recent(other: int) -> bool:
            return self._clock - self._peers[other].heard_at < self._frozen_after

        is_relayed = self._rank == 0 and parent_of(rank) > 0 and not self._peers[rank].farewell
        if is_relayed:
            parent = parent_of(rank)
            # It must have gone on talking for half of that time after this one stopped.
            lead = self._peers[parent].heard_at - self._peers[rank].heard_at
            is_relayed = lead > self._frozen_after / 2 and is_recent(parent)
        return (rank in self._links or is_relayed) and not is_recent(rank)

    def _condemn_frozen(self, rank: int) -> None:
        self._condemn(f"rank {rank} is frozen: its process has been stopped.", _LAST_WORDS)

    def _condemn(self, verdict: str, delay: float) -> None:
        """The first verdict stands, and ends every rank that is still there after `delay`."""
        if self._verdict is None:
            self._verdict, self._end_at = verdict, self._clock + delay
            self._tell(verdict=verdict, delay=delay)

    def _end_if_due(self) -> None:
        if self._verdict is not None and self._clock > self._end_at:
            _say(f"{self._verdict} Ending rank {self._rank}.")
            os._exit(1)

    def _tell(self, ranks: Sequence[int] | None = None, /, **message: Any) -> None:
        """Send to those of `ranks` that this one has a link to, by default to all of them."""
        for rank, link in self._links.items():
            if ranks is None or rank in ranks:
                link.send(**message)

    def _close_links(self) -> None:
        for link in self._links.values():
            link.socket.close()
        self._links.clear()
        for own in (self._stop, self._stopper, self._selector):
            own.close()


def _listing(entries: Iterable[tuple[int, object]]) -> str:
    lines = [f"\n  rank {rank}: {text}" for rank, text in entries]
    more = f"\n  and {len(lines) - _LISTED} more" if len(lines) > _LISTED else ""
    return "".join(lines[:_LISTED]) + more


def _say(text: str) -> None:
    # The main thread may hold the lock of sys.stderr.
    with contextlib.suppress(OSError):
        os.write(2, f"isotrain: {text}\n".encode(errors="replace"))
