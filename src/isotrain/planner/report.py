"""A ranking of layouts, as text and as plain values."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from isotrain.layout import Layout
from isotrain.planner.cost import CostModel, Prediction
from isotrain.planner.search import Ranking, shortfall
from isotrain.units import count_text, size_text, time_text


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class PlanReport:
    name: str
    model: CostModel
    ranking: Ranking
    # If nothing fits: a job that is large enough.
    larger: Ranking | None = None
    measured: dict[Layout, Measurement] = field(default_factory=dict)

    @property
    def predictions(self) -> list[Prediction]:
        """Those that were run come first, by the clock."""
        listed = self.ranking.predictions
        ran = [p for p in listed if p.layout in self.measured]
        ran.sort(key=lambda p: self.measured[p.layout].seconds)
        return [*ran, *(p for p in listed if p.layout not in self.measured)]

    @property
    def unit(self) -> str:
        return "tokens" if self.model.workload.sample.tokens else "rows"

    def throughput(self, seconds: float) -> float:
        sample = self.model.workload.sample
        return sample.rows * (sample.tokens or 1) / seconds

    @property
    def hosts(self) -> int:
        return -(-self.ranking.processes // self.model.hardware.ranks_per_host)

    @property
    def command(self) -> str | None:
        if not self.ranking.fits:
            return None
        processes, precision = self.ranking.processes, self.model.workload.precision
        words = ["isotrain", "launch", "-n", str(processes // self.hosts)]
        if self.hosts > 1:
            words += ["--hosts", str(self.hosts), "--rendezvous", "FIRST_HOST"]
        words += ["--layout", str(self.predictions[0].layout)]
        words += ["--precision", str(precision)] * (precision.dtype != "fp32")
        return shlex.join([*words, "train.py"])

    @property
    def heading(self) -> list[str]:
        workload, hardware, ranking = self.model.workload, self.model.hardware, self.ranking
        sample = workload.sample
        batch = (
            f"{sample.rows} × {sample.tokens} tokens" if sample.tokens else f"{sample.rows} rows"
        )
        hosts = f" on {self.hosts} hosts" * (self.hosts > 1)
        basis = "Unmeasured: these figures follow from a data sheet, and no run has checked them."
        if hardware.measured:
            basis = "Predicted from a calibration of this machine."
            basis += " Unmeasured on GPUs: only CPU runs have checked the model." * hardware.gpu
            basis += " The network between hosts is assumed, as for the h100." * (self.hosts > 1)
            basis += " Ranks outnumber cores, so times are rough." * (hardware.crowding > 1)
        return [
            f"{self.name}: {count_text(workload.parameters)} parameters, a batch of {batch}, "
            f"{workload.precision}, {workload.stepper.name}",
            f"{ranking.processes} × {hardware.name}{hosts}, {size_text(ranking.limit)} for each; "
            f"{ranking.candidates:,} layout{'s' * (ranking.candidates > 1)} considered",
            basis,
        ]

    @property
    def advice(self) -> str:
        if not self.ranking.fits:
            return shortfall(self.ranking, self.larger)
        if self.predictions[0].layout.micro > 1:
            return "The loop must call engine.forward_backward, which runs the micro-batches."
        return ""

    def table(self) -> list[list[str]]:
        timed = ["measured", "measured peak"] * bool(self.measured)
        rows = [["layout", "step", f"{self.unit}/s", "memory", *timed, "slowed by", "mostly"]]
        for p in self.predictions:
            figures = [time_text(p.seconds), count_text(self.throughput(p.seconds))]
            figures.append(size_text(p.peak_bytes))
            over = ", does not fit" * (p.peak_bytes > self.ranking.limit)
            if (ran := self.measured.get(p.layout)) is not None:
                figures += [time_text(ran.seconds), size_text(ran.peak_bytes)]
            elif timed:
                figures += ["", ""]
            rows.append([str(p.layout), *figures, p.slowed_by, p.mostly + over])
        return rows

    def __str__(self) -> str:
        rows = self.table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        numeric = range(1, len(widths) - 2)
        lines = [
            "  ".join(
                cell.rjust(width) if place in numeric else cell.ljust(width)
                for place, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in rows
        ]
        ending = filter(None, [self.command, self.advice])
        return "\n".join(map(_printable, [*self.heading, "", *lines, "", *ending]))

    def as_values(self) -> dict[str, Any]:
        workload, ranking, nearest = self.model.workload, self.ranking, self.predictions[0]
        enough = ranking if ranking.fits else self.larger
        return {
            "model": self.name,
            "parameters": workload.parameters,
            "batch": workload.sample.rows,
            "seq": workload.sample.tokens,
            "precision": str(workload.precision),
            "processes": ranking.processes,
            "hardware": self.model.hardware.name,
            "calibrated": self.model.hardware.measured,
            "basis": self.heading[-1],
            "memory_limit": ranking.limit,
            "considered": ranking.candidates,
            "fits": ranking.fits,
            "excess_bytes": max(nearest.peak_bytes - ranking.limit, 0),
            "processes_needed": enough and enough.processes,
            "command": self.command,
            "layouts": [self._values(prediction) for prediction in self.predictions],
        }

    def _values(self, prediction: Prediction) -> dict[str, Any]:
        ran = self.measured.get(prediction.layout)
        return {
            "layout": str(prediction.layout),
            "seconds": prediction.seconds,
            f"{self.unit}_per_second": self.throughput(prediction.seconds),
            "peak_bytes": prediction.peak_bytes,
            "slowed_by": prediction.slowed_by,
            "time": prediction.time,
            "memory": prediction.memory,
            "sent": prediction.sent,
            "measured": ran and ran._asdict(),
        }


def _printable(text: str) -> str:
    """A name must not be able to steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
