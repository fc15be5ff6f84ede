"""Runs the docs' commands as they are, but for the seconds that each Python needs to import torch.

A command's processes, down to its ranks, are forked from one that has done the imports.
"""

import atexit
import contextlib
import functools
import gc
import itertools
import os
import runpy
import shlex
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from pathlib import Path

from tests.docs.pages import ROOT
from tests.harness import run_ranks

PROGRAMS = {
    "python": [],
    "isotrain": ["-m", "isotrain"],
    "torchrun": ["-m", "torch.distributed.run"],
}
# torchrun's flags for a free port on loopback.
ON_LOOPBACK = {
    "PET_RDZV_BACKEND": "c10d",
    "PET_RDZV_ENDPOINT": "127.0.0.1:0",
    "PET_LOCAL_ADDR": "127.0.0.1",
}


def split(line):
    """The variables that a command line sets, and its words."""
    words = shlex.split(line, comments=True)
    settings = list(itertools.takewhile(lambda word: "=" in word, words))
    return dict(setting.split("=", 1) for setting in settings), words[len(settings) :]


def run(line, folder, code=0):
    """Run a line in a folder that is also the user's home, and give its output."""
    settings, (program, *words) = split(line)
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "XDG_"))}
    variables = {
        **inherited,
        "HOME": str(folder),
        "PYTHONPATH": str(ROOT),
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        **(ON_LOOPBACK if program == "torchrun" else {}),
        # Absolute paths stay in the folder too.
        **{name: value.removeprefix("/") for name, value in settings.items()},
    }
    command = [sys.executable, *PROGRAMS[program], *words]
    (ended,) = run_ranks(_run_warm, 1, command, folder, variables)
    output = (folder / ".output").read_text()
    assert ended == code, f"{line}\nexited with {ended}:\n{output}"
    return output


def _run_warm(command, folder, variables):
    start = subprocess.Popen.__init__

    def start_warm(self, args, **options):
        # torchrun's threads may hold locks, so it forks no copy of itself.
        is_torchrun = sys.argv[0].endswith("distributed/run.py")
        if args[0] == sys.executable and "-c" not in args and not is_torchrun:
            given = list(args[1:]), options.get("env") or os.environ, options.get("pass_fds", ())
            options["preexec_fn"] = functools.partial(_be_python, *given)
        start(self, args, **options)

    subprocess.Popen.__init__ = start_warm
    with (folder / ".output").open("w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return subprocess.run(command, cwd=folder, env=variables, timeout=150, **streams).returncode


def _be_python(words, variables, kept):
    """In a child that is about to exec Python: do what that would, and never return."""
    # Popen waits for one of these to close. Their numbers stay taken, as objects still hold them.
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in {int(link.name) for link in Path("/dev/fd").iterdir()} - {0, 1, 2, *kept}:
        os.dup2(nothing, number)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    variables = dict(variables)
    os.environ.clear()
    os.environ.update(variables)
    gc.enable()
    # At this process's exit, these would delete its parent's temporary folders.
    for finalizer in list(weakref.finalize._registry):
        finalizer.detach()

    code, words = 0, list(itertools.dropwhile(lambda word: word in ("-P", "-u"), words))
    try:
        if words[0] == "-m":
            sys.argv[:] = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv[:] = words
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as ending:
        code = ending.code or 0
    except BaseException:
        code = 1
        traceback.print_exc()
    with contextlib.ExitStack() as last:
        last.callback(os._exit, code if isinstance(code, int) else 1)
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
