"""Tensor and context parallelism, by tensors that look whole to an unedited model."""

from isotrain.parallel.tensor import rules
from isotrain.parallel.tensor.parallel import TensorParallel
from isotrain.parallel.tensor.placed import Placed
from isotrain.parallel.tensor.placement import Placement

__all__ = ["Placed", "Placement", "TensorParallel", "rules"]
