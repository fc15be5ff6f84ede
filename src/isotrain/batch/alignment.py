"""Apply a rule's signature to the operands' states: on which label are the rows, in and out?"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from isotrain.batch.causes import Problem
from isotrain.batch.rules import Signature
from isotrain.batch.states import Positional, Replicated, RowState, Shard, Unknown

# The operands that have a state.
Tracked = list[tuple[Tensor, RowState]]


@dataclass
class Alignment:
    """The label on which all of a call's shards have their rows, or the `problem` if none."""

    shard: Shard
    label: Hashable = None
    length: int = 0
    problem: Problem | None = None

    def result(self, signature: Signature | None, number: int, output: Tensor) -> Shard | None:
        """The state of the call's result with this `number`, if it is a shard."""
        if self.problem or signature is None:
            return None
        if (dim := result_dim(signature, number, output.ndim, self.label)) is None:
            return None
        shard = self.shard
        ambiguous = shard.ambiguous and output.shape[dim + 1 : dim + 2] == (1,)
        if (dim, ambiguous) != (shard.dim, shard.ambiguous):
            shard = replace(shard, dim=dim, ambiguous=ambiguous)
        if signature.regroup is not None:
            return signature.regroup(shard, number)
        return shard if output.size(dim) == self.length else None


def align(signature: Signature | None, tracked: Tracked) -> Alignment:
    states = {id(x): state for x, state in tracked}
    shards = [state for _, state in tracked if type(state) is Shard]
    found = Alignment(next((shard for shard in shards if shard.batch.packed), shards[0]))
    if signature is None:
        return replace(found, problem=Problem.NO_RULE)
    if sum(type(states.get(id(x))) is Shard for x, _ in signature.operands) < len(shards):
        return replace(found, problem=Problem.ACROSS)
    for x, labels in signature.operands:
        if type(state := states.get(id(x))) is not Shard:
            continue
        label, length = _label(labels, state.dim), x.size(state.dim)
        if label is None:
            return replace(found, problem=Problem.ACROSS)
        if state.ambiguous and _reduces_one_of_two(signature, labels, state.dim):
            return replace(found, problem=Problem.AMBIGUOUS)
        if found.label is None:
            found.label, found.length = label, length
        alike = signature.joins or state.lines_up_with(found.shard)
        if label != found.label or not alike or (length != found.length and not signature.regroup):
            return replace(found, problem=Problem.PAIRS)
    for x, labels in signature.operands:
        if found.label in labels and (state := states.get(id(x))) is not None:
            dim = labels.index(found.label)
            if isinstance(state, Positional) and dim in state.dims:
                return replace(found, problem=Problem.POSITIONS)
            is_drawn = isinstance(state, Replicated) and state.is_drawn
            if is_drawn and x.size(dim) > 1 and x.stride(dim):
                return replace(found, problem=Problem.DRAWN)
    return found


def without_rows(
    signature: Signature | None,
    tracked: Tracked,
    shapes: Sequence[Sequence[int]],
    number: int,
    output: Tensor,
) -> RowState | None:
    """The state of a result that no row went into. `shapes` are the operands', before the call.

    It is `Unknown`, still without its cause, if its values depend on this rank's row count.
    """
    if replicated := [state for _, state in tracked if isinstance(state, Replicated)]:
        return min(replicated, key=lambda state: state.is_drawn)
    positions = [(x, state) for x, state in tracked if isinstance(state, Positional)]
    operands = signature.operands if signature else ()
    rearranges = signature is not None and (signature.rearranges or signature.joins)
    dims, sized, batch, is_spread = set[int](), set[int](), None, signature is None
    for (x, state), shape in zip(positions, shapes, strict=True):
        labels = next((labels for listed, labels in operands if listed is x), ())
        moved = _moved(signature, labels, number, output.ndim) if signature else {}
        if state.batch and not (state.sized & moved.keys() or (rearranges and not state.dims)):
            return Unknown(state.batch)
        is_spread |= any(shape[dim] > 1 for dim in state.dims - moved.keys())
        dims |= {moved[dim] for dim in state.dims & moved.keys()}
        sized |= {moved[dim] for dim in state.sized & moved.keys()}
        batch = batch or state.batch
    if is_spread and any(state.dims for _, state in positions):
        # Positions were moved across dimensions, and may lie along any that the call has made.
        kept = _result_labels(signature, number, output.ndim) if signature else ()
        dims |= {d for d in range(output.ndim) if _label(kept, d) is None and output.size(d) > 1}
    if not (dims or sized):
        return None
    result = Positional(frozenset(dims), sized=frozenset(sized), batch=batch if sized else None)
    first = positions[0][1]
    if signature and signature.rearranges and not is_spread and len(dims) == len(first.dims) == 1:
        same_length = output.size(*dims) == shapes[0][min(first.dims)]
        counts = first.counts and same_length
        return replace(result, counts=counts, selection=first.selection, among=first.among)
    return result


def _moved(
    signature: Signature, labels: Sequence[Hashable], number: int, ndim: int
) -> dict[int, int]:
    """For each dimension of an operand that is kept apart, its place in the result."""
    found = {dim: result_dim(signature, number, ndim, label) for dim, label in enumerate(labels)}
    return {dim: place for dim, place in found.items() if place is not None}


def _label(labels: Sequence[Hashable], dim: int) -> Hashable:
    return labels[dim] if dim < len(labels) else None


def _reduces_one_of_two(signature: Signature, labels: Sequence[Hashable], dim: int) -> bool:
    pair = _label(labels, dim), _label(labels, dim + 1)
    return len({label is None or label in signature.summed for label in pair}) > 1


def _result_labels(signature: Signature, number: int, ndim: int) -> Sequence[Hashable]:
    labels: Any = signature.results
    labels = labels[number] if isinstance(labels, list) else labels
    return [each for each in labels if each is not None] if ndim < len(labels) else labels


def result_dim(signature: Signature, number: int, ndim: int, label: Hashable) -> int | None:
    labels = _result_labels(signature, number, ndim)
    return labels.index(label) if label is not None and label in labels else None
