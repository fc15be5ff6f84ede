"""Every collective, on real ranks, against arithmetic on all the ranks' inputs."""

import os
import random
import resource
import signal
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from isotrain import InputError, IsotrainError, Layout
from isotrain.runtime.job import join
from isotrain.runtime.mesh import Mesh
from isotrain.runtime.shm.collectives import SLOT
from isotrain.runtime.transport import transport_of
from tests.harness import run_ranks

SHM = {"ISOTRAIN_TRANSPORT": "shm"}


def world():
    job = join()
    return Mesh(job, Layout(dp=job.size)).world


def values(seed, length, dtype=torch.float32):
    numbers = torch.randn(length, generator=torch.Generator().manual_seed(seed))
    return (numbers if dtype.is_floating_point else numbers * 5).to(dtype)


def check_collectives(group, length, dtype, wait):
    """Whole numbers add up exactly in any order, so gloo is held to the same results."""
    size, index = group.size, group.index
    inputs = [values(peer, size * length, torch.int8).to(dtype) for peer in range(size)]
    stacked, own = torch.stack(inputs), slice(index * length, (index + 1) * length)
    total = stacked.sum(0, dtype=dtype)
    for name, expected in {"sum": total, "max": stacked.amax(0), "min": stacked.amin(0)}.items():
        result = inputs[index][:length].clone()
        group.all_reduce(result, name, wait).wait()
        assert torch.equal(result, expected[:length]), name

    part = torch.empty(length, dtype=dtype)
    group.reduce_scatter(part, whole := inputs[index].clone(), wait).wait()
    assert torch.equal(part, total[own])
    assert torch.equal(whole, inputs[index])
    group.reduce_scatter(whole[own], whole, wait).wait()
    assert torch.equal(whole[own], total[own])
    group.all_gather(whole, whole[own], wait).wait()
    assert torch.equal(whole, total)
    group.all_gather(whole.zero_(), part, wait).wait()
    assert torch.equal(whole, total)

    group.broadcast(copy := inputs[index].clone(), size - 1)
    assert torch.equal(copy, inputs[-1])

    rows = [[(s + 2 * t) % 3 * length // 2 for t in range(size)] for s in range(size)]
    sent = [inputs[s][: sum(rows[s])].split(rows[s]) for s in range(size)]
    received = group.all_to_all(torch.cat(sent[index]), rows[index], [row[index] for row in rows])
    assert torch.equal(received, torch.cat([pieces[index] for pieces in sent]))

    group.send_receive([(inputs[index], (index + 1) % size)], [(copy, (index - 1) % size)]).wait()
    assert torch.equal(copy, inputs[index - 1])


@pytest.mark.parametrize(
    ("transport", "ranks"),
    [pytest.param("shm", 2, marks=pytest.mark.quick), ("shm", 3), ("shm", 5), ("gloo", 3)],
)
def test_collectives(transport, ranks):
    def case():
        group = world()
        assert join().transport == transport
        for dtype in (torch.float64, torch.bfloat16, torch.float16, torch.int64):
            for length in (1, 7, 5000):
                check_collectives(group, length, dtype, wait=length != 7)
        for length in (0, SLOT // 4, SLOT // 4 + 1) if transport == "shm" else ():
            check_collectives(group, length, torch.float32, wait=length % 2 == 0)
        assert group.gather_numbers([group.index, -(2**63)]) == [
            [n, -(2**63)] for n in range(ranks)
        ]
        assert group.gather_numbers([]) == [[]] * ranks
        assert group.gather_numbers([group.index] * (SLOT // 8 + 1))[-1][-1] == ranks - 1
        assert group.gather_objects("x" * group.index) == ["x" * n for n in range(ranks)]

    run_ranks(case, ranks, env={"ISOTRAIN_TRANSPORT": transport})


@pytest.mark.parametrize("ranks", [2, 4])
def test_sums_are_in_rank_order_whatever_the_size(ranks):
    def case():
        group = world()
        for dtype in (torch.float32, torch.bfloat16):
            for length in (12, SLOT + 12):
                inputs = [values(peer, length, dtype) for peer in range(ranks)]
                expected = sum(term.float() for term in inputs).to(dtype)
                part = torch.empty(length // ranks, dtype=dtype)
                group.reduce_scatter(part, inputs[group.index])
                assert torch.equal(part, expected.chunk(ranks)[group.index])
                group.all_reduce(inputs[group.index])
                assert torch.equal(inputs[group.index], expected)
        warnings.simplefilter("error")
        overflowing = torch.tensor([3e38, (-1) ** group.index * torch.inf])
        group.all_reduce(overflowing)
        assert overflowing[0].isinf()
        assert overflowing[1].isnan()

    run_ranks(case, ranks, env=SHM)


def test_torch_distributed_gives_what_gloo_gives():
    def results(group):
        rank, size, found = dist.get_rank(), dist.get_world_size(), {}
        own = torch.arange(1.0, 7.0).view(3, 2) * (rank + 1)
        for op in ("SUM", "AVG", "PRODUCT", "BXOR", "BAND", "BOR"):
            found[op] = own.long() if op.startswith("B") else own.clone()
            dist.all_reduce(found[op], getattr(dist.ReduceOp, op), group)
        dist.all_reduce(found.setdefault("complex", own * 1j), group=group)
        dist.all_reduce(found.setdefault("flags", own > 6), dist.ReduceOp.MAX, group)
        dist.all_reduce(found.setdefault("scalar", torch.tensor(rank)), group=group)
        dist.reduce(reduced := own.clone(), 1, group=group)
        found["reduce"] = reduced if rank == 1 else None
        for name in ("all_gather", "gather", "all_to_all"):
            found[name] = [torch.zeros_like(own) for _ in range(size)]
        each = [own + peer for peer in range(size)]
        dist.all_gather(found["all_gather"], own, group)
        dist.gather(own, found["gather"] if rank == 2 else None, 2, group)
        if group is dist.group.WORLD:
            dist.all_to_all(found["all_to_all"], each, group)
        else:  # torch 2.11's gloo has this only for one tensor.
            arrived = torch.stack(found["all_to_all"])
            dist.all_to_all_single(arrived, torch.stack(each), group=group)
            found["all_to_all"] = list(arrived)
        dist.all_to_all_single(found.setdefault("even", own * 0), own, group=group)
        dist.scatter(found.setdefault("scatter", own * 0), each if rank == 1 else None, 1, group)
        dist.reduce_scatter(found.setdefault("reduce_scatter", own * 0), each, group=group)
        dist.broadcast_object_list(found.setdefault("objects", [rank]), 2, group)
        future = dist.all_reduce(own.clone(), group=group, async_op=True).get_future()
        found["future"] = future.wait()
        found["functional"] = [
            functional.all_reduce(own, "sum", group) + 0,
            functional.all_gather_tensor(own, 0, group) + 0,
            functional.reduce_scatter_tensor(own, "sum", 0, group) + 0,
            functional.all_to_all_single(own, None, None, group) + 0,
        ]
        ring = [
            dist.P2POp(dist.isend, own, (rank + 1) % size, group),
            dist.P2POp(dist.irecv, found.setdefault("ring", own * 0), (rank - 1) % size, group),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        if rank == 0:
            found["senders"] = sorted(dist.recv(own * 0, group=group) for _ in range(size - 1))
        else:
            dist.send(own, 0, group)
        dist.barrier(group)
        return found

    def case():
        join()
        assert transport_of(dist.group.WORLD) == "shm"
        expected = results(dist.new_group(backend="gloo"))
        torch.testing.assert_close(results(dist.group.WORLD), expected, atol=0, rtol=0)

    run_ranks(case, 3, env=SHM)


def test_ddp_and_fsdp_run_on_it():
    def gradient(wrap, rows):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).double()
        wrapped = wrap(model)
        wrapped(values(0, 20).view(4, 5).double()[rows]).square().mean().backward()
        grad = model[0].weight.grad
        return grad.full_tensor() if hasattr(grad, "full_tensor") else grad

    def case():
        rows, expected = slice(join().rank, None, 2), gradient(lambda m: m, slice(None))
        mesh = init_device_mesh("cpu", (2,))
        assert transport_of(mesh.get_group()) == "shm"
        for wrap in (nn.parallel.DistributedDataParallel, lambda m: fully_shard(m, mesh=mesh)):
            torch.testing.assert_close(gradient(wrap, rows), expected, atol=1e-12, rtol=0)

    run_ranks(case, 2, env=SHM)


def test_tensors_that_gloo_mishandles():
    def case():
        rank = join().rank
        grid = torch.arange(12.0).view(3, 4)
        dist.all_reduce(grid[:, ::2])
        assert torch.equal(grid, torch.arange(12.0).view(3, 4) * torch.tensor([2, 1, 2, 1]))
        whole = torch.empty(2, 3, dtype=torch.float8_e4m3fn)
        world().all_gather(whole, torch.full((3,), rank).to(whole.dtype))
        assert whole.float().tolist() == [[0] * 3, [1] * 3]

        weight = nn.Parameter(torch.ones(4))
        dist.all_reduce(weight)
        assert weight.tolist() == [2] * 4
        weight.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="no data"):
            dist.all_reduce(weight)
        with pytest.raises(ValueError, match="dense CPU tensors"):
            dist.all_reduce(torch.eye(2).to_sparse())
        with pytest.raises(ValueError, match=r"avg of torch\.int64"):
            dist.all_reduce(torch.tensor(1), dist.ReduceOp.AVG)

    run_ranks(case, 2, env=SHM)


@pytest.mark.quick
def test_disagreements_are_errors_and_leave_the_group_usable():
    def case():
        group = world()
        rank = group.index
        with pytest.raises(IsotrainError, match=r"(?s)rank 0: all-reduce.* 3 .*rank 1: .* 600003 "):
            group.all_reduce(torch.ones(3 + 600000 * rank))
        with pytest.raises(IsotrainError, match=r"(?s)float32.*int32"):
            group.all_reduce(
                torch.ones(3, dtype=[torch.float32, torch.int32][rank]), wait=False
            ).wait()
        with pytest.raises(IsotrainError, match=r"(?s)rank 0: barrier.*rank 1: broadcast"):
            group.broadcast(torch.ones(1)) if rank else group.barrier()
        with pytest.raises(IsotrainError, match="rank 0 sends 8 bytes to rank 1, which expects 4"):
            group.all_to_all(torch.ones(3), [1, 2], [1, 1 + rank])
        with pytest.raises(ValueError, match="2 parts of 2 elements do not make a whole of 5"):
            group.all_gather(torch.ones(5), torch.ones(2))
        group.send_receive([(torch.ones(2 + rank), 1 - rank)])
        with pytest.raises(IsotrainError, match=f"rank {1 - rank} sent {12 - 4 * rank} bytes"):
            group.send_receive(receives=[(torch.ones(2 + rank), 1 - rank)]).wait()
        check_collectives(group, 5, torch.float32, wait=True)

    run_ranks(case, 2, env=SHM)


def shared_bytes():
    """The memory that this process's segments hold."""
    total = {}
    for link in Path("/proc/self/fd").iterdir():
        if link.is_symlink() and "memfd:isotrain" in str(link.readlink()):
            total[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(total.values())


def test_sends_do_not_wait_for_the_receiver_and_reuse_their_memory():
    def case():
        rank = join().rank
        chance = random.Random(0)
        lengths = [chance.choice([0, 1, 100, 10**4, 10**6]) for _ in range(30)]
        held = []
        for _ in range(3):
            for number, length in enumerate(lengths):
                dist.send(torch.full((length,), number + rank), 1 - rank, tag=number % 3)
            dist.barrier()
            # Tags are received out of order, and receives are waited for in reverse.
            order = sorted(range(len(lengths)), key=lambda number: -(number % 3))
            inboxes = {number: torch.full((lengths[number],), -1) for number in order}
            works = [dist.irecv(inboxes[n], 1 - rank, tag=n % 3) for n in order]
            for work in reversed(works):
                work.wait()
            assert all((inbox == n + 1 - rank).all() for n, inbox in inboxes.items())
            dist.barrier()
            held.append(shared_bytes())
            dist.barrier()
        assert held[2] < 1.1 * held[0]

        huge = torch.full((70 << 20,), rank, dtype=torch.uint8)
        dist.send(huge, 1) if rank == 0 else dist.recv(huge, 0)
        dist.barrier()
        assert not huge.any()
        assert shared_bytes() < held[2] + (1 << 20)

    run_ranks(case, 2, env=SHM)


def test_asynchronous_collectives_advance_without_their_caller():
    def case():
        job = join()
        mesh = Mesh(job, Layout(dp=3))
        buckets = [torch.full((SLOT // 2,), float(number)) for number in range(6)]
        # Rank 0 starts them and blocks elsewhere, while the others need them finished first.
        pending = [mesh.world.all_reduce(bucket, wait=False) for bucket in buckets]
        if job.rank > 0:
            pending[-1].wait()
        mesh.host_world.barrier()
        pending = [mesh.world.all_reduce(bucket, wait=False) for bucket in buckets]
        # A blocking collective takes its turn after those that are queued.
        mesh.world.all_reduce(buckets[-1])
        assert [bucket.unique().item() for bucket in buckets] == [0, 9, 18, 27, 36, 135]

    run_ranks(case, 3, env=SHM, timeout=60)


def test_eight_ranks_stay_in_step_through_many_small_rounds():
    def case():
        job = join()
        mesh = Mesh(job, Layout(dp=4, tp=2))
        for step in range(300):
            for group in (mesh.host_world, mesh.host_data):
                expected = [[step, rank] for rank in group.ranks]
                assert group.gather_numbers([step, job.rank]) == expected

    run_ranks(case, 8, env=SHM)


def test_a_rank_that_cannot_have_shared_memory_takes_its_group_to_gloo():
    def case():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        if os.environ["ISOTRAIN_TRANSPORT"] == "shm":
            with pytest.raises(IsotrainError, match=r"cannot share memory.*File too large"):
                join()
            return
        assert join().transport == "gloo"
        check_collectives(world(), 5, torch.float32, wait=False)

    run_ranks(case, 2, env={"ISOTRAIN_TRANSPORT": "auto"})
    run_ranks(case, 2, env=SHM)


def test_segments_have_no_name_that_could_outlive_the_ranks():
    def case():
        check_collectives(world(), 1000, torch.float32, wait=False)
        maps = Path("/proc/self/maps").read_text().splitlines()
        segments = [line for line in maps if "isotrain-" in line]
        assert segments
        assert all(line.endswith("(deleted)") for line in segments)
        assert shared_bytes() > 0

    run_ranks(case, 2, env=SHM)


def test_a_signal_handler_runs_during_a_wait():
    def case():
        group, caught = world(), []
        if group.index == 0:
            sends = [(torch.ones(1), 1)]
            signal.signal(signal.SIGALRM, lambda *_: caught.append(group.send_receive(sends)))
            signal.setitimer(signal.ITIMER_REAL, 0.05)
        else:
            group.send_receive(receives=[(torch.ones(1), 0)]).wait()
            time.sleep(0.05)
        group.barrier()
        return len(caught)

    assert run_ranks(case, 2, env=SHM, timeout=60) == [1, 0]


def test_an_unknown_transport_is_refused(monkeypatch):
    monkeypatch.setenv("ISOTRAIN_TRANSPORT", "glo")
    with pytest.raises(InputError, match="Did you mean 'gloo'"):
        join()
