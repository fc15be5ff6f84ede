"""Checkpoints in an object store on loopback: kills, spoilt requests, and memory.

python benchmarks/stores.py kills|faults|memory [--weed PROGRAM | --azurite PROGRAM] [--count N]

The server is SeaweedFS or Azurite if its `weed` or `azurite-blob` is named, and otherwise moto.
"""

import argparse
import ctypes
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from torch import nn
from torch.utils.data import DataLoader

from isotrain import Engine, IsotrainError
from tests import stores
from tests.checkpoint.kills import kill_and_restart
from tests.checkpoint.test_memory import rise
from tests.harness import assert_close, run_ranks, weights


def stepped(layout, layers, width):
    engine = Engine(layout)
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
    rows = DataLoader(torch.ones(2, width), 2)
    model, optimizer, rows = engine.prepare(model, torch.optim.AdamW(model.parameters()), rows)
    for batch in rows:
        engine.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return engine, model, rows


def kills(proxy, url, options):
    with tempfile.TemporaryDirectory() as folder:
        tally = kill_and_restart(
            Path(folder), options.count, options.seed, 256, url, proxy.variables
        )
    print(*tally.losses, f"{tally.kills} kills, {tally.interrupted} with something half done")
    print(f"{len(tally.losses)} lost or damaged checkpoints")
    return bool(tally.losses)


def faults(proxy, url, options):
    """After each save, whether or not it raised, another layout must load the last good one."""

    def rounds():
        (engine, model, _a), (other, copy, _b) = (stepped(x, 3, 1200) for x in ("zero=3", "tp=2"))
        failed, states = 0, {}
        for engine.step in range(options.count):
            with torch.no_grad():
                model[0].weight.add_(1)
            states = {step: states[step] for step in states if step >= other.step}
            states[engine.step] = weights(model)
            try:
                engine.save_state(url, keep=1)
                saved = engine.step
            except IsotrainError:
                failed += 1
            other.load_state(url)
            assert other.step >= saved
            assert_close(weights(copy), states[other.step], 0)
        return failed

    rng, kinds = random.Random(options.seed), [503, "reset", "lost", "cut"]
    proxy.spoil = lambda _: rng.choice(kinds) if rng.random() < 0.1 else None
    failed = run_ranks(rounds, 2, env=proxy.variables, timeout=3600)[0]
    spoilt = Counter(request.fault for request in proxy.requests)
    print(f"{options.count} saves, of which {failed} raised; requests by fault: {dict(spoilt)}")
    return 0


def memory(proxy, url, _):
    def measure(layers):
        engine, model, _rows = stepped("zero=3", layers, 2108)
        root, figures = f"{url}/{layers}", {}
        for name, call in {
            "save_state": lambda: engine.save_state(f"{root}/run"),
            "load_state": lambda: engine.load_state(f"{root}/run"),
            "save_model": lambda: engine.save_model(model, f"{root}/model"),
            "load_weights": lambda: engine.load_weights(model, f"{root}/model"),
        }.items():
            ctypes.CDLL(None).malloc_trim(0)  # Or memory that was freed would hide new use.
            began = time.perf_counter()
            figures[name] = rise(call), time.perf_counter() - began
        return figures

    for layers in (3, 10, 30):
        ranks = run_ranks(measure, 2, layers, env=stores.variables(proxy.upstream), timeout=3600)
        cells = (
            f"{name} +{max(rank[name][0] for rank in ranks) / 1e6:.0f} MB, {seconds:.1f} s"
            for name, (_, seconds) in ranks[0].items()
        )
        print(f"{12 * layers * 2108**2 / 1e9:.2f} GB:", "; ".join(cells))
    return 0


def main():
    trials = {trial.__name__: trial for trial in (kills, faults, memory)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("trial", choices=trials)
    parser.add_argument("--weed")
    parser.add_argument("--azurite")
    parser.add_argument("--count", type=int, default=100, help="kills, or saves")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    server = stores.seaweed(options.weed) if options.weed else stores.moto()
    server = stores.azurite(options.azurite) if options.azurite else server
    with server as port, stores.Proxy(port) as proxy:
        stores.use_endpoint(proxy.server_port)
        url = proxy.new_container() if options.azurite else proxy.new_bucket()
        return trials[options.trial](proxy, url, options)


if __name__ == "__main__":
    sys.exit(main())
