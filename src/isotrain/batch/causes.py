"""Why an operation's result may differ from one process's, in words for the user."""

from __future__ import annotations

from enum import Enum

from isotrain.batch import partial
from isotrain.batch.formula import Term
from isotrain.batch.rules import Call
from isotrain.batch.states import Cause
from isotrain.pytree import tensors_in
from isotrain.runtime.lines import user_site
from isotrain.sharding.wrapper import is_inexact

_RESHAPES = frozenset({"view", "reshape", "unflatten"})
# These put rows in another order, or pick some, which code may go on to undo.
_PICKS = frozenset(
    """getitem setitem index_select index_add index_copy gather scatter scatter_add scatter_reduce
    split split_with_sizes chunk narrow unbind select cat view reshape squeeze masked_scatter
    repeat_interleave""".split()  # noqa: SIM905
)
_SORTS = frozenset({"sort", "argsort"})


class Problem(Enum):
    NO_RULE = "passes rows to {name}, which isotrain cannot show to keep them apart"
    ACROSS = "takes {name} over this rank's rows"
    PAIRS = "combines this rank's rows with each other"
    POSITIONS = "uses the positions of this rank's rows"
    COUNT = "takes {name} along a dimension as long as this rank's rows"
    DRAWN = "gives rows random numbers that every rank has drawn alike"
    AMBIGUOUS = "reduces one of two dimensions of length 1, and either could be a single row"
    DUMMY = "reduces batches that are laid end to end, of which one has no row on this rank"
    LARGE = f"reduces the rows to more than {partial.LARGEST_TERM} values"


def cause_of(problem: Problem, call: Call, remedy: str) -> Cause:
    name, text = call.name, problem.value.format(name=call.name)
    if name in _RESHAPES and problem in (Problem.NO_RULE, Problem.ACROSS):
        text = (
            "reshapes rows to sizes that may not grow with the batch (write -1 for their "
            "dimension, or use flatten)"
        )
    elif name in _PICKS and problem is Problem.ACROSS:
        text = "picks or arranges rows by position"
    # Arithmetic across rows does mix them. With anything else, a probe may yet clear the code.
    has_floats = any(map(is_inexact, tensors_in(call.args)))
    mixes = problem is Problem.PAIRS or (problem is Problem.ACROSS and has_floats)
    return Cause(
        f"{user_site()} {text}, where one process would use the whole batch. {remedy}",
        is_opaque=not mixes or name in _PICKS or name in _SORTS,
    )


def applied_to_rows(statistic: Term, normalizes: bool, is_opaque: bool, remedy: str) -> Cause:
    message = (
        f"{statistic.site} reduces over this rank's rows, and {user_site()} applies the result to "
        f"the rows again, where one process would use the whole batch. {remedy}"
    )
    if normalizes:
        message += f" {partial.WEIGHT_REMEDY}"
    return Cause(message, normalizes, is_opaque or not is_inexact(statistic.total))


def scaled_by_row_count() -> Cause:
    message = (
        f"{user_site()} divides rows by this rank's row count, where one process would use the "
        "whole batch's. Use mean(), or if the number is a constant, write it as a float."
    )
    return Cause(message, is_normalizing=True)
