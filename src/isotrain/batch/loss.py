"""Turn each rank's and micro-batch's loss into the global batch's loss and gradient."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from isotrain.batch.formula import (
    Divisor,
    Formula,
    Kind,
    Term,
    adds_up,
    describe,
    evaluate,
    is_linear,
    terms_of,
    with_real_terms,
)
from isotrain.batch.partial import CONSTANT_REMEDY, WEIGHT_REMEDY, as_formula
from isotrain.batch.states import Cause, merged
from isotrain.errors import InputError, WarnOnce
from isotrain.runtime.group import Group
from isotrain.runtime.lines import Site, user_site
from isotrain.runtime.mesh import DATA_AXES, Mesh
from isotrain.sharding.batch import BatchShard
from isotrain.sharding.wrapper import full_tensor_of

# Where a backward pass starts: pairs of a tensor and its gradient, as autograd's `grad_tensors`.
Roots = list[tuple[Tensor, Tensor]]


class Key(NamedTuple):
    """The same term on every rank."""

    kind: Kind
    site: Site
    # Which one of that call's terms, for a call in a loop.
    turn: int
    shape: tuple[int, ...]


def pooling_group(mesh: Mesh) -> Group:
    """The ranks whose tallies add up."""
    return mesh.along("loss", "pp", *DATA_AXES)


def weighted(loss: Tensor, weight: Tensor | float, batch: BatchShard | None) -> Formula:
    """A loss that its author declares to be a mean over `weight` things."""
    if isinstance(weight, Tensor) and weight.numel() == 1:
        count = weight.detach().reshape(())
    elif not isinstance(weight, Tensor) and 0 <= weight < float("inf"):
        count = torch.full((), weight, dtype=torch.float64, device=loss.device)
    else:
        raise InputError(f"weight= takes one number that is 0 or more, not {weight}.")
    formula, site = as_formula(loss), user_site()
    terms = terms_of(formula)
    live = [term for term in terms if term.kind == "rows" and term.total.requires_grad]
    causes = merged(*(term.causes for term in terms))
    linear = is_linear(formula, live.__contains__)
    uses_numbers = any(term.divisors for term in terms) or any(c.is_normalizing for c in causes)
    # One count cannot describe the root of a mean, or means over different things. Theirs can.
    if not uses_numbers and (
        not linear or (len(live) > 1 and any(t.count is not None for t in live))
    ):
        return formula
    causes = tuple(cause for cause in causes if not cause.is_normalizing)
    if not linear:
        message = (
            f"The loss at {site} is a function of sums over this rank's rows, not the mean that "
            "weight= declares. Leave weight= out, and divide by tensors or use mean()."
        )
        causes += (Cause(message),)
    # With nothing to average the loss is 0/0: keep its NaN from both the value and the gradient.
    counted, values = count > 0, {term: term.local_value() for term in terms}
    guarded = {term: torch.where(counted, value, value.detach()) for term, value in values.items()}
    total = torch.where(counted, evaluate(formula, guarded).reshape(()).double() * count, 0)
    batch = next((term.batch for term in terms if term.batch), batch)
    return Term("rows", total, count, loss.dtype, Site("weight="), batch, causes)


class LossOwner:
    """Says which rank counts a term and starts its backward pass. Without a pipeline, each does."""

    def counted(self, value: Tensor) -> Tensor:
        """The detached value if this rank is the one of its pipeline to count it, else zeros."""
        return full_tensor_of(value).detach()

    def starts(self, value: Tensor) -> list[tuple[Tensor, bool]]:
        """Where this rank's backward pass starts, and whether with the value's gradient or 0."""
        return [(full_tensor_of(value), True)] if value.requires_grad else []


@dataclass(frozen=True)
class LossStructure:
    """What ranks compare to learn whether they computed the same loss."""

    keys: tuple[Key, ...]
    operations: str
    divisors: tuple[tuple[Key, Divisor], ...]
    has_gradient: bool
    # The outcomes of each `if` in a loop that a term stands under.
    branches: tuple[tuple[bool, ...], ...]
    # The sums over rows that came from no prepared loader.
    unloaded: tuple[Key, ...]


@dataclass
class LocalTotals:
    """Each term's total and count, stacked, without the autograd graph."""

    structure: LossStructure
    entries: dict[Key, Tensor]


