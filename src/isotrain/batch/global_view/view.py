"""Where rows enter and leave the global view: at a loader, at a model, and in `engine.gather`."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isotrain import pytree
from isotrain.batch.formula import Partial, evaluate, formula_of
from isotrain.batch.global_view.redistribute import is_replicated
from isotrain.batch.global_view.routes import GlobalRoutes, Stepping, as_operation, has_stages
from isotrain.batch.loss import Loss
from isotrain.batch.mode import Args, Kwargs, current_routes, without_row_tracking
from isotrain.batch.routes import LocalRoutes
from isotrain.batch.rules.functions import by_row, row_arguments
from isotrain.batch.splitting import Loaded, most_parts
from isotrain.batch.states import REPLICATED, Positional, Shard, batch_of, set_state, state_of
from isotrain.batch.tracker import RowTracker
from isotrain.runtime.lines import user_site
from isotrain.sharding.batch import BatchShard
from isotrain.sharding.state import Stateful
from isotrain.sharding.wrapper import Function, full_tensor_of
from isotrain.torch_internals import (
    in_backward,
    intercept_custom_functions,
    own_buffers,
    without_modes,
)

Call = Callable[..., Any]
_open: set[object] = set()


class GlobalView:
    def __init__(self, tracker: RowTracker, local: LocalRoutes, step: Stepping) -> None:
        self.tracker, self.local, self._mesh = tracker, local, tracker.mesh
        self.routes = GlobalRoutes(tracker, step)
        self.propagator, self.rows = self.routes.propagator, self.routes.rows
        _open.add(token := object())
        intercept_custom_functions(_custom_function)
        _keep_metrics_whole()
        # Whether the latest batch has several samples, and no tensor that could be sharded.
        self._is_unsplit = False
        self.close = weakref.finalize(self, _close, token)

    @property
    def is_on(self) -> bool:
        """Whether the calling code sees the global batch."""
        return current_routes() is self.routes

    def loaded(self, loaded: Loaded) -> Any:
        """A loader's batch as the loop gets it."""
        rows, batch = loaded.rows, loaded.shard
        self._is_unsplit = batch.total == 1 < loaded.samples
        if not self.tracker.is_active or batch.total == 1:
            return rows
        tensors = pytree.tensors(rows)
        placements = loaded.placements or [(batch, 0)] * len(tensors)
        for tensor, placement in zip(tensors, placements, strict=True):
            set_state(tensor, placement and Shard(*placement))
        # Rows that a rank has loaded for itself come without the other ranks' strings.
        return self._with_all_objects(rows, batch) if loaded.placements is None else rows

    def _with_all_objects(self, rows: Any, batch: BatchShard) -> Any:
        def are_objects(value: Any) -> bool:
            return isinstance(value, list | tuple) and isinstance(next(iter(value), 0), str | bytes)

        leaves: list[Any] = []
        pytree.map_leaves(leaves.append, rows, are_objects)
        if not (found := [*filter(are_objects, leaves)]):
            return rows
        by_rank = self._mesh.host_data.gather_objects([] if batch.dummy else found)
        joined = (
            type(parts[0])(entry for part in parts for entry in part)
            for parts in zip(*filter(None, by_rank), strict=True)
        )
        return pytree.map_leaves(lambda x: next(joined) if are_objects(x) else x, rows, are_objects)

    def whole(self, nest: Any, only_rows: bool = False) -> Any:
        """The same values, in tensors that one rank can read alone."""

        def gathered(x: Tensor) -> Tensor:
            x = self.propagator.usable(x, state := state_of(x))
            if type(state) is not Shard:
                is_kept = (
                    only_rows or self._mesh.phase.in_micro_batch or isinstance(x, nn.Parameter)
                )
                return x if is_kept else full_tensor_of(x)
            return self.rows.gather(x, "gather").clone()

        with without_modes():
            tensors = pytree.tensors(nest)
            has_any = any(state_of(x) for x in tensors) if only_rows else bool(tensors)
            return pytree.map_tensors(gathered, nest) if has_any else nest

    def gather_buffers(self) -> None:
        """A buffer that was assigned a shard becomes whole, as checkpoints expect."""
        for _, module, key, buffer in [*self.tracker.buffers()]:
            if type(state_of(buffer)) is Shard and not self._mesh.phase.in_micro_batch:
                own_buffers(module)[key] = self.whole(buffer)

    def split(self, arguments: Any) -> Any:
        """With the replicated tensors that begin with the batch's length sharded again."""
        tensors = pytree.tensors(arguments)
        batch = batch_of(tensors)
        if self._mesh.phase.in_micro_batch:
            batch = self.tracker.batch
            arguments = pytree.map_tensors(self._usable, arguments)
        elif batch is None:
            first = next((x for x in tensors if x.ndim and is_replicated(x)), None)
            batch = None if first is None else self.rows.own_rows(len(first))
        return arguments if batch is None else self.rows.split(arguments, batch)

    def micro_batches(self, nest: Any) -> list[tuple[Any, BatchShard]]:
        """The batch as each micro-batch has it, which is with the global shapes."""
        nest = self.split(pytree.map_tensors(self._in_order, nest))
        batch = batch_of(pytree.tensors(nest))
        counts = self._mesh.rollcall.meet(
            "forward_backward", [most_parts(batch, batch.rows) if batch else 1]
        )
        if batch is None:
            if self._is_unsplit:
                self.tracker.warn_of_one_part()
            return [(nest, BatchShard(1, 0, 1))]
        count = min(self._mesh.layout.micro, *max(counts))

        def own(x: Tensor, part: BatchShard) -> Tensor:
            if type(shard := state_of(x)) is not Shard:
                return x
            is_alike = (shard.batch.total, shard.batch.counts) == (batch.total, batch.counts)
            return self.rows.narrowed(x, shard, part) if is_alike else self.rows.gather(x, "micro")

        parts = [part for _, part in batch.shards(count)]
        return [(pytree.map_tensors(functools.partial(own, part=p), nest), p) for p in parts]

    def _usable(self, x: Tensor) -> Tensor:
        return self.propagator.usable(x, state_of(x))

    def run_model(self, model: nn.Module, run: Call, args: Args, kwargs: Kwargs) -> Any:
        phase, layout = self._mesh.phase, self._mesh.layout
        _keep_metrics_whole()
        if not self.is_on:
            return run(*args, **kwargs)
        if not self.tracker.is_active:
            with without_row_tracking():
                return run(*args, **kwargs)
        if layout.pp > 1 or phase.in_micro_batch:
            return self.locally(run, args, kwargs)
        with without_modes():
            given = pytree.tensors((args, kwargs))
            for tensor in given:
                self._usable(tensor)
            if batch_of(given) is None:
                args, kwargs = self.split((args, kwargs))
            pairs = zip(given, pytree.tensors((args, kwargs)), strict=True)
            copies = [(x, own, self.rows.stamp(own)) for x, own in pairs if own is not x]
        before = self.propagator.parallel_calls
        output = run(*args, **kwargs)
        for x, own, stamp in copies:
            with without_modes():
                has_changed = self.rows.stamp(own) != stamp
            if has_changed:
                x.copy_(own)
        self.gather_buffers()
        if self.propagator.parallel_calls == before and not (phase.in_forward or in_backward()):
            self._warn_of_replication(model, (args, kwargs))
        return output

    def _warn_of_replication(self, model: nn.Module, arguments: Any) -> None:
        has_rows = batch_of(pytree.tensors(arguments)) or self._is_unsplit
        with without_modes():
            has_weights = any(p.ndim > 1 for p in model.parameters())
        if has_rows and has_weights and self.tracker.over_ranks and pytree.tensors(arguments):
            self.tracker.warn(
                f"replicated {type(model).__name__}",
                f"At {user_site()}, every rank ran {type(model).__name__} on the whole batch. The "
                "result is exact, but no faster than on one. Pass it tensors whose first dimension "
                "runs over samples that it keeps apart.",
            )

    def locally(self, run: Call, args: Args, kwargs: Kwargs) -> Any:
        """Run a module in the local view, where it cannot gather or has no need to."""
        propagator, phase, layout = self.tracker.propagator, self._mesh.phase, self._mesh.layout
        with without_modes():
            arguments = (args, kwargs)
            if (
                layout.pp > 1
                and layout.micro > 1
                and not (phase.in_micro_batch or phase.in_forward)
            ):
                arguments = pytree.map_tensors(self._in_order, arguments)
            args, kwargs = pytree.map_tensors(_marked, self._with_own_images(self.split(arguments)))
        leaves, before = pytree.leaves((args, kwargs)), propagator.evidence
        numbers = (x for x in leaves if isinstance(x, int | float | np.number))
        propagator.evidence = before._replace(constants=tuple(map(float, numbers)))
        try:
            with self.local.mode.alone():
                output = run(*args, **kwargs)
        finally:
            propagator.evidence = before
        with without_modes():
            return pytree.map_tensors(self._settled, output)

    def _with_own_images(self, arguments: Any) -> Any:
        """Such of the loader's tensors as have no rows are replaced by this shard's own."""
        batch = batch_of(pytree.tensors(arguments))
        if batch is None or not batch.collated or self._mesh.phase.in_forward:
            return arguments
        collated, own = batch.collated, batch.collated.replacing(batch)
        return pytree.map_tensors(
            lambda x: own(x) if x.ndim and is_replicated(x) and collated.knows(x) else x, arguments
        )

    def recomputing(self) -> AbstractContextManager[None]:
        """Around a backward pass, whose checkpoints must see what the forward pass saw."""
        if self._mesh.layout.pp > 1 or self._mesh.phase.in_micro_batch:
            return self.local.mode.alone()
        return nullcontext() if self.tracker.is_active else without_row_tracking()  # type: ignore[return-value]

    def _in_order(self, x: Tensor) -> Tensor:
        """Micro-batches are cut from tensors that have one entry for each row."""
        if type(shard := state_of(self._usable(x))) is not Shard:
            return x
        dim = 1 if shard.batch.documents else 0
        is_plain = (shard.dim, x.size(shard.dim), shard.mask) == (dim, shard.batch.rows, None)
        return x if is_plain else self.rows.gather(x, "micro")

    def _settled(self, x: Tensor) -> Tensor:
        """A result from the local view. A sum or a mean over rows gets its global value."""
        state = self.tracker.current_state(x)
        if isinstance(state, Positional):
            set_state(x, None)
        formula = formula_of(x) if isinstance(state, Partial) else None
        if formula is None or self._mesh.phase.in_micro_batch:
            return x
        totals = self.tracker.pooled(loss := Loss(formula))
        values = totals.values(loss)
        for key, term in loss.terms.items():
            if not term.total.requires_grad:
                continue
            total = full_tensor_of(term.total)
            if term.kind == "rows" and term.batch is not None:
                counts = torch.full((), not term.batch.dummy, device=total.device)
                total = self.rows.all_reduce(torch.where(counts, total, 0), "a sum")
                total = total if term.count is None else total / totals.entries[key][1]
            values[term] = total.to(term.dtype)
        return evaluate(formula, values)


