"""Run a command whose Python processes all have simulated GPUs."""

import os
import sys

from tests import simcuda

if len(sys.argv) < 2:
    sys.exit("usage: python -m tests.simcuda COMMAND [ARGUMENT ...]")
os.execvpe(sys.argv[1], sys.argv[1:], {**os.environ, **simcuda.variables()})
