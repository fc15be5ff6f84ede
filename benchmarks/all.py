"""Run the benchmarks of `make bench`, one after another. Arguments go to steps.py."""

import subprocess
import sys
from pathlib import Path

from steps import RACES

HERE = Path(__file__).parent
OTHERS = ("host.py", "scale.py", "fused.py", "loading.py", "startup.py", "checkpoint.py")

subprocess.run([sys.executable, HERE / "steps.py", *sys.argv[1:]], check=True)
for name in () if RACES.keys() & sys.argv[1:] else OTHERS:
    print(flush=True)
    subprocess.run([sys.executable, HERE / name], check=True)
