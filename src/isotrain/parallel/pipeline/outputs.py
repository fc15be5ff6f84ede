"""What a block returns, flattened for staging, with the formulas of any losses in it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from isotrain import pytree
from isotrain.batch.formula import (
    Formula,
    Partial,
    Term,
    attach,
    evaluate,
    formula_of,
    replace_terms,
    terms_of,
)
from isotrain.batch.states import RowState, Shard, Unknown, merged, set_state, state_of
from isotrain.errors import IsotrainError
from isotrain.parallel.pipeline.staged import TensorMeta
from isotrain.parallel.row_probe import presumed_state
from isotrain.runtime.lines import Site
from isotrain.sharding.batch import BatchShard

_INPUT = "a block's input"


def carry_state(source: Tensor, value: Tensor, number: int) -> Tensor:
    """Give a block's input its placeholder's state. A formula stays outside, under its number."""
    if formula_of(source) is None:
        set_state(value, state_of(source))
        return value
    return attach(
        value, Term("replicated", value.detach(), 1, value.dtype, Site(_INPUT, (number,)))
    )


def flatten(output: Any) -> list[Tensor]:
    """The output's tensors, and then the totals and counts that its formulas are made of."""
    tensors = pytree.tensors(output)
    formulas = [formula for tensor in tensors if (formula := formula_of(tensor))]
    terms = dict.fromkeys(term for formula in formulas for term in terms_of(formula))
    own = [term for term in terms if term.site.line != _INPUT]
    return tensors + [x for term in own for x in (term.total, term.count) if isinstance(x, Tensor)]


@dataclass
class OutputMeta:
    """What shape inference has learnt of an output, from which every rank builds the staged one."""

    template: Any
    metas: list[TensorMeta]
    states: list[Formula | RowState | None]
    # Tensors with a gradient that the block left in attributes: by module's number and name.
    stored: dict[tuple[int, str], TensorMeta] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, output: Any) -> OutputMeta:
        states = [formula_of(tensor) or state_of(tensor) for tensor in pytree.tensors(output)]
        metas = [TensorMeta.of(tensor) for tensor in flatten(output)]
        return cls(pytree.map_tensors(lambda _: _Hole(), output), metas, states)

    def fill(self, staged: Sequence[Tensor], inputs: Sequence[Tensor], batch: BatchShard) -> Any:
        """Causes that arise inside the block are left out: the stage that runs it warns of them."""
        remaining, rebuilt = iter(staged[len(self.states) :]), {}
        given = merged(*(s.causes for x in inputs if isinstance(s := state_of(x), Unknown)))

        def rebuild(term: Term) -> Formula:
            if term.site.line == _INPUT:
                formula = formula_of(inputs[term.site.columns[0] or 0])
                assert formula is not None
                return formula
            if term not in rebuilt:
                real = term.map_tensors(lambda _: next(remaining))
                rebuilt[term] = dataclasses.replace(real, batch=term.batch and batch, causes=given)
            return rebuilt[term]

        for tensor, state in zip(staged, self.states, strict=False):
            if isinstance(state, Shard):
                own = dataclasses.replace(batch, packed=True) if state.batch.packed else batch
                set_state(tensor, dataclasses.replace(state, batch=own))
            elif isinstance(state, Unknown | Partial):
                set_state(
                    tensor, (not given and presumed_state(tensor, inputs)) or Unknown(batch, given)
                )
            elif isinstance(state, RowState | None):
                set_state(tensor, state)
            else:
                attach(tensor, replace_terms(state, rebuild))
        tensors = iter(staged)
        return pytree.map_leaves(
            lambda x: next(tensors) if isinstance(x, _Hole) else x, self.template
        )


class _Hole:
    """Where a tensor goes."""


def merge(outputs: Sequence[Any], whole: BatchShard) -> Any:
    """The output of one call on the whole batch, from those of calls on its micro-batches."""
    columns = iter(zip(*(pytree.tensors(output) for output in outputs), strict=True))

    def joined(_: Tensor) -> Tensor:
        column: tuple[Tensor, ...] = next(columns)
        if formulas := [formula for tensor in column if (formula := formula_of(tensor))]:
            return _merge_formulas(formulas, whole)
        states = [state for x in column if isinstance(state := state_of(x), Shard | Unknown)]
        if not states:
            return column[0]
        dims = {state.dim if isinstance(state, Shard) else 0 for state in states}
        has_segments = any(isinstance(s, Shard) and (s.segments or s.scattered) for s in states)
        if len(dims) > 1 or has_segments or not column[0].ndim:
            raise IsotrainError(
                f"The model returns a tensor of shape {tuple(column[0].shape)} that is neither its "
                "rows nor a sum or mean over them, so micro-batches' results cannot be joined. "
                "Use engine.forward_backward, or micro=1."
            )
        result = torch.cat(column, dim := dims.pop())
        doubted = [state.causes for state in states if isinstance(state, Unknown)]
        set_state(result, Unknown(whole, merged(*doubted)) if doubted else Shard(whole, dim))
        return result

    return pytree.map_tensors(joined, outputs[0])


def _merge_formulas(formulas: Sequence[Formula], whole: BatchShard) -> Tensor:
    joined = {}
    for first, *others in zip(*map(terms_of, formulas), strict=True):
        joined[first] = dataclasses.replace(
            first,
            total=sum((term.total for term in others), first.total),
            count=None if first.count is None else sum((t.count for t in others), first.count),
            batch=first.batch and whole,
            causes=merged(first.causes, *(term.causes for term in others)),
            divisors=sum((term.divisors for term in others), first.divisors),
        )
    formula = replace_terms(formulas[0], joined.__getitem__)
    return attach(
        evaluate(formula, {term: term.local_value() for term in joined.values()}), formula
    )
