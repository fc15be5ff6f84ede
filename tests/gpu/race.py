"""Race one isotrain rank against plain PyTorch, eager and compiled, on one GPU.

All train the same random model, with float32 weights under bf16 autocast and torch's fused AdamW.
Two would not fit on a GPU together, so each run is a new process.
"""

import importlib.util
import json
import re
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch

import isotrain
from isotrain.models import GPT

EAGER, COMPILED = "PyTorch", "PyTorch, compiled"
OURS, OURS_COMPILED = "isotrain", "isotrain, compile=True"
# The slowest to start comes last, where it can have all the time that is left.
CONTENDERS = (EAGER, OURS, OURS_COMPILED, COMPILED)
ROUNDS = 3
# Llama 3.2's 1B, in a batch with which eager PyTorch fits an 80 GB GPU.
LARGE = {"words": 128256, "width": 2048, "depth": 16, "heads": 32, "rows": 4, "length": 2048}
SMALL = {"words": 96, "width": 32, "depth": 2, "heads": 4, "rows": 2, "length": 144}
# Dense bf16 FLOP/s, by the GPU's name. Hopper's PCIe and NVL cards are slower.
PEAKS = {r"A100\b": 312e12, r"H[12]00(?!.*(PCIe|NVL))": 989e12}


def race(small: bool, seconds: float) -> list[dict]:
    """One row for each contender, after about `seconds` at most. They take turns while time lasts.

    A row has `name`, and either `error` or: `tokens_per_s` (the median of its `runs`), `mfu`,
    `memory` (peak bytes), `loss` (after the warm-up), `model` and `notes`.
    """
    deadline, runs = time.monotonic() + seconds, {name: [] for name in CONTENDERS}
    errors, took = {}, {}
    for name in CONTENDERS * (1 if small else ROUNDS):
        left = deadline - (started := time.monotonic())
        if name in errors or (name in took and took[name] > left):
            continue
        # One that hangs must leave time for those that have not run yet.
        limit = max(left if took.keys() >= set(CONTENDERS) - {name} else left / 2, 0)
        result = _in_new_process(name, small, limit)
        if "error" not in result:
            runs[name].append(result)
        # A repeat that only ran out of the race's time says nothing about the contender.
        elif not runs[name] or time.monotonic() < deadline:
            errors[name] = result["error"]
        took[name] = time.monotonic() - started
    return [
        {"name": name, **({"error": errors[name]} if name in errors else _summary(runs[name]))}
        for name in CONTENDERS
    ]


def _in_new_process(name, small, seconds):
    command = [sys.executable, "-m", "tests.gpu.race", name, "small" if small else "large"]
    root = Path(__file__).parents[2]
    try:
        done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return {"error": f"It did not finish in {seconds:.0f} s."}
    if rows := re.findall(r"(?m)^row: (.*)", done.stdout):
        return json.loads(rows[-1])
    last_line = done.stderr.strip().rpartition("\n")[2]
    return {"error": f"It ended with status {done.returncode}. {last_line[:300]}"}


def _summary(runs):
    middle = statistics.median_low(run["tokens_per_s"] for run in runs)
    return {"runs": len(runs), **next(run for run in runs if run["tokens_per_s"] == middle)}


def _model(words, width, depth, heads, length, **_):
    try:
        from transformers import LlamaConfig, LlamaForCausalLM
    except ImportError:
        return GPT(words, length, width, depth, heads)
    config = LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        max_position_embeddings=length,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def _run(name, small):
    with warnings.catch_warnings(record=True) as caught:
        # A kernel that steps aside belongs in the report, and does not end the race.
        warnings.simplefilter("always", isotrain.IsotrainWarning)
        try:
            row = _train(name, small)
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"[:300]}
    notes = [str(w.message) for w in caught if w.category is isotrain.IsotrainWarning]
    if name in (OURS, OURS_COMPILED) and importlib.util.find_spec("liger_kernel") is None:
        notes.append("Liger is not installed, so the loss and SwiGLU ran unfused.")
    return {**row, "notes": notes}


