"""Each tensor's one state with respect to the global batch, in DTensor's words.

| State | The tensor that one process would have |
|---|---|
| `Shard` | The ranks' tensors, concatenated along a dimension |
| `Partial` | A formula over sums that add up over the ranks |
| `Replicated` | This one: it was computed from the whole batch |
| `Positional` | Like `arange(len(x))`: longer, with other values, if its length counts rows |
| `Unknown` | Something else, for a known cause |
| None | No row went into it. Where it spans a sharded dimension, it is taken as this rank's rows |
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from isotrain.sharding.batch import BatchShard

STATE = "_isotrain"
_MOST_CAUSES = 16


class RowState:
    """Rides on a tensor as an attribute. A saved tensor loses it."""

    def __reduce__(self) -> Any:
        # Something that `torch.load(weights_only=True)` accepts.
        return OrderedDict, ()

    def carried_to(self, source: Tensor, copy: Tensor) -> RowState:
        return self


@dataclass(frozen=True)
class Replicated(RowState):
    # From the random stream that the ranks share, so that it has no numbers for each rank's rows.
    is_drawn: bool = False


REPLICATED, DRAWN = Replicated(), Replicated(is_drawn=True)


class Segment(NamedTuple):
    """A stretch of a sharded dimension that is sharded by itself, and its relative length."""

    weight: int
    dummy: bool


@dataclass(frozen=True, eq=False)
class Shard(RowState):
    """Sharded along `dim`, in rank order.

    After `cat([a, b])`, one process has all of `a` and then all of `b`. So the dimension has two
    `segments`, as with DTensor's strided shards. With only one, that is empty.
    """

    batch: BatchShard
    dim: int = 0
    segments: tuple[Segment, ...] = ()
    # Stands for the boolean mask that chose these entries, whose count depends on the data.
    mask: object | None = None
    # The mask chose from several segments, whose boundaries are lost.
    scattered: bool = False
    # A single row, which could as well be the dimension of length 1 after `dim`.
    ambiguous: bool = False

    def lines_up_with(self, other: Shard) -> bool:
        if self.scattered or other.scattered:
            return self.mask is other.mask
        return self.segments == other.segments

    def all_segments(self) -> tuple[Segment, ...]:
        return self.segments or (Segment(1, self.batch.dummy),)

    def lengths(self, length: int) -> list[int]:
        """Each segment's length, in a dimension of this `length`."""
        weights = [segment.weight for segment in self.all_segments()]
        return [length * weight // (sum(weights) or 1) for weight in weights]


def segments_of(parts: Iterable[tuple[int, bool]]) -> tuple[Segment, ...]:
    """The segments with these lengths, each a dummy's or not."""
    parts = list(parts)
    unit = math.gcd(*(length for length, _ in parts)) or 1
    return tuple(Segment(length // unit, dummy) for length, dummy in parts) if parts[1:] else ()


class Cause(NamedTuple):
    """Why a tensor may differ from one process's. The message has the line and the remedy."""

    message: str
    # It only concerns what a loss is divided by, which `weight=` declares.
    is_normalizing: bool = False
    # The rules lost track, as in routing tokens to experts. The rows may well have stayed apart.
    is_opaque: bool = False

    @property
    def is_final(self) -> bool:
        """Whether neither `weight=` nor a probe can clear it."""
        return not (self.is_normalizing or self.is_opaque)


@dataclass(frozen=True, eq=False)
class Unknown(RowState):
    """Rows went in, in a way that may not be exact. Without a cause, it is taken on trust."""

    batch: BatchShard
    causes: tuple[Cause, ...] = ()

    def also(self, causes: Iterable[Cause]) -> Unknown:
        return Unknown(self.batch, merged(self.causes, causes))


def merged(*causes: Iterable[Cause]) -> tuple[Cause, ...]:
    return tuple(dict.fromkeys(cause for some in causes for cause in some))[:_MOST_CAUSES]


@dataclass(frozen=True)
class Positional(RowState):
    """No row went into it, but its values depend on the position along `dims`.

    If it `counts`, they are the positions themselves: all, or those that `selection` has.
    It was made with `sized` dimensions as long as the row count that the loop had read of `batch`.
    """

    dims: frozenset[int]
    counts: bool = False
    selection: Shard | None = field(default=None, compare=False)
    sized: frozenset[int] = frozenset()
    batch: BatchShard | None = field(default=None, compare=False)
    # The length and the `mask` of the dimension that `selection` chose from.
    among: tuple[int, object] | None = field(default=None, compare=False)


def state_of(tensor: Tensor) -> RowState | None:
    state = tensor.__dict__.get(STATE)
    return state if isinstance(state, RowState) else None


def is_untraced(tensor: Tensor) -> bool:
    """Whether at most its size is known to come from the batch."""
    return (state := state_of(tensor)) is None or (isinstance(state, Positional) and not state.dims)


def set_state(tensor: Tensor, state: RowState | None) -> None:
    tensor.__dict__[STATE] = state


def with_state_of(source: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, which holds the values of `source` in another form."""
    state = state_of(source)
    set_state(tensor, state and state.carried_to(source, tensor))
    return tensor


def batch_of(tensors: Iterable[Tensor]) -> BatchShard | None:
    """The rows that went into the first of `tensors` that has any."""
    states = map(state_of, tensors)
    return next((state.batch for state in states if isinstance(state, Shard | Unknown)), None)
