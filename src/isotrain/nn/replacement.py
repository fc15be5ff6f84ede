"""Replace a module's `forward` in place, with no wrapper module, and put it back."""

from __future__ import annotations

from typing import Any

from torch import nn

_LABEL = "_isotrain_forward"


class Replacement:
    """Takes the place of a module's `forward`. The compiler traces through it."""

    def __init__(self, module: nn.Module, label: str | None = None) -> None:
        self.__self__ = module
        self.__wrapped__ = module.forward
        self.__name__ = "forward"
        module.forward = self
        if label is not None:
            # A pipeline tells blocks apart by their plain attributes.
            vars(module)[_LABEL] = label

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> Any:
        # A copy of the model is a plain model, with its class's forward.
        return getattr, (self.__self__, "forward")


def restore_forward(module: nn.Module) -> None:
    """Take off the replacements."""
    attributes = vars(module)
    attributes.pop(_LABEL, None)
    while isinstance(forward := attributes.get("forward"), Replacement):
        attributes["forward"] = forward.__wrapped__
    if getattr(forward, "__func__", None) is type(module).forward:
        del attributes["forward"]
