"""Sharding propagation: run an operation, and give its results their row states.

It fails closed. Whatever no rule shows to keep rows apart is `Unknown`, with the line that did it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from isotrain.batch import partial, reductions
from isotrain.batch.alignment import Alignment, Tracked, align, without_rows
from isotrain.batch.branches import Branches
from isotrain.batch.causes import Problem, applied_to_rows, cause_of, scaled_by_row_count
from isotrain.batch.formula import Applied, Formula, Partial, Term, attach, formula_of, terms_of
from isotrain.batch.rules import Call, Rule, Signature, rule_for
from isotrain.batch.states import (
    STATE,
    Cause,
    Positional,
    Replicated,
    RowState,
    Shard,
    Unknown,
    merged,
    state_of,
)
from isotrain.batch.writes import Writes
from isotrain.pytree import tensors_in
from isotrain.runtime.lines import user_site
from isotrain.runtime.phase import Phase
from isotrain.sharding.batch import BatchShard
from isotrain.sharding.wrapper import Function, is_inexact, operation_name

# These take only a type or a shape from their second argument.
OF_FIRST = frozenset({"to", "type_as", "view_as", "reshape_as"})
_INDEXING = frozenset({"getitem", "setitem", "index_select"})
# Their results have an entry for each bin, which may be a row.
_BINNING = frozenset({"histc", "bincount", "scatter_add"})


def outputs_of(name: str, args: Any, result: Any) -> list[Tensor]:
    outputs = args[0] if name in ("setitem_", "set_data_") else result
    return [outputs] if isinstance(outputs, Tensor) else tensors_in([outputs])


def call_name(func: Function) -> str:
    """An operation's name as rules see it: that of its form which changes nothing in place."""
    name = operation_name(func)
    return (
        "rmatmul" if name == "matmul" and func.__name__ == "__rmatmul__" else name.removesuffix("_")
    )


