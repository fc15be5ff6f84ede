"""Which weight plays which role in tensor parallelism, found from the model itself."""

from isotrain.parallel.plan.entries import ParamPlan, Plan
from isotrain.parallel.plan.inference import infer_plan

__all__ = ["ParamPlan", "Plan", "infer_plan"]
