"""A plan, as data that knows nothing of ranks."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

ROLES = ("column", "row", "embedding", "head", "replicated")


@dataclass(frozen=True)
class Units:
    """A dimension's indices, sorted into `count` units that must each stay on one rank."""

    count: int
    members: bytes = field(repr=False)

    @staticmethod
    def of(count: int, members: ArrayLike) -> Units:
        return Units(count, np.asarray(members, np.int32).tobytes())

    @property
    def array(self) -> NDArray[np.int32]:
        return np.frombuffer(self.members, np.int32)


@dataclass(frozen=True)
class ParamPlan:
    """A parameter's role, and the dimension that is split, if any.

    `units` are the ways to split it, coarsest first: by key heads, then by query heads.
    """

    shape: tuple[int, ...]
    role: str = "replicated"
    dim: int | None = None
    units: tuple[Units, ...] = ()
    # Whether dimension 0 runs over experts. With `ep`, which spreads those, they are not split.
    of_experts: bool = False

    def owners(self, ranks: int) -> NDArray[np.int64]:
        """For each index of `dim`, the rank that holds it."""
        assert self.dim is not None, "the parameter is split"
        if not self.units:
            return np.arange(self.shape[self.dim]) * ranks // self.shape[self.dim]
        units = next((units for units in self.units if units.count >= ranks), self.units[-1])
        return units.array.astype(np.int64) * ranks // units.count

    def describe(self) -> str:
        """The role, and what is special about the split."""
        if self.dim is None or not self.units:
            return self.role
        coarse, fine = self.units[0], self.units[-1]
        parts = 1 + int(np.count_nonzero(np.diff(fine.array) < 0))
        notes = [f"{parts} fused parts"] * (parts > 1)
        if self.of_experts:
            notes += ["in each expert"]
        elif fine.count * parts < self.shape[self.dim]:
            notes += [f"{fine.count} heads"]
        notes += [f"in {coarse.count} groups"] * (coarse.count < fine.count)
        return f"{self.role} ({', '.join(notes)})".replace(", in", " in") if notes else self.role


@dataclass(frozen=True)
class Plan:
    """An entry for each name in `named_parameters()`."""

    entries: Mapping[str, ParamPlan]

    @property
    def replicated(self) -> list[str]:
        """The parameters that every tensor rank holds in full."""
        return [name for name, entry in self.entries.items() if entry.dim is None]

    @property
    def replicated_share(self) -> float:
        total = sum(math.prod(entry.shape) for entry in self.entries.values())
        return sum(self._replicated_sizes().values()) / max(total, 1)

    def replicated_summary(self) -> str:
        largest = ", ".join(name for name, _ in self._replicated_sizes().most_common(3))
        share = f"{self.replicated_share:.1%} of the weights stay replicated"
        return f"{share}, above all {largest}." if largest else f"{share}."

    def __str__(self) -> str:
        """A line for each parameter; those that only differ in a block's number share one."""
        texts = {name: (str(e.shape), e.describe()) for name, e in self.entries.items()}
        kinds: dict[str, set[tuple[str, str]]] = {}
        for name, text in texts.items():
            kinds.setdefault(_pattern(name), set()).add(text)
        counts = Counter(map(_pattern, texts))
        merged = {pattern for pattern, found in kinds.items() if len(found) == 1 < counts[pattern]}
        rows = {_pattern(n) if _pattern(n) in merged else n: text for n, text in texts.items()}
        names = max(map(len, rows), default=0)
        shapes = max((len(shape) for shape, _ in rows.values()), default=0)
        lines = [f"{n:{names}}  {shape:{shapes}}  {role}" for n, (shape, role) in rows.items()]
        return "\n".join([*lines, self.replicated_summary()])

    def _replicated_sizes(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for name in self.replicated:
            sizes[_pattern(name)] += math.prod(self.entries[name].shape)
        return sizes


def _pattern(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", name)
