"""A planned training step: each rank's pipeline stages, micro-batches and buckets."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from isotrain.layout import Layout
from isotrain.parallel.data.store import is_plain
from isotrain.parallel.pipeline.schedules import schedule_for, stages_a_rank
from isotrain.planner.buckets import Division, PlannedBucket
from isotrain.planner.recorder import TraceSegment
from isotrain.planner.tracing import Trace
from isotrain.planner.work import Message
from isotrain.planner.workload import Workload


@dataclass(eq=False)
class Stage:
    """A stage's pass over a micro-batch: each call's block, record and trained weights."""

    calls: list[tuple[str, TraceSegment, list[str]]]
    # The tensors that come from the stage before, and that go to the next: full and local bytes.
    received: list[tuple[int, int]]
    handed: list[tuple[int, int]]
    shared: list[tuple[str, Message]]


def micro_batch_sizes(layout: Layout, batch: int) -> list[int]:
    """The rows of each micro-batch on the data rank that has the most."""
    rows = -(-batch // (layout.dp or 1))
    count = min(layout.micro, rows)
    return [rows // count + (index < rows % count) for index in range(count)]


class PlannedStep:
    def __init__(
        self, workload: Workload, layout: Layout, buckets: list[list[PlannedBucket]]
    ) -> None:
        assert layout.dp is not None, "the layout has been resolved"
        self.workload, self.layout, self.buckets = workload, layout, buckets
        self.micro_batches = micro_batch_sizes(layout, workload.sample.rows)
        self.schedule = schedule_for(layout, len(self.micro_batches))
        self.has_store = not is_plain(layout)
        self.axes = {
            "pp": layout.pp,
            "replicate": layout.replicas,
            "shard": layout.dp // (layout.replicas * layout.ep),
            "ep": layout.ep,
            "cp": layout.cp,
            **{f"tp{number}": size for number, size in enumerate(layout.tp_grid)},
        }
        traces = {rows: workload.trace(layout, rows) for rows in Counter(self.micro_batches)}
        self.stages = {rows: self._cut(trace) for rows, trace in traces.items()}
        self.trained = {name for names in traces[self.micro_batches[0]].trained for name in names}
        self.trained |= {weight.name for weight in workload.others if weight.trainable}
        zero = layout.zero
        if zero is None:
            zero = int(workload.stepper.shards or layout.replicas > 1)
        self._divisions = [Division.of(layout, zero, experts) for experts in (False, True)]
        self.zero = zero

    def stage(self, micro_batch: int, number: int) -> Stage:
        return self.stages[self.micro_batches[micro_batch]][number]

    def passes(self, rank: int) -> Counter[tuple[Stage, str]]:
        return Counter(
            (self.stage(micro_batch, n), kind) for kind, micro_batch, n in self.schedule[rank]
        )

    def passes_ahead(self, rank: int) -> Counter[tuple[Stage, str]]:
        """The forward passes that only count, for a loss that is more than one sum or mean."""
        if self.layout.micro == 1 or not self.workload.counts_ahead:
            return Counter()
        passes = Counter({key: n for key, n in self.passes(rank).items() if key[1] == "forward"})
        passes[self.stage(0, 0), "forward"] += self.layout.pp == 1
        return +passes

    def division(self, bucket: PlannedBucket) -> Division:
        return self._divisions[bucket.first.of_experts and self.layout.ep > 1]

    def is_trained(self, bucket: PlannedBucket) -> bool:
        return not self.trained.isdisjoint(bucket.numels)

    def stepped_bytes(self, rank: int) -> list[int]:
        """Of each bucket that gets a gradient, the bytes of weights that this rank updates."""
        trained = filter(self.is_trained, self.buckets[rank])
        return [self.division(b).shard(b) * b.first.dtype.itemsize for b in trained]

    def _cut(self, trace: Trace) -> list[Stage]:
        of_block = self.workload.stages(self.layout)[0]
        stages = [Stage([], [], [], []) for _ in range(self.layout.pp * stages_a_rank(self.layout))]
        number, handed = 0, list[tuple[int, int]]()
        calls = zip(trace.calls, trace.trained, trace.shared, strict=True)
        for (block, segment), trained, shared in calls:
            while number < of_block.get(block, 0):
                stages[number].handed = stages[number + 1].received = handed
                number += 1
            stages[number].calls.append((block, segment, trained))
            stages[number].shared += shared
            handed = segment.handed if block else handed
        return stages
