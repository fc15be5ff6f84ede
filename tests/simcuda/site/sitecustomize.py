"""Python runs this at its start. It installs the simulated GPUs if torch is ever imported."""

import builtins
import sys
from pathlib import Path

_import = builtins.__import__
_ROOT = str(Path(__file__).parents[3])


def _import_with_gpus(name, globals=None, locals=None, fromlist=(), level=0):
    if level == 0 and name.partition(".")[0] == "torch":
        builtins.__import__ = _import
        sys.path.insert(0, _ROOT)
        simcuda = _import("tests.simcuda").simcuda
        sys.path.remove(_ROOT)
        simcuda.install()
    return _import(name, globals, locals, fromlist, level)


builtins.__import__ = _import_with_gpus
