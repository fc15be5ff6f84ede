"""Accelerate's API on isotrain: change `from accelerate` to `from isotrain.accelerate`.

The reference here is Accelerate, with its per-process batches, and not one plain process.
"""

from isotrain.accelerate import logging, paths, state, tracking, utils
from isotrain.accelerate.accelerator import Accelerator
from isotrain.accelerate.arguments import (
    AutocastKwargs,
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    DistributedType,
    GradScalerKwargs,
    InitProcessGroupKwargs,
)
from isotrain.accelerate.loader import skip_first_batches
from isotrain.accelerate.operations import synchronize_rng_states
from isotrain.accelerate.plugins import (
    DeepSpeedPlugin,
    FullyShardedDataParallelPlugin,
    ParallelismConfig,
)
from isotrain.accelerate.probes import probe_or_refusal as __getattr__  # noqa: F401
from isotrain.accelerate.running import find_executable_batch_size, notebook_launcher
from isotrain.accelerate.state import PartialState

# The release whose behaviour this follows. Scripts compare it before they use newer members.
__version__ = "1.16.0"
__all__ = [
    "Accelerator",
    "AutocastKwargs",
    "DataLoaderConfiguration",
    "DeepSpeedPlugin",
    "DistributedDataParallelKwargs",
    "DistributedType",
    "FullyShardedDataParallelPlugin",
    "GradScalerKwargs",
    "InitProcessGroupKwargs",
    "ParallelismConfig",
    "PartialState",
    "find_executable_batch_size",
    "logging",
    "notebook_launcher",
    "skip_first_batches",
    "state",
    "synchronize_rng_states",
    "tracking",
    "utils",
]

paths.add_modules(__name__)
