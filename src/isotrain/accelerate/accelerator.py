"""Accelerate's `Accelerator`, as a client of the Engine."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from isotrain import pytree
from isotrain.accelerate import loader, operations, running, saving, settings, weights
from isotrain.accelerate.arguments import (
    AutocastKwargs,
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    Location,
    ProjectConfiguration,
)
from isotrain.accelerate.joining import Call
from isotrain.accelerate.plugins import (
    DeepSpeedPlugin,
    FullyShardedDataParallelPlugin,
    ParallelismConfig,
    fill_in,
)
from isotrain.accelerate.preparation import Prepared
from isotrain.accelerate.state import AcceleratorState, Arguments, shared
from isotrain.accelerate.stepping import AcceleratedScheduler, GradientState
from isotrain.accelerate.tracking import Tracking
from isotrain.accelerate.unsupported import MEMBERS, unsupported
from isotrain.config import Precision
from isotrain.engine import Engine
from isotrain.errors import InputError, WarnOnce
from isotrain.tracking import LogWith
from isotrain.units import parse_size


class Accelerator(Tracking, AcceleratorState):
    """Trains as Accelerate does: per-process batches, averaged losses, a filled last round.

    The layout comes from the launcher or the config. Unless it says otherwise, `zero` is 0, so
    that the main process can save alone.

    Args:
        device_placement: Whether prepared models and batches are moved to the device.
        split_batches: Whether a loader's `batch_size` is for all processes together.
        mixed_precision: `no`, `bf16`, `fp16`, `fp8`, or any of isotrain's precisions.
        gradient_accumulation_steps: The batches for each step, under `accumulate`.
        cpu: Stay on the CPU where there is a GPU.
        dataloader_config: How loaders are divided.
        deepspeed_plugin: DeepSpeed's settings, which become a layout.
        fsdp_plugin: FSDP's settings, likewise.
        rng_types: The generators to synchronise at the start of each pass.
        log_with: The trackers, by name or as objects.
        project_dir: The folder for checkpoints and logs.
        project_config: That folder, with settings for checkpoints.
        gradient_accumulation_plugin: Accumulation, with its further settings.
        step_scheduler_with_optimizer: Whether schedulers step only when the optimizer has.
        kwargs_handlers: Any of the four `...Kwargs` objects.
        dynamo_backend: `inductor` compiles the models.
        parallelism_config: The sizes of the layout's axes.
        **others: Accelerate's other arguments, which are refused unless they are None.

    Examples:
        >>> accelerator = Accelerator()
        >>> model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        >>> for batch in loader:
        ...     accelerator.backward(model(**batch).loss)
        ...     optimizer.step()
        ...     optimizer.zero_grad()
    """

    state: AcceleratorState
    gradient_state: GradientState
    dataloader_config: DataLoaderConfiguration
    project_configuration: ProjectConfiguration
    parallelism_config: ParallelismConfig | None

    def __init__(
        self,
        device_placement: bool = True,
        split_batches: bool = False,
        mixed_precision: str | Precision | None = None,
        gradient_accumulation_steps: int = 1,
        cpu: bool = False,
        dataloader_config: DataLoaderConfiguration | None = None,
        deepspeed_plugin: DeepSpeedPlugin | None = None,
        fsdp_plugin: FullyShardedDataParallelPlugin | None = None,
        *,
        rng_types: Sequence[str] | None = None,
        log_with: LogWith = None,
        project_dir: Location | None = None,
        project_config: ProjectConfiguration | None = None,
        gradient_accumulation_plugin: GradientAccumulationPlugin | None = None,
        step_scheduler_with_optimizer: bool = True,
        kwargs_handlers: Sequence[Any] | None = None,
        dynamo_backend: str | None = None,
        parallelism_config: ParallelismConfig | None = None,
        **others: Any,
    ) -> None:
        if given := [name for name, value in others.items() if value is not None]:
            raise unsupported(f"Accelerator({given[0]}=...)", "Use the config file or --layout.")
        # Helpers make a bare Accelerator, which must not change what the script's own one shows.
        earlier = shared.arguments or Arguments()
        mixed_precision = mixed_precision or earlier.mixed_precision
        parallelism_config = parallelism_config or earlier.parallelism
        if not (deepspeed_plugin or fsdp_plugin):
            deepspeed_plugin, fsdp_plugin = earlier.deepspeed, earlier.fsdp
        config = settings.from_launcher()
        if mixed_precision is not None:
            config = settings.with_precision(config, Precision.parse(mixed_precision))
        config = settings.with_plugins(config, deepspeed_plugin, fsdp_plugin, parallelism_config)
        config = settings.with_handlers(config, kwargs_handlers or ())
        config = settings.with_options(config, cpu, dynamo_backend)
        plugin = settings.asked_accumulation(
            gradient_accumulation_steps, gradient_accumulation_plugin
        )
        self.gradient_state = GradientState(settings.accumulation(config, plugin))
        self._accumulates_unasked = self.gradient_state.num_steps != plugin.num_steps

        self.dataloader_config = dataclasses.replace(dataloader_config or DataLoaderConfiguration())
        self.dataloader_config.split_batches |= split_batches
        self.project_configuration = project_config or ProjectConfiguration()
        if self.project_configuration.project_dir is None:
            self.project_configuration.set_directories(project_dir)
        config = settings.with_unused(
            config, self.project_configuration, project_dir, self.dataloader_config
        )
        self.parallelism_config = parallelism_config

        ddp = settings.handler(kwargs_handlers or (), DistributedDataParallelKwargs)
        self._start = functools.partial(
            Prepared,
            gradients=self.gradient_state,
            loading=functools.partial(getattr, weakref.proxy(self), "dataloader_config"),
            rng_types=rng_types or (),
            device_placement=device_placement,
            broadcast_buffers=ddp.broadcast_buffers,
            step_with_optimizer=step_scheduler_with_optimizer,
        )
        self._prepared = self._start(config)
        self._freed: Callable[[], Prepared | None] = lambda: None
        self._config = dataclasses.replace(config, without_effect=())
        self._checkpoints = saving.Checkpoints(self.project_configuration)
        self._registered: list[Any] = []
        self._triggered = False
        self._steps_due = 0
        self._warn = WarnOnce()
        self._share(Arguments(mixed_precision, deepspeed_plugin, fsdp_plugin, parallelism_config))
        self.state = AcceleratorState()
        log_with = log_with or config.log_with or ("jsonl" if config.log_dir else "none")
        super().__init__(log_with, self.logging_dir or config.log_dir)

    def _share(self, arguments: Arguments) -> None:
        config, engine, deepspeed = self._config, self.engine, arguments.deepspeed
        if deepspeed or config.deepspeed is not None or saving.is_sharded(engine.layout):
            deepspeed = deepspeed or DeepSpeedPlugin(config.deepspeed)
            fill_in(deepspeed, config, self.gradient_accumulation_steps)
        shared.mesh, shared.deepspeed_plugin, shared.arguments = engine.mesh, deepspeed, arguments
        shared.mixed_precision = engine.precision.dtype.replace("fp32", "no")
        shared.warn = self._warn

    # ---- What scripts read

    def __getattr__(self, name: str) -> Any:
        if name in MEMBERS:
            raise AttributeError(str(unsupported(f"Accelerator.{name}", MEMBERS[name])))
        if name in DataLoaderConfiguration.__dataclass_fields__:
            return getattr(self.dataloader_config, name)
        return object.__getattribute__(self, name)

    is_fsdp2 = False  # No model has FSDP's methods.

    @property
    def multi_device(self) -> bool:
        return self.use_distributed and self.device.type != "cpu"

    @property
    def save_iteration(self) -> int:
        return self.project_configuration.iteration

    @property
    def should_save_model(self) -> bool:
        """Every process may call `save_model`, and where weights are sharded, must."""
        return True

    @property
    def engine(self) -> Engine:
        return self._training.engine

    @property
    def _training(self) -> Prepared:
        """Scripts also call `free_memory` to empty caches, and train on with what they hold."""
        return self._prepared if self._prepared.models else self._freed() or self._prepared

    @property
    def project_dir(self) -> Location | None:
        return self.project_configuration.project_dir

    @property
    def logging_dir(self) -> Location | None:
        return self.project_configuration.logging_dir

    @property
    def split_batches(self) -> bool:
        return self.dataloader_config.split_batches

    @property
    def sync_gradients(self) -> bool:
        return self.gradient_state.sync_gradients

    @sync_gradients.setter
    def sync_gradients(self, value: bool) -> None:
        self.gradient_state.sync_gradients = value

    @property
    def gradient_accumulation_steps(self) -> int:
        return self.gradient_state.num_steps

    @gradient_accumulation_steps.setter
    def gradient_accumulation_steps(self, steps: int) -> None:
        self.gradient_state.set_num_steps(steps)

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return any(optimizer.step_was_skipped for optimizer in self._training.optimizers)

    @property
    def native_amp(self) -> bool:
        return self.mixed_precision != "no"

    @native_amp.setter
    def native_amp(self, value: bool) -> None:
        if value != self.native_amp:
            raise unsupported("changing native_amp", "Pass mixed_precision to the Accelerator.")

    # ---- Training

    def prepare(self, *objects: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        """Models, optimizers, loaders and schedulers, in order. Models are changed in place."""
        _ = self.mixed_precision  # Raises if the state has been reset since.
        if device_placement is not None and len(device_placement) != len(objects):
            raise InputError(f"device_placement needs {len(objects)} entries, one for each object.")
        made = self._prepared.prepare(objects, device_placement or [None] * len(objects))
        return made[0] if len(made) == 1 else tuple(made)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """No model gets a wrapper, so one for evaluation is prepared like any other."""
        return self.prepare(model, device_placement=[device_placement])

    def prepare_optimizer(self, optimizer: Any) -> Any:
        return self.prepare(optimizer)

    def prepare_data_loader(self, data_loader: Any, device_placement: bool | None = None) -> Any:
        return self.prepare(data_loader, device_placement=[device_placement])

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """Unlike `prepare`, it also takes schedulers that do not derive from torch's."""
        made = self.prepare(scheduler)
        return made if isinstance(made, AcceleratedScheduler) else self._prepared.scheduler(made)

    def unwrap_model(
        self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True
    ) -> nn.Module:
        """A prepared model has no wrapper, so only `torch.compile`'s can come off."""
        return weights.extract_model_from_parallel(model, keep_fp32_wrapper, keep_torch_compile)

    @contextlib.contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """Around each batch. Optimizers and schedulers act on every `num_steps`-th."""
        self.gradient_state.next_batch()
        self._accumulates_unasked = False
        reduces = self.sync_gradients or self.gradient_state.plugin.sync_each_batch
        with contextlib.nullcontext() if reduces else self.no_sync():
            yield
        self._steps_due += self.sync_gradients
        # Not at the first, since a step may follow the block, or take several blocks.
        if self._steps_due == 8 and self.deepspeed_plugin and self._never_stepped:
            self._warn(
                "no step",
                "The model is not being trained: the script has not called optimizer.step(). "
                "DeepSpeed steps inside backward, but isotrain does not. Call optimizer.step() and "
                "optimizer.zero_grad() also when there is a deepspeed_plugin.",
            )

    @property
    def _never_stepped(self) -> bool:
        return bool(self._training.optimizers) and not self._training.has_stepped

    def no_sync(self, model: nn.Module | None = None) -> contextlib.AbstractContextManager[None]:
        return self.engine.no_sync()

    def trigger_sync_in_backward(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Backward passes inside sum the gradients, also within `no_sync`."""
        return self.engine.mesh.phase.during(syncs_gradients=True)

    @contextlib.contextmanager
    def join_uneven_inputs(
        self, joinables: Sequence[Any], even_batches: bool | None = None
    ) -> Iterator[None]:
        """Around a pass in which the processes have different numbers of batches.

        Those that finish early add zeros to the others' gradients, for all prepared models,
        whichever `joinables` lists. `even_batches` replaces the loaders' own setting inside.
        """
        with contextlib.ExitStack() as stack:
            for prepared in self._training.loaders if even_batches is not None else ():
                if (dealt := prepared.dealt) is not None:
                    stack.callback(setattr, dealt, "even_batches", dealt.even_batches)
                    dealt.even_batches = bool(even_batches)
                else:
                    self._warn(
                        "even_batches",
                        "Overriding even_batches is only supported for map-style datasets that are "
                        "not dispatched. Any other loader's last round is filled.",
                    )
            is_even = self.even_batches if even_batches is None else even_batches
            if self.num_processes > 1 and not is_even:
                stack.enter_context(self._training.joined())
            yield

    def maybe_context_parallel(self, *args: Any, **kwargs: Any) -> contextlib.nullcontext[None]:
        """Nothing is left to do: under `cp` the model splits its sequences itself."""
        return contextlib.nullcontext()

    def autocast(
        self, autocast_handler: AutocastKwargs | None = None
    ) -> contextlib.AbstractContextManager[Any]:
        if autocast_handler is not None and not autocast_handler.enabled:
            return torch.autocast(self.device.type, enabled=False)
        return self.engine.autocast()

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if self._accumulates_unasked:
            self._warn(
                "accumulate",
                f"The config asks for {self.gradient_accumulation_steps} accumulation steps, but "
                "the script never enters `accelerator.accumulate(model)`. So the loss is divided, "
                "yet every optimizer.step() is taken. Put each batch inside that block.",
            )
        steps = self.gradient_accumulation_steps
        syncs = self.engine.mesh.phase.syncs_gradients
        self._training.announce(Call.BACKWARD if syncs else Call.NO_SYNC_BACKWARD)
        self.engine.backward(loss / steps if steps > 1 else loss, **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Nothing is left to do: `backward` has taken fp16's loss scale out of the gradients."""

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        parameters = [parameters] if isinstance(parameters, Tensor) else [*parameters]
        self._training.announce(Call.CLIP_GRAD_NORM, len(parameters))
        return self.engine.clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        parameters = [parameters] if isinstance(parameters, Tensor) else [*parameters]
        self._training.announce(Call.CLIP_GRAD_VALUE, len(parameters))
        self.engine.clip_grad_value_(parameters, clip_value)

    def free_memory(self, *objects: Any) -> list[None]:
        """Forget what has been prepared, to start over. Every process calls it."""
        self.gradient_state.batches = 0
        self._freed = weakref.ref(self._training)
        self._prepared = self._start(self._config)
        shared.mesh = self._prepared.engine.mesh
        self._prepared.engine.register_for_checkpointing(*self._registered)
        return running.release_memory(*objects)

    clear = free_memory
    skip_first_batches = staticmethod(loader.skip_first_batches)

    # ---- Between processes

    gather = staticmethod(operations.gather)
    pad_across_processes = staticmethod(operations.pad_across_processes)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return operations.reduce(tensor, reduction, scale)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """`gather`, without the rows that fill a loader's last round."""
        state = self.gradient_state
        rows = (state.end_of_dataloader and state.remainder) or None
        if use_gather_object or not operations.holds_only_tensors(input_data):
            objects = operations.gather_object(input_data)
            return objects[:rows] if isinstance(objects, list | tuple) else objects
        gathered = operations.gather(input_data)
        return pytree.map_tensors(lambda t: t[:rows] if t.ndim else t, gathered)

    def set_trigger(self) -> None:
        self._triggered = True

    def check_trigger(self) -> bool:
        """Whether any process has called `set_trigger` since the last check."""
        self._mesh.rollcall.meet("check_trigger")
        flags = self._mesh.host_world.gather_numbers([int(self._triggered)])
        self._triggered = False
        return any(flag for (flag,) in flags)

    # ---- Saving

    def save_state(
        self, output_dir: Location | None = None, safe_serialization: bool = True
    ) -> Path:
        """Write an isotrain checkpoint."""
        if not safe_serialization:
            self._warn(
                "safe_serialization",
                "safe_serialization=False has no effect on save_state: a checkpoint is always "
                "safetensors, tied weights included. For a pickle, use "
                "save(get_state_dict(model), file).",
            )
        return self._checkpoints.save(self.engine, output_dir)

    def load_state(self, input_dir: Location | None = None) -> None:
        """Resume from a checkpoint of any layout, or from one that Accelerate wrote."""
        self._checkpoints.load(self.engine, input_dir)

    def register_for_checkpointing(self, *objects: Any) -> None:
        for prepared in {self._prepared, self._training}:
            prepared.engine.register_for_checkpointing(*objects)
        self._registered += objects

    def register_save_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """`hook(models, weights, folder)` removes from `weights` the models that it saves."""
        return _added(self._checkpoints.save_hooks, hook)

    def register_load_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """`hook(models, folder)` removes from `models` those that it loads."""
        return _added(self._checkpoints.load_hooks, hook)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """No model has a wrapper, so there is nothing to `unwrap`."""
        return weights.get_state_dict(self.engine, model)

    def save_model(
        self,
        model: nn.Module,
        save_directory: Location,
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        if not safe_serialization:
            raise unsupported("pickled models", "Use save(get_state_dict(model), file).")
        saving.refuse_each_node(self.project_configuration, self.engine.mesh, "save_model")
        weights.save_model(self.engine, model, save_directory, parse_size(max_shard_size))

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        """`torch.save` on the main process. If `obj` has sharded tensors, all must call it."""
        weights.save(obj, f, self.project_configuration.save_on_each_node, safe_serialization)


def _added(hooks: Any, hook: Callable[..., None]) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle
