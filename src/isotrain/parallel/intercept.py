"""Run code around a module's own forward, in place, with no wrapper module."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.torch_internals import set_compiler_callback

Forward = Callable[..., Any]
Around = Callable[[Forward, tuple[Any, ...], dict[str, Any]], Any]
# A module's table of parameters or buffers, and a name in it.
Place = tuple[dict[str, Any], str]


def intercept(module: nn.Module, around: Around) -> None:
    """Have `around(forward, args, kwargs)` called for `forward`. The latest runs outermost."""
    module.forward = _Intercepted(module, around)


class _Intercepted:
    def __init__(self, module: nn.Module, around: Around) -> None:
        self.__self__ = module
        self.__wrapped__ = module.forward
        self.__name__ = "forward"
        self._around = around

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Under torch.compile, only the module's own forward is compiled.
        compiler = set_compiler_callback(None)

        def forward(*args: Any, **kwargs: Any) -> Any:
            outer = set_compiler_callback(compiler)
            try:
                return self.__wrapped__(*args, **kwargs)
            finally:
                set_compiler_callback(outer)

        try:
            return self._around(forward if compiler else self.__wrapped__, args, kwargs)
        finally:
            set_compiler_callback(compiler)

    def __reduce__(self) -> Any:
        # A copy of the model is a plain model, with its class's forward.
        return getattr, (self.__self__, "forward")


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
