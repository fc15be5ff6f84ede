import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu import layouts


def run(*options, **variables):
    command = [sys.executable, "-m", "tests.gpu", *options]
    root, env = Path(__file__).parents[2], {**os.environ, **variables}
    return subprocess.run(command, cwd=root, env=env, capture_output=True, text=True, timeout=480)


def test_it_refuses_without_a_gpu():
    done = run()
    assert done.returncode == 1 and "finds no GPU" in done.stderr


@pytest.mark.sim
def test_every_layout_runs_on_one_gpu():
    done = run("--small", "--only", "layouts", SIMULATED_GPUS="1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| equal |") == len(layouts.CASES)


@pytest.mark.sim
def test_a_failure_is_reported_with_its_log(monkeypatch):
    monkeypatch.setattr(layouts, "CASES", layouts.CASES[:1])
    monkeypatch.setenv("ISOTRAIN_FUSE", "perhaps")
    report = layouts.table(layouts.compare(8, True, 200), 8)
    assert "| FAILED |" in report and "ISOTRAIN_FUSE=perhaps is not valid" in report
