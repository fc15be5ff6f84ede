"""The collectives that no trace shows: data parallelism's, and the pipeline's P2P messages."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from isotrain.parallel.pipeline.schedules import stages_a_rank
from isotrain.planner.buckets import PlannedBucket
from isotrain.planner.step import PlannedStep, Stage
from isotrain.planner.work import Message


@dataclass
class Traffic:
    """One pipeline rank's messages about weights and their gradients."""

    during_passes: Counter[Message] = field(default_factory=Counter)
    after_update: Counter[Message] = field(default_factory=Counter)
    tied: Counter[Message] = field(default_factory=Counter)


def weight_traffic(step: PlannedStep, rank: int) -> Traffic:
    traffic, micro_batches = Traffic(), len(step.micro_batches)
    outside_gathers = _outside_gathers(step, rank)

    def add(to: Counter[Message], kind: str, axes: tuple[str, ...], whole: int, count: int) -> None:
        ranks = math.prod(step.axes[axis] for axis in axes)
        if sent := (2 if kind == "all_reduce" else 1) * whole * (ranks - 1) // ranks:
            to[Message("pp" if axes == ("pp",) else "dp", axes, kind, sent)] += count

    shared: dict[str, set[Message]] = {}
    for stage in step.stages[step.micro_batches[0]][rank :: step.layout.pp]:
        for name, message in stage.shared:
            shared.setdefault(name, set()).add(message)

    for bucket in step.buckets[rank]:
        division, first = step.division(bucket), bucket.first
        weights = division.whole(bucket) * bucket.gathered_dtype.itemsize
        gradients = division.whole(bucket) * first.dtype.itemsize
        if division.zero == 3:
            ahead = step.passes_ahead(rank).total() // stages_a_rank(step.layout)
            count = 2 * micro_batches + ahead if first.block else outside_gathers
            add(traffic.during_passes, "all_gather", division.shards, weights, count)
        if not step.is_trained(bucket):
            continue
        # From zero=2 on, gradients are summed after every micro-batch.
        passes = micro_batches * _own_stages(step, bucket, rank) if step.zero > 1 else 1
        for message in _shared_sums(step, bucket, shared):
            traffic.during_passes[message] += passes
        passes *= 1 + (step.zero > 1 and _is_partly_postponed(step, bucket))
        if division.zero == 0:
            add(traffic.during_passes, "all_reduce", division.everyone, gradients, passes)
        else:
            add(traffic.during_passes, "reduce_scatter", division.shards, gradients, passes)
            shard = gradients // division.ranks
            add(traffic.during_passes, "all_reduce", division.replicas, shard, passes)
        if division.zero < 3:
            add(traffic.after_update, "all_gather", division.shards, weights, 1)
        holders = len({stage % step.layout.pp for stage in bucket.stages})
        for elements in bucket.numels.values() if holders > 1 else ():
            size = min(elements, division.shard(bucket)) if division.zero else elements
            size *= first.dtype.itemsize
            if holders == step.layout.pp:
                add(traffic.tied, "all_reduce", ("pp",), size, 1)
            else:
                traffic.tied[Message("pp", ("pp",), "send", size)] += holders - 1
    return traffic


def _shared_sums(
    step: PlannedStep, bucket: PlannedBucket, shared: dict[str, set[Message]]
) -> Iterator[Message]:
    """The all-reduces of a bucket's gradients over the `cp` and `tp` ranks that share them."""
    sizes: Counter[Message] = Counter()
    for name, elements in bucket.numels.items():
        for message in shared.get(name, ()):
            sizes[message] += elements * bucket.first.compute_dtype.itemsize
    for message, size in sizes.items():
        ranks = math.prod(step.axes[axis] for axis in message.axes)
        yield message._replace(sent=2 * size * (ranks - 1) // ranks)


def _is_partly_postponed(step: PlannedStep, bucket: PlannedBucket) -> bool:
    """Under zero-bubble, matrices get their gradients a pass later than the biases beside them."""
    layout, weights = step.layout, step.workload.weights
    if layout.schedule != "zero-bubble" or layout.micro == 1:
        return False
    are_matrices = {len(weights[name].shape) == 2 for name in bucket.numels if bucket.first.block}
    return len(are_matrices) == 2


def _own_stages(step: PlannedStep, bucket: PlannedBucket, rank: int) -> int:
    return sum(stage % step.layout.pp == rank for stage in bucket.stages)


def _outside_gathers(step: PlannedStep, rank: int) -> int:
    """The weights outside the blocks stay unsharded from any pass until a backward pass ends."""
    count, is_whole = 0, False
    for action in step.schedule[rank]:
        count += not is_whole and action.kind != "weights"
        is_whole = action.kind == "forward"
    return count


def p2p_messages(step: PlannedStep, stage: Stage, forward: bool) -> Counter[Message]:
    """A tensor goes between stages unsharded, so a sharded one is all-gathered first."""
    messages: Counter[Message] = Counter()
    layout = step.layout
    split = tuple(axis for axis in step.axes if axis.startswith("tp"))
    split = ("cp", *split) if layout.sp or layout.tp_mode != "1d" else ("cp",)
    for whole, local in stage.handed if forward else stage.received:
        messages[Message("pp", ("pp",), "send", whole)] += 1
        if local < whole:
            messages[Message("tp" if split[1:] else "cp", split, "all_gather", whole - local)] += 1
    return messages


def bytes_sent(step: PlannedStep, rank: int, traffic: Traffic) -> dict[str, int]:
    """By group, as `Mesh.traffic` counts them."""
    counted = [(messages, 1) for messages in vars(traffic).values()]
    layout, sent = step.layout, Counter[str]()
    if layout.pp > 1 and layout.micro == 1:
        # Without a schedule, the model's loss goes from the last stage to all.
        size = max(w.dtype.itemsize for w in step.workload.weights.values())
        sent["pp"] += size * (layout.pp - 1) * (rank == layout.pp - 1)
        sent["pp"] += 2 * size * (layout.pp - 1) // layout.pp * (layout.dp == 1)
    for (stage, kind), count in (step.passes(rank) + step.passes_ahead(rank)).items():
        if kind == "weights":
            continue
        counted.append((p2p_messages(step, stage, kind == "forward"), count))
        for segment, calls in Counter(segment for _, segment, _ in stage.calls).items():
            backward = (segment.backward.work, segment.recomputed)
            works = (segment.forward.work,) if kind == "forward" else backward
            counted += [(work.messages, count * calls) for work in works]
            shared = sum(work.shared_counts for work in works) * (layout.micro == 1)
            sent["dp"] += 2 * ((layout.dp or 1) - 1) * shared * count * calls
    for messages, count in counted:
        for message, repeats in messages.items():
            sent[message.group] += message.sent * repeats * count
    return dict(sorted((+sent).items()))
