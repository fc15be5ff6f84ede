"""The hosts (nodes) of a job, and the ranks that one of them is assigned."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from dataclasses import dataclass, field

from isotrain.errors import InputError, IsotrainError, suggest
from isotrain.launch.outcome import AttemptOutcome
from isotrain.runtime import host

DEFAULT_PORT = 29400
_OPTIONS = (
    *(f"{name}_timeout" for name in ("join", "last_call", "close", "heartbeat")),
    *("keep_alive_interval", "keep_alive_max_attempt"),
)


@dataclass(frozen=True, kw_only=True)
class Hosts:
    """A job runs on `fewest` to `most` hosts, which rendezvous at the one that has `address`."""

    fewest: int = 1
    most: int = 1
    address: str | None = None
    port: int | None = None
    # This host's place in the order of ranks. By default the rendezvous decides.
    rank: int | None = None
    name: str = "isotrain"
    # torchelastic's settings for the rendezvous.
    options: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 1 <= self.fewest <= self.most:
            raise InputError(
                f"Cannot run on {self.fewest} to {self.most} hosts. Give a count such as 2, or a "
                "range such as 1:4."
            )
        if self.most > 1 and not self.address:
            raise InputError(
                "A job on several hosts needs --rendezvous HOST[:PORT], the same on every host, "
                "where HOST is one of them."
            )
        if self.rank is not None and not 0 <= self.rank < self.most:
            raise InputError(f"Host rank {self.rank} is not valid: give 0 to {self.most - 1}.")
        if self.port is not None and not (self.most > 1) <= self.port < 65536:
            raise InputError(f"Port {self.port} is not valid: give 1 to 65535.")
        for key, value in self.options.items():
            if key not in _OPTIONS:
                raise InputError(f"Unknown rendezvous option {key!r}. {suggest(key, _OPTIONS)}")
            if value < 1:
                raise InputError(f"{key}={value} is not valid: give a whole number, 1 or more.")

    def share_of(self, processes: int) -> int:
        """One host's part of a number of processes in all."""
        if self.fewest < self.most or processes % self.most:
            count = self.most if self.fewest == self.most else f"{self.fewest} to {self.most}"
            raise InputError(
                f"{processes} processes in all do not divide evenly among {count} hosts. Give -n, "
                "the number on this host."
            )
        return processes // self.most


@dataclass(frozen=True, kw_only=True)
class HostAssignment:
    """This host's part in one attempt. The first host has the `listener` for the ranks' store."""

    first_rank: int
    size: int
    host_rank: int
    hosts: int
    address: str
    port: int
    listener: socket.socket | None
    interface: str | None


class SingleHost:
    """What the agent asks of a cluster, where there is nobody to agree with."""

    def __init__(self, hosts: Hosts, processes: int) -> None:
        self.outcome: AttemptOutcome | None = None
        self._port = hosts.port or 0
        self._processes = processes

    def next_attempt(self) -> HostAssignment:
        """Wait for the hosts. Each attempt has a new store, so no stale address is left in it."""
        self.outcome = None
        try:
            listener = host.listen(self._port, public=False)
        except OSError as error:
            raise IsotrainError(
                f"Cannot listen on port {self._port}: {error.strerror}. Leave the port out, and a "
                "free one will be used."
            ) from None
        return HostAssignment(
            first_rank=0,
            size=self._processes,
            host_rank=0,
            hosts=1,
            address=host.LOOPBACK,
            port=listener.getsockname()[1],
            listener=listener,
            interface=host.interface_of(host.LOOPBACK),
        )

    def propose(self, outcome: AttemptOutcome) -> None:
        """Say how this host's ranks ended. The first proposal becomes the `outcome`."""
        self.outcome = self.outcome or outcome

    def close(self, for_all: bool) -> None:
        """Leave the job; `for_all` if it is over for the other hosts too."""
