"""What `Accelerator.prepare` makes of each kind of object."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from isotrain.accelerate import saving
from isotrain.accelerate.arguments import DataLoaderConfiguration
from isotrain.accelerate.joining import Call, Join
from isotrain.accelerate.loader import AcceleratedLoader
from isotrain.accelerate.operations import named_generators
from isotrain.accelerate.placeholders import (
    DummyOptim,
    DummyScheduler,
    build_optimizer,
    build_scheduler,
)
from isotrain.accelerate.plugins import edits
from isotrain.accelerate.state import shared
from isotrain.accelerate.stepping import AcceleratedOptimizer, AcceleratedScheduler, GradientState
from isotrain.accelerate.unsupported import device_map_error, unsupported
from isotrain.accelerate.weights import save_half_weights_alone
from isotrain.config import Config
from isotrain.config.document import Node
from isotrain.engine import Engine
from isotrain.errors import InputError, IsotrainWarning
from isotrain.parallel.data.reducer import is_stored
from isotrain.rng import generators
from isotrain.runtime.phase import Phase
from isotrain.sharding.wrapper import Wrapper
from isotrain.torch_internals import uncompiled


class Prepared:
    """An Engine, and the objects that have been prepared on it."""

    def __init__(
        self,
        config: Config,
        gradients: GradientState,
        loading: Callable[[], DataLoaderConfiguration],
        *,
        rng_types: Sequence[str],
        device_placement: bool,
        broadcast_buffers: bool,
        step_with_optimizer: bool,
    ) -> None:
        self.engine = Engine(config.layout, config.precision, config=config, global_batch=False)
        self.engine.checkpointer.register("accumulation", gradients)
        self.models: list[nn.Module] = []
        self.optimizers: list[AcceleratedOptimizer] = []
        self.schedulers: list[Any] = []
        self.loaders: list[AcceleratedLoader] = []
        self.has_stepped = False
        self._gradients, self._loading = gradients, loading
        self._join: Join | None = None
        self._clipping = config.loop.gradient_clipping
        self._device_placement = device_placement
        self._broadcast_buffers = broadcast_buffers
        self._step_with_optimizer = step_with_optimizer
        named_generators(rng_types, self.engine.device)  # Refuses unknown ones now.
        self._rng_types = rng_types
        self._made: dict[int, tuple[Any, Any]] = {}

    def prepare(self, objects: Sequence[Any], placements: Sequence[bool | None]) -> list[Any]:
        """Objects of other kinds, and those that are already prepared, come back as they are."""
        fresh = {id(obj): obj for obj in objects if id(obj) not in self._made}
        models = [obj for obj in fresh.values() if isinstance(obj, nn.Module)]
        optimizers = {
            key: self._real_optimizer(obj)
            for key, obj in fresh.items()
            if isinstance(obj, DummyOptim | Optimizer)
        }
        if any(len(set(getattr(m, "hf_device_map", {}).values())) > 1 for m in models):
            raise device_map_error()
        placements = [self._device_placement if p is None else p for p in placements]
        for obj, placed in zip(objects, placements, strict=True):
            if isinstance(obj, nn.Module) and not placed:
                self._warn_if_moved(obj)
        if models or optimizers:
            self._refuse_taken(models, [*optimizers.values()])
            if shared.deepspeed_plugin is not None:
                self._follow(edits(shared.deepspeed_plugin))
            # The Engine gives all ranks one random stream, but here each keeps its own seed.
            blank = any(parameter.is_meta for model in models for parameter in model.parameters())
            with generators.forked(
                [] if blank else generators.torch_generators(self.engine.device)
            ):
                self.engine.prepare(*models, *optimizers.values())
        self.models += models
        for model in models:
            self._remember(model, model)
            save_half_weights_alone(model)
            if not hasattr(type(uncompiled(model)), "no_sync"):
                vars(uncompiled(model))["no_sync"] = _NoSync(self.engine.mesh.phase)
        for key, optimizer in optimizers.items():
            self.optimizers.append(AcceleratedOptimizer(optimizer, self._gradients, self._step))
            self._remember(fresh[key], self.optimizers[-1])
        for obj, placed in zip(objects, placements, strict=True):
            if id(obj) not in self._made:
                if isinstance(obj, DataLoader):
                    self._remember(obj, self._loader(obj, bool(placed)))
                elif isinstance(obj, DummyScheduler | LRScheduler):
                    self._remember(obj, self.scheduler(obj))
        return [self._made.get(id(obj), (obj, obj))[1] for obj in objects]

    def scheduler(self, scheduler: Any) -> AcceleratedScheduler:
        """Each process's batch counts as a step of the schedule, except in DeepSpeed's own."""
        given = getattr(scheduler, "optimizer", None)
        _, own = self._made.get(id(given), (None, None))
        optimizers = self.optimizers if own is None else [own]
        times = 1 if self._loading().split_batches else self.engine.mesh.data.size
        followed = optimizers if self._step_with_optimizer else None
        if isinstance(scheduler, DummyScheduler):
            if own is None:
                raise InputError("Prepare a DummyScheduler's optimizer with it, or before it.")
            scheduler = build_scheduler(scheduler, self._deepspeed, own.optimizer, times)
            followed, times = optimizers, 1
        elif self._deepspeed.get("scheduler"):
            raise _given_twice("scheduler", "DummyScheduler")
        self.engine.checkpointer.register("scheduler", scheduler)
        self.schedulers.append(scheduler)
        return AcceleratedScheduler(scheduler, followed, self._gradients, times)

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        if saving.is_sharded(self.engine.layout):
            raise unsupported(
                f"uneven inputs in the layout '{self.engine.layout}', which shards the state",
                "Use even_batches=True, or zero=0 without tp, cp, pp and ep.",
            )
        optimizers = [each.optimizer for each in self.optimizers]
        counters = [*self.schedulers, self._gradients]
        self._join = Join(self.engine, optimizers, counters, self._take_step)
        try:
            yield
            self._join.follow()
        finally:
            self._join = None

    def announce(self, call: Call, number: int = 0) -> None:
        """Before a collective of a training step, for the processes that have no batch left."""
        if self._join is not None:
            self._join.announce(call, number)

    @property
    def _deepspeed(self) -> dict[str, Any]:
        return shared.deepspeed_plugin.deepspeed_config if shared.deepspeed_plugin else {}

    def _follow(self, edited: Node) -> None:
        """Accelerate reads DeepSpeed's config in `prepare`, so scripts edit it until then."""
        if (limit := edited["gradient_clipping"].number()) is not None:
            self._clipping = limit
        if steps := edited["gradient_accumulation_steps"].integer():
            self._gradients.set_num_steps(steps)
        if late := edited.present("zero_optimization", "fp16", "bf16"):
            warnings.warn(
                f"Changing {late[0]} in deepspeed_config has no effect once the Accelerator is "
                "made. Change it in the file, or in the plugin before that.",
                IsotrainWarning,
                stacklevel=4,
            )

    def _remember(self, given: Any, made: Any) -> None:
        self._made[id(given)] = self._made[id(made)] = given, made

    def _real_optimizer(self, optimizer: DummyOptim | Optimizer) -> Optimizer:
        if isinstance(optimizer, DummyOptim):
            return build_optimizer(optimizer, self._deepspeed)
        if self._deepspeed.get("optimizer"):
            raise _given_twice("optimizer", "DummyOptim")
        return optimizer

    def _refuse_taken(self, models: list[nn.Module], optimizers: list[Optimizer]) -> None:
        own = _parameters(self.models, self.optimizers)
        if any(map(is_stored, _parameters(models, optimizers) - own)):
            raise unsupported(
                "preparing weights again after free_memory, or on another Accelerator",
                "Prepare copy.deepcopy(model), with an optimizer made for the copy.",
            )

    def _warn_if_moved(self, model: nn.Module) -> None:
        if any(p.device != self.engine.device for p in model.parameters()):
            warnings.warn(
                f"device_placement=False has no effect on a model: {type(model).__name__} goes to "
                f"{self.engine.device}. To keep it where it is, do not prepare it.",
                IsotrainWarning,
                stacklevel=4,
            )

    def _loader(self, loader: DataLoader[Any], placed: bool) -> AcceleratedLoader:
        mesh = self.engine.mesh
        device = mesh.device if placed else None
        made = AcceleratedLoader(loader, mesh, self._loading(), self._rng_types, device)
        self.loaders.append(made)
        self.engine.checkpointer.register("loader", made)
        return made

    def _step(self, optimizer: Optimizer, closure: Any) -> tuple[Any, bool]:
        if self._join is not None:
            if closure is not None:
                raise unsupported("a closure in join_uneven_inputs", "Use even_batches=True.")
            self.announce(Call.STEP, [each.optimizer for each in self.optimizers].index(optimizer))
        return self._take_step(optimizer, closure)

    def _take_step(self, optimizer: Optimizer, closure: Any = None) -> tuple[Any, bool]:
        self.has_stepped = True
        if limit := self._clipping:
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            self.engine.clip_grad_norm_(parameters, limit)
        loss = optimizer.step() if closure is None else optimizer.step(closure)
        if self._broadcast_buffers and self.engine.mesh.data.size > 1:
            self._level_buffers()
        return loss, self.engine.step_was_skipped

    def _level_buffers(self) -> None:
        """DDP gives every process the first one's buffers, such as BatchNorm's statistics."""
        mesh, by_dtype = self.engine.mesh, defaultdict[torch.dtype, list[Tensor]](list)
        for model in self.models:
            if any(parameter.requires_grad for parameter in model.parameters()):
                for buffer in model.buffers():
                    if not isinstance(buffer, Wrapper) and buffer.device == mesh.device:
                        # Through `data`, since another loss's graph may still hold the buffer.
                        by_dtype[buffer.dtype].append(buffer.data)
        for buffers in by_dtype.values():
            flat = torch.cat([buffer.flatten() for buffer in buffers])
            mesh.data.broadcast(flat.view(torch.uint8), (self._join and self._join.leader) or 0)
            for buffer, part in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
                buffer.copy_(part.view_as(buffer))


@dataclass(frozen=True, eq=False)
class _NoSync:
    """DDP's `no_sync`, on a prepared model."""

    phase: Phase

    def __call__(self) -> contextlib.AbstractContextManager[None]:
        return self.phase.during(syncs_gradients=False)

    def __reduce__(self) -> Any:
        # A copy of the model is a plain model, which has nothing to sum.
        return functools.partial, (contextlib.nullcontext,)


def _given_twice(what: str, placeholder: str) -> InputError:
    return InputError(
        f"Both the script and the DeepSpeed config give the {what}. Remove it from the config, or "
        f"prepare a {placeholder}."
    )


def _parameters(models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> set[Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    in_models = {p for model in models for p in model.parameters()}
    return in_models.union(*(group["params"] for group in groups))
