"""What a rule says of a call: a label for each dimension, as in einsum. And the usual forms."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from isotrain.batch.states import Shard

# None marks a dimension that the call acts across.
Labels = Sequence[Hashable | None]
Operand = tuple[Any, Labels]


class Signature(NamedTuple):
    """Along a label, each index of the results depends on that index of the operands alone.

    The call acts across all dimensions of an operand that is not listed. Labels may stop short of
    a tensor's last dimension. A result with fewer dimensions than labels has lost those of None.
    """

    operands: Sequence[Operand]
    # For all results alike, or in a list for each.
    results: Labels | list[Labels]
    # The call adds up over these labels, so that its results on shards add up too.
    summed: Collection[Hashable] = ()
    # If the sharded dimension's length changes: from the operands' state with its new `dim`, and
    # the number of a result, to that result's state. None if it is no shard.
    regroup: Callable[[Shard, int], Shard | None] | None = None
    # The operands are laid end to end, so their segments need not line up.
    joins: bool = False
    # The results' elements are the first operand's.
    rearranges: bool = False
    # Indexes that only number the rows, as in `x[arange(len(x)), last]`.
    row_numbers: Sequence[Tensor] = ()
    # For a call that is given sizes: runs it, with a function applied to those along the rows.
    rescaled: Callable[[Callable[[int], int]], Any] | None = None
    # It holds only for arguments that were made from this rank's rows.
    is_local: bool = False


@dataclass(slots=True)
class Call:
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Whether the code has read a sharded tensor's size. If not, the sizes it gives are constants.
    knows_sizes: bool

    @property
    def x(self) -> Any:
        return self.args[0] if self.args else self.get(0, "input", "tensors", "tensor")

    def get(self, position: int, *names: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)

    def rest(self, position: int, *names: str) -> tuple[int, ...]:
        """Numbers that come one by one from `position` on, or as one sequence."""
        first = self.get(position, *names, default=())
        return tuple(
            map(
                operator.index,
                first if isinstance(first, Sequence) else self.args[position:] or [first],
            )
        )

    def tensors(self) -> list[Tensor]:
        return [x for x in (*self.args, *self.kwargs.values()) if isinstance(x, Tensor)]

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        """The shape that the code sees."""
        return tuple(tensor.shape)

    def scales(self, shard: Shard, old: int, new: int, is_inferred: bool) -> bool:
        """Whether a segment's `new` length grows with the batch, as `old` does."""
        unit = old if old % shard.batch.rows else shard.batch.rows
        return is_inferred or (self.knows_sizes and new % (unit or 1) == 0)


# None, or an exception for arguments that the rule does not expect, means that it has no rule.
Rule = Callable[[Call], Signature | None]


def dims_of(given: Any, ndim: int) -> set[int]:
    """What a `dim` argument names, counted from the front. None, or nothing, names them all."""
    if given is None or isinstance(given, bool) or (isinstance(given, Sequence) and not given):
        return set(range(ndim))
    listed = given if isinstance(given, Sequence) else [given]
    return {operator.index(dim) % max(ndim, 1) for dim in listed}


def all_but(dims: Collection[int], ndim: int) -> tuple[int | None, ...]:
    return tuple(None if dim in dims else dim for dim in range(ndim))


def broadcast(tensors: Iterable[Tensor], labels: Labels) -> list[Operand]:
    """Operands that line up with `labels` from the right."""
    return [(x, labels[len(labels) - x.ndim :]) for x in tensors]


def pointwise(call: Call) -> Signature:
    tensors = call.tensors()
    labels = range(max(x.ndim for x in tensors))
    return Signature(broadcast(tensors, labels), labels)


def same(call: Call) -> Signature:
    """A copy or a cast. Another tensor among the arguments gives only its type."""
    labels = range(call.x.ndim)
    return Signature([(call.x, labels)], labels, rearranges=True)


def across(call: Call, dims: Any, sums: bool = False) -> Signature:
    x = call.x
    labels = all_but(dims := dims_of(dims, x.ndim), x.ndim)
    if sums:
        return Signature([(x, range(x.ndim))], labels, summed=dims)
    return Signature([(other, labels) for other in call.tensors() if other.ndim == x.ndim], labels)


def along(position: int, default: int | None = None, sums: bool = False) -> Rule:
    """It acts across the dimensions that the argument at `position` names."""
    return lambda call: across(
        call, call.get(position, "dim", "dims", "axis", default=default), sums
    )


def trailing(count: int | Callable[[Call], int], operands: int = 1) -> Rule:
    """It acts across the last `count` dimensions of its first `operands` tensors."""

    def rule(call: Call) -> Signature:
        last = count if isinstance(count, int) else count(call)
        tensors = call.tensors()[:operands]
        kept = range(max(max(x.ndim for x in tensors) - last, 0))
        return Signature(broadcast(tensors, (*kept, *[None] * last)), kept)

    return rule


def leading(operands: int = 1, least: int = 2) -> Rule:
    """It keeps only the first dimension apart, in a call with at least `least` dimensions."""

    def rule(call: Call) -> Signature | None:
        batched = [(x, (0,)[: x.ndim]) for x in call.tensors()[:operands]]
        return Signature(batched, (0,)) if call.x.ndim >= least else None

    return rule
