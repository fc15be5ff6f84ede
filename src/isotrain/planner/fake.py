"""Fake tensors for the planner: run a model on tensors that have no values.

torch's fake tensors cannot follow code that looks at values, and transformers builds other masks
when it meets them. Here token ids, masks and indices stay real, and only the heavy tensors are
fake. Where an index depends on fake values, as in routing to experts, noise stands in for them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from isotrain.planner.work import Operation, describe
from isotrain.sharding.wrapper import Wrapper
from isotrain.torch_internals import (
    TorchDispatchMode,
    changes_arguments,
    follow_reshaping,
    no_torch_function,
    without_overrides,
    wrapper_like,
)

_CPU, _META = torch.device("cpu"), torch.device("meta")
# The most elements that are computed for real.
_MOST_FLOATS, _MOST_INDICES = 1 << 12, 1 << 22
_NEEDS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class FakeTensor(Tensor):
    """A CPU tensor, as far as a model can tell. `form` is a meta tensor that shares as it would."""

    form: Tensor
    __torch_function__ = no_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[FakeTensor], form: Tensor) -> FakeTensor:
        tensor = wrapper_like(cls, form, _CPU)
        tensor.form = form
        return tensor

    @staticmethod
    def of(shape: tuple[int, ...], dtype: torch.dtype) -> FakeTensor:
        return FakeTensor(torch.empty(shape, dtype=dtype, device=_META))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Hollow({tuple(self.shape)}, {self.dtype})"

    def tolist(self) -> Any:
        return _stand_in(self).tolist()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _run(func, args, kwargs or {}, {})[0]


class DispatchObserver(Protocol):
    def dispatched(self, operation: Operation | None, made: list[Tensor]) -> None:
        """An operator has run. `made` are its results that have memory of their own."""


class _FakeMeta(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _CachedResult(NamedTuple):
    forms: Any
    operation: Operation | None
    wants_values: bool


class FakeMode(TorchDispatchMode):
    """Inside, large results are fake. `known` remembers operators' shapes between runs."""

    def __init__(self, observer: DispatchObserver, known: dict[Hashable, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observer, self._known = observer, known

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, Wrapper) for kind in types):
            return NotImplemented
        if kwargs and kwargs.get("device") == _META:
            return func(*args, **kwargs)
        with without_overrides():
            result, operation = _run(func, args, kwargs or {}, self._known)
            made: list[Tensor] = []
            if _traits(func).allocates:
                _map(lambda x: made.append(_form_or_self(x)), result)
            self._observer.dispatched(operation, made)
        return result


class _Traits(NamedTuple):
    name: str
    views: bool
    changes: bool
    needs_values: bool
    allocates: bool


@functools.cache
def _traits(func: Any) -> _Traits:
    name = func.overloadpacket.__name__
    views, changes = func.is_view or name == "_unsafe_view", changes_arguments(func)
    needs_values = bool(_NEEDS_VALUES.intersection(func.tags))
    return _Traits(name, views, changes, needs_values, not (views or changes))


def _run(
    func: Any, args: Any, kwargs: dict[str, Any], known: dict[Hashable, Any]
) -> tuple[Any, Operation | None]:
    traits = _traits(func)
    if traits.views or torch.Tag.inplace_view in func.tags:
        return _view(func, args, kwargs), None
    if traits.needs_values and (traits.name != "index" or _has_mask(args[1])):
        result = func(*_map(_stand_in, args), **kwargs)
        return _map(_fake_if_heavy, result), describe(traits.name, args, result)

    key = (func, _signature(args), _signature(tuple(kwargs.items())))
    if (outcome := known.get(key)) is None:
        outcome = known[key] = _work_out(func, args, kwargs)
    if outcome.wants_values:
        result = func(*_map(_stand_in, args), **{k: _map(_stand_in, v) for k, v in kwargs.items()})
        if outcome.operation is None:
            # Nothing will arrive in a buffer for a collective, and it may be used as an index.
            _map(Tensor.zero_, result)
        return (result if traits.changes else _map(_fake_if_heavy, result)), outcome.operation
    if traits.changes and outcome.forms is None:
        return kwargs.get("out", args[0]), outcome.operation
    return _map(_from_form, outcome.forms, _FakeMeta), outcome.operation


def _view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not isinstance(args[0], FakeTensor):
        return func(*args, **kwargs)
    result = _map(FakeTensor, func(*_map(_form_or_self, args), **kwargs))
    return follow_reshaping(func, args, kwargs, result) if _traits(func).changes else result


def _work_out(func: Any, args: Any, kwargs: dict[str, Any]) -> _CachedResult:
    traits, inputs, outputs = _traits(func), list[Tensor](), list[Tensor]()
    _map(inputs.append, (args, tuple(kwargs.values())))
    options = {key: _map(_on_meta, value) for key, value in kwargs.items()}
    if "device" in options:
        options["device"] = _META
    forms = _map(_on_meta, args)
    result = (_grouped_product if traits.name == "_grouped_mm" else func)(*forms, **options)
    _map(outputs.append, result)

    if any(isinstance(x, FakeTensor) for x in inputs):
        indexes = any(not x.is_floating_point() for x in outputs) and not traits.changes
        wants_values = indexes and all(x.numel() <= _MOST_INDICES for x in (*inputs, *outputs))
    else:
        wants_values = not any(map(_is_heavy, outputs))
    in_place = traits.changes and (not outputs or isinstance(result, Tensor))
    shapes = None if in_place else _map(lambda x: _FakeMeta(x.shape, x.stride(), x.dtype), result)
    return _CachedResult(
        shapes, describe(traits.name, (*forms, *options.values()), result), wants_values
    )


def _grouped_product(left: Tensor, right: Tensor, ends: Tensor | None = None, *_: Any) -> Tensor:
    """torch's own rule for this shape takes bfloat16 only, though the CPU's kernel takes all."""
    if left.ndim == right.ndim:
        groups = len(left if ends is None else ends)
        return left.new_empty(groups, left.size(-2), right.size(-1))
    return left.new_empty(left.size(-2), right.size(-1))


def _is_heavy(tensor: Tensor) -> bool:
    return tensor.numel() > (_MOST_FLOATS if tensor.is_floating_point() else _MOST_INDICES)


def _fake_if_heavy(tensor: Tensor) -> Tensor:
    return FakeTensor(_on_meta(tensor)) if _is_heavy(tensor) else tensor


def _has_mask(indices: Any) -> bool:
    return any(index is not None and index.dtype == torch.bool for index in indices)


def _stand_in(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, FakeTensor):
        return tensor
    if tensor.numel() > _MOST_INDICES:
        return torch.zeros((), dtype=tensor.dtype, device=_CPU).expand(tensor.shape)
    make = torch.rand if tensor.is_floating_point() else torch.zeros
    return make(tensor.shape, dtype=tensor.dtype, device=_CPU)


def _form_or_self(tensor: Tensor) -> Tensor:
    return tensor.form if isinstance(tensor, FakeTensor) else tensor


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _from_form(form: _FakeMeta) -> FakeTensor:
    return FakeTensor(torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=_META))


def _map(function: Callable[[Any], Any], nest: Any, kind: type = Tensor) -> Any:
    """Like `tree_map_only`, for operators' arguments alone, and several times as fast."""
    if isinstance(nest, kind):
        return function(nest)
    if isinstance(nest, list | tuple):
        items = [_map(function, item, kind) for item in nest]
        return items if isinstance(nest, list) else tuple(items)
    return nest


def _signature(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return type(value) is FakeTensor, value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value
