"""Follow rows through a loop's operations, and write down the formula of its loss."""

from __future__ import annotations

import itertools
import math
import operator
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from isotrain.batch.formula import (
    Derived,
    Formula,
    Step,
    Term,
    attach,
    formula_of,
    replace_terms,
    terms_of,
)
from isotrain.batch.reductions import LARGEST_TERM, TOKENS_A_ROW, Reduced, Rule
from isotrain.batch.share import TAG, WHOLE, Share, Tag, set_tag, tag_of
from isotrain.runtime.lines import user_line
from isotrain.sharding.wrapper import Function, Wrapper, operation_name
from isotrain.torch_internals import tree_leaves, tree_map_only

_LONGEST_FORMULA = 600
# Set on the tensors that a loader or a model hands over, whose first dimension is surely the rows.
ROWS_FIRST = "_isotrain_rows_first"


def site() -> str:
    """The user's file and line, in a form that is the same on every host."""
    return PurePath(user_line()).name


def scan(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tag | None, bool]:
    """The rows that the arguments come from, and whether any argument has a formula."""
    found: Tag | None = None
    derived = False
    for value in itertools.chain(args, kwargs.values()) if kwargs else args:
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, Tensor) and (tag := item.__dict__.get(TAG)) is not None:
                if type(tag) is Share:
                    found = tag if type(found) is not Share or tag.doubt else found
                elif tag is WHOLE:
                    found = found or tag
                elif type(tag) is Derived:
                    derived = True
    return found, derived


def spread_tag(result: Any, tag: Tag) -> None:
    for item in result if isinstance(result, list | tuple) else (result,):
        if isinstance(item, Tensor) and not isinstance(item, nn.Parameter):
            item.__dict__[TAG] = tag


