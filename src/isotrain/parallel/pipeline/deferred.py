"""Zero-bubble: split a linear layer's backward pass, and defer its weight's gradient."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isotrain import kernels
from isotrain.batch.loss import Roots
from isotrain.kernels.weights import linear_without_values
from isotrain.parallel.data.parameter import ShardedParameter
from isotrain.sharding.wrapper import Function, Nesting, Wrapper
from isotrain.torch_internals import in_backward, never_compile_alone

PRODUCTS = (F.linear, kernels.linear, torch.addmm)
_PLAIN = {Tensor, torch.nn.Parameter}
# Nodes that save nothing, so that both of the backward passes may run them.
_RESHAPING = re.compile(
    "(T|Permute|Transpose|View|Select|Slice|Split|SplitWithSizes|Unbind|ToCopy|Clone)Backward0"
)


class DeferredWeightGradients(TorchFunctionMode):
    """Inside, backward passes leave the gradients of linear weights to `take`."""

    takes_kernels_whole = True

    def __init__(self) -> None:
        super().__init__()
        self._postponed: list[tuple[Tensor, Callable[[], Tensor]]] = []

    def take(self) -> Callable[[], Roots]:
        """The work that has been put off so far."""
        work, self._postponed = self._postponed, []

        @torch.no_grad()
        def seeds() -> Roots:
            return [(root, gradient().to(root.dtype)) for root, gradient in work]

        return seeds

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # Compiled blocks run their products eagerly, and so come back here.
        if torch.compiler.is_compiling() or func not in PRODUCTS or kwargs:
            return func(*args, **(kwargs or {}))
        deferring = Deferring(func, lambda *work: self._postponed.append(work))
        kinds = set(types) - _PLAIN
        if not kinds:
            return deferring(*args)
        if all(issubclass(kind, Wrapper) and kind.depth is Nesting.PLACED for kind in kinds):
            # Tensor parallelism puts off this rank's shard of the product.
            return kinds.pop().handle(func.__name__, deferring, args, {})
        if ShardedParameter in kinds and in_backward():
            # A checkpoint inside a block must repeat its products as they first ran.
            def with_provided(*provided: Any) -> Any:
                given = [type(x) for x in provided if isinstance(x, Tensor)]
                return self.__torch_function__(func, given, provided)

            return ShardedParameter.handle(func.__name__, with_provided, args, {})
        return func(*args)


never_compile_alone(DeferredWeightGradients.__torch_function__)


@dataclass(eq=False)
class Deferring:
    """One of `PRODUCTS`, whose backward pass gives `postpone` a root and the root's gradient."""

    func: Function
    postpone: Callable[[Tensor, Callable[[], Tensor]], None]

    @staticmethod
    def can_wait(x: Tensor, weight: Tensor) -> bool:
        """Whether this is a stored weight, and not one that is computed from the activations."""
        if not (torch.is_grad_enabled() and x.requires_grad and weight.requires_grad):
            return False
        node = weight.grad_fn
        while node is not None and _RESHAPING.fullmatch(node.name()):
            node = node.next_functions[0][0]
        return weight.ndim == 2 and (node is None or hasattr(node, "variable"))

    def __call__(self, *args: Any) -> Any:
        if self.func is torch.addmm:
            bias, x, weight = args[0], args[1], args[2].T
        else:
            x, weight, bias = (*args, None)[:3]
        if not self.can_wait(x, weight) or not weight.numel() or weight.is_complex():
            return self.func(*args)
        matrix = weight.detach()
        if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(x.device.type)
            x, matrix = x.to(dtype), matrix.to(dtype)

        def postpone(inputs: Tensor, gradient: Tensor) -> None:
            self.postpone(linear_without_values(inputs, weight), lambda: gradient)

        product: Tensor = _Product.apply(x, matrix, postpone)  # type: ignore[no-untyped-call]
        return product if bias is None else product + bias.to(product.dtype)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, postpone: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.postpone = postpone
        # Not a view, so that the caller may change it in place.
        return kernels.linear(x, weight).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, weight = ctx.saved_tensors
        inputs, outputs = x.detach().reshape(-1, x.size(-1)), gradient.reshape(-1, len(weight))
        ctx.postpone(inputs, outputs)
        return kernels.matmul(outputs, weight).view(x.shape), None, None
