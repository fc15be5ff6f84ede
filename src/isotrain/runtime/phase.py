"""Where a training step stands. `parallel/step.py` moves it on, and the packages below read it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(slots=True)
class Phase:
    # Optimizer steps so far.
    step: int = 0
    # "backward" while gradients wait for an update, and "update" until the next step begins.
    latest: Literal["backward", "update"] | None = None
    # Grows with whatever may have changed a sharded tensor, alike on every rank.
    edits: int = 0
    # This rank has had SIGTERM.
    is_terminated: bool = False
    # False under `no_sync`.
    syncs_gradients: bool = True
    # A prepared model's forward pass is running.
    in_forward: bool = False
    # The Engine itself is calling `loss.backward()`.
    in_backward_call: bool = False
    # The ranks of one model replica run the same code, so need not check before a collective.
    in_lockstep: bool = False
    in_micro_batch: bool = False
    # A pipeline schedule is running, so the stages are at different micro-batches.
    scheduled: bool = False
    # Code runs only to be looked at, as in shape inference. It may not communicate.
    dry_run: bool = False

    @contextmanager
    def during(self, **fields: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in fields}
        try:
            for name, value in fields.items():
                setattr(self, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(self, name, value)
