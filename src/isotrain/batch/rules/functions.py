"""Rules for other libraries' custom autograd functions.

A rule holds for the backward pass too: an argument without rows gets a sum over the rows.
"""

from torch import Tensor

from isotrain.batch.rules.signature import Call, Signature

# By package and class, the positional arguments whose first dimension runs over the same rows as
# every result's.
_ROW_ARGUMENTS = {("trl", "ChunkedLogProbFunction"): (0, 3, 9, 10)}


def row_arguments(kind: type, args: tuple[object, ...]) -> list[int]:
    """Where a call has its rows. Nowhere, if the function is unknown."""
    known = _ROW_ARGUMENTS.get((kind.__module__.partition(".")[0], kind.__name__), ())
    return [place for place, x in enumerate(args) if place in known and isinstance(x, Tensor)]


def by_row(places: list[int], call: Call) -> Signature | None:
    return Signature([(call.args[place], (0,)) for place in places], (0,)) if places else None
