"""One job at a time saves to a root, since each deletes what it takes for leftovers.

A job claims a root with a file that names it. That needs no lock and no clock, only listings that
show what was written, which disks, mounts and stores all give. A claim outlives a killed job, so
another job finds out whether its maker lives: on the same host from the kernel, and otherwise by
leaving a probe, which a living job deletes.
"""

import json
import os
import random
import re
import secrets
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from isotrain import environment
from isotrain.errors import IsotrainError
from isotrain.formats import files
from isotrain.formats.stores import StoreError
from isotrain.runtime import host

_CLAIM = re.compile(r"\.job-[0-9a-f]{8}")
_LOOKS = 5  # In the time that a job has to answer.


class Claim:
    """The main process's hold on a root."""

    def __init__(self, root: Path) -> None:
        self._root, self._process = root, os.getpid()
        self._file = root / f".job-{secrets.token_hex(4)}"
        self._released = threading.Event()
        self._answering: threading.Thread | None = None

    def hold(self) -> bool:
        """Raises if another job has the root. Returns whether the claim is a new one.

        Call it before each change: a job that was frozen for a while may have lost its claim.
        """
        if self._file in files.children(self._root):
            return False
        while True:
            if rival := living_rival(self._root):
                raise IsotrainError(
                    f"Another job saves to {self._root}: {rival}. Two jobs would delete each "
                    "other's checkpoints. End that job, or give this one a root of its own."
                )
            files.make_folder(self._root)
            self._file.write_bytes(json.dumps(_this_job(self._root)).encode())
            if not _rivals(self._root):
                break
            # Two came at once. Both step back, for different times.
            self._file.unlink()
            time.sleep(random.SystemRandom().uniform(0.05, 0.5))
        if self._answering is None:
            self._answering = threading.Thread(
                target=self._answer, name="isotrain-claim", daemon=True
            )
            self._answering.start()
        return True

    def release(self) -> None:
        if os.getpid() != self._process or self._answering is None:
            return
        self._released.set()
        if threading.current_thread() is not self._answering:
            self._answering.join()
        with suppress(OSError, StoreError):
            self._file.unlink()

    def _answer(self) -> None:
        probe = _probe(self._file)
        while not self._released.wait(host.frozen_after() / _LOOKS):
            with suppress(OSError, StoreError):
                # A listing, since network file systems remember that a name was missing.
                if probe in files.children(self._root):
                    probe.unlink()


def living_rival(root: Path) -> str | None:
    """In words, another job that has claimed `root`. Dead jobs' claims are removed."""
    for file, job in _rivals(root).items():
        if _is_held(file, job):
            return str(job.get("name", f"the one that wrote {file.name}"))
        file.unlink(missing_ok=True)
        _probe(file).unlink(missing_ok=True)
    return None


def _rivals(root: Path) -> dict[Path, dict[str, str]]:
    """The claims of other processes."""
    found, own = {}, _this_job(root)
    for file in files.children(root):
        if _CLAIM.fullmatch(file.name):
            try:
                job = json.loads(file.read_bytes())
            except FileNotFoundError:
                continue
            except ValueError:
                job = {}  # It is being written, or its writer was killed at that.
            if any(job.get(key) != own[key] for key in ("place", "pid", "start", "root")):
                found[file] = job
    return found


def _is_held(claim: Path, job: dict[str, str]) -> bool:
    own = _this_job(claim.parent)
    if job.get("place") == own["place"] and job.get("start"):
        if host.start_of(job["pid"]) != job["start"] or job["pid"] == own["pid"]:
            return False
        # Under another path, this may be a copy of the job's root.
        if job["root"] == own["root"]:
            return True
    return _answers(claim)


def _answers(claim: Path) -> bool:
    probe = _probe(claim)
    if probe not in files.children(claim.parent):
        probe.write_bytes(b"")
    deadline = time.monotonic() + host.frozen_after()
    while time.monotonic() < deadline:
        time.sleep(host.frozen_after() / _LOOKS / 10)
        present = files.children(claim.parent)
        if claim not in present or probe not in present:
            return claim in present
    return False


def _probe(claim: Path) -> Path:
    return claim.with_name(f"{claim.name}.probe")


def _this_job(root: Path) -> dict[str, str]:
    pid, slurm = str(os.getpid()), environment.variable("SLURM_JOB_ID")
    name = f"process {pid} on {socket.gethostname()}, which runs {Path(sys.argv[0]).name}"
    return {
        "name": name + (f" as SLURM job {slurm}" if slurm else ""),
        "place": host.identity(),
        "pid": pid,
        "root": str(root.resolve()),
        "start": host.start_of(pid),
    }
