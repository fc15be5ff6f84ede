"""What one rank does in a steady step, as the job grows and each rank keeps its number of rows.

    python benchmarks/scale.py [--layouts zero=1 zero=3] [--ranks 8 64 512] [--depth 24]
    python benchmarks/scale.py --real --ranks 2 4 16 [--hosts 4]

By default one process runs the first rank's real code, and stand-ins answer for the others: each
says what this rank says, and their collectives return at once. That is a simulation, with no
network. With --real the same loop runs on real ranks over gloo, which must give the same counts.
--hosts spreads them over network namespaces, and needs root. A layout may end in " global", for
that view.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import secrets
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from host import stub_communication
from torch.utils.data import DataLoader, Dataset

import isotrain
from isotrain import models
from isotrain.runtime import exchange, job, links, rollcall
from isotrain.runtime.group import Group

ROWS, LENGTH, WORDS = 2, 8, 512
COUNTED_STEPS = 4
COLUMNS = {
    "waits": "Blocking exchanges",
    "posts": "Posted",
    "hops": "Hops in each",
    "control": "Their KB",
    "tensors": "Tensor KB",
    "sockets": "Sockets",
    "rows": "Rows loaded",
}


class Tokens(Dataset):
    def __init__(self, length, counts):
        self.length, self.counts = length, counts

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.counts["rows"] += 1
        return (torch.arange(LENGTH) + index) % WORDS


def steps(layout, depth, most):
    """Trains, and yields each steady step's counts and seconds of CPU."""
    layout, _, view = layout.partition(" ")
    counts, engine = Counter(), isotrain.Engine(layout, cpu=True, view=view or "local")
    count_exchanges(counts)
    model = models.GPT(vocab_size=WORDS, context=LENGTH, width=16, depth=depth, heads=2)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    rows, warm_up = ROWS * engine.layout.dp, rollcall.STEADY_AFTER + 2
    loader = DataLoader(Tokens(rows * (warm_up + most + 8), counts), rows, shuffle=True)
    model, optimizer, loader = engine.prepare(model, optimizer, loader)
    batches, traffic = iter(loader), engine.mesh.traffic
    for step in range(warm_up + most):
        counts.clear()
        traffic.clear()
        started = time.process_time()
        tokens = next(batches)
        engine.backward(model(tokens, tokens).loss)
        engine.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.process_time() - started
        if step >= warm_up:
            control = traffic["control"]
            sent = {"control": control / 1e3, "tensors": (traffic.total() - control) / 1e3}
            yield {**counts, **sent}, seconds


def count_exchanges(counts):
    def counting(name, kind):
        method = getattr(Group, name)

        def counted(group, *arguments):
            counts[kind] += group.name == "control" and group.size > 1
            return method(group, *arguments)

        setattr(Group, name, counted)

    for name in ("gather_numbers", "gather_objects", "broadcast_object", "barrier", "send_receive"):
        counting(name, "waits")
    counting("post_numbers", "posts")


def averaged(counted):
    return {key: sum(each.get(key, 0) for each in counted) / len(counted) for key in COLUMNS}


class Mirror:
    """Stands in for the other ranks of a gloo group: what this rank sends is what it receives."""

    def __init__(self, handle, peers):
        self.rank, self.size, self.peers, self.hops = handle.rank, handle.size, peers, 0

    def recv(self, tensors, peer, tag):
        self.peers.add(peer)
        self.received = tensors[0]
        return self

    def send(self, tensors, peer, tag):
        self.peers.add(peer)
        self.received.copy_(tensors[0])
        self.hops += 1
        return self

    def wait(self):
        pass


def gloo_peers(collective, size):
    """The ranks that gloo's algorithm connects the first one to."""
    powers = {1 << bit for bit in range((size - 1).bit_length())}
    if "barrier" in collective:
        return powers | {size - power for power in powers}
    return powers if "broadcast" in collective else {1, size - 1}


def stand_in(pipe, layout, ranks, depth, most):
    """Answers each message on the pipe with one step."""
    real = {name: getattr(Group, name) for name in ("gather_numbers", "post_numbers")}
    stub_communication(ranks)
    peers, hops, gather = defaultdict(set), [], exchange.all_gather_numbers

    def noting(name, kind=None):
        method = getattr(Group, name)

        def noted(group, *arguments):
            if group.size > 1:
                collective = kind or arguments[0].__name__
                peers[group.process_group] |= gloo_peers(collective, group.size)
            return method(group, *arguments)

        setattr(Group, name, noted)

    def against_mirror(handle, numbers):
        table = gather(mirror := Mirror(handle, peers[handle]), numbers)
        hops.append(mirror.hops)
        return table

    for name, method in real.items():
        setattr(Group, name, method)
    exchange.all_gather_numbers = against_mirror
    noting("_start")
    noting("gather_objects", "all_gather")
    noting("broadcast_object", "broadcast")
    for counts, seconds in steps(layout, depth, most):
        # The groups that were made, and two that a job of stand-ins lacks or leaves unused.
        groups = [peers[handle] for handle in job.join()._groups.values()]
        groups += [gloo_peers("barrier", ranks), set()]
        is_lazy = ranks > job.CONNECTED_AT_ONCE
        of_gloo = sum(len(some) if is_lazy else ranks - 1 for some in groups)
        # One more goes to the store.
        sockets = of_gloo + min(ranks - 1, links.FAN_OUT) + 1
        pipe.send(({**counts, "hops": hops[-1], "sockets": sockets}, seconds))
        pipe.recv()


