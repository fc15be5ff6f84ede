"""Seconds from the launch command to the first optimizer step, against torchrun, alternating.

    python benchmarks/startup.py [RANKS] [RUNS]

Each launcher runs the same small model as its users would write it: DDP for torchrun, an Engine
for isotrain.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """
import time, torch
model = torch.nn.Linear(64, 64)
optimizer = torch.optim.AdamW(model.parameters())
{}
optimizer.step()
print(f" {{time.time()}} ")
"""
ENGINE = """
from isotrain import Engine
engine = Engine()
model, optimizer = engine.prepare(model, optimizer)
engine.backward(model(torch.ones(4, 64, device=engine.device)).mean())
"""
DDP = """
torch.distributed.init_process_group("gloo")
torch.nn.parallel.DistributedDataParallel(model)(torch.ones(4, 64)).mean().backward()
import atexit; atexit.register(torch.distributed.destroy_process_group)
"""


def seconds_to_step(command):
    """Until the slowest rank has stepped."""
    start = time.time()
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if run.returncode:
        sys.exit(run.stderr)
    words = run.stdout.split()
    return max(map(float, words)) - start


def main(ranks=4, runs=5):
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launchers = {
        "isotrain": (["isotrain", "launch", "--cpu"], ENGINE),
        "torchrun": (torchrun, DDP),
    }
    times = {name: [] for name in launchers}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(runs):
            for name, (launcher, body) in launchers.items():
                (script := Path(folder, "train.py")).write_text(SCRIPT.format(body))
                command = [sys.executable, "-m", *launcher, f"--nproc-per-node={ranks}", script]
                times[name].append(seconds_to_step(command))
    ratios = sorted(theirs / ours for ours, theirs in zip(*times.values(), strict=True))
    for name, seconds in times.items():
        print(f"{name:10}{statistics.median(seconds):6.2f} s")
    print(f"{ranks} ranks: {statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
