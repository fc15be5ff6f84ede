"""Families: column layers and the row layers that they feed, which must be split alike."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from isotrain.parallel.plan.entries import ParamPlan, Units

Labels = NDArray[np.int64]


@dataclass(frozen=True)
class Family:
    """Entries by parameter name. Between its layers, a rank needs only its own units."""

    entries: Mapping[str, ParamPlan]
    attends: bool

    @property
    def priority(self) -> tuple[bool, int]:
        """A layer can be in one family only: attention first, then the widest."""
        return self.attends, next(iter(self.entries.values())).units[-1].count


@dataclass
class Layer:
    """A weight's use. `labels` name the features that it makes, or that it reads."""

    shape: tuple[int, ...]
    dim: int
    labels: Labels
    bias: str | None = None


@dataclass
class Features:
    """What a probe has seen of the linear layers' output features, each of which has a label."""

    makers: dict[str, Layer] = field(default_factory=dict)
    readers: dict[str, Layer] = field(default_factory=dict)
    # Pairs of features that are combined with each other.
    ties: list[Labels] = field(default_factory=list)
    # Pairs of a query's feature and of a key's or value's, which may serve several queries.
    lookups: list[Labels] = field(default_factory=list)
    # Features that reach a block's output, or an operation that needs them all.
    escaped: list[Labels] = field(default_factory=list)
    count: int = 0

    def made_by(self, name: str, shape: tuple[int, ...], dim: int, bias: str | None) -> Labels:
        if name not in self.makers:
            self.makers[name] = Layer(shape, dim, self.count + np.arange(shape[dim]), bias)
            self.count += shape[dim]
        return self.makers[name].labels

    def families(self) -> list[Family]:
        heads = _components(self.count, self.ties)
        groups = _components(self.count, self.ties + self.lookups)
        layers = [*self.makers.values(), *self.readers.values()]
        whole_layers = [np.stack([layer.labels[:-1], layer.labels[1:]]) for layer in layers]
        kin = _components(self.count, self.ties + self.lookups + whole_layers)
        lost = {root for labels in self.escaped for root in np.unique(kin[labels]).tolist()}
        lookups = np.concatenate([np.empty((2, 0), np.int64), *self.lookups], axis=1)
        # A key head goes with the first query head that it serves.
        served = np.full(self.count, self.count)
        np.minimum.at(served, heads[lookups[1]], heads[lookups[0]])
        heads = np.where(served[heads] < self.count, served[heads], heads)

        found = []
        for root in dict.fromkeys(int(kin[layer.labels[0]]) for layer in self.readers.values()):
            makers, readers = (
                {name: layer for name, layer in side.items() if kin[layer.labels[0]] == root}
                for side in (self.makers, self.readers)
            )
            if root not in lost and not makers.keys() & readers.keys():
                entries = _entries(makers, readers, (groups, heads))
                found.append(Family(entries, bool((kin[lookups[0]] == root).any())))
        return [family for family in found if family.priority[1] > 1]


def _entries(
    makers: dict[str, Layer], readers: dict[str, Layer], partitions: tuple[Labels, ...]
) -> dict[str, ParamPlan]:
    read = np.concatenate([layer.labels for layer in readers.values()])
    numberings = [(partition, np.unique(partition[read])) for partition in partitions]

    def units(layer: Layer) -> tuple[Units, ...]:
        ways = (
            Units.of(len(roots), roots.searchsorted(of[layer.labels]).clip(max=len(roots) - 1))
            for of, roots in numberings
        )
        return tuple(dict.fromkeys(ways))

    entries = {}
    for role, layers in (("column", makers), ("row", readers)):
        for name, layer in layers.items():
            entries[name] = ParamPlan(layer.shape, role, layer.dim, units(layer))
            if layer.bias is not None:
                entries[layer.bias] = ParamPlan((len(layer.labels),), role, 0, entries[name].units)
    return entries


def _components(count: int, edges: list[Labels]) -> Labels:
    """For each label, the lowest one that the edges connect it to."""
    roots = np.arange(count)
    pairs = np.concatenate([np.empty((2, 0), np.int64), *edges], axis=1)
    while (pairs := pairs[:, pairs[0] != pairs[1]]).size:
        np.minimum.at(roots, pairs.max(0), pairs.min(0))
        while ((higher := roots[roots]) != roots).any():
            roots = higher
        pairs = roots[pairs]
    return roots
