"""Look inside data sets, samplers and collate functions, for what decides their output.

Ranks compare that to find data that shards itself by rank. A loader that has read ahead compares
it over time, to find what the loop has changed since.
"""

from __future__ import annotations

import dis
import enum
import functools
import heapq
import itertools
import multiprocessing
import os
import types
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from isotrain import pytree
from isotrain.loading.comparing import digest
from isotrain.rng import generators
from isotrain.runtime.group import Group
from isotrain.torch_internals import report_rank_queries, version

# The search goes through this many values, the nearest first, and into containers up to this long.
_MOST_VALUES, _MOST_ITEMS = 400, 16
# Of a longer collection, so many elements are compared between ranks.
_SAMPLED, _SKETCHED = 16, 1 << 16
_HASHED_BYTES = 1 << 20
_RANK_VARIABLES = frozenset({"RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "SLURM_PROCID"})


def attributes(*owners: Any, without: Any = None) -> dict[str, Any]:
    """The values that objects hold, or that their code names, by path."""
    found, seen = {}, set[int]()
    queue = deque((type(owner).__name__, owner) for owner in owners)
    for _ in range(_MOST_VALUES):
        if not queue:
            break
        path, value = queue.popleft()
        if value is without:
            continue
        if (inner := _inside(value)) is None:
            found[path] = value
        elif id(value) not in seen:
            seen.add(id(value))
            queue.extend((f"{path}.{name}", each) for name, each in inner.items())
    return found


def _inside(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, str | int | float | None | Tensor | nn.Module | enum.Enum):
        return None
    if isinstance(value, list | tuple):
        is_record = len(value) <= _MOST_ITEMS and not all(map(pytree.is_single_value, value))
        return dict(enumerate(value)) if is_record else None
    if isinstance(value, dict):
        return value if len(value) <= _MOST_ITEMS else None
    if isinstance(value, types.FunctionType):
        return _named_by(value)
    if isinstance(value, types.MethodType):
        return {"self": value.__self__, "function": value.__func__}
    if isinstance(value, functools.partial):
        return {"function": value.func, **dict(enumerate(value.args)), **value.keywords}
    if isinstance(value, type | types.ModuleType) or generators.is_generator(value):
        return None
    if type(value).__module__ == "isotrain.engine":
        return {"rank": value.process_index, "step": value.step}
    if type(value).__module__ == "logging" or not hasattr(value, "__dict__"):
        return None
    methods = ("__iter__", "__getitem__", "__call__")
    return {**vars(value), **{n: code for n in methods if (code := vars(type(value)).get(n))}}


def _named_by(function: types.FunctionType) -> dict[str, Any]:
    code, found = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        # A cell that is still empty equals any other such.
        found[name] = None if cell == types.CellType() else cell.cell_contents
    if "site-packages" in code.co_filename:
        return found
    return found | {name: function.__globals__.get(name) for name in _global_names(code)}


@functools.lru_cache(maxsize=256)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    own = (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return tuple(dict.fromkeys(itertools.chain(own, *inner)))


def held_generators(*owners: Any) -> list[Any]:
    return [value for value in attributes(*owners).values() if generators.is_generator(value)]


def stamp(*owners: Any, without: Any = None) -> list[Hashable]:
    """Changes when something that `owners` depend on does."""
    return [*map(_stamp, attributes(*owners, without=without).values())]


def _stamp(value: Any) -> Hashable:
    if isinstance(value, nn.Module):
        # A model that is being trained is never the same. A transform has no weights.
        return object() if next(value.parameters(), None) is not None else id(value)
    if isinstance(value, Tensor):
        return id(value), type(value) is Tensor and not value.is_inference() and version(value)
    if isinstance(value, np.ndarray) and value.nbytes <= _HASHED_BYTES:
        return xxhash.xxh3_64_intdigest(value.tobytes())
    if pytree.is_single_value(value):
        return repr(value)
    if isinstance(value, list) and len(value) * 256 <= _HASHED_BYTES:
        return hash(tuple(map(id, value)))
    return id(value), isinstance(value, list | dict | set) and len(value)


class Difference(enum.IntEnum):
    """How the ranks' copies of an object compare."""

    NONE = 0
    # The same elements in another order, or some of them, as after an unseeded shuffle.
    OVERLAPPING = 1
    # As when each was made for its rank.
    DISJOINT = 2


def between_ranks(group: Group, *owners: Any, without: Any = None) -> Difference:
    """Every rank calls it."""
    if group.size == 1:
        return Difference.NONE
    # Seeds and times differ without dividing anything.
    values = {
        path: value
        for path, value in attributes(*owners, without=without).items()
        if "seed" not in path.rpartition(".")[2]
        and (isinstance(value, str | int) or _is_collection(value))
    }
    digests = [digest(_sampled(value)) for value in values.values()]
    if len({number for (number,) in group.gather_numbers([digest(digests)])}) == 1:
        return Difference.NONE
    own = {path: _sketch(value) for path, value in values.items()}
    first = group.broadcast_object(own)
    is_disjoint = any(
        own[path].isdisjoint(first[path]) for path in own if own[path] and first.get(path)
    )
    found = Difference.DISJOINT if is_disjoint else Difference.OVERLAPPING
    return Difference(max(number for (number,) in group.gather_numbers([found])))


def _is_collection(value: Any) -> bool:
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.ndim > 0 and value.layout == torch.strided
    return isinstance(value, list | tuple | range | np.ndarray) and getattr(value, "ndim", 1) > 0


def _sampled(value: Any) -> Any:
    if not _is_collection(value):
        return value
    places = range(0, len(value), len(value) // _SAMPLED + 1)
    return len(value), [digest(value[place], objects=False) for place in places]


def _sketch(value: Any) -> frozenset[int]:
    """The smallest hashes of the elements, some of which overlapping collections share."""
    if not _is_collection(value):
        return frozenset({digest(value)})
    assert isinstance(value, Sized)
    elements = value[:_SKETCHED]  # type: ignore[index]
    if getattr(elements, "ndim", None) == 1:
        elements = elements.tolist()
    # A sampler's weights may differ between ranks, and say nothing of whose the rows are.
    hashes = {digest(x, objects=False) for x in elements if not isinstance(x, float)}
    return frozenset(heapq.nsmallest(256, hashes))


class RankWatch:
    """Notices code that asks for its rank, also in the workers that a loader starts meanwhile."""

    def __init__(self) -> None:
        self._flag = multiprocessing.RawValue("b", False)

    @property
    def has_asked(self) -> bool:
        return bool(self._flag.value)

    def _report(self) -> None:
        self._flag.value = True

    @contextmanager
    def watching(self) -> Iterator[None]:
        encode = os.environ.encodekey

        def encode_key(key: str) -> Any:
            if key in _RANK_VARIABLES:
                self._report()
            return encode(key)

        undo, os.environ.encodekey = report_rank_queries(self._report), encode_key
        try:
            yield
        finally:
            os.environ.encodekey = encode
            undo()
