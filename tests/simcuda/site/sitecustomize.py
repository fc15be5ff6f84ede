"""Python runs this at its start. It installs the simulated GPUs if torch is ever imported."""

import importlib
import sys
from importlib.machinery import PathFinder
from pathlib import Path

_ROOT = str(Path(__file__).parents[3])


class _TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        # Where the simulator is what imports torch, it needs no help.
        if name != "torch" or "tests.simcuda.library" in sys.modules:
            return None
        spec = PathFinder.find_spec(name)
        execute = spec.loader.exec_module

        def execute_with_gpus(module):
            sys.path.insert(0, _ROOT)
            importlib.import_module("tests.simcuda.library")
            sys.path.remove(_ROOT)
            execute(module)
            sys.modules["tests.simcuda"].install()

        spec.loader.exec_module = execute_with_gpus
        return spec


sys.meta_path.insert(0, _TorchFinder)
