"""Which weight plays which role in tensor parallelism, found from the model itself."""

from isotrain.parallel.plan.entries import Entry, Plan
from isotrain.parallel.plan.inference import infer_plan

__all__ = ["Entry", "Plan", "infer_plan"]
