"""Peak memory: follow one rank's weights, gradients and activations through a step."""

from __future__ import annotations

from collections import Counter, deque
from typing import NamedTuple

from isotrain.parallel.data.in_flight import IN_FLIGHT
from isotrain.parallel.data.offload import PORTION
from isotrain.planner.buckets import PlannedBucket
from isotrain.planner.step import PlannedStep, Stage


class _Level(NamedTuple):
    activations: int = 0
    gradients: int = 0
    buffers: int = 0


class _PassMemory(NamedTuple):
    """The fullest moment of a pass, and what it leaves behind, relative to its start."""

    peak: _Level
    change: _Level


def peak_memory(step: PlannedStep, rank: int) -> dict[str, int]:
    """Bytes by kind, at the pipeline rank's fullest moment."""
    walk = _Walk(step, rank)
    others = sum(w.size * w.dtype.itemsize for w in step.workload.others if w.trainable)
    level = peak = _Level(gradients=others // (step.axes["shard"] if step.zero > 1 else 1))
    passes: dict[tuple[str, Stage, bool], _PassMemory] = {}
    has_gradients: set[int] = set()
    postponed = step.layout.schedule == "zero-bubble"
    for kind, micro_batch, number in step.schedule[rank]:
        # A postponed backward pass keeps about as much as it was given, until it is finished.
        if postponed and kind == "backward":
            continue
        stage, is_first = step.stage(micro_batch, number), number not in has_gradients
        if (key := (kind, stage, is_first)) not in passes:
            passes[key] = walk.forward(stage) if kind == "forward" else walk.backward(*key[1:])
        stale = _Level(gradients=walk.stale_gradients() if kind == "forward" else 0)
        peak = max(peak, _sum(_sum(level, stale), passes[key].peak), key=sum)
        level = _sum(level, passes[key].change)
        if kind != "forward":
            has_gradients.add(number)

    state, scratch = walk.optimizer()
    peak = max(peak, _Level(0, level.gradients, scratch), key=sum)
    return {
        "weights": walk.weights(),
        "gradients": peak.gradients,
        "optimizer": state,
        "activations": max(peak.activations, 0),
        "buffers": peak.buffers,
    }


def _sum(first: _Level, second: _Level) -> _Level:
    return _Level(first[0] + second[0], first[1] + second[1], first[2] + second[2])


class _Walk:
    def __init__(self, step: PlannedStep, rank: int) -> None:
        self._step, self._rank, self._buckets = step, rank, step.buckets[rank]
        self._bucket_of = {name: bucket for bucket in self._buckets for name in bucket.numels}
        # Under zero=3, the bytes of each unit while it is unsharded.
        self._units: Counter[str] = Counter()
        for bucket in self._buckets:
            if (division := step.division(bucket)).zero == 3:
                whole = division.whole(bucket) * bucket.first.compute_dtype.itemsize
                self._units[bucket.first.block] += whole

    def weights(self) -> int:
        total = self._step.workload.buffer_bytes
        for bucket in self._buckets:
            division, first = self._step.division(bucket), bucket.first
            if division.zero < 3:
                total += division.whole(bucket) * first.compute_dtype.itemsize
            if division.zero == 3 or first.dtype != first.compute_dtype:
                total += division.shard(bucket) * first.dtype.itemsize
        return total

    def stale_gradients(self) -> int:
        """ZeRO-1 keeps the last step's shards until the backward pass, for a rank to read alone."""
        step = self._step
        if len(step.micro_batches) > 1 or step.layout.tp * step.layout.pp > 1:
            return 0
        lazy = (b for b in self._buckets if step.is_trained(b) and step.division(b).zero == 1)
        return sum(step.division(b).shard(b) * b.first.dtype.itemsize for b in lazy)

    def optimizer(self) -> tuple[int, int]:
        """The state that stays on the device, and the scratch space of a step."""
        step, stepper = self._step, self._step.workload.stepper
        sizes = step.stepped_bytes(self._rank)
        state = int(sum(sizes) * stepper.states)
        offload, on_gpu = step.layout.offload, step.workload.on_gpu
        if offload == "disk" or (offload == "cpu" and on_gpu):
            return 0, min(state, int(PORTION * 4 * stepper.states))
        if (stepper.fuses and step.has_store) or not stepper.states:
            return state, 0
        # torch steps all tensors at once on a GPU, and one at a time on a CPU.
        return state, sum(sizes) if on_gpu else int(max(sizes, default=0) * min(stepper.states, 2))

    def _gathered(self, blocks: list[str], place: int, way: int) -> int:
        """What is outside the blocks stays unsharded, beside one block and the next that is due."""
        if not self._units or not blocks[place]:
            return self._units[""]
        upcoming = blocks[place + way] if 0 <= place + way < len(blocks) else ""
        return sum(self._units[block] for block in {"", blocks[place], upcoming})

    def forward(self, stage: Stage) -> _PassMemory:
        blocks = [block for block, _, _ in stage.calls]
        alive, peak = sum(whole for whole, _ in stage.received), _Level()
        for place, (_, segment, _) in enumerate(stage.calls):
            here = _Level(alive + segment.forward.peak, 0, self._gathered(blocks, place, 1))
            peak, alive = max(peak, here, key=sum), alive + segment.forward.change
        sending = _Level(alive, 0, sum(whole for whole, _ in stage.handed))
        return _PassMemory(max(peak, sending, key=sum), _Level(alive))

    def backward(self, stage: Stage, is_first: bool) -> _PassMemory:
        step, blocks = self._step, [block for block, _, _ in stage.calls]
        uses = Counter(name for _, _, names in stage.calls for name in names)
        left = Counter(self._bucket_of[name] for name in uses.elements() if name in self._bucket_of)
        arrived: set[str] = set()
        flying: deque[int] = deque(maxlen=IN_FLIGHT)
        alive, lasting, peak = sum(whole for whole, _ in stage.handed), 0, _Level()
        waiting = Counter[PlannedBucket]()
        is_direct = step.workload.fuses(step.layout) and step.layout.tp * step.layout.cp == 1

        def note(activations: int, gradients: int, place: int) -> None:
            nonlocal peak
            buffers = sum(flying) + self._gathered(blocks, place, -1)
            gradients += lasting + waiting.total()
            peak = max(peak, _Level(activations, gradients, buffers), key=sum)

        for place in reversed(range(len(stage.calls))):
            block, segment, names = stage.calls[place]
            span, names = segment.backward, [name for name in names if name in self._bucket_of]
            grows = is_first and step.zero < 2
            note(alive + span.peak, (span.peak_with_gradients - span.peak) * grows, place)
            # What one block leaves for the next to free must not add up over its copies.
            alive += -segment.forward.change if block else span.change
            for name in names:
                bucket = self._bucket_of[name]
                size = bucket.numels[name] * bucket.first.compute_dtype.itemsize
                room = sum(bucket.numels.values()) * bucket.first.compute_dtype.itemsize
                if name in arrived:
                    # A tied weight's second gradient and, unless it is added in place, their sum.
                    note(alive, size if is_direct else 2 * size, place)
                elif not is_direct or arrived.isdisjoint(bucket.numels):
                    # Kernels write into the bucket's buffer, which the first of them makes.
                    waiting[bucket] += room if is_direct else size
                    note(alive, 0, place)
                arrived.add(name)
                left[bucket] -= 1
                if not left[bucket]:
                    if not is_direct and len(bucket.numels) > 1:
                        note(alive, room, place)
                    del waiting[bucket]
                    kept, in_flight = self._reduced(bucket, is_first)
                    lasting += kept
                    if in_flight:
                        note(alive, in_flight, place)
                        flying.append(in_flight)
        return _PassMemory(peak, _Level(-self.forward(stage).change.activations, lasting))

    def _reduced(self, bucket: PlannedBucket, is_first: bool) -> tuple[int, int]:
        """The bytes of a bucket's gradient that stay, and those held only while it is summed."""
        division, itemsize = self._step.division(bucket), bucket.first.dtype.itemsize
        whole, shard = division.whole(bucket) * itemsize, division.shard(bucket) * itemsize
        if division.zero == 1 and len(self._step.micro_batches) == 1:
            return shard, whole
        if division.zero < 2:
            return whole * is_first, 0
        return (shard, whole) if is_first else (0, whole + shard)
