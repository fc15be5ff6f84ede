"""Have compiled code take its matrix products from the BLAS that uncompiled code uses."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, fx

from isotrain import kernels
from isotrain.torch_internals import inductor_options


# One value for all blocks, or they would not share a graph.
@functools.cache
def compiler_options() -> dict[str, Any] | None:
    """For `torch.compile`, whose own products would be torch's: half as fast on some processors."""
    return inductor_options(_replace_products, __file__) if kernels.uses_openblas() else None


def _replace_products(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target not in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            continue
        # Keywords are addmm's factors.
        if not node.kwargs and node.meta["val"].is_cpu and node.meta["val"].dtype is torch.float32:
            *bias, a, b = node.args
            node.target, node.args = torch.ops.isotrain.matmul.default, (a, b, *bias)


@torch.library.custom_op("isotrain::matmul", mutates_args=(), tags=[torch.Tag.flexible_layout])
def _matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return kernels.matmul(a, b, bias)


@_matmul.register_fake
def _(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return a.new_empty((a.size(0), b.size(1)))
