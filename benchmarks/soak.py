"""Train a tiny model for long, on batches of many shapes and with saves, and look for growth.

python benchmarks/soak.py [--steps 5000] [LAYOUT ...]

It prints rank 0's memory and its median processor time a step, for each fifth of the run. The
first fifth fills the caches. Memory figures need Linux.
"""

import argparse
import gc
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from isotrain import Engine
from isotrain.nn import MoE

PARTS, SAVE_EVERY, WIDTH = 5, 100, 8


class Attention(nn.Linear):
    def forward(self, x):
        x = super().forward(x).unsqueeze(1)
        return F.scaled_dot_product_attention(x, x, x, is_causal=True).squeeze(1)


class Experts(MoE):
    def forward(self, x):
        return super().forward(x)[0]


# The fewest blocks that give each layout its work.
BLOCKS = {
    "zero=3": lambda: [nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)],
    "tp=2": lambda: [nn.Sequential(nn.Linear(WIDTH, 16), nn.GELU(), nn.Linear(16, WIDTH))],
    "cp=2": lambda: [Attention(WIDTH, WIDTH)],
    "pp=2,micro=2": lambda: [nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)],
    "ep=2": lambda: [Experts(WIDTH, 16, experts=2, top_k=1)],
}


def soak(layout, steps, folder):
    engine, rng = Engine(layout), random.Random(0)
    torch.manual_seed(0)
    model = nn.Sequential(*BLOCKS[layout]())
    shapes = [[rng.randrange(8, 41)] * rng.randrange(4, 9) for _ in range(steps // PARTS)]
    loader = DataLoader([torch.randn(length, WIDTH) for length in range(41)], batch_sampler=shapes)
    model, optimizer, loader = engine.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    for _ in range(PARTS):
        times = []
        for batch in loader:
            began = time.thread_time()
            engine.forward_backward(lambda x: F.mse_loss(model(x), x.cos()), batch)
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.thread_time() - began)
            if engine.step % SAVE_EVERY == 0:
                engine.save_state(folder, keep=2, blocking=engine.step % (2 * SAVE_EVERY) == 0)
        engine.wait_for_save()
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        files = len(list(Path("/proc/self/fd").iterdir()))
        engine.print(
            f"{layout:14} step {engine.step:5}: {pages * os.sysconf('SC_PAGE_SIZE') / 2**20:6.1f} "
            f"MiB, {1000 * statistics.median(times):5.1f} ms, {len(gc.get_objects())} objects, "
            f"{files} files, {threading.active_count()} threads"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("layouts", nargs="*", default=BLOCKS)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if "RANK" in os.environ:
        return soak(options.layouts[0], options.steps, options.folder)
    for layout in options.layouts:
        with tempfile.TemporaryDirectory() as folder:
            launch = [sys.executable, "-m", "isotrain", "launch", "-n", "2", __file__, layout]
            subprocess.check_call([*launch, "--steps", str(options.steps), "--folder", folder])
    return 0


if __name__ == "__main__":
    sys.exit(main())
