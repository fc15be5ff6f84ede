"""The Trainer: the plain loop on an Engine, with hooks."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from isotrain.engine import Engine
from isotrain.errors import InputError
from isotrain.formats.files import locate
from isotrain.formats.remote import RemotePath
from isotrain.hooks import (
    EarlyStopping,
    Log,
    Loss,
    Progress,
    Save,
    Schedule,
    StopOnNonFinite,
    Throughput,
)
from isotrain.hooks.base import Hook, Outcome, Run, check_count
from isotrain.planner import NoBatch
from isotrain.rng import generators
from isotrain.torch_internals import tree_flatten, tree_map_only, tree_unflatten
from isotrain.trainer.objective import Objective, prediction
from isotrain.trainer.position import Position


class Trainer:
    """Trains, evaluates and predicts in the Engine's layout, with the numbers of the plain loop.

    A batch is `(*inputs, target)`, or a mapping of keyword arguments with the target under
    `labels`. For anything else, override `forward`.

    Args:
        model: The model, which the Trainer prepares.
        optimizer: Needed only for `fit`.
        loss: A function of logits and targets. Without it the model gives its own loss, as
            transformers' models do.
        scheduler: Stepped after each step. `ReduceLROnPlateau` follows `eval/loss`.
        hooks: Further hooks. Each takes the place of the default one of its class.
        default_hooks: With False, there are no hooks but yours.
        engine: By default a new one, in the launcher's layout.
        folder: Where `fit` logs and saves checkpoints. It resumes from the newest.
        clip_norm: The limit on the gradient's norm.
        shift_labels: Whether `labels` are unshifted tokens. By default they are for the zoo's GPTs
            and transformers' causal models.

    Examples:
        >>> trainer = Trainer(model, optimizer, clip_norm=1.0, folder="run")
        >>> metrics = trainer.fit(loader, eval_loader, epochs=2)
    """

    engine: Engine
    model: nn.Module
    optimizer: Optimizer | None
    hooks: list[Hook]
    run: Run

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        loss: Callable[[Any, Any], Tensor] | None = None,
        scheduler: LRScheduler | None = None,
        *,
        hooks: Sequence[Hook] = (),
        default_hooks: bool = True,
        engine: Engine | None = None,
        folder: str | Path | None = None,
        clip_norm: float | None = None,
        shift_labels: bool | None = None,
    ) -> None:
        if clip_norm is not None and not clip_norm > 0:
            raise InputError(f"clip_norm={clip_norm} is not valid: give a number above 0, or None.")
        if isinstance(optimizer, LBFGS):
            raise InputError("LBFGS needs a closure, which a Trainer lacks. Write the loop itself.")
        folder = None if folder is None else locate(folder).absolute()
        self.hooks = _arranged(hooks, scheduler, default_hooks, saves=folder is not None)
        self.engine = engine or Engine(log_dir=None if isinstance(folder, RemotePath) else folder)
        self.model, self.optimizer, self._clip_norm = model, optimizer, clip_norm
        self.run = Run(self.engine, model, optimizer, folder, self.forward)
        self._objective = Objective(loss, shift_labels)
        self._position = Position(self.run, self.hooks)
        # The training loader, while it waits to go on inside a pass.
        self._resuming: Any = None
        self._fire("attach")
        with contextlib.suppress(NoBatch):  # The layout `auto` waits for the first loader.
            self.engine.prepare(model, optimizer)
        if isinstance(loss, nn.Module):
            loss.to(self.engine.device)

    def forward(self, model: nn.Module, batch: Any) -> Outcome:
        """The loss of a batch, with the logits and targets that metrics need.

        Args:
            model: The prepared model.
            batch: A batch, or a micro-batch.

        Examples:
            >>> class Regression(Trainer):
            ...     def forward(self, model, batch):
            ...         return hooks.Outcome((model(batch["x"]) - batch["y"]).square().mean())
        """
        return self._objective(model, batch)

    def fit(
        self,
        loader: DataLoader[Any],
        eval_loader: DataLoader[Any] | None = None,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        evaluate_every: int | None = None,
        report_every: int = 10,
    ) -> dict[str, float]:
        """Train until the first limit is reached, or for one epoch if there is none.

        Args:
            loader: The training data. Its `batch_size` is the global batch.
            eval_loader: Held-out data, which is also evaluated at the end.
            epochs: The limit on passes, counted from the start of the run.
            max_steps: The limit on steps, counted likewise.
            evaluate_every: Steps between evaluations. By default there is one after each epoch.
            report_every: Steps between reports of the training metrics.

        Returns:
            The last value of each metric.

        Examples:
            >>> Trainer(model, optimizer).fit(loader, max_steps=2)["train/loss"]
        """
        counts = {"epochs": epochs, "max_steps": max_steps, "evaluate_every": evaluate_every}
        for name, count in (counts | {"report_every": report_every}).items():
            check_count(name, count)
        if self.optimizer is None:
            raise InputError("fit needs an optimizer. Give the Trainer one.")
        if evaluate_every and eval_loader is None:
            raise InputError("evaluate_every needs held-out data. Give some, or leave it out.")
        epochs = 1 if epochs is None and max_steps is None else epochs
        run, position = self.run, self._position
        run.total_steps = run_length(loader, epochs, max_steps)
        run.evaluates, run.stop_reason = eval_loader is not None, None
        batches = self._checkpointed(loader)
        held_out = None if eval_loader is None else self._checkpointed(eval_loader)
        self.engine.register_for_checkpointing(position)
        self._resume(batches)

        with contextlib.ExitStack() as stack:
            for hook in reversed(self.hooks):
                stack.callback(hook.close, run)
            self._fire("before_fit")
            self.model.train()
            self.optimizer.zero_grad()  # An earlier `fit` may have ended inside a step.
            if position.evaluating:
                self._evaluate_within_fit(held_out)
            # Open until the last save, so that the loader still stands where training stopped.
            events = self._train(batches, epochs, max_steps)
            stack.callback(events.close)
            for epoch_ended in events:
                if position.reported < run.step and run.step % report_every == 0:
                    self._report()
                if run.step % evaluate_every == 0 if evaluate_every else epoch_ended:
                    self._evaluate_within_fit(held_out)
                self._fire("between_steps")
                if self._is_over(epochs, max_steps):
                    break
            if position.reported < run.step:
                self._report()
            self._evaluate_at_end(held_out)
            self._fire("after_fit")
        return dict(position.latest)

    def evaluate(self, loader: DataLoader[Any]) -> dict[str, float]:
        """The hooks' metrics over every row of `loader`, such as `eval/loss`, on every rank.

        Args:
            loader: The data, which need not be prepared.

        Examples:
            >>> Trainer(model, hooks=[hooks.Perplexity()]).evaluate(loader)["eval/perplexity"]
        """
        run, batches = self.run, self._prepared(loader)
        with self._evaluating(batches):
            self._fire("before_evaluation")
            for batch in _not_empty(batches):
                run.batch, run.rows = batch, batches.rows
                self._fire("after_evaluation_batch", self._pooled(self.forward(self.model, batch)))
        run.metrics = {}
        self._fire("evaluated")
        return self._agreed_metrics()

    def predict(self, loader: DataLoader[Any], has_target: bool = True) -> Any:
        """The logits of every row, in order, on every rank's CPU.

        Other outputs keep their nesting, and rows of different shapes come as a list.

        Args:
            loader: The data, which need not be prepared.
            has_target: With False, a batch that is a sequence of several tensors is all inputs.

        Examples:
            >>> len(Trainer(model).predict(loader)) == len(loader.dataset)
            True
        """
        with self._evaluating(batches := self._prepared(loader)):
            outputs = (prediction(self.model, batch, has_target) for batch in batches)
            parts = [tree_map_only(Tensor, Tensor.cpu, self.engine.gather(o)) for o in outputs]
        leaves, structures = zip(*map(tree_flatten, _not_empty(parts)), strict=True)
        return tree_unflatten([_joined(c) for c in zip(*leaves, strict=True)], structures[0])

    def _resume(self, loader: Any) -> None:
        """From the newest checkpoint, or in a later `fit`, from where the one before it stopped."""
        if self.run.step:
            loader.load_state_dict(loader.state_dict())
        elif saving := next((hook for hook in self.hooks if isinstance(hook, Save)), None):
            self.engine.load_state(saving.root, missing_ok=True)
        self._resuming = loader if loader.state_dict()["position"] else None

    def _is_over(self, epochs: int | None, max_steps: int | None) -> bool:
        run = self.run
        limits = ((run.epoch, epochs), (run.step, max_steps))
        return bool(run.stop_reason) or any(limit and count >= limit for count, limit in limits)

    def _train(
        self, loader: Any, epochs: int | None, max_steps: int | None
    ) -> Generator[bool, None, None]:
        """Yields False after each step, and True after each epoch."""
        run, position = self.run, self._position
        while not self._is_over(epochs, max_steps):
            self._fire("before_epoch")
            self._resuming, asked = None, time.perf_counter()
            for batch in loader:
                run.batch, run.rows, run.waited = batch, loader.rows, time.perf_counter() - asked
                self._step()
                yield False
                asked = time.perf_counter()
            if run.step == position.epoch_began:
                raise InputError("The training loader gave no batch. Is the data set empty?")
            run.epoch, position.epoch_began = run.epoch + 1, run.step
            self._fire("after_epoch")
            yield True

    def _step(self) -> None:
        run, optimizer = self.run, self.optimizer
        assert optimizer is not None
        self._fire("before_step")
        run.loss = self.engine.forward_backward(self._loss, run.batch)
        self._fire("after_backward")
        if self._clip_norm:
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            run.grad_norm = self.engine.clip_grad_norm_(parameters, self._clip_norm)
        self._position.rate = float(optimizer.param_groups[0]["lr"])
        optimizer.step()
        optimizer.zero_grad()
        run.step += 1
        self._fire("after_step")

    def _loss(self, batch: Any) -> Any:
        outcome = self.forward(self.model, batch)
        if outcome.loss is None:
            raise InputError(
                "The model's output has no loss. Give the Trainer a `loss`, or put `labels` in the "
                "batches of a model that computes its own."
            )
        return outcome.loss if outcome.weight is None else (outcome.loss, outcome.weight)

    def _pooled(self, outcome: Outcome) -> Outcome:
        """With the global batch's loss and weight."""
        if outcome.loss is None or outcome.weight is None:
            return dataclasses.replace(outcome, loss=self.engine.gather(outcome.loss))
        weight = torch.as_tensor(outcome.weight, dtype=torch.float64, device=self.engine.device)
        own = torch.stack([torch.where(weight > 0, outcome.loss * weight, 0), weight])
        total, weight = self.engine.gather(own.view(1, 2)).sum(0)
        return dataclasses.replace(outcome, loss=total / weight, weight=weight)

    def _report(self) -> None:
        self.run.metrics = {"train/lr": self._position.rate}
        self._fire("report")
        self._position.reported = self.run.step
        self._position.latest |= self._agreed_metrics()

    def _agreed_metrics(self) -> dict[str, float]:
        """The main process's, since clocks differ and ranks must decide alike."""
        self.engine.mesh.rollcall.meet_data("the trainer's metrics")
        self.run.metrics = self.engine.mesh.host_world.broadcast_object(self.run.metrics)
        return dict(self.run.metrics)

    def _evaluate_within_fit(self, loader: Any) -> None:
        position = self._position
        if loader is not None and position.steered != self.run.step:
            position.evaluating = True  # SIGTERM can end a run here, with a checkpoint.
            position.latest |= self.evaluate(loader)
            position.evaluated = position.steered = self.run.step
            position.evaluating = False
            self._fire("after_evaluation")

    def _evaluate_at_end(self, loader: Any) -> None:
        """A longer run does not evaluate here, so this must not steer one that goes on later."""
        position = self._position
        if loader is not None and position.evaluated != self.run.step:
            position.latest |= self.evaluate(loader)
            position.evaluated = self.run.step
            for hook in self.hooks:
                if not isinstance(hook, EarlyStopping | Schedule):
                    hook.after_evaluation(self.run)

    @contextlib.contextmanager
    def _evaluating(self, loader: Any) -> Iterator[None]:
        """Leaves the modules' modes, the random numbers and the place in the data as they were."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(generators.forked(generators.all_generators(self.engine.device)))
            if loader is self._resuming:  # It would give only the rest of its pass.
                stack.callback(loader.load_state_dict, place := loader.state_dict())
                loader.load_state_dict(place | {"position": 0})
            for module in self.model.modules():
                stack.callback(setattr, module, "training", module.training)
            self.model.eval()
            yield

    def _prepared(self, loader: Any) -> Any:
        if not isinstance(loader, DataLoader):
            raise InputError("Give a DataLoader, whose batch_size is the global batch.")
        # Checkpoints match loaders by order, and a script may evaluate in one run but not the next.
        with self.engine.checkpointer.leaving_out("loader"):
            return self.engine.prepare(self.model, self.optimizer, loader)[-1]

    def _checkpointed(self, loader: Any) -> Any:
        prepared = self._prepared(loader)
        self.engine.checkpointer.register("loader", prepared.entry)
        return prepared

    def _fire(self, event: str, *arguments: Any) -> None:
        for hook in self.hooks:
            getattr(hook, event)(self.run, *arguments)


def run_length(loader: Any, epochs: int | None, max_steps: int | None) -> int | None:
    """The steps in a run, unless that depends on a loader without a length."""
    limits = [max_steps] if max_steps else []
    with contextlib.suppress(TypeError):
        limits += [epochs * len(loader)] if epochs else []
    return min(limits, default=None)


def _arranged(
    hooks: Sequence[Hook], scheduler: LRScheduler | None, defaults: bool, saves: bool
) -> list[Hook]:
    for hook in hooks:
        if not isinstance(hook, Hook):
            raise InputError(f"hooks takes instances of isotrain.hooks.Hook, not {hook!r}.")
    usual = [StopOnNonFinite, Loss, Throughput, Log, Progress, *[Save] * saves] if defaults else []
    added: list[Hook] = [kind() for kind in usual if not any(isinstance(h, kind) for h in hooks)]
    if scheduler is not None:
        if any(isinstance(hook, Schedule) and hook.scheduler is scheduler for hook in hooks):
            raise InputError("The scheduler is in a Schedule hook too, and would step twice.")
        added.append(Schedule(scheduler))
    return sorted([*added, *hooks], key=lambda hook: hook.priority)


def _not_empty(batches: Iterable[Any]) -> Iterator[Any]:
    empty = True
    for batch in batches:
        empty = False
        yield batch
    if empty:
        raise InputError("The loader gave no batch. Is the data set empty?")


def _joined(parts: Sequence[Any]) -> Any:
    if not isinstance(parts[0], Tensor):
        return None if parts[0] is None else list(parts)
    if all(part.shape[1:] == parts[0].shape[1:] for part in parts):
        return torch.cat(list(parts))
    return [row for part in parts for row in part]
