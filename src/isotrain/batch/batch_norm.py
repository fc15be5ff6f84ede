"""Batch normalisation with the statistics of the global batch."""

import torch
from torch import Tensor

from isotrain.batch.collectives import sum_over_ranks
from isotrain.batch.rules.signature import Signature, all_but
from isotrain.runtime.mesh import Mesh


def signature(x: Tensor) -> Signature:
    """With the global batch's statistics, it keeps all but the channels apart."""
    return Signature([(x, labels := all_but([1], x.ndim))], labels)


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    mesh: Mesh,
    is_dummy: bool,
) -> Tensor:
    """`F.batch_norm` in training, as if `x` held every rank's rows."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    others, by_channel = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    size = x.numel() // x.size(1)

    # Each rank's moments about its own mean, which lose no precision when they are combined.
    own_mean = wide.sum(others) / max(size, 1)
    own_squares = (wide - own_mean.view(by_channel)).square().sum(others)
    own = torch.stack([torch.full_like(own_mean, size), own_mean, own_squares]) * (not is_dummy)
    table = wide.new_zeros((mesh.data.size, *own.shape))
    table[mesh.data.index] = own
    sizes, means, squares = sum_over_ranks(table, mesh, "BatchNorm").unbind(1)
    count = sizes.detach().sum(0)
    mean = (sizes.detach() * means).sum(0) / count
    variance = (squares + sizes.detach() * (means - mean).square()).sum(0) / count

    if size <= 1 and count[0] <= 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got {x.shape}")
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)

    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    normal = (wide - mean.view(by_channel)) * scale.view(by_channel)
    return (normal if bias is None else normal + bias.view(by_channel)).to(x.dtype)