class Loss:
    """The loss of one rank's rows, or of one micro-batch."""

    def __init__(self, formula: Formula, branches: Mapping[Site, list[bool]] | None = None) -> None:
        # Totals are pooled as float64.
        self.formula = formula = with_real_terms(formula)
        self._starts: dict[Term, list[tuple[Tensor, bool]]] | None = None
        self.terms: dict[Key, Term] = {}
        turns: Counter[tuple[Kind, Site]] = Counter()
        for term in terms_of(formula):
            turns[name := (term.kind, term.site)] += 1
            self.terms[Key(*name, turns[name], (*term.total.shape,))] = term
        terms = self.terms.items()
        guards = {term.guard for _, term in terms}
        self.structure = LossStructure(
            tuple(self.terms),
            describe(formula),
            tuple((key, divisor) for key, term in terms for divisor in term.divisors),
            any(term.total.requires_grad for _, term in terms),
            tuple(
                (*some,) for site, some in (branches or {}).items() if some[1:] and site in guards
            ),
            tuple(key for key, t in terms if t.count is None and t.batch and t.batch.total is None),
        )

    def totals(self, owner: LossOwner, device: torch.device) -> LocalTotals:
        entries = {}
        for key, term in self.terms.items():
            count = term.count
            if not isinstance(count, Tensor):
                count = torch.full((), count or 0, dtype=torch.float64, device=device)
            pair = [
                owner.counted(value).to(device, torch.float64, non_blocking=True).expand(key.shape)
                for value in (term.total, count)
            ]
            entry = torch.stack(pair)
            entries[key] = torch.zeros_like(entry) if _is_dummy(term) else entry
        return LocalTotals(self.structure, entries)

    def starts(self, owner: LossOwner) -> list[Tensor]:
        """The tensors of `roots`, which are known before the totals are."""
        return [start for some in self._starts_of(owner).values() for start, _ in some]

    def _starts_of(self, owner: LossOwner) -> dict[Term, list[tuple[Tensor, bool]]]:
        if self._starts is None:
            live = (term for term in self.terms.values() if term.total.requires_grad)
            self._starts = {term: owner.starts(term.total) for term in live}
        return self._starts

    def roots(
        self, values: dict[Term, Tensor], factors: dict[Term, Tensor], owner: LossOwner
    ) -> Roots:
        """Where backward starts, given each term's global value and its total's factor in that."""
        live = [term for term in self.terms.values() if term.total.requires_grad]
        slopes: Sequence[Tensor | int] = [1] * len(live)
        if live and not isinstance(self.formula, Term):
            leaves = {term: values[term].detach().requires_grad_(term in live) for term in values}
            with torch.enable_grad():
                result = evaluate(self.formula, leaves).sum()
            slopes = torch.autograd.grad(result, [leaves[t] for t in live], materialize_grads=True)
        roots = []
        for term, slope in zip(live, slopes, strict=True):
            # A dummy sample still runs backward, since other ranks wait for its collectives.
            counts = (factors[term] != 0) & (not _is_dummy(term))
            gradient = torch.where(counts, slope * factors[term], 0).expand(term.total.shape)
            gradient = gradient.to(term.total.device, term.total.dtype)
            for start, has_gradient in self._starts_of(owner)[term]:
                roots.append((start, gradient if has_gradient else torch.zeros_like(start)))
        return roots


