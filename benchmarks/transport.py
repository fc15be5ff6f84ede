"""Shared memory against gloo, in alternating runs.

isotrain launch -n 2 benchmarks/transport.py
"""

import statistics
import time
from collections import Counter

import torch
import torch.distributed as dist

from isotrain.runtime.group import Group
from isotrain.runtime.job import join

RUNS = 5


def workloads(size):
    """For each name, the repeats in a run and a function of a group."""
    yield "roll call", 200, lambda group: group.gather_numbers(range(8))
    for name, length, repeats in (("4 KiB", 1 << 10, 200), ("1 MiB", 1 << 18, 20)):
        data = torch.zeros(length)
        yield f"all-reduce, {name}", repeats, lambda group, data=data: group.all_reduce(data)
    whole = torch.zeros(size, (64 << 20) // size)
    yield "all-reduce, 256 MiB", 1, lambda group: group.all_reduce(whole)
    yield (
        "reduce-scatter, 256 MiB",
        1,
        lambda g: g.reduce_scatter(whole[g.index], whole, False).wait(),
    )
    yield "all-gather, 256 MiB", 1, lambda group: group.all_gather(whole, whole[group.index])
    sent, received = torch.zeros(2, 1 << 18)

    def pass_on(group):
        following, previous = (group.index + 1) % size, (group.index - 1) % size
        group.send_receive([(sent, following)], [(received, previous)]).wait()

    yield "send and receive, 1 MiB", 20, pass_on
    yield "for scale: a local copy of 128 MiB", 1, lambda _: torch.Tensor.copy_(*whole.view(2, -1))


def seconds(function, group, repeats):
    group.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        function(group)
    return (time.perf_counter() - start) / repeats


def main():
    job = join(cpu=True)
    ranks = tuple(range(job.size))
    handles = {job.transport: dist.new_group(), "gloo": dist.new_group(backend="gloo")}
    groups = [Group(n, ranks, job.rank, h, Counter(), job.watchdog) for n, h in handles.items()]
    for name, repeats, function in workloads(job.size):
        runs = [[seconds(function, group, repeats) for group in groups] for _ in range(RUNS + 1)]
        ratios = sorted(run[-1] / run[0] for run in runs[1:])
        if job.rank == 0:
            print(
                f"{name:36} {groups[0].name} {statistics.median(r[0] for r in runs) * 1e6:9.0f} us"
                f"  {statistics.median(ratios):5.1f}x gloo ({ratios[0]:.1f} to {ratios[-1]:.1f})"
            )


if __name__ == "__main__":
    main()
