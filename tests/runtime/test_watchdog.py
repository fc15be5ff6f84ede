"""Ranks that die, freeze, dawdle or leave early, with no launcher to notice."""

import ctypes
import multiprocessing
import os
import re
import signal
import socket
import time

import cloudpickle
import pytest
import torch

from isotrain import Layout
from isotrain.runtime import links
from isotrain.runtime.job import join
from isotrain.runtime.mesh import Mesh
from tests import harness

TRANSPORTS = pytest.mark.parametrize("transport", ["shm", "gloo"])


def _rank_main(call, variables, log):
    os.environ.update(variables)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    cloudpickle.loads(call)()


@pytest.fixture
def run_to_exit(tmp_path):
    """Like `run_ranks`, but each rank really exits. Gives their exit codes and their stderr."""

    def run(case, ranks, **settings):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        variables = {f"ISOTRAIN_{name.upper()}": str(value) for name, value in settings.items()}
        variables |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        processes = []
        try:
            for rank in map(str, range(ranks)):
                own = {**variables, "RANK": rank, "LOCAL_RANK": rank}
                arguments = (cloudpickle.dumps(case), own, tmp_path / rank)
                context = multiprocessing.get_context("forkserver")
                processes.append(context.Process(target=_rank_main, args=arguments))
                processes[-1].start()
            for process in processes:
                process.join(60)
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
        return codes, [(tmp_path / str(rank)).read_text() for rank in range(ranks)]

    return run


def mesh(**settings):
    job = join(**settings)
    return Mesh(job, Layout(dp=job.size))


@TRANSPORTS
def test_a_dead_rank_is_named_by_all_the_others(run_to_exit, transport):
    def case():
        world = mesh().world
        if world.index == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        world.all_reduce(torch.ones(3), wait=False).wait()

    codes, logs = run_to_exit(case, 3, transport=transport)
    assert codes == [1, -9, 1]
    assert "PeerError: rank 1 died" in logs[0]
    assert "PeerError: rank 1 died" in logs[2]


@pytest.mark.parametrize("fate", ["dies", "is slow"])
def test_news_travels_through_the_ranks_in_between(run_to_exit, fate):
    def case():
        links.FAN_OUT = 1
        world = mesh().world
        if world.index == 2:
            os.kill(os.getpid(), signal.SIGKILL) if fate == "dies" else time.sleep(2)
        world.barrier()

    codes, logs = run_to_exit(case, 3, slow_after=1)
    assert codes == ([1, 1, -9] if fate == "dies" else [0, 0, 0])
    assert ("rank 2 died" if fate == "dies" else "rank 2 is slow") in logs[0]


def test_a_dead_rank_ends_even_one_that_does_not_wait_for_it(run_to_exit):
    def case():
        if mesh().world.index == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)

    codes, logs = run_to_exit(case, 2, frozen_after=1)
    assert codes == [-9, 1]
    assert "rank 0 died" in logs[1]


@pytest.mark.parametrize(("transport", "frozen"), [("shm", 0), ("gloo", 1)])
def test_a_frozen_rank_is_named_and_ended(run_to_exit, transport, frozen):
    def case():
        world = mesh().world
        if world.index == frozen:
            os.kill(os.getpid(), signal.SIGSTOP)
        world.barrier()

    codes, logs = run_to_exit(case, 3, transport=transport, frozen_after=1)
    assert codes == [-9 if rank == frozen else 1 for rank in range(3)]
    assert f"rank {frozen} is frozen" in logs[2]


def test_a_slow_rank_is_reported_and_waited_for_even_if_it_holds_the_gil(run_to_exit):
    def case():
        world = mesh().world
        if world.index == 1:
            time.sleep(0.6)
            ctypes.PyDLL(None).sleep(3)
        world.barrier()

    codes, logs = run_to_exit(case, 2, slow_after=1, frozen_after=1)
    assert codes == [0, 0]
    assert logs[0].count("rank 1 is slow") == 1
    assert re.search(r"rank 1: at work at \S+:\d+\n  rank 0: waiting at", logs[0])


