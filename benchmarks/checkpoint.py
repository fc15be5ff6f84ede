"""Save and load a sharded state with isotrain and with torch.distributed.checkpoint, in turns.

python benchmarks/checkpoint.py [--gigabytes 1.6] [--ranks 2] [--repeats 5]

Both sync their files. Only isotrain writes and verifies checksums. Memory figures need Linux.
"""

import argparse
import ctypes
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from isotrain import Engine

LAYERS = 30
OPERATIONS = ("save", "load, cold cache", "load, warm cache", "stall of a background save")


class Isotrain:
    """Weights and Adam's two moments, at zero=3."""

    def __init__(self, layers, width):
        self.engine = engine = Engine("zero=3")
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
        model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
        rows = torch.randn(engine.num_processes, width, device=engine.device)
        engine.backward(model(rows).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        self.save, self.load = engine.save_state, engine.load_state

    def start_save(self, folder):
        self.engine.save_state(folder, blocking=False)
        return lambda: self.load(folder)


class Torch:
    """The same tensors as DTensors, handed over directly, which is torch's quickest way."""

    def __init__(self, layers, width, device):
        self.group = dist.new_group(backend="gloo")
        on_device = dist.new_group(backend="nccl") if device.type == "cuda" else self.group
        mesh = DeviceMesh.from_group(on_device, device.type)
        shape = (width // dist.get_world_size(), width)
        self.state = {
            f"{layer}.{kind}": DTensor.from_local(
                torch.rand(shape, device=device), mesh, [Shard(0)]
            )
            for layer in range(layers)
            for kind in ("weight", "exp_avg", "exp_avg_sq")
        }

    def save(self, folder):
        dcp.save(self.state, checkpoint_id=folder, process_group=self.group)

    def load(self, folder):
        dcp.load(self.state, checkpoint_id=folder, process_group=self.group)

    def start_save(self, folder):
        return dcp.async_save(self.state, checkpoint_id=folder, process_group=self.group).result


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(call, folder, group):
    """The slowest rank's seconds, the highest rise in a rank's memory, and the call's result."""
    ctypes.CDLL(None).malloc_trim(0)  # Or memory that was freed earlier would hide new use.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    dist.barrier(group)
    began = time.perf_counter()
    result = call(folder)
    figures = torch.tensor([time.perf_counter() - began, resident("VmHWM") - before])
    dist.all_reduce(figures, dist.ReduceOp.MAX, group)
    return figures.tolist(), result


def evict(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_round(tool, folder, group):
    def clear():
        dist.barrier(group)
        if dist.get_rank() == 0:
            shutil.rmtree(folder)
            os.sync()
        dist.barrier(group)

    figures = [measure(tool.save, folder, group)[0]]
    evict(folder)
    figures += [measure(tool.load, folder, group)[0] for _ in ("cold", "warm")]
    clear()
    stall, finish = measure(tool.start_save, folder, group)
    finish()
    clear()
    return dict(zip(OPERATIONS, [*figures, stall], strict=True))


def compare(layers, width, options):
    ours = Isotrain(layers, width)
    tools = {"isotrain": ours, "torch": Torch(layers, width, ours.engine.device)}
    group, runs = dist.new_group(backend="gloo"), defaultdict(list)
    for repeat in range(options.repeats):
        for name in sorted(tools, reverse=repeat % 2 == 1):
            for operation, figures in one_round(tools[name], options.folder / name, group).items():
                runs[operation, name].append(figures)
    report = ours.engine.print
    report(f"\n{12 * layers * width**2 / 1e9:.2f} GB on {dist.get_world_size()} ranks; medians")
    report(f"{'':28}{'isotrain':>18}{'torch':>18}   torch's time / isotrain's")
    for operation in OPERATIONS:
        cells = [map(statistics.median, zip(*runs[operation, name], strict=True)) for name in tools]
        pairs = zip(runs[operation, "isotrain"], runs[operation, "torch"], strict=True)
        ratios = [theirs[0] / own[0] for own, theirs in pairs]
        report(
            f"{operation:28}"
            + "".join(f"{seconds:7.2f} s {rise / 1e6:+5.0f} MB" for seconds, rise in cells)
            + f"   {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gigabytes", type=float, default=1.6)
    parser.add_argument("--ranks", type=int, default=2, help="2 or more")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="a folder on the file system to test")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            launch = [sys.executable, "-m", "isotrain", "launch", "-n", str(options.ranks)]
            return subprocess.call([*launch, __file__, *sys.argv[1:], "--folder", folder])
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")
    width = round((options.gigabytes * 1e9 / 12 / LAYERS) ** 0.5 / options.ranks) * options.ranks
    for layers in (LAYERS // 10, LAYERS):
        compare(layers, width, options)
    return 0


if __name__ == "__main__":
    sys.exit(main())
