"""The fork server: imports torch once, forks a host's ranks, and outlives none of them.

It forks before it has any thread or has computed anything, which is what makes forking safe.
Afterwards it serves the ranks' store, and ends them if the agent disappears.
"""

import contextlib
import ctypes
import gc
import importlib
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from isotrain import environment
from isotrain.launch import events, rank
from isotrain.runtime import host

TICK = 0.02
# By then, most jobs whose rank has exited are over.
_NOTE_AFTER = 0.5
# Every optimizer imports torch._dynamo, which takes as long as torch itself.
_PRELOADED = ("torch", "torch._dynamo", "isotrain.engine")
_DIE_WITH_PARENT = 1  # PR_SET_PDEATHSIG


def run(orders: dict[str, Any], command: list[str]) -> None:
    is_forked = orders["start"] == "fork" and _preload()
    parent, pids = os.getpid(), {}
    for local_rank in range(orders["processes"]):
        number = orders["first_rank"] + local_rank
        if (pid := os.fork()) == 0:
            environment.export({"RANK": number, "ROLE_RANK": number, "LOCAL_RANK": local_rank})
            _leave_fork_server(parent, orders["listener"])
            if is_forked:
                _reseed()
                rank.run(orders["events"], command)
                return
            if orders["start"] != "program":
                command = [*rank.LAUNCHER, "rank", str(orders["events"]), *command]
            _execute(command)
        # The child does this too: whichever runs first, the group exists before it is reported.
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        pids[pid] = number
    # A scheduler may signal every process of a job. The agent decides what follows.
    for ignored in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(ignored, signal.SIG_IGN)
    events.record(orders["events"], "started", pids={number: pid for pid, number in pids.items()})
    if orders["listener"] is not None:
        threading.Thread(target=_serve_store, args=(orders["listener"],), daemon=True).start()
    _watch(pids, orders["events"], orders["agent"])
    end_groups(pids)
    os._exit(1)


def end_groups(leaders: Iterable[int]) -> None:
    """End the ranks and all that they started. Helpers get a second to tidy up after a rank."""
    groups = _signal_groups(leaders, signal.SIGTERM)
    start = time.monotonic()
    while groups and (waited := time.monotonic() - start) < 1.5:
        for leader in groups:
            with contextlib.suppress(OSError):
                if waited > 0.5:
                    os.kill(leader, signal.SIGKILL)
                os.waitpid(leader, os.WNOHANG)
        time.sleep(TICK)
        groups = _signal_groups(groups, 0)
    _signal_groups(groups, signal.SIGKILL)


def _signal_groups(leaders: Iterable[int], number: int) -> list[int]:
    """The groups that still had a process."""
    reached = []
    for leader in leaders:
        with contextlib.suppress(OSError):
            os.killpg(leader, number)
            reached.append(leader)
    return reached


def _preload() -> bool:
    """Import what every rank needs, and say whether it is still safe to fork."""
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    # The collector would otherwise touch, and so copy, every object's page in every rank.
    gc.freeze()
    gc.enable()
    # A GPU driver that was opened before a fork is useless after it.
    devices = [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
    return not any(name.startswith(("/dev/nvidia", "/dev/kfd", "/dev/dxg")) for name in devices)


def _leave_fork_server(parent: int, listener: int | None) -> None:
    os.setpgid(0, 0)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_DIE_WITH_PARENT, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)
    if listener is not None:
        os.close(listener)


def _reseed() -> None:
    """Unseeded ranks draw different numbers, as separate interpreters would."""
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _execute(command: list[str]) -> None:
    # Python ignores this signal, and a new program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}.", file=sys.stderr, flush=True)
        os._exit(127)


def _serve_store(listener: int) -> None:
    """On a thread of its own, since it may first have to import torch."""
    from isotrain.runtime import rendezvous

    _server = rendezvous.serve_store(socket.socket(fileno=listener))
    threading.Event().wait()


def _note_exit(number: int) -> None:
    time.sleep(_NOTE_AFTER)
    from isotrain.runtime import rendezvous

    with contextlib.suppress(RuntimeError):
        rendezvous.note_exit(number)


def _watch(pids: dict[int, int], log: int, agent: int) -> None:
    """Record exits and freezes, until the agent has gone."""
    seen_running = dict.fromkeys(pids, 0.0)
    clock, patience, next_look = host.WakingClock(), host.frozen_after(), 0.0
    while os.getppid() == agent:
        time.sleep(TICK)
        for pid in list(seen_running):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del seen_running[pid]
                events.record(log, "exited", rank=pids[pid], code=os.waitstatus_to_exitcode(status))
                # Any other status ends the job.
                if status == 0:
                    threading.Thread(target=_note_exit, args=(pids[pid],), daemon=True).start()
        if (now := clock.now()) > next_look:
            next_look = now + 10 * TICK
            for pid, seen in seen_running.items():
                if not host.is_stopped(pid):
                    seen_running[pid] = now
                elif now - seen > patience:
                    seen_running[pid] = math.inf
                    events.record(log, "frozen", rank=pids[pid], seconds=patience)
