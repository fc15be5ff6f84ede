"""Views of a sharded tensor. They look into an all-gathered copy that is kept up to date."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from isotrain.sharding.spec import ShardingSpec
from isotrain.sharding.wrapper import OWN, Function, Wrapper, operation_name
from isotrain.torch_internals import tree_leaves, tree_map_only, version, without_subclasses

# Each changes several of its arguments, element by element, and counts no version.
FUSED_UPDATES = frozenset(f"_fused_{name}_" for name in ("adam", "adamw", "sgd", "adagrad"))


class Gathered:
    """A full copy of `source`, whose shard is `local`. With `blank`, it has no values yet."""

    def __init__(self, source: Wrapper, local: Tensor, spec: ShardingSpec, blank: bool) -> None:
        self._source, self._local, self._spec, self._mesh = source, local, spec, spec.mesh
        # An inference tensor would not count its versions.
        with torch.inference_mode(False):
            form = {"dtype": source.dtype, "device": source.device}
            self.full = torch.empty(source.shape, **form) if blank else source.full_tensor()
        self._edits = self._mesh.phase.edits

    def refresh(self) -> None:
        if self._edits != self._mesh.phase.edits:
            self.full.copy_(self._source.full_tensor())
            self._edits = self._mesh.phase.edits

    def write_back(self) -> None:
        self._local.copy_(self._spec.select(self.full))
        self._edits = self._mesh.phase.edits = self._mesh.phase.edits + 1

    def with_views(self, result: Any) -> Any:
        """An operation's result, with each view of the copy made a view."""
        memory = self.full.untyped_storage().data_ptr()

        def mark(tensor: Tensor) -> Tensor:
            if type(tensor) is not Tensor or tensor.layout != torch.strided:
                return tensor
            if tensor.untyped_storage().data_ptr() != memory:
                return tensor
            view = tensor.as_subclass(GatheredView)
            view.gathered = self
            return view

        return tree_map_only(Tensor, mark, result)


class GatheredView(Tensor):
    """As with a view, changing it changes the sharded tensor, and the reverse."""

    gathered: Gathered

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if any(issubclass(kind, Wrapper) for kind in types):
            return NotImplemented
        name, kwargs = operation_name(func), kwargs or {}
        with without_subclasses():
            if name in OWN:
                return func(*args, **kwargs)
            views = [x for x in tree_leaves((args, kwargs)) if isinstance(x, GatheredView)]
            for view in views:
                view.gathered.refresh()
            before = [version(view) for view in views]
            result = func(*args, **kwargs)
            for view, earlier in zip(views, before, strict=True):
                if name in FUSED_UPDATES or version(view) != earlier:
                    view.gathered.write_back()
                result = view.gathered.with_views(result)
            return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)