def simulated(layout, sizes, depth, turns):
    """Each size's counts and least time. The sizes take turns, so that drift falls on all alike."""
    context, pipes, results = multiprocessing.get_context("fork"), [], [[] for _ in sizes]
    for ranks in sizes:
        ours, theirs = context.Pipe()
        context.Process(target=stand_in, args=(theirs, layout, ranks, depth, turns)).start()
        theirs.close()
        ours.poll(None)
        pipes.append(ours)
    for turn in range(turns):
        for pipe, found in zip(pipes, results, strict=True):
            if turn:
                pipe.send(None)
            found.append(pipe.recv())
    for pipe in pipes:
        pipe.send(None)
    return [(averaged([c for c, _ in found]), min(s for _, s in found)) for found in results]


def connected_sockets():
    own = set()
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            own.add(str(link.readlink()))
    tables = (Path(f"/proc/self/net/{name}") for name in ("tcp", "tcp6"))
    rows = [row.split() for t in tables if t.exists() for row in t.read_text().splitlines()[1:]]
    return sum(row[3] == "01" and f"socket:[{row[9]}]" in own for row in rows)


def real_rank(layout, depth):
    hops, gather = [], exchange.all_gather_numbers

    class Counting:
        def __init__(self, handle):
            self.rank, self.size, self.recv = handle.rank, handle.size, handle.recv
            self.handle, self.hops = handle, 0

        def send(self, *arguments):
            self.hops += 1
            return self.handle.send(*arguments)

    def counting_hops(handle, numbers):
        table = gather(group := Counting(handle), numbers)
        hops.append(group.hops)
        return table

    exchange.all_gather_numbers = counting_hops
    counted = [
        {**counts, "hops": hops[-1], "sockets": connected_sockets()}
        for counts, _ in steps(layout, depth, COUNTED_STEPS)
    ]
    if dist.get_rank() == 0:
        print(json.dumps(averaged(counted)))
    job.join().finish_serving()
    dist.barrier()


@contextlib.contextmanager
def namespaces(count):
    """For each host, the words that run a command on it. The first one holds their bridge."""
    names = [f"isotrain-{secrets.token_hex(4)}-{number}" for number in range(count)]
    lines = [f"netns add {name}" for name in names] + [f"-n {names[0]} link add cable type bridge"]
    for number, name in enumerate(names):
        if number:
            port = f"-n {names[0]} link add port{number} up master cable"
            lines.append(f"{port} type veth peer name cable netns {name}")
        lines.append(f"-n {name} address add 10.77.0.{number + 1}/24 dev cable")
        lines += [f"-n {name} link set {device} up" for device in ("cable", "lo")]
    try:
        for line in lines:
            subprocess.run(["ip", *line.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def real(layout, ranks, depth, hosts):
    launch = [sys.executable, "-m", "isotrain", "launch", "--cpu", "--num-processes", str(ranks)]
    script = [__file__, "--as-rank", "--layouts", layout, "--depth", str(depth)]
    options = {"env": {**os.environ, "ISOTRAIN_TRANSPORT": "gloo"}, "stdout": subprocess.PIPE}
    launch += ["--timeout", "120"]
    if hosts > 1:
        launch += ["--hosts", str(hosts), "--rendezvous", "10.77.0.1"]
    with namespaces(hosts) if hosts > 1 else contextlib.nullcontext([[]]) as places:
        jobs = [subprocess.Popen([*place, *launch, *script], **options) for place in places]
        output = b"".join(each.communicate()[0] for each in jobs)
    return json.loads(output.splitlines()[-1])


def cells(counts):
    return " | ".join(f"{round(counts[key], 2):g}" for key in COLUMNS)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layouts", nargs="+", default=["zero=1", "zero=2", "zero=3"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 64, 512])
    parser.add_argument("--depth", type=int, default=24)
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--hosts", type=int, default=1)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.as_rank:
        return real_rank(*args.layouts, args.depth)
    last = "Equal to the stand-ins'" if args.real else "Host ms"
    print(f"| Layout | Ranks | {' | '.join(COLUMNS.values())} | {last} |")
    print(f"|---{'|--:' * (len(COLUMNS) + 2)}|")
    agree = True
    for layout in args.layouts:
        found = simulated(
            layout, args.ranks, args.depth, COUNTED_STEPS if args.real else args.turns
        )
        for ranks, (counts, seconds) in zip(args.ranks, found, strict=True):
            note = f"{seconds * 1e3:.1f} ({seconds / found[0][1]:.2f}×)"
            if args.real:
                expected, counts = counts, real(layout, ranks, args.depth, args.hosts)
                agree &= (is_equal := cells(counts) == cells(expected))
                note = "yes" if is_equal else f"no: {cells(expected).replace(' |', ',')}"
            print(f"| `{layout}` | {ranks} | {cells(counts)} | {note} |", flush=True)
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
