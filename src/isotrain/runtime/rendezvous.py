"""Rendezvous: the ranks that a launcher has started find one another through a TCPStore."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import resource
import secrets
import socket
import struct
import sys
import time
import zlib
from datetime import timedelta

import torch.distributed as dist

from isotrain import environment
from isotrain.environment import Membership, variable
from isotrain.errors import InputError, IsotrainError
from isotrain.runtime import host

_EXITED = "isotrain/exited"
_NOTE_SECONDS = 60.0


def rendezvous_address(member: Membership) -> tuple[str, int]:
    """The address and the port of the job's store."""
    address, port = variable("MASTER_ADDR"), environment.number("MASTER_PORT")
    if member.launcher == "torch" and not (address and port):
        raise InputError(
            f"RANK and WORLD_SIZE say that this process is one of {member.size}, but MASTER_ADDR "
            "or MASTER_PORT is missing. Set them, unset the others, or use `isotrain launch`."
        )
    if address is None and member.knows_host and member.local_size == member.size:
        address = host.LOOPBACK
    names = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    if address is None and (nodes := next(filter(None, map(variable, names)), None)):
        # mpirun starts its daemons as a step on the other nodes only.
        whole = variable("SLURM_JOB_NODELIST") if member.launcher != "SLURM" else None
        address = first_node(whole or nodes)
    if address is None:
        raise InputError(
            f"This {member.launcher} job may span several hosts. Give every rank MASTER_ADDR, the "
            "address of rank 0's host, as with `mpirun -x` (Open MPI) or `mpirun -genv` (MPICH)."
        )
    # Below the ports that the system hands out, and different for jobs that share a host.
    return address, port or 15000 + zlib.crc32(_job_name(member).encode()) % 14000


def first_node(nodes: str) -> str:
    """The first name in a SLURM list such as `rack[01-02]-gpu[007-009,012],login1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes.strip()).split(",")[0]


def wait_for_ranks(member: Membership, timeout: float) -> dist.Store:
    """Wait for all ranks, and return a part of the job's store that nothing has used before."""
    address, port = rendezvous_address(member)
    single_host = member.knows_host and member.local_size == member.size
    store = _open_store(address, port, member.rank == 0, not single_host, timeout)
    name = (_call_roll if member.rank == 0 else _answer)(store, member, timeout)
    if member.launcher != "torch":
        # Scripts and libraries look for these.
        names = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
        environment.export(dict(zip(names, (member.rank, member.size, address, port), strict=True)))
        if member.knows_host:
            local = {"LOCAL_RANK": member.local_rank, "LOCAL_WORLD_SIZE": member.local_size}
            environment.export(local)
    # Left to itself, gloo listens wherever the host's name leads, which may be the wrong network.
    own = host.LOOPBACK if single_host else host.address_towards(address)
    if (single_host or not host.is_loopback(own)) and (interface := host.interface_of(own)):
        environment.export({"GLOO_SOCKET_IFNAME": interface}, overwrite=False)
    return dist.PrefixStore(name, store)


@functools.cache
def _listen(port: int, public: bool) -> dist.Store:
    """The server stays for the life of the process, for a group that is destroyed and made anew."""
    try:
        listener = host.listen(port, public=public)
    except OSError as error:
        raise IsotrainError(
            f"Rank 0 cannot listen on port {port}: {error.strerror}. Set MASTER_PORT to a free one."
        ) from None
    return serve_store(listener)


def serve_store(listener: socket.socket) -> dist.TCPStore:
    """A store on a socket that is already bound. torch would bind every interface."""
    # It has a socket for each rank.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS reports a limit that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host.LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def _open_store(address: str, port: int, first: bool, public: bool, timeout: float) -> dist.Store:
    if first and variable("TORCHELASTIC_USE_AGENT_STORE") != "True":
        _listen(port, public or address not in (host.LOOPBACK, "localhost"))
        address = host.LOOPBACK
    return connect_store(address, port, timeout)


