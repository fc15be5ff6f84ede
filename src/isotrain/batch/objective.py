"""Turn each rank's and micro-batch's loss into the global batch's loss and gradient."""

from __future__ import annotations

import dataclasses
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from isotrain.batch.formula import Formula, Step, Term, describe, evaluate, fold, terms_of
from isotrain.batch.recorder import as_formula
from isotrain.batch.share import Share
from isotrain.errors import InputError, WarnOnce
from isotrain.runtime.group import Group
from isotrain.runtime.mesh import DATA_AXES, Mesh
from isotrain.sharding.wrapper import operation_name

# The same term on every rank: its kind, its line, which one of that line, and its shape.
Key = tuple[str, str, int, tuple[int, ...]]
Seeds = list[tuple[Tensor, Tensor]]

_REMEDY = "If the loss is a mean over n things on this rank, call engine.backward(loss, weight=n)."


def pooling_group(mesh: Mesh) -> Group:
    """The ranks whose tallies add up."""
    return mesh.along("loss", "pp", *DATA_AXES)


def weighted(loss: Tensor, weight: Tensor | float, share: Share | None) -> Term:
    """A loss that its author declares to be a mean over `weight` things."""
    if isinstance(weight, Tensor) and weight.numel() == 1:
        count = weight.detach().reshape(())
    elif not isinstance(weight, Tensor) and 0 <= weight < float("inf"):
        count = torch.full((), weight, dtype=torch.float64, device=loss.device)
    else:
        raise InputError(f"weight= takes one number that is 0 or more, not {weight}.")
    # With nothing to average the loss is 0/0: keep its NaN from both the value and the gradient.
    formula, counted = as_formula(loss), count > 0
    values = {term: term.local_value() for term in terms_of(formula)}
    guarded = {term: torch.where(counted, value, value.detach()) for term, value in values.items()}
    total = torch.where(counted, evaluate(formula, guarded).reshape(()).double() * count, 0)
    shares = (term.share for term in values if term.share)
    share = next(shares, share)
    return Term(
        "rows", total, count, loss.dtype, "", share and dataclasses.replace(share, doubt=None)
    )


class Holder:
    """Says which rank counts a term and starts its backward pass. Without a pipeline, each does."""

    def held(self, value: Tensor) -> Tensor:
        """The detached value if this rank is the one of its pipeline to count it, else zeros."""
        return value.detach().clone()

    def seeds(self, value: Tensor, gradient: Tensor) -> Seeds:
        return [(value, gradient)] if value.requires_grad else []


@dataclass(frozen=True)
class Outline:
    """What ranks compare to learn whether they computed the same loss."""

    keys: tuple[Key, ...]
    steps: str
    divisors: tuple[tuple[Key, float, bool], ...]
    has_gradient: bool
    # The outcomes of each `if` that stands in a loop, just above a term.
    branches: tuple[tuple[bool, ...], ...]


class Loss:
    """The loss of one rank's rows, or of one micro-batch."""

    def __init__(self, formula: Formula, branches: Mapping[str, list[bool]] | None = None) -> None:
        self.formula = formula
        self.terms: dict[Key, Term] = {}
        seen: Counter[tuple[str, str]] = Counter()
        for term in terms_of(formula):
            seen[term.kind, term.site] += 1
            self.terms[term.kind, term.site, seen[term.kind, term.site], (*term.total.shape,)] = (
                term
            )
        divisors = tuple(
            (key, term.number, term.counts_rows)
            for key, term in self.terms.items()
            if term.kind == "divisor"
        )
        has_gradient = any(term.total.requires_grad for term in self.terms.values())
        guards = tuple(
            tuple(outcomes)
            for line, outcomes in (branches or {}).items()
            if len(outcomes) > 1 and any(_is_just_above(line, site) for _, site in seen)
        )
        self.outline = Outline(tuple(self.terms), describe(formula), divisors, has_gradient, guards)

    def tally(self, holder: Holder, device: torch.device) -> Tally:
        """Each term's total and count, without the autograd graph."""
        entries = {}
        for key, term in self.terms.items():
            count = term.count
            if not isinstance(count, Tensor):
                count = torch.full((), count or 0, dtype=torch.float64, device=device)
            pair = [
                holder.held(value).to(device, torch.float64, non_blocking=True).expand(key[3])
                for value in (term.total, count)
            ]
            entry = torch.stack(pair)
            entries[key] = torch.zeros_like(entry) if _is_filler(term) else entry
        return Tally(self.outline, entries)

    def seeds(
        self, values: dict[Term, Tensor], shares: dict[Term, Tensor], holder: Holder
    ) -> Seeds:
        """Where backward starts, given each term's global value and its total's part in that."""
        live = [term for term in self.terms.values() if term.total.requires_grad]
        if not live:
            return []
        leaves = {term: values[term].detach().requires_grad_(term in live) for term in values}
        with torch.enable_grad():
            result = evaluate(self.formula, leaves).sum()
        slopes = torch.autograd.grad(result, [leaves[t] for t in live], materialize_grads=True)
        seeds = []
        for term, slope in zip(live, slopes, strict=True):
            # A filler row still runs backward, since other ranks wait for its collectives.
            counts = (shares[term] != 0) & (not _is_filler(term))
            gradient = torch.where(counts, slope * shares[term], 0)
            seeds += holder.seeds(term.total, gradient.to(term.total.device, term.total.dtype))
        return seeds

    def warn_of_doubts(self, warn: WarnOnce) -> None:
        for term in self.terms.values():
            if term.kind == "unknown":
                warn(
                    "unknown reduction",
                    f"The loss at {term.site} has a term whose reduction over the batch was not "
                    f"recognised, so it is taken as a mean over rows. {_REMEDY} For a maximum or "
                    "another statistic of the batch, reduce engine.gather(x).",
                )
            elif term.share is not None and term.share.doubt:
                warn(term.share.doubt, term.share.doubt)
        if _divides_by_a_count(self.formula):
            warn(
                "hand-made mean",
                "The loss divides a sum by a count of its own, which is not a reduction that torch "
                f"names. Both are taken to add up over the ranks' rows. {_REMEDY}",
            )