def targets_of(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call changes in place."""
    if "out" in kwargs:
        return tensors_in([kwargs["out"]])
    return tensors_in(args[:1]) if name[-1] == "_" or kwargs.get("inplace") else []


def signature_of(rule: Rule | None, call: Call) -> Signature | None:
    try:
        return rule and rule(call)
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError):
        # Arguments that the rule does not expect. If they are not valid, torch will say so.
        return None


class Propagator:
    def __init__(self, phase: Phase, writes: Writes, remedy: str) -> None:
        self._phase, self.writes, self._remedy = phase, writes, remedy
        self.knows_sizes = False
        # The row counts that the loop has read of this batch. An equal integer may be one of them.
        self.row_counts: dict[int, BatchShard] = {}
        self.evidence = partial.Evidence()
        self.branches = Branches()
        # While a block is examined: each tensor that gets a state from its rows.
        self.made: list[Tensor] | None = None

    def tracked(self, operands: list[Tensor]) -> Tracked:
        if self.writes.overwritten:
            return self.writes.with_overwritten(operands)
        return [(x, s) for x in operands if isinstance(s := x.__dict__.get(STATE), RowState)]

    def assign(self, tensor: Tensor, state: RowState | None) -> None:
        # The test for a parameter is slow, and this runs for every operation.
        if type(tensor) is Tensor or not isinstance(tensor, nn.Parameter):
            tensor.__dict__[STATE] = state
            if self.made is not None and isinstance(state, Shard | Unknown):
                self.made.append(tensor)

    def follow(
        self,
        func: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        run: Function | None = None,
        rule: Rule | None = None,
    ) -> Any:
        """Run `func`, or `run` in its place, under its rule in the table or this `rule`."""
        name, run = operation_name(func), run or func
        operands = tensors_in(args[:1] if name in OF_FIRST else (*args, *kwargs.values()))
        if not (tracked := self.tracked(operands)):
            return run(*args, **kwargs)
        targets = [(x, state_of(x)) for x in targets_of(name, args, kwargs)]
        if run is func and _is_of_formulas(tracked) and partial.can_extend(operands, kwargs):
            result = self._extend(func, args, kwargs, operands)
        else:
            call = Call(call_name(func), args, kwargs, self.knows_sizes)
            result = self._apply(rule or rule_for(func), func, run, call, tracked)
        for target, before in targets:
            has_rows = any(not isinstance(s, Replicated | Positional) for _, s in tracked)
            self.writes.note(target, before, has_rows)
        return result

    def _extend(self, func: Function, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        evidence = self.evidence if self._phase.in_forward else self.evidence._replace(length=0)
        result, made = partial.extend(func, args, kwargs, operands, evidence)
        if self.made is not None:
            self.made += made
        return result

    def _apply(
        self, rule: Rule | None, func: Function, run: Function, call: Call, tracked: Tracked
    ) -> Any:
        kinds = {type(state) for _, state in tracked}
        if call.name == "squeeze" and len(call.args) + len(call.kwargs) == 1 and Shard in kinds:
            # One process has more rows, and so would not drop their dimension.
            rows = getattr(tracked[0][1], "dim", 0)
            others = [dim for dim in range(call.x.ndim) if dim != rows]
            call.args, call.kwargs = (call.x, others), {}
        signature = signature_of(rule, call)
        unknown = self._inherited(signature, tracked, call) if kinds - {Shard, Replicated} else None
        aligned = align(signature, tracked) if Shard in kinds else None
        is_lost = unknown is not None and _has_unknown_rows(tracked)
        if aligned and aligned.problem and not (aligned.shard.batch.packed or is_lost):
            cause = self._cause(aligned.problem, call)
            unknown = (unknown or Unknown(aligned.shard.batch)).also([cause])
        if aligned and self._scales_by_row_count(call):
            unknown = (unknown or Unknown(aligned.shard.batch)).also([scaled_by_row_count()])
        if signature and signature.summed and (unknown or aligned):
            if aligned and not (aligned.problem or is_lost):
                sums_rows = aligned.label in signature.summed
            else:
                # Wherever the rows are, a sum over every dimension covers them.
                sums_rows = set(signature.results) <= {None} and call.name not in _BINNING
            if sums_rows:
                return self.reduce(func, call, aligned.shard if aligned else None, unknown)
        shapes = [x.shape for x, _ in tracked] if aligned is None else ()
        result = run(*call.args, **call.kwargs)
        for number, output in enumerate(outputs_of(operation_name(func), call.args, result)):
            state: RowState | None
            if unknown is not None:
                is_fused_loss = signature is None and not output.ndim
                state = self._as_fused_loss(unknown, call) if is_fused_loss else unknown
            elif aligned is not None:
                state = aligned.result(signature, number, output)
                state = state or self._lost(aligned, call, output)
            else:
                state = without_rows(signature, tracked, shapes, number, output)
                if isinstance(state, Unknown):
                    state = state.also([self._cause(Problem.COUNT, call)])
            self.assign(output, state)
        return result

    def _scales_by_row_count(self, call: Call) -> bool:
        if call.name != "div" or self._phase.in_forward:
            return False
        return any(type(arg) is int and arg in self.row_counts for arg in call.args)

    def _cause(self, problem: Problem, call: Call) -> Cause:
        return cause_of(problem, call, self._remedy)

    def _as_fused_loss(self, unknown: Unknown, call: Call) -> Unknown:
        """Only its author can declare it to be a mean, with `weight=`."""
        own = self._cause(Problem.NO_RULE, call)
        causes = (c._replace(is_normalizing=True) if c == own else c for c in unknown.causes)
        return Unknown(unknown.batch, tuple(causes))

    def _lost(self, aligned: Alignment, call: Call, output: Tensor) -> RowState:
        """The state of a result that the signature does not make a shard."""
        source = aligned.shard
        if not source.batch.packed:
            return Unknown(source.batch, (self._cause(Problem.ACROSS, call),))
        # Only the collate function and the code that reads its batch know where the samples end.
        first = tensors_in(call.args)[0]
        is_alike = output.ndim == first.ndim and state_of(first) is source
        return source if is_alike else Unknown(source.batch)

    def _inherited(
        self, signature: Signature | None, tracked: Tracked, call: Call
    ) -> Unknown | None:
        """What the operands that are no shards bring with them."""
        batches, causes = [], list[Cause]()
        for x, state in tracked:
            if isinstance(state, Unknown):
                batches.append(state.batch)
                causes += state.causes
            elif isinstance(state, Partial):
                batches.append(state.batch)
                causes += self._of_statistic(x, state, tracked, call)
            elif isinstance(state, Positional) and state.selection is not None:
                if signature and _keeps_selection(signature, call, x):
                    continue
                batches.append(state.selection.batch)
                causes.append(self._cause(Problem.POSITIONS, call))
        return Unknown(batches[0], merged(causes)) if batches else None

    def _of_statistic(self, x: Tensor, state: Partial, tracked: Tracked, call: Call) -> list[Cause]:
        terms = terms_of(state.formula)
        causes = [cause for term in terms for cause in term.causes]
        if formula_of(x) is None:
            return [*causes, partial.unrecognized()]
        if causes or not (first := next((term for term in terms if term.kind == "rows"), None)):
            return causes
        doubts = [c for _, s in tracked if isinstance(s, Unknown) for c in s.causes]
        if not is_inexact(first.total) and any(cause.is_final for cause in doubts):
            # Counts that are compared with doubted ones, as for an expert's capacity.
            return []
        is_count = not x.ndim and not x.requires_grad and bool(partial.bare_sums(state.formula))
        normalizes = is_count and call.name in ("div", "mul")
        return [applied_to_rows(first, normalizes, _has_unknown_rows(tracked), self._remedy)]

    def reduce(
        self, func: Function, call: Call, shard: Shard | None, unknown: Unknown | None
    ) -> Tensor:
        """A sum over rows starts a formula."""
        source = shard or unknown
        assert source is not None
        batch, causes = source.batch, unknown.causes if unknown else ()
        if shard is not None and len({segment.dummy for segment in shard.segments}) > 1:
            causes = (*causes, self._cause(Problem.DUMMY, call))
        reduced = reductions.reduce(func, call)
        result = reduced.result
        if result.numel() > partial.LARGEST_TERM:
            self.assign(result, Unknown(batch, (*causes, self._cause(Problem.LARGE, call))))
            return result
        with partial.unseen_by_checkpoints():
            total = reduced.total()
        formula: Formula = Term(
            "rows",
            total,
            reduced.count,
            result.dtype,
            user_site(),
            batch,
            causes,
            (*reduced.shape,),
            guard=self.branches.guard(),
        )
        if reduced.power != 1:
            formula = Applied(reductions.root, ((formula, reduced.power), {}))
        if reduced.start is not None:
            formula = Applied(torch.add, ((partial.as_formula(reduced.start), formula), {}))
        if self.made is not None:
            self.made.append(result)
        return attach(result, formula)


def _is_of_formulas(tracked: Tracked) -> bool:
    if not any(type(state) is Partial for _, state in tracked):
        return False
    return not any(x.ndim and isinstance(state, Shard | Unknown) for x, state in tracked)


def _has_unknown_rows(tracked: Tracked) -> bool:
    return any(x.ndim and isinstance(state, Unknown) for x, state in tracked)


def _keeps_selection(signature: Signature, call: Call, positions: Tensor) -> bool:
    """Positions that a mask chose may be moved about, or index rows. They are no numbers."""
    if signature.rearranges and positions is call.x:
        return True
    return call.name in _INDEXING and all(x is not positions for x, _ in signature.operands)
