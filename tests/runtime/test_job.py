"""Joining a job: from each launcher's variables, or from a process group that exists."""

import os
import socket

import pytest
import torch
import torch.distributed as dist

from isotrain import InputError, IsotrainError, Layout, environment
from isotrain.environment import Membership
from isotrain.runtime import rendezvous
from isotrain.runtime.job import join
from isotrain.runtime.mesh import Mesh
from isotrain.runtime.transport import transport_of
from tests.harness import run_ranks

# As srun's manual lists them, for task 5 of 7 on three nodes.
STEP = {
    "SLURM_JOB_ID": "4242",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "2",
    "SLURM_NODEID": "1",
    "SLURM_NTASKS": "7",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_TASKS_PER_NODE": "3(x2),1",
    "SLURM_STEP_NODELIST": "gpu[009-011]",
    "SLURM_JOB_NODELIST": "gpu[001-016]",
}
BATCH = {"SLURM_JOB_ID": "4242", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "8"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}.items()
}
TORCH = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}


@pytest.fixture
def variables(monkeypatch):
    return lambda given: monkeypatch.setattr(os, "environ", dict(given))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, Membership()),
        (BATCH, Membership()),
        ({**STEP, "SLURM_STEP_ID": "4294967290"}, Membership()),
        (STEP, Membership(5, 7, 2, 3, "SLURM")),
        ({**STEP, "PMI_RANK": "5", "PMI_SIZE": "7"}, Membership(5, 7, 2, 3, "SLURM")),
        (
            {**STEP, "SLURM_PROCID": "6", "SLURM_NODEID": "2", "SLURM_LOCALID": "0"},
            Membership(6, 7, 0, 1, "SLURM"),
        ),
        ({**STEP, **OPEN_MPI}, Membership(3, 4, 1, 2, "Open MPI")),
        ({**STEP, **OPEN_MPI, **TORCH}, Membership(1, 2, 1, 2, "torch")),
        ({"RANK": "1", "WORLD_SIZE": "2"}, Membership(1, 2, 1, 2, "torch", knows_host=False)),
    ],
)
def test_membership(variables, given, expected):
    variables(given)
    assert environment.membership() == expected


@pytest.mark.quick
@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("login1", "login1"),
        ("a,b", "a"),
        ("gpu[009-011,020]", "gpu009"),
        ("gpu[7,9-12],cpu[1-2]", "gpu7"),
        ("big1,gpu[1-2]", "big1"),
        ("rack[02-03]-node[10,12]-ib", "rack02-node10-ib"),
    ],
)
def test_slurm_node_lists(nodes, first):
    assert rendezvous.first_node(nodes) == first


def test_slurm_ranks_meet_on_the_steps_first_node_at_a_port_of_their_own(variables):
    def point(**changes):
        variables({**STEP, **changes})
        return rendezvous.rendezvous_address(environment.membership())

    address, port = point()
    assert address == "gpu009"
    assert point(SLURM_PROCID="0", SLURM_NODEID="0") == (address, port)
    assert port not in (point(SLURM_JOB_ID="4243")[1], point(SLURM_STEP_ID="1")[1])
    assert point(MASTER_ADDR="head", MASTER_PORT="1234") == ("head", 1234)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK=2 does not fit WORLD_SIZE=2"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, "RANK=one is not a whole number"),
        (TORCH, "MASTER_ADDR or MASTER_PORT is missing"),
        (OPEN_MPI, "Give every rank MASTER_ADDR"),
    ],
)
def test_bad_variables_are_refused(variables, given, message):
    variables(given)
    with pytest.raises(InputError, match=message):
        rendezvous.rendezvous_address(environment.membership())


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "60"])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(InputError, match="positive number of seconds"):
        join(timeout)


def test_an_unknown_device_is_refused(monkeypatch):
    monkeypatch.setenv("ISOTRAIN_DEVICE", "cpus")
    with pytest.raises(InputError, match="Did you mean 'cpu'"):
        join()


def sum_of_ranks(**settings):
    job = join(**settings)
    total = torch.tensor(job.rank + 1)
    Mesh(job, Layout(dp=job.size)).world.all_reduce(total)
    return total.item()


def test_one_process_needs_no_process_group():
    assert run_ranks(lambda: (sum_of_ranks(), dist.is_initialized()), 1) == [(1, False)]


def test_it_uses_the_users_group_and_survives_its_replacement():
    def case():
        rank = int(os.environ.pop("RANK"))
        dist.init_process_group("gloo", rank=rank, world_size=3)
        first = join()
        assert (first.rank, first.local_rank, first.local_size) == (rank, rank, 3)
        assert (sum_of_ranks(), first.transport) == (6, "shm")
        assert transport_of(dist.group.WORLD) == "gloo"
        assert join() is first
        os.environ["RANK"] = str(rank)
        for _ in range(2):
            dist.destroy_process_group()
            assert join() is not first
            assert sum_of_ranks() == 6

    run_ranks(case, 3, env={"ISOTRAIN_TRANSPORT": "auto"})


def test_srun_style_ranks_on_one_host_find_each_other():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def case():
        rank = os.environ["RANK"]
        for name in (*TORCH, "MASTER_ADDR", "TORCHELASTIC_USE_AGENT_STORE", "GLOO_SOCKET_IFNAME"):
            del os.environ[name]
        tasks = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_NODEID": "0"}
        place = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_STEP_NODELIST": "localhost"}
        os.environ.update({**STEP, **tasks, **place, "MASTER_PORT": str(port)})
        return sum_of_ranks(), os.environ["LOCAL_RANK"], os.environ["GLOO_SOCKET_IFNAME"]

    assert run_ranks(case, 2) == [(3, "0", "lo"), (3, "1", "lo")]


def test_a_rank_that_never_comes_is_named():
    def case():
        with pytest.raises(IsotrainError, match="waiting for rank 1 to join"):
            rendezvous.wait_for_ranks(Membership(0, 2, 0, 2, "torch"), timeout=1)

    run_ranks(case, 1)


def test_the_cpu_can_be_forced_where_there_is_a_gpu():
    def case():
        torch.cuda.is_available = lambda: True
        assert sum_of_ranks(cpu=True) == 3
        os.environ["ISOTRAIN_DEVICE"] = "cpu"
        return join().device.type

    assert run_ranks(case, 2) == ["cpu", "cpu"]
