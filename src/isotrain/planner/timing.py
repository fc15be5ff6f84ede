"""Turn a step's work and messages into seconds on some hardware, and play out its schedule."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from isotrain.planner.hardware import Hardware
from isotrain.planner.step import PlannedStep, Stage
from isotrain.planner.traffic import Traffic, p2p_messages
from isotrain.planner.work import Message, Operation, Work
from isotrain.runtime.mesh import DATA_AXES

# isotrain's own Python, in units of the time that the host takes to issue one operator: for a call
# that the global batch watches, for one on a sharded tensor, for each weight in a step, for each
# bucket that is summed or gathered, and for each call that a pipeline stands in for.
_WATCHED_CALL, _SPLIT_CALL, _WEIGHT, _BUCKET, _STAGED_CALL = 5.0, 22.0, 15.0, 30.0, 45.0
# A calibration keeps the fastest run, with warm caches. In a step, a CPU's kernels take longer.
_IN_A_STEP = 1.22
# Seconds for a roll call in shared memory, and a guess at one of its hops between hosts.
_ON_ONE_HOST, _HOP = 20e-6, 100e-6

PARTS = ("compute", "recompute", "optimizer", "dp", "tp", "cp", "ep", "pp", "bubble", "overhead")


class Event(NamedTuple):
    """One action of one pipeline rank."""

    kind: str
    micro_batch: int
    stage: int
    start: float
    end: float


@dataclass
class _Cost:
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    products: float = 0.0

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


class Clock:
    """Remembers the time of each piece of work, which many layouts share."""

    def __init__(self, hardware: Hardware, fp8: bool = False) -> None:
        self.hardware, self._fp8 = hardware, fp8 and "fp8" in hardware.flops
        self.slowdown = hardware.crowding * (1 if hardware.gpu else _IN_A_STEP)
        self._known: dict[Work, tuple[float, float, float]] = {}

    def device(self, work: Work) -> tuple[float, float, float]:
        """Seconds in all kernels, in products, and in attention."""
        if work not in self._known:
            spent = {op: self._operation(op) * count for op, count in work.operations.items()}
            products = sum(seconds for op, seconds in spent.items() if op.kind == "product")
            attention = sum(seconds for op, seconds in spent.items() if "attention" in op.kind)
            self._known[work] = sum(spent.values()), products, attention
        return self._known[work]

    def host(self, work: Work, watched: bool) -> float:
        units = work.dispatches + _WATCHED_CALL * work.calls * watched
        return self.python(units + _SPLIT_CALL * work.split_calls)

    def python(self, units: float) -> float:
        return units * self.hardware.dispatch * self.hardware.crowding

    def _operation(self, operation: Operation) -> float:
        hardware, (kind, number_format, flops, _, moved) = self.hardware, operation
        if kind == "product" and self._fp8 and number_format == "bf16":
            number_format = "fp8"
        rate = hardware.flops.get(number_format, hardware.flops["fp32"])
        if kind == "product":
            seconds = flops / rate + moved / hardware.operand_bandwidth
            seconds = max(seconds, moved / hardware.memory_bandwidth * hardware.gpu)
        elif flops:
            seconds = flops / rate / hardware.attention.get(kind, 0.5)
        else:
            seconds = moved / hardware.operators.get(kind, hardware.memory_bandwidth)
        return (seconds + hardware.kernel) * self.slowdown


class StepTiming:
    def __init__(self, step: PlannedStep, clock: Clock, traffic: list[Traffic]) -> None:
        self._step, self._clock, self._hardware = step, clock, clock.hardware
        self._costs: dict[tuple[Stage, str], _Cost] = {}
        self._messages: dict[Message, float] = {}
        self.timeline = self._play()
        # All ranks wait for the last pass, and then for the slowest of them to update its weights.
        played = max(events[-1].end for events in self.timeline)
        ranks = range(step.layout.pp)
        busy = [self._busy(rank) for rank in ranks]
        after = [self._outside_passes(rank, traffic[rank], busy[rank]) for rank in ranks]
        self.seconds = max(busy, key=lambda seconds: sum(seconds.values()))
        self.seconds["bubble"] = max(played - sum(self.seconds.values()), 0) * (len(ranks) > 1)
        for part, seconds in max(after, key=lambda seconds: sum(seconds.values())).items():
            self.seconds[part] += seconds

    def _message(self, message: Message) -> float:
        if message not in self._messages:
            per_host = self._hardware.ranks_per_host
            ranks, together = group_size(self._step.axes, message.axes, per_host)
            seconds = self._hardware.link_seconds(message.kind, message.sent, ranks, together)
            self._messages[message] = seconds
        return self._messages[message]

    def _all(self, messages: Counter[Message]) -> float:
        return sum(self._message(message) * count for message, count in messages.items())

    def _cost(self, stage: Stage, kind: str) -> _Cost:
        if (stage, kind) not in self._costs:
            self._costs[stage, kind] = self._pass(stage, kind)
        return self._costs[stage, kind]

    def _pass(self, stage: Stage, kind: str) -> _Cost:
        step, clock, cost, forward = self._step, self._clock, _Cost(), kind == "forward"
        seconds, host = cost.seconds, 0.0
        calls = Counter((bool(block), segment) for block, segment, _ in stage.calls)
        for (is_block, segment), count in calls.items():
            works = {"compute": segment.backward.work, "recompute": segment.recomputed}
            for part, work in ({"compute": segment.forward.work} if forward else works).items():
                kernels, products, attention = clock.device(work)
                seconds[part] += kernels * count
                cost.products += products * count * (part == "compute" and is_block)
                host += clock.host(work, step.has_store) * count
                for message, repeats in work.messages.items():
                    seconds[message.group] += self._message(message) * repeats * count
                # The ring's messages travel while it attends.
                ring = Counter({m: n for m, n in work.messages.items() if m.kind == "send"})
                seconds["cp"] -= min(self._all(ring), attention * self._hardware.overlap) * count
        if step.layout.pp > 1:
            for message, repeats in p2p_messages(step, stage, forward).items():
                seconds[message.group] += self._message(message) * repeats
            host += clock.python(_STAGED_CALL * self._staged_calls() * forward)
        if step.layout.schedule == "zero-bubble" and not forward:
            # Half of the blocks' products in the backward pass are for the weights' gradients.
            if kind == "weights":
                return _Cost(defaultdict(float, compute=cost.products / 2))
            seconds["compute"] -= cost.products / 2
        # A GPU works while the host issues the next operators. A CPU does both itself.
        seconds["overhead"] = max(host - cost.total * self._hardware.gpu, 0)
        return cost

    def _staged_calls(self) -> int:
        calls = [
            call for stage in self._step.stages[self._step.micro_batches[0]] for call in stage.calls
        ]
        return sum(2 if block else segment.forward.work.calls for block, segment, _ in calls)

    def _play(self) -> list[list[Event]]:
        """Run each rank's actions in order, each once the stage that feeds it has finished."""
        step, ends = self._step, dict[tuple[str, int, int], float]()
        last = len(step.stages[step.micro_batches[0]]) - 1
        timeline: list[list[Event]] = [[] for _ in step.schedule]
        while len(ends) < sum(map(len, step.schedule)):
            for actions, events in zip(step.schedule, timeline, strict=True):
                while len(events) < len(actions):
                    kind, micro_batch, number = action = actions[len(events)]
                    source = number + {"forward": -1, "backward": 1}.get(kind, last + 1)
                    ready = ends.get((kind, micro_batch, source)) if 0 <= source <= last else 0.0
                    if ready is None:
                        break
                    start = max(ready, events[-1].end if events else 0.0)
                    ends[action] = start + self._cost(step.stage(micro_batch, number), kind).total
                    events.append(Event(*action, start, ends[action]))
        return timeline

    def _busy(self, rank: int) -> defaultdict[str, float]:
        step, seconds = self._step, defaultdict[str, float](float)
        for key, count in step.passes(rank).items():
            for part, spent in self._cost(*key).seconds.items():
                seconds[part] += spent * count
        return seconds

    def _outside_passes(
        self, rank: int, traffic: Traffic, busy: dict[str, float]
    ) -> dict[str, float]:
        step, hardware, stepper = self._step, self._hardware, self._step.workload.stepper
        bandwidth = hardware.operators.get("optimizer", hardware.memory_bandwidth)
        bandwidth /= self._clock.slowdown
        stepped, micro_batches = sum(step.stepped_bytes(rank)), len(step.micro_batches)
        fused = stepper.fuses and step.has_store
        optimizer = stepped * (3 + stepper.states * (2 if fused else 6)) / bandwidth
        offloaded = 2 * stepped * stepper.states * (step.layout.offload != "none")
        optimizer += offloaded / hardware.host_bandwidth * hardware.gpu
        optimizer += offloaded / hardware.disk_bandwidth * (step.layout.offload == "disk")

        # Each later micro-batch is added to the gradient, which is scaled once at the end.
        gradients = stepped * (step.axes["shard"] * step.axes["ep"] if step.zero == 1 else 1)
        adding = gradients * (3 * (micro_batches - 1) + 2 * (micro_batches > 1)) / bandwidth

        computing = busy["compute"] + busy["recompute"]
        window = (
            computing * (1 if step.zero == 3 else 2 / 3) / (1 if step.zero > 1 else micro_batches)
        )
        during = self._all(traffic.during_passes)
        unhidden = max(map(self._message, traffic.during_passes), default=0.0)
        exposed = max(during - hardware.overlap * window, unhidden)

        collectives = traffic.during_passes.total() + traffic.after_update.total()
        weights = len(step.workload.weights) * (1 + (micro_batches - 1) / 4) * step.has_store
        units = _WEIGHT * weights + _BUCKET * collectives * (not hardware.gpu)
        return {
            "compute": adding,
            "recompute": sum(
                self._cost(*key).total * n for key, n in step.passes_ahead(rank).items()
            ),
            "optimizer": optimizer,
            "dp": exposed + self._all(traffic.after_update),
            "pp": self._all(traffic.tied),
            "overhead": self._clock.python(units) + self._roll_calls(),
        }

    def _roll_calls(self) -> float:
        """The seconds for which a steady step's hosts wait for one another."""
        step = self._step
        ranks, together = group_size(step.axes, DATA_AXES, self._hardware.ranks_per_host)
        # The backward pass's meeting, and under zero=1 the update's.
        count = 1 + (step.zero == 1)
        if step.layout.micro > 1:
            # Three settle the loss's form, and each pass that sums gradients compares its graph.
            count += 3 + (len(step.micro_batches) if step.zero > 1 else 1)
        hops = (ranks - 1).bit_length()
        return count * (_HOP * hops if together < ranks else _ON_ONE_HOST * (ranks > 1))


def group_size(sizes: dict[str, int], axes: tuple[str, ...], per_host: int) -> tuple[int, int]:
    """The ranks of a group along `axes`, and how many of them share a host."""
    ranks = together = stride = 1
    one_host = math.prod(sizes.values()) <= per_host
    for axis, size in reversed(sizes.items()):
        if axis in axes:
            ranks *= size
            together *= size if one_host else math.gcd(size, per_host // math.gcd(stride, per_host))
        stride *= size
    return ranks, together
