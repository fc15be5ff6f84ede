"""Real `isotrain launch` commands, in a folder of their own."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

LAUNCH = (sys.executable, "-m", "isotrain", "launch")


class Command:
    """A running command, whose output so far can be read."""

    def __init__(self, words, folder, number, env):
        self._files = [folder / f"{name}-{number}.log" for name in ("out", "err")]
        with self._files[0].open("w") as out, self._files[1].open("w") as err:
            self.process = subprocess.Popen(
                [str(word) for word in words],
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                # A shell's background jobs ignore Ctrl-C, and would pass that on.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def out(self):
        return self._files[0].read_text()

    @property
    def err(self):
        return self._files[1].read_text()

    def until(self, text, times=1):
        deadline = time.monotonic() + 150
        while self.out.count(text) < times:
            is_alive = self.process.poll() is None or self.out.count(text) >= times
            assert is_alive, self.out + self.err
            assert time.monotonic() < deadline, self.out + self.err
            time.sleep(0.02)
        return self

    def ends_with(self, code):
        assert self.process.wait(150) == code, self.out + self.err
        return self


class Workplace:
    def __init__(self, folder):
        self.folder = folder
        self.commands = []

    def script(self, source, name="train.py"):
        (self.folder / name).write_text(textwrap.dedent(source))
        return name

    def start(self, *words, **env):
        own = {"XDG_CONFIG_HOME": self.folder, "PROCESS_OF_TEST": self.folder, **env}
        variables = {k: str(v) for k, v in {**os.environ, **own}.items() if v is not None}
        self.commands.append(Command(words, self.folder, len(self.commands), variables))
        return self.commands[-1]

    def launch(self, *words, **env):
        return self.start(*LAUNCH, *words, **env)

    def processes(self):
        """The ids of the live processes that descend from this test's commands."""
        mark, found = f"PROCESS_OF_TEST={self.folder}\0".encode(), []
        for file in Path("/proc").glob("[0-9]*/environ"):
            try:
                found += [int(file.parent.name)] * (mark in file.read_bytes())
            except OSError:
                continue
        return found

    def assert_nothing_is_left(self):
        deadline = time.monotonic() + 20
        while self.processes() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert self.processes() == []


@pytest.fixture
def work(tmp_path):
    workplace = Workplace(tmp_path)
    yield workplace
    for command in workplace.commands:
        command.process.kill()
        command.process.wait()
    workplace.assert_nothing_is_left()