@dataclass(frozen=True)
class WholeState:
    """A registered object, with the shards in its state gathered so that any layout can load it."""

    view: GlobalView
    item: Stateful

    def state_dict(self) -> Any:
        with self.view.routes.mode.alone():
            return self.view.whole(self.item.state_dict(), only_rows=True)

    def load_state_dict(self, state: Any) -> None:
        with self.view.routes.mode.alone():
            self.item.load_state_dict(state)


def _marked(x: Tensor) -> Tensor:
    """So that the local view does not take it for this rank's rows."""
    if is_replicated(x) and not isinstance(state_of(x), Partial):
        set_state(x := x.view_as(x), REPLICATED)
    return x


def _custom_function(kind: type, apply: Function, args: Args, kwargs: Kwargs) -> Any:
    routes = current_routes()
    if kind.__module__.startswith(("isotrain.", "torch.utils.checkpoint")):
        return apply(*args, **kwargs)
    if isinstance(routes, GlobalRoutes):
        return routes.custom_function(kind, apply, args, kwargs)
    places, is_torchs = row_arguments(kind, args), kind.__module__.startswith("torch.")
    # A model under `pp` or `micro`, which runs in the local view.
    if routes is not None and (places or has_stages(args)) and not is_torchs:
        with without_row_tracking():
            operation = as_operation(kind, apply, places)
            return routes.follow(operation, args, kwargs, rule=functools.partial(by_row, places))
    return apply(*args, **kwargs)


def _keep_metrics_whole() -> None:
    """torchmetrics adds its state up over the ranks, each of which has seen every row here."""
    metric = getattr(sys.modules.get("torchmetrics.metric"), "Metric", None)
    if metric is None or hasattr(sync := metric.sync, "__wrapped__"):
        return

    @functools.wraps(sync)
    def unless_global(*args: Any, **kwargs: Any) -> None:
        if not _open:
            sync(*args, **kwargs)

    metric.sync = unless_global


def _close(token: object) -> None:
    _open.discard(token)
    if not _open:
        intercept_custom_functions(None)
