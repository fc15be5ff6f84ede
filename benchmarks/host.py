"""The host's CPU time for one tiny Llama layer under a layout, with communication stubbed.

    python benchmarks/host.py [LAYOUT ...] [--turns 30]

One process plays the first of two ranks, and its collectives return at once. A layer's time is the
difference between a deep and a shallow model's forward pass, backward pass and update, each the
least of all turns, over the difference in layers.
"""

import argparse
import dataclasses
import time
from concurrent.futures import Future

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from workloads import WORKLOADS

import isotrain
from isotrain.runtime.group import FINISHED, Group
from isotrain.torch_internals import without_modes

DEPTHS = (2, 10)


def finished(result):
    future = Future()
    future.set_result(result)
    return future


def stub_communication(ranks=2):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)

    def start(group, collective, first, *_):
        # What would have arrived must not be left as it was found: denormals and NaNs take longer.
        if isinstance(first, torch.Tensor) and collective not in (dist.all_reduce, dist.broadcast):
            first.fill_(0.01)
        for message in first if isinstance(first, list) else ():
            if message.op is dist.irecv:
                message.tensor.fill_(0.01)
        return FINISHED

    Group._start = start
    Group.gather_numbers = lambda group, numbers: [list(numbers)] * group.size
    Group.post_numbers = lambda group, numbers, _: finished(group.gather_numbers(numbers))
    Group.gather_objects = lambda group, value: [value] * group.size
    Group.broadcast_object = lambda group, value, source=0: value


def stepper(engine, layers):
    workload = dataclasses.replace(WORKLOADS["tiny"], layers=layers)
    model = workload.model().train()
    ids = torch.randint(model.config.vocab_size, (workload.rows, workload.length))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    if engine is not None:
        model, optimizer = engine.prepare(model, optimizer)
    backward = torch.Tensor.backward if engine is None else engine.backward

    def step():
        backward(model(input_ids=ids, labels=ids, use_cache=False).loss)
        optimizer.step()
        optimizer.zero_grad()

    return step


def cpu_seconds(step):
    started = time.thread_time()
    step()
    return time.thread_time() - started


def layer_seconds(layout, turns):
    """Plain PyTorch's and the layout's. They take turns, so that drift falls on both alike."""
    with isotrain.Engine(layout, cpu=True) as engine:
        steps = [stepper(each, layers) for each in (None, engine) for layers in DEPTHS]
        plain = [without_engine(step) for step in steps[:2]]
        times = [[cpu_seconds(step) for step in plain + steps[2:]] for _ in range(turns)]
    least = [min(column) for column in zip(*times, strict=True)]
    return [(deep - shallow) / (DEPTHS[1] - DEPTHS[0]) for shallow, deep in (least[:2], least[2:])]


def without_engine(step):
    def run():
        with without_modes():
            step()

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layouts", nargs="*", default=["tp=2", "tp=2,sp=true", "cp=2"])
    parser.add_argument("--turns", type=int, default=30)
    args = parser.parse_args()
    torch.set_num_threads(1)
    stub_communication()
    print("| Layout | Plain PyTorch, ms a layer | isotrain | Ratio |\n|---|--:|--:|--:|")
    for layout in args.layouts:
        plain, ours = layer_seconds(layout, args.turns)
        print(f"| `{layout}` | {plain * 1e3:.2f} | {ours * 1e3:.2f} | {ours / plain:.2f} |")


if __name__ == "__main__":
    main()
