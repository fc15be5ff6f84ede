"""The small values that scripts pass to an Accelerator."""

from __future__ import annotations

import enum
import os
from dataclasses import dataclass
from datetime import timedelta

from isotrain.formats.files import locate
from isotrain.formats.remote import RemotePath

Location = str | os.PathLike[str]


class DistributedType(enum.StrEnum):
    """Scripts compare against all of these. A job is NO, MULTI_CPU, MULTI_GPU or DEEPSPEED.

    It is DEEPSPEED whenever its state is sharded, since that is how scripts learn that every
    process must call `save_state`.
    """

    NO = "NO"
    MULTI_CPU = "MULTI_CPU"
    MULTI_GPU = "MULTI_GPU"
    DEEPSPEED = "DEEPSPEED"
    FSDP = "FSDP"
    MEGATRON_LM = "MEGATRON_LM"
    MULTI_HPU = "MULTI_HPU"
    MULTI_MLU = "MULTI_MLU"
    MULTI_MUSA = "MULTI_MUSA"
    MULTI_NEURON = "MULTI_NEURON"
    MULTI_NPU = "MULTI_NPU"
    MULTI_SDAA = "MULTI_SDAA"
    MULTI_XPU = "MULTI_XPU"
    XLA = "XLA"
    TPU = "XLA"


class LoggerType(enum.StrEnum):
    ALL = "all"
    MLFLOW = "mlflow"
    TENSORBOARD = "tensorboard"
    WANDB = "wandb"


@dataclass
class ProjectConfiguration:
    project_dir: Location | None = None
    logging_dir: Location | None = None
    automatic_checkpoint_naming: bool = False
    total_limit: int | None = None
    iteration: int = 0
    save_on_each_node: bool = False

    def __post_init__(self) -> None:
        self.set_directories(self.project_dir)

    def set_directories(self, project_dir: Location | None = None) -> None:
        self.project_dir = project_dir
        # Trackers append to their files, which an object store does not allow.
        if not (project_dir and isinstance(locate(project_dir), RemotePath)):
            self.logging_dir = self.logging_dir or project_dir


@dataclass
class DataLoaderConfiguration:
    split_batches: bool = False
    dispatch_batches: bool | None = None
    even_batches: bool = True
    use_seedable_sampler: bool = False
    data_seed: int | None = None
    # Either way the same batches arrive, and their copies to the device are asynchronous.
    non_blocking: bool = False
    use_stateful_dataloader: bool = False


@dataclass(kw_only=True)
class GradientAccumulationPlugin:
    num_steps: int = 1
    sync_with_dataloader: bool = True
    sync_each_batch: bool = False


@dataclass(kw_only=True)
class DistributedDataParallelKwargs:
    """Unused parameters are always allowed. The last three only tune DDP, and are listed."""

    broadcast_buffers: bool = True
    find_unused_parameters: bool = False
    comm_hook: str = "no"
    bucket_cap_mb: int | None = None
    gradient_as_bucket_view: bool | None = None
    static_graph: bool | None = None


@dataclass
class InitProcessGroupKwargs:
    """isotrain chooses the backend, and the launcher says where to meet."""

    backend: str | None = None
    init_method: str | None = None
    timeout: timedelta | None = None


@dataclass
class GradScalerKwargs:
    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    enabled: bool = True


@dataclass
class AutocastKwargs:
    enabled: bool = True
