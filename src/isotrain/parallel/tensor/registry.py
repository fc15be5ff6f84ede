"""The table of sharding propagation rules for `Placed` tensors, by operation name."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from isotrain.parallel.tensor.placement import Placement
from isotrain.parallel.tensor.submesh import SubMesh
from isotrain.sharding.wrapper import Function, is_pointwise

Rule = TypeVar("Rule", bound=Function)


class OpCall(NamedTuple):
    """The operation that a rule is asked to run."""

    name: str
    func: Function
    submesh: SubMesh


class LocalCall(NamedTuple):
    """A rule's result where no shard moves: `run` on the local shards gives one under `placement`.

    The mesh remembers it, so that later calls with the same signature skip the rule.
    """

    run: Function
    placement: Placement
    # A view is of the first tensor, and `run` takes no other.
    is_view: bool = False


_RULES: dict[str, tuple[Function, bool]] = {}


def rule(names: str, unary: bool = False) -> Callable[[Rule], Rule]:
    """Register `function(call, *args, **kwargs)` for operations; `unary`: on one tensor only.

    A call that the signature does not take, or for which the rule returns `NotImplemented`, runs
    on full tensors instead.
    """

    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), (function, unary)))
        return function

    return register


def run_rule(call: OpCall, first: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The rule's result, or NotImplemented. `first` is the first sharded argument."""
    function, unary = _rule_for(call.name, len(args), tuple(kwargs))
    if function is None or (unary and _has_other_tensors(first, args, kwargs)):
        return NotImplemented
    return function(call, *args, **kwargs)


@functools.lru_cache(maxsize=1024)
def _rule_for(name: str, count: int, keywords: tuple[str, ...]) -> tuple[Function | None, bool]:
    found = _RULES.get(name) or (_RULES["pointwise"] if is_pointwise(name) else None)
    if found is None or "out" in keywords:
        return None, False
    try:
        inspect.signature(found[0]).bind(*range(count + 1), **dict.fromkeys(keywords))
    except TypeError:
        return None, False
    return found


def _has_other_tensors(first: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not args or args[0] is not first:
        return True
    return any(isinstance(value, Tensor) for value in (*args[1:], *kwargs.values()))
