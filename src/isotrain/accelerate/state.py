"""Which process this is. As in Accelerate, every instance shows the same, shared state.

To a script, a process is a data-parallel rank. Ranks that share one copy of the model have the
same `process_index`, so they take the same rows and seeds, and count once in `num_processes`.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from isotrain.accelerate import settings
from isotrain.accelerate.arguments import DistributedType
from isotrain.accelerate.plugins import (
    DeepSpeedPlugin,
    FullyShardedDataParallelPlugin,
    ParallelismConfig,
)
from isotrain.accelerate.stepping import GradientState
from isotrain.config import Precision
from isotrain.errors import InputError, WarnOnce
from isotrain.layout import Layout
from isotrain.runtime.job import join
from isotrain.runtime.mesh import Mesh

__all__ = ["AcceleratorState", "DistributedType", "GradientState", "PartialState", "is_initialized"]

Function = Callable[..., Any]


@dataclass(frozen=True)
class Arguments:
    """What a later Accelerator takes over, unless it is given its own."""

    mixed_precision: str | Precision | None = None
    deepspeed: DeepSpeedPlugin | None = None
    fsdp: FullyShardedDataParallelPlugin | None = None
    parallelism: ParallelismConfig | None = None


@dataclass
class _Shared:
    """What the newest Accelerator chose. Accelerate's free functions have no other way to it."""

    mesh: Mesh | None = None
    mixed_precision: str | None = None
    deepspeed_plugin: DeepSpeedPlugin | None = None
    arguments: Arguments | None = None
    warn: WarnOnce | None = None


shared = _Shared()


def is_initialized() -> bool:
    """Whether an Accelerator has been made."""
    return shared.mixed_precision is not None


def current_mesh(cpu: bool = False) -> Mesh:
    """The newest Accelerator's ranks. Before there is one, those of the launcher's layout."""
    if shared.mesh is None:
        config = settings.from_launcher()
        job = join(timeout=config.timeout, cpu=cpu or config.cpu)
        shared.mesh = Mesh(job, (config.layout or Layout()).resolve(job.size))
    return shared.mesh