@TRANSPORTS
def test_the_wait_ends_at_the_timeout(run_to_exit, transport):
    def case():
        mesh()
        world = mesh(timeout=2).world
        if world.index == 0:
            time.sleep(600)
        world.send_receive(receives=[(torch.ones(1), 0)]).wait()

    codes, logs = run_to_exit(case, 2, transport=transport, frozen_after=0.1)
    assert codes == [1, 1]
    assert re.search(r"(?s)rank 1 timed out after .*rank 0.*Engine\(timeout=", logs[1])


@pytest.mark.parametrize(("transport", "short"), [("shm", 0), ("gloo", 1)])
def test_ranks_that_run_different_numbers_of_steps_get_an_error(run_to_exit, transport, short):
    def case():
        own = mesh()
        for _ in range(2 if own.job.rank == short else 3):
            own.rollcall.meet("backward")

    codes, logs = run_to_exit(case, 2, transport=transport)
    assert (codes[short], codes[1 - short]) == (0, 1)
    call = r"backward at \S+:\d+"
    assert re.search(
        f"rank {short}: exited after 2 Engine calls, the last being {call}", logs[1 - short]
    )
    assert re.search(f"rank {1 - short}: {call}, its call 3", logs[1 - short])


def test_a_rank_may_work_on_alone_after_the_others_have_finished(run_to_exit):
    def case():
        own = mesh()
        own.rollcall.meet("backward")
        if own.job.rank == 1:
            time.sleep(4)

    assert run_to_exit(case, 3, frozen_after=0.5, slow_after=0.5) == ([0, 0, 0], ["", "", ""])


@pytest.mark.quick
def test_different_calls_are_an_error_on_every_rank():
    def case():
        own = mesh()
        with pytest.raises(RuntimeError, match=r"(?s)rank 0: gather at .*rank 1: backward at "):
            own.rollcall.meet(["gather", "backward"][own.job.rank])

    harness.run_ranks(case, 2)


def stuck_in_nccl(then):
    """Rank 0 queues an all-reduce and reads its result, while rank 1 does something else."""

    def case():
        from tests.simcuda.nccl import queueing

        mesh()
        own = mesh(timeout=4)
        own.world.all_reduce(total := torch.ones(1, device=own.device))
        if own.job.rank == 1:
            return then(own)
        with queueing():
            own.world.all_reduce(total)
            return total.item()

    return case


@pytest.mark.sim
def test_a_hang_inside_nccl_names_the_rank_and_the_line(run_to_exit):
    codes, logs = run_to_exit(
        stuck_in_nccl(lambda _: time.sleep(600)), 2, slow_after=1, frozen_after=1
    )
    assert codes == [1, 1]
    ranks = r"rank 1 is slow:\n  rank 1: at work at \S+:\d+\n  rank 0: waiting at \S+:\d+"
    assert re.search(
        f"(?s)after \\d s of a possible 4, {ranks}.*timed out after 4 s. {ranks}", logs[0]
    )


@pytest.mark.sim
def test_a_rank_that_leaves_another_inside_nccl_is_named(run_to_exit):
    def leave(own):
        # Its sockets stay open, as NCCL's peers would not notice them close.
        own.job.watchdog.leave()
        time.sleep(4)
        os._exit(0)

    codes, logs = run_to_exit(stuck_in_nccl(leave), 2, frozen_after=1)
    assert codes == [1, 0]
    assert re.search(r"rank 0: a collective at \S+:\d+\n  rank 1: exited after", logs[0])


def test_ranks_that_are_all_stuck_are_reported_and_then_ended(run_to_exit):
    def case():
        mesh = Mesh(join(), Layout(dp=2))
        until = time.process_time() + 1.5
        while time.process_time() < until:  # Work is no hang, however long it takes.
            pass
        mesh.rollcall.meet("after the work")
        os.write(2, b"worked\n")
        time.sleep(1000)

    codes, errors = run_to_exit(case, 2, slow_after=0.6, timeout=1)
    stuck = errors[0].partition("worked")[2]
    assert codes == [1, 1]
    assert re.search(r"no rank has left its line:\n  rank 0: at \S+\n  rank 1: at ", stuck)
    assert "all ranks have been stuck and idle" in stuck and "ISOTRAIN_TIMEOUT" in stuck
    assert "all ranks have been stuck and idle" in errors[1]
