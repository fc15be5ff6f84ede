"""Random draws while rows are followed: each row gets numbers of its own, and the rest agree."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isotrain.batch.mode import Args, Kwargs
from isotrain.batch.propagation import outputs_of
from isotrain.batch.states import (
    DRAWN,
    REPLICATED,
    Replicated,
    Shard,
    batch_of,
    state_of,
    with_state_of,
)
from isotrain.batch.tracker import RowTracker
from isotrain.pytree import tensors_in
from isotrain.rng import operations
from isotrain.rng.agreement import Rejoining
from isotrain.runtime.lines import user_site
from isotrain.sharding.wrapper import Function, operation_name
from isotrain.torch_internals import in_backward

# From torch 2.13, it runs a composite function with the mode on for the operations inside it.
_REDISPATCH = getattr(torch.overrides, "redispatch_function", None)


class Draws:
    def __init__(self, tracker: RowTracker, mode: TorchFunctionMode) -> None:
        self._tracker, self._mode, self._follow = tracker, mode, tracker.propagator.follow
        self._phase, self._randomness = tracker.mesh.phase, tracker.randomness
        splits = tracker.over_ranks and tracker.view == "local"
        self._rejoining = Rejoining(tracker.mesh, tracker.randomness) if splits else None

    def draw(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        tracker, is_exact = self._tracker, self._randomness.exact
        is_idle = operations.is_idle(func, args, kwargs)
        if self._phase.dry_run and operation_name(func) in operations.MASKS:
            if is_exact and not is_idle:
                tracker.effects.add("overrides")
            # So that two runs can be compared, whatever order their rows are in.
            return self._follow(func, args, kwargs, lambda x, *_, **__: x.clone())
        # A layer with a generator of its own may have to repeat the draw as it is.
        is_own = kwargs.get("generator") is not None and (in_backward() or self._randomness.in_pass)
        if is_idle or is_own or not tracker.forks_randomness:
            return self._follow(func, args, kwargs)
        operands = tensors_in((*args, *kwargs.values()))
        has_rows, batch = batch_of(operands) is not None, batch_of(operands) or tracker.batch
        draw = operations.RandomOperation(func, args, kwargs, has_rows)
        if not (has_rows or self._phase.in_forward or self._phase.in_micro_batch) and draw.shape:
            batch = tracker.reused.get(draw.shape[0], batch)
        state = None if draw.source is None else state_of(draw.source)
        dim, segments = draw.row_dimension(batch, has_rows), 1
        if isinstance(state, Shard) and not draw.chooses:
            dim, segments = state.dim, len(state.all_segments())
        elif not has_rows and any(isinstance(state_of(x), Replicated) for x in operands):
            dim = None
        if is_exact or dim is None or draw.row_dimension(batch, False) is None:
            tracker.effects.add("overrides")

        if self._rejoining and not (self._randomness.in_pass or self._phase.in_lockstep):
            if dim is None:
                self._rejoining.before_shared_draw()
            self._rejoining.has_sampled |= has_rows and draw.name == "multinomial"

        def run(*_: Any, **__: Any) -> Any:
            return draw.run(self._randomness, batch, dim, segments)

        result = self._follow(func, args, kwargs, func if self._phase.dry_run else run)
        if not has_rows and batch is not None and batch.total is not None:
            for output in outputs_of(draw.name, args, result):
                if dim is None:
                    tracker.propagator.assign(output, REPLICATED if state is REPLICATED else DRAWN)
                elif draw.name not in operations.MASKS:
                    tracker.propagator.assign(output, Shard(batch, dim))
        return result

    def attention(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        rate = args[4] if len(args) > 4 else kwargs.get("dropout_p")
        if rate and self._randomness.exact:
            query = args[0] if args else kwargs["query"]
            if getattr(batch_of([query]), "packed", False):
                self._warn_of("attention on a padding-free batch", "Pad the batch instead.")

            def dropout(weights: Tensor, rate: float) -> Any:
                return self.draw(F.dropout, (with_state_of(query, weights), rate, True), {})

            run = functools.partial(operations.attention_with_dropout, dropout)
            return self._follow(func, args, kwargs, run)
        if rate and self._phase.dry_run and len(args) > 4:
            args = (*args[:4], 0.0, *args[5:])
        elif rate and self._phase.dry_run:
            kwargs = {**kwargs, "dropout_p": 0.0}
        return self._follow(func, args, kwargs)

    def composite(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """A function with dropout inside it, such as `multi_head_attention_forward`."""
        if not self._randomness.exact:
            return self._follow(func, args, kwargs)
        if _REDISPATCH is not None:
            return self._follow(func, args, kwargs, self.looking_inside(func))
        if operations.has_dropout_inside(func, args, kwargs):
            self._warn_of(func.__name__, "Use torch 2.13 or later.")
        return self._follow(func, args, kwargs)

    def looking_inside(self, func: Function) -> Function:
        def run(*args: Any, **kwargs: Any) -> Any:
            assert _REDISPATCH is not None
            with self._mode:
                return _REDISPATCH(func, (), args, kwargs)

        return run if self._randomness.exact and _REDISPATCH is not None else func

    def recurrent(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        rate = next((arg for arg in args if isinstance(arg, float)), 0)
        if rate and self._randomness.exact and torch.is_grad_enabled():
            remedy = "Stack single layers with nn.Dropout between them."
            self._warn_of("the recurrent layer", remedy)
        return self._follow(func, args, kwargs)

    def _warn_of(self, layer: str, remedy: str) -> None:
        self._tracker.warn(
            f"dropout in {layer}",
            f"exact_random cannot reach the dropout inside {layer} at {user_site()}, so it differs "
            f"between layouts. {remedy}",
        )
