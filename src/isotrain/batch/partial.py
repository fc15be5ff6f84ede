"""Operations on `Partial` tensors extend their formulas."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from isotrain.batch.formula import (
    Applied,
    Divisor,
    Formula,
    Partial,
    Term,
    attach,
    formula_of,
    replace_terms,
    terms_of,
)
from isotrain.batch.states import Cause, Replicated, Shard, Unknown, state_of
from isotrain.runtime.lines import user_site
from isotrain.sharding.batch import BatchShard
from isotrain.sharding.wrapper import Function, Wrapper, operation_name
from isotrain.torch_internals import tree_map_only

# Larger tensors are data, not the makings of a loss.
LARGEST_TERM = 4096
_LONGEST_LOSS, _LONGEST_RUNNING_TOTAL = 20_000, 2_000
WEIGHT_REMEDY = (
    "If the loss is a mean over n things on this rank, pass weight=n to engine.backward."
)
CONSTANT_REMEDY = "If the number is a constant, apply it before the sum."


class Evidence(NamedTuple):
    """What is known of the Python numbers in use, which may count this rank's rows."""

    # The latest length that a prepared model read from a sharded dimension.
    length: int = 0
    # The values of the latest sums over rows that were read.
    counts: tuple[float, ...] = ()
    # Those that the global view has passed to the model, and so are the global batch's.
    constants: tuple[float, ...] = ()


def unseen_by_checkpoints() -> saved_tensors_hooks:
    """Recomputation must save the tensors that the first pass did, whatever was recorded."""
    return saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def as_formula(tensor: Tensor) -> Formula:
    """The formula behind a tensor, or else the tensor as one term."""
    if (formula := formula_of(tensor)) is not None:
        return formula
    state, site = state_of(tensor), user_site()
    with unseen_by_checkpoints():
        if not isinstance(state, Shard | Unknown | Partial):
            kind: Any = "replicated" if isinstance(state, Replicated) else "untraced"
            return Term(kind, tensor.clone(), 1, tensor.dtype, site)
        batch = state.batch
        total = tensor.to(torch.promote_types(tensor.dtype, torch.float32)) * batch.rows
    causes = state.causes if isinstance(state, Unknown) and state.causes else (unrecognized(),)
    return Term("rows", total, batch.rows, tensor.dtype, site, batch, causes)


def as_sum(tensor: Tensor, batch: BatchShard) -> Formula:
    """For a tensor that is declared to add up over the ranks."""
    causes = state.causes if isinstance(state := state_of(tensor), Unknown) else ()
    return formula_of(tensor) or Term(
        "rows", tensor, None, tensor.dtype, user_site(), batch, causes
    )


def unrecognized() -> Cause:
    message = (
        f"The loss at {user_site()} has a term whose reduction over the batch was not recognised, "
        f"so it is taken as a mean over rows. {WEIGHT_REMEDY}"
    )
    return Cause(message, is_normalizing=True)


def can_extend(operands: list[Tensor], kwargs: dict[str, Any]) -> bool:
    """Whether an operation on formulas is small enough to be replayed."""
    if "out" in kwargs or any(x.numel() > LARGEST_TERM for x in operands):
        return False
    tracked = any(x.requires_grad for x in operands)
    size = sum(state.formula.size for x in operands if isinstance(state := state_of(x), Partial))
    return size <= (_LONGEST_LOSS if tracked else _LONGEST_RUNNING_TOTAL)


def extend(
    func: Function,
    args: Any,
    kwargs: dict[str, Any],
    operands: list[Tensor],
    evidence: Evidence | None,
) -> tuple[Any, list[Tensor]]:
    """Run an operation on formulas. Returns its result, and the tensors that now have one.

    Without `evidence`, every number is a constant.
    """
    name = operation_name(func)
    # Before the call, which may change its first argument.
    formulas = {id(operand): as_formula(operand) for operand in operands}
    given, named = tree_map_only(Tensor, lambda t: formulas[id(t)], (args, kwargs))
    if evidence and name in ("div", "div_") and len(args) == 2 and "__r" not in func.__name__:
        given = given[0], _divisor(given[0], given[1], evidence)
    if evidence and name in ("mul", "mul_") and len(args) == 2:
        given = _doubting_inverse(*given)
    tracked = any(operand.requires_grad for operand in operands)
    result = func(*args, **kwargs)
    outputs = args[0] if name.endswith("_") else result
    several, made = isinstance(outputs, list | tuple), []
    for index, output in enumerate(outputs if several else [outputs]):
        if isinstance(output, Tensor):
            formula: Formula = Applied(func, (given, named), index if several else None)
            if tracked and not output.requires_grad:
                # A stored `loss.detach()` must not keep the graph alive.
                formula = replace_terms(formula, lambda term: term.map_tensors(Tensor.detach))
            if name in ("add", "add_") and not (tracked or kwargs):
                formula = _shortened(formula)
            made.append(output if isinstance(output, nn.Parameter) else attach(output, formula))
    return result, made