def follow(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operation, and tag its result with the rows or the formula behind it."""
    tag, derived = scan(args, kwargs)
    if derived:
        return _extend(func, args, kwargs, tag)
    result = func(*args, **kwargs)
    if tag is not None:
        spread_tag(args[0] if func is Tensor.__setitem__ else result, tag)
    return result


def follow_slice(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Like `follow`, for operations that may pick rows by their position on this rank."""
    result = follow(func, args, kwargs)
    source = args[0] if args else None
    if not isinstance(source, Tensor) or ROWS_FIRST not in source.__dict__:
        return result
    share, first = tag_of(source), next(iter(tree_leaves(result)), None)
    if not isinstance(share, Share) or first is None or source.shape[:1] != (share.rows,):
        return result
    index = tree_leaves(args[1:2])[:1] if operation_name(func) == "getitem" else [slice(0)]
    if index and (
        type(index[0]) is int or (isinstance(index[0], slice) and first.shape[:1] != (share.rows,))
    ):
        doubt = (
            f"{site()} picks rows of the batch by position, which gives other rows on several "
            "ranks than in one process. Compute the loss on the whole batch; to save memory, use "
            "engine.forward_backward with the layout's micro=."
        )
        spread_tag(result, share.doubting(doubt))
    return result


def follow_reduction(
    rule: Rule, func: Function, args: Any, kwargs: dict[str, Any], assumed: Share | None = None
) -> Any:
    """Run a reduction; if it is over rows, its result starts a formula."""
    tag, derived = scan(args, kwargs)
    if derived:
        return _extend(func, args, kwargs, tag)
    tag = tag or assumed
    reduced = rule(func, args, kwargs, tag.rows if isinstance(tag, Share) else 1)
    result = reduced.result if isinstance(reduced, Reduced) else reduced
    if not isinstance(reduced, Reduced) or not isinstance(tag, Share):
        if tag is not None:
            spread_tag(result, tag)
        return result
    with _unseen_by_checkpoints():
        total = reduced.total()
    term = Term("rows", total, reduced.count, result.dtype, site(), tag, tuple(reduced.shape))
    if reduced.power == 1:
        return attach(result, term)
    return attach(result, Step(torch.pow, ((term, reduced.power), {})))


def as_formula(tensor: Tensor) -> Formula:
    """The formula behind a tensor, or else the tensor as one term."""
    if (formula := formula_of(tensor)) is not None:
        return formula
    tag = tag_of(tensor)
    share = _share_of(tag.formula) if isinstance(tag, Derived) else tag
    with _unseen_by_checkpoints():
        if isinstance(share, Share):
            total = tensor.to(torch.promote_types(tensor.dtype, torch.float32)) * share.rows
            return Term("unknown", total, share.rows, tensor.dtype, site(), share)
        return Term("shared", tensor.clone(), 1, tensor.dtype, site())


def _unseen_by_checkpoints() -> saved_tensors_hooks:
    """Recomputation must save the tensors that the first pass did, whatever was recorded."""
    return saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def _share_of(formula: Formula) -> Share:
    return next((term.share for term in terms_of(formula) if term.share), Share(1))


def _extend(func: Function, args: Any, kwargs: dict[str, Any], tag: Tag | None) -> Any:
    """Run an operation on formulas. Where rows join in again, the result is rows."""
    name = operation_name(func)
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    known = [found.formula for t in operands if isinstance(found := tag_of(t), Derived)]
    meets_rows = any(t.ndim and isinstance(tag_of(t), Share) for t in operands)
    too_large = any(t.numel() > LARGEST_TERM for t in operands) or "out" in kwargs
    if meets_rows or too_large or sum(formula.size for formula in known) > _LONGEST_FORMULA:
        result = func(*args, **kwargs)
        share = tag if isinstance(tag, Share) else _share_of(known[0])
        spread_tag(args[0] if name == "setitem_" else result, _with_statistic(share, known))
        return result
    # Before the call, which may change its first argument.
    formulas = {id(operand): as_formula(operand) for operand in operands}
    arguments = tree_map_only(Tensor, lambda t: formulas[id(t)], (args, kwargs))
    if name in ("div", "div_") and len(args) == 2 and "__r" not in func.__name__:
        arguments = (arguments[0][0], _divisor(*arguments[0])), arguments[1]
    result = func(*args, **kwargs)
    outputs = args[0] if name.endswith("_") else result
    several = isinstance(outputs, list | tuple)
    for index, output in enumerate(outputs if several else [outputs]):
        if isinstance(output, Tensor) and not isinstance(output, nn.Parameter):
            step: Formula = Step(func, arguments, index if several else None)
            if not output.requires_grad and any(operand.requires_grad for operand in operands):
                # A stored `loss.detach()` must not keep the graph alive.
                step = replace_terms(step, lambda term: term.map_tensors(Tensor.detach))
            if output.numel() <= LARGEST_TERM:
                attach(output, step)
            else:
                set_tag(output, _with_statistic(_share_of(step), known))
    return result


def _with_statistic(share: Share, formulas: list[Formula]) -> Share:
    """The share of rows that have been combined with a reduction over this rank's rows."""
    for term in (term for formula in formulas for term in terms_of(formula)):
        if term.share and term.share.doubt:
            return share.doubting(term.share.doubt)
        # A short first dimension matches the row count too often by chance.
        sure = term.total.ndim == 0 or term.reduced[:1] == (share.rows,) and share.rows > 2  # noqa: RUF021
        if term.kind == "rows" and sure:
            return share.doubting(
                f"{term.site} reduces over this rank's rows, and the result is applied to the rows "
                "again, where one process would use the whole batch. Reduce engine.gather(x) "
                "instead; if it only normalises the loss, pass engine.backward(loss, weight=n)."
            )
    return share


def _divisor(dividend: Any, divisor: Any) -> Any:
    """Where a sum over rows is divided by a number, that number may count this rank's rows."""
    if not isinstance(dividend, Term | Step):
        return divisor
    terms = terms_of(dividend)
    sums = [term for term in terms if term.kind == "rows"]
    if not sums or any(t.count is not None for t in sums) or any(t.counts_rows for t in terms):
        return divisor
    number = divisor
    if isinstance(divisor, Term) and divisor.kind == "shared":
        value = divisor.total
        if value.requires_grad or value.ndim or isinstance(value, Wrapper):
            return divisor
        number = value.item()
    if not isinstance(number, int | float):
        return divisor
    share = _share_of(dividend)
    sizes = {size for t in sums for size in itertools.accumulate(t.reduced, operator.mul)}
    like_tokens = number >= TOKENS_A_ROW * share.rows and number % share.rows == 0
    summed = sum(math.prod(term.reduced) for term in sums)
    counts_rows = number == share.rows or number in sizes or (like_tokens and summed % number == 0)
    if like_tokens and not counts_rows and number != share.total:
        share = share.doubting(
            f"{site()} divides a sum over rows by {number}, which is taken as a constant unless it "
            "differs between ranks. If it counts this rank's tokens, pass it as weight= to "
            "engine.backward; if not, multiply by its inverse instead."
        )
    total = torch.tensor(number, dtype=torch.float64)
    dtype = torch.promote_types(sums[0].dtype, torch.float32)
    return Term("divisor", total, 1, dtype, site(), share, (), number, counts_rows)
