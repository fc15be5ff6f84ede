"""What lies between a block's products. Each bias is added by its product, in `linear`."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.kernels import liger
from isotrain.kernels.checks import Outcomes, checks, outcome, sample
from isotrain.kernels.dispatch import are_alike, can_fuse, differentiate, kernel_for, with_saved
from isotrain.torch_internals import has_memory, in_dispatch_mode, keeps_graph


def _swiglu(gate: Tensor, up: Tensor, overwrite: bool = False) -> Tensor:
    return F.silu(gate) * up


@kernel_for(_swiglu)
def swiglu(gate: Tensor, up: Tensor, overwrite: bool = False) -> Any:
    """`silu(gate) * up`, keeping only its inputs for the backward pass.

    If nothing else holds them, `overwrite` lets that pass put their gradients in their place.
    """
    if gate.shape != up.shape or not are_alike(gate, up):
        return NotImplemented
    if liger.takes(gate) and gate.ndim and gate.size(-1) <= liger.WIDEST_SWIGLU:
        is_dense = gate.is_contiguous() and up.is_contiguous() and has_memory(up)
        if is_dense and _liger_agrees(gate.device, gate.dtype, gate.size(-1)):
            # A dispatch mode may hold them, as selective recomputation does.
            return _LigerSwiGLU.apply(gate, up, overwrite and not in_dispatch_mode())  # type: ignore[no-untyped-call]
    # On a GPU, computing the SiLU twice would take more passes than the definition does.
    return _SwiGLU.apply(gate, up) if gate.is_cpu else NotImplemented  # type: ignore[no-untyped-call]


@checks("Liger's SwiGLU", liger.REMEDY)
def _liger_agrees(device: torch.device, dtype: torch.dtype, width: int) -> Outcomes:
    inputs = sample(device, dtype, 2, 8, width)
    found = outcome(lambda *both: _LigerSwiGLU.apply(*both, False), *inputs)  # type: ignore[no-untyped-call]
    return found, outcome(_swiglu, *inputs)


def _swiglu_gradients(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(gradient * up, gate), F.silu(gate) * gradient


class _LigerSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, overwrite: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.overwrite = overwrite
        return liger.swiglu(gate, up)

    @staticmethod
    @with_saved
    def backward(ctx: Any, gradient: Tensor, *saved: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return differentiate(_swiglu, gradient, *saved, False)
        # A vectorised Jacobian's gradient has no address to give to Triton.
        if not has_memory(gradient):
            return *_swiglu_gradients(gradient, *saved), None
        in_place = ctx.overwrite and not keeps_graph()
        gate, up = ((x.detach() if in_place else x.clone()).contiguous() for x in saved)
        liger.swiglu_backward_(gradient, gate, up)
        return gate, up, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    @with_saved
    def backward(ctx: Any, gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return differentiate(_swiglu, gradient, gate, up)
        if gate.itemsize < 4:
            return _swiglu_gradients(gradient, gate, up)
        # On a CPU an exponential costs more than several passes, so there is only one.
        sigmoid = gate.sigmoid()
        silu = gate * sigmoid
        slope = sigmoid.lerp_(gate.new_ones(()), silu)
        return slope.mul_(up) * gradient, silu * gradient


def dropout_add(branch: Tensor, residual: Tensor, rate: float, training: bool) -> Tensor:
    """`residual + F.dropout(branch)`, with the same draws, keeping a byte for each element."""
    if not training or rate == 0:
        return residual + branch
    # On a GPU, torch's dropout does that itself.
    suits = branch.is_cpu and branch.dtype in (torch.float32, torch.float64) and 0 < rate < 1
    if not suits or not can_fuse(branch, residual):
        return residual + F.dropout(branch, rate)
    kept = torch.empty_like(branch, dtype=torch.uint8).bernoulli_(1 - rate)
    return torch.add(residual, branch * kept, alpha=1 / (1 - rate))
