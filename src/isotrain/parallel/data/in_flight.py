"""The reductions that are under way, each of which sums one bucket's gradients over the ranks."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from isotrain.layout import Layout
from isotrain.parallel.data.buckets import ParamRecord
from isotrain.runtime.group import FINISHED, Pending

# Each reduce-scatter in flight holds a whole bucket of gradients.
IN_FLIGHT = 2
# Takes a parameter, and this rank's flat part of its summed gradient.
Deliver = Callable[[ParamRecord, Tensor], None]


class InFlight:
    """A bucket is summed over the model's ranks, the shards and the replicas in turn."""

    def __init__(self, layout: Layout) -> None:
        # Whether some ranks of a model use the same weights on different tokens.
        self._shares_weights = layout.cp > 1 or layout.sp or layout.tp_mode != "1d"
        self._has_replicas = layout.replicas > 1
        # The reductions that wait for each of the three sums.
        self._waiting: list[deque[Iterator[None]]] = [deque(), deque(), deque()]

    def start(self, records: list[ParamRecord], deliver: Deliver, is_bounded: bool) -> None:
        reduction = _reduce(records, deliver)
        next(reduction)
        self._waiting[0].append(reduction)
        self.advance(is_bounded=is_bounded)

    def advance(self, drained: int = 0, is_bounded: bool = False) -> None:
        """Move older reductions on to their next sum, and all past the first `drained` sums.

        It goes by counts, never by what has finished, so that all ranks keep to one order.
        """
        most = IN_FLIGHT if is_bounded else math.inf
        limits = int(self._shares_weights), most, most if self._has_replicas else 0
        for stage, reductions in enumerate(self._waiting):
            while len(reductions) > (0 if stage < drained else limits[stage]):
                reduction = reductions.popleft()
                next(reduction, None)
                if stage < 2:
                    self._waiting[stage + 1].append(reduction)

    def abandon(self) -> None:
        for reductions in self._waiting:
            reductions.clear()


def _reduce(records: list[ParamRecord], deliver: Deliver) -> Iterator[None]:
    """It pauses after starting each of the three sums."""
    yield from _sum_terms(records)
    bucket, groups = records[0].bucket, records[0].groups
    flat = result = bucket.take_gradients(records)
    if bucket.shards_gradients:
        result = torch.empty_like(bucket.shard)
        pending = groups.shards.reduce_scatter(result, flat, wait=False)
    else:
        pending = groups.everyone.all_reduce(flat, wait=False)
    yield
    pending.wait()
    del flat
    if bucket.shards_gradients:
        pending = groups.replicas.all_reduce(result, wait=False)
    yield
    pending.wait()
    for record in records:
        place = record.within_shard if bucket.shards_gradients else record.within_bucket
        deliver(record, result[place])


def _sum_terms(records: list[ParamRecord]) -> Iterator[None]:
    """Add the `terms` to the gradients, by one all-reduce for each group. It pauses once."""
    sums: list[tuple[list[ParamRecord], Tensor, Pending]] = []
    for group in dict.fromkeys(group for record in records for group in record.terms):
        members = [record for record in records if group in record.terms]
        flat = torch.cat([record.terms.pop(group).reshape(-1) for record in members])
        sums.append((members, flat, group.all_reduce(flat, wait=False) if len(flat) else FINISHED))
    yield
    for members, flat, pending in sums:
        pending.wait()
        for record, total in zip(
            members, flat.split([record.size for record in members]), strict=True
        ):
            earlier, total = record.unsharded.grad, total.view(record.unsharded_shape)
            record.unsharded.grad = total if earlier is None else earlier.add_(total)