@dataclass
class Tally:
    outline: Outline
    entries: dict[Key, Tensor]


class Ledger:
    """The global batch's total and count for each term. Every rank makes it together."""

    def __init__(self, tallies: Sequence[Tally], mesh: Mesh, warn: WarnOnce) -> None:
        self._mesh = mesh
        outlines = list(dict.fromkeys(tally.outline for tally in tallies))
        codes = mesh.rollcall.meet("backward", [zlib.crc32(repr(outlines).encode())])
        if any(code != codes[0] for code in codes):
            gathered = mesh.host_data.gather_objects(outlines)
            outlines = list(dict.fromkeys(outline for some in gathered for outline in some))
        self._fullest = max(outlines, key=lambda outline: len(outline.keys))
        self.has_gradient = any(outline.has_gradient for outline in outlines)
        self._everywhere = all(outline.keys == self._fullest.keys for outline in outlines)
        self._counts = _divisors_that_count(outlines, warn)
        _warn_of_differences(outlines, self._fullest, warn)

        keys = list(dict.fromkeys(key for outline in outlines for key in outline.keys))
        shapes = [torch.Size((2, *key[3])) for key in keys]
        sizes = [shape.numel() for shape in shapes]
        pooled = torch.zeros(sum(sizes), dtype=torch.float64, device=mesh.device)
        parts = zip(keys, pooled.split(sizes), shapes, strict=True)
        self.entries = {key: part.view(shape) for key, part, shape in parts}
        for tally in tallies:
            for key, entry in tally.entries.items():
                self.entries[key] += entry
        pooling_group(mesh).all_reduce(pooled)

    def seeds(self, loss: Loss, holder: Holder) -> Seeds:
        shares = {}
        for key, term in loss.terms.items():
            count = self.entries[key][1]
            mean_share = torch.where(count > 0, 1 / count, 0)
            shares[term] = torch.ones_like(count) if term.count is None else mean_share
        return loss.seeds(self._values(loss), shares, holder)

    def value(self, losses: Sequence[Loss]) -> Tensor:
        """The global loss. Where only some ranks computed a term, it comes from one of those."""
        full = [loss for loss in losses if loss.outline.keys == self._fullest.keys]
        loss = (full or losses)[0]
        value = evaluate(loss.formula, self._values(loss)).detach()
        if not self._everywhere:
            has_all = self._mesh.host_data.gather_numbers([bool(full)])
            self._mesh.data.broadcast(value, has_all.index([1]))
        return value

    def _values(self, loss: Loss) -> dict[Term, Tensor]:
        values = {}
        for key, term in loss.terms.items():
            total, count = self.entries[key]
            summed = term.count is None or key in self._counts
            values[term] = (total if summed else total / count).to(term.dtype)
        return values


def _is_just_above(line: str, other: str) -> bool:
    (file, _, number), (other_file, _, other_number) = line.rpartition(":"), other.rpartition(":")
    return file == other_file != "" and 0 <= int(other_number) - int(number) <= 4


def _is_filler(term: Term) -> bool:
    return term.share is not None and term.share.filler


def _divides_by_a_count(formula: Formula) -> bool:
    found = []

    def sums_only(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if operation_name(step.func) in ("div", "div_") and args[:2] == (True, True):
            found.append(all(isinstance(arg, Term | Step) for arg in step.arguments[0][:2]))
        return any(arg is True for arg in args)

    fold(formula, lambda t: t.kind == "rows" and t.count is None and not t.total.ndim, sums_only)
    return any(found)


def _divisors_that_count(outlines: list[Outline], warn: WarnOnce) -> set[Key]:
    """The divisors to add up over ranks. The others are constants."""
    seen: dict[Key, list[tuple[float, bool]]] = {}
    for key, number, counts_rows in (item for each in outlines for item in each.divisors):
        seen.setdefault(key, []).append((number, counts_rows))
    counts = set()
    for key, cases in seen.items():
        if len({number for number, _ in cases}) > 1 or all(counts_rows for _, counts_rows in cases):
            counts.add(key)
            warn(
                "hand-made mean",
                f"{key[1]} divides a sum over rows by {cases[0][0]}, which is taken as a count of "
                f"this rank's rows or tokens, and added up over the ranks. {_REMEDY} If it is a "
                "constant, multiply by its inverse instead.",
            )
    return counts


def _warn_of_differences(outlines: list[Outline], fullest: Outline, warn: WarnOnce) -> None:
    # A term that only some ranks have, such as one under `if mask.any():`, is exact.
    for other in outlines:
        same_terms = other.keys == fullest.keys
        # Terms from one line are told apart only by their order.
        lacking = {key[1] for key in {*fullest.keys} - {*other.keys} if key[0] == "rows"}
        repeated = {key[1] for key in fullest.keys if key[0] == "rows" and key[2] > 1}
        if lacking & repeated or other.branches != fullest.branches:
            warn(
                "different losses",
                "A loop adds a term to the loss on some ranks and not on others, so the terms "
                "cannot be matched. Add every term on every rank: a mean over no rows is allowed.",
            )
        if not set(other.keys) <= set(fullest.keys) or (
            same_terms and other.steps != fullest.steps
        ):
            warn(
                "different losses",
                f"The ranks computed different losses: {fullest.steps} and {other.steps}. A number "
                f"that was read from this rank's rows is the likely cause. {_REMEDY}",
            )
