"""Train a small model for long, on batches of many shapes and with saves, and look for growth.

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
from torch.utils.data import DataLoader

from isotrain import Engine, models

LAYOUTS = ("zero=3", "tp=2", "cp=2", "pp=2,micro=2", "ep=2")
PARTS, SAVE_EVERY = 5, 100


def soak(layout, steps, folder):
    engine, rng = Engine(layout), random.Random(0)
    torch.manual_seed(0)
    model = models.build("moe-nano" if "ep=" in layout else "gpt2-nano", depth=2, context=40)
    shapes = [[rng.randrange(8, 41)] * rng.randrange(4, 9) for _ in range(steps // PARTS)]
    loader = DataLoader(
        [torch.arange(length) * 7 % 67 for length in range(41)], batch_sampler=shapes
    )
    model, optimizer, loader = engine.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    for _ in range(PARTS):
        times = []
        for tokens in loader:
            began = time.thread_time()
            engine.forward_backward(lambda x: model(input_ids=x, labels=x).loss, tokens)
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
    parser.add_argument("layouts", nargs="*", default=LAYOUTS)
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
