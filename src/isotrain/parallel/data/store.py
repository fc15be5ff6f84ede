"""The flat-parameter manager: moves parameters into buckets, and gives them to modules."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.errors import IsotrainError
from isotrain.layout import Layout
from isotrain.parallel.data.buckets import (
    Bucket,
    DataParallelGroups,
    ParamRecord,
    group_for_buckets,
)
from isotrain.parallel.data.parameter import ParamProvider, ShardedParameter
from isotrain.parallel.data.rounded import Rounded
from isotrain.parallel.data.unshard import FSDPUnit, Unsharder
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.regions import full_region
from isotrain.sharding.wrapper import is_inexact
from isotrain.torch_internals import (
    has_compiled,
    has_gradient_hooks,
    mark_as_parameter,
    swap_contents,
)


def is_plain(layout: Layout) -> bool:
    """Whether a layout is one process that can leave its weights where they are."""
    return layout.processes == layout.micro == 1 and layout.offload == "none"


def from_first_rank(tensor: Tensor, mesh: Mesh) -> Tensor:
    """Rank 0's value, on the device: a script need not have seeded its ranks alike."""
    value = tensor.detach().to(mesh.device).contiguous()
    if value.numel():
        mesh.world.broadcast(value.view(-1).view(torch.uint8))
    return value


