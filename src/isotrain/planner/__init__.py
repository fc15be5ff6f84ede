"""Predict the time and memory of layouts, and search for the best.

A `Workload` is run on fake tensors (`tracing`). A `PlannedStep` lays that trace out over the ranks
of a layout, for `memory`, `traffic` and `timing` to read. `search` picks the layouts to predict
from a `sketch` of the whole `space`.
"""

from isotrain.planner.auto import Choice, NoBatch, choose_layout, predict
from isotrain.planner.cost import Prediction

__all__ = ["Choice", "NoBatch", "Prediction", "choose_layout", "predict"]
