"""Choose between a kernel and its definition, which is the same thing in plain torch operations."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from isotrain.torch_internals import (
    function_modes,
    has_memory,
    in_dispatch_mode,
    in_transform,
    is_default_device_mode,
    overrides_functions,
    without_autocast,
    without_overrides,
)

P = ParamSpec("P")
T = TypeVar("T")

# In elements. On smaller operands, a kernel's Python takes longer than the passes that it saves.
LEAST_SIZE = 1 << 13


def is_tiny(size: int) -> bool:
    return size < LEAST_SIZE


def can_skip_rows(x: Tensor) -> bool:
    """Whether it pays to look for rows that need no work. On a GPU the host would have to wait."""
    return x.is_cpu and not is_tiny(x.numel() // 4) and has_memory(x) and not in_dispatch_mode()


def can_fuse(*operands: object) -> bool:
    """Whether nothing needs to see the single steps of a computation on these operands.

    The compiler does, to generate its own kernel from them. So do torch.func, and any tensor
    subclass or function mode that does not set `takes_kernels_whole`.
    """
    if torch.compiler.is_compiling() or in_transform():
        return False
    return all(map(_suits_kernels, map(type, operands))) and all(
        map(_takes_kernels_whole, function_modes())
    )


@functools.cache
def _suits_kernels(kind: type) -> bool:
    observes = issubclass(kind, Tensor) and overrides_functions(kind)
    return not observes or _takes_kernels_whole(kind)


def _takes_kernels_whole(observer: object) -> bool:
    return is_default_device_mode(observer) or getattr(observer, "takes_kernels_whole", False)


def kernel_for(
    definition: Callable[P, Tensor],
) -> Callable[[Callable[P, Any]], Callable[P, Tensor]]:
    """Make a kernel stand in for `definition` wherever `can_fuse` allows. Tensors go by position.

    A kernel returns NotImplemented to leave a case to the definition.
    """

    def decorate(kernel: Callable[P, Any]) -> Callable[P, Tensor]:
        @functools.wraps(kernel)
        def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
            result: Tensor = NotImplemented
            if can_fuse(*args):
                if has_torch_function(args):
                    result = handle_torch_function(call, args, *args, **kwargs)
                else:
                    result = kernel(*args, **kwargs)
            return definition(*args, **kwargs) if result is NotImplemented else result

        return call

    return decorate


def are_alike(first: Tensor, *others: Tensor | None, dtype: torch.dtype | None = None) -> bool:
    """Whether these are dense real tensors on one device, of one dtype or to be cast to `dtype`."""
    device, own_dtype = first.device, first.dtype
    for x in (first, *others):
        if x is not None and not (
            x.layout is torch.strided
            and not x.is_nested
            and x.is_floating_point()
            and x.numel() > 0
            and x.device == device
            and (x.dtype is own_dtype if dtype is None else x.dtype is not torch.float64)
        ):
            return False
    return not first.is_meta


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype that autocast would give a product with this tensor, if it would cast at all."""
    device = tensor.device.type
    if tensor.is_meta or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def with_saved(backward: Callable[..., T]) -> Callable[[Any, Tensor], T]:
    """Call `backward(ctx, gradient, *saved)`, with no function mode or autocast in its way."""

    @functools.wraps(backward)
    def call(ctx: Any, gradient: Tensor) -> T:
        # This may recompute a block, which does need them.
        saved = ctx.saved_tensors
        with without_overrides(), without_autocast():
            return backward(ctx, gradient, *saved)

    return call


def differentiate(
    definition: Callable[..., Tensor], gradient: Tensor, *inputs: Any
) -> tuple[Tensor | None, ...]:
    """The inputs' gradients by way of the definition, for a pass that is itself differentiated."""
    # Views, so that an input that was computed from another counts as independent of it.
    inputs = tuple(x.view_as(x) if isinstance(x, Tensor) else x for x in inputs)
    wanted = [isinstance(x, Tensor) and x.requires_grad for x in inputs]
    ends = [x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(definition(*inputs), ends, gradient, create_graph=True))
    return tuple(next(found) if is_wanted else None for is_wanted in wanted)
