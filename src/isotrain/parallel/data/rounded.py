"""zero=3 under autocast: all-gather weights in the low precision that autocast would give them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isotrain.layout import Layout
from isotrain.sharding.wrapper import Function, Wrapper
from isotrain.torch_internals import make_wrapper, mark_as_parameter, without_overrides

# Autocast rounds every argument of these, on all devices.
_ROUNDING = frozenset({"linear", "addmm", "conv1d", "conv2d", "conv3d"})


def gathers_rounded(layout: Layout) -> bool:
    """Zero-bubble puts off the gradients of plain weights only."""
    return layout.zero == 3 and layout.schedule != "zero-bubble"


class Rounded(Wrapper):
    """Stands for a float32 `weight` that holds values rounded to `half_dtype`.

    A product under autocast cannot tell, nor can a cast to that dtype. Any other
    operation calls `restore` first, which puts the true values in their place.
    """

    weight: Tensor
    half_dtype: torch.dtype
    restore: Callable[[], None]
    takes_kernels_whole = True

    @staticmethod
    def of(weight: Tensor, half: torch.dtype, restore: Callable[[], None]) -> Rounded:
        with without_overrides():
            rounded: Rounded = _WrapRounded.apply(weight)  # type: ignore[no-untyped-call]
        rounded.weight, rounded.half_dtype, rounded.restore = weight, half, restore
        mark_as_parameter(rounded)
        return rounded

    def full_tensor(self) -> Tensor:
        self.restore()
        return self.weight

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def handle(
        cls, name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        def unwrap(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(unwrap, value))
            if not isinstance(value, Rounded):
                return value
            device = value.device.type
            casts = name in _ROUNDING and "out" not in kwargs and torch.is_autocast_enabled(device)
            dtypes: list[Any] = [torch.get_autocast_dtype(device)] if casts else []
            if name == "to" and value is args[0]:
                dtypes = [*args[1:], kwargs.get("dtype")]
            return (
                value.weight if any(x is value.half_dtype for x in dtypes) else value.full_tensor()
            )

        return func(*unwrap(args), **{key: unwrap(value) for key, value in kwargs.items()})


class _WrapRounded(torch.autograd.Function):
    """A custom autograd function takes the wrapper as it is, so that needs a history too."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return make_wrapper(Rounded, weight.shape, weight.dtype, weight.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient
