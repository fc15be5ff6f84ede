"""Sharding propagation rules for `Placed` tensors. Importing a module registers its rules."""

from isotrain.parallel.tensor.rules import (
    attention,
    autograd,
    elementwise,
    experts,
    indexing,
    norms,
    products,
    reductions,
    shapes,
    vocabulary,
)

__all__ = [
    "attention",
    "autograd",
    "elementwise",
    "experts",
    "indexing",
    "norms",
    "products",
    "reductions",
    "shapes",
    "vocabulary",
]
