"""Hooks that steer a run: schedules, stops and saving."""

import math
from pathlib import Path
from typing import Any, Literal

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from isotrain.errors import InputError, IsotrainError
from isotrain.hooks.base import Hook, Run, check_count

Mode = Literal["min", "max"]


class StopOnNonFinite(Hook):
    """Raises before a NaN or infinite loss reaches the weights. It reads the loss on each step.

    Examples:
        >>> Trainer(model, optimizer, hooks=[StopOnNonFinite()], default_hooks=False)
    """

    priority = 10

    def after_backward(self, run: Run) -> None:
        if run.loss is not None and not math.isfinite(loss := float(run.loss)):
            raise IsotrainError(
                f"The loss is {loss} at step {run.step + 1}, so training has stopped before that "
                "update. Lower the learning rate, clip the gradients, or look at that batch."
            )


class Schedule(Hook):
    """Steps a scheduler. The Trainer's argument `scheduler` makes one with the defaults.

    Args:
        scheduler: Any of torch's.
        every: `step` or `epoch`. `ReduceLROnPlateau` steps with each evaluation.
        metric: What `ReduceLROnPlateau` follows.

    Examples:
        >>> Trainer(model, optimizer, hooks=[Schedule(scheduler, every="epoch")])
    """

    priority = 20

    def __init__(
        self,
        scheduler: LRScheduler,
        every: Literal["step", "epoch"] = "step",
        metric: str = "eval/loss",
    ) -> None:
        if every not in ("step", "epoch"):
            raise InputError(f"every={every!r} is not valid: give step or epoch.")
        watches = isinstance(scheduler, ReduceLROnPlateau)
        if watches and every != "step":
            raise InputError("ReduceLROnPlateau steps with each evaluation. Leave `every` out.")
        if not watches and metric != "eval/loss":
            raise InputError("Only ReduceLROnPlateau follows a metric. Leave `metric` out.")
        if isinstance(scheduler, ReduceLROnPlateau) and _mode(metric) not in (None, scheduler.mode):
            raise InputError(
                f"ReduceLROnPlateau has mode={scheduler.mode!r}, but follows {metric!r}. Change "
                "the mode, or name another metric with hooks.Schedule(scheduler, metric=...)."
            )
        self.scheduler, self.metric = scheduler, metric
        self.every = "evaluation" if watches else every

    def before_fit(self, run: Run) -> None:
        if self.every == "evaluation":
            _need_evaluation("ReduceLROnPlateau", run)

    def after_step(self, run: Run) -> None:
        if self.every == "step":
            self.scheduler.step()

    def after_epoch(self, run: Run) -> None:
        if self.every == "epoch":
            self.scheduler.step()

    def after_evaluation(self, run: Run) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(run.metric(self.metric))

    def state_dict(self) -> dict[str, Any]:
        return self.scheduler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state)


class _Watch(Hook):
    """Follows the best value of a metric of the evaluations."""

    priority = 60

    def __init__(self, metric: str, mode: Mode | None) -> None:
        mode = mode or _mode(metric)
        if mode not in ("min", "max"):
            raise InputError(f"Say which way {metric!r} gets better: give mode min or max.")
        self.metric, self._sign = metric, 1 if mode == "max" else -1
        self.best: float | None = None

    def before_fit(self, run: Run) -> None:
        _need_evaluation(f"The {type(self).__name__} hook", run)

    def _improved(self, run: Run, margin: float = 0.0) -> bool:
        value = run.metric(self.metric)
        better = self.best is None or self._sign * (value - self.best) > margin
        if better := better and math.isfinite(value):
            self.best = value
        return better

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "metric": self.metric, "sign": self._sign}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The best of another metric is no bar for this one.
        if (state["metric"], state["sign"]) == (self.metric, self._sign):
            super().load_state_dict(state)


class EarlyStopping(_Watch):
    """Stops training when the evaluations no longer improve.

    Args:
        metric: The one to follow.
        patience: How many evaluations in a row may fail to improve on the best.
        min_delta: A gain of this much or less is no improvement.
        mode: `min` or `max`. It is known for losses, perplexity and accuracies.

    Examples:
        >>> Trainer(model, optimizer, hooks=[EarlyStopping(patience=5)])
    """

    saved = ("best", "misses")

    def __init__(
        self,
        metric: str = "eval/loss",
        patience: int = 3,
        min_delta: float = 0.0,
        mode: Mode | None = None,
    ) -> None:
        super().__init__(metric, mode)
        check_count("patience", patience)
        self.patience, self.min_delta, self.misses = patience, min_delta, 0

    def before_fit(self, run: Run) -> None:
        super().before_fit(run)
        self._decide(run)

    def after_evaluation(self, run: Run) -> None:
        self.misses = 0 if self._improved(run, self.min_delta) else self.misses + 1
        self._decide(run)

    def _decide(self, run: Run) -> None:
        if self.misses >= self.patience:
            run.stop(f"{self.metric} has not improved in {self.misses} evaluations")


class SaveBest(_Watch):
    """Writes the model, as `save_model` does, each time that an evaluation is the best so far.

    Args:
        metric: The one to follow.
        mode: `min` or `max`. It is known for losses, perplexity and accuracies.
        name: The model's folder, inside the run's.

    Examples:
        >>> Trainer(model, optimizer, hooks=[Accuracy(), SaveBest("eval/accuracy")], folder="run")
    """

    saved = ("best",)

    def __init__(
        self, metric: str = "eval/loss", mode: Mode | None = None, name: str = "best"
    ) -> None:
        super().__init__(metric, mode)
        self.name = name

    def attach(self, run: Run) -> None:
        self._folder = run.path(self.name, self)

    def after_evaluation(self, run: Run) -> None:
        if self._improved(run):
            run.engine.save_model(run.model, self._folder)


class Save(Hook):
    """Writes checkpoints, the last at the end of `fit`, which resumes from the newest.

    Args:
        every: Steps between checkpoints. By default there is one after each epoch.
        keep: How many to keep. None keeps all.
        blocking: With False, they are written in the background.

    Examples:
        >>> Trainer(model, optimizer, hooks=[Save(every=500, keep=3)], folder="run")
    """

    priority = 90

    def __init__(
        self, every: int | None = None, keep: int | None = 2, blocking: bool = True
    ) -> None:
        check_count("every", every)
        check_count("keep", keep)
        self.every, self.keep, self.blocking = every, keep, blocking
        self._due = self._unsaved = False

    def attach(self, run: Run) -> None:
        self.root: Path = run.path("checkpoints", self)

    def after_step(self, run: Run) -> None:
        self._due = self.every is not None and run.step % self.every == 0
        self._unsaved = True

    def after_epoch(self, run: Run) -> None:
        self._due = self.every is None

    def after_evaluation(self, run: Run) -> None:
        self._unsaved = True

    def between_steps(self, run: Run) -> None:
        if self._due:
            self._save(run, self.blocking)

    def after_fit(self, run: Run) -> None:
        if self._unsaved:
            self._save(run, blocking=True)
        run.engine.wait_for_save()

    def _save(self, run: Run, blocking: bool) -> None:
        run.engine.save_state(self.root, keep=self.keep, blocking=blocking)
        self._due = self._unsaved = False


def _mode(metric: str) -> Mode | None:
    """Which way a metric gets better, if its name says so."""
    if metric.endswith("accuracy"):
        return "max"
    return "min" if metric.endswith(("loss", "perplexity")) else None


def _need_evaluation(who: str, run: Run) -> None:
    if not run.evaluates:
        raise InputError(f"{who} follows the evaluations, so it needs held-out data. Give some.")
