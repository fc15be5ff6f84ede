"""Hooks that show a run: to the trackers, and on the screen."""

import sys
import time
from collections.abc import Mapping
from datetime import timedelta

from rich import progress
from rich.console import Console

from isotrain.hooks.base import Hook, Run


class Log(Hook):
    """Sends each report and evaluation to the Engine's trackers.

    Examples:
        >>> Trainer(model, optimizer, hooks=[Log()], engine=Engine(log_with="jsonl"))
    """

    priority = 80

    def report(self, run: Run) -> None:
        run.engine.log(run.metrics, step=run.step)

    after_evaluation = report


class Progress(Hook):
    """Loss, throughput and time left: a bar on a terminal, and else a line for each report.

    Examples:
        >>> Trainer(model, optimizer, hooks=[Loss(), Progress()], default_hooks=False)
    """

    priority = 80

    def __init__(self) -> None:
        self._bar: progress.Progress | None = None

    def before_fit(self, run: Run) -> None:
        self._start = time.monotonic(), run.step
        if run.step:
            self._say(run, f"resuming at step {run.step}")
        if run.engine.is_main_process and sys.stdout.isatty():
            self._bar = progress.Progress(
                progress.BarColumn(bar_width=16),
                progress.MofNCompleteColumn(),
                progress.TextColumn("{task.description}", markup=False),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                console=Console(),
            )
            self._task = self._bar.add_task("", total=run.total_steps, completed=run.step)
            self._bar.start()

    def after_step(self, run: Run) -> None:
        if self._bar:
            self._bar.update(self._task, completed=run.step)

    def report(self, run: Run) -> None:
        metrics = dict(run.metrics)
        parts = [f"loss {metrics.pop('train/loss'):.4f}"] if "train/loss" in metrics else []
        rates = {unit: metrics.pop(f"train/{unit}_per_s", None) for unit in ("tokens", "rows")}
        parts += [f"{rate:,.0f} {unit}/s" for unit, rate in rates.items() if rate][:1]
        if self._bar:
            self._bar.update(self._task, description="  ".join(parts))
            return
        parts.append(_listed(metrics))
        if run.total_steps:
            pace = (time.monotonic() - self._start[0]) / max(run.step - self._start[1], 1)
            parts.append(f"{timedelta(seconds=round(pace * (run.total_steps - run.step)))} left")
        total = f"/{run.total_steps}" if run.total_steps else ""
        self._say(run, "  ".join([f"step {run.step}{total}", *filter(None, parts)]))

    def after_evaluation(self, run: Run) -> None:
        self._say(run, f"step {run.step}  {_listed(run.metrics)}")

    def after_fit(self, run: Run) -> None:
        if run.stop_reason:
            self._say(run, f"stopped at step {run.step}: {run.stop_reason}")

    def close(self, run: Run) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _say(self, run: Run, line: str) -> None:
        if self._bar:
            self._bar.console.print(line, markup=False, highlight=False, emoji=False)
        elif run.engine.is_main_process:
            print(line, flush=True)


def _listed(metrics: Mapping[str, float]) -> str:
    return "  ".join(
        f"{name.removeprefix('train/')} {value:.4g}" for name, value in metrics.items()
    )
