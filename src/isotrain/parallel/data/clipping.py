"""Gradient clipping by norm or by value, over sharded gradients."""

from collections.abc import Iterable

import torch
from torch import Tensor

from isotrain.errors import InputError
from isotrain.sharding.sharded import Sharded, local_elements, norms
from isotrain.torch_internals import foreach


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    return [parameter.grad for parameter in listed if parameter.grad is not None]


def clip_norm(
    parameters: Tensor | Iterable[Tensor], max_norm: float, order: float, error_if_nonfinite: bool
) -> Tensor:
    gradients = _gradients(parameters)
    if not gradients:
        return torch.tensor(0.0)
    if order <= 0 and any(isinstance(gradient, Sharded) for gradient in gradients):
        raise InputError(f"norm_type={order} cannot be taken over sharded gradients.")
    total: Tensor = torch.linalg.vector_norm(norms(gradients, order, have_met=True), order)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The gradients' norm of order {order} is {total}, so it cannot be clipped."
        )
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    # On the CPU, looking costs nothing and often saves a pass over every gradient.
    if not factor.is_cpu or factor != 1:
        foreach("mul_")([local_elements(gradient) for gradient in gradients], factor)
    return total


def clip_value(parameters: Tensor | Iterable[Tensor], limit: float) -> None:
    for gradient in _gradients(parameters):
        local_elements(gradient).clamp_(-limit, limit)
