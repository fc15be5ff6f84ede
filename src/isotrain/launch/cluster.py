"""A job on several hosts: torchelastic's rendezvous, and a coordinator for each attempt."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import socket
import threading
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import create_handler

from isotrain import environment
from isotrain.errors import InputError
from isotrain.launch.coordination import LINGER, AgentCoordinator, comes_true
from isotrain.launch.hosts import DEFAULT_PORT, HostAssignment, Hosts
from isotrain.launch.outcome import AttemptOutcome, JobFailed
from isotrain.runtime import host
from isotrain.runtime.rendezvous import connect_store, serve_store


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
        store = connect_store(reach, port, options["join_timeout"])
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
        self._coordinator: AgentCoordinator | None = None

    @property
    def outcome(self) -> AttemptOutcome | None:
        assert self._coordinator is not None
        return self._coordinator.outcome()

    def next_attempt(self) -> HostAssignment:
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

    def propose(self, outcome: AttemptOutcome) -> None:
        assert self._coordinator is not None
        if outcome.kind == "left" and self._server is not None:
            outcome = dataclasses.replace(outcome, is_final=True)
        self._coordinator.propose(outcome)

    def close(self, for_all: bool) -> None:
        def leave() -> None:
            with contextlib.suppress(rendezvous.RendezvousError, dist.DistError):
                if self._coordinator is not None:
                    self._coordinator.finish(linger=self._server is not None)
                if for_all:
                    self._handler.shutdown()

        if self._coordinator is not None and self._coordinator.has_lost_server:
            return
        # A store that freezes just now would never answer.
        thread = threading.Thread(target=leave, daemon=True)
        thread.start()
        thread.join(2 * LINGER)

    def _try_attempt(self) -> HostAssignment | None:
        """None if a host vanished between the rendezvous and the start."""
        found = self._handler.next_rendezvous()
        store, own = found.store, found.rank
        store.set(f"host/{own}", json.dumps(self._facts))
        keys = [f"host/{number}" for number in range(found.world_size)]
        if not comes_true(lambda: store.check(keys), host.frozen_after()):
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
        if not comes_true(lambda: store.check(["store"]), host.frozen_after()):
            return None
        address, port = json.loads(store.get("store"))
        names = [_describe(entry, sum(counts[:number])) for number, entry in enumerate(facts)]
        server = next((n for n, entry in zip(names, facts, strict=True) if entry["serves"]), None)
        self._coordinator = AgentCoordinator(
            store, host_rank, names, server or self._address, self._handler.num_nodes_waiting
        )
        return HostAssignment(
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
                comes_true(lambda: store.add("refused", 0) == len(facts), LINGER)
            raise InputError(problem)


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
    return serve_store(listener)


def _describe(facts: dict[str, Any], first_rank: int) -> str:
    last = f" to {first_rank + facts['processes'] - 1}" if facts["processes"] > 1 else ""
    return f"the host of rank {first_rank}{last} ({facts['name']}, {facts['address']})"
