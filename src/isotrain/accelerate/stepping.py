"""Gradient accumulation: optimizers and schedulers that act only when gradients are complete."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

from torch.optim import Optimizer

from isotrain.accelerate.arguments import GradientAccumulationPlugin
from isotrain.errors import InputError


class Pass(Protocol):
    """A loader that is being read."""

    end_of_dataloader: bool

    @property
    def remainder(self) -> int: ...


class GradientState:
    """Counts batches, and says in `sync_gradients` whether this one ends a step.

    `GradientState()` shows that of the Accelerator which was made, or has accumulated, last.
    """

    # One list for the process, so that any Accelerator can gather for any loader.
    loaders: ClassVar[list[Pass]] = []
    _latest: ClassVar[GradientState | None] = None

    def __init__(
        self, gradient_accumulation_plugin: GradientAccumulationPlugin | None = None
    ) -> None:
        if gradient_accumulation_plugin is not None:
            self.plugin = gradient_accumulation_plugin
            self.set_num_steps(self.plugin.num_steps)
            self.sync_gradients = True
            self.batches = 0
            GradientState._latest = self

    def __getattr__(self, name: str) -> Any:
        latest = GradientState._latest or GradientState(GradientAccumulationPlugin())
        return object.__getattribute__(latest, name)

    @staticmethod
    def _reset_state() -> None:
        GradientState._latest = None

    @property
    def sync_with_dataloader(self) -> bool:
        return self.plugin.sync_with_dataloader

    @property
    def active_dataloader(self) -> Pass | None:
        return self.loaders[-1] if self.loaders else None

    @property
    def in_dataloader(self) -> bool:
        return bool(self.loaders)

    @property
    def num_steps(self) -> int:
        return self.plugin.num_steps

    @property
    def end_of_dataloader(self) -> bool:
        return bool(self.loaders) and self.loaders[-1].end_of_dataloader

    @property
    def remainder(self) -> int:
        return self.loaders[-1].remainder if self.loaders else 0

    def set_num_steps(self, steps: int) -> None:
        if type(steps) is not int or steps < 1:
            raise InputError(f"gradient_accumulation_steps={steps!r} is not valid: give 1 or more.")
        self.plugin.num_steps = steps

    def next_batch(self) -> None:
        """A loader's last batch always ends a step."""
        GradientState._latest = self
        ends_pass = self.plugin.sync_with_dataloader and self.end_of_dataloader
        self.batches = 0 if ends_pass else self.batches + 1
        self.sync_gradients = self.batches % self.num_steps == 0

    def state_dict(self) -> dict[str, int]:
        return {"batches": self.batches}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.batches = state["batches"]


def _inner(name: str) -> Any:
    """An attribute that is the inner optimizer's, also when a script assigns to it."""
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class AcceleratedOptimizer(Optimizer):
    """Shows `optimizer`, but steps and clears it only at the end of an accumulation.

    `take_step` steps it, and returns the closure's loss and whether fp16 overflowed.
    """

    state, param_groups, defaults = map(_inner, ("state", "param_groups", "defaults"))

    def __init__(
        self,
        optimizer: Optimizer,
        gradients: GradientState,
        take_step: Callable[[Optimizer, Any], tuple[Any, bool]],
    ) -> None:
        self.optimizer = optimizer
        self.step_was_skipped = False
        self._gradients = gradients
        self._take_step = take_step

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "optimizer"), name)

    def __getstate__(self) -> dict[str, Any]:
        raise InputError("A prepared optimizer cannot be copied or pickled. Use its state_dict.")

    def step(self, closure: Any = None) -> Any:
        if not self._gradients.sync_gradients:
            return None
        loss, self.step_was_skipped = self._take_step(self.optimizer, closure)
        return loss

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._gradients.sync_gradients:
            self.optimizer.zero_grad(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)


class AcceleratedScheduler:
    """Steps `times` times after each step that `optimizers` really took; without any, once."""

    def __init__(
        self,
        scheduler: Any,
        optimizers: Sequence[AcceleratedOptimizer] | None,
        gradients: GradientState,
        times: int,
    ) -> None:
        self.scheduler = scheduler
        self._optimizers = optimizers
        self._gradients = gradients
        self._times = times

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "scheduler"), name)

    def step(self, *args: Any, **kwargs: Any) -> None:
        if self._optimizers is None:
            self.scheduler.step(*args, **kwargs)
        elif self._gradients.sync_gradients and not any(
            optimizer.step_was_skipped for optimizer in self._optimizers
        ):
            for _ in range(self._times):
                # Filling the last round adds steps, and OneCycleLR refuses to go past its end.
                if getattr(self, "last_epoch", 0) < getattr(self, "total_steps", math.inf):
                    self.scheduler.step(*args, **kwargs)
