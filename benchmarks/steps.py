"""Time a training step under isotrain and its peers, on two ranks, in alternating turns.

    python benchmarks/steps.py [RACE ...] [--turns 9] [--chart FILE.svg]

The contenders of a race stay alive and take turns, so that drift in the machine's speed falls on
all alike. The first two turns, in which DDP rebuilds its buckets and the heaps grow, are not
counted. All must reach the same loss.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from chart import bar_chart
from workloads import WORKLOADS

RANKS, WARM_UP, PATIENCE = 2, 2, 900
PEERS = {
    "accelerate": "Accelerate",
    "ddp": "tuned DDP",
    "fsdp2": "FSDP2",
    "deepspeed": "DeepSpeed ZeRO-3",
    "trainer": "Trainer under torchrun",
    "torch_tp": "torch TP",
    "torch_pp": "torch 1F1B",
}
# Every other layout runs in the global view.
LOCAL = "dp=2 local"
PIPELINES = ("pp=2,micro=4,schedule=zero-bubble", "pp=2,micro=4", "torch_pp")
# A race is (workload, contender) pairs. A contender is a peer or a layout; the first is the base.
RACES = {
    "finetune": [("finetune", name) for name in ("dp=2", "accelerate", "ddp", LOCAL)],
    "finetune-zero3": [("finetune", name) for name in ("zero=3", "fsdp2", "deepspeed")],
    "finetune-trainer": [("finetune", name) for name in ("dp=2 --with transformers", "trainer")],
    "lora": [("lora", name) for name in ("dp=2", "accelerate")],
    "small": [("small", name) for name in ("dp=2", "accelerate", "ddp")],
    "small-zero3": [("small", name) for name in ("zero=3", "fsdp2", "deepspeed")],
    "small-tp": [("small", name) for name in ("tp=2", "torch_tp")],
    "small-pp": [("small", name) for name in PIPELINES],
    "compiled": [("small-compiled", name) for name in ("dp=2", "accelerate")],
    "compiled-tp": [("small-compiled", name) for name in ("tp=2", "torch_tp")],
    "compiled-pp": [("small-compiled", name) for name in PIPELINES],
    "tiny": [("tiny", name) for name in ("ddp", LOCAL, "dp=2")],
    "tiny-zero3": [("tiny", name) for name in ("fsdp2", "zero=3 local", "zero=3")],
    "long": [("long", name) for name in ("dp=2", "cp=2", "ddp")],
    "scaling": [(name, "dp=2") for name in ("small", "small-10x-batch", "small-10x-depth")],
}


@dataclass
class Contender:
    workload: str
    name: str
    ranks: list = field(default_factory=list)
    seconds: list = field(default_factory=list)
    loss: float = 0

    @property
    def label(self):
        return PEERS.get(self.name, f"isotrain {self.name}")

    def start(self, folder, turns, stack):
        address = str(Path(folder) / f"{self.workload}-{self.name}")
        # multiprocessing's Listener has no timeout, and would wait for a contender that has died.
        self.listener = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        self.listener.settimeout(1)
        self.log = Path(f"{address}.log")
        steps = (turns + WARM_UP) * WORKLOADS[self.workload].steps_a_turn
        environment = dict(
            os.environ, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"
        )
        if self.name in PEERS:
            launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            launcher.append(f"--nproc-per-node={RANKS}")
            environment["OMP_NUM_THREADS"] = str(max(os.cpu_count() // RANKS, 1))
        else:
            launcher = ["isotrain", "launch", f"-n{RANKS}", "--layout"]
            launcher += self.name.removesuffix(" local").split()
            launcher += ["--compile"] * WORKLOADS[self.workload].compiled
        script = Path(__file__).with_name("contenders.py")
        ours = "trainer" if "--with" in self.name else "isotrain"
        ours += "_local" * self.name.endswith(" local")
        function = self.name if self.name in PEERS else ours
        command = [sys.executable, "-m", *launcher, script, function, self.workload, str(steps)]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, address], env=environment, stdout=log, stderr=log
            )
        stack.callback(self.stop)

    def connect(self):
        for _ in range(PATIENCE):
            try:
                self.ranks.append(Connection(self.listener.accept()[0].detach()))
            except TimeoutError:
                if self.process.poll() is not None:
                    break
            if len(self.ranks) == RANKS:
                return
        self.fail("did not start")

    def ask(self, request):
        for rank in self.ranks:
            rank.send(request)
        try:
            if all(rank.poll(PATIENCE) for rank in self.ranks):
                return [rank.recv() for rank in self.ranks]
        except (EOFError, OSError):
            self.process.wait(PATIENCE)
        return self.fail("stopped")

    def take_turn(self):
        answers = self.ask("steps")
        self.seconds.append(max(seconds / len(losses) for seconds, losses in answers))
        self.loss = statistics.mean(x[-1] for _, x in answers if x[-1] is not None)

    def fail(self, what):
        sys.exit(f"{self.label} {what} on {self.workload}:\n{self.log.read_text()[-4000:]}")

    def stop(self):
        try:
            for rank in self.ranks:
                rank.send(None)
            self.process.wait(20 if self.ranks else 0)
        except (OSError, subprocess.TimeoutExpired):
            self.process.terminate()


def spread(values, form):
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"{middle:{form}} ({low:{form}} to {high:{form}})"


def race(name, turns):
    """Print a race's rows, and return each other contender's time over the first's."""
    contenders = [Contender(*entry) for entry in RACES[name]]
    base, limits = contenders[0], []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for contender in contenders:
            contender.start(folder, turns, stack)
        for contender in contenders:
            contender.connect()
        for turn in range(turns + WARM_UP):
            limits.append(max(base.ask("limit")))
            for contender in contenders[:: -1 if turn % 2 else 1]:
                contender.take_turn()
        peaks = [max(contender.ask("peak")) for contender in contenders]

    ratios = {}
    for contender, peak in zip(contenders, peaks, strict=True):
        same_work = contender.workload == base.workload
        if same_work and abs(contender.loss - base.loss) > 1e-3:
            sys.exit(f"{contender.label} reached a loss of {contender.loss}, not {base.loss}.")
        seconds = contender.seconds[WARM_UP:]
        relative = [own / first for own, first in zip(seconds, base.seconds[WARM_UP:], strict=True)]
        share = statistics.median(
            limit / own for limit, own in zip(limits[WARM_UP:], seconds, strict=True)
        )
        cells = [contender.workload, contender.label, f"{statistics.median(seconds):.3f}"]
        cells += ["1" if contender is base else spread(relative, ".2f"), f"{peak / 1e6:,.0f}"]
        cells += [
            f"{share:.0%}" if same_work and not WORKLOADS[base.workload].lora else "",
            f"{contender.loss:.4f}",
        ]
        print("|", " | ".join(cells), "|", flush=True)
        print("  each turn:", *(f"{s:.3f}" for s in contender.seconds), file=sys.stderr)
        if contender.name in PEERS and contender is not base:
            ratios[f"{base.workload}, {base.name}: against {contender.label}"] = statistics.median(
                relative
            )
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("races", nargs="*", metavar="RACE", help=", ".join(RACES))
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--chart", type=Path, help="write the ratios as an SVG chart")
    args = parser.parse_args()
    if unknown := set(args.races) - set(RACES):
        parser.error(f"unknown race {unknown.pop()!r}; choose from {', '.join(RACES)}")
    print("| Workload | Contender | s a step | Time ratio | Peak MB a rank | Of the limit | Loss |")
    print("|---|---|--:|--:|--:|--:|--:|")
    ratios = {}
    for name in args.races or RACES:
        ratios |= race(name, args.turns)
    if args.chart:
        args.chart.write_text(bar_chart(ratios))


if __name__ == "__main__":
    main()
