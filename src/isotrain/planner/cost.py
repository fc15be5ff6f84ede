"""Predict one layout's time, memory and traffic."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from isotrain.layout import Layout
from isotrain.parallel.pipeline.schedules import stages_a_rank
from isotrain.planner.buckets import PlannedBucket, buckets_of
from isotrain.planner.hardware import Hardware
from isotrain.planner.memory import peak_memory
from isotrain.planner.step import PlannedStep
from isotrain.planner.timing import PARTS, Clock, Event, StepTiming
from isotrain.planner.traffic import bytes_sent, weight_traffic
from isotrain.planner.workload import Workload
from isotrain.units import size_text, time_text

LABELS = {
    "dp": "dp traffic",
    "tp": "tp traffic",
    "cp": "cp traffic",
    "ep": "ep traffic",
    "pp": "pp traffic",
    "bubble": "pipeline bubble",
    "overhead": "Python overhead",
}


@dataclass(frozen=True)
class Prediction:
    """One step. `memory` is the fullest rank's at its peak, and `time` the slowest rank's."""

    layout: Layout
    time: dict[str, float]
    memory: dict[str, int]
    # For the first rank of each pipeline stage: the bytes that it sends, by group.
    sent_by_stage: list[dict[str, int]]
    # False where the hardware's figures come from a data sheet.
    calibrated: bool
    timeline: list[list[Event]] = field(repr=False)

    @property
    def seconds(self) -> float:
        return sum(self.time.values())

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def sent(self) -> dict[str, int]:
        """The bytes that rank 0 sends in a step, by group."""
        return self.sent_by_stage[0]

    @property
    def slowed_by(self) -> str:
        """What takes the most time beside compute, unless that is next to nothing."""
        others = {part: seconds for part, seconds in self.time.items() if part != "compute"}
        part = max(others, key=others.__getitem__, default="compute")
        part = part if self.time[part] >= 0.1 * self.seconds else "compute"
        return f"{LABELS.get(part, part)} {self.time[part] / self.seconds:.0%}"

    @property
    def mostly(self) -> str:
        """What takes the most memory."""
        part = max(self.memory, key=self.memory.__getitem__)
        return f"{part} {self.memory[part] / self.peak_bytes:.0%}"

    def __str__(self) -> str:
        times = (f"{LABELS.get(part, part)} {time_text(s)}" for part, s in self.time.items())
        sizes = (f"{part} {size_text(size)}" for part, size in self.memory.items() if size)
        sent = (f"{group} {size_text(size)}" for group, size in self.sent.items())
        return (
            f"layout  {self.layout}{'' if self.calibrated else ' (unmeasured hardware)'}\n"
            f"step    {time_text(self.seconds)}: {', '.join(times)}\n"
            f"memory  {size_text(self.peak_bytes)}: {', '.join(sizes)}\n"
            f"sent    {', '.join(sent) or 'nothing'}"
        )


class CostModel:
    """One workload on one kind of hardware."""

    def __init__(self, workload: Workload, hardware: Hardware) -> None:
        self.workload, self.hardware = workload, hardware
        self.clock = Clock(hardware, fp8=workload.precision.dtype == "fp8")
        self._buckets: dict[tuple[object, ...], list[list[PlannedBucket]]] = {}

    def predict(self, layout: Layout) -> Prediction:
        key = (layout.tp_mode, layout.tp_grid, layout.ep, layout.pp, stages_a_rank(layout))
        if key not in self._buckets:
            self._buckets[key] = buckets_of(self.workload, layout)
        step, ranks = PlannedStep(self.workload, layout, self._buckets[key]), range(layout.pp)
        traffic = [weight_traffic(step, rank) for rank in ranks]
        timing = StepTiming(step, self.clock, traffic)
        return Prediction(
            layout if layout.dp == 1 else dataclasses.replace(layout, zero=step.zero),
            {part: timing.seconds[part] for part in PARTS if timing.seconds[part] > 1e-12},
            max((peak_memory(step, rank) for rank in ranks), key=lambda m: sum(m.values())),
            [bytes_sent(step, rank, traffic[rank]) for rank in ranks],
            self.hardware.measured,
            timing.timeline,
        )
