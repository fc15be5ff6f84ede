"""Each kind of parallelism on four ranks over NCCL, against plain PyTorch on the same GPU."""

import gc
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import isotrain
from isotrain.models import build

RANKS = 4
# The most telling come first, in case time runs out.
CASES = [
    ("pp=4,micro=4", "fp32"),
    ("cp=4", "bf16"),
    ("dp=4", "fp32"),
    ("dp=4,zero=3", "bf16"),
    ("dp=2,tp=2,sp=true", "fp32"),
    ("dp=4,ep=2", "fp32"),
    ("dp=4,zero=2,offload=cpu", "fp32"),
    ("dp=2,pp=2,micro=2,schedule=interleaved", "fp32"),
    ("pp=4,micro=4,schedule=zero-bubble", "fp32"),
    ("tp=2,pp=2,micro=2,schedule=gpipe", "fp32"),
    ("dp=4,replicas=2,zero=3", "fp32"),
    ("dp=2,cp=2,zero=0", "fp32"),
]
# Of the difference between two steps' updates, relative to the reference's.
TOLERANCES = {"fp32": 1e-3, "bf16": 5e-2}
_STALLED_AFTER = 90


def compare(gpus, small, seconds):
    """A row for each case. They share one job, which is started again after a failure."""
    deadline, rows = time.monotonic() + seconds, []
    with tempfile.TemporaryDirectory() as folder:
        while len(rows) < len(CASES) and time.monotonic() < deadline:
            rows += _job(len(rows), gpus, small, Path(tempfile.mkdtemp(dir=folder)), deadline)
    return rows + [{"verdict": "not run: out of time"}] * (len(CASES) - len(rows))


def table(rows, gpus):
    lines = [
        f"{RANKS} ranks on {min(gpus, RANKS)} GPU(s), against plain PyTorch:\n",
        "| Layout | Precision | Result | Error of the update | Seconds |",
        "|---|---|---|--:|--:|",
    ]
    for (layout, precision), row in zip(CASES, rows, strict=True):
        figures = f"{row['error']:.0e} | {row['seconds']:.0f}" if "error" in row else " | "
        lines.append(f"| `{layout}` | {precision} | {row['verdict']} | {figures} |")
    logs = [
        f"\n`{case[0]}`:\n```\n{row['log']}\n```"
        for case, row in zip(CASES, rows, strict=True)
        if "log" in row
    ]
    return "\n".join(lines + logs)


def _job(first, gpus, small, folder, deadline):
    """The rows from case `first` on, up to the first one that fails or hangs."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    results, ranks = folder / "results", []
    results.touch()
    command = [sys.executable, "-m", __name__, str(first), str(int(small)), folder]
    try:
        with (folder / "log").open("a") as log:
            for rank in range(RANKS):
                variables = {**os.environ, **_variables(rank, gpus, port)}
                ranks.append(subprocess.Popen(command, env=variables, stdout=log, stderr=log))
        while not any(codes := [rank.poll() for rank in ranks]) and None in codes:
            stalled = time.time() - results.stat().st_mtime > _STALLED_AFTER
            if stalled or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        # Before the kills, of which the other ranks would write more.
        ending = (folder / "log").read_text(errors="replace").splitlines()[-25:]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    rows = [*map(json.loads, results.read_text().splitlines())]
    if first + len(rows) < len(CASES) and (any(codes) or time.monotonic() < deadline):
        rows.append({"verdict": "FAILED" if any(codes) else "HUNG", "log": "\n".join(ending)})
    return rows


def _variables(rank, gpus, port):
    variables = {
        "RANK": rank,
        "WORLD_SIZE": RANKS,
        "LOCAL_RANK": rank % gpus,
        "LOCAL_WORLD_SIZE": RANKS,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": 1,
        "ISOTRAIN_DEVICE": "cuda",
        # So that the log of a hang says where each rank stands.
        "ISOTRAIN_SLOW_AFTER": _STALLED_AFTER // 2,
        # CUDA's default, and the harder case: a kernel's first launch may wait for a send.
        "CUDA_MODULE_LOADING": "LAZY",
        # TF32 keeps ten bits of a float32, which the tolerance does not allow for.
        "NVIDIA_TF32_OVERRIDE": 0,
    }
    if gpus < RANKS:
        # NCCL refuses two ranks on one GPU of one host. As hosts of their own, they use sockets.
        variables |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": 1, "NCCL_MAX_CTAS": 2}
    return {name: str(value) for name, value in variables.items()}


class _Case:
    """Two SGD steps of a small GPT."""

    def __init__(self, layout, precision, small):
        self.layout, self.precision = isotrain.Layout.parse(layout).resolve(RANKS), precision
        # At full size a micro-batch's activations are 64 MiB, far more than NCCL buffers, and so
        # are the position table and its gradient.
        sizes = (32, 16, 16, 4) if small else (512, 1024, 32768, 32)
        self.width, self.length, self.context, self.rows = sizes
        self.batch = self.rows * (self.layout.micro * self.layout.dp if self.layout.pp > 1 else 1)

    def start(self):
        torch.manual_seed(0)
        name = "moe-nano" if self.layout.ep > 1 else "gpt2-nano"
        model = build(name, width=self.width, context=self.context, dropout=0.0)
        tokens = torch.randint(64, (2 * self.batch, self.length))
        return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), tokens

    def in_layout(self, folder):
        """The weights, on the first rank. A background save and a resume lie between the steps."""
        model, optimizer, tokens = self.start()
        engine, loader = (
            isotrain.Engine(self.layout, self.precision),
            DataLoader(tokens, self.batch),
        )
        model, optimizer, loader = engine.prepare(model, optimizer, loader)
        for batch in loader:
            engine.forward_backward(lambda ids: model(input_ids=ids, labels=ids).loss, batch)
            optimizer.step()
            optimizer.zero_grad()
            if engine.step == 1:
                engine.save_state(folder, blocking=False)
                engine.wait_for_save()
                engine.load_state(folder)
        return engine.get_state_dict(model)

    def error_of(self, weights):
        """The distance from plain PyTorch's weights, over the distance that those have moved."""
        model, optimizer, tokens = self.start()
        before = {name: value.clone() for name, value in model.state_dict().items()}
        model.cuda()
        for batch in tokens.cuda().split(self.batch):
            for ids in batch.split(self.rows):
                with torch.autocast("cuda", torch.bfloat16, enabled=self.precision == "bf16"):
                    loss = model(input_ids=ids, labels=ids).loss
                (loss * self.rows / self.batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        after = {name: value.cpu() for name, value in model.state_dict().items()}

        def distance(others):
            return torch.stack([(others[name] - after[name]).norm() for name in after]).norm()

        return float(distance(weights) / distance(before))


def _rank_main(first, small, folder):
    warnings.simplefilter("error", isotrain.IsotrainWarning)
    for number, (layout, precision) in enumerate(CASES[first:]):
        case, started = _Case(layout, precision, small), time.monotonic()
        if weights := case.in_layout(folder / str(number)):
            seconds = time.monotonic() - started
            # The Engine still follows this thread's operations, and the reference must be plain.
            with torch._C.DisableTorchFunction():
                error = case.error_of(weights)
            verdict = "equal" if error < TOLERANCES[precision] else "DIFFERS"
            with (folder / "results").open("a") as file:
                print(
                    json.dumps({"verdict": verdict, "error": error, "seconds": seconds}), file=file
                )
        # Ranks that share a GPU would each keep their largest case's memory.
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    _rank_main(int(sys.argv[1]), sys.argv[2] == "1", Path(sys.argv[3]))
