"""Tell what a module computes by running a copy of it, since its name proves nothing.

If a forward pass consists of smooth operations alone, and has a formula's values and gradients at
random points, it has them everywhere. A clamp, a random draw or a branch on a value or a shape is
not smooth. The copy has only the attributes that `settings` lists, so while those stay the same,
so does the verdict.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from isotrain.kernels.checks import Outcomes, outcome, passes, sample
from isotrain.sharding.wrapper import Function, operation_name
from isotrain.torch_internals import (
    own_buffers,
    own_modules,
    own_parameters,
    without_autocast,
)

_SMOOTH = frozenset(
    "add sub mul div neg pow square sqrt rsqrt mean var tanh erf sigmoid silu gelu".split()  # noqa: SIM905
)
CASTS = frozenset({"to", "float", "type_as", "dtype"})
# In units of rounding. The two forms of GELU are a thousand apart in float32.
_TOLERANCE = 16
_TABLES = frozenset(vars(nn.Module())) - {"training"}
_SCALARS = frozenset({bool, int, float, str, type(None)})


class _NotAFormula(Exception):
    pass


class _Unreadable:
    """In place of an attribute that could change unnoticed, such as a config, list or tensor."""

    def _refuse(self, *_: Any) -> Any:
        raise _NotAFormula

    __getattr__ = __setattr__ = __bool__ = __eq__ = _refuse
    __hash__ = object.__hash__


_UNREADABLE = _Unreadable()


def is_activation(layer: nn.Module) -> bool:
    return not (own_parameters(layer) or own_modules(layer))


def settings(module: nn.Module) -> Hashable:
    """All that a probe's copy of the module has from it."""
    weights = [(name, p is None) for name, p in own_parameters(module).items()]
    layers = [
        (n, is_activation(m) and settings(m))
        for n, m in own_modules(module).items()
        if m is not None
    ]
    attributes = [(k, id(v) if v is _UNREADABLE else v) for k, v in _attributes(module).items()]
    return type(module), *attributes, *weights, *layers


def _attributes(module: nn.Module) -> dict[str, Any]:
    entries = (*vars(module).items(), *own_buffers(module).items())
    return {k: v if _is_constant(v) else _UNREADABLE for k, v in entries if k not in _TABLES}


def _is_constant(value: Any) -> bool:
    if type(value) in (FunctionType, BuiltinFunctionType):
        return str(value.__module__).startswith("torch")
    return type(value) in _SCALARS


def _copy(module: nn.Module, members: Mapping[str, Any]) -> nn.Module:
    copy = object.__new__(type(module))
    vars(copy).update(vars(nn.Module()) | _attributes(module))
    own_parameters(copy).update({name: members.get(name) for name in own_parameters(module)})
    for name, layer in own_modules(module).items():
        own_modules(copy)[name] = members.get(name) or _copy(layer, {})
    return copy


class InputKind(NamedTuple):
    """What a verdict depends on, beside the module's settings. The last two count on a GPU."""

    ndim: int
    width: int
    dtype: torch.dtype
    device: torch.device
    autocast: torch.dtype | None = None
    weights: tuple[tuple[str, torch.dtype], ...] = ()


class FusionProbe:
    """Runs a module's own forward on small inputs with the rank and width of a real one."""

    def __init__(self, module: nn.Module, form: InputKind) -> None:
        self._module, self._form = module, form
        # Half precision is too coarse to tell one formula from another.
        self._dtype = torch.promote_types(form.dtype, torch.float32)
        self._shape = (*range(form.ndim + 1, 2, -1), form.width)
        self._generator = torch.Generator().manual_seed(0)

    def vector(self) -> Tensor:
        """Something to stand in for a weight."""
        return self._random(self._shape[-1:]).requires_grad_()

    def agrees(
        self,
        formula: Callable[[Tensor], Tensor],
        scales: Sequence[float],
        members: Mapping[str, Any],
        also_allowed: frozenset[str] = frozenset(),
    ) -> bool:
        """Whether it is `formula`, with `members` in place of its parameters and projections."""
        weights = [member for member in members.values() if isinstance(member, Tensor)]
        limit = _TOLERANCE * torch.finfo(self._dtype).eps
        for scale in scales:
            x = (self._random(self._shape) * scale).requires_grad_()
            ends, gradient = [x, *weights], self._random(self._shape)
            try:
                y = self._run(x, members, _SMOOTH | also_allowed)
                found = [y, *torch.autograd.grad(y, ends, gradient)]
            except Exception:  # Whatever it needs that the copy lacks, it is not the formula.
                return False
            expected = [y := formula(x), *torch.autograd.grad(y, ends, gradient)]
            for a, b in zip(found, expected, strict=True):
                if a.dtype != b.dtype or not (a - b).norm() <= limit * b.norm():
                    return False
        return True

    def on_device(self, formula: Callable[..., Tensor]) -> Callable[..., Tensor] | None:
        """`formula(x, **weights)`, with the result's dtype that the module has on a GPU.

        That follows from the module's casts and from autocast, so the module is run there.
        """
        device, autocast, weights = self._form.device, self._form.autocast, dict(self._form.weights)
        if device.type == "cpu":
            return formula

        def own(x: Tensor, *values: Tensor) -> Tensor:
            with torch.autocast(device.type, autocast, autocast is not None, cache_enabled=False):
                return self._run(x, dict(zip(weights, values, strict=True)), _SMOOTH | CASTS)

        inputs = [sample(device, self._form.dtype, *self._shape)]
        for seed, dtype in enumerate(weights.values(), 1):
            inputs.append(sample(device, dtype, self._shape[-1], seed=seed))
        try:
            expected = outcome(own, *inputs)
        except Exception:  # In this dtype it does more than the formula.
            return None
        wide = functools.reduce(torch.promote_types, (x.dtype for x in expected))
        kernel = functools.partial(_in_dtypes, formula, wide, expected[0].dtype)

        def compare(_: torch.device) -> Outcomes:
            named = lambda x, *values: kernel(x, **dict(zip(weights, values, strict=True)))  # noqa: E731
            return outcome(named, *inputs), expected

        name = f"torch's kernel for {type(self._module).__name__}"
        remedy = "Pass fuse=False to do without kernels."
        return kernel if passes(name, remedy, compare, device) else None

    def _random(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=self._dtype, device="cpu")

    def _run(self, x: Tensor, members: Mapping[str, Any], allowed: frozenset[str]) -> Tensor:
        copy = _copy(self._module, members)
        tables = [vars(m) for m in (copy, *own_modules(copy).values())]
        before = [[(name, id(value)) for name, value in table.items()] for table in tables]
        with _Only(allowed):
            y: Tensor = type(copy).forward(copy, x)
        # A forward pass that takes notes has to keep running.
        if before != [[(name, id(value)) for name, value in table.items()] for table in tables]:
            raise _NotAFormula
        return y


def _in_dtypes(
    formula: Callable[..., Tensor],
    wide: torch.dtype,
    result: torch.dtype,
    x: Tensor,
    **weights: Tensor,
) -> Tensor:
    # torch's norms are fused only for operands of one dtype, and autocast would make that float32.
    with without_autocast():
        return formula(x.to(wide), **{k: w.to(wide) for k, w in weights.items()}).to(result)


class _Only(TorchFunctionMode):
    def __init__(self, allowed: frozenset[str]) -> None:
        super().__init__()
        self._allowed = allowed

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if operation_name(func) not in self._allowed or (kwargs or {}).get("inplace"):
            raise _NotAFormula
        return func(*args, **(kwargs or {}))
