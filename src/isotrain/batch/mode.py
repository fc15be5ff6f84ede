"""The torch function mode that shows a loop's operations to the row tracker."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from isotrain.batch.rules import RULES, layers
from isotrain.sharding.wrapper import Function, operation_name
from isotrain.torch_internals import (
    function_modes,
    is_default_device_mode,
    leave_frame_to_eager,
    never_compile_alone,
    set_function_modes,
)

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Route = Callable[[Function, Args, Kwargs], Any]

_LOSS_RULES = (layers.elementwise_loss, layers.class_loss, layers.row_loss, layers.ctc_loss)
_LOSSES = [name for name, rule in RULES.items() if rule in _LOSS_RULES]
_ALWAYS_EAGER = (*_LOSSES, "batch_norm", "batch_mean", "batch_counts")


class Routes(dict[Function, Route | None]):
    """How each function is run in one view. None leaves it alone."""

    # Runs a function, or another in its place, under its rule or a given one.
    follow: Callable[..., Any]

    def __missing__(self, func: Function) -> Route | None:
        route = self[func] = self.route_for(func, operation_name(func))
        return route

    def route_for(self, func: Function, name: str) -> Route | None:
        raise NotImplementedError

    def is_dormant(self) -> bool:
        """Whether the code that is running must see tensors as they are."""
        return False

    def after_compiled(self, args: tuple[Any, ...]) -> None:
        """Called before an operation that compiled code has left to eager mode."""


class RowMode(TorchFunctionMode):
    """Stays beneath the thread's other modes, until it is removed or its routes are collected."""

    takes_kernels_whole = True

    def __init__(self, routes: Routes, eager: Collection[str] | None) -> None:
        """Compiled code leaves the operations named in `eager` to this mode; with None, all."""
        super().__init__()
        self._routes = weakref.ref(routes)
        self._eager = None if eager is None else (*_ALWAYS_EAGER, *eager)
        weakref.finalize(routes, self.remove).atexit = False

    def install(self) -> None:
        if self not in (modes := function_modes()):
            others = without_row_modes(modes)
            # torch insists that its default-device mode stays at the very bottom.
            below = [mode for mode in others[:1] if is_default_device_mode(mode)]
            set_function_modes([*below, self, *others[len(below) :]])

    def remove(self) -> None:
        if self in (modes := function_modes()):
            set_function_modes([mode for mode in modes if mode is not self])

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Inside, this mode takes the place of any other of its kind."""
        with without_row_tracking():
            self.install()
            yield

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            if self._eager is None:
                # The compiler would read the shards' own shapes.
                leave_frame_to_eager()
            if self._needs_eager(func, args, kwargs):
                return self._eagerly(func, args, kwargs)
            return func(*args, **kwargs)
        routes = self._routes()
        route = None if routes is None or routes.is_dormant() else routes[func]
        return func(*args, **kwargs) if route is None else route(func, args, kwargs)

    def _needs_eager(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Traced by the compiler: a loss stays out of its graphs, where no formula could see it."""
        name = getattr(func, "__name__", "__get__")
        if self._eager is None or name in self._eager:
            return True
        if name in ("sum", "mean", "norm") and len(args) == 1 and kwargs.get("dim") is None:
            return True
        if name in ("__get__", "size", "dim", "numel"):
            return False
        scalars = [arg for arg in args if isinstance(arg, Tensor) and arg.ndim == 0]
        return any(arg.requires_grad and not isinstance(arg, nn.Parameter) for arg in scalars)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _eagerly(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with without_row_tracking():
            if (routes := self._routes()) is not None:
                routes.after_compiled(args)
            return self.__torch_function__(func, (), args, kwargs)


never_compile_alone(RowMode.__torch_function__)


def current_routes() -> Routes | None:
    """Those of the view that this thread's operations are in."""
    return next((mode._routes() for mode in function_modes() if type(mode) is RowMode), None)


def without_row_modes(modes: list[TorchFunctionMode]) -> list[TorchFunctionMode]:
    return [mode for mode in modes if type(mode) is not RowMode]


class without_row_tracking:
    """Inside, the thread's other modes stay on. Gives whether rows were being followed."""

    def __enter__(self) -> bool:
        self._modes = function_modes()
        set_function_modes(others := without_row_modes(self._modes))
        return len(others) < len(self._modes)

    def __exit__(self, *_: object) -> None:
        set_function_modes(self._modes)


def remove_row_modes() -> None:
    set_function_modes(without_row_modes(function_modes()))
