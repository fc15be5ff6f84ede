"""Backward passes that communicate outside autograd, and so have no derivative of their own."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from isotrain.errors import IsotrainError


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Like `once_differentiable`, which stays silent when the incoming gradient is a constant."""

    @functools.wraps(backward)
    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise IsotrainError(
                "A second derivative (create_graph=True) cannot pass through sp, cp, tp_mode=2d, "
                "2.5d or 3d, or a cross-entropy that is split by vocabulary. Use plain tp with "
                "plan={'<the head>': 'replicated'}, or a layout without tp and cp."
            )
        return backward(*args)

    return checked
