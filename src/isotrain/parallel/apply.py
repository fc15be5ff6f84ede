"""Apply a layout to models and optimizers. `add_model` fixes the order of the parallelisms."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn, optim

from isotrain.batch.context import GlobalBatch
from isotrain.batch.watcher import watch
from isotrain.errors import InputError, IsotrainError
from isotrain.parallel import materialize
from isotrain.parallel.blocks import find_blocks
from isotrain.parallel.compiling import can_compile, compile_forward
from isotrain.parallel.data.optimizer import ParallelOptimizer
from isotrain.parallel.data.reducer import Reducer
from isotrain.parallel.data.residency import Unit
from isotrain.parallel.data.rounded import gathers_rounded
from isotrain.parallel.data.slots import Slot
from isotrain.parallel.data.store import Store, from_first_rank, is_plain, is_stored
from isotrain.parallel.expert import ExpertParallel
from isotrain.parallel.fusion import fuse
from isotrain.parallel.huggingface import drop_hub_kernels
from isotrain.parallel.intercept import Forward, intercept
from isotrain.parallel.model import ParallelModel, Site
from isotrain.parallel.pipeline.block import StagedBlock
from isotrain.parallel.pipeline.pipeline import Pipeline
from isotrain.parallel.pipeline.stages import Stages
from isotrain.parallel.recompute import recompute
from isotrain.precision.policy import Policy
from isotrain.sharding.regions import whole_region
from isotrain.torch_internals import swap_contents

if TYPE_CHECKING:
    from isotrain.parallel.tensor import TensorParallel


class Parallelism:
    """All that one Engine has prepared. One plain process has no store, and costs nothing."""

    def __init__(
        self, batch: GlobalBatch, policy: Policy, compiles: bool, fuses: bool | None = None
    ) -> None:
        self.compiles = compiles
        self.batch, self.mesh, self.policy = batch, batch.mesh, policy
        layout = self.mesh.layout
        self.store = Store(self.mesh) if policy.needs_store or not is_plain(layout) else None
        self.fuses = self.store is not None if fuses is None else fuses
        self.reducer = Reducer(self.store, batch.warn, policy) if self.store else None
        self.pipeline = Pipeline(batch, self.store) if self.store and layout.pp > 1 else None
        self.models: list[ParallelModel] = []
        self.optimizers: list[ParallelOptimizer] = []
        self.step = 0
        self.closure_losses: list[Tensor] | None = None
        # Called between one optimizer step and the next forward pass.
        self.on_step_boundary: Callable[[int], None] = lambda step: None
        self.at_boundary = False
        # Whether there has been a backward pass since the latest optimizer step, taken or skipped.
        self.awaits_step = False
        self._tensor: list[TensorParallel] = []
        self._communicating = 0
        self._host_model = self.mesh.along("control", *self.mesh.model_axes, host=True)
        if self.store is not None:
            batch.before_autograd = self.store.residency.pin

    def add_model(self, model: nn.Module, overrides: Mapping[str, str] | None) -> ParallelModel:
        mesh, layout = self.mesh, self.mesh.layout
        prepared, blocks = ParallelModel(model, self), find_blocks(model)
        self._check_model(model, blocks)
        drop_hub_kernels(model)
        if not self.models and self.batch.exact:
            self.batch.randomness.align(mesh.host_world)

        # Decide where everything goes.
        tensor = self._plan_tensor(prepared, overrides)
        compiles = self.compiles and can_compile(self.batch)
        if self.fuses:
            # The compiler generates kernels of its own.
            fuse(model, leave=(blocks.values() or [model]) if compiles else ())
        halved = self.policy.adapt(model)
        rounded = self.policy.rounded(model) if gathers_rounded(layout) and not compiles else {}
        stages = Stages(model, blocks, layout)
        experts = ExpertParallel(model, self.batch, self.store) if self.store else None

        # Move it there.
        blank = materialize.blank_modules(model)
        if blank:
            self.batch.randomness.align(mesh.host_world)
        self._place(model, blocks, tensor, stages, experts, halved, rounded)
        if blank:
            materialize.initialise(model, blank)
            prepared.unset = materialize.still_unset(model, mesh)

        for module in model.modules() if self.store else ():
            if isinstance(module, nn.RNNBase):
                # cuDNN would move the weights out of their buckets.
                vars(module)["flatten_parameters"] = tuple

        # Wrap each forward, from the inside out.
        if self.pipeline is not None:
            self.pipeline.add_model(model, stages)
        in_experts = experts.apply() if experts else set()
        if compiles and not blocks:
            compile_forward(model, self.batch)
        for name, block in blocks.items():
            self._wrap_block(name, block, tensor, stages, in_experts, compiles)
        if self.store is not None:
            inside = {module for block in blocks.values() for module in block.modules()}
            outside = [module for module in model.modules() if module not in inside | in_experts]
            outside += [module for module in stages.outside if module in inside]
            site = Site(outside, self.store, show=self.pipeline is None)
            prepared.site = site if site.is_needed else None
        changes_blocks = compiles or layout.recompute != "none"
        if self.store or self.batch.watched or prepared.unset or changes_blocks:
            intercept(model, prepared.around)
        if self.policy.is_mixed:
            intercept(model, self.policy.run_model)
        self.batch.add_model(model)
        self.models.append(prepared)
        return prepared

    def _check_model(self, model: nn.Module, blocks: dict[str, nn.Module]) -> None:
        names = [name for name, p in model.named_parameters() if nn.parameter.is_lazy(p)]
        if names and self.store is not None:
            raise InputError(f"{names[0]!r} is lazy. Run one forward pass before prepare.")
        for name, p in model.named_parameters():
            slot = self.store.slot_of(p) if self.store else None
            if slot is None and is_stored(p):
                raise IsotrainError(
                    f"{name!r} was prepared by an earlier Engine. Keep that Engine, or prepare "
                    "copy.deepcopy(model) with a new optimizer."
                )
            if slot is not None and not slot.is_plain and self.mesh.layout.model_ranks > 1:
                raise IsotrainError(
                    f"{name!r} also belongs to a model that is already prepared. Put both in "
                    "one module and prepare that, or use a layout without tp, cp and pp."
                )
        for name, module in model.named_modules() if self.batch.watched else ():
            if isinstance(module, nn.SyncBatchNorm) and self.batch.over_ranks:
                # The global batch's statistics come through F.batch_norm.
                vars(module)["forward"] = types.MethodType(nn.BatchNorm1d.forward, module)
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
            self.batch.warn(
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
        tensor = TensorParallel(prepared.module, self.mesh, prepared.plan)
        # A pipeline's stages are at different points, so their ranks cannot meet.
        tensor.inside_model = layout.pp > 1
        self._tensor.append(tensor)
        return tensor

    def _place(
        self,
        model: nn.Module,
        blocks: dict[str, nn.Module],
        tensor: TensorParallel | None,
        stages: Stages,
        experts: ExpertParallel | None,
        halved: dict[int, torch.dtype],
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

        def slots_of(parameters: Iterator[nn.Parameter]) -> list[Slot]:
            slots = []
            for p in {id(p): p for p in parameters if store.slot_of(p) is None}.values():
                regions, peers, present = tensor and tensor.regions(p), store.peers, None
                if experts.holds(p):
                    regions, peers, present = experts.cut(p, width)
                elif tensor is not None and regions is not None:
                    present = functools.partial(tensor.wrap, p)
                regions = regions or (whole_region(p.shape),) * width
                used_by = stages.of_parameter(p)
                by_rank = stages.spread(regions, used_by)
                dtype = halved.get(id(p), p.dtype)
                where = peers, by_rank, dtype, used_by, present, rounded.get(id(p))
                slots.append(Slot(names[id(p)], p, *where))
            return slots

        store.add(
            slots_of(p for module in stages.outside for p in module.parameters(recurse=False))
        )
        previous: Unit | None = None
        for block in blocks.values():
            previous = store.add(slots_of(block.parameters()), previous) or previous

    def _wrap_block(
        self,
        name: str,
        block: nn.Module,
        tensor: TensorParallel | None,
        stages: Stages,
        in_experts: set[nn.Module],
        compiles: bool,
    ) -> None:
        layout, randomness = self.mesh.layout, self.batch.randomness
        staged = None
        if self.pipeline is not None and self.store is not None:
            stage = stages.of_block[name]
            staged = StagedBlock(name, block, stage, self.pipeline, self.batch, self.store)
        if compiles:
            compile_forward(block, self.batch)
        shown = self.store and Site(set(block.modules()) - in_experts, self.store)
        if shown and shown.is_needed:
            intercept(block, shown.shown)
        if layout.recompute != "none":
            recompute(block, layout.recompute)
        if self.store and (held := Site(block.modules(), self.store, show=False)).units:
            intercept(block, held.held)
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
        prepared = ParallelOptimizer(optimizer, self)
        self.optimizers.append(prepared)
        if self.store is not None:
            # They join the store at the first backward pass, unless a model claims them first.
            for p in prepared.all_parameters():
                if self.store.slot_of(p) is None and not p.is_meta:
                    p.data = from_first_rank(p, self.mesh)
        prepared.move_to(self.mesh.device)
        return prepared

    def adopt_loose_parameters(self) -> None:
        if self.store is None:
            return
        everything = (p for optimizer in self.optimizers for p in optimizer.all_parameters())
        loose = {id(p): p for p in everything if self.store.slot_of(p) is None}
        if loose:
            layout = self.mesh.layout
            if not self.models and (layout.zero == 3 or layout.model_ranks > 1):
                self.batch.warn(
                    "no model",
                    f"No model was prepared, so the layout '{layout}' leaves every weight whole. "
                    "Pass the model to engine.prepare.",
                )
            self.mesh.rollcall.meet("backward")
            self.store.add_loose(list(loose.values()), tuple(range(layout.pp)))  # type: ignore[arg-type]
        self.store.shard_gradients(
            (p, o.shards) for o in self.optimizers for p in o.all_parameters()
        )

    def parameter_names(self) -> dict[int, str]:
        names: dict[int, str] = {}
        for number, model in enumerate(self.models):
            for name, parameter in model.module.named_parameters():
                names.setdefault(id(parameter), f"model_{number}/{name}" if number else name)
        for number, optimizer in enumerate(self.optimizers):
            loose = [p for p in optimizer.all_parameters() if id(p) not in names]
            names.update({id(p): f"optimizer_{number}/{place}" for place, p in enumerate(loose)})
        return names

    def entering_model(self) -> bool:
        """Get ready for a forward pass. Returns whether all the model's ranks run it together."""
        if self.store is None or self.store.in_forward:
            return False
        if not self.batch.loaded and torch.is_grad_enabled():
            self.between_steps()
        self.store.refresh()
        if self.pipeline is not None and self.pipeline.scheduled:
            return False
        self.mesh.rollcall.meet_model("the model's forward pass")
        self.batch.randomness.align(self._host_model)
        return True

    def leaving_model(self) -> None:
        if self.store is not None and not self.store.in_forward and not torch.is_grad_enabled():
            self.store.residency.drop_spares()

    def align_model_ranks(self) -> None:
        self.batch.randomness.align(self._host_model)

    @contextmanager
    def communicating(self) -> Iterator[None]:
        """Inside, the model's ranks are known to be in step, and need no roll call."""
        self._set_inside(+1)
        try:
            yield
        finally:
            self._set_inside(-1)

    def _set_inside(self, change: int) -> None:
        self._communicating += change
        for tensor in self._tensor:
            tensor.inside_model = self._communicating > 0 or self.pipeline is not None
        if self.pipeline is not None:
            self.pipeline.in_step = self._communicating > 0

    def is_accumulating(self) -> bool:
        """Whether there are gradients that no step has used."""
        parameters = (p for optimizer in self.optimizers for p in optimizer.all_parameters())
        return self.awaits_step and any(p.grad is not None for p in parameters)

    def between_steps(self) -> None:
        if self.at_boundary:
            self.at_boundary = False
            self.on_step_boundary(self.step)

    def before_step(self, optimizer: ParallelOptimizer) -> bool:
        assert self.store is not None and self.reducer is not None
        groups = optimizer.optimizer.param_groups
        settings = [value for group in groups for value in group.values() if type(value) is float]
        codes = self.mesh.rollcall.meet("optimizer.step", [hash(tuple(settings))])
        if any(code != codes[0] for code in codes):
            raise IsotrainError(
                f"The optimizer's settings differ between ranks; here they are {settings}. Drive a "
                "scheduler with a global value, from engine.backward or engine.gather."
            )
        self.awaits_step = False
        self.reducer.flush()
        self.store.residency.reset()
        return self.policy.allows_step(optimizer.optimizer, optimizer.all_parameters())

    def after_step(self, optimizer: ParallelOptimizer) -> None:
        if optimizer is self.optimizers[0]:
            self.step += 1
        self.at_boundary, self.awaits_step = True, False
        self.mesh.edits += 1

    def global_closure(self, closure: Callable[[], Any]) -> Any:
        """Run an optimizer's closure, and return the global loss in place of this rank's."""
        losses: list[Tensor] = []
        self.closure_losses = losses
        try:
            own = closure()
        finally:
            self.closure_losses = None
        return sum(losses[1:], losses[0]) if losses else own

    def watch(self) -> None:
        watch(self.batch)
