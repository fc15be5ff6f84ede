"""Split a linear layer's backward pass, so that its weight's gradient can wait for idle time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isotrain.batch.objective import Seeds
from isotrain.sharding.wrapper import Function, Wrapper

_PLAIN = {Tensor, torch.nn.Parameter}
# A weight, and how to compute its gradient.
Postponed = tuple[Tensor, Callable[[], Tensor]]


class DeferredWeightGradients(TorchFunctionMode):
    """Inside, backward passes leave the gradients of linear weights to `take`."""

    def __init__(self) -> None:
        super().__init__()
        self.postponed: list[Postponed] = []

    def take(self) -> Callable[[], Seeds]:
        """The work that has been put off so far."""
        work, self.postponed = self.postponed, []
        return lambda: [(weight, gradient().to(weight.dtype)) for weight, gradient in work]

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not kwargs and func is F.linear and _can_wait(*args[:2]):
            product = self._product(args[0], args[1], transposed=True)
            bias = args[2] if len(args) > 2 else None
            return product if bias is None else product + bias.to(product.dtype)
        if not kwargs and func is torch.addmm and len(args) == 3 and _can_wait(*args[1:]):
            product = self._product(args[1], args[2], transposed=False)
            return product + args[0].to(product.dtype)
        placed = [kind for kind in types if issubclass(kind, Wrapper) and kind.depth == 2]
        if func in (F.linear, torch.addmm) and len(placed) == len(set(types) - _PLAIN) > 0:
            # Tensor parallelism comes back with this rank's part of the product.
            with self:
                return placed[0].handle(func.__name__, func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def _product(self, x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
        def postpone(gradient: Callable[[], Tensor]) -> None:
            self.postponed.append((weight, lambda: gradient().T if not transposed else gradient()))

        matrix = weight.detach() if transposed else weight.detach().T
        if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(x.device.type)
            x, matrix = x.to(dtype), matrix.to(dtype)
        product: Tensor = _Product.apply(x, matrix, postpone)  # type: ignore[no-untyped-call]
        return product


def _can_wait(x: Tensor, weight: Tensor) -> bool:
    plain = not isinstance(x, Wrapper) and not isinstance(weight, Wrapper)
    return plain and x.requires_grad and weight.requires_grad and weight.ndim == 2


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, postpone: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.postpone = postpone
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, weight = ctx.saved_tensors
        inputs, outputs = x.detach().reshape(-1, x.size(-1)), gradient.reshape(-1, len(weight))
        ctx.postpone(lambda: outputs.T @ inputs)
        return gradient @ weight, None, None
