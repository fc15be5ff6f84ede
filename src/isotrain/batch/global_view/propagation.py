"""Run an operation on shards where its rule allows, and otherwise on gathered tensors.

Every choice here rests on global shapes, so that all ranks make the same one.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from isotrain.batch import partial, reductions
from isotrain.batch.alignment import result_dim, without_rows
from isotrain.batch.formula import Partial
from isotrain.batch.global_view.redistribute import Redistributor, Stamp, ViewOfWhole, moved
from isotrain.batch.mode import Args, Kwargs
from isotrain.batch.propagation import OF_FIRST, call_name, outputs_of, signature_of, targets_of
from isotrain.batch.rules import Call, Rule, Signature, rule_for
from isotrain.batch.states import STATE, Positional, RowState, Shard, Unknown, set_state, state_of
from isotrain.batch.tracker import RowTracker
from isotrain.errors import IsotrainError
from isotrain.pytree import replaced_in, tensors_in
from isotrain.runtime.lines import Site, user_site
from isotrain.sharding.batch import BatchShard
from isotrain.sharding.wrapper import Function, full_tensor_of, operation_name
from isotrain.torch_internals import beneath_transforms, in_unintercepted_function, view_base

_log = logging.getLogger("isotrain")
# Each gives the same result when it is applied to its results on the shards.
_IDEMPOTENT = frozenset({"max", "min", "amax", "amin", "any", "all"})
_SMALLEST_LOGGED = 1 << 16


@dataclass(frozen=True)
class RowNumbers(Positional):
    """Holds `arange`, for as long as it has this `stamp`."""

    stamp: Stamp = field(default=(0, 0), compare=False)


@dataclass(slots=True)
class GlobalCall(Call):
    rows: Redistributor

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return self.rows.shape(tensor)

    def scales(self, shard: Shard, old: int, new: int, is_inferred: bool) -> bool:
        return new % (old if shard.mask is not None else shard.batch.total or 0) == 0


@dataclass
class _Plan:
    """How a call runs on shards: with the rows on `label`, where `x` has them."""

    signature: Signature
    x: Tensor
    shard: Shard
    label: Hashable
    # By identity, the replicated operands that span the rows, and along which dimension.
    cuts: dict[int, int]


class GlobalPropagator:
    def __init__(self, tracker: RowTracker, keep_edit: Callable[[Tensor], None]) -> None:
        """`keep_edit` hears of each replicated tensor that a model has changed in place."""
        self._keep_edit = keep_edit
        self._tracker, self._mesh, self._phase = tracker, tracker.mesh, tracker.mesh.phase
        self.rows = Redistributor(tracker.mesh)
        # Counts the calls in which a weight met this rank's rows alone.
        self.parallel_calls = 0
        self._logged: set[Site] = set()

    def follow(
        self,
        func: Function,
        args: Args,
        kwargs: Kwargs,
        run: Function | None = None,
        rule: Rule | None = None,
    ) -> Any:
        """Run `func`, or `run` in its place, under its rule in the table or this `rule`."""
        name, run = operation_name(func), run or func
        operands = tensors_in(args[:1] if name in OF_FIRST else (*args, *kwargs.values()))
        if any(type(state_of(x)) is Shard for x in beneath_transforms(operands)):
            raise IsotrainError(
                f"{user_site()} is inside vmap or another of torch.func's transforms, which was "
                "given rows of the batch. Pass it engine.gather(x)."
            )
        tracked = [(x, s) for x in operands if isinstance(s := x.__dict__.get(STATE), RowState)]
        targets = targets_of(name, args, kwargs)
        if not (tracked or targets):
            return run(*args, **kwargs)
        if fresh := {id(x): new for x, s in tracked if (new := self.usable(x, s)) is not x}:
            return self.follow(func, *_replaced(args, kwargs, fresh), run, rule)
        shards = [(x, state) for x, state in tracked if type(state) is Shard]
        if any(type(state) is Partial for _, state in tracked):
            if shards or not partial.can_extend(operands, kwargs):
                self.rows.require_whole_batch(f"{name}, which is given a sum or mean over rows,")
            return partial.extend(func, args, kwargs, operands, None)[0]
        call = GlobalCall(call_name(func), args, kwargs, True, self.rows)
        if not shards:
            return self._on_replicated(func, run, call, tracked, targets)
        if in_unintercepted_function() and any(x.requires_grad for x, _ in shards):
            self._tracker.warn(
                "bound apply",
                f"{user_site()} is in a custom autograd function whose apply was bound before the "
                "Engine was made, so its backward pass will see only this rank's rows. Write "
                "Function.apply(...) where it is called.",
            )
        # What every rank keeps must get every rank's rows.
        if "out" in kwargs or any(type(state_of(x)) is not Shard for x in targets):
            return self.on_whole(func, args, kwargs, run)
        plan = self._plan(signature_of(rule or rule_for(func), call), call, shards)
        if isinstance(plan, _Plan):
            return self._on_shards(func, run, call, plan, targets)
        if plan and not targets:
            wholes = {id(x): self.gathered(x, name) for x in plan}
            return self.follow(func, *_replaced(args, kwargs, wholes), run, rule)
        if call.name in _IDEMPOTENT and len(args) == 1 and not kwargs:
            return self._in_two_steps(func, *shards[0])
        return self.on_whole(func, args, kwargs, run)

    def usable(self, x: Tensor, state: RowState | None) -> Tensor:
        """`x`, up to date, and in a micro-batch with only that one's rows."""
        if type(state) is Shard:
            if self._phase.in_micro_batch and state.batch is not (part := self._tracker.batch):
                assert part is not None
                return self._for_micro_batch(x, state, part)
        elif type(state) is ViewOfWhole:
            self.rows.refresh(state)
        elif type(state) is RowNumbers:
            set_state(x, state if state.stamp == self.rows.stamp(x) else None)
        elif type(state) is Unknown:
            self._tracker.warn_of(state.causes or [partial.unrecognized()])
        elif type(state) is Partial and not self._phase.in_micro_batch:
            raise IsotrainError(
                f"{user_site()} uses a sum or mean that was stored inside a micro-batch or a "
                "pipeline stage, so it covers only some rows. Return it from the model or from "
                "loss_fn, or use a layout without micro and pp."
            )
        return x

    def _for_micro_batch(self, x: Tensor, shard: Shard, part: BatchShard) -> Tensor:
        own = self.rows.own_rows(part.total or 0)
        place = shard.batch.total, shard.batch.offset, shard.batch.rows
        is_own = place == (own.total, own.offset, own.rows) and not shard.batch.counts
        if part.documents:
            is_own = shard.batch.counts == part.counts and (
                part.dummy or shard.batch.rows == part.counts[self._mesh.data.index]
            )
        if shard.mask is not None or not is_own:
            self.rows.require_whole_batch("a tensor with other rows")
        return self.rows.narrowed(x, shard, part)

    def _plan(
        self, signature: Signature | None, call: Call, shards: list[tuple[Tensor, Shard]]
    ) -> _Plan | list[Tensor]:
        """A plan, or else the shards to gather first. If there are none, that is all of them."""
        if signature is None or signature.is_local:
            return []
        labelled = [
            (x, state, labels[state.dim] if state.dim < len(labels) else None)
            for x, labels in signature.operands
            if type(x) is not list and type(state := _state(x)) is Shard
        ]
        kept = [each for each in labelled if each[2] is not None]
        if not kept:
            return []
        x, shard, label = kept[0]
        others = [
            other
            for other, state, own in labelled
            if own != label or not (other is x or self._lines_up(x, shard, other, state, signature))
        ]
        if len(labelled) < len(shards):
            listed = {id(other) for other, _, _ in labelled}
            others += [other for other, _ in shards if id(other) not in listed] or [x]
        if others:
            return [] if any(other is x for other in others) else others
        if any(numbers.numel() < 2 for numbers in signature.row_numbers):
            # It broadcasts, and numbers something else.
            return []
        cuts: dict[int, int] = {}
        for other, labels in signature.operands:
            if label in labels and type(_state(other)) is not Shard:
                if (size := other.shape[dim := labels.index(label)]) == 1:
                    continue
                uses = sum(
                    each is other for each in tensors_in((*call.args, *call.kwargs.values()))
                )
                if uses != 1 or size != self.rows.length(x, shard):
                    return []
                cuts[id(other)] = dim
        if label in signature.summed or _stays_sharded(signature, shard, label):
            return _Plan(signature, x, shard, label, cuts)
        return []

    def _lines_up(self, x: Tensor, a: Shard, other: Tensor, b: Shard, signature: Signature) -> bool:
        if (a.batch.total, a.batch.counts) != (
            b.batch.total,
            b.batch.counts,
        ) or a.mask is not b.mask:
            return False
        is_as_long = a.mask is not None or x.size(a.dim) == other.size(b.dim)
        return signature.joins or (a.segments == b.segments and is_as_long)

    def _on_shards(
        self, func: Function, run: Function, call: Call, plan: _Plan, targets: list[Tensor]
    ) -> Any:
        signature, x, shard = plan.signature, plan.x, plan.shard
        args, kwargs, length = call.args, call.kwargs, x.size(shard.dim)
        local = {
            id(other): self.rows.cut(other, moved(shard, plan.cuts[id(other)]), x)
            for other, _ in signature.operands
            if id(other) in plan.cuts
        }
        for numbers in signature.row_numbers:
            (dim,) = cast(Positional, state_of(numbers)).dims
            local[id(numbers)] = numbers.narrow(dim, 0, length)
        if local:
            args, kwargs = _replaced(args, kwargs, local)
        if self._phase.in_forward:
            weights = (w for w in tensors_in(args[1:]) if type(state_of(w)) is not Shard)
            self.parallel_calls += any(w.ndim > 1 and w.is_floating_point() for w in weights)
        if plan.label in signature.summed:
            return self._reduce(func, GlobalCall(call.name, args, kwargs, True, self.rows), shard)
        if signature.rescaled is None:
            result = run(*args, **kwargs)
        elif targets or local:
            return self.on_whole(func, call.args, call.kwargs, run)
        else:
            whole = self.rows.length(x, shard) or 1
            result = signature.rescaled(lambda size: size * length // whole)
        for target in targets:
            self.rows.note_write(target)
        for number, output in enumerate(outputs_of(operation_name(func), args, result)):
            place = result_dim(signature, number, output.ndim, plan.label)
            assert place is not None, f"the rule of {call.name} has lost the rows"
            state = moved(shard, place)
            set_state(output, signature.regroup(state, number) if signature.regroup else state)
        return result

    def _reduce(self, func: Function, call: Call, shard: Shard) -> Tensor:
        if self._phase.in_micro_batch:
            return self._tracker.propagator.reduce(func, call, shard, None)
        reduced = reductions.reduce(func, call)
        dtype, total, count = reduced.result.dtype, full_tensor_of(reduced.total()), reduced.count
        if total.is_floating_point():
            total = total.to(
                torch.promote_types(dtype, torch.float32 if total.ndim else torch.double)
            )
        if isinstance(count, Tensor):
            total = torch.stack([total, full_tensor_of(count).to(total).expand_as(total)])
        elif count is not None:
            total = torch.stack([total, torch.full_like(total, count)])
        if shard.batch.dummy:
            total = torch.where(total.new_zeros((), dtype=torch.bool), total, 0)
        total = self.rows.all_reduce(total, call.name)
        if count is not None:
            # The mean of nothing is NaN, and has no gradient.
            total, count = total[0], total[1].detach()
            total = torch.where(count == 0, torch.nan, total / torch.where(count == 0, 1, count))
        if reduced.power != 1:
            total = reductions.root(total, reduced.power)
        result = total.to(dtype, copy=True)
        return result if reduced.start is None else result + reduced.start

    def _in_two_steps(self, func: Function, x: Tensor, shard: Shard) -> Any:
        """Reduce the shard, and then the ranks' results."""
        if x.requires_grad or shard.mask is not None or not x.numel():
            return self.on_whole(func, (x,), {}, func)
        ranks = min(shard.batch.total or 1, self._mesh.data.size)
        set_state(own := full_tensor_of(func(x)).reshape(1), Shard(self.rows.own_rows(ranks)))
        return func(self.rows.gather(own, operation_name(func)))

    def gathered(self, x: Tensor, name: str) -> Tensor:
        is_new = not self.rows.is_gathered(x)
        whole = self.rows.gather(x, name)
        is_costly = whole.numel() >= _SMALLEST_LOGGED and self._mesh.data.size > 1
        if is_new and is_costly and not self._mesh.job.rank and user_site() not in self._logged:
            self._logged.add(site := user_site())
            _log.warning(
                "%s at %s cannot work on each rank's rows apart, so it gathers a tensor of shape "
                "%s (%.1f MB). The result is exact; this costs time and memory.",
                *(name, site, tuple(whole.shape), whole.nbytes / 1e6),
            )
        return whole

    def on_whole(self, func: Function, args: Args, kwargs: Kwargs, run: Function) -> Any:
        """Gather every shard, and run the call as one process would."""
        name, operands = operation_name(func), tensors_in((*args, *kwargs.values()))
        shards = {id(x): x for x in operands if type(state_of(x)) is Shard}
        wholes = {key: self.gathered(x, name) for key, x in shards.items()}
        stamps = {key: self.rows.stamp(whole) for key, whole in wholes.items()}
        given, named = _replaced(args, kwargs, wholes)
        result = run(*given, **named)
        targets = targets_of(name, args, kwargs)
        self._written([x for x in targets if id(x) not in shards])
        for key, whole in wholes.items():
            if stamps[key] != self.rows.stamp(whole) or any(id(x) == key for x in targets):
                self.rows.write_back(shards[key], whole)
                result = shards[key] if result is whole else result

        def linked(output: Tensor) -> Tensor:
            for key, whole in wholes.items():
                if output is whole or view_base(output) is whole:
                    return self.rows.as_view(output, shards[key], whole)
            return output

        if isinstance(result, Tensor):
            return linked(result)
        return replaced_in(result, linked) if type(result) in (tuple, list) else result

    def _on_replicated(
        self,
        func: Function,
        run: Function,
        call: Call,
        tracked: list[tuple[Tensor, RowState]],
        targets: list[Tensor],
    ) -> Any:
        if targets:
            result = run(*call.args, **call.kwargs)
            self._written(targets)
            return result
        (x, state), result = tracked[0], run(*call.args, **call.kwargs)
        if type(state) is ViewOfWhole:
            for output in tensors_in([result]):
                if call.name in ("data", "detach") or view_base(output) is state.known.whole:
                    set_state(output, state)
        elif type(state_of(x)) is RowNumbers and isinstance(result, Tensor) and not tracked[1:]:
            signature = signature_of(rule_for(func), call)
            found = without_rows(signature, tracked, [x.shape], 0, result)
            if isinstance(found, Positional) and found.counts and not result.is_floating_point():
                set_state(result, RowNumbers(found.dims, True, stamp=self.rows.stamp(result)))
        return result

    def _written(self, targets: list[Tensor]) -> None:
        for target in targets:
            if type(state := state_of(target)) is ViewOfWhole and state.known.whole is not None:
                self.rows.write_back(state.shard, state.known.whole, state.known)
            elif state is not None:
                self.rows.note_write(target)
                set_state(target, None)
            if self._phase.in_forward:
                self._keep_edit(target)


def _state(operand: Any) -> RowState | None:
    return state_of(operand) if isinstance(operand, Tensor) else None


def _replaced(args: Args, kwargs: Kwargs, by_identity: dict[int, Tensor]) -> tuple[Args, Kwargs]:
    def new(x: Tensor) -> Tensor:
        return by_identity.get(id(x), x)

    return replaced_in(args, new), {key: replaced_in(value, new) for key, value in kwargs.items()}


def _stays_sharded(signature: Signature, shard: Shard, label: Hashable) -> bool:
    """Whether every result has the rows in an order that can be gathered."""
    results: Any = signature.results
    for number, labels in enumerate(results if isinstance(results, list) else [results]):
        if label not in labels:
            return False
        if signature.regroup is not None:
            state = signature.regroup(moved(shard, labels.index(label)), number)
            if state is None or state.scattered:
                return False
    return True
