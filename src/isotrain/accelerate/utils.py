"""`accelerate.utils`: the names that scripts import from there."""

from isotrain.accelerate.arguments import (
    AutocastKwargs,
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    DistributedType,
    GradientAccumulationPlugin,
    GradScalerKwargs,
    InitProcessGroupKwargs,
    LoggerType,
    ProjectConfiguration,
)
from isotrain.accelerate.operations import (
    DistributedOperationException,
    broadcast,
    broadcast_object_list,
    copy_tensor_to_devices,
    gather,
    gather_object,
    pad_across_processes,
    reduce,
    send_to_device,
    synchronize_rng_state,
    synchronize_rng_states,
    wait_for_everyone,
)
from isotrain.accelerate.placeholders import DummyOptim, DummyScheduler
from isotrain.accelerate.plugins import (
    DeepSpeedPlugin,
    FullyShardedDataParallelPlugin,
    ParallelismConfig,
)
from isotrain.accelerate.probes import get_torch_accelerator_backend, parse_flag_from_env
from isotrain.accelerate.probes import probe_or_refusal as __getattr__  # noqa: F401
from isotrain.accelerate.running import find_executable_batch_size, release_memory, set_seed, tqdm
from isotrain.accelerate.weights import extract_model_from_parallel, is_compiled_module, save

__all__ = [
    "AutocastKwargs",
    "DataLoaderConfiguration",
    "DeepSpeedPlugin",
    "DistributedDataParallelKwargs",
    "DistributedOperationException",
    "DistributedType",
    "DummyOptim",
    "DummyScheduler",
    "FullyShardedDataParallelPlugin",
    "GradScalerKwargs",
    "GradientAccumulationPlugin",
    "InitProcessGroupKwargs",
    "LoggerType",
    "ParallelismConfig",
    "ProjectConfiguration",
    "broadcast",
    "broadcast_object_list",
    "copy_tensor_to_devices",
    "extract_model_from_parallel",
    "find_executable_batch_size",
    "gather",
    "gather_object",
    "get_torch_accelerator_backend",
    "is_compiled_module",
    "pad_across_processes",
    "parse_flag_from_env",
    "reduce",
    "release_memory",
    "save",
    "send_to_device",
    "set_seed",
    "synchronize_rng_state",
    "synchronize_rng_states",
    "tqdm",
    "wait_for_everyone",
]
