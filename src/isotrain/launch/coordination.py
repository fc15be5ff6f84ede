"""Agent coordination: the hosts agree on an attempt's outcome, and notice a host that is lost."""

from __future__ import annotations

import dataclasses
import json
import threading
import time
from collections.abc import Callable

import torch.distributed as dist
from torch.distributed.elastic import rendezvous

from isotrain.launch.outcome import AttemptOutcome
from isotrain.runtime import host

_UNDECIDED = "undecided"
# Time for the other hosts to read the outcome, before the store goes.
LINGER = 5.0


class AgentCoordinator:
    """A thread that keeps in touch during one attempt. Calls to the store can block for ever."""

    def __init__(
        self,
        store: dist.Store,
        index: int,
        names: list[str],
        server: str,
        waiting_hosts: Callable[[], int],
    ) -> None:
        self._store, self._index, self._names = store, index, names
        self._server, self._waiting_hosts = server, waiting_hosts
        self._tick = max(0.1, len(names) / 50)
        self._patience = host.frozen_after()
        self.has_lost_server = False
        self._proposal: AttemptOutcome | None = None
        self._outcome: AttemptOutcome | None = None
        # The agent's thread reads this clock, and the coordinator's notes when the store answered.
        self._clock, self._now, self._answered_at = host.WakingClock(), 0.0, 0.0
        self._thread = threading.Thread(target=self._run, name="isotrain-coordinator", daemon=True)
        self._thread.start()

    def propose(self, outcome: AttemptOutcome) -> None:
        if self._proposal is None or self._proposal.is_echo or self._proposal.kind == "done":
            self._proposal = outcome

    def outcome(self) -> AttemptOutcome | None:
        self._now = self._clock.now()
        if self._outcome is None and self._now - self._answered_at > self._patience:
            self._lose_server()
        return self._outcome

    def finish(self, linger: bool) -> None:
        self._thread.join(LINGER / 2)
        if linger and self._outcome is not None and self._outcome.kind != "lost":
            comes_true(lambda: self._store.add("informed", 0) == len(self._names), LINGER)

    def _run(self) -> None:
        try:
            self._confer()
        except (dist.DistError, rendezvous.RendezvousError):
            if self._outcome is None:
                self._lose_server()

    def _confer(self) -> None:
        store, hosts = self._store, range(len(self._names))
        keys = [f"pulse/{number}" for number in hosts]
        for key in keys:
            store.add(key, 0)
        decided = store.compare_set("outcome", "", _UNDECIDED).decode()
        pulses, heard_at = [b""] * len(keys), [0.0] * len(keys)
        echoed_at, is_done = None, False
        while decided == _UNDECIDED:
            time.sleep(self._tick)
            store.add(keys[self._index], 1)
            before, pulses = pulses, store.multi_get(keys)
            self._answered_at = now = self._now
            heard_at = [heard_at[n] if pulses[n] == before[n] else now for n in hosts]
            proposal = self._proposal
            if proposal is not None and proposal.kind == "done":
                finished, is_done = store.add("done", int(not is_done)), True
                proposal = proposal if finished == len(keys) else None
            elif proposal is not None and proposal.is_echo:
                # An echo stands only if the other hosts live on and have nothing better to say.
                echoed_at = echoed_at or now
                proposal = proposal if min(heard_at) > echoed_at + 2 else None
            if proposal is None and now - min(heard_at) > self._patience:
                name = self._names[heard_at.index(min(heard_at))]
                proposal = AttemptOutcome("lost", f"Lost {name}: it has died or frozen.")
            if self._proposal is None and proposal is None and self._waiting_hosts():
                proposal = AttemptOutcome("grown", "Another host wants to join.")
            text = json.dumps(dataclasses.asdict(proposal)) if proposal else _UNDECIDED
            decided = store.compare_set("outcome", _UNDECIDED, text).decode()
        self._outcome = AttemptOutcome(**json.loads(decided))
        store.add("informed", 1)

    def _lose_server(self) -> None:
        message = f"Lost {self._server}, which holds the rendezvous: it has died or frozen."
        self._outcome, self.has_lost_server = AttemptOutcome("lost", message, is_final=True), True


def comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
