"""Liger's Triton kernels. Its own autograd functions wait for the device, or overwrite inputs."""

from __future__ import annotations

import functools
import importlib.util
import sys
from typing import Any

import torch
from torch import Tensor

from isotrain import environment
from isotrain.torch_internals import has_memory

REMEDY = "Install the liger-kernel and triton that suit this torch and GPU, or pass fuse=False."
# Liger's SwiGLU holds a whole row in one block, and refuses a wider one.
WIDEST_SWIGLU = 1 << 16


def takes(x: Tensor) -> bool:
    """Whether Liger is there for this tensor. It computes in float32, so float64 is not for it."""
    return _is_on_cuda(x) and x.dtype != torch.float64 and has_memory(x) and _is_available()


def _is_on_cuda(x: Tensor) -> bool:
    # In a build of torch without CUDA the device is simulated, and Triton has no driver for it.
    return x.is_cuda and bool(torch.version.cuda or torch.version.hip)


@functools.cache
def _is_available() -> bool:
    is_installed = importlib.util.find_spec("liger_kernel") is not None
    # No warning: the numbers are plain PyTorch's.
    if not is_installed and environment.membership().rank == 0:
        print(
            "isotrain: the loss and SwiGLU run unfused, which takes more time and GPU memory. "
            "Their kernels come with: pip install 'isotrain[gpu]'",
            file=sys.stderr,
        )
    return is_installed


def _module(name: str) -> Any:
    return importlib.import_module(f"liger_kernel.ops.{name}")


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for contiguous tensors."""
    with torch.cuda.device_of(gate):
        result: Tensor = _module("swiglu").swiglu_forward(gate, up)[2]
    # Not a view, so that the caller may change it in place.
    return result.detach()


def swiglu_backward_(gradient: Tensor, gate: Tensor, up: Tensor) -> None:
    """Turn `gate` and `up` into their gradients."""
    rows = (x.view(-1, x.size(-1)) for x in (gate, up))
    with torch.cuda.device_of(gate):
        _module("swiglu").swiglu_backward(*rows, gradient.contiguous())
    torch.autograd.graph.increment_version([gate, up])


def cross_entropy_(logits: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """Each row's loss, in float32. The contiguous `logits` become the gradient of their sum."""
    # Liger would write beyond the row of a label that is out of range. This asserts on the device.
    logits.gather(1, (labels * (labels != ignore_index)).unsqueeze(1))
    module, (rows, classes) = _module("cross_entropy"), logits.shape
    losses = logits.new_zeros(rows, dtype=torch.float32)
    with torch.cuda.device_of(logits):
        module.liger_cross_entropy_kernel[(rows,)](
            X_ptr=logits,
            X_stride=classes,
            Y_ptr=labels.contiguous(),
            Y_stride=1,
            loss_ptr=losses,
            loss_stride=1,
            n_cols=classes,
            ignore_index=ignore_index,
            # A mean would need the number of labels on the host.
            reduction="sum",
            HAS_GRADIENTS=True,
            BLOCK_SIZE=min(module.MAX_FUSED_SIZE, 1 << (classes - 1).bit_length()),
            # 1,024 threads, the most that a block may have.
            num_warps=16 if torch.version.hip else 32,
            **_UNUSED_OPTIONS,
        )
    return losses


_UNUSED_OPTIONS = {
    **dict.fromkeys(["weight_ptr", "z_loss_ptr", "token_accuracy_ptr", "predicted_tokens_ptr"]),
    **dict.fromkeys(["token_accuracy_stride", "predicted_tokens_stride", "n_non_ignore"], 0),
    **dict.fromkeys(["sum_non_ignore_weight", "weight_sum"], 0.0),
    **dict.fromkeys(["lse_square_scale", "label_smoothing"], 0.0),
    **dict.fromkeys(["RETURN_Z_LOSS", "RETURN_TOKEN_ACCURACY", "RETURN_PREDICTED_TOKENS"], False),
    **dict.fromkeys(["HAS_WEIGHT", "HAS_SOFTCAPPING"], False),
    "softcap": None,
}
