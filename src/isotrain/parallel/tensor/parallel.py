"""Tensor and context parallelism for one model: the placements of its weights and activations."""

from __future__ import annotations

import dataclasses
import itertools
import logging
from typing import Any

from torch import Tensor, nn

from isotrain.batch.states import with_state_of
from isotrain.errors import InputError
from isotrain.parallel.blocks import find_blocks
from isotrain.parallel.plan import Plan
from isotrain.parallel.plan.layers import compound_blocks
from isotrain.parallel.tensor.placed import Placed, local_shard, place, placement_of
from isotrain.parallel.tensor.placement import Placement, remembered
from isotrain.parallel.tensor.strategy import TPStrategy
from isotrain.parallel.tensor.submesh import SubMesh
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.regions import Region
from isotrain.sharding.wrapper import Wrapper
from isotrain.torch_internals import without_modes

_log = logging.getLogger("isotrain")
_stream = remembered(TPStrategy.stream)


class TensorParallel:
    """Decides placements. The caller stores the weights, and calls this around the model."""

    def __init__(self, model: nn.Module, mesh: Mesh, plan: Plan) -> None:
        _refuse_if_idle(model, mesh, plan)
        self.submesh = SubMesh(mesh)
        self._compound = set(compound_blocks(model))
        self._placements: dict[int, Placement] = {}
        for name, parameter in model.named_parameters():
            entry = plan.entries[name]
            placement = self.submesh.strategy.parameter(entry)
            if placement.shards and not (entry.of_experts and mesh.layout.ep > 1):
                self._placements[id(parameter)] = placement
        if mesh.layout.tp > 1 and mesh.job.rank == 0 and plan.replicated_share > 0.05:
            _log.warning("With tp=%d, %s", mesh.layout.tp, plan.replicated_summary())

    def regions(self, parameter: Tensor) -> tuple[Region, ...] | None:
        """What each rank of the `cp` and `tp` axes holds; None if each holds it all."""
        placement = self._placements.get(id(parameter))
        ranks = itertools.product(*map(range, self.submesh.sizes))
        return None if placement is None else tuple(map(placement.region, ranks))

    def wrap(self, parameter: Tensor, piece: Tensor) -> Tensor:
        """What modules see in place of a parameter, for one forward pass."""
        placement = self._placements.get(id(parameter))
        return piece if placement is None else self.rebuild(piece, placement)

    def rebuild(self, local: Tensor, placement: Placement) -> Tensor:
        """The tensor that had this `local` and `placement`, perhaps on another pipeline stage."""
        with without_modes():
            return place(self.submesh, local, placement)

    def enter_block(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A block's arguments, with its hidden states placed as the layout says."""
        if args:
            return (self._as_stream(name, args[0]), *args[1:]), kwargs
        key = next((key for key, value in kwargs.items() if _is_hidden_state(value)), None)
        return args, kwargs if key is None else {**kwargs, key: self._as_stream(name, kwargs[key])}

    def leave_block(self, name: str, output: Any) -> Any:
        """A block's output, likewise."""
        self.submesh.recent_inputs.clear()
        if type(output) in (tuple, list) and output:
            return type(output)((self._as_stream(name, output[0]), *output[1:]))
        return self._as_stream(name, output)

    def _as_stream(self, name: str, value: Any) -> Any:
        with without_modes():
            if not _is_hidden_state(value):
                return value
            source = placement_of(value)
            # A lone layer may be half of a pair, whose features stay sharded in between.
            if source.shards and name not in self._compound:
                return value
            target = _stream(self.submesh.strategy, source.shape)
            if source.shards == target.shards:
                return value
            local = local_shard(self.submesh, value, target)
            # A mere slice would keep the full tensor alive.
            is_slice = set(source.shards) <= set(target.shards)
            return with_state_of(
                value, place(self.submesh, local.clone() if is_slice else local, target)
            )


def _is_hidden_state(value: Any) -> bool:
    if not isinstance(value, Tensor) or (isinstance(value, Wrapper) and type(value) is not Placed):
        return False
    # `nn.TransformerEncoder` evaluates padded rows as a nested tensor, which has no one shape.
    return value.is_floating_point() and value.ndim >= 2 and not value.is_nested


def _refuse_if_idle(model: nn.Module, mesh: Mesh, plan: Plan) -> None:
    """Ranks that would all do the same work are better spent on data parallelism."""
    layout, name = mesh.layout, type(model).__name__
    if layout.tp > 1 and all(entry.dim is None for entry in plan.entries.values()):
        dp = mesh.data.size * layout.tp
        nearest = dataclasses.replace(layout, dp=dp, tp=1, tp_mode="1d", depth=1, sp=False)
        raise InputError(
            f"tp={layout.tp} has nothing to split: the plan of {name} keeps every weight "
            f"replicated. Use the layout '{nearest}', or give linear layers roles with plan=."
        )
    if (layout.cp > 1 or layout.sp) and not find_blocks(model):
        setting = f"cp={layout.cp}" if layout.cp > 1 else "sp=true"
        nearest = dataclasses.replace(layout, dp=mesh.data.size * layout.cp, cp=1, sp=False)
        raise InputError(
            f"{setting} cuts the sequence where the repeated blocks begin, and {name} has none. "
            f"Use the layout '{nearest}', or keep the blocks in an nn.ModuleList."
        )
