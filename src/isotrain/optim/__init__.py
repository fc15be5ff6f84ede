"""Large-batch optimizers, and torch's schedules with a warm-up and a delay."""

from isotrain.optim.layerwise import LAMB, LARS
from isotrain.optim.schedules import cosine, linear, multi_step, one_cycle, polynomial, warmed_up

__all__ = ["LAMB", "LARS", "cosine", "linear", "multi_step", "one_cycle", "polynomial", "warmed_up"]
