"""How each torch function is run while rows are followed.

No value changes, except to give BatchNorm and random draws their meaning over the global batch.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.batch import batch_norm, partial
from isotrain.batch.collectives import sum_over_ranks
from isotrain.batch.draws import Draws
from isotrain.batch.formula import Partial, attach, formula_of, is_plain_sum, terms_of
from isotrain.batch.mode import Args, Kwargs, Route, Routes, RowMode
from isotrain.batch.rules import Call, Signature
from isotrain.batch.rules.shapes import chosen
from isotrain.batch.rules.signature import pointwise
from isotrain.batch.states import (
    REPLICATED,
    Cause,
    Positional,
    Replicated,
    Shard,
    Unknown,
    batch_of,
    is_untraced,
    merged,
    set_state,
    state_of,
    with_state_of,
)
from isotrain.batch.tracker import RowTracker
from isotrain.batch.writes import note_alias
from isotrain.errors import IsotrainError
from isotrain.nn.functional import batch_counts
from isotrain.pytree import tensors_in
from isotrain.rng import operations
from isotrain.runtime.lines import user_site
from isotrain.sharding.batch import BatchShard
from isotrain.sharding.wrapper import (
    OWN,
    Function,
    Wrapper,
    arguments_of,
    on_plain_tensors,
    operation_name,
)

READS = frozenset("tolist numpy array repr format as_int as_float as_index reduce_ex".split())  # noqa: SIM905
_UNFOLLOWED = frozenset(
    ["backward", "register_hook", "retain_grad", "data_ptr", "untyped_storage", "is_pinned"]
)
RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_REMEMBERED_COUNTS = 8
_UNIFORM = Positional(frozenset())


class LocalRoutes(Routes):
    """The local view, in which the loop sees this rank's rows."""

    def __init__(self, tracker: RowTracker, differentiate: Route) -> None:
        """`differentiate` runs `torch.autograd.grad` as the layout needs."""
        super().__init__()
        self._tracker, self._differentiate = tracker, differentiate
        self._rows, self._phase = tracker.propagator, tracker.mesh.phase
        self.follow = tracker.propagator.follow
        # A compiled graph would draw other numbers than `exact_random` asks for.
        names = [*operations.RANDOM, "scaled_dot_product_attention"] * tracker.randomness.exact
        self.mode = RowMode(self, names)
        self._draws = Draws(tracker, self.mode)

    def route_for(self, func: Function, name: str) -> Route | None:
        by_function: dict[Function, Route] = {
            F.batch_norm: self._batch_norm,
            F.instance_norm: self._instance_norm,
            F.scaled_dot_product_attention: self._draws.attention,
            F.multi_head_attention_forward: self._draws.composite,
            batch_counts: self._batch_counts,
            torch.autograd.grad: self._autograd,
        }
        by_name: dict[str, Route | None] = {
            **dict.fromkeys(OWN | _UNFOLLOWED),
            **dict.fromkeys(READS, self._read),
            **dict.fromkeys(("shape", "size", "len", "numel", "nelement"), self._size),
            **dict.fromkeys(("arange", "linspace", "logspace", "eye"), self._positions),
            **dict.fromkeys(("ones", "full", "new_ones", "new_full"), self._filled),
            **dict.fromkeys(("tril", "triu", "cumsum"), self._positions),
            **dict.fromkeys(("nonzero", "argwhere", "where"), self._nonzero),
            **dict.fromkeys(("data", "detach"), self._alias),
            **dict.fromkeys(operations.RANDOM, self._draws.draw),
            **dict.fromkeys(RECURRENT, self._draws.recurrent),
            "new_tensor": self._new_tensor,
            "item": self._item,
            "as_bool": self._branch,
            "grad": self._gradient,
            "set_data_": self._set_data,
        }
        if func in by_function or name in by_name:
            return by_function.get(func) or by_name[name]
        return None if name.startswith("new_") else self.follow

    def after_compiled(self, args: Args) -> None:
        # States do not pass through a compiled graph, so what comes out of one is taken as rows.
        source = next((arg for arg in args if isinstance(arg, Tensor)), None)
        is_bare = source is not None and source.ndim and state_of(source) is None
        if source is not None and is_bare and not self._tracker.is_weight_shaped(source):
            set_state(source, Unknown(self._tracker.batch or BatchShard(1)))

    # What the loop reads.

    def _size(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if isinstance(state := state_of(args[0]), Shard):
            self._rows.knows_sizes = True
            length = args[0].size(state.dim)
            if self._phase.in_forward:
                self._rows.evidence = self._rows.evidence._replace(length=length)
            elif not (state.batch.packed or state.mask):
                self._rows.row_counts[length] = state.batch
                if state.batch.total and state.batch not in self._tracker.loaded.values():
                    self._tracker.reused[length] = state.batch
        return func(*args, **kwargs)

    def _read(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        self._tracker.effects.add("reads")
        return func(*args, **kwargs)

    def _item(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        value, evidence = self._read(func, args, kwargs), self._rows.evidence
        if (formula := formula_of(args[0])) is not None and is_plain_sum(formula):
            counts = (value, *evidence.counts)[:_REMEMBERED_COUNTS]
            self._rows.evidence = evidence._replace(counts=counts)
        return value

    def _branch(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        taken = self._read(func, args, kwargs)
        if torch.is_grad_enabled() and isinstance(state_of(args[0]), Shard | Unknown | Partial):
            self._rows.branches.note(taken)
        return taken

    # Where tensors come from.

    def _new_tensor(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """Its first argument gives only a type."""
        return self.follow(torch.tensor, args[1:], kwargs, lambda *_, **__: func(*args, **kwargs))

    def _filled(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        # The tensor in `x.new_ones(...)` gives only a type.
        given = args[operation_name(func).startswith("new_") :]
        result = self.follow(func, given, kwargs, lambda *_, **__: func(*args, **kwargs))
        if state_of(result) is None and (state := self._with_sizes(result, _UNIFORM)).sized:
            set_state(result, state)
        return result

    def _positions(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        result, name = self.follow(func, args, kwargs), operation_name(func)
        if not is_untraced(result) or result.requires_grad:
            return result
        along = args[1] if len(args) > 1 else kwargs.get("dim", -1)
        dims = [along] if name == "cumsum" else [-2, -1]
        start_and_step = [x for x in args if not isinstance(x, Tensor)][::2]
        from_zero = (len(args) == 1 or start_and_step in ([0], [0, 1])) and "step" not in kwargs
        positive = frozenset(dim % result.ndim for dim in dims if result.ndim)
        state = Positional(positive, counts=name == "arange" and from_zero)
        set_state(result, self._with_sizes(result, state))
        return result

    def _with_sizes(self, new: Tensor, state: Positional) -> Positional:
        # A model is written for any batch, so only a loop is suspected of counting its rows.
        counts = {} if self._phase.in_forward else self._rows.row_counts
        sized = frozenset(dim for dim, size in enumerate(new.shape) if size in counts)
        return replace(state, sized=sized, batch=counts[new.size(min(sized))]) if sized else state

    def _nonzero(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """The positions that a mask chooses are good for indexing these same rows."""
        state = state_of(args[0]) if args else None
        is_listing = operation_name(func) != "where" or len(args) + len(kwargs) == 1
        if not is_listing or not isinstance(state, Shard) or state.dim:
            return self.follow(func, args, kwargs)
        result, picked = func(*args, **kwargs), chosen(state, 0, args[0])
        if isinstance(result, Tensor) and args[0].ndim > 1:
            return self.follow(func, args, kwargs, lambda *_, **__: result)
        selection, among = replace(state, mask=picked.mask), (len(args[0]), state.mask)
        positions = Positional(frozenset({0}), True, selection, among=among)
        for number, output in enumerate(tensors_in([result])):
            self._rows.assign(output, picked if number else positions)
        return result

    def _alias(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        note_alias(result := self.follow(func, args, kwargs), args[0] if args else kwargs["input"])
        return result

    def _set_data(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        def of_value(call: Call) -> Signature:
            return pointwise(replace(call, args=args[1:]))

        return self.follow(func, args, kwargs, rule=of_value)

    def _gradient(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """Reads `x.grad`, or with a second argument assigns it."""
        result, is_weight = func(*args, **kwargs), isinstance(args[0], nn.Parameter)
        assigned = [state_of(x) for x in tensors_in(args[1:])]
        if result is not None and is_weight:
            note_alias(result, args[0])
        elif result is not None and isinstance(state_of(args[0]), Shard | Unknown):
            with_state_of(args[0], result)
        elif is_weight and any(isinstance(s, Shard | Unknown | Partial) for s in assigned):
            self._rows.writes.warn_of_weight()
        return result

    # Layers that look at the whole batch.

    def _batch_norm(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        given = arguments_of(func, args, kwargs)
        x, mean, var, weight, bias, training, momentum, eps = given.values()
        tracker, state = self._tracker, state_of(x)
        if not training:
            return self.follow(func, args, kwargs)
        tracker.effects.add("overrides")
        if self._phase.in_micro_batch:
            raise IsotrainError(
                f"{tracker.module_holding(mean, weight)} needs the statistics of the whole batch, "
                "which a micro-batch does not have. Use micro=1, or put the layer in eval mode."
            )
        batch = batch_of([x]) or tracker.batch

        def normalize(x: Tensor, mean: Any, var: Any, weight: Any, bias: Any) -> Tensor:
            if self._phase.dry_run:
                return x * (1 if weight is None else weight.sum().to(x.dtype))
            is_dummy = batch is not None and batch.dummy
            return batch_norm.batch_norm(
                x, mean, var, weight, bias, momentum, eps, tracker.mesh, is_dummy
            )

        def run(*_: Any, **__: Any) -> Any:
            if self._phase.dry_run or (tracker.over_ranks and not isinstance(state, Replicated)):
                return on_plain_tensors(normalize, x, mean, var, weight, bias)
            return func(*args, **kwargs)

        return self.follow(func, (x,), {}, run, lambda _: batch_norm.signature(x))

    def _instance_norm(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        running = kwargs.get("running_mean")
        if running is not None and kwargs.get("use_input_stats", True):
            self._rows.assign(running, Unknown(self._tracker.batch or BatchShard(1)))
        return self.follow(func, args, kwargs)

    def _batch_counts(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        tracker, counts = self._tracker, args[0]
        tracker.effects.add("overrides")
        state = state_of(counts)
        batch = getattr(state, "batch", tracker.batch) or BatchShard(1)
        if self._phase.in_micro_batch:
            # The totals join the loss's formula. Nothing can tell a micro-batch what came before.
            message = (
                f"At {user_site()}, an expert's capacity depends on the whole batch, which a "
                "micro-batch does not see. Use micro=1, or capacity_factor=None."
            )
            set_state(earlier := torch.zeros_like(counts), Unknown(batch, (Cause(message),)))
            return earlier, attach(counts.clone(), partial.as_sum(counts, batch))
        if self._phase.dry_run or not tracker.over_ranks or isinstance(state, Replicated):
            set_state(totals := counts.clone(), REPLICATED)
            return torch.zeros_like(counts), totals
        mesh = tracker.mesh
        counts = counts.full_tensor() if isinstance(counts, Wrapper) else counts
        table = counts.new_zeros((mesh.data.size, *counts.shape))
        table[mesh.data.index] = counts * (not batch.dummy)
        table = sum_over_ranks(table, mesh, "a count of expert choices")
        set_state(totals := table.sum(0), REPLICATED)
        return table[: mesh.data.index].sum(0), totals

    def _autograd(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """Exact for the gradient of a sum over rows with respect to those rows."""
        outputs, inputs = (tensors_in([arg]) for arg in args[:2])
        given = self._rows.tracked(tensors_in((outputs, *args[2:], *kwargs.values())))
        formulas = [state.formula for _, state in given if isinstance(state, Partial)]
        causes = merged(
            *(state.causes for _, state in given if isinstance(state, Unknown)),
            *(term.causes for formula in formulas for term in terms_of(formula)),
        )
        batches = [s.batch for _, s in given if isinstance(s, Shard | Unknown | Partial)]
        results = self._differentiate(self._draws.looking_inside(func), args, kwargs)
        if not batches:
            return results
        message = (
            f"torch.autograd.grad at {user_site()} gives the gradient over this rank's rows only. "
            "Differentiate a sum with respect to the inputs, or use engine.backward."
        )
        is_sum = all(map(is_plain_sum, formulas))
        for x, result in zip(inputs, results, strict=True):
            state, is_weight = state_of(x), isinstance(x, nn.Parameter)
            if is_weight and self._tracker.over_ranks:
                self._tracker.warn_of([Cause(message)])
            is_of_rows = isinstance(state, Shard | Unknown | None) and not is_weight
            own = () if is_sum and is_of_rows else (Cause(message),)
            if result is not None:
                is_shard = isinstance(state, Shard) and not (causes or own)
                earlier = state.causes if isinstance(state, Unknown) else ()
                unknown = Unknown(batches[0], merged(causes, earlier, own))
                self._rows.assign(result, state if is_shard else unknown)
        return results
