"""The elastic agent: starts and restarts a job's ranks on this host, until the job is over."""

from __future__ import annotations

import contextlib
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from isotrain.launch.fork_server import TICK
from isotrain.launch.hosts import HostAssignment, Hosts, SingleHost
from isotrain.launch.outcome import PREEMPTED, AttemptOutcome, JobFailed
from isotrain.launch.ranks import Program, Ranks

if TYPE_CHECKING:
    from isotrain.launch.cluster import Cluster

# After a failure, seconds for the other ranks to end by themselves, and for exit handlers to run.
_SETTLE, _TIDY_UP = 1.0, 8.0


def run(
    program: Program, cluster: SingleHost | Cluster, hosts: Hosts, max_restarts: int, grace: float
) -> None:
    run_id, attempts, restarts = secrets.token_hex(8), 0, 0
    caught: list[int] = []
    is_over = False
    try:
        while True:
            placement = cluster.next_attempt()
            variables = _variables(program, placement) | {
                "TORCHELASTIC_RUN_ID": run_id if hosts.most == 1 else hosts.name,
                "TORCHELASTIC_RESTART_COUNT": str(attempts),
                "TORCHELASTIC_MAX_RESTARTS": str(max_restarts),
            }
            with _catching_signals(caught):
                ranks = Ranks(program, placement, variables)
                try:
                    outcome = _supervise(ranks, cluster, caught, grace)
                finally:
                    ranks.end()
            attempts += 1
            is_over = not caught
            if outcome.kind == "done":
                return
            if caught:
                raise _interruption(caught[0], ranks, grace)
            # A change of hosts is no failure, as long as enough of them remain.
            is_free = outcome.kind == "grown" or (
                outcome.kind in ("lost", "left") and placement.hosts > hosts.fewest
            )
            if outcome.is_final or (not is_free and restarts == max_restarts):
                raise JobFailed(
                    outcome.message, outcome.rank, PREEMPTED if outcome.is_orderly else 1
                )
            restarts += not is_free
            is_over = False
            which = (
                "with the hosts that are there" if is_free else f"({restarts} of {max_restarts})"
            )
            print(f"isotrain: {outcome.message}\nisotrain: restarting {which}", file=sys.stderr)
    finally:
        cluster.close(for_all=is_over)


def _supervise(
    ranks: Ranks, cluster: SingleHost | Cluster, caught: list[int], grace: float
) -> AttemptOutcome:
    """Wait until the hosts agree on an outcome, and this host's ranks have had their time."""
    decided_at = failed_at = None
    while True:
        time.sleep(TICK)
        ranks.poll()
        now, trouble = time.monotonic(), ranks.trouble
        if trouble is not None and trouble.kind == "failed":
            failed_at = failed_at or now
        if caught:
            name = signal.Signals(caught[0]).name
            cluster.propose(
                AttemptOutcome("left", f"The launcher on {socket.gethostname()} got {name}.")
            )
        elif trouble is None:
            if ranks.have_ended:
                cluster.propose(AttemptOutcome("done"))
        elif not trouble.is_echo or now > (failed_at or now) + _SETTLE:
            cluster.propose(trouble)
        if (outcome := cluster.outcome) is None:
            continue
        if decided_at is None:
            decided_at = now
            if outcome.is_orderly:
                ranks.signal(signal.SIGINT if caught == [signal.SIGINT] else signal.SIGTERM)
                if not ranks.have_started:
                    return outcome
        # Ctrl-C a second time asks for no more waiting.
        if ranks.have_ended or caught.count(signal.SIGINT) > 1:
            return outcome
        if outcome.is_orderly and failed_at is None:
            deadline = decided_at + (_TIDY_UP if signal.SIGINT in caught else grace)
        else:
            since = max(decided_at, failed_at or 0) if outcome.is_orderly else decided_at
            deadline = since + (_TIDY_UP if ranks.are_tidying_up else _SETTLE)
        if now > deadline:
            ranks.were_late = True
            return outcome


def _interruption(number: int, ranks: Ranks, grace: float) -> BaseException:
    if number == signal.SIGINT:
        return KeyboardInterrupt()
    message, trouble = f"Stopped by {signal.Signals(number).name}.", ranks.trouble
    # A save that failed must not pass for a clean stop.
    if trouble is not None and "Traceback" in trouble.message and not trouble.is_echo:
        return JobFailed(f"{message} Then {trouble.message}", trouble.rank)
    if not ranks.have_saved:
        message += " No checkpoint was saved for it: " + (
            "the ranks ended without one. A script saves once it has given save_state or "
            "load_state a root."
            if not ranks.were_late
            else f"the ranks had not finished one within --grace, {grace:g} s."
        )
    return JobFailed(message, exit_code=128 + number)


def _variables(program: Program, placement: HostAssignment) -> dict[str, str]:
    """What torchelastic gives its workers, but for the ranks, which the fork server adds."""
    variables = {
        "WORLD_SIZE": placement.size,
        "LOCAL_WORLD_SIZE": program.processes,
        "GROUP_RANK": placement.host_rank,
        "GROUP_WORLD_SIZE": placement.hosts,
        "ROLE_NAME": "default",
        "ROLE_WORLD_SIZE": placement.size,
        "MASTER_ADDR": placement.address,
        "MASTER_PORT": placement.port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        # Another program's ranks are its children, which the fork server cannot watch.
        "ISOTRAIN_SUPERVISED": "" if program.start == "program" else "1",
    }
    # Between hosts, NCCL is better at choosing a network than the route to the rendezvous is.
    for name in ["GLOO_SOCKET_IFNAME", *["NCCL_SOCKET_IFNAME"] * (placement.hosts == 1)]:
        if placement.interface and not program.variables.get(name):
            variables[name] = placement.interface
    return {name: str(value) for name, value in variables.items()}


@contextlib.contextmanager
def _catching_signals(caught: list[int]) -> Iterator[None]:
    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                before[number] = signal.signal(number, lambda got, _: caught.append(got))
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