def _shortened(formula: Formula) -> Formula:
    """`(a + sum) + sum` as `a + sum`, so that a running count does not grow with the loop."""
    if not isinstance(formula, Applied) or len(formula.operands) != 2:
        return formula
    earlier, new = formula.operands
    if not isinstance(earlier, Applied) or earlier.arguments[1]:
        return formula
    old, totals = earlier.operands[-1], []
    if operation_name(earlier.func) not in ("add", "add_") or not isinstance(old, Term):
        return formula
    for term in (old, new):
        if not isinstance(term, Term) or term.count is not None or term.batch is None:
            return formula
        if term.causes or term.site != old.site:
            return formula
        totals.append(term.total * (not term.batch.dummy))
    merged = dataclasses.replace(old, total=totals[0] + totals[1], batch=BatchShard(1, total=1))
    arguments = tree_map_only(Term, lambda t: merged if t is old else t, earlier.arguments)
    return Applied(earlier.func, arguments)


def bare_sums(formula: Any) -> list[Term]:
    """The terms of a formula that holds only sums over rows, none yet divided by a count."""
    terms = terms_of(formula) if isinstance(formula, Term | Applied) else []
    sums = [term for term in terms if term.kind == "rows"]
    counted = any(divisor.looks_like_count for term in terms for divisor in term.divisors)
    return [] if counted or any(term.count is not None for term in sums) else sums


def _sizes(sums: list[Term]) -> set[int]:
    leading = (size for term in sums for size in itertools.accumulate(term.reduced, operator.mul))
    return {term.batch.rows for term in sums if term.batch} | {*leading}


def _doubting_inverse(first: Any, second: Any) -> tuple[Any, Any]:
    """A sum times `1 / len(x)` cannot be told from a sum times a constant."""
    formula, factor = (second, first) if isinstance(first, float) else (first, second)
    if not isinstance(factor, float) or not 0 < abs(factor) < 1 / 2:
        return first, second
    sums = bare_sums(formula)
    if not any(math.isclose(abs(factor) * size, 1) for size in _sizes(sums)):
        return first, second
    message = (
        f"{user_site()} multiplies a sum over rows by {factor:g}, which is taken as a constant. "
        f"If it is one over this rank's count, use mean(). {CONSTANT_REMEDY}"
    )
    doubted = dataclasses.replace(sums[0], causes=(*sums[0].causes, Cause(message, True)))
    return replace_terms(formula, lambda term: doubted if term is sums[0] else term), factor


def _divisor(dividend: Any, divisor: Any, evidence: Evidence) -> Any:
    """Where a sum over rows is divided by a number, that number may count this rank's rows."""
    if not (sums := bare_sums(dividend)):
        return divisor
    number = divisor
    if isinstance(divisor, Term) and divisor.kind == "untraced":
        value = divisor.total
        if value.requires_grad or value.ndim or isinstance(value, Wrapper):
            return divisor
        number = value.item()
    if not isinstance(number, int | float) or number in evidence.constants:
        return divisor
    batch, site = sums[0].batch or BatchShard(1), user_site()
    summed = sum(math.prod(term.reduced) for term in sums)
    # A model is written for any batch, so none of its constants is the number of this one's tokens.
    is_tokens = evidence.length > batch.rows and number % evidence.length == 0 < number
    is_certain = number in evidence.counts or (is_tokens and summed % number == 0)
    like_tokens = number >= 8 * batch.rows and number % batch.rows == 0 and summed % number == 0
    looks_like_count = is_certain or like_tokens or number in _sizes(sums)
    causes = []
    if not looks_like_count and batch.rows > 1 and number % batch.rows == 0:
        message = (
            f"{site} divides a sum over rows by {number}, which is taken as a constant unless it "
            f"differs between ranks. {WEIGHT_REMEDY} {CONSTANT_REMEDY}"
        )
        causes.append(Cause(message, is_normalizing=True))
    total = torch.tensor(number, dtype=torch.float64, device="cpu")
    dtype = torch.promote_types(sums[0].dtype, torch.float32)
    found = Divisor(number, looks_like_count, is_certain)
    return Term("divisor", total, 1, dtype, site, batch, tuple(causes), divisors=(found,))
