"""The base of isotrain's wrapper tensor subclasses, which dispatch by operation name."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from isotrain.torch_internals import tree_map_only, version, without_overrides, without_subclasses

Function = Callable[..., Any]
W = TypeVar("W", bound="Wrapper")

# What the wrapper answers by itself, from its shape and its place in the autograd graph.
OWN = frozenset(
    """shape dtype device ndim layout itemsize nbytes names requires_grad requires_grad_ grad _grad
    grad_fn grad_dtype is_leaf output_nr _version _base _backward_hooks retains_grad size dim
    ndimension numel nelement element_size stride storage_offset get_device is_contiguous is_cpu
    is_cuda is_meta is_mps is_xla is_xpu is_sparse is_sparse_csr is_mkldnn is_nested is_quantized
    is_floating_point is_complex is_signed is_inference is_conj is_neg len hash dir
    result_type _is_view _has_compatible_shallow_copy_type""".split()  # noqa: SIM905
)
# Some overload of each is pointwise, but not the usual one.
_NOT_POINTWISE = ("equal", "max", "min", "frexp")
_OPERATORS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"} | {
    **{name: name for name in ("add", "sub", "mul", "div", "pow", "matmul")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
}
_DUNDERS = {
    **_OPERATORS,
    **{f"r{dunder}": name for dunder, name in _OPERATORS.items()},
    **{f"i{dunder}": f"{name}_" for dunder, name in _OPERATORS.items()},
    "invert": "bitwise_not",
    "setitem": "setitem_",
    **{name: f"as_{name}" for name in ("bool", "int", "float", "index")},
}


@functools.lru_cache(maxsize=4096)
def operation_name(func: Function) -> str:
    """One name for an operation's function, method, operator, property and aten forms.

    Names of operations that change their first argument end in an underscore.
    """
    name: str = getattr(func, "__name__", "").partition(".")[0]
    if name in ("__get__", "__set__", "__delete__"):
        descriptor = func.__self__  # type: ignore[attr-defined]
        attribute: str = getattr(descriptor, "__name__", None) or descriptor.fget.__name__
        return "set_data_" if (attribute, name) == ("data", "__set__") else attribute
    if name.startswith("__"):
        return _DUNDERS.get(name.strip("_"), name.strip("_"))
    return name


python_signature = functools.cache(inspect.signature)


def arguments_of(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of a call of a Python function, by name and in the order of its signature."""
    call = python_signature(func).bind(*args, **kwargs)
    call.apply_defaults()
    return call.arguments


@functools.cache
def is_pointwise(name: str) -> bool:
    """Whether each element of the result depends only on the same element of each operand."""
    name = name.removesuffix("_")
    if name in ("floor_divide", "multiply", "divide", "subtract", "square", "clip", "isfinite"):
        return True
    packet = getattr(torch.ops.aten, name, None) if name not in _NOT_POINTWISE else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else []  # type: ignore[union-attr]
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


_SHAPE = Tensor.shape.__get__  # type: ignore[attr-defined]


def _read_directly(name: str) -> Any:
    """An attribute in `OWN`, spared the way through `__torch_function__`: most of its cost."""
    attribute = getattr(Tensor, name)
    read = attribute.__get__

    def get(tensor: Tensor) -> Any:
        with without_overrides():
            return read(tensor)

    def put(tensor: Tensor, value: Any) -> None:
        with without_subclasses():
            attribute.__set__(tensor, value)

    return property(get, put)


class Nesting(enum.IntEnum):
    """Each kind of wrapper may hold those below it, and so handles an operation before them."""

    LAZY = enum.auto()
    SHARDED = enum.auto()
    STAGED = enum.auto()
    PLACED = enum.auto()


class Wrapper(Tensor):
    """A tensor with the full shape and no data of its own. Subclasses give `handle`."""

    depth = Nesting.SHARDED
    ndim, dtype, device = map(_read_directly, ("ndim", "dtype", "device"))
    requires_grad, grad_fn, grad = map(_read_directly, ("requires_grad", "grad_fn", "grad"))

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        """A function mode is asked, since it may show the global batch's."""
        with without_subclasses():
            return _SHAPE(self)  # type: ignore[no-any-return]

    def full_tensor(self) -> Tensor:
        """The plain tensor that this stands for. The ranks that share it all call this."""
        raise NotImplementedError

    @classmethod
    def handle(
        cls, name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run an operation that has one of these among its arguments."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = operation_name(func)
        if name in OWN:
            with without_subclasses():
                return func(*args, **(kwargs or {}))
        first = cls
        for kind in types:
            if kind is not cls and issubclass(kind, Wrapper) and kind.depth < first.depth:
                first = kind
        return first.handle(name, func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # Autograd's own arithmetic, such as adding two gradients, arrives here.
        return cls.handle(operation_name(func), func, args, kwargs or {})


def is_inexact(tensor: Tensor) -> bool:
    """Whether it holds floating-point or complex numbers, and so can have a gradient."""
    return tensor.is_floating_point() or tensor.is_complex()


def full_tensor_of(tensor: Tensor) -> Tensor:
    """The plain tensor that any tensor stands for. The ranks that share it all call this."""
    return tensor.full_tensor() if isinstance(tensor, Wrapper) else tensor


def on_full_tensors(
    kind: type[W], gather: Callable[[W], Tensor], func: Function, args: Any, kwargs: Any
) -> tuple[Any, list[tuple[W, Tensor, bool]]]:
    """The fallback for an operation without a rule: all-gather each argument of `kind`, once.

    Gives the result, and each such argument with its copy and whether the operation changed that.
    """
    copies: dict[int, tuple[W, Tensor, int]] = {}

    def gathered(tensor: W) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor, (full := gather(tensor)), version(full)
        return copies[id(tensor)][1]

    args, kwargs = tree_map_only(kind, gathered, (args, kwargs))
    result = func(*args, **kwargs)
    return result, [(x, full, version(full) != before) for x, full, before in copies.values()]


def on_plain_tensors(function: Function, *args: Any) -> Any:
    """Have tensor subclasses treat `function` as one operation, and pass it plain tensors."""
    kinds = {type(arg) for arg in args if isinstance(arg, Wrapper)}
    if not kinds:
        return function(*args)

    @functools.wraps(function)
    def operation(*args: Any) -> Any:
        return on_plain_tensors(function, *args)

    return min(kinds, key=lambda kind: kind.depth).handle(function.__name__, operation, args, {})
