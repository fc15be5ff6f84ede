"""Run code around a module's own forward, in place, with no wrapper module."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.nn.replacement import Replacement
from isotrain.torch_internals import set_compiler_callback

Forward = Callable[..., Any]
Around = Callable[[Forward, tuple[Any, ...], dict[str, Any]], Any]
# A module's table of parameters or buffers, and a name in it.
Place = tuple[dict[str, Any], str]


def intercept(module: nn.Module, around: Around) -> None:
    """Have `around(forward, args, kwargs)` called for `forward`. The latest runs outermost."""
    _Intercepted(module, around)


# The user's `torch.compile`, while a model's outer layers run eagerly.
_suspended: ContextVar[Any] = ContextVar("compiler", default=None)


class _Intercepted(Replacement):
    def __init__(self, module: nn.Module, around: Around) -> None:
        super().__init__(module)
        self._around = around

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Under torch.compile, only the module's own forward is compiled.
        outer = set_compiler_callback(None)
        try:
            compiler, forward = outer or _suspended.get(), self.__wrapped__
            return self._around(_Compiled(forward, compiler) if compiler else forward, args, kwargs)
        finally:
            set_compiler_callback(outer)


@dataclass
class _Compiled:
    forward: Forward
    compiler: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = set_compiler_callback(self.compiler)
        try:
            return self.forward(*args, **kwargs)
        finally:
            set_compiler_callback(outer)


def is_compiled(forward: Forward) -> bool:
    """Whether the `forward` that an `Around` gets is under the user's `torch.compile`."""
    return isinstance(forward, _Compiled)


def eagerly(forward: Forward, blocks_too: bool = True) -> Forward:
    """The `forward` that an `Around` gets, uncompiled, and with `blocks_too` all that it calls."""
    compiler = forward.compiler if isinstance(forward, _Compiled) and not blocks_too else None
    plain = forward.forward if isinstance(forward, _Compiled) else forward

    def run(*args: Any, **kwargs: Any) -> Any:
        token = _suspended.set(compiler)
        try:
            return plain(*args, **kwargs)
        finally:
            _suspended.reset(token)

    return run


@contextmanager
def swapped(places: Sequence[Place], tensors: Sequence[Tensor]) -> Iterator[None]:
    """Show modules other tensors in place of their own."""
    before = [table[name] for table, name in places]
    for (table, name), tensor in zip(places, tensors, strict=True):
        table[name] = tensor
    try:
        yield
    finally:
        for (table, name), tensor in zip(places, before, strict=True):
            table[name] = tensor
