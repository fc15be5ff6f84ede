"""The planner's predictions against measurements, on two CPU ranks.

    python benchmarks/planner.py --save runs.json    # on an idle machine; about two minutes
    python benchmarks/planner.py --load runs.json    # predict again from the saved calibrations

Machines drift, so each round of a model's layouts follows a calibration of its own. The cost
model's constants were set with the first two models alone.
"""

import argparse
import json
import math
import statistics
from pathlib import Path

import torch

from isotrain import Layout, models, notebook_launcher
from isotrain.cli.trials import Trial
from isotrain.planner import calibration
from isotrain.planner.cost import CostModel
from isotrain.planner.hardware import Hardware
from isotrain.planner.sample import Sample, ways_to_a_loss
from isotrain.planner.search import rank_layouts
from isotrain.planner.workload import Workload
from isotrain.runtime.job import join

RANKS, MIB = 2, 2**20
LAYOUTS = [
    *("dp=2,zero=0", "dp=2,zero=1", "dp=2,zero=3", "dp=2,zero=2,recompute=full"),
    *("dp=1,tp=2", "dp=1,cp=2", "dp=1,pp=2,schedule=1f1b,micro=4"),
]


def gpt():
    return models.build("gpt2-small", vocab_size=2048, context=128, width=256, depth=4, heads=4)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=2048, **sizes, **heads))


def bert():
    return models.build("bert-base", vocab_size=8192, context=192, width=192, depth=6, heads=6)


def vit():
    return models.build("vit-base", image_size=80, patch_size=16, width=512, depth=4, heads=8)


# Each model's rows and tokens, and whether it was looked at while the constants were set.
MODELS = {gpt: (8, 128, True), llama: (4, 96, True), bert: (4, 192, False), vit: (12, 0, False)}


def sample_for(model, rows, tokens):
    torch.manual_seed(0)
    if not tokens:
        return Sample.of(models.example_batch(model, 1), rows)
    ids = torch.randint(2048, (rows, tokens))
    return Sample.of({"input_ids": ids, "labels": ids})


def costs_for(build, values):
    model = build()
    workload = Workload(model, sample_for(model, *MODELS[build][:2]))
    return CostModel(workload, Hardware.from_values(values))


def best_layout(costs):
    return str(rank_layouts(costs, RANKS, costs.hardware.memory, top=1).predictions[0].layout)


def measure(names, rounds, steps):
    """Runs on each rank."""
    job, runs = join(), {}
    for build in (build for build in MODELS if build.__name__ in names):
        model = build()
        sample = sample_for(model, *MODELS[build][:2])
        loss = next(ways_to_a_loss(model, sample.batch))
        run = runs[build.__name__] = {"hardware": [], "seconds": {}, "peak": {}, "sent": {}}
        for turn in range(rounds):
            run["hardware"].append(calibration.of_job(job, refresh=True).as_values())
            if not turn:
                run["chosen"] = best_layout(costs_for(build, run["hardware"][0]))
            layouts = dict.fromkeys([*LAYOUTS, run["chosen"]])
            trials = [Trial(build, sample, loss, layout) for layout in layouts]
            for trial in trials[:: -1 if turn % 2 else 1]:
                run["seconds"].setdefault(trial.layout, []).append(trial.seconds(steps))
        for trial in trials:
            run["peak"][trial.layout], run["sent"][trial.layout] = trial.footprint()
    return runs


def report(runs):
    print(
        "| Model | Layout | Step ms | Measured | Error | Peak MiB | Measured | Error | Sent MiB |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    errors, regrets, unequal = {True: [], False: []}, [], 0
    for build in (build for build in MODELS if build.__name__ in runs):
        name, run = build.__name__, runs[build.__name__]
        workload = costs_for(build, run["hardware"][0]).workload
        rounds = [CostModel(workload, Hardware.from_values(values)) for values in run["hardware"]]
        clocked = {layout: statistics.mean(times) for layout, times in run["seconds"].items()}
        for layout, seconds in clocked.items():
            predictions = [costs.predict(Layout.parse(layout)) for costs in rounds]
            predicted, first = statistics.mean(p.seconds for p in predictions), predictions[0]
            peak, counted = run["peak"][layout], run["sent"][layout][:: RANKS // first.layout.pp]
            time_error, memory_error = predicted / seconds - 1, first.peak_bytes / peak - 1
            errors[MODELS[build][2]].append((abs(time_error), abs(memory_error)))
            sent = f"{sum(counted[0].values()) / MIB:.1f}"
            if counted != first.sent_by_stage:
                unequal, sent = unequal + 1, f"{counted}, not {first.sent_by_stage}"
            print(
                f"| {name} | `{layout}` | {predicted * 1e3:.0f} | {seconds * 1e3:.0f} | "
                f"{time_error:+.0%} | {first.peak_bytes / MIB:.1f} | {peak / MIB:.1f} | "
                f"{memory_error:+.0%} | {sent} |"
            )
        chosen = best_layout(rounds[0])
        regret = clocked.get(chosen, math.nan) / min(clocked.values()) - 1
        regrets.append(f"{name}: chose {chosen}, {regret:.1%} slower than the best")
    groups = {"tuned": errors[True], "held out": errors[False], "all": errors[True] + errors[False]}
    print()
    for label, pairs in ((label, pairs) for label, pairs in groups.items() if pairs):
        for what, values in zip(("time", "memory"), zip(*pairs, strict=True), strict=True):
            median, worst = statistics.median(values), max(values)
            print(f"{label}, {what}: median error {median:.1%}, worst {worst:.1%}")
    print(*regrets, f"{unequal} layouts sent other bytes than predicted", sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=[build.__name__ for build in MODELS])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--save", type=Path)
    parser.add_argument("--load", type=Path, nargs="+")
    options = parser.parse_args()
    if options.load:
        runs = {k: v for path in options.load for k, v in json.loads(path.read_text()).items()}
    else:
        runs = notebook_launcher(measure, (options.models, options.rounds, options.steps), RANKS)
    if options.save:
        options.save.write_text(json.dumps(runs, indent=1))
    report(runs)


if __name__ == "__main__":
    main()
