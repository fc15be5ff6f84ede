"""Apply a layout to models and optimizers. `add_model` fixes the order of the parallelisms."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import nn, optim

from isotrain.checkpoint.own_saves import gathering_saves
from isotrain.errors import InputError, IsotrainError
from isotrain.nn import MoE
from isotrain.nn.replacement import restore_forward
from isotrain.observer import NOBODY
from isotrain.parallel import materialize
from isotrain.parallel.bare import Bare, Followed
from isotrain.parallel.blocks import find_blocks
from isotrain.parallel.compiling import can_compile, compile_forward
from isotrain.parallel.data.buckets import ParamRecord, join_small_blocks
from isotrain.parallel.data.optimizer import ParallelOptimizer
from isotrain.parallel.data.reducer import is_stored
from isotrain.parallel.data.rounded import gathers_rounded
from isotrain.parallel.data.store import from_first_rank
from isotrain.parallel.data.unshard import FSDPUnit
from isotrain.parallel.expert import ExpertParallel
from isotrain.parallel.fusion import fuse
from isotrain.parallel.global_blocks import GlobalBare, in_local_view
from isotrain.parallel.huggingface import drop_hub_kernels, without_cache
from isotrain.parallel.intercept import Forward, intercept
from isotrain.parallel.model import ParallelModel, ParameterSwap
from isotrain.parallel.parts import OwnPass, parts_around
from isotrain.parallel.pipeline.block import StagedBlock
from isotrain.parallel.pipeline.stages import Stages
from isotrain.parallel.quantized import place_quantized
from isotrain.parallel.recompute import recompute
from isotrain.parallel.step import Step
from isotrain.sharding.regions import full_region
from isotrain.torch_internals import swap_contents, without_modes

if TYPE_CHECKING:
    from isotrain.parallel.tensor import TensorParallel


class Parallelism:
    """Wraps what one Engine prepares, so that it runs through that Engine's `Step`."""

    def __init__(self, step: Step, compiles: bool, fuses: bool | None = None) -> None:
        self.step, self.compiles = step, compiles
        self.tracker, self.mesh, self.policy = step.tracker, step.mesh, step.policy
        self.store, self.pipeline, self.models = step.store, step.pipeline, step.models
        self.fuses = self.store is not None if fuses is None else fuses
        self._undo = ExitStack()

    def close(self) -> None:
        """Take off all that was put on the models and the optimizers. Shards stay shards."""
        self._undo.close()
        if self.step.reducer is not None:
            self.step.reducer.close()

    def add_model(self, model: nn.Module, overrides: Mapping[str, str] | None) -> ParallelModel:
        mesh, layout = self.mesh, self.mesh.layout
        prepared, blocks = ParallelModel(model, mesh, self.store, self.compiles), find_blocks(model)
        self._check_model(model, blocks)
        drop_hub_kernels(model)
        place_quantized(model, mesh)
        if not self.models and self.tracker.is_global:
            self.tracker.randomness.align(mesh.host_world)

        # Decide where everything goes.
        tensor = self._plan_tensor(prepared, overrides)
        compiles = self.compiles and can_compile(mesh.device, self.tracker.warn)
        if self.fuses:
            # The compiler generates kernels of its own.
            fuse(model, leave=(blocks.values() or [model]) if compiles else ())
        low_precision = self.policy.adapt(model)
        rounded = self.policy.rounded(model) if gathers_rounded(layout) and not compiles else {}
        stages = Stages(model, blocks, layout)
        experts = ExpertParallel(model, self.tracker, self.store) if self.store else None

        # Move it there.
        blank = materialize.blank_modules(model)
        if blank:
            self.tracker.randomness.align(mesh.host_world)
        self._place(model, blocks, tensor, stages, experts, low_precision, rounded)
        if blank:
            materialize.initialise(model, blank)
            prepared.unset = materialize.still_unset(model, mesh)

        if self.step.reducer is not None:
            self.step.reducer.watch_new_parameters()
        self._adapt_layers(model)

        # Wrap each forward, from the inside out.
        if self.pipeline is not None:
            self.pipeline.add_model(model, stages)
        in_experts = experts.apply() if experts else set()
        for name, block in blocks.items():
            self._wrap_block(name, block, tensor, stages, in_experts, compiles)
        if not blocks:
            self._follow_rows(model, compiles)
        elif self.tracker.is_active:
            intercept(model, Followed(model, self.tracker, can_probe=self.pipeline is None))
        if self.store is not None:
            inside = {module for block in blocks.values() for module in block.modules()}
            outside = [m for m in model.modules() if m not in inside and m not in in_experts]
            outside += [module for module in stages.outside if module in inside]
            outer = ParameterSwap(outside, self.store, show=self.pipeline is None)
            prepared.outer = outer if outer.is_needed else None
        if self.step.view is not None:
            for part in parts_around(model, blocks):
                intercept(part, OwnPass(prepared, part, self.step))
        changes_blocks = compiles or layout.recompute != "none"
        if (
            self.store
            or self.step.view
            or self.tracker.is_active
            or prepared.unset
            or changes_blocks
        ):
            intercept(model, functools.partial(self.step.forward, prepared))
        if self.policy.is_mixed:
            intercept(model, self.policy.run_model)
        self.tracker.add_model(model)
        self.models.append(prepared)
        return prepared

    def _adapt_layers(self, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, nn.RNNBase) and self.store is not None:
                # cuDNN would move the weights out of their buckets.
                self._set(module, "flatten_parameters", tuple)
            if isinstance(module, nn.SyncBatchNorm) and self.tracker.over_ranks:
                # The global batch's statistics come through F.batch_norm.
                self._set(module, "forward", types.MethodType(nn.BatchNorm1d.forward, module))
            if isinstance(module, MoE) and self.step.view is not None and self.tracker.is_active:
                # A rank's share of an expert's capacity is a number of its own.
                intercept(module, functools.partial(in_local_view, self.step.view))
            if self.tracker.over_ranks and hasattr(module, "generation_config"):
                # A rank that has generated alone may then ask for the others' random streams.
                self.mesh.job.serve_at_exit(self.mesh.rollcall)
            if self.pipeline is not None and hasattr(module, "generation_config"):
                self._set(module, "generate", without_cache(module.generate))
            for name, save in gathering_saves(module, self.mesh).items() if self.store else ():
                self._set(module, name, save)
            self._undo.callback(restore_forward, module)

    def _set(self, owner: object, name: str, value: Any) -> None:
        attributes = vars(owner)
        self._undo.callback(
            attributes.update, {name: attributes[name]} if name in attributes else {}
        )
        self._undo.callback(attributes.pop, name, None)
        attributes[name] = value

    def _check_model(self, model: nn.Module, blocks: dict[str, nn.Module]) -> None:
        names = [name for name, p in model.named_parameters() if nn.parameter.is_lazy(p)]
        if names and self.store is not None:
            raise InputError(f"{names[0]!r} is lazy. Run one forward pass before prepare.")
        for name, p in model.named_parameters():
            record = self.store.record_of(p) if self.store else None
            if record is None and is_stored(p):
                raise IsotrainError(
                    f"{name!r} was prepared by an earlier Engine. Keep that Engine, or prepare "
                    "copy.deepcopy(model) with a new optimizer."
                )
            if record is not None and not record.is_plain and self.mesh.layout.model_ranks > 1:
                raise IsotrainError(
                    f"{name!r} also belongs to a model that is already prepared. Put both in "
                    "one module and prepare that, or use a layout without tp, cp and pp."
                )
        for name, module in model.named_modules() if self.tracker.is_active else ():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (
                module.max_norm or module.scale_grad_by_freq
            ):
                raise IsotrainError(
                    f"{name!r} has max_norm or scale_grad_by_freq, which depend on the rows at "
                    "hand and so differ from one process's. Build the embedding without them."
                )
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise InputError(f"Pass the model itself to prepare, not a {type(model).__name__}.")
        if self.mesh.layout.recompute != "none" and not blocks:
            self.tracker.warn(
                "recompute",
                f"recompute has no effect on {type(model).__name__}, which has no blocks.",
            )

    def _plan_tensor(
        self, prepared: ParallelModel, overrides: Mapping[str, str] | None
    ) -> TensorParallel | None:
        layout = self.mesh.layout
        if layout.tp == layout.cp == 1 and not overrides:
            return None
        from isotrain.parallel.plan import infer_plan
        from isotrain.parallel.tensor import TensorParallel

        # Overrides are checked in every layout, so that a script's plan is good in all.
        prepared.plan = infer_plan(prepared.module, overrides)
        if layout.tp == layout.cp == 1:
            return None
        prepared.tensor = TensorParallel(prepared.module, self.mesh, prepared.plan)
        return prepared.tensor

    def _place(
        self,
        model: nn.Module,
        blocks: dict[str, nn.Module],
        tensor: TensorParallel | None,
        stages: Stages,
        experts: ExpertParallel | None,
        low_precision: dict[int, torch.dtype],
        rounded: dict[int, torch.dtype],
    ) -> None:
        mesh, store = self.mesh, self.store
        for buffer in materialize.buffers_of(model):
            if buffer.is_meta:
                materialize.make_real(buffer, mesh.device)
            elif store is not None:
                swap_contents(buffer, from_first_rank(buffer, mesh))
        if store is None or experts is None:
            for parameter in model.parameters():
                if parameter.is_meta:
                    materialize.make_real(parameter, mesh.device)
            model.to(mesh.device)
            return

        names = {id(parameter): name for name, parameter in model.named_parameters()}
        width = mesh.layout.tp * mesh.layout.cp

        def records_of(parameters: Iterator[nn.Parameter]) -> list[ParamRecord]:
            records = []
            for p in (p for p in parameters if id(p) in names and store.record_of(p) is None):
                regions, peers, present = tensor and tensor.regions(p), store.groups, None
                if experts.holds(p):
                    regions, peers, present = experts.cut(p, width)
                elif tensor is not None and regions is not None:
                    present = functools.partial(tensor.wrap, p)
                regions = regions or (full_region(p.shape),) * width
                used_by = stages.of_parameter(p)
                by_rank = stages.spread(regions, used_by)
                dtype = low_precision.get(id(p), p.dtype)
                where = peers, by_rank, dtype, used_by, present, rounded.get(id(p))
                records.append(ParamRecord(names.pop(id(p)), p, *where))
            return records

        outside = (p for module in stages.outside for p in module.parameters(recurse=False))
        units = map(records_of, (outside, *(block.parameters() for block in blocks.values())))
        first, *others = join_small_blocks(units, mesh.layout)
        store.add(first, provider=self.pipeline)
        previous: FSDPUnit | None = None
        for records in others:
            previous = store.add(records, previous, self.pipeline) or previous

    def _follow_rows(self, module: nn.Module, compiles: bool) -> None:
        compiled = compile_forward(module, self.mesh, self.fuses) if compiles else None
        if self.tracker.is_active and self.step.view is not None:
            intercept(module, GlobalBare(module, self.step.view, compiled))
        elif self.tracker.is_active:
            intercept(module, Bare(module, self.tracker, compiled))
        elif compiled is not None:
            intercept(module, lambda _, args, kwargs: compiled(*args, **kwargs))

    def _wrap_block(
        self,
        name: str,
        block: nn.Module,
        tensor: TensorParallel | None,
        stages: Stages,
        in_experts: set[nn.Module],
        compiles: bool,
    ) -> None:
        """From the inside out: row tracking and compiling, the parameter swap, recomputation,
        unsharding (zero=3), the tensor placement, the pipeline stage, and the random seed."""
        layout, randomness = self.mesh.layout, self.tracker.randomness
        staged = None
        if self.pipeline is not None and self.store is not None:
            stage = stages.of_block[name]
            staged = StagedBlock(name, block, stage, self.pipeline, self.tracker, self.store)
        self._follow_rows(block, compiles)
        own = self.store and ParameterSwap(set(block.modules()) - in_experts, self.store)
        if own and own.is_needed:
            intercept(block, own.swapped)
        if layout.recompute != "none":
            recompute(block, layout.recompute)
        if self.store and (every := ParameterSwap(block.modules(), self.store, show=False)).units:
            intercept(block, every.unsharded)
        if tensor is not None:

            def split(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                args, kwargs = tensor.enter_block(name, args, kwargs)
                return tensor.leave_block(name, forward(*args, **kwargs))

            intercept(block, split)
        if staged is not None:
            intercept(block, staged)
        if randomness.exact or self.pipeline is not None:

            def seeded(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                with randomness.block():
                    return forward(*args, **kwargs)

            intercept(block, seeded)

    def add_optimizer(self, optimizer: optim.Optimizer) -> ParallelOptimizer:
        step = self.step
        prepared = ParallelOptimizer(optimizer, self.store, self.policy, self.parameter_names)
        step.optimizers.append(prepared)
        if self.store is not None:
            # They join the store at the first backward pass, unless a model claims them first.
            for p in prepared.all_parameters():
                if self.store.record_of(p) is None and not p.is_meta:
                    p.data = from_first_rank(p, self.mesh)
            self._set(optimizer, "zero_grad", _without_modes(optimizer.zero_grad))
        prepared.move_to(self.mesh.device)
        if self.store is None and step.observer is NOBODY:
            hook = optimizer.register_step_post_hook(lambda *_: step.after_update(prepared))
            self._undo.callback(hook.remove)
            return prepared

        @functools.wraps(optimizer.step)
        def update(_: optim.Optimizer, closure: Any = None, **kwargs: Any) -> Any:
            return step.update(prepared, closure, **kwargs)

        # A bound method, which is what schedulers expect to find and wrap.
        self._set(optimizer, "step", types.MethodType(update, optimizer))
        return prepared

    def parameter_names(self) -> dict[int, str]:
        names: dict[int, str] = {}
        for number, model in enumerate(self.models):
            for name, parameter in model.module.named_parameters():
                names.setdefault(id(parameter), f"model_{number}/{name}" if number else name)
        for number, optimizer in enumerate(self.step.optimizers):
            loose = [p for p in optimizer.all_parameters() if id(p) not in names]
            names.update({id(p): f"optimizer_{number}/{place}" for place, p in enumerate(loose)})
        return names


def _without_modes(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a loop over every parameter, in which no row can take part."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with without_modes():
            return function(*args, **kwargs)

    return call
