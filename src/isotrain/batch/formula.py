"""A loss as a formula over sums and means of rows, which can be evaluated for the global batch.

`0.5 * cross_entropy(...) + x.sum()` is two `Term`s, with two operations applied. A term's total and
count add up over ranks and micro-batches; the operations are then replayed on the global values.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from isotrain.batch.states import Cause, RowState, set_state, state_of
from isotrain.runtime.lines import Site
from isotrain.sharding.batch import BatchShard
from isotrain.sharding.wrapper import Function, operation_name
from isotrain.torch_internals import sequence_number, tree_leaves, tree_map_only, version

# rows: a reduction over rows. replicated: computed from the whole batch. untraced: no row was seen
# to go into it, as in an L2 penalty. divisor: a number that a sum was divided by.
Kind = Literal["rows", "replicated", "untraced", "divisor"]

_LINEAR = frozenset(
    "add sub rsub mul neg to float double clone squeeze view reshape sum mean stack".split()  # noqa: SIM905
)


class Divisor(NamedTuple):
    """A Python number on one rank or in one micro-batch, which may count its rows or tokens."""

    number: float
    looks_like_count: bool
    is_certain: bool


def adds_up(divisors: Iterable[Divisor]) -> bool:
    """Whether these are counts of a global one. If not, they are one constant."""
    numbers, likely, _ = zip(*divisors, strict=True)
    return len(set(numbers)) > 1 or all(likely)


@dataclass(eq=False)
class Term:
    """`total / count`, or `total` alone where `count` is None."""

    kind: Kind
    total: Tensor
    count: Tensor | float | None
    dtype: torch.dtype
    site: Site
    batch: BatchShard | None = None
    causes: tuple[Cause, ...] = ()
    # The shape that was reduced.
    reduced: tuple[int, ...] = ()
    divisors: tuple[Divisor, ...] = ()
    # The `if` on this rank's rows that it may stand under.
    guard: Site | None = None

    size = 1

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Term:
        count = function(self.count) if isinstance(self.count, Tensor) else self.count
        return dataclasses.replace(self, total=function(self.total), count=count)

    def local_value(self) -> Tensor:
        if self.count is None or (self.divisors and adds_up(self.divisors)):
            return self.total.to(self.dtype)
        return (self.total / self.count).to(self.dtype)


@dataclass(eq=False)
class Applied:
    """Output `pick` of `func`, called on arguments in which formulas stand for tensors."""

    func: Function
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    pick: int | None = None

    def __post_init__(self) -> None:
        self.operands = [x for x in tree_leaves(self.arguments) if isinstance(x, Term | Applied)]
        self.size: int = 1 + sum(operand.size for operand in self.operands)


Formula = Term | Applied


@dataclass(eq=False)
class Partial(RowState):
    """The state of a tensor that a formula describes, as long as nothing unseen has changed it."""

    formula: Formula
    stamp: tuple[int, int]

    @property
    def batch(self) -> BatchShard:
        return next((term.batch for term in terms_of(self.formula) if term.batch), BatchShard(1))

    def carried_to(self, source: Tensor, copy: Tensor) -> RowState:
        return Partial(self.formula, _stamp(copy)) if self.stamp == _stamp(source) else self


def attach(tensor: Tensor, formula: Formula) -> Tensor:
    set_state(tensor, Partial(formula, _stamp(tensor)))
    return tensor


def formula_of(tensor: Tensor) -> Formula | None:
    state = state_of(tensor)
    return state.formula if isinstance(state, Partial) and state.stamp == _stamp(tensor) else None


def _stamp(tensor: Tensor) -> tuple[int, int]:
    # A custom autograd function gives its result another node, with a backward of its own.
    node = -1 if tensor.grad_fn is None else sequence_number(tensor.grad_fn)
    return node, 0 if tensor.is_inference() else version(tensor)


def fold(formula: Formula, on_term: Callable[[Term], Any], on_step: Callable[..., Any]) -> Any:
    """Visit each node once, operands first. `on_step` gets the step and its folded arguments."""
    done: dict[Formula, Any] = {}

    # Without recursion: a running total is as deep as the loop is long.
    stack = [formula]
    while stack:
        node = stack[-1]
        if node in done:
            stack.pop()
        elif isinstance(node, Term):
            done[node] = on_term(node)
        elif missing := [operand for operand in node.operands if operand not in done]:
            stack += reversed(missing)
        else:
            arguments = tree_map_only((Term, Applied), done.__getitem__, node.arguments)
            done[node] = on_step(node, *arguments)
    return done[formula]


def terms_of(formula: Formula) -> list[Term]:
    if isinstance(formula, Term):
        return [formula]
    found: list[Term] = []
    fold(formula, found.append, lambda *_: None)
    return found


def replace_terms(formula: Formula, replace: Callable[[Term], Formula]) -> Formula:
    rebuilt: Formula = fold(
        formula, replace, lambda s, *arguments: Applied(s.func, arguments, s.pick)
    )
    return rebuilt


def with_real_terms(formula: Formula) -> Formula:
    """The same formula, in which each complex term is made from its two parts."""

    @torch.enable_grad()
    def split(term: Term) -> Formula:
        if not term.dtype.is_complex:
            return term
        parts, dtype = (term.total.real, term.total.imag), term.dtype.to_real()
        terms = tuple(dataclasses.replace(term, total=part, dtype=dtype) for part in parts)
        return Applied(torch.complex, (terms, {}))

    is_real = not any(term.dtype.is_complex for term in terms_of(formula))
    return formula if is_real else replace_terms(formula, split)


def evaluate(formula: Formula, values: Mapping[Term, Tensor]) -> Tensor:
    def replay(step: Applied, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if operation_name(step.func).endswith("_") or kwargs.get("inplace"):
            step.func(target := args[0].clone(), *args[1:], **kwargs)
            return target  # type: ignore[no-any-return]
        result = step.func(*args, **kwargs)
        return result if step.pick is None else result[step.pick]  # type: ignore[no-any-return]

    value: Tensor = fold(formula, values.__getitem__, replay)
    return value


def describe(formula: Formula) -> str:
    """The steps and their constants as text, to compare between ranks."""

    def text(step: Applied, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        constants = [x for x in tree_leaves((args, kwargs)) if not isinstance(x, torch.device)]
        return f"{operation_name(step.func)}({','.join(map(str, constants))})"

    return str(fold(formula, lambda term: term.kind, text))


def is_linear(formula: Formula, varies: Callable[[Term], bool]) -> bool:
    """Whether the formula is linear in the terms that vary, with the others held constant."""

    def degree(step: Applied, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Degree:
        name = operation_name(step.func).removesuffix("_")
        degrees = [x.value for x in tree_leaves((args, kwargs)) if isinstance(x, _Degree)]
        if name == "div":
            below = args[0] if "__r" in step.func.__name__ else args[1]
            name = "mul" if not (isinstance(below, _Degree) and below.value) else ""
        most = sum(degrees) if name == "mul" else max(degrees)
        return _Degree(most if name in _LINEAR else 2 * most)

    return bool(fold(formula, lambda term: _Degree(int(varies(term))), degree).value < 2)


@dataclass
class _Degree:
    value: int


def is_plain_sum(formula: Formula) -> bool:
    """Whether the ranks' values add up to the global one, apart from a constant."""
    terms = terms_of(formula)
    counted = any(
        term.divisors or (term.kind == "rows" and term.count is not None) for term in terms
    )
    return not counted and is_linear(formula, lambda term: term.kind == "rows")


def is_scaled_term(formula: Formula) -> bool:
    """Whether the formula is `a × term + b` for one scalar term and constants `a` and `b`."""
    first, *others = terms_of(formula)
    is_one = not others and first.total.ndim == 0 and first.kind != "divisor"
    return is_one and is_linear(formula, lambda _: True)
