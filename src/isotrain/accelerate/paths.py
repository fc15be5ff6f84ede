"""Accelerate's deeper module paths, such as `accelerate.utils.operations`. Each has every name."""

import sys
from types import ModuleType
from typing import Any

from isotrain.accelerate import loader, local_sgd, running, stepping, utils

_PATHS = """big_modeling data_loader hooks inference launchers memory_utils optimizer scheduler
    parallelism_config utils.dataclasses utils.deepspeed utils.environment utils.fsdp_utils
    utils.imports utils.memory utils.modeling utils.offload utils.operations utils.other
    utils.random utils.tqdm utils.versions"""
_BEYOND_UTILS = (
    *(loader.SeedableRandomSampler, loader.prepare_data_loader, loader.skip_first_batches),
    *(stepping.AcceleratedOptimizer, stepping.AcceleratedScheduler),
    *(running.notebook_launcher, local_sgd.LocalSGD),
)


def add_modules(package: str) -> None:
    for path in (f"{package}.{path}" for path in _PATHS.split()):
        module = sys.modules[path] = ModuleType(path)
        vars(module).update({item.__name__: item for item in _BEYOND_UTILS}, __getattr__=_in_utils)
        parent, _, name = path.rpartition(".")
        vars(sys.modules[parent]).setdefault(name, module)


def _in_utils(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(utils, name)
