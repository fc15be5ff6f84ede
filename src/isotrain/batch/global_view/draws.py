"""Random draws in the global view. Outside a model, they are the reference's own numbers."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from isotrain.batch.draws import Draws
from isotrain.batch.global_view.propagation import GlobalPropagator
from isotrain.batch.mode import Args, Kwargs
from isotrain.batch.rules import Rule
from isotrain.batch.states import Shard, state_of
from isotrain.batch.tracker import RowTracker
from isotrain.pytree import tensors_in
from isotrain.rng import operations
from isotrain.sharding.batch import BatchShard
from isotrain.sharding.wrapper import Function


class GlobalDraws(Draws):
    def __init__(
        self, tracker: RowTracker, mode: TorchFunctionMode, propagator: GlobalPropagator
    ) -> None:
        super().__init__(tracker, mode)
        self._propagator, self._rows = propagator, propagator.rows
        self._follow = self._with_dropout_inside

    def draw(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        follow = self._propagator.follow
        if operations.is_idle(func, args, kwargs):
            return follow(func, args, kwargs)
        if self._randomness.in_pass and kwargs.get("generator") is None:
            return follow(func, args, kwargs, functools.partial(self._in_model, func))
        draw = operations.RandomOperation(func, args, kwargs, True)
        if draw.source is None or not (draw.ignores_values or draw.has_fixed_cost):
            return follow(func, args, kwargs, rule=lambda _: None)
        return follow(func, args, kwargs, functools.partial(self._in_loop, func))

    def _in_loop(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        if (found := _first_shard(args, kwargs)) is None:
            return func(*args, **kwargs)
        (x, shard), draw = found, operations.RandomOperation(func, args, kwargs, True)
        if draw.ignores_values:
            whole = draw.resized(shard.dim, self._rows.length(x, shard))
            return draw.applied(self._rows.cut(whole, shard, x).clone())
        is_plain = (shard.dim, x.size(0), shard.mask) == (0, shard.batch.rows, None)
        if is_plain and x is draw.source and (drawn := draw.as_reference(shard.batch)) is not None:
            return drawn
        drawn = self._propagator.on_whole(func, args, kwargs, func)
        return drawn if drawn is x else self._rows.cut(drawn, shard, x)

    def _in_model(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        randomness, found = self._randomness, _first_shard(args, kwargs)
        draw = operations.RandomOperation(func, args, kwargs, found is not None)
        if found is not None:
            shard = found[1]
            return draw.run(randomness, shard.batch, shard.dim, len(shard.all_segments()))
        total = getattr(self._tracker.batch, "total", None) or 1
        dim = draw.row_dimension(whole := BatchShard(total, 0, total), False)
        if dim is None or not randomness.exact:
            return randomness.draw_once(draw.whole)
        # Row by row, as in the layouts that run the model on micro-batches.
        with randomness.from_first_row():
            return draw.run(randomness, whole, dim, 1)

    def _with_dropout_inside(
        self,
        func: Function,
        args: Args,
        kwargs: Kwargs,
        run: Function | None = None,
        rule: Rule | None = None,
    ) -> Any:
        def forked(*args: Any, **kwargs: Any) -> Any:
            if (found := _first_shard(args, kwargs)) is not None:
                with self._randomness.for_rows(found[1].batch):
                    return func(*args, **kwargs)
            if self._randomness.in_pass:
                return self._randomness.draw_once(lambda: func(*args, **kwargs))
            return func(*args, **kwargs)

        draws = run is None and operations.has_dropout_inside(func, args, kwargs)
        return self._propagator.follow(func, args, kwargs, forked if draws else run, rule)


def _first_shard(args: Args, kwargs: Kwargs) -> tuple[Tensor, Shard] | None:
    operands = tensors_in((*args, *kwargs.values()))
    return next(((x, state) for x in operands if isinstance(state := state_of(x), Shard)), None)
