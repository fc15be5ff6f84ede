"""The loop written for you, and the recipes that configure it."""

from isotrain.trainer.loop import Trainer
from isotrain.trainer.recipe.registry import register

__all__ = ["Trainer", "register"]