def _train(name, small):
    sizes, (warm_up, timed) = (SMALL, (2, 2)) if small else (LARGE, (4, 20))
    if not small and not torch.cuda.is_available():
        raise RuntimeError("torch finds no GPU.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if small:
        # Inductor cannot generate code for a simulated GPU.
        torch.compiler.set_stance(force_backend="aot_eager")
    torch.manual_seed(0)
    with device:
        model = _model(**sizes)
        batches = torch.randint(sizes["words"], (warm_up + timed, sizes["rows"], sizes["length"]))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    weights, kind = sum(p.numel() for p in model.parameters()), type(model).__name__

    if name in (OURS, OURS_COMPILED):
        engine = isotrain.Engine(precision="bf16", fuse=True, compile=name == OURS_COMPILED)
        model, optimizer = engine.prepare(model, optimizer)
        forward, backward = model, engine.backward
    else:
        forward = torch.compile(model) if name == COMPILED else model
        forward, backward = (
            torch.autocast(device.type, torch.bfloat16)(forward),
            torch.Tensor.backward,
        )

    def train(some):
        for ids in some:
            loss = forward(input_ids=ids, labels=ids).loss
            backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        # Reading it waits for the device.
        return loss.item()

    loss = train(batches[:warm_up])
    is_real = device.type == "cuda" and bool(torch.version.cuda or torch.version.hip)
    if is_real:
        # The compiler's trials are no part of a step.
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    train(batches[warm_up:])
    rate = batches[warm_up:].numel() / (time.perf_counter() - started)

    # The tied embedding counts once, as the head. Attention counts in full, though it is causal.
    flops = 6 * weights + 12 * sizes["depth"] * sizes["width"] * sizes["length"]
    peak = peak_flops(torch.cuda.get_device_name()) if is_real else None
    return {
        "tokens_per_s": rate,
        "mfu": peak and rate * flops / peak,
        "memory": torch.cuda.max_memory_allocated() if is_real else None,
        "loss": loss,
        "model": f"{kind}, {weights:,} weights, {batches[0].numel():,} tokens a step",
    }


def peak_flops(gpu):
    return next((peak for pattern, peak in PEAKS.items() if re.search(pattern, gpu)), None)


def table(rows) -> str:
    """The rows in Markdown, and their ratios beside the targets."""
    lines = [
        "| Contender | Tokens/s | MFU | Peak memory | Loss | Runs |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for row in rows:
        cells = ["failed", "", "", "", ""]
        if "error" not in row:
            cells = [
                f"{row['tokens_per_s']:,.0f}",
                "unknown" if row["mfu"] is None else f"{row['mfu']:.1%}",
                "unknown" if row["memory"] is None else f"{row['memory'] / 1e9:.1f} GB",
                f"{row['loss']:.3f}",
                str(row["runs"]),
            ]
        lines.append(f"| {' | '.join([row['name'], *cells])} |")

    lines += ["", "| Ratio | Measured | Target on an H100 | Met |", "|---|--:|--:|---|"]
    by_name = {row["name"]: row for row in rows}
    for ours, theirs, key, target in [
        (OURS, EAGER, "tokens_per_s", 1.3),
        (OURS, EAGER, "memory", 0.7),
        (OURS, COMPILED, "tokens_per_s", 1.0),
        (OURS_COMPILED, EAGER, "tokens_per_s", 1.3),
        (OURS_COMPILED, EAGER, "memory", 0.7),
        (OURS_COMPILED, COMPILED, "tokens_per_s", 1.0),
    ]:
        a, b = by_name[ours].get(key), by_name[theirs].get(key)
        what, bound = ("Memory", "at most") if key == "memory" else ("Speed", "at least")
        measured, met = "unknown", ""
        if a and b:
            measured = f"{a / b:.2f}"
            met = "yes" if (a / b <= target if key == "memory" else a / b >= target) else "no"
        lines.append(f"| {what}: {ours} / {theirs} | {measured} | {bound} {target:.2f} | {met} |")

    remarks = [*{row["model"]: None for row in rows if "model" in row}]
    for row in rows:
        said = [row["error"]] if "error" in row else row["notes"]
        remarks += [f"{row['name']}: {' '.join(text.split())}" for text in said]
    return "\n".join([*lines, "", *(f"- {remark}" for remark in remarks)])


if __name__ == "__main__":
    print("\nrow:", json.dumps(_run(sys.argv[1], sys.argv[2] == "small")), flush=True)
