"""Python values as JSON, with no pickle. What JSON lacks is an object with one `$tag` key."""

import base64
import dataclasses
import enum
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrain.errors import InputError
from isotrain.formats.base import dtype_name
from isotrain.formats.native.manifest import DTYPES

Keep = Callable[[str, Tensor], str]
"""Is given a tensor and its place in the value, and returns the name that it is stored under."""
Fetch = Callable[[str, bool], Tensor]
"""Is given a stored tensor's name, and whether it was on an accelerator."""

_SEQUENCES: dict[str, Any] = {
    "$tuple": tuple,
    "$size": torch.Size,
    "$set": set,
    "$frozenset": frozenset,
}
_MAPPINGS: dict[str, Any] = {"$dict": dict, "$ordered": OrderedDict, "$counter": Counter}
_FACTORIES: dict[str, Any] = {k.__name__: k for k in (int, float, bool, str, list, dict, set)}
_TAGS = {*_SEQUENCES, *_MAPPINGS} | set(
    """$float $deque $default $complex $bytes $range $path $dtype $device $tensor $device_tensor
    $array $scalar $enum $record""".split()  # noqa: SIM905
)


def encode(value: Any, place: str, keep: Keep | None) -> Any:
    """`value` as JSON. With no `keep`, `value` came from `decode_plain` and its tags stay."""

    def inner(item: Any, step: object) -> Any:
        return encode(item, f"{place}.{step}", keep)

    def items(sequence: Any) -> list[Any]:
        return [inner(item, index) for index, item in enumerate(sequence)]

    def pairs(mapping: Mapping[Any, Any]) -> list[Any]:
        return [[inner(key, "key"), inner(item, key)] for key, item in mapping.items()]

    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"$float": repr(value)}
    if kind is list:
        return items(value)
    if kind is dict and all(type(key) is str for key in value):
        if keep is None and _tag(value) in _TAGS:
            return value
        if _tag(value) is None:
            return {key: inner(item, key) for key, item in value.items()}
    for tag, known in _MAPPINGS.items():
        if kind is known:
            return {tag: pairs(value)}
    for tag, known in _SEQUENCES.items():
        if kind is known:
            # A set's order differs from process to process, and equal values must look equal.
            return {tag: items(value if isinstance(value, tuple) else sorted(value, key=repr))}
    if kind is deque:
        return {"$deque": [items(value), value.maxlen]}
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return {"$default": [value.default_factory.__name__, pairs(value)]}
    if isinstance(value, Tensor) and keep is not None:
        return {"$tensor" if value.is_cpu else "$device_tensor": keep(place, value)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM":
        return _encode_numpy(value, place, keep)
    if (leaf := _encode_leaf(value)) is not None:
        return leaf
    if _find_class(name := f"{kind.__module__}:{kind.__qualname__}") is kind:
        if isinstance(value, enum.Enum):
            return {"$enum": [name, inner(value.value, "value")]}
        if (fields := _fields(kind)) is not None:
            return {"$record": [name, {key: inner(getattr(value, key), key) for key in fields}]}
    raise InputError(
        f"{place} is a {kind.__qualname__}, which a checkpoint cannot hold, since it uses no "
        "pickle. Have state_dict return tensors, arrays, numbers, strings and containers of them."
    )


def decode(tree: Any, fetch: Fetch) -> Any:
    """The value that `encode` was given."""
    return _decode(tree, fetch)


def decode_plain(tree: Any) -> Any:
    """Numbers, strings, lists, tuples and dicts decoded, and all else left in its tagged form."""
    return _decode(tree, None)


def _decode(tree: Any, fetch: Fetch | None) -> Any:
    if isinstance(tree, list):
        return [_decode(item, fetch) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if (tag := _tag(tree)) is None:
        return {key: _decode(item, fetch) for key, item in tree.items()}
    if fetch is None and not _is_plain(tag, tree[tag]):
        return tree
    content = _decode(tree[tag], fetch)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](content)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(content))
    match tag, content:
        case "$float", str(text):
            return float(text)
        case "$tensor" | "$device_tensor", str(name) if fetch:
            return fetch(name, tag == "$device_tensor")
        case "$array" | "$scalar", [str(dtype), list(shape), data]:
            raw = data.numpy() if isinstance(data, Tensor) else bytearray(data)
            array = np.frombuffer(raw, dtype).reshape(shape)
            return array if tag == "$array" else array[()]
        case "$deque", [list(items), limit]:
            return deque(items, limit)
        case "$default", [str(factory), list(pairs)]:
            return defaultdict(_FACTORIES[factory], pairs)
        case "$enum" | "$record", [str(name), state]:
            return _instance(name, state)
    return _LEAVES[tag](content)


_LEAVES: dict[str, Callable[[Any], Any]] = {
    "$complex": lambda parts: complex(*parts),
    "$bytes": base64.b64decode,
    "$range": lambda bounds: range(*bounds),
    "$path": Path,
    "$dtype": DTYPES.__getitem__,
    "$device": torch.device,
}


def _encode_leaf(value: Any) -> dict[str, Any] | None:
    match value:
        case complex():
            return {"$complex": encode([value.real, value.imag], "", None)}
        case bytes():
            return {"$bytes": base64.b64encode(value).decode()}
        case range():
            return {"$range": [value.start, value.stop, value.step]}
        case PurePath():
            return {"$path": str(value)}
        case torch.dtype():
            return {"$dtype": dtype_name(value)}
        case torch.device():
            return {"$device": value.type}  # The index is the rank's, not the state's.
    return None


def _encode_numpy(value: Any, place: str, keep: Keep | None) -> dict[str, Any]:
    raw = value.tobytes()
    large = keep is not None and len(raw) > 256
    data = torch.frombuffer(bytearray(raw), dtype=torch.uint8) if large else raw
    tag = "$array" if isinstance(value, np.ndarray) else "$scalar"
    return {tag: [value.dtype.str, list(value.shape), encode(data, place, keep)]}


def _tag(mapping: dict[Any, Any]) -> str | None:
    key = next(iter(mapping), "")
    return key if len(mapping) == 1 and isinstance(key, str) and key.startswith("$") else None


def _is_plain(tag: str, content: Any) -> bool:
    """Whether this decodes without tensors or classes, to something that encodes to it again."""
    if tag not in _MAPPINGS:
        return tag in ("$float", "$tuple")
    try:
        return _tag({decode_plain(key): None for key, _ in content}) is None
    except TypeError:  # A key that stays tagged is a dict, which cannot be a key.
        return False


def _find_class(name: str) -> Any:
    """A class that the program has already imported. Nothing is imported for a checkpoint."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for attribute in path.split("."):
        found = getattr(found, "__dict__", {}).get(attribute)
    return found if isinstance(found, type) else None


def _fields(kind: type) -> tuple[str, ...] | None:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


def _instance(name: str, state: Any) -> Any:
    """An enum member, or a named tuple or dataclass made without calling its constructor."""
    kind = _find_class(name)
    if kind is not None and issubclass(kind, enum.Enum):
        return kind(state)
    if kind is None or (fields := _fields(kind)) is None or set(fields) != set(state):
        raise InputError(
            f"The checkpoint holds a {name}, but this program has imported no such enum, named "
            "tuple or dataclass with the same fields."
        )
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [state[field] for field in fields])
    instance = object.__new__(kind)
    for field in fields:
        object.__setattr__(instance, field, state[field])
    return instance
