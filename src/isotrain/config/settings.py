"""The settings of a run, whichever kind of file they came from."""

from __future__ import annotations

import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from isotrain.config.precision import Precision
from isotrain.errors import IsotrainWarning
from isotrain.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Defaults for `isotrain launch`. None leaves the choice to the launcher."""

    processes: int | None = None  # over all hosts
    hosts: int | None = None
    host_rank: int | None = None
    main_address: str | None = None
    main_port: int | None = None
    max_restarts: int | None = None
    gpu_ids: tuple[int, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Loop:
    """What other frameworks do inside the training loop, and `isotrain.accelerate` does too."""

    gradient_accumulation_steps: int | None = None
    gradient_clipping: float | None = None


@dataclass(frozen=True, kw_only=True)
class Config:
    """Validated settings. Two are equal if they ask for the same run."""

    layout: Layout | None = None
    precision: Precision | None = None
    exact_random: bool = False
    compile: bool = False
    cpu: bool = False
    timeout: float | None = None  # seconds
    log_with: tuple[str, ...] = ()
    log_dir: Path | None = None
    launch: Launch = Launch()
    loop: Loop = Loop()

    path: Path | None = field(default=None, compare=False)
    without_effect: tuple[str, ...] = field(default=(), compare=False)
    # DeepSpeed's own keys, which scripts read, and from which DummyOptim builds an optimizer.
    deepspeed: dict[str, Any] | None = field(default=None, compare=False)

    @property
    def built_by_deepspeed(self) -> list[str]:
        """Which of the optimizer and the scheduler a DeepSpeed file describes."""
        return [key for key in ("optimizer", "scheduler") if (self.deepspeed or {}).get(key)]

    def announce(self, loop_is_applied: bool) -> None:
        """Say what in the file will not take effect. One process of a job calls this, once."""
        if self.without_effect:
            keys = ", ".join(self.without_effect)
            source = f" ({self.path})" if self.path else ""
            print(f"Without effect in isotrain{source}: {keys}", file=sys.stderr)
        if not loop_is_applied and (advice := self._loop_advice()):
            warnings.warn(
                f"{self.path or 'The launch command'} has settings for the training loop, which "
                f"an Engine leaves to your script. {advice} isotrain.accelerate.Accelerator "
                "applies them for you.",
                IsotrainWarning,
                stacklevel=2,
            )

    def _loop_advice(self) -> str:
        advice = []
        if (steps := self.loop.gradient_accumulation_steps or 1) > 1:
            advice.append(
                f"To accumulate over {steps} batches, call backward {steps} times for each step, "
                f"or use micro={steps} with forward_backward and a batch {steps} times as large."
            )
        if limit := self.loop.gradient_clipping:
            advice.append(f"To clip, call engine.clip_grad_norm_(model.parameters(), {limit:g}).")
        if built := self.built_by_deepspeed:
            advice.append(f"Build the {' and the '.join(built)} in the script.")
        return " ".join(advice)
