"""The loop written for you, and the recipes that configure it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from isotrain.trainer.loop import Trainer
    from isotrain.trainer.recipe.registry import register

__all__ = ["Trainer", "register"]

# Imported on first use, so that a recipe's text is read without torch.
_HOME_OF = {"Trainer": "loop", "register": "recipe.registry", "data": "data"}


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_HOME_OF[name]}")
    return module if name == "data" else getattr(module, name)
