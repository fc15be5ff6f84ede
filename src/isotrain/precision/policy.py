"""Apply a `Precision` to models, gradients and steps."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.config import Precision
from isotrain.errors import InputError, WarnOnce
from isotrain.runtime.mesh import Mesh


class Policy:
    def __init__(self, precision: Precision, mesh: Mesh, warn: WarnOnce) -> None:
        if precision not in (Precision("fp32"), Precision("bf16")):
            raise InputError(f"The precision '{precision}' is not available.")
        self._device = mesh.device
        self.is_mixed = precision.dtype != "fp32"
        # Whether one process too needs its weights and gradients in buckets.
        self.needs_store = False
        self.loss_scale: Tensor | None = None

    def adapt(self, model: nn.Module) -> dict[int, torch.dtype]:
        """Ready a model, before it is cut. Returns, by id, the weights to compute with in half."""
        return {}

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device.type, torch.bfloat16) if self.is_mixed else nullcontext()

    def run_model(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.autocast():
            return forward(*args, **kwargs)

    def backward(self) -> AbstractContextManager[Any]:
        """Around each backward pass."""
        return nullcontext()

    def allows_step(self, optimizer: object, parameters: Sequence[Tensor]) -> bool:
        """Called on every rank, once the gradients are whole and unscaled."""
        return True

    @property
    def step_was_skipped(self) -> bool:
        return False
