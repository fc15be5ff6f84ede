"""Rows a second from a prepared loader on four ranks and on one, when each row takes 5 ms.

    python benchmarks/loading.py

The time is spent asleep, so the ranks need no cores of their own. The two jobs alternate.
"""

import json
import os
import statistics
import subprocess
import sys
import time

ROWS, BATCH, SECONDS, RANKS, TURNS = 384, 32, 0.005, 4, 3


class Rows:
    def __init__(self, loading, collating):
        self.loading, self.collating = loading, collating

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        time.sleep(self.loading)
        return [1] * (5 + index * 7 % 61)

    def pad(self, rows):
        import torch

        time.sleep(self.collating * len(rows))
        return torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], batch_first=True)


def measure():
    from torch.utils.data import DataLoader

    from isotrain import Engine

    rates = {}
    for view in ("local", "global"):
        with Engine(view=view, cpu=True) as engine:
            for name, rows in (("to load", Rows(SECONDS, 0)), ("to collate", Rows(0, SECONDS))):
                loader = engine.prepare(DataLoader(rows, BATCH, True, collate_fn=rows.pad))
                started = time.perf_counter()
                for _ in loader:
                    pass
                rates[f"{name} | {view}"] = ROWS / (time.perf_counter() - started)
    engine.print(json.dumps(rates))


def rates_on(ranks):
    command = [sys.executable, "-m", "isotrain", "launch", f"-n{ranks}", __file__]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    return json.loads(output[output.index("{") :])


def main():
    turns = [(rates_on(1), rates_on(RANKS)) for _ in range(TURNS)]
    print(f"| 5 ms a row | View | Rows a second, 1 rank | {RANKS} ranks | Ratio |")
    print("|---|---|--:|--:|--:|")
    for name in turns[0][0]:
        one, many = (statistics.median(turn[side][name] for turn in turns) for side in (0, 1))
        ratio = statistics.median(b[name] / a[name] for a, b in turns)
        print(f"| {name} | {one:.0f} | {many:.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    measure() if "RANK" in os.environ else main()