def connect_store(address: str, port: int, timeout: float) -> dist.TCPStore:
    """Connect once the server is there. torch's own retries are slow, and print stack traces."""
    patience = _Patience(timeout)
    while True:
        try:
            socket.create_connection((address, port), min(timeout, 5)).close()
            return dist.TCPStore(address, port, timeout=timedelta(seconds=timeout))
        except OSError as error:
            patience.pause(f"the job's first host, at {address}:{port} ({error})")


# A store can outlive its ranks, as when torchrun restarts them, and what they left in it would
# mislead their successors. So rank 0 proposes a fresh prefix, and a rank believes it only when
# rank 0 has echoed that rank's own fresh word.


def _call_roll(store: dist.Store, member: Membership, timeout: float) -> str:
    name, patience = f"isotrain/{secrets.token_hex(8)}", _Patience(timeout)
    store.set("isotrain/latest", name)
    keys = {rank: f"{name}/here/{rank}" for rank in range(1, member.size)}
    while not store.check([*keys.values()]):
        absent = next((rank for rank, key in keys.items() if not store.check([key])), 0)
        if has_left := _departure(store):
            raise has_left
        patience.pause(f"rank {absent} to join the job")
    store.set(f"{name}/present", b" ".join(store.multi_get([*keys.values()])).decode())
    return name


def _answer(store: dist.Store, member: Membership, timeout: float) -> str:
    word, patience = secrets.token_hex(4), _Patience(timeout, quiet=member.rank > 1)
    while True:
        has_left = _departure(store)
        if store.check(["isotrain/latest"]):
            name = store.get("isotrain/latest").decode()
            store.set(f"{name}/here/{member.rank}", word)
            if store.check([f"{name}/present"]) and word.encode() in store.get(f"{name}/present"):
                return name
        if has_left is not None:
            raise has_left
        patience.pause("rank 0 and the others to join the job")


def note_exit(rank: int) -> None:
    """For the launcher: tell any ranks that still wait for `rank` to join that it never will."""
    address, port = rendezvous_address(Membership())
    connect_store(address, port, _NOTE_SECONDS).set(_EXITED, str(rank))


def _departure(store: dist.Store) -> IsotrainError | None:
    if not store.check([_EXITED]):
        return None
    return IsotrainError(
        f"rank {store.get(_EXITED).decode()} exited with status 0 before it joined the job, so the "
        "others cannot start. Every rank must make the Engine; let them all exit, or none."
    )


class _Patience:
    """Pauses between polls, says so when the wait is long, and ends it when it is too long."""

    def __init__(self, timeout: float, quiet: bool = False) -> None:
        self._start = time.monotonic()
        self._timeout = timeout
        self._report_at = timeout if quiet else environment.seconds("slow_after", 60)

    def pause(self, awaited: str) -> None:
        waited = time.monotonic() - self._start
        if waited > self._timeout:
            raise IsotrainError(f"Timed out after {self._timeout:g} s waiting for {awaited}.")
        if waited > self._report_at:
            self._report_at = self._timeout
            print(f"isotrain: waited {waited:.0f} s so far for {awaited}", file=sys.stderr)
        time.sleep(min(0.002 + waited / 50, 0.25))


def _job_name(member: Membership) -> str:
    """Text that is the same on all ranks of this job, and differs between jobs."""
    if member.launcher == "Open MPI":
        return f"{variable('PMIX_NAMESPACE')} {variable('OMPI_MCA_ess_base_jobid')}"
    if member.launcher == "SLURM":
        job = variable("SLURM_JOB_ID") or variable("SLURM_JOBID")
        return f"{job}.{variable('SLURM_STEP_ID') or variable('SLURM_STEPID')}"
    if member.local_size < member.size or not member.knows_host:
        return f"{variable('SLURM_JOB_ID')}"
    # MPICH names no job, but one process starts all ranks of a host, and holds this socket.
    try:
        with socket.socket(fileno=os.dup(environment.number("PMI_FD") or -1)) as link:
            peer = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        return str(struct.unpack("3i", peer)[0])
    except (OSError, AttributeError):
        return str(os.getppid())
