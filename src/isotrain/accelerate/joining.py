"""`join_uneven_inputs`: a process that has run out of batches follows the others' steps.

As in DDP's `Join`, it adds zeros to their gradients. It also takes their steps, so that its
optimizers' state stays theirs.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from isotrain.engine import Engine
from isotrain.errors import IsotrainError


class Call(enum.IntEnum):
    NOTHING = enum.auto()
    BACKWARD = enum.auto()
    NO_SYNC_BACKWARD = enum.auto()
    CLIP_GRAD_NORM = enum.auto()
    CLIP_GRAD_VALUE = enum.auto()
    STEP = enum.auto()


class Join:
    """Every process says what it does next, until all have nothing left to do."""

    def __init__(
        self,
        engine: Engine,
        optimizers: Sequence[Optimizer],
        counters: Sequence[Any],
        step: Callable[[Optimizer], Any],
    ) -> None:
        """`counters` have a `state_dict`, and move on in the script's loop, as schedulers do."""
        self._engine, self._mesh = engine, engine.mesh
        self._optimizers, self._counters, self._step = optimizers, counters, step
        # The first process still at work, once another has run out.
        self.leader: int | None = None

    def announce(self, call: Call, number: int = 0) -> tuple[Call, int]:
        """Returns the call of the processes that still have batches, and the number with it."""
        calls = self._mesh.rollcall.meet_data("a step in join_uneven_inputs", [call, number])
        working = [index for index, (each, _) in enumerate(calls) if each != Call.NOTHING]
        if not working:
            return Call.NOTHING, 0
        if any(calls[index] != calls[working[0]] for index in working):
            listed = ", ".join(Call(each).name.lower() for each, _ in calls)
            raise IsotrainError(
                f"In join_uneven_inputs the processes are at different calls: {listed}. With "
                "accumulation, give GradientAccumulationPlugin(sync_with_dataloader=False), or "
                "each ends a step at its own last batch."
            )
        call, number = Call(calls[working[0]][0]), calls[working[0]][1]
        if len(working) < len(calls):
            self.leader = working[0]
            if call == Call.STEP:
                self._copy_from_leader([self._optimizers[number]])
        return call, number

    def follow(self) -> None:
        """Until the last process has left the block."""
        engine = self._engine
        while (announced := self.announce(Call.NOTHING))[0] != Call.NOTHING:
            match announced:
                case Call.BACKWARD | Call.NO_SYNC_BACKWARD as call, _:
                    with self._mesh.phase.during(syncs_gradients=call == Call.BACKWARD):
                        engine.backward(torch.zeros((), device=engine.device, requires_grad=True))
                # As many parameters as the others pass, with no gradient to clip.
                case Call.CLIP_GRAD_NORM, number:
                    engine.clip_grad_norm_([torch.zeros(())] * number, 0)
                case Call.CLIP_GRAD_VALUE, number:
                    engine.clip_grad_value_([torch.zeros(())] * number, 0)
                case _, number:
                    self._step(self._optimizers[number])
        if self.leader is not None:
            states = self._leaders([counter.state_dict() for counter in self._counters])
            for counter, state in zip(self._counters, states, strict=True):
                counter.load_state_dict(state)
            self._copy_from_leader(self._optimizers)

    def _copy_from_leader(self, optimizers: Sequence[Optimizer]) -> None:
        """The gradients and the settings, which the script may have changed in any way."""
        assert self.leader is not None
        self._engine.clip_grad_value_([], 0)  # Sums what no_sync has put off.
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            own = {key: value for key, value in group.items() if key != "params"}
            settings, present = self._leaders((own, [p.grad is not None for p in group["params"]]))
            group.update(settings)
            for p, has_gradient in zip(group["params"], present, strict=True):
                if self._mesh.data.index != self.leader:
                    p.grad = torch.empty_like(p) if has_gradient else None
                if has_gradient:
                    self._mesh.data.broadcast(p.grad, self.leader)

    def _leaders(self, value: Any) -> Any:
        assert self.leader is not None
        own = value if self._mesh.data.index == self.leader else None
        return self._mesh.host_data.gather_objects(own)[self.leader]
