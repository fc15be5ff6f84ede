"""The processes of one run, and the process groups between them."""

from __future__ import annotations

import atexit
import contextlib
import math
import multiprocessing.util
import os
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from isotrain import environment
from isotrain.environment import Membership
from isotrain.errors import InputError, IsotrainWarning, suggest
from isotrain.runtime import host, links, rendezvous, transport
from isotrain.runtime.group import Group
from isotrain.runtime.rollcall import RollCall, Rounds
from isotrain.runtime.watchdog import Peer, Watchdog
from isotrain.torch_internals import backward_on_this_thread

T = TypeVar("T")
Partition = tuple[tuple[int, ...], ...]

# Ranks start at different times, however short a wait the user allows once they run.
_TIME_TO_START = 120.0
# torch aborts a process whose NCCL call times out. The watchdog goes first, and names the cause.
_TIME_TO_EXPLAIN = 30.0
# Up to this many ranks, connecting all pairs costs little, and shows a network's faults early.
CONNECTED_AT_ONCE = 8


class Job:
    """This process's place among the ranks. Engines made one after another share it."""

    def __init__(self, timeout: float, device_type: str) -> None:
        member = environment.membership()
        self.timeout = timeout
        self.device = torch.device(device_type)
        self.watchdog: Watchdog | None = None
        self._groups: dict[tuple[Partition, str, bool, float], dist.ProcessGroup] = {}
        self._pid = os.getpid()
        self.rounds = Rounds()
        self._serving: RollCall | None = None
        # The Engines that use it, and are neither closed nor collected.
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        if member.size > CONNECTED_AT_ONCE:
            # Otherwise each gloo group opens a socket to every one of its ranks.
            environment.export({"TORCH_GLOO_LAZY_INIT": 1}, overwrite=False)
        self._owns_world = member.size > 1 and not dist.is_initialized()
        if self._owns_world:
            self._make_world(member)
        elif member.launcher is None and not dist.is_initialized():
            environment.check_alone()
        self._world = dist.group.WORLD
        self.rank = dist.get_rank() if self._world else 0
        self.size = dist.get_world_size() if self._world else 1
        # A fake group simulates ranks that are not there.
        self._is_real = self.size > 1 and dist.get_backend() != "fake"
        self.local_rank, self.local_size = member.local_rank, member.local_size
        if self._is_real:
            self._meet_peers(member)
        if device_type != "cpu":
            self.device = torch.device(device_type, self._gpu_index(member))
            torch.accelerator.set_device_index(self.device)
            if self.size > 1:
                # From now on, since a script's own backward passes can reach collectives too.
                backward_on_this_thread()
        elif self._is_real and not environment.variable("OMP_NUM_THREADS"):
            # mpirun and srun leave every rank to think that it has the whole machine.
            share = max((os.cpu_count() or 1) // self.local_size, 1)
            torch.set_num_threads(min(torch.get_num_threads(), host.cores(), share))

    @property
    def transport(self) -> str:
        """What carries tensors between all the ranks: nccl, shm, gloo, or none for one rank."""
        if not self._is_real:
            return "none"
        if self.device.type != "cpu":
            return self._backend()
        assert self._everyone.process_group is not None
        return transport.transport_of(self._everyone.process_group)

    def process_group(
        self, partition: Sequence[Sequence[int]], purpose: str, host: bool
    ) -> dist.ProcessGroup:
        """This rank's group in a partition of all ranks. Every rank makes the first call.

        Groups with different purposes order their messages independently. A host group carries
        CPU tensors, so that using it never waits for an accelerator.
        """
        key = (tuple(map(tuple, partition)), purpose, host, self.timeout)
        if key not in self._groups:
            # The watchdog cannot see a wait in the store, and rank 0, which may be serving the
            # store, must not exit while others need it.
            self.barrier()
            self._groups[key] = self._new_group(key[0], host, self.timeout)
            self.barrier()
        return self._groups[key]

    def set_timeout(self, timeout: float) -> None:
        """Groups made from now on wait this long for a live rank. Every rank calls it."""
        if timeout != self.timeout and self.watchdog is not None:
            self.watchdog.timeout = timeout
            self.barrier()
            self._everyone = self._new_control_group(timeout)
        self.timeout = timeout

    def serve_at_exit(self, rollcall: RollCall) -> None:
        """Have this rank stay for the others, which may still request one of these services."""
        self._serving = rollcall

    def finish_serving(self) -> None:
        """Stay until no rank needs this one. Every rank calls it."""
        rollcall, self._serving = self._serving, None
        if self._is_real and self.is_current(self.device.type):
            # A rank that has failed or gone needs nothing more, and is reported elsewhere.
            with contextlib.suppress(RuntimeError):
                if rollcall is not None:
                    rollcall.serve_until_done()
                self.rounds.finish(self._everyone)

    def release(self, user: object) -> None:
        """With its last user, the job's threads and process groups go. Every rank calls it."""
        self.users.discard(user)
        self.finish_serving()
        if not self._is_real or self.watchdog is None or not self.is_current(self.device.type):
            return
        if any(count for (count,) in self._everyone.gather_numbers([len(self.users)])):
            return
        _joined[:] = [job for job in _joined if job is not self]
        atexit.unregister(self._exit)
        self.watchdog.leave()
        own = [*self._groups.values(), self._everyone.process_group]
        for group in [None] if self._owns_world else own:
            dist.destroy_process_group(group)

    def is_current(self, device_type: str) -> bool:
        """False once torch's default group has been destroyed or replaced."""
        same_place = self._pid == os.getpid() and self.device.type == device_type
        return same_place and self._world is dist.group.WORLD

    def _backend(self) -> str:
        if self.device.type == "cpu":
            return transport.cpu_backend()
        # Registering any backend for CUDA makes it torch's default.
        kind = self.device.type
        return "nccl" if kind == "cuda" else dist.get_default_backend_for_device(kind)

    def _make_world(self, member: Membership) -> None:
        patience = max(self.timeout, _TIME_TO_START)
        dist.init_process_group(
            self._backend(),
            store=rendezvous.wait_for_ranks(member, patience),
            rank=member.rank,
            world_size=member.size,
            timeout=timedelta(seconds=patience),
        )

    def _meet_peers(self, member: Membership) -> None:
        self._everyone = self._new_control_group(self.timeout)
        gather = self._everyone.gather_objects
        peers = [Peer(*facts) for facts in gather((host.identity(), os.getpid()))]
        mates = [rank for rank, peer in enumerate(peers) if peer.host == host.identity()]
        if not member.knows_host or (member.rank, member.size) != (self.rank, self.size):
            self.local_rank, self.local_size = mates.index(self.rank), len(mates)
        own, unreached = links.connect(
            self.rank, self.size, len(mates) < self.size, gather, host.frozen_after()
        )
        if unreached and self.rank == 0:
            warnings.warn(
                f"Ranks {unreached} cannot connect to the watchdog, so a hang of theirs will show "
                "only as a timeout. Set MASTER_ADDR to an address on a network of all hosts.",
                IsotrainWarning,
                stacklevel=2,
            )
        self._everyone.watchdog = self.watchdog = Watchdog(self.rank, peers, own, self.timeout)
        atexit.register(self._exit)
        # A forked multiprocessing worker exits without atexit.
        if multiprocessing.parent_process() is not None:
            multiprocessing.util.Finalize(None, self._exit, exitpriority=-100)

    def _new_control_group(self, timeout: float) -> Group:
        ranks = tuple(range(self.size))
        handle = self._new_group((ranks,), True, max(timeout, _TIME_TO_START))
        return Group("control", ranks, self.rank, handle, Counter(), self.watchdog)

    def _new_group(self, partition: Partition, host: bool, timeout: float) -> dist.ProcessGroup:
        assert self._world is not None
        backend: str | None
        if not self._is_real:
            backend = None
        elif self.device.type != "cpu" and not host:
            backend, timeout = self._backend(), timeout + _TIME_TO_EXPLAIN
        elif self._world.bound_device_id is not None:
            # torch would then ask the new group for a GPU backend, which shared memory lacks.
            backend = "gloo"
        else:
            backend = transport.cpu_backend()
        group: dist.ProcessGroup
        group, _ = dist.new_subgroups_by_enumeration(partition, timedelta(seconds=timeout), backend)
        return group

    def barrier(self) -> None:
        """Wait for every rank, on the host."""
        if self._is_real:
            self._everyone.barrier()

    def gather_objects(self, value: T) -> list[T]:
        """Each rank's value, through the host."""
        return self._everyone.gather_objects(value) if self._is_real else [value]

    def _gpu_index(self, member: Membership) -> int:
        count = torch.accelerator.device_count()
        if self.size == 1 and member.launcher is None:
            return torch.accelerator.current_device_index()
        if self.local_rank < count:
            return self.local_rank
        # A scheduler may show each task its own GPU and no other.
        if count == 1 and member.launcher != "torch":
            return 0
        raise InputError(
            f"This host has {self.local_size} ranks but {count} GPUs. Launch with -n {count}, or "
            "run on the CPU with --cpu or ISOTRAIN_DEVICE=cpu."
        )

    def _exit(self) -> None:
        if self.watchdog is None or self._pid != os.getpid():
            return
        failure = sys.exception() or getattr(sys, "last_value", None)
        failure = None if isinstance(failure, SystemExit) else failure
        if failure is None:
            self.finish_serving()
        self.watchdog.leave(failure)
        if self._owns_world and self._world is dist.group.WORLD and failure is None:
            dist.destroy_process_group()


# torch.distributed has one default group in a process, so there is one job.
_joined: list[Job] = []


def join(timeout: float | None = None, cpu: bool = False) -> Job:
    """Join the job that started this process; with no launcher, a job of one.

    A rank waits up to `timeout` seconds for one that is alive but slow. `cpu` passes over GPUs.
    """
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise InputError(f"timeout={timeout!r} is not valid: give a positive number of seconds.")
    device_type = _device_type(cpu)
    transport.requested()
    if marker := environment.setting("unused"):
        # The launcher warns about its settings if this file is still there at the end.
        with contextlib.suppress(OSError):
            Path(marker).unlink()
    if _joined and _joined[0].is_current(device_type):
        _joined[0].set_timeout(timeout or _joined[0].timeout)
    else:
        _joined[:] = [Job(timeout or environment.seconds("timeout", 1800), device_type)]
    return _joined[0]


def _device_type(cpu: bool) -> str:
    wanted = "cpu" if cpu else (environment.setting("device") or "auto").strip().lower()
    if wanted == "cpu":
        return wanted
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    found = accelerator.type if accelerator else "cpu"
    if wanted == "auto":
        # Other accelerators, such as Apple's, are untested, and are used only when named.
        return found if found == "cuda" else "cpu"
    if wanted == found:
        return wanted
    if wanted == "cuda":
        raise InputError("The job was asked to run on GPUs, but torch finds none.")
    choices = dict.fromkeys(["auto", "cpu", "cuda", found])
    raise InputError(f"ISOTRAIN_DEVICE={wanted} is not valid. {suggest(wanted, choices)}")
