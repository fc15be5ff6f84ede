"""One training step, from batch to update, in the order of this file.

    for batch in loader:             # 1. next_batch
        loss = loss_fn(model(batch)) # 2. forward
        engine.backward(loss)        # 3. backward, or forward_backward for micro-batches
        engine.clip_grad_norm_(...)  # 4. reduced_gradients
        optimizer.step()             # 5. update

`Step` alone moves the `Phase` on. The parts below it read the phase, and never call back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from isotrain import pytree
from isotrain.batch.global_view.view import GlobalView
from isotrain.batch.loss import LossOwner, Roots
from isotrain.batch.mode import remove_row_modes
from isotrain.batch.routes import LocalRoutes
from isotrain.batch.splitting import Loaded
from isotrain.batch.states import batch_of, with_state_of
from isotrain.batch.tracker import RowTracker
from isotrain.checkpoint import Checkpointer
from isotrain.errors import IsotrainError
from isotrain.observer import Observer
from isotrain.parallel.data.optimizer import ParallelOptimizer
from isotrain.parallel.data.reducer import Reducer
from isotrain.parallel.data.store import Store, is_plain
from isotrain.parallel.documents import Documents
from isotrain.parallel.intercept import Forward
from isotrain.parallel.micro_batches import LossFunction, MicroBatches, loss_and_weight
from isotrain.parallel.model import ParallelModel
from isotrain.parallel.pipeline.pipeline import Pipeline
from isotrain.precision.policy import Policy
from isotrain.rng.agreement import StreamAgreement
from isotrain.runtime.lines import user_site
from isotrain.runtime.rollcall import NEXT_BATCH
from isotrain.sharding.batch import BatchShard
from isotrain.sharding.wrapper import Function, Wrapper
from isotrain.torch_internals import backward_on_this_thread, in_backward, without_modes


class Step:
    """One plain process has no store and no reducer, and its calls go straight to PyTorch."""

    def __init__(
        self, tracker: RowTracker, policy: Policy, checkpointer: Checkpointer, observer: Observer
    ) -> None:
        self.tracker, self.policy, self.observer = tracker, policy, observer
        self.mesh, self.phase, layout = tracker.mesh, tracker.mesh.phase, tracker.mesh.layout
        self.store = Store(self.mesh) if policy.needs_store or not is_plain(layout) else None
        local = LocalRoutes(tracker, self.differentiate)
        self.view = None
        if tracker.view == "global":
            self.view = GlobalView(tracker, local, self)
        self._routes = self.view.routes if self.view else local if tracker.is_active else None
        on_leaf = self.view.routes.gradients.set_aside if self.view and tracker.is_active else None
        self.reducer = Reducer(self.store, tracker.warn, policy, on_leaf) if self.store else None
        if self.reducer is not None and not tracker.is_global:
            self.reducer.leaf_factor = self.mesh.data.size
        self.pipeline = Pipeline(tracker, self.store) if self.store and layout.pp > 1 else None
        self.models: list[ParallelModel] = []
        self.optimizers: list[ParallelOptimizer] = []
        self.checkpointer = checkpointer
        self._owner = self.pipeline or LossOwner()
        self._documents = Documents(tracker, self.view, self.pipeline)
        self._streams = StreamAgreement(self.mesh, tracker.randomness, tracker.warn)
        self._closure_losses: list[Tensor] | None = None

    def follow_rows(self) -> None:
        """Show this thread's operations to the row tracker, in place of an earlier Engine's."""
        if self._routes is not None:
            self._routes.mode.install()
        else:
            remove_row_modes()

    def close(self) -> None:
        if self._routes is not None:
            self._routes.mode.remove()
        if self.view is not None:
            self.view.close()
        self.models.clear()
        self.optimizers.clear()

    # 1. The batch.

    def between_steps(self) -> bool:
        """Before a batch is fetched: the place to save on SIGTERM. True if a step ends here."""
        self.tracker.reused.clear()
        if self.tracker.is_global and self.mesh.job.size > 1:
            if self.mesh.rollcall.is_steady and self.phase.latest is not None:
                self._streams.begin_step()
            else:
                self._streams.compare()
            self._streams.within_model(NEXT_BATCH, everything=True)
        return self._end_step()

    def _end_step(self) -> bool:
        if self.phase.latest != "update":
            self.checkpointer.in_pause()
            return False
        self.phase.latest = None
        self.checkpointer.at_step_boundary(self.phase.step)
        return True

    def next_batch(self, source: object, loaded: Loaded) -> Any:
        """This rank's shard of a loader's batch, on the device, with its row states."""
        self.observer.on_batch(loaded.rows, loaded.shard)
        rows = loaded.rows if self.view is None else self.view.loaded(loaded)
        rows = pytree.to_device(rows, self.mesh.device)
        if loaded.shard.collated:
            loaded.shard.collated.bind(rows, self.mesh.device)
        self.tracker.load(source, rows, loaded.shard)
        return rows

    def _begin_without_loader(self) -> None:
        if not self.tracker.loaded and self.phase.latest == "update":
            self._streams.begin_step()
            self._end_step()

    # 2. The forward pass. `apply.py` lists what runs around each block.

    def forward(self, model: ParallelModel, forward: Forward, args: Any, kwargs: Any) -> Any:
        if not (in_backward() or self.phase.in_forward):
            # This may be another thread, or another Engine may have been made since.
            self.follow_rows()
        run = functools.partial(self._forward, model, forward)
        if self.tracker.has_documents and (tokens := self._documents.tokens_in((args, kwargs))):
            return self._documents.run_model(model.module, run, args, kwargs, tokens)
        if self.view is None:
            return run(*args, **kwargs)
        return self.view.run_model(model.module, run, args, kwargs)

    def _forward(self, model: ParallelModel, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        tracker, phase = self.tracker, self.phase
        is_outermost = self.store is not None and not phase.in_forward
        with without_modes():
            kwargs = model.checked(kwargs)
            in_lockstep = is_outermost and self._enter_forward()
            batch = tracker.batch_in((args, kwargs)) if tracker.is_active else None
            has_rows = batch is not None and tracker.take_as_rows((args, kwargs), batch)
        run = functools.partial(self._run_model, model, forward)
        with self._lockstep(in_forward=True), tracker.working_on(batch):
            if self.pipeline is not None and is_outermost:
                output = self.pipeline.run_model(run, args, kwargs)
            else:
                output = run(*args, **kwargs)
            with without_modes():
                if in_lockstep and self.mesh.layout.model_ranks > 1:
                    output = pytree.map_tensors(_made_plain, output)
                if batch is not None and not has_rows:
                    tracker.take_as_results(output, batch)
        if self.store is not None and is_outermost and not torch.is_grad_enabled():
            self.store.unsharder.drop_spares()
        return output

    def _enter_forward(self) -> bool:
        """Returns whether all the ranks of a model replica run this pass together."""
        assert self.store is not None
        if torch.is_grad_enabled():
            self._begin_without_loader()
        self.store.refresh()
        if self.phase.scheduled:
            return False
        self._streams.within_model("the model's forward pass")
        return True

    def _run_model(
        self, model: ParallelModel, forward: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        with self.tracker.forked_randomness(model.module.training):
            return model.with_weights(forward, args, kwargs)

    def keep_edit(self, changed: Tensor) -> None:
        if self.store is not None:
            self.store.keep_edit(changed)

    @contextmanager
    def _lockstep(self, **fields: bool) -> Iterator[None]:
        try:
            with self.phase.during(in_lockstep=True, **fields):
                yield
        finally:
            for model in self.models:
                model.drop_shared_inputs()

    # 3. The backward pass.

    def backward(self, loss: Tensor, weight: Tensor | float | None, **options: Any) -> Tensor:
        """Add the gradient of the global batch's loss to the weights', and return that loss."""
        layout = self.mesh.layout
        if (layout.micro > 1 and layout.pp == 1) or layout.schedule not in (None, "gpipe"):
            key = f"schedule={layout.schedule}" if layout.pp > 1 else f"micro={layout.micro}"
            self.tracker.warn(
                "plain loop",
                f"{key} has no effect on engine.backward at {user_site()}, which gets a loss that "
                "is already computed. Use engine.forward_backward(loss_fn, batch).",
            )
        return self._backward(loss, weight, **options)

    def _backward(self, loss: Tensor, weight: Tensor | float | None, **options: Any) -> Tensor:
        if self.reducer is None:
            self._begin_without_loader()
            with self.policy.backward(), self.phase.during(in_backward_call=True):
                loss.backward(**options)
            return self._after_backward(loss.detach())
        loss, inputs, retain_graph = _backward_arguments(loss, **options)
        reducer = self.reducer
        syncs = self.phase.syncs_gradients or not reducer.can_skip_sync
        with self._lockstep(), self._in_backward():
            with without_modes():
                self.adopt_loose_parameters()
                loss = loss if self.view is None else self.view.whole(loss)
                read = self.tracker.read_loss(loss, weight)
                own, starts = read.totals(self._owner, self.mesh.device), read.starts(self._owner)
                values: list[Tensor] = []

            def pool() -> Roots:
                # The step's one meeting. Then a small all-reduce gives each term's global total,
                # and so its part in the loss.
                with self._comparing_streams(term.batch for term in read.terms.values()):
                    totals = self.tracker.pool([own])
                totals.require_gradient()
                values.append(totals.value([read]))
                return reducer.scaled(totals.roots(read, self._owner))

            with reducer.accumulating():
                with self.view.recomputing() if self.view else nullcontext():
                    reducer.run_after(pool, starts, syncs, retain_graph, inputs)
                reducer.set_grads() if syncs else reducer.skip_sync()
            if self.pipeline is not None:
                self.pipeline.finish_step()
        with without_modes():
            return self._after_backward(values[0].view(loss.shape))

    def forward_backward(self, loss_fn: LossFunction, rows: Any) -> Tensor:
        """Both passes for each micro-batch, in the order of the pipeline's schedule."""
        if self.mesh.layout.micro == 1 or self.reducer is None:
            return self._backward(*loss_and_weight(loss_fn(rows)))
        with self._lockstep(), self._in_backward(), self.tracker.in_micro_batches():
            with without_modes():
                self._begin_without_loader()
                self.adopt_loose_parameters()
                self._streams.within_model("forward_backward")
                with self._comparing_streams([batch_of(pytree.tensors(rows))]):
                    passes = MicroBatches(
                        self.tracker, self.reducer, self.pipeline, self.view, loss_fn, rows
                    )
            value = passes.run()
            if self.pipeline is not None:
                self.pipeline.finish_step()
        with without_modes():
            return self._after_backward(value)

    def _comparing_streams(
        self, batches: Iterable[BatchShard | None]
    ) -> AbstractContextManager[None]:
        if not self.tracker.over_ranks:
            return nullcontext()
        is_loaded = self.tracker.loaded or any(batch and batch.total for batch in batches)
        return self._streams.at_next_meeting(is_shared=bool(is_loaded))

    def _in_backward(self) -> AbstractContextManager[None]:
        if self.view is None:
            return nullcontext()
        self.view.gather_buffers()
        return self.view.routes.gradients.collecting_leaves(self.policy.loss_scale)

    def _after_backward(self, loss: Tensor) -> Tensor:
        self.phase.latest = "backward"
        self.phase.edits += 1
        if self._closure_losses is not None:
            self._closure_losses.append(loss)
        self.observer.on_loss(loss)
        return loss

    def differentiate(self, grad: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`torch.autograd.grad`, which may visit the blocks in any order."""
        if self.pipeline is not None:
            raise IsotrainError(
                f"torch.autograd.grad at {user_site()} cannot cross pipeline stages. Use a layout "
                "without pp."
            )
        with backward_on_this_thread():
            if self.store is None:
                return grad(*args, **kwargs)
            return self.store.differentiate(grad, args, kwargs)

    def adopt_loose_parameters(self) -> None:
        """Take in the parameters that are in an optimizer, and that no model has claimed."""
        if self.store is None or self.reducer is None:
            return
        if not any([optimizer.has_new_parameters() for optimizer in self.optimizers]):  # noqa: C419
            return
        everything = (p for optimizer in self.optimizers for p in optimizer.all_parameters())
        if loose := {id(p): p for p in everything if self.store.record_of(p) is None}:
            layout = self.mesh.layout
            if not self.models and (layout.zero == 3 or layout.model_ranks > 1):
                self.tracker.warn(
                    "no model",
                    f"At {user_site()} no model has been prepared, so the layout '{layout}' leaves "
                    "every weight whole. Pass the model to engine.prepare.",
                )
            self.mesh.rollcall.meet("backward")
            self.store.add_loose([*loose.values()], tuple(range(layout.pp)), self.pipeline)  # type: ignore[list-item]
            self.reducer.watch_new_parameters()
        self.store.shard_gradients(
            (p, o.shards) for o in self.optimizers for p in o.all_parameters()
        )

    # 4. Clipping, and whatever else reads or changes the gradients.

    @contextmanager
    def reduced_gradients(self, call: str, parameters: Sequence[Tensor] = ()) -> Iterator[None]:
        with without_modes(), torch.no_grad():
            problem = f"The ranks passed different parameters to {call} at {user_site()}."
            self.mesh.rollcall.check(call, len(parameters), problem)
            if self.reducer is not None:
                self.reducer.flush()
            self.phase.edits += 1
            yield

    # 5. The update.

    def update(
        self, optimizer: ParallelOptimizer, closure: Callable[[], Any] | None, **kwargs: Any
    ) -> Any:
        """What a prepared optimizer's `step` does."""
        self.observer.before_update(optimizer.optimizer)
        evaluate = functools.partial(self._evaluate, optimizer, closure)
        if closure is not None and (self.store is None or optimizer.calls_closure()):
            loss = optimizer.own_step(evaluate, **kwargs)
            self.after_update(optimizer)
        else:
            loss = evaluate()
            if self.store is None:
                loss = optimizer.own_step(**kwargs)
                self.after_update(optimizer)
            else:
                self._update_shards(optimizer, **kwargs)
        self.observer.after_update(optimizer.optimizer)
        return loss

    def _evaluate(self, optimizer: ParallelOptimizer, closure: Callable[[], Any] | None) -> Any:
        """Run any closure, and return the global loss in place of this rank's."""
        own, losses = None, list[Tensor]()
        if closure is not None:
            self._closure_losses = losses
            try:
                with torch.enable_grad():
                    own = closure()
            finally:
                self._closure_losses = None
        self.observer.on_gradients(optimizer.all_parameters())
        return sum(losses[1:], losses[0]) if losses and self.store else own

    @torch.no_grad()
    def _update_shards(self, optimizer: ParallelOptimizer, **kwargs: Any) -> None:
        assert self.store is not None and self.reducer is not None
        with without_modes():
            optimizer.check_settings()
            self.phase.latest = None
            self.reducer.flush()
            if optimizer is self.optimizers[0]:
                self.mesh.rollcall.end_step()
            self.store.unsharder.reset()
            turn = self.optimizers.index(optimizer), len(self.optimizers)
            if not self.policy.allows_step(optimizer.all_parameters(), *turn):
                optimizer.skip()
                return
            # Each rank steps its shard, and all-gathers the new weights unless zero=3.
            optimizer.step_shards(**kwargs)
        self.after_update(optimizer)

    def after_update(self, optimizer: ParallelOptimizer) -> None:
        self.phase.step += optimizer is self.optimizers[0]
        self.phase.latest = "update"
        self.tracker.reused.clear()
        self.phase.edits += 1
        self.checkpointer.after_update(optimizer is self.optimizers[0])


def _backward_arguments(
    loss: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> tuple[Tensor, list[Tensor], bool]:
    if create_graph:
        raise IsotrainError(
            "backward(create_graph=True) cannot follow gradients that are summed over ranks. For a "
            "gradient penalty, use torch.autograd.grad(..., create_graph=True) on the inputs."
        )
    listed = [inputs] if isinstance(inputs, Tensor) else list(inputs or ())
    return loss if gradient is None else (loss * gradient).sum(), listed, bool(retain_graph)


def _made_plain(tensor: Tensor) -> Tensor:
    """Losses and results without a gradient become plain. The rest stay where they are."""
    if not isinstance(tensor, Wrapper) or (tensor.ndim and tensor.requires_grad):
        return tensor
    return with_state_of(tensor, tensor.full_tensor())
