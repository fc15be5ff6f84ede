"""The hook interface, and the state of a run as hooks see it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from isotrain.errors import InputError, IsotrainError, suggest
from isotrain.formats.files import locate
from isotrain.formats.remote import RemotePath

if TYPE_CHECKING:
    from isotrain.engine import Engine

IGNORED = -100


@dataclass(frozen=True)
class Outcome:
    """What the model made of a batch, as `Trainer.forward` returns it.

    Args:
        loss: The loss, or None if the batch has no labels.
        logits: The predictions, for metrics.
        targets: The labels, which line up with `logits`: any shift is done.
        weight: As in `Engine.backward`.

    Examples:
        >>> Outcome(loss, logits=x, targets=x.argmax(-1))
    """

    loss: Tensor | None
    logits: Any = None
    targets: Any = None
    weight: Tensor | float | None = None


@dataclass(eq=False)
class Run:
    """Where training stands. The same on every rank, but for `batch`, which is the rank's part.

    Args:
        engine: The Trainer's Engine.
        model: The prepared model.
        optimizer: The prepared optimizer, if there is one.
        folder: The Trainer's folder, if it has one.
        forward: `Trainer.forward`.
        step: The batches that have been trained on.
        epoch: The finished passes.
        total_steps: The run's length, if it is known.
        evaluates: Whether `fit` was given data to evaluate on.
        batch: This rank's part of the latest batch.
        rows: The rows of that global batch.
        waited: The seconds that it took to arrive.
        loss: Its loss, over all ranks.
        grad_norm: The gradient's norm before clipping, if the Trainer clips.
        metrics: Those of this report or evaluation.
        stop_reason: What was given to `stop`.

    Examples:
        >>> class Enough(Hook):
        ...     def after_evaluation(self, run: Run):
        ...         if run.metric("eval/loss") < 0.1:
        ...             run.stop("the loss is low enough")
    """

    engine: Engine
    model: nn.Module
    optimizer: Optimizer | None
    folder: Path | None
    forward: Callable[[Any, Any], Outcome]
    step: int = 0
    epoch: int = 0
    total_steps: int | None = None
    evaluates: bool = False
    batch: Any = None
    rows: int = 0
    waited: float = 0.0
    loss: Tensor | None = None
    grad_norm: Tensor | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    stop_reason: str | None = None

    def stop(self, reason: str) -> None:
        """End `fit` after this step. Every rank must call it."""
        self.stop_reason = reason

    def metric(self, name: str) -> float:
        """One of `metrics`, or an error that names those there are."""
        if name not in self.metrics:
            raise InputError(f"No hook reports {name!r}. {suggest(name, self.metrics)}")
        return self.metrics[name]

    def path(self, name: str | Path, hook: Hook) -> Path:
        """A place for a hook's output: `name` in the run's folder, unless it is absolute."""
        place = locate(name)
        is_whole = place.is_absolute() or isinstance(place, RemotePath)
        if self.folder is None and not is_whole:
            raise InputError(f"The {type(hook).__name__} hook needs a folder: Trainer(folder=...).")
        return place if is_whole else (self.folder or Path()) / place


class Hook:
    """Override the events that you need. Every rank gets each, lowest `priority` first.

    Built-in priorities: 10 guards, 20 schedules, 30 metrics, 60 decisions that read metrics,
    80 output, 90 saving. Attributes named in `saved` are checkpointed.

    Examples:
        >>> class Rate(Hook):
        ...     priority = 30
        ...     def report(self, run):
        ...         run.metrics["lr"] = run.optimizer.param_groups[0]["lr"]
        >>> Trainer(model, optimizer, hooks=[Rate()]).fit(loader)["lr"]
    """

    priority: int = 50
    saved: tuple[str, ...] = ()

    def attach(self, run: Run) -> None:
        """Once, before the Engine prepares the model."""

    def before_fit(self, run: Run) -> None:
        """After any checkpoint has been loaded."""

    def before_epoch(self, run: Run) -> None:
        """Also before the rest of an epoch that is resumed."""

    def before_step(self, run: Run) -> None:
        """`run.batch` has been read."""

    def after_backward(self, run: Run) -> None:
        """`run.loss` and the gradients are there, not yet clipped or applied."""

    def after_step(self, run: Run) -> None:
        """The optimizer has stepped, and `run.step` counts this step."""

    def report(self, run: Run) -> None:
        """Every `report_every` steps: add to `run.metrics`, or read what earlier hooks added."""

    def after_epoch(self, run: Run) -> None:
        """`run.epoch` counts this epoch."""

    def before_evaluation(self, run: Run) -> None:
        """The model is in evaluation mode, and gradients are off."""

    def after_evaluation_batch(self, run: Run, outcome: Outcome) -> None:
        """The loss is the global batch's; logits and targets are for `engine.gather`."""

    def evaluated(self, run: Run) -> None:
        """At the end of any evaluation: add to `run.metrics`."""

    def after_evaluation(self, run: Run) -> None:
        """After an evaluation within `fit`, with all of its metrics in `run.metrics`."""

    def between_steps(self, run: Run) -> None:
        """After a step or an epoch and all that it set off: a checkpoint taken now resumes."""

    def after_fit(self, run: Run) -> None:
        """Training has ended without an error."""

    def close(self, run: Run) -> None:
        """At the end of `fit`, after an error too: release things, and call no collective."""

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints hold of this hook: by default the attributes named in `saved`."""
        return {name: getattr(self, name) for name in self.saved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""
        for name in self.saved:
            setattr(self, name, state[name])


class Window(Hook):
    """Holds the context that `_around` gives open for some steps, counted from 1."""

    def __init__(self, step: int, steps: int) -> None:
        check_count("step", step)
        check_count("steps", steps)
        self._steps = range(step, step + steps)
        self._context: AbstractContextManager[Any] | None = None

    def _around(self, run: Run) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def before_step(self, run: Run) -> None:
        if run.step + 1 in self._steps and self._context is None:
            self._context = self._around(run)
            self._context.__enter__()

    def after_step(self, run: Run) -> None:
        if run.step == self._steps[-1]:
            self._leave()

    def after_fit(self, run: Run) -> None:
        self._leave()

    def close(self, run: Run) -> None:
        self._leave(IsotrainError("Training has failed."))

    def _leave(self, error: Exception | None = None) -> None:
        if context := self._context:
            self._context = None
            context.__exit__(type(error) if error else None, error, None)


def check_count(name: str, value: int | None) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise InputError(f"{name}={value!r} is not valid: give a whole number, 1 or more.")
