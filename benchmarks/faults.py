"""Kill a job at random moments of saving, restart it each time, and count what was lost.

python benchmarks/faults.py [--kills 100]
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--width", type=int, default=512, help="the state is 48 × width² bytes")
    parser.add_argument("--folder", help="a folder on the file system to test")
    options = parser.parse_args()

    # The jobs are forked from a server that has imported torch, as those of the tests are.
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.checkpoint.kills import kill_and_restart

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        tally = kill_and_restart(Path(folder), options.kills, options.seed, options.width)
    print(*tally.losses, sep="\n", end="\n" if tally.losses else "")
    print(
        f"{tally.kills} kills, of which {tally.interrupted} left a save or a deletion half done: "
        f"{len(tally.losses)} lost or damaged checkpoints"
    )
    return 1 if tally.losses else 0


if __name__ == "__main__":
    sys.exit(main())
