"""Run backward passes: of one loss, or of micro-batches on a schedule."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from isotrain.batch import nests
from isotrain.batch.formula import is_scaled_term
from isotrain.batch.objective import Holder, Ledger, Loss, Seeds, Tally
from isotrain.batch.share import Share
from isotrain.errors import InputError, IsotrainError
from isotrain.parallel.apply import Parallelism
from isotrain.parallel.data.reducer import Reducer
from isotrain.parallel.pipeline.deferred import DeferredWeightGradients
from isotrain.parallel.pipeline.schedules import Action, programs_for
from isotrain.sharding.wrapper import Wrapper
from isotrain.torch_internals import without_modes

LossFunction = Callable[[Any], Tensor | tuple[Tensor, Tensor | float]]


class _Unstaged(Holder):
    def held(self, value: Tensor) -> Tensor:
        return super().held(value.whole() if isinstance(value, Wrapper) else value)

    def seeds(self, value: Tensor, gradient: Tensor) -> Seeds:
        return super().seeds(value.whole() if isinstance(value, Wrapper) else value, gradient)


def _holder(run: Parallelism) -> Holder:
    return run.pipeline or _Unstaged()


def _scaled(seeds: Seeds, reducer: Reducer) -> Seeds:
    scale = reducer.loss_scale
    return seeds if scale is None else [(root, (g * scale).to(g.dtype)) for root, g in seeds]


def _require_gradient(ledger: Ledger) -> None:
    # One rank's rows may reach no weight, but not every rank's.
    if not ledger.has_gradient:
        raise InputError(
            "The loss does not require a gradient. Compute it outside torch.no_grad(), from "
            "weights that are not frozen."
        )


def backward(
    run: Parallelism, loss: Tensor, weight: Tensor | float | None, sync: bool, **options: Any
) -> Tensor:
    if run.reducer is None:
        if not run.batch.loaded:
            run.between_steps()
        with run.policy.backward():
            loss.backward(**options)
        return loss.detach()
    if (gradient := options.pop("gradient", None)) is not None:
        loss = (loss * gradient).sum()
    if options.pop("create_graph", False):
        raise IsotrainError(
            "backward(create_graph=True) cannot follow gradients that are summed over ranks. For a "
            "gradient penalty, use torch.autograd.grad(..., create_graph=True) on the inputs."
        )
    inputs = options.pop("inputs", None) or ()
    retain_graph = bool(options.pop("retain_graph", False))
    if options:
        raise TypeError(f"backward() got an unexpected keyword argument {next(iter(options))!r}")

    reducer, holder = run.reducer, _holder(run)
    sync = sync or not reducer.can_hold_back
    with run.communicating():
        with without_modes():
            run.adopt_loose_parameters()
            read = run.batch.read_loss(loss, weight)
            ledger = Ledger([read.tally(holder, run.mesh.device)], run.mesh, run.batch.warn)
            _require_gradient(ledger)
            seeds, value = _scaled(ledger.seeds(read, holder), reducer), ledger.value([read])
        with reducer.accumulating():
            listed = [inputs] if isinstance(inputs, Tensor) else list(inputs)
            reducer.run(seeds, sync, retain_graph, listed)
            if sync:
                reducer.publish()
            else:
                reducer.hold_back()
        if run.pipeline is not None:
            run.pipeline.finish_step()
    return value.view(loss.shape)


def forward_backward(run: Parallelism, loss_fn: LossFunction, batch: Any, sync: bool) -> Tensor:
    layout = run.mesh.layout
    if layout.micro == 1:
        loss, weight = _split_result(loss_fn(batch))
        return backward(run, loss, weight, sync)
    with run.communicating():
        with without_modes():
            before = run.batch.buffer_versions()
        loss = _MicroBatches(run, loss_fn, batch).run()
    with without_modes():
        for name, _ in run.batch.buffer_versions().items() - before.items():
            run.batch.warn(
                "buffer in parts",
                f"The buffer {name!r} changes in each forward pass, so micro-batches change it "
                "more often than one process would. Use micro=1.",
            )
    return loss


def _split_result(result: Any) -> tuple[Tensor, Tensor | float | None]:
    return result if type(result) is tuple and len(result) == 2 else (result, None)


class _MicroBatches:
    """One step over several micro-batches.

    A part's gradient must be weighted by totals that later parts have yet to add to. If the loss is
    one sum or mean, the parts use a provisional total, and one factor corrects the gradient at the
    end. Any other loss needs a first round of forward passes to learn the totals.
    """

    def __init__(self, run: Parallelism, loss_fn: LossFunction, batch: Any) -> None:
        assert run.reducer is not None
        self._run, self._loss_fn, self._reducer = run, loss_fn, run.reducer
        self._mesh, self._batch, self._holder = run.mesh, run.batch, _holder(run)
        with without_modes():
            if not self._batch.loaded:
                run.between_steps()
            run.adopt_loose_parameters()
            self._parts = self._cut(batch)
            run.align_model_ranks()
            self._randomness = self._batch.randomness.snapshot(everything=True)
        self._provisional: Tensor | None = None

    def _cut(self, batch: Any) -> list[tuple[Any, Share]]:
        share = self._batch.share_of(batch)
        rows = nests.count_rows(batch)
        if rows is None:
            raise InputError("forward_backward found no tensor or list in the batch to divide.")
        share = share.with_rows(nests.tensors(batch), rows)
        most = max(row for (row,) in self._mesh.rollcall.meet("forward_backward", [rows]))
        count, parts = min(self._mesh.layout.micro, most), []
        for selection, part in (share.part(index, count) for index in range(count)):
            try:
                parts.append((nests.take_rows(batch, rows, selection), part))
            except nests.NotRowsError as error:
                raise InputError(
                    f"Cannot divide the batch into micro-batches: it holds {error}. Give every "
                    "array and list one entry for each row, and let loss_fn close over the rest."
                ) from None
        return parts

    @contextmanager
    def _working_on(self, part: int, stage: int | None) -> Iterator[None]:
        pipeline = self._run.pipeline
        with (
            self._batch.working_on(self._parts[part][1], in_parts=True),
            pipeline.running(stage) if pipeline else nullcontext(),
        ):
            yield

    def _forward(self, part: int, stage: int | None) -> tuple[Loss, Tally]:
        rows, share = self._parts[part]
        with self._working_on(part, stage):
            with without_modes():
                # Each part sees the draws of the one pass over the whole batch.
                self._batch.randomness.restore(self._randomness)
                self._batch.mark(rows, share, overwrite=True)
            result = self._loss_fn(rows)
            with without_modes():
                loss = self._batch.read_loss(*_split_result(result))
                return loss, loss.tally(self._holder, self._mesh.device)

    @contextmanager
    def _schedule(self, forward_only: bool = False) -> Iterator[tuple[Iterator[Action], Action]]:
        """This rank's actions, and the last of them."""
        programs = programs_for(self._mesh.layout, len(self._parts), forward_only)
        program = programs[self._mesh.coordinates()["pp"]]
        actions = [entry for entry in program if isinstance(entry, Action)]
        if self._run.pipeline is None:
            yield iter(actions), actions[-1]
        else:
            with closing(self._run.pipeline.wires.actions(program)) as exchanging:
                yield exchanging, actions[-1]

    def run(self) -> Tensor:
        pipeline = self._run.pipeline
        splits_backward = self._mesh.layout.schedule == "zero-bubble"
        with DeferredWeightGradients() if splits_backward else nullcontext() as deferred:
            # In a pipeline, a pass in which no stage computes shows the form of the loss.
            first: tuple[Loss, Tally] | None = self._forward(0, None if pipeline else 0)
            assert first is not None
            simple = is_scaled_term(first[0].formula)
            simple = all(row == [1] for row in self._mesh.rollcall.meet("the loss", [simple]))
            self._keys = first[0].outline.keys
            first = first if simple and pipeline is None else None
            ledger = None if simple else self._count_ahead()

            losses: dict[tuple[int, int], Loss] = {}
            tallies: list[Tally] = []
            weight_work: dict[tuple[int, int], Callable[[], Seeds]] = {}
            with self._reducer.accumulating(rescaled=simple), self._schedule() as (actions, last):
                for action in actions:
                    key = action.part, action.stage
                    if action.kind == "forward":
                        losses[key], tally = first or self._forward(*key)
                        tallies.append(tally)
                        first = None
                        continue
                    with self._working_on(*key):
                        with without_modes():
                            if action.kind == "weights":
                                seeds = weight_work.pop(key)()
                            else:
                                loss = losses.pop(key)
                                seeds = _scaled(self._seeds(loss, ledger), self._reducer)
                        self._reducer.run(seeds, last=action is last)
                    if deferred is not None and action.kind == "backward":
                        weight_work[key] = deferred.take()
                with without_modes():
                    ledger = ledger or Ledger(tallies, self._mesh, self._batch.warn)
                    _require_gradient(ledger)
                    self._reducer.publish(self._correction(ledger) if simple else None)
                    value = ledger.value([loss])
        if pipeline is not None:
            pipeline.finish_step()
        return value

    def _count_ahead(self) -> Ledger:
        # With gradients on, so that the formula is the same; each graph is dropped at once.
        with self._schedule(forward_only=True) as (actions, _):
            tallies = [self._forward(action.part, action.stage)[1] for action in actions]
        with without_modes():
            return Ledger(tallies, self._mesh, self._batch.warn)

    def _seeds(self, loss: Loss, ledger: Ledger | None) -> Seeds:
        if ledger is not None:
            return ledger.seeds(loss, self._holder)
        if loss.outline.keys != self._keys or not is_scaled_term(loss.formula):
            raise IsotrainError(
                "loss_fn returned a loss with other terms for a later micro-batch than for the "
                "first. Compute every term for every part; a mean over no rows is allowed."
            )
        (term,) = loss.terms.values()
        one = torch.ones((), dtype=torch.float64, device=self._mesh.device)
        if self._provisional is None:
            # The most that the parts could count: near enough to keep half precision in range.
            size = max(term.reduced[:1] or (1,)) if term.count is not None else 1
            sizes = self._mesh.rollcall.meet_data("the loss", [size])
            self._provisional = one * max(sum(size for (size,) in sizes) * len(self._parts), 1)
        share = one if term.count is None else 1 / self._provisional
        self._is_mean = term.count is not None
        return loss.seeds({term: one.to(term.dtype)}, {term: share}, self._holder)

    def _correction(self, ledger: Ledger) -> Tensor | None:
        if not self._is_mean or self._provisional is None:
            return None
        ((_, count),) = ledger.entries.values()
        return torch.where(count > 0, self._provisional / count, 0)
