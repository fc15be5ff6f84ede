"""The worker group: one host's ranks in one attempt, as the agent starts and stops them."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, Literal

from isotrain.launch import fork_server, rank
from isotrain.launch.events import EventLog
from isotrain.launch.hosts import HostAssignment
from isotrain.launch.outcome import PREEMPTED, AttemptOutcome

Stream = IO[Any] | int | None
Start = Literal["fork", "spawn", "program"]


@dataclass(frozen=True, kw_only=True)
class Program:
    """What each rank runs: Python, forked or in a new interpreter, or any other program."""

    command: Sequence[str]
    processes: int
    start: Start
    variables: Mapping[str, str]
    stdout: Stream = None
    stderr: Stream = None


class Ranks:
    """Started when made. `poll` brings the other members up to date."""

    def __init__(
        self, program: Program, placement: HostAssignment, variables: dict[str, str]
    ) -> None:
        self._log = EventLog()
        # Whether they were still running when their time to stop was up.
        self.were_late = False
        self._count = program.processes
        self._pids: dict[int, int] = {}
        self._exited: set[int] = set()
        self._reported: set[int] = set()
        self._troubles: list[AttemptOutcome] = []
        listener = placement.listener
        orders = {
            "agent": os.getpid(),
            "events": self._log.descriptor,
            "listener": listener and listener.fileno(),
            "processes": program.processes,
            "first_rank": placement.first_rank,
            "start": program.start,
        }
        with listener or contextlib.nullcontext():
            self._fork_server = subprocess.Popen(
                [*rank.LAUNCHER, "fork-server", json.dumps(orders), *program.command],
                env={**program.variables, **variables},
                pass_fds=[self._log.descriptor, *([listener.fileno()] if listener else [])],
                stdout=program.stdout,
                stderr=program.stderr,
                # A signal from the terminal must reach the ranks once, through the agent.
                start_new_session=True,
            )

    @property
    def have_started(self) -> bool:
        return bool(self._pids)

    @property
    def have_ended(self) -> bool:
        return len(self._exited) == self._count or self._fork_server.returncode is not None

    @property
    def have_saved(self) -> bool:
        """Whether a rank has ended as it does once its state is saved for SIGTERM."""
        return any(trouble.kind == "preempted" for trouble in self._troubles)

    @property
    def are_tidying_up(self) -> bool:
        """Whether a rank that has reported a failure is still running its exit handlers."""
        return bool(self._reported - self._exited)

    @property
    def trouble(self) -> AttemptOutcome | None:
        """The first thing that went wrong of its own accord, or else the first echo of one."""
        return min(self._troubles, key=lambda o: (o.is_echo, o.kind != "failed"), default=None)

    def poll(self) -> None:
        has_died = self._fork_server.returncode is None and self._fork_server.poll() is not None
        for event in self._log.read():
            if event["event"] == "started":
                self._pids = {int(number): pid for number, pid in event["pids"].items()}
                continue
            number = event["rank"]
            if number not in self._reported and (trouble := _trouble(event)) is not None:
                self._troubles.append(trouble)
            if event["event"] != "frozen":
                (self._exited if event["event"] == "exited" else self._reported).add(number)
        if has_died:
            ending = _ending(self._fork_server.returncode)
            self._troubles.append(
                AttemptOutcome("failed", f"The process that starts the ranks {ending}.")
            )

    def signal(self, number: int) -> None:
        """Signal each rank. SIGTERM spares its children: it needs its loaders until it saves."""
        send = os.killpg if number == signal.SIGINT else os.kill
        for own, pid in self._pids.items():
            if own not in self._exited:
                with contextlib.suppress(ProcessLookupError):
                    send(pid, number)

    def end(self) -> None:
        """Leave no process behind."""
        self.poll()
        fork_server.end_groups(self._pids.values())
        self._fork_server.kill()
        self._fork_server.wait()
        self._log.close()


def _trouble(event: dict[str, Any]) -> AttemptOutcome | None:
    number = event["rank"]
    if event["event"] == "raised":
        message = f"rank {number} failed:\n{event['text']}"
        return AttemptOutcome("failed", message, number, event["is_echo"])
    if event["event"] == "frozen":
        message = f"rank {number} is frozen: its process was stopped for {event['seconds']:g} s."
        return AttemptOutcome("failed", message, number)
    if event["code"] == PREEMPTED:
        return AttemptOutcome("preempted", f"rank {number} stopped for SIGTERM.", number)
    if event["code"] != 0:
        return AttemptOutcome("failed", f"rank {number} {_ending(event['code'])}.", number)
    return None


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = ", which the kernel also sends when memory runs out" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"
