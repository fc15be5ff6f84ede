"""A sharded parameter, of which this rank stores only its local shard."""

from __future__ import annotations

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from isotrain.errors import IsotrainError
from isotrain.parallel.data.buckets import ParamRecord
from isotrain.sharding.sharded import Sharded, local_elements
from isotrain.sharding.wrapper import Function
from isotrain.torch_internals import in_backward, tree_leaves, tree_map_only

_ABOUT_STORAGE = frozenset({"detach", "data", "data_ptr", "untyped_storage", "repr", "format"})


class ParamProvider(Protocol):
    def unsharded_param(self, record: ParamRecord) -> Tensor:
        """The parameter as something to compute with, whose gradient reaches `record.unsharded`."""
        ...

    def before_edit(self) -> None: ...


class ShardedParameter(Sharded):
    """The user's own parameter object, changed in place so that every reference stays good.

    Inside its block, modules see the unsharded one. Used anywhere else, as by an L2 penalty, it is
    unsharded for that one operation.
    """

    record: ParamRecord
    provider: ParamProvider
    takes_kernels_whole = True

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return nn.Parameter(self.full_tensor(), self.requires_grad)

    @classmethod
    def handle(
        cls, name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        parameters = [x for x in tree_leaves((args, kwargs)) if isinstance(x, ShardedParameter)]
        provider = parameters[0].provider
        if name.startswith("register_"):
            record = parameters[0].record
            if record.is_model_sharded or name != "register_hook":
                raise IsotrainError(
                    f"A hook on {record.name!r} would see only a part of its gradient. Change "
                    "p.grad after engine.backward instead."
                )
            return record.unsharded.register_hook(*args[1:])
        first = args[0] if args else next(iter(kwargs.values()))
        if name == "to" and first is parameters[0]:
            sample = first.local[:0]
            if func(sample, *map(local_elements, args[1:]), **kwargs) is sample:
                return first
        # A checkpoint's second run must find frozen weights as its first did.
        is_traced = in_backward() or any(p.requires_grad for p in parameters)
        edits = name.endswith("_") and isinstance(first, Sharded | list)
        computes = not (edits or name in _ABOUT_STORAGE or name.startswith("new"))
        if computes and (
            parameters[0].spec.mesh.phase.in_forward or (is_traced and torch.is_grad_enabled())
        ):
            provided = tree_map_only(
                ShardedParameter, lambda p: p.provider.unsharded_param(p.record), (args, kwargs)
            )
            return func(*provided[0], **provided[1])
        provider.before_edit()
        return Sharded.handle(name, func, args, kwargs)