class PartialState:
    """Joins the job, and tells its processes apart."""

    # Accelerate compares the shapes in collectives only when this is set; isotrain always does.
    debug = True

    def __init__(self, cpu: bool = False) -> None:
        current_mesh(cpu)

    @property
    def _mesh(self) -> Mesh:
        return current_mesh()

    @property
    def device(self) -> torch.device:
        return self._mesh.device

    @property
    def num_processes(self) -> int:
        return self._mesh.data.size

    @property
    def process_index(self) -> int:
        return self._mesh.data.index

    @property
    def local_process_index(self) -> int:
        return self._mesh.job.local_rank

    @property
    def is_main_process(self) -> bool:
        return self._mesh.job.rank == 0

    @property
    def is_local_main_process(self) -> bool:
        return self.local_process_index == 0

    @property
    def is_last_process(self) -> bool:
        return self._mesh.job.rank == self._mesh.job.size - 1

    @property
    def use_distributed(self) -> bool:
        return self._mesh.job.size > 1

    @property
    def distributed_type(self) -> DistributedType:
        if shared.deepspeed_plugin is not None:
            return DistributedType.DEEPSPEED
        if not self.use_distributed:
            return DistributedType.NO
        return DistributedType["MULTI_GPU" if self.device.type == "cuda" else "MULTI_CPU"]

    def __repr__(self) -> str:
        return (
            f"isotrain on {self.device}, layout {self._mesh.layout}: "
            f"process {self.process_index} of {self.num_processes}"
        )

    def print(self, *values: Any, **options: Any) -> None:
        """Print once on each host."""
        if self.is_local_main_process:
            builtins.print(*values, **options)

    def wait_for_everyone(self) -> None:
        self._mesh.rollcall.meet("wait_for_everyone")

    def main_process_first(self) -> contextlib.AbstractContextManager[None]:
        return self._first(self.is_main_process)

    def local_main_process_first(self) -> contextlib.AbstractContextManager[None]:
        return self._first(self.is_local_main_process)

    def on_main_process(self, function: Function) -> Function:
        return _only_if(self.is_main_process, function)

    def on_local_main_process(self, function: Function) -> Function:
        return _only_if(self.is_local_main_process, function)

    def on_last_process(self, function: Function) -> Function:
        return _only_if(self.is_last_process, function)

    def on_process(
        self, function: Function | None = None, process_index: int | None = None
    ) -> Function:
        """As `@accelerator.on_process(process_index=1)`. Of ranks that are one process, one."""
        if function is None:
            return functools.partial(self.on_process, process_index=process_index)
        is_named = self.process_index == process_index and self._mesh.data.ranks[0] == 0
        return _only_if(is_named or not self.use_distributed, function)

    def on_local_process(
        self, function: Function | None = None, local_process_index: int | None = None
    ) -> Function:
        """As `@accelerator.on_local_process(local_process_index=1)`."""
        if function is None:
            return functools.partial(self.on_local_process, local_process_index=local_process_index)
        is_named = self.local_process_index == local_process_index
        return _only_if(is_named or not self.use_distributed, function)

    @contextlib.contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        """This process's run of a list, tuple, tensor or dataset, or of each in a mapping.

        Earlier processes take the items left over. Padding repeats the last item.
        """
        if isinstance(inputs, Mapping):
            if len({len(value) for value in inputs.values()}) > 1:
                raise InputError("To split a mapping, all its values must be equally long.")
            yield {key: self._part(value, apply_padding) for key, value in inputs.items()}
        else:
            yield self._part(inputs, apply_padding)

    def destroy_process_group(self) -> None:
        """Wait for the others. The groups close when the process ends."""
        self.wait_for_everyone()

    def _part(self, items: Any, padded: bool) -> Any:
        least, extra = divmod(len(items), self.num_processes)
        start = self.process_index * least + min(self.process_index, extra)
        places = [*range(start, start + least + (self.process_index < extra))]
        if padded and 0 < extra <= self.process_index:
            places.append(len(items) - 1)
        if isinstance(items, list | tuple):
            return type(items)(items[place] for place in places)
        # A Hugging Face dataset selects; tensors and arrays take a list of places.
        return items.select(places) if hasattr(items, "column_names") else items[places]

    @contextlib.contextmanager
    def _first(self, leads: bool) -> Iterator[None]:
        if not leads:
            self._mesh.rollcall.meet("main_process_first")
        yield
        if leads:
            self._mesh.rollcall.meet("main_process_first")


class AcceleratorState(PartialState):
    """Also shows the Accelerator's precision and plugins."""

    megatron_lm_plugin = None

    def __init__(self) -> None:
        if not is_initialized():
            raise InputError("Make an Accelerator before AcceleratorState, or use PartialState.")

    @staticmethod
    def _reset_state(reset_partial_state: bool = False) -> None:
        """Private in name only: scripts call it before an Accelerator with other settings."""
        shared.mixed_precision = shared.deepspeed_plugin = shared.arguments = None
        if reset_partial_state:
            shared.mesh = None

    @property
    def mixed_precision(self) -> str:
        if shared.mixed_precision is None:
            raise AttributeError(
                "`AcceleratorState` object has no attribute `mixed_precision`. This happens if "
                "`AcceleratorState._reset_state()` was called. Make a new Accelerator."
            )
        return shared.mixed_precision

    @property
    def deepspeed_plugin(self) -> DeepSpeedPlugin | None:
        return shared.deepspeed_plugin

    @property
    def fsdp_plugin(self) -> FullyShardedDataParallelPlugin | None:
        return shared.arguments.fsdp if shared.arguments else None


def _only_if(runs: bool, function: Function) -> Function:
    return function if runs else functools.wraps(function)(lambda *args, **kwargs: None)
