"""The agents of several hosts: torchelastic's rendezvous, then one outcome for each attempt."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import create_handler

from isotrain import environment
from isotrain.errors import InputError
from isotrain.launch.hosts import DEFAULT_PORT, Hosts, Placement
from isotrain.launch.outcome import JobFailed, Outcome
from isotrain.runtime import host, meeting

_UNDECIDED = "undecided"
# Time for the other hosts to read the outcome, before the store goes.
_LINGER = 5.0


class Cluster:
    """Has the methods of `SingleHost`. `settings` must be the same on every host."""

    def __init__(self, hosts: Hosts, processes: int, settings: dict[str, str]) -> None:
        assert hosts.address is not None
        self._hosts, self._address = hosts, hosts.address
        port = hosts.port or DEFAULT_PORT
        self._server = _serve(hosts.address, port, hosts.rank)
        reach = host.LOOPBACK if self._server else hosts.address
        options = {
            "join_timeout": 600,
            "last_call_timeout": 10,
            "keep_alive_interval": max(round(host.frozen_after() / 3), 1),
            **hosts.options,
        }
        store = meeting.connect_store(reach, port, options["join_timeout"])
        self._facts = {
            "name": socket.gethostname(),
            "address": host.address_towards(self._address if host.owns(self._address) else reach),
            "processes": processes,
            "wanted_rank": hosts.rank,
            "serves": self._server is not None,
            "settings": {**settings, "hosts": f"{hosts.fewest}:{hosts.most}"},
        }
        # torchelastic's own store for the ranks would keep old keys, and strand a late host.
        environment.export({"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1})
        logging.getLogger("torch.distributed.elastic.rendezvous").setLevel(logging.ERROR)
        parameters = rendezvous.RendezvousParameters(
            "c10d",
            f"{reach}:{port}",
            hosts.name,
            hosts.fewest,
            hosts.most,
            str(self._facts["address"]),
            **options,
        )
        self._handler = create_handler(store, C10dRendezvousBackend(store, hosts.name), parameters)
        self._liaison: _Liaison | None = None

    @property
    def outcome(self) -> Outcome | None:
        assert self._liaison is not None
        return self._liaison.outcome()

    def next_attempt(self) -> Placement:
        try:
            while (placement := self._try_attempt()) is None:
                pass
        except rendezvous.RendezvousTimeoutError:
            problem = f"Fewer than {self._hosts.fewest} hosts came to {self._address} in time."
        except (rendezvous.RendezvousClosedError, rendezvous.RendezvousGracefulExitError):
            problem = "The job ended on the other hosts before this one could join it."
        except (rendezvous.RendezvousError, dist.DistError):
            problem = f"Lost {self._address}, the host that holds the rendezvous."
        else:
            return placement
        raise JobFailed(problem)

    def propose(self, outcome: Outcome) -> None:
        assert self._liaison is not None
        if outcome.kind == "left" and self._server is not None:
            outcome = dataclasses.replace(outcome, is_final=True)
        self._liaison.propose(outcome)

    def close(self, for_all: bool) -> None:
        def leave() -> None:
            with contextlib.suppress(rendezvous.RendezvousError, dist.DistError):
                if self._liaison is not None:
                    self._liaison.finish(linger=self._server is not None)
                if for_all:
                    self._handler.shutdown()

        if self._liaison is not None and self._liaison.has_lost_server:
            return
        # A store that freezes just now would never answer.
        thread = threading.Thread(target=leave, daemon=True)
        thread.start()
        thread.join(2 * _LINGER)

    def _try_attempt(self) -> Placement | None:
        """None if a host vanished between the rendezvous and the start."""
        found = self._handler.next_rendezvous()
        store, own = found.store, found.rank
        store.set(f"host/{own}", json.dumps(self._facts))
        keys = [f"host/{number}" for number in range(found.world_size)]
        if not _comes_true(lambda: store.check(keys), host.frozen_after()):
            return None
        facts = [json.loads(text) for text in store.multi_get(keys)]
        self._check_agreement(facts, store)

        def place(number: int) -> tuple[float, bool]:
            wanted = facts[number]["wanted_rank"]
            return self._hosts.most if wanted is None else wanted, not facts[number]["serves"]

        order = sorted(range(len(facts)), key=place)
        host_rank, facts = order.index(own), [facts[number] for number in order]
        counts = [entry["processes"] for entry in facts]
        # A host's own name may lead it to loopback; the others' addresses show the real network.
        others = [e["address"] for e in facts if not host.is_loopback(e["address"])]
        own_address = host.address_towards(others[0]) if others else host.LOOPBACK
        listener = None
        if host_rank == 0:
            listener = host.listen(public=bool(others))
            store.set("store", json.dumps([own_address, listener.getsockname()[1]]))
        if not _comes_true(lambda: store.check(["store"]), host.frozen_after()):
            return None
        address, port = json.loads(store.get("store"))
        names = [_describe(entry, sum(counts[:number])) for number, entry in enumerate(facts)]
        server = next((n for n, entry in zip(names, facts, strict=True) if entry["serves"]), None)
        self._liaison = _Liaison(
            store, host_rank, names, server or self._address, self._handler.num_nodes_waiting
        )
        return Placement(
            first_rank=sum(counts[:host_rank]),
            size=sum(counts),
            host_rank=host_rank,
            hosts=len(facts),
            address=address,
            port=port,
            listener=listener,
            interface=host.interface_of(own_address),
        )

    def _check_agreement(self, facts: list[dict[str, Any]], store: dist.Store) -> None:
        wanted = [entry["wanted_rank"] for entry in facts if entry["wanted_rank"] is not None]
        problem = "Two hosts have the same host rank." if len(set(wanted)) < len(wanted) else None
        for key in facts[0]["settings"]:
            if len(values := {entry["settings"].get(key) for entry in facts}) > 1:
                given = " and ".join(sorted(map(repr, values)))
                problem = f"The hosts differ in their {key}: {given}. Give all the same."
        if problem is not None:
            store.add("refused", 1)
            if self._server is not None:
                _comes_true(lambda: store.add("refused", 0) == len(facts), _LINGER)
            raise InputError(problem)


class _Liaison:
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
        self._proposal: Outcome | None = None
        self._outcome: Outcome | None = None
        # The agent's thread reads this clock, and the liaison's notes when the store answered.
        self._clock, self._now, self._answered_at = host.WakingClock(), 0.0, 0.0
        self._thread = threading.Thread(target=self._run, name="isotrain-liaison", daemon=True)
        self._thread.start()

    def propose(self, outcome: Outcome) -> None:
        if self._proposal is None or self._proposal.is_echo or self._proposal.kind == "done":
            self._proposal = outcome

    def outcome(self) -> Outcome | None:
        self._now = self._clock.now()
        if self._outcome is None and self._now - self._answered_at > self._patience:
            self._lose_server()
        return self._outcome

    def finish(self, linger: bool) -> None:
        self._thread.join(_LINGER / 2)
        if linger and self._outcome is not None and self._outcome.kind != "lost":
            _comes_true(lambda: self._store.add("informed", 0) == len(self._names), _LINGER)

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
                proposal = Outcome("lost", f"Lost {name}: it has died or frozen.")
            if self._proposal is None and proposal is None and self._waiting_hosts():
                proposal = Outcome("grown", "Another host wants to join.")
            text = json.dumps(dataclasses.asdict(proposal)) if proposal else _UNDECIDED
            decided = store.compare_set("outcome", _UNDECIDED, text).decode()
        self._outcome = Outcome(**json.loads(decided))
        store.add("informed", 1)

    def _lose_server(self) -> None:
        message = f"Lost {self._server}, which holds the rendezvous: it has died or frozen."
        self._outcome, self.has_lost_server = Outcome("lost", message, is_final=True), True


def _serve(address: str, port: int, host_rank: int | None) -> dist.Store | None:
    """The rendezvous's store, if it falls to this launcher to serve it."""
    if host_rank != 0 and (host_rank is not None or not host.owns(address)):
        return None
    try:
        listener = host.listen(port, public=address not in ("localhost", host.LOOPBACK))
    except OSError as error:
        if host_rank is None:
            # Another launcher on this machine came first.
            return None
        raise JobFailed(
            f"Cannot listen on port {port}: {error.strerror}. Choose another."
        ) from None
    return meeting.serve_store(listener)


def _describe(facts: dict[str, Any], first_rank: int) -> str:
    last = f" to {first_rank + facts['processes'] - 1}" if facts["processes"] > 1 else ""
    return f"the host of rank {first_rank}{last} ({facts['name']}, {facts['address']})"


def _comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
