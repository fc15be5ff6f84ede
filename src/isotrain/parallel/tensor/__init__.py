"""Tensor, sequence and context parallelism for an unedited model, by a DTensor-like subclass."""

from isotrain.parallel.tensor import rules
from isotrain.parallel.tensor.parallel import TensorParallel
from isotrain.parallel.tensor.placed import Placed
from isotrain.parallel.tensor.placement import Placement

__all__ = ["Placed", "Placement", "TensorParallel", "rules"]
