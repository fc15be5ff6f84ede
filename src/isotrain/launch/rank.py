"""Runs the user's program as Python would, but gives its failure to the agent to print."""

import io
import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from isotrain import environment
from isotrain.errors import PeerError
from isotrain.launch import events

# -P keeps the files in the user's working folder from hiding libraries.
LAUNCHER = (sys.executable, "-P", "-m", "isotrain.launch")
# How gloo and the shared-memory transport say that the other end has gone.
_ECHOES = ("closed by peer", "reset by peer", "left the job while")
# The program's globals live until the interpreter ends, as they would in `__main__`.
_globals: list[dict[str, Any]] = []


def run(log: int, command: list[str]) -> None:
    """Run `SCRIPT ...` or `-m MODULE ...`."""
    os.set_inheritable(log, False)
    pid, rank = os.getpid(), environment.number("RANK")
    for stream in (sys.stdout, sys.stderr):
        # Whole lines, so that ranks do not cut into one another's and a kill loses none.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)
    try:
        _globals.append(run_main(command))
    except BaseException as error:
        # A process that the program forked is no rank.
        if os.getpid() != pid or (isinstance(error, SystemExit) and error.code in (0, None)):
            raise
        if isinstance(error, SystemExit) and isinstance(error.code, int):
            events.record(log, "exiting", rank=rank, code=error.code)
            raise
        is_echo = isinstance(error, PeerError) or (
            isinstance(error, RuntimeError) and any(words in str(error) for words in _ECHOES)
        )
        events.record(log, "raised", rank=rank, text=_describe(error), is_echo=is_echo)
        sys.last_value = error
        sys.exit(1)


def run_main(command: list[str]) -> dict[str, Any]:
    """Run the program as `__main__`, and return its globals."""
    if command[0] == "-m":
        sys.argv[:] = command[1:]
        sys.path.insert(0, str(Path.cwd()))
        return runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    sys.argv[:] = command
    script = Path(command[0]).absolute()
    sys.path.insert(0, str(script.resolve().parent))
    return runpy.run_path(str(script), run_name="__main__")


def _describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return str(error.code)
    entry = error.__traceback__
    while entry is not None and (
        entry.tb_frame.f_globals is globals() or entry.tb_frame.f_globals is vars(runpy)
    ):
        entry = entry.tb_next
    return "".join(traceback.format_exception(type(error), error, entry)).rstrip()
