"""Changes in place, which also reach the tensors that share the target's memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from isotrain.batch.formula import Partial
from isotrain.batch.states import Cause, RowState, Shard, Unknown, is_untraced, set_state, state_of
from isotrain.runtime.lines import user_site
from isotrain.sharding.sharded import Sharded
from isotrain.sharding.views import GatheredView
from isotrain.torch_internals import has_memory, view_base

_BASE = "_isotrain_base"


@dataclass(frozen=True)
class _Base(RowState):
    """What `.data`, `detach()` or `.grad` was taken from. None stands for a weight."""

    tensor: Tensor | None


def note_alias(alias: Tensor, source: Tensor) -> None:
    """Unlike a view, such an alias does not know its base."""
    if is_untraced(source) and source.is_leaf:
        alias.__dict__[_BASE] = _Base(_root(source))


def _root(tensor: Tensor) -> Tensor | None:
    if isinstance(tensor, nn.Parameter | Sharded | GatheredView):
        return None
    if isinstance(base := tensor.__dict__.get(_BASE), _Base):
        return base.tensor
    return tensor if (viewed := view_base(tensor)) is None else _root(viewed)


class Writes:
    def __init__(self, warn_of: Callable[[list[Cause]], None], remedy: str) -> None:
        self._warn_of, self._remedy = warn_of, remedy
        # By storage: what was written there, if it is in doubt.
        self.overwritten: weakref.WeakKeyDictionary[Any, Unknown] = weakref.WeakKeyDictionary()

    def with_overwritten(self, operands: list[Tensor]) -> list[tuple[Tensor, RowState]]:
        found = []
        for x in operands:
            state = state_of(x)
            if has_memory(x) and (written := self.overwritten.get(x.untyped_storage())):
                state = state.also(written.causes) if isinstance(state, Unknown) else written
            found += [(x, state)] if state else []
        return found

    def forget(self, tensor: Tensor) -> None:
        if self.overwritten and has_memory(tensor):
            self.overwritten.pop(tensor.untyped_storage(), None)

    def note(self, target: Tensor, before: RowState | None, from_rows: bool) -> None:
        """`target` has been changed, and has its new state."""
        state, root = state_of(target), _root(target)
        if root is None:
            if from_rows:
                self.warn_of_weight()
                if state:
                    set_state(target, None)
            return
        if (
            isinstance(state, Unknown)
            and state.causes
            and state is not before
            and has_memory(target)
        ):
            self.overwritten[target.untyped_storage()] = state
        if root is not target and isinstance(state, Shard | Unknown | Partial):
            if isinstance(state, Shard) and isinstance(state_of(root), Shard):
                return
            new, old = self._of_base(root, target, state), state_of(root)
            if isinstance(old, Unknown) and isinstance(new, Unknown):
                new = old.also(new.causes)
            set_state(root, new)

    def warn_of_weight(self) -> None:
        message = (
            f"{user_site()} changes a weight or its gradient by this rank's rows, so it differs "
            f"between ranks and from one process. {self._remedy}"
        )
        self._warn_of([Cause(message)])

    def _of_base(self, base: Tensor, view: Tensor, state: Shard | Unknown | Partial) -> RowState:
        if isinstance(state, Unknown):
            return state
        if isinstance(state, Shard) and has_memory(view) and is_untraced(base):
            form = view.size(state.dim), view.stride(state.dim)
            for dim in range(base.ndim):
                if (base.size(dim), base.stride(dim)) == form:
                    return Shard(state.batch, dim, state.segments, state.mask, state.scattered)
        message = (
            f"{user_site()} writes what it has from this rank's rows into a tensor that every "
            f"rank keeps, where one process would use the whole batch. {self._remedy}"
        )
        return Unknown(state.batch, (Cause(message),))
