"""The parameter buckets of each pipeline rank, grouped as in a real run."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from isotrain.layout import Layout
from isotrain.parallel.data.buckets import (
    ALIGNMENT,
    group_for_buckets,
    join_small_blocks,
    size_of_shard,
)
from isotrain.parallel.data.rounded import gathers_rounded
from isotrain.parallel.plan import ParamPlan
from isotrain.parallel.tensor.strategy import TPStrategy
from isotrain.planner.meta_model import Weight
from isotrain.planner.workload import Workload
from isotrain.runtime.mesh import DATA_AXES
from isotrain.sharding.regions import region_shape


@dataclass(frozen=True, eq=False)
class PlannedBucket:
    """Each weight's name and this rank's elements of it. The first weight speaks for all."""

    numels: dict[str, int]
    first: Weight
    stages: tuple[int, ...]
    elements: int
    gathered_dtype: torch.dtype


class Division(NamedTuple):
    """How the data ranks share a bucket, as axes of the mesh and as counts."""

    everyone: tuple[str, ...]
    shards: tuple[str, ...]
    replicas: tuple[str, ...]
    ranks: int
    zero: int

    @staticmethod
    def of(layout: Layout, zero: int, experts: bool) -> Division:
        everyone = DATA_AXES[:-1] if experts else DATA_AXES
        shards = everyone[1:] if zero else ()
        count = (layout.dp or 1) // layout.replicas // (layout.ep if experts else 1) if zero else 1
        replicas = tuple(axis for axis in everyone if axis not in shards)
        return Division(everyone, shards, replicas, count, zero if count > 1 else 0)

    def shard(self, bucket: PlannedBucket) -> int:
        return size_of_shard(bucket.elements, self.ranks)

    def whole(self, bucket: PlannedBucket) -> int:
        return self.shard(bucket) * self.ranks


def buckets_of(workload: Workload, layout: Layout) -> list[list[PlannedBucket]]:
    """For each pipeline rank, those of its first tensor rank, which has the largest shards."""
    users, table = workload.stages(layout)[1], TPStrategy.of(layout)
    units: dict[str, list[Any]] = {"": []}
    for weight in (*workload.weights.values(), *workload.others):
        size = weight.size
        if spread := weight.of_experts and layout.ep > 1:
            size = size // weight.shape[0] * -(-weight.shape[0] // layout.ep)
        elif layout.tp > 1 and weight.name in workload.weights:
            size = _shard_size(table, workload.plan.entries[weight.name])
        record = SimpleNamespace(
            weight=weight,
            largest_size=size,
            rounded_to=weight.rounded_to if gathers_rounded(layout) else None,
            dtype=weight.dtype,
            compute_dtype=weight.compute_dtype,
            parameter=SimpleNamespace(requires_grad=weight.trainable),
            groups=spread,
            stages=users.get(weight.name, (0,)),
        )
        units.setdefault(weight.block or weight.name.rpartition("/")[0], []).append(record)

    device = torch.device("cuda" if workload.on_gpu else "cpu")
    joined = join_small_blocks(units.values(), layout)
    buckets = [_bucket(g) for records in joined for g in group_for_buckets(records, device)]
    return [
        [bucket for bucket in buckets if any(s % layout.pp == rank for s in bucket.stages)]
        for rank in range(layout.pp)
    ]


def _bucket(records: Sequence[Any]) -> PlannedBucket:
    end = 0
    for record in records:
        end = -(-end // ALIGNMENT) * ALIGNMENT + record.largest_size
    first, numels = records[0], {record.weight.name: record.largest_size for record in records}
    return PlannedBucket(
        numels, first.weight, first.stages, end, first.rounded_to or first.compute_dtype
    )


@functools.lru_cache(maxsize=4096)
def _shard_size(table: TPStrategy, entry: ParamPlan) -> int:
    region = table.parameter(entry).region((0,) * len(table.sizes))
    return torch.Size(region_shape(region)).numel()