class GlobalTotals:
    """The global batch's total and count for each term, by one all-reduce."""

    def __init__(
        self, totals: Sequence[LocalTotals], mesh: Mesh, warn: WarnOnce, sightings: Counter[object]
    ) -> None:
        self._mesh, self._warn = mesh, warn
        structures = list(dict.fromkeys(each.structure for each in totals))
        codes = mesh.rollcall.meet("backward", [zlib.crc32(repr(structures).encode())])
        if any(code != codes[0] for code in codes):
            gathered = mesh.host_data.gather_objects(structures)
            structures = list(dict.fromkeys(each for some in gathered for each in some))
        self._fullest = max(structures, key=lambda structure: len(structure.keys))
        self._has_gradient = any(structure.has_gradient for structure in structures)
        self._everywhere = all(structure.keys == self._fullest.keys for structure in structures)
        self._counts = _divisors_that_count(structures, warn)
        _warn_of_differences(structures, self._fullest, warn)

        keys = list(dict.fromkeys(key for structure in structures for key in structure.keys))
        shapes = [torch.Size((2, *key.shape)) for key in keys]
        sizes = [shape.numel() for shape in shapes]
        pooled = torch.zeros(sum(sizes), dtype=torch.float64, device=mesh.device)
        parts = zip(keys, pooled.split(sizes), shapes, strict=True)
        self.entries = {key: part.view(shape) for key, part, shape in parts}
        for each in totals:
            for key, entry in each.entries.items():
                self.entries[key] += entry
        pooling_group(mesh).all_reduce(pooled)

        for key in totals[0].entries:
            if key.kind == "untraced" or key in self._fullest.unloaded:
                # Looking waits for the device, so it is done ever more rarely.
                sightings[key] += 1
                if sightings[key].bit_count() == 1:
                    self._check(key, [t.entries[key] for t in totals if key in t.entries])

    def _check(self, key: Key, own: list[Tensor]) -> None:
        """What no row went into is the same everywhere, and different rows have different sums."""
        total, count = self.entries[key]
        if key.kind == "untraced":
            values = [value for value, counted in own if counted.any()]
            mean = total / count
            if not all(
                torch.allclose(value, mean, 1e-4, 1e-12, equal_nan=True) for value in values
            ):
                self._warn(
                    f"untraced {key.site}",
                    f"A term of the loss at {key.site} differs between ranks or micro-batches, but "
                    "came from no prepared loader or model, or by a way that isotrain cannot "
                    "follow. So it is averaged. Look for a number that depends on the rank, and "
                    "for TorchScript or a C++ extension outside the model's blocks. "
                    f"{WEIGHT_REMEDY}",
                )
        elif (ranks := self._mesh.data.size) > 1 and total.any():
            if not torch.allclose(torch.stack(own).sum(0)[0] * ranks, total, 1e-12, 0):
                return
            self._warn(
                f"unloaded {key.site}",
                f"{key.site} sums rows that came from no prepared loader. Every rank seems to "
                f"have the same, so they count {ranks} times. Take them from a prepared loader.",
            )

    def require_gradient(self) -> None:
        # One rank's rows may reach no weight, but not every rank's.
        if not self._has_gradient:
            raise InputError(
                "The loss does not require a gradient. Compute it outside torch.no_grad(), from "
                "weights that are not frozen."
            )

    def roots(self, loss: Loss, owner: LossOwner) -> Roots:
        factors = {}
        for key, term in loss.terms.items():
            count = self.entries[key][1]
            is_sum = term.count is None
            factors[term] = (
                torch.ones_like(count) if is_sum else torch.where(count > 0, 1 / count, 0)
            )
        return loss.roots(self.values(loss), factors, owner)

    def value(self, losses: Sequence[Loss]) -> Tensor:
        """The global loss. Where only some ranks computed a term, it comes from one of those."""
        full = [loss for loss in losses if loss.structure.keys == self._fullest.keys]
        loss = (full or losses)[0]
        value = evaluate(loss.formula, self.values(loss)).detach()
        if not self._everywhere:
            has_all = self._mesh.host_data.gather_numbers([bool(full)])
            self._mesh.data.broadcast(value, has_all.index([1]))
        return value

    def values(self, loss: Loss) -> dict[Term, Tensor]:
        values = {}
        for key, term in loss.terms.items():
            total, count = self.entries[key]
            summed = term.count is None or key in self._counts
            values[term] = (total if summed else total / count).to(term.dtype)
        return values


def _is_dummy(term: Term) -> bool:
    return term.batch is not None and term.batch.dummy


def _divisors_that_count(structures: list[LossStructure], warn: WarnOnce) -> set[Key]:
    """The divisors to add up over ranks. The others are constants."""
    seen: dict[Key, list[Divisor]] = {}
    for key, divisor in (item for each in structures for item in each.divisors):
        seen.setdefault(key, []).append(divisor)
    counts = {key for key, divisors in seen.items() if adds_up(divisors)}
    for key in counts:
        if not all(divisor.is_certain for divisor in seen[key]):
            warn(
                f"divisor {key.site}",
                f"{key.site} divides a sum over rows by {seen[key][0].number}, which is taken as a "
                "count of this rank's rows or tokens, and added up over the ranks. "
                f"{WEIGHT_REMEDY} {CONSTANT_REMEDY}",
            )
    return counts


def _warn_of_differences(
    structures: list[LossStructure], fullest: LossStructure, warn: WarnOnce
) -> None:
    # A term that only some ranks have, such as one under `if mask.any():`, is exact.
    for other in structures:
        if other is fullest:
            continue
        topic = f"different losses at {(site := user_site())}"
        # The terms of one call are told apart only by their order.
        lacking = {key.site for key in {*fullest.keys} - {*other.keys} if key.kind == "rows"}
        repeated = {key.site for key in fullest.keys if key.kind == "rows" and key.turn > 1}
        same_terms = other.keys == fullest.keys
        if lacking & repeated or other.branches != fullest.branches:
            warn(
                topic,
                f"A loop adds a term to the loss at {site} on some ranks and not on others, so the "
                "terms cannot be matched. Add every term on every rank: a mean over no rows is "
                "allowed.",
            )
        elif not {*other.keys} <= {*fullest.keys} or (
            same_terms and other.operations != fullest.operations
        ):
            warn(
                topic,
                f"The ranks computed different losses at {site}: {fullest.operations} and "
                f"{other.operations}. A number that was read from this rank's rows is the likely "
                f"cause. {WEIGHT_REMEDY}",
            )