class Store:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.stage = 1 if mesh.layout.zero is None else mesh.layout.zero
        self.groups = DataParallelGroups.of(mesh, sharded=self.stage > 0)
        self.unsharder = Unsharder(mesh.rollcall)
        self.records: list[ParamRecord] = []
        self._by_tensor: dict[int, ParamRecord] = {}
        self._units: dict[Bucket, FSDPUnit] = {}
        self._low_precision: list[Bucket] = []
        self._edits = mesh.phase.edits

    def record_of(self, tensor: Tensor) -> ParamRecord | None:
        """The record of a parameter, sharded or unsharded."""
        return self._by_tensor.get(id(tensor))

    def add(
        self,
        records: Sequence[ParamRecord],
        previous: FSDPUnit | None = None,
        provider: ParamProvider | None = None,
        stage: int = 3,
    ) -> FSDPUnit | None:
        """Take in the parameters of one unit. Returns the unit if it is gathered for each use.

        Code that uses a sharded one outside its block gets it from `provider`, by default this.
        """
        transient = []
        for group in group_for_buckets(records, self.mesh.device):
            bucket = Bucket(group, self.mesh, min(stage, self.stage))
            for record in group:
                record.unsharded = nn.Parameter(bucket.view(record), requires_grad=False)
            if bucket.transient:
                bucket.reshard()
                transient.append(bucket)
            elif bucket.separate:
                self._low_precision.append(bucket)
        # In the model's order, which is the same on every rank; the buckets are not.
        for record in records:
            self._adopt(record, provider or self)
        if not transient:
            return None
        unit = self.unsharder.add(transient, previous)
        self._units.update(dict.fromkeys(transient, unit))
        return unit

    def add_loose(
        self,
        parameters: Iterable[nn.Parameter],
        stages: tuple[int, ...],
        provider: ParamProvider | None,
    ) -> None:
        """Parameters of no model stay unsharded, since nothing tells when they are in use."""
        ranks = self.groups.model.size
        records = [
            ParamRecord(
                f"a parameter of shape {tuple(p.shape)}",
                p,
                self.groups,
                (full_region(p.shape),) * ranks,
                p.dtype,
                stages,
            )
            for p in parameters
        ]
        self.add(records, provider=provider, stage=2)

    def shard_gradients(self, stepped: Iterable[tuple[Tensor, bool]]) -> None:
        """Given each parameter and whether its optimizer shards, choose how to sum each bucket.

        Where the update is followed by an all-gather, a reduce-scatter makes up one all-reduce.
        """
        verdicts: dict[Bucket, bool] = {}
        for parameter, shards in stepped:
            if (record := self.record_of(parameter)) and not record.bucket.is_divided:
                verdicts[record.bucket] = shards and verdicts.get(record.bucket, True)
        for bucket, shards in verdicts.items():
            bucket.shards_gradients = shards and bucket.groups.shards.size > 1

    def units_of(self, records: Iterable[ParamRecord]) -> list[FSDPUnit]:
        return list(
            dict.fromkeys(self._units[s.bucket] for s in records if s.bucket in self._units)
        )

    def working(self, record: ParamRecord) -> Tensor:
        """What a module computes with, while the parameter's unit is unsharded."""
        bucket, unsharded = (
            record.bucket,
            record.unsharded.requires_grad_(record.parameter.requires_grad),
        )
        if bucket.rounded_to is not None and has_compiled():
            # The compiler would give up on any function that meets a `Rounded`.
            self.unsharder.stop_rounding(bucket)
        bucket.wait()
        shown = unsharded if record.present is None else record.present(unsharded)
        if bucket.rounded_to is None:
            return shown
        restore = functools.partial(self.unsharder.stop_rounding, bucket)
        return Rounded.of(shown, bucket.rounded_to, restore)

    def unsharded_param(self, record: ParamRecord) -> Tensor:
        if not self.mesh.phase.in_forward:
            self.refresh()
        return self.unsharded_now(record)

    def unsharded_now(self, record: ParamRecord) -> Tensor:
        """The parameter to compute with, whether or not its unit is unsharded now."""
        unit = self._units.get(record.bucket)
        if unit is None or unit.holds:
            return self.working(record)
        self.unsharder.stop_rounding(record.bucket)
        with self.unsharder.borrow(unit):
            unsharded = record.unsharded.requires_grad_(record.parameter.requires_grad).clone()
        return unsharded if record.present is None else record.present(unsharded)

    def differentiate(self, grad: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """`torch.autograd.grad`, also with respect to parameters that zero=3 has sharded."""
        self.unsharder.pin()
        records = [self.record_of(x) for x in args[1]]
        leaves = [r.unsharded if r else x for r, x in zip(records, args[1], strict=True)]

        def shown(record: ParamRecord | None, gradient: Tensor | None) -> Tensor | None:
            if record is None or gradient is None or record.present is None:
                return gradient
            # An expert's gradient has the tokens of all its `ep` ranks, which each get a copy.
            ranks = 1 if record.groups is self.groups else self.mesh.layout.ep
            return record.present(gradient / ranks)

        return tuple(map(shown, records, grad(args[0], tuple(leaves), *args[2:], **kwargs)))

    def keep_edit(self, changed: Tensor) -> None:
        """If a forward pass has changed a weight's working copy, change the true weight too."""
        address = getattr(changed, "local", changed).data_ptr()
        for record in (r for r in self.records if r.bucket.separate and r.size):
            if 0 <= address - record.unsharded.data_ptr() < record.unsharded.nbytes:
                own = slice(record.divided.start, record.divided.stop)
                record.local_shard.copy_(record.unsharded.detach().view(-1)[own])

    def before_edit(self) -> None:
        self.unsharder.drop_spares()

    def refresh(self) -> None:
        """Bring gathered and half-precision weights up to date with what the user has edited."""
        if self._edits != self.mesh.phase.edits:
            self._edits = self.mesh.phase.edits
            self.before_edit()
        self.all_gather(bucket for bucket in self._low_precision if bucket.is_stale)

    def all_gather(self, buckets: Iterable[Bucket]) -> None:
        """After an update of the shards, make the weights that the forward pass reads.

        Half-precision copies are read through `working` only, so each block waits for its own while
        those before it compute. Experts under `ep` are read directly, and the script can read
        all other weights on its next line.
        """
        resident = [bucket for bucket in buckets if not bucket.transient]
        resident.sort(key=lambda bucket: (bucket.separate, bucket.records[0].index))
        for bucket in resident:
            bucket.all_gather()
        for bucket in resident:
            if not bucket.separate or bucket.groups is not self.groups:
                bucket.wait()

    def check_in_place(self, record: ParamRecord) -> None:
        bucket = record.bucket
        expected = bucket.full.data_ptr() + record.offset * bucket.full.itemsize
        if record.is_plain and record.size and record.parameter.data_ptr() != expected:
            # `p.data = ...` has moved it out of its bucket.
            record.check_form()
            bucket.view(record).copy_(record.parameter.detach())
            record.parameter.data = bucket.view(record)

    def _adopt(self, record: ParamRecord, provider: ParamProvider) -> None:
        parameter, bucket = record.parameter, record.bucket
        wrapped = record.is_model_sharded or bucket.separate
        on_gradient, on_accumulation = has_gradient_hooks(parameter)
        if on_accumulation or (on_gradient and wrapped):
            raise IsotrainError(
                f"The hook on {record.name!r} would see only a part of its gradient. Use p.grad "
                "after engine.backward instead."
            )
        if not parameter.is_meta:
            bucket.store(record, from_first_rank(parameter, self.mesh))
        elif is_inexact(parameter):
            # So that a weight which nothing initialises or loads cannot pass unnoticed.
            record.local_shard.fill_(math.nan)
            if not bucket.transient:
                bucket.view(record).fill_(math.nan)

        parameter.grad = None
        if wrapped:
            place = (
                (record.local_shard, record.divided)
                if bucket.separate
                else (bucket.full[record.within_bucket], record.held)
            )
            replacement = ShardedParameter(*place).requires_grad_(parameter.requires_grad)
            vars(replacement).update(vars(parameter), record=record, provider=provider)
            mark_as_parameter(replacement)
            swap_contents(parameter, replacement)
        else:
            if parameter.is_meta:
                vars(record.unsharded).update(vars(parameter))
                swap_contents(parameter, record.unsharded.requires_grad_(parameter.requires_grad))
            else:
                parameter.data = bucket.view(record)
            record.unsharded = parameter

        record.index = len(self.records)
        self.records.append(record)
        self._by_tensor[id(parameter)] = self._by_tensor[id(record.unsharded)] = record
