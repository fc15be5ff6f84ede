"""Pytrees, such as batches and outputs. Unlike torch's, these take any mapping or dataclass."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_USUAL_LEAVES = (Tensor, int, float, str)


def map_leaves(
    function: Callable[[Any], Any], nest: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """A nest of the same types, with `function` applied to each leaf."""
    if isinstance(nest, Tensor) or (is_leaf is not None and is_leaf(nest)):
        return function(nest)
    if isinstance(nest, Mapping):
        return rebuilt(nest, {key: map_leaves(function, x, is_leaf) for key, x in nest.items()})
    if isinstance(nest, list | tuple):
        values = [map_leaves(function, value, is_leaf) for value in nest]
        return type(nest)(*values) if hasattr(nest, "_fields") else type(nest)(values)
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        record = copy.copy(nest)
        for field in dataclasses.fields(nest):
            value = map_leaves(function, getattr(nest, field.name), is_leaf)
            object.__setattr__(record, field.name, value)
        return record
    return function(nest)


def rebuilt(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """A mapping of the same type, with these values for its keys."""
    if not isinstance(mapping, MutableMapping):
        return items
    mapped = copy.copy(mapping)
    for key, value in items.items():
        mapped[key] = value
    return mapped


def children(nest: Any) -> Mapping[Any, Any] | None:
    """What a container holds, by key, index or field. None for a leaf."""
    if isinstance(nest, list | tuple):
        return dict(enumerate(nest))
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        return {field.name: getattr(nest, field.name) for field in dataclasses.fields(nest)}
    return nest if isinstance(nest, Mapping) else None


def is_single_value(leaf: Any) -> bool:
    return isinstance(leaf, str | bytes | int | float | None) or getattr(leaf, "ndim", None) == 0


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, nest)


def leaves(nest: Any) -> list[Any]:
    """The leaves in the order that `map_leaves` visits them."""
    found: list[Any] = []
    _collect((nest,), found)
    return found


def _collect(values: Iterable[Any], found: list[Any]) -> None:
    # This runs for the arguments of every block, so the usual kinds come first.
    for value in values:
        if type(value) in (tuple, list):
            _collect(value, found)
        elif value is None or isinstance(value, _USUAL_LEAVES):
            found.append(value)
        elif isinstance(value, Mapping):
            _collect(value.values(), found)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            _collect([getattr(value, field.name) for field in dataclasses.fields(value)], found)
        elif isinstance(value, list | tuple):
            _collect(value, found)
        else:
            found.append(value)


def tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(nest) if isinstance(leaf, Tensor)]


def to_device(nest: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return nest

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            # With its attributes, such as its row state.
            vars(moved := leaf.to(device, non_blocking=True)).update(vars(leaf))
            return moved
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    # A PackedSequence keeps its batch sizes on the host.
    return map_leaves(move, nest, lambda value: isinstance(value, PackedSequence))


def tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    """The tensors among an operation's arguments: in sequences, and as the ends of slices."""
    found = []
    for value in arguments:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
        elif type(value) is slice:
            found += tensors_in((value.start, value.stop))
    return found


def replaced_in(argument: Any, function: Callable[[Tensor], Any]) -> Any:
    """An operation's argument, with `function` applied to the tensors that `tensors_in` finds."""
    if isinstance(argument, Tensor):
        return function(argument)
    if type(argument) is slice:
        start, stop = replaced_in((argument.start, argument.stop), function)
        return slice(start, stop, argument.step)
    if isinstance(argument, list | tuple) and tensors_in(argument):
        values = [replaced_in(value, function) for value in argument]
        return values if isinstance(argument, list) else tuple(values)
    return argument
