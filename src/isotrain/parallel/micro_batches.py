"""Gradient accumulation over micro-batches, in the order of a pipeline schedule."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from isotrain.batch import splitting
from isotrain.batch.formula import is_scaled_term
from isotrain.batch.global_view.view import GlobalView
from isotrain.batch.loss import GlobalTotals, LocalTotals, Loss, LossOwner, Roots
from isotrain.batch.tracker import RowTracker
from isotrain.errors import InputError, IsotrainError
from isotrain.parallel.data.reducer import Reducer
from isotrain.parallel.pipeline.deferred import DeferredWeightGradients
from isotrain.parallel.pipeline.pipeline import Pipeline
from isotrain.parallel.pipeline.schedules import Action, programs_for
from isotrain.sharding.batch import BatchShard
from isotrain.torch_internals import without_modes

LossFunction = Callable[[Any], Tensor | tuple[Tensor, Tensor | float]]


def loss_and_weight(result: Any) -> tuple[Tensor, Tensor | float | None]:
    return result if type(result) is tuple and len(result) == 2 else (result, None)


class MicroBatches:
    """One call of `forward_backward`.

    A micro-batch's gradient must be weighted by totals that later ones have yet to add to. If the
    loss is one sum or mean, they use a provisional total, and one factor corrects the gradient at
    the end. Any other loss needs a first round of forward passes to learn the totals.
    """

    def __init__(
        self,
        tracker: RowTracker,
        reducer: Reducer,
        pipeline: Pipeline | None,
        view: GlobalView | None,
        loss_fn: LossFunction,
        rows: Any,
    ) -> None:
        self._tracker, self._reducer, self._pipeline = tracker, reducer, pipeline
        self._mesh, self._loss_fn, self._owner = tracker.mesh, loss_fn, pipeline or LossOwner()
        self._view = view
        self._parts = self._local_parts(rows) if view is None else view.micro_batches(rows)
        self._randomness = tracker.randomness.snapshot(everything=True)
        # What a mean is divided by until its count is known.
        self._provisional: Tensor | None = None

    def _local_parts(self, rows: Any) -> list[tuple[Any, BatchShard]]:
        batch, count = self._tracker.batch_in(rows), splitting.count_rows(rows)
        if count is None:
            raise InputError("forward_backward found no tensor or list in the batch to divide.")
        counts = self._mesh.rollcall.meet("forward_backward", [splitting.most_parts(batch, count)])
        wanted = min(self._mesh.layout.micro, *max(counts))
        try:
            parts = splitting.micro_batches(rows, batch, count, wanted)
        except splitting.NotRowsError as error:
            raise InputError(
                f"Cannot divide the batch into micro-batches: it holds {error}. Give every "
                "array and list one entry for each row, and let loss_fn close over the rest."
            ) from None
        if len(parts) < wanted or (wanted == 1 < batch.rows and not batch.documents):
            self._tracker.warn_of_one_part()
        return parts

    def run(self) -> Tensor:
        """Returns the global loss."""
        reducer, pipeline = self._reducer, self._pipeline
        splits_backward = self._mesh.layout.schedule == "zero-bubble"
        with DeferredWeightGradients() if splits_backward else nullcontext() as deferred:
            # In a pipeline, a pass in which no stage computes shows the form of the loss.
            loss, own = self._forward(0, None if pipeline else 0)
            keys, simple = loss.structure.keys, is_scaled_term(loss.formula)
            simple = all(row == [1] for row in self._mesh.rollcall.meet("the loss", [simple]))
            first = (loss, own) if simple and pipeline is None else None
            del loss
            totals = None if simple else self._count_ahead()

            losses: dict[tuple[int, int], Loss] = {}
            counted: list[LocalTotals] = []
            weight_work: dict[tuple[int, int], Callable[[], Roots]] = {}
            with reducer.accumulating(rescaled=simple), self._schedule() as (actions, last):
                for action in actions:
                    key = action.micro_batch, action.stage
                    if action.kind == "forward":
                        (losses[key], own), first = first or self._forward(*key), None
                        counted.append(own)
                        continue
                    with self._working_on(*key):
                        with without_modes():
                            if action.kind == "weights":
                                roots = weight_work.pop(key)()
                            elif totals is not None:
                                roots = reducer.scaled(
                                    totals.roots(loss := losses.pop(key), self._owner)
                                )
                            else:
                                roots = reducer.scaled(
                                    self._provisional_roots(loss := losses.pop(key), keys)
                                )
                        with self._view.recomputing() if self._view else nullcontext():
                            reducer.run(roots, last=action is last)
                    if deferred is not None and action.kind == "backward":
                        weight_work[key] = deferred.take()
                with without_modes():
                    totals = totals or self._tracker.pool(counted)
                    totals.require_gradient()
                    reducer.set_grads(self._correction(totals))
                    return totals.value([loss])

    @contextmanager
    def _schedule(self, forward_only: bool = False) -> Iterator[tuple[Iterator[Action], Action]]:
        """This rank's actions, and the last of them."""
        programs = programs_for(self._mesh.layout, len(self._parts), forward_only)
        program = programs[self._mesh.coordinates()["pp"]]
        actions = [entry for entry in program if isinstance(entry, Action)]
        if self._pipeline is None:
            yield iter(actions), actions[-1]
        else:
            with closing(self._pipeline.p2p.actions(program)) as exchanging:
                yield exchanging, actions[-1]

    @contextmanager
    def _working_on(self, part: int, stage: int | None) -> Iterator[None]:
        with (
            self._tracker.working_on(self._parts[part][1], is_micro_batch=True),
            self._pipeline.running(stage) if self._pipeline else nullcontext(),
        ):
            yield

    def _forward(self, part: int, stage: int | None) -> tuple[Loss, LocalTotals]:
        with self._working_on(part, stage):
            with without_modes():
                # Each micro-batch sees the draws of the one pass over the whole batch.
                self._tracker.randomness.restore(self._randomness)
            result = self._loss_fn(self._parts[part][0])
            with without_modes():
                loss = self._tracker.read_loss(*loss_and_weight(result))
                return loss, loss.totals(self._owner, self._mesh.device)

    def _count_ahead(self) -> GlobalTotals:
        # With gradients on, so that the formula is the same; each graph is dropped at once.
        with self._schedule(forward_only=True) as (actions, _):
            counted = [self._forward(action.micro_batch, action.stage)[1] for action in actions]
        with without_modes():
            return self._tracker.pool(counted)

    def _provisional_roots(self, loss: Loss, keys: object) -> Roots:
        if loss.structure.keys != keys or not is_scaled_term(loss.formula):
            raise IsotrainError(
                "loss_fn returned a loss with other terms for a later micro-batch than for the "
                "first. Compute every term for every part; a mean over no rows is allowed."
            )
        (term,) = loss.terms.values()
        factor = one = torch.ones((), dtype=torch.float64, device=self._mesh.device)
        if term.count is not None:
            if self._provisional is None:
                # The most that all could count: near enough to keep half precision in range.
                sizes = self._mesh.rollcall.meet_data("the loss", [*term.reduced[:1]] or [1])
                self._provisional = one * max(sum(size for (size,) in sizes) * len(self._parts), 1)
            factor = 1 / self._provisional
        return loss.roots({term: one.to(term.dtype)}, {term: factor}, self._owner)

    def _correction(self, totals: GlobalTotals) -> Tensor | None:
        if self._provisional is None:
            return None
        ((_, count),) = totals.entries.values()
        return torch.where(count > 0, self._provisional / count, 0)
