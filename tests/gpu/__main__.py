"""Check isotrain on this machine's GPUs, and print a report. One GPU is enough."""

import argparse
import os
import platform
import sys
import time
from pathlib import Path

# The ranks and the contenders are other processes, and isotrain need not be installed.
ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "src"))
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "src"), str(ROOT)])
)


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("--only", choices=["layouts", "race"], help="run one of the two parts")
    parser.add_argument("--minutes", type=float, default=8, help="the time limit (default: 8)")
    parser.add_argument("--small", action="store_true", help="tiny models, for the simulated GPUs")
    options = parser.parse_args()
    # What is kept back covers starting Python and ending the ranks.
    deadline = time.monotonic() + options.minutes * 60 - 20

    import torch

    import isotrain
    from tests.gpu import layouts, race

    if not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} finds no GPU. On a CPU, run `make test` or `make sim`."
        )
    gpus = torch.cuda.device_count()
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.version.cuda else None
    print(
        f"isotrain {isotrain.__version__} on {gpus} × {torch.cuda.get_device_name()}; "
        f"torch {torch.__version__}, CUDA {torch.version.cuda}, NCCL {nccl}, "
        f"Python {platform.python_version()}\n",
        flush=True,
    )
    passed = True
    if options.only != "race":
        share = 1 if options.only else 0.5
        rows = layouts.compare(gpus, options.small, (deadline - time.monotonic()) * share)
        print(layouts.table(rows, gpus), end="\n\n", flush=True)
        passed = all(row["verdict"] == "equal" for row in rows)
    if options.only != "layouts":
        rows = race.race(options.small, deadline - time.monotonic())
        print(race.table(rows))
        passed &= not any(row.get("error") for row in rows)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
