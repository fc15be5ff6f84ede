"""`launch`: checks the settings, and hands the job to the agent."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from isotrain import config as configs
from isotrain import environment
from isotrain.errors import InputError
from isotrain.launch import agent, tuning
from isotrain.launch.hosts import Hosts, SingleHost
from isotrain.launch.ranks import Program, Start, Stream
from isotrain.layout import Layout
from isotrain.runtime import host

if TYPE_CHECKING:
    from isotrain.launch.cluster import Cluster

_MOST_PROCESSES = 1024


def launch(
    command: Sequence[str | Path],
    processes: int | str | None = None,
    *,
    layout: str | Layout | None = None,
    precision: str | configs.Precision | None = None,
    config: str | Path | configs.Config | None = None,
    env: Mapping[str, object] | None = None,
    max_restarts: int | None = None,
    grace: float = 120.0,
    hosts: Hosts | None = None,
    start: Start = "fork",
    stdout: Stream = None,
    stderr: Stream = None,
) -> None:
    """Run `command`, `[script, ...]` or `["-m", module, ...]`, with `processes` ranks here.

    What is left out comes from the config, except the hosts.
    Raises InputError before any process starts, or JobFailed. `env` adds to the ranks' variables,
    `grace` is their time to save after SIGTERM, and the streams are as for `subprocess`.
    """
    hosts, words = hosts or Hosts(), [str(word) for word in command]
    variables = environment.snapshot() | {name: str(value) for name, value in (env or {}).items()}
    settings = configs.load(config or variables.get("ISOTRAIN_CONFIG") or None)
    if settings.path is not None:
        variables["ISOTRAIN_CONFIG"] = str(settings.path)
    if settings.cpu:
        variables.setdefault("ISOTRAIN_DEVICE", "cpu")
    if settings.launch.gpu_ids and "CUDA_VISIBLE_DEVICES" not in (env or {}):
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, settings.launch.gpu_ids))
    if layout := layout or variables.get("ISOTRAIN_LAYOUT"):
        # The default layout's text is empty, which would let the config's through.
        variables["ISOTRAIN_LAYOUT"] = str(layout := Layout.parse(layout)) or "micro=1"
    if precision := precision or variables.get("ISOTRAIN_PRECISION"):
        variables["ISOTRAIN_PRECISION"] = str(precision := configs.Precision.parse(str(precision)))
    chosen = layout or settings.layout or Layout()
    processes = process_count(processes, settings.launch, chosen, hosts, variables)
    if max_restarts is None:
        max_restarts = settings.launch.max_restarts or 0
    if max_restarts < 0 or not grace >= 0:
        raise InputError("The number of restarts and the grace period cannot be negative.")
    host.frozen_after()
    start = way_to_start(words, start)
    cluster: SingleHost | Cluster
    if hosts.most == 1:
        cluster = SingleHost(hosts, processes)
    else:
        # The store prints a stack trace for every connection that breaks.
        environment.export({"TORCH_CPP_LOG_LEVEL": "ERROR"}, overwrite=False)
        from isotrain.launch import cluster as clusters

        shared = {"layout": str(chosen), "precision": str(precision or settings.precision)}
        cluster = clusters.Cluster(hosts, processes, shared)
    wanted = {"layout": layout or settings.layout, "precision": precision or settings.precision}
    with _saying_if_unused(wanted) as marker:
        program = Program(
            command=words,
            processes=processes,
            start=start,
            variables=tuning.tuned(variables, processes) | {"ISOTRAIN_UNUSED": marker},
            stdout=stdout,
            stderr=stderr,
        )
        agent.run(program, cluster, hosts, max_restarts, grace)


@contextmanager
def _saying_if_unused(settings: Mapping[str, object]) -> Iterator[str]:
    """Gives the path of a file that an Engine deletes, in whichever process it is made."""
    if not (given := [f"the {key} ({value})" for key, value in settings.items() if value]):
        yield ""
        return
    descriptor, marker = tempfile.mkstemp(prefix="isotrain-unused-")
    os.close(descriptor)
    try:
        yield marker
        if Path(marker).exists():
            print(
                f"isotrain: the script made no Engine, so {' and '.join(given)} had no effect. "
                "For a script that uses transformers' Trainer, add --with transformers.",
                file=sys.stderr,
            )
    finally:
        Path(marker).unlink(missing_ok=True)


def process_count(
    given: int | str | None,
    saved: configs.Launch,
    layout: Layout,
    hosts: Hosts,
    variables: Mapping[str, str],
) -> int:
    """Ranks on this host, checked against the layout for every number of hosts."""
    if isinstance(given, str):
        given = tuning.count_of(given.strip(), variables)
    if given is None and saved.processes:
        given = hosts.share_of(saved.processes)
    if given is None:
        needed = -(-layout.processes // hosts.fewest)
        given = needed if layout.dp else tuning.gpu_count(variables) or needed
    if type(given) is not int or not 1 <= given <= _MOST_PROCESSES:
        raise InputError(f"Cannot start {given} processes on a host: give 1 to {_MOST_PROCESSES}.")
    for count in range(hosts.fewest, hosts.most + 1):
        try:
            layout.fitted(given * count)
        except InputError as error:
            if hosts.most == 1:
                raise
            raise InputError(f"On {count} hosts with -n {given} each: {error}") from None
    return given


def way_to_start(command: list[str], wanted: Start) -> Start:
    """Check that `command` can be run, and say how its ranks have to be started."""
    if not command or command == ["-m"]:
        raise InputError("Give the script or the module to run.")
    if wanted == "program":
        if shutil.which(command[0]) is None:
            raise InputError(f"Cannot find the program {command[0]!r}, or it is not executable.")
        return wanted
    source = b""
    if command[0] != "-m" and not (Path(command[0]) / "__main__.py").is_file():
        try:
            source = Path(command[0]).read_bytes()
        except OSError as error:
            hint = " For a module, add -m." if not command[0].endswith(".py") else ""
            raise InputError(
                f"Cannot read the script {command[0]}: {error.strerror}.{hint}"
            ) from None
    # Variables that a script sets before importing torch would come too late for a forked rank.
    opening = re.split(rb"(?m)^(?:import|from) +torch\b", source, maxsplit=1)
    sets_early = len(opening) > 1 and re.search(
        rb"environ(\[.*\] *=[^=]|\.setdefault|\.update)|putenv", opening[0]
    )
    return "spawn" if sets_early or sys.platform != "linux" else wanted
