"""Fused operations. Each equals a few plain torch operations, within rounding."""

from isotrain.kernels.activations import dropout_add, swiglu
from isotrain.kernels.blas import matmul, uses_openblas
from isotrain.kernels.cross_entropy import linear_cross_entropy
from isotrain.kernels.dispatch import can_fuse
from isotrain.kernels.norms import rms_norm
from isotrain.kernels.softmax import scaled_softmax
from isotrain.kernels.weights import embedding, linear

__all__ = [
    "can_fuse",
    "dropout_add",
    "embedding",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "rms_norm",
    "scaled_softmax",
    "swiglu",
    "uses_openblas",
]
