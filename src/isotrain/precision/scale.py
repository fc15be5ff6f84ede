"""fp16's dynamic loss scale, and the verdict on overflow that all ranks share."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isotrain.config import Precision
from isotrain.errors import WarnOnce
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.sharded import local_elements
from isotrain.torch_internals import foreach

# So many skipped steps in a row at the lowest scale are no longer a matter of scale.
_HOPELESS = 8


class LossScale:
    """An overflow turns all that its backward pass produced into NaN.

    The verdict thus stays with the gradients: clipping cannot hide it, `zero_grad` clears it, and
    optimizers that share a loss skip together.
    """

    def __init__(self, precision: Precision, mesh: Mesh, warn: WarnOnce) -> None:
        self._settings, self._mesh, self._warn = precision, mesh, warn
        self.value = float(precision.initial_scale)
        self.tensor = torch.full((), self.value, dtype=torch.float32, device=mesh.device)
        self.step_was_skipped = False
        self._good_steps = self._overflows = self._skips_at_floor = 0
        # The optimizers that have stepped in this round, by number, and whether each skipped.
        self._round: dict[int, bool] = {}

    def unscaling(self, gradients: Sequence[Tensor]) -> Tensor:
        """The factor for one backward pass's gradients. It does not wait for the device."""
        return torch.where(self._overflowed(gradients), math.nan, 1 / self.tensor)

    def allows_step(self, parameters: Sequence[Tensor], number: int, optimizers: int) -> bool:
        """A round ends when all the `optimizers` have stepped, or when one comes again."""
        gradients = [local_elements(p.grad) for p in parameters if p.grad is not None]
        self.step_was_skipped = skipped = bool(self._overflowed(gradients))
        if number in self._round:
            self._end_round()
        if skipped and not any(self._round.values()):
            self._back_off()
        self._round[number] = skipped
        if len(self._round) >= optimizers:
            self._end_round()
        return not skipped

    def _end_round(self) -> None:
        if not any(self._round.values()):
            self._count_good_step()
        self._round = {}

    def _overflowed(self, gradients: Sequence[Tensor]) -> Tensor:
        found = torch.zeros_like(self.tensor)
        if held := [gradient for gradient in gradients if gradient.numel()]:
            found += ~torch.stack(foreach("norm")(held, math.inf)).isfinite().all()
        self._mesh.world.all_reduce(found.view(1))
        return found > 0

    def _count_good_step(self) -> None:
        self._good_steps, self._skips_at_floor = self._good_steps + 1, 0
        if self._good_steps >= self._settings.growth_interval:
            self._good_steps = self._overflows = 0
            self._set(self.value * self._settings.growth_factor)

    def _back_off(self) -> None:
        self._good_steps, self._overflows = 0, self._overflows + 1
        self._skips_at_floor += self.value <= self._settings.min_scale
        if self._skips_at_floor >= _HOPELESS:
            self._warn(
                "overflow",
                f"{_HOPELESS} steps in a row were skipped at the lowest loss scale, "
                f"{self.value:g}, so the model is not learning. Use bf16, lower min_scale, or put "
                "the layers that overflow on the precision's deny list.",
            )
        if self._overflows >= self._settings.hysteresis:
            self._set(self.value * self._settings.backoff_factor)

    def _set(self, value: float) -> None:
        self.value = float(min(max(value, self._settings.min_scale), self._settings.max_scale))
        self.tensor.fill_(self.value)

    def state_dict(self) -> dict[str, Any]:
        counts = {"good_steps": self._good_steps, "overflows": self._overflows}
        return {"scale": self.value, **counts, "round": dict(self._round)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._good_steps, self._overflows = state["good_steps"], state["overflows"]
        self._round = dict(state.get("round", {}))
        self._set(state["scale"])
