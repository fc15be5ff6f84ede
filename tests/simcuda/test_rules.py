"""The simulator catches what it is there to catch."""

import pytest
import torch
import torch.distributed as dist

from isotrain.runtime.job import join
from tests.harness import RankFailure, run_ranks

pytestmark = pytest.mark.sim


def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")


def test_a_copy_to_pinned_memory_has_no_values_until_the_host_waits():
    from tests.simcuda.device import counting_syncs

    pinned = torch.zeros(3, pin_memory=True)
    with counting_syncs() as syncs:
        pinned.copy_(torch.ones(3, device="cuda"), non_blocking=True)
        assert pinned.isnan().all() and not syncs
        torch.ones((), device="cuda").item()
    assert pinned.tolist() == [1, 1, 1] and syncs.total() == 1


def test_a_result_exists_only_after_the_wait_and_an_input_must_not_change_before_it():
    def case():
        total = torch.ones(2, device=join().device)
        work = dist.all_reduce(total, async_op=True)
        assert total.isnan().all()
        work.wait()
        assert total.tolist() == [2, 2]
        work = dist.all_gather_single(total.new_empty(4), total, async_op=True)
        total += 1
        work.wait()

    with pytest.raises(RankFailure, match="changed while NCCL was using it"):
        run_ranks(case, 2)


def test_ranks_that_both_send_first_hang_unless_they_batch():
    def case(batched):
        job = join()
        sent, received = torch.ones(2, device=job.device), torch.zeros(2, device=job.device)
        calls = [(dist.isend, sent, 1 - job.rank), (dist.irecv, received, 1 - job.rank)]
        if batched:
            works = dist.batch_isend_irecv([dist.P2POp(*call) for call in calls])
        else:
            works = [call(*arguments) for call, *arguments in calls]
        for work in works:
            work.wait()
        return received.tolist()

    assert run_ranks(case, 2, True) == [[1, 1]] * 2
    with pytest.raises(RankFailure, match="ran past"):
        run_ranks(case, 2, False, timeout=4)
