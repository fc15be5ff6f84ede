"""Run some modules and operators in another dtype than autocast would choose."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from isotrain import pytree
from isotrain.errors import WarnOnce
from isotrain.nn.replacement import Replacement
from isotrain.sharding.wrapper import OWN, Function, operation_name
from isotrain.torch_internals import never_compile_alone

HALVES = (torch.float16, torch.bfloat16)
# Like autocast, casts leave float64 alone.
_CASTABLE = (*HALVES, torch.float32)
# These update their running statistics in place, so those must not be copies.
_STATEFUL = ("batch_norm", "instance_norm")
_CONTROL_FLOW = (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)


def cast(nest: Any, dtype: torch.dtype) -> Any:
    """The nest with its float32 and half tensors in `dtype`; itself if they already are."""

    def differs(tensor: Tensor) -> bool:
        return tensor.dtype in _CASTABLE and tensor.dtype != dtype

    if not any(differs(tensor) for tensor in pytree.tensors(nest)):
        return nest
    return pytree.map_tensors(lambda tensor: tensor.to(dtype) if differs(tensor) else tensor, nest)


class InDtype(Replacement):
    """The module gets its inputs in `dtype`, and autocast is on inside only if that is a half."""

    def __init__(self, module: nn.Module, dtype: torch.dtype, device: str) -> None:
        super().__init__(module, str(dtype))
        self._dtype, self._device = dtype, device

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        low = self._dtype in HALVES
        with torch.autocast(self._device, self._dtype if low else None, enabled=low):
            return self.__wrapped__(*cast(args, self._dtype), **cast(kwargs, self._dtype))


class WideNorm(InDtype):
    """A norm that computes in float32, and gives back the dtype that it was given."""

    def __init__(self, module: nn.Module, device: str) -> None:
        super().__init__(module, torch.float32, device)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = pytree.tensors((args, kwargs))
        output = super().__call__(*args, **kwargs)
        return cast(output, given[0].dtype) if given and given[0].dtype in HALVES else output


class Operators(TorchFunctionMode):
    """Wherever autocast is on, the listed operators run in their own dtype instead."""

    def __init__(self, dtypes: Mapping[str, torch.dtype], device: str, warn: WarnOnce) -> None:
        super().__init__()

        @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
        def unreached() -> None:
            # torch takes function modes off inside, and traces this call instead of running it.
            warn(
                "operators in control flow",
                f"The precision's entries for operators ({', '.join(dtypes)}) do not reach inside "
                "torch.cond or torch.while_loop. List the modules that call them there instead.",
            )

        self._unreached = unreached
        self._device = device
        self._dtypes = {func: dtypes[name] for func, name in operators().items() if name in dtypes}
        self._stateful = {func for func in self._dtypes if operation_name(func) in _STATEFUL}

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _CONTROL_FLOW:
            self._unreached()
        if func not in self._dtypes or not torch.is_autocast_enabled(self._device):
            return func(*args, **kwargs)
        if kwargs.get("inplace") or kwargs.get("out") is not None:
            return func(*args, **kwargs)
        dtype = self._dtypes[func]
        if func in self._stateful:
            args = (cast(args[0], dtype), *args[1:])
        else:
            args, kwargs = cast((args, kwargs), dtype)
        with torch.autocast(self._device, enabled=False):
            return func(*args, **kwargs)


never_compile_alone(Operators.__torch_function__)


@functools.cache
def operators() -> dict[Callable[..., Any], str]:
    """Each function and method that a list can name, with that name."""
    spaces = (torch, torch.nn.functional, torch.linalg, torch.special, torch.fft)
    tables = [vars(space) for space in spaces] + [
        {key: getattr(Tensor, key) for key in dir(Tensor)}
    ]
    named = {
        func: operation_name(func)
        for table in tables
        for key, func in table.items()
        if inspect.isroutine(func) and (not key.startswith("_") or key.endswith("__"))
    }
    # A change in place keeps its tensor's dtype.
    return {func: name for func, name in named.items() if name not in OWN and name[-1:] not in "_"}
