"""Jobs on one host: how they start, fail, restart and stop."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.launch.conftest import LAUNCH

PRELUDE = """
import atexit, json, os, signal, subprocess, sys, time, torch
from isotrain import Layout
from isotrain.runtime.job import join
from isotrain.runtime.mesh import Mesh
job = join()
mesh = Mesh(job, Layout(dp=job.size))
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
"""


def script(work, *lines):
    return work.script(PRELUDE + "\n".join(lines))


def test_a_forked_rank_is_like_a_script_that_python_started(work):
    (work.folder / "code").mkdir()
    work.script("VALUE = 5", "code/beside.py")
    work.script("raise SystemExit('a file in the working folder hid a library')", "random.py")
    source = """
        import atexit, json, multiprocessing, sys, numpy, torch, beside
        import torch.distributed as dist

        class Rows(torch.utils.data.Dataset):
            __len__ = lambda self: 2
            __getitem__ = lambda self, index: index

        if __name__ == "__main__":
            dist.init_process_group("gloo")
            rows = [int(row) for row in torch.utils.data.DataLoader(Rows(), num_workers=1)]
            product = torch.ones(300, 300) @ torch.ones(300, 300)
            draws = [torch.rand(()).item(), numpy.random.rand()]
            facts = [sys.argv[1:], beside.VALUE, rows, torch.get_num_threads(), int(product[0, 0])]
            unclosed = open(f"facts-{dist.get_rank()}", "w")
            atexit.register(lambda: unclosed.write(json.dumps([facts, draws])))
            dist.destroy_process_group()
    """
    arguments = ["-n", "5", "--lay_out", "a b", "--help"]
    # python -m would itself put the working folder first.
    isotrain = Path(sys.executable).with_name("isotrain")
    file = work.script(source, "code/train.py")
    job = work.start(isotrain, "launch", "-n", 2, "--threads", 2, file, *arguments).ends_with(0)
    assert job.err == ""
    results = [json.loads((work.folder / f"facts-{rank}").read_text()) for rank in range(2)]
    threads = min(2, os.cpu_count())
    assert [facts for facts, _ in results] == [[arguments, 5, [0, 1], threads, 300]] * 2
    assert len({draw for _, draws in results for draw in draws}) == 4


def test_variables_that_a_script_sets_before_importing_torch_take_effect(work):
    source = """
        import os
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch
        print(torch.get_num_threads())
    """
    assert work.launch("--threads", 2, work.script(source)).ends_with(0).out == "1\n"


def test_a_failure_prints_one_traceback_that_of_its_cause(work):
    script(
        work,
        "if job.rank == 1: raise ValueError('[bold]bad row')",
        "mesh.world.barrier() if job.rank == 0 else time.sleep(600)",
    )
    job = work.launch("-n", 3, "-m", "train").ends_with(1)
    assert re.fullmatch(
        r'error: rank 1 failed:\nTraceback .*\n  File ".*train.py", line 9, in <module>\n'
        r"(    .*\n)+ValueError: \[bold\]bad row\n",
        job.err,
    )


def test_a_failure_is_reported_when_the_disk_of_tmpdir_is_full(work):
    disk = work.folder / "disk"
    disk.mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64k tmpfs disk && "$@"', "sh"]
    if not hasattr(os, "memfd_create") or work.start(*mounted, "true").process.wait(60):
        pytest.skip("needs a mount namespace and memfd_create")
    work.script("open('disk/all', 'wb', 0).write(bytes(2**20)); raise ValueError('x' * 9000)")
    job = work.start(*mounted, *LAUNCH, "train.py", TMPDIR=disk).ends_with(1)
    assert job.err.count("Traceback") == 1 and job.err.endswith("x" * 9000 + "\n")


def test_restarts_follow_a_kill_a_freeze_and_an_early_exit_until_none_is_left(work):
    file = script(
        work,
        "mesh.rollcall.meet('backward')",
        "if job.rank == 0: print('attempt', attempt)",
        "mesh.world.barrier()",
        "if job.rank == 1:",
        "    if attempt == 0: os.kill(os.getpid(), signal.SIGKILL)",
        "    if attempt == 1: os.kill(os.getpid(), signal.SIGSTOP)",
        "    sys.exit()",
        "mesh.rollcall.meet('backward')",
    )
    settings = {"ISOTRAIN_FROZEN_AFTER": 1, "ISOTRAIN_TRANSPORT": "gloo"}
    job = work.launch("-n", 2, "--max-restarts", 2, file, **settings).ends_with(1)
    assert job.out == "attempt 0\nattempt 1\nattempt 2\n"
    assert re.fullmatch(
        r"(?s)isotrain: rank 1 was killed by SIGKILL.*\(1 of 2\)\n"
        r"isotrain: rank 1 is frozen.*\(2 of 2\)\n"
        r"error: rank 0 failed:.*rank 0: backward at .*rank 1: exited after 1 Engine call.*",
        job.err,
    )
    assert job.err.count("Traceback") == 1


@pytest.mark.quick
def test_a_job_that_recovers_succeeds(work):
    shell = 'test "$TORCHELASTIC_RESTART_COUNT$RANK" != 01 || exit 7'
    job = work.launch("-n", 2, "--max-restarts", 1, "--no-python", "sh", "-c", shell).ends_with(0)
    assert "rank 1 exited with code 7" in job.err


def test_sigterm_is_passed_on_once_and_the_ranks_get_time_to_save(work):
    file = script(
        work,
        "caught = []",
        "signal.signal(signal.SIGTERM, lambda *_: caught.append(1))",
        "print('ready')",
        "while not caught: time.sleep(0.01)",
        "time.sleep(2 * job.rank)",
        "print('saved', len(caught))",
        "sys.exit(143)",
    )
    job = work.launch("-n", 2, "--max-restarts", 3, file).until("ready", 2)
    job.process.terminate()
    assert job.ends_with(143).out.count("saved 1") == 2
    assert job.err == "error: Stopped by SIGTERM.\n"


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_ranks_are_ended_when_they_do_not_stop(work, number, code):
    shell = "trap '' TERM; echo ready; sleep 600"
    job = work.launch("-n", 2, "--grace", 0.2, "--no-python", "sh", "-c", shell).until("ready", 2)
    job.process.send_signal(number)
    job.ends_with(code)
    assert ("No checkpoint was saved" in job.err and "--grace, 0.2 s" in job.err) == (code == 143)
    work.assert_nothing_is_left()


def listening_addresses(pids):
    sockets = {str(link.readlink()) for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()[1:]]
    return {r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in sockets}


def test_a_job_listens_on_loopback_only_and_killing_its_launcher_leaves_nothing(work):
    file = script(
        work,
        "torch.distributed.new_group(backend='gloo')",
        "subprocess.Popen(['sleep', '600'])",
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)",
        "mesh.world.all_reduce(torch.ones(10**6))",
        "print('ready')",
        "time.sleep(600)",
    )
    job = work.launch("-n", 2, file).until("ready", 2)
    assert len(pids := work.processes()) == 6
    assert listening_addresses(pids) == {"0100007F"}
    assert not any("/dev/shm" in Path(f"/proc/{pid}/maps").read_text() for pid in pids)
    job.process.kill()
    work.assert_nothing_is_left()


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_rank_that_exits_before_it_joins_is_named(work, leaver):
    file = work.script(
        f"""
        import os, isotrain
        if os.environ["RANK"] != "{leaver}":
            isotrain.Engine()
        """
    )
    job = work.launch("-n", 2, file, ISOTRAIN_TIMEOUT=1000).ends_with(1)
    assert f"rank {leaver} exited with status 0 before it joined" in job.err
