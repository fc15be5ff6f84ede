"""What comparing the replicas' weights costs, as a share of the run.

isotrain launch -n 2 benchmarks/drift.py

Small batches make the steps short and so the share large. The time of a comparison includes the
wait for the other rank.
"""

import os
import statistics
import time

import torch
from torch.utils.data import DataLoader

from isotrain import Engine, models

EVERY, LENGTH = 200, 32  # The default of ISOTRAIN_COMPARE_EVERY.


def measure(engine, name, steps):
    model, seconds, compare = models.build(name), [], engine.checkpointer.after_update

    def timed(is_counted):
        began = time.perf_counter()
        compare(is_counted)
        seconds.append(time.perf_counter() - began)

    engine.checkpointer.after_update = timed
    loader = DataLoader(torch.randint(64, (2 * steps, LENGTH)), 2)
    model, optimizer, loader = engine.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    rests = []
    for tokens in loader:
        began = time.perf_counter()
        engine.backward(model(input_ids=tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()
        rests.append(time.perf_counter() - began - seconds[-1])
    check, step = statistics.median(seconds), statistics.median(rests)
    engine.print(
        f"{name}: a step {1000 * step:.1f} ms, a comparison {1000 * check:.1f} ms; every {EVERY} "
        f"steps, that is {check / (EVERY * step):.3%}"
    )


if __name__ == "__main__":
    os.environ["ISOTRAIN_COMPARE_EVERY"] = "1"
    for name, steps in (("gpt2-nano", 200), ("gpt2-small", 5)):
        with Engine("zero=1") as engine:
            measure(engine, name, steps)
