"""Takes parameters into buckets, and lends them to the forward pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.errors import IsotrainError
from isotrain.layout import Layout
from isotrain.parallel.data.parameter import Lender, ShardedParameter
from isotrain.parallel.data.residency import Residency, Unit
from isotrain.parallel.data.rounded import Rounded
from isotrain.parallel.data.slots import Bucket, Peers, Slot, group_for_buckets
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.regions import whole_region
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
        self.peers = Peers.of(mesh, sharded=self.stage > 0)
        self.residency = Residency(mesh.rollcall)
        self.slots: list[Slot] = []
        self._by_tensor: dict[int, Slot] = {}
        self._units: dict[Bucket, Unit] = {}
        self._halved: list[Bucket] = []
        self._edits = mesh.phase.edits

    def slot_of(self, tensor: Tensor) -> Slot | None:
        """The slot of a parameter or of a piece."""
        return self._by_tensor.get(id(tensor))

    def add(
        self,
        slots: Sequence[Slot],
        previous: Unit | None = None,
        lender: Lender | None = None,
        stage: int = 3,
    ) -> Unit | None:
        """Take in the parameters of one unit. Returns the unit if it is gathered for each use.

        Code that uses a sharded one outside its block gets it from `lender`, by default this.
        """
        transient = []
        for group in group_for_buckets(slots, self.mesh.device):
            bucket = Bucket(group, self.mesh, min(stage, self.stage))
            for slot in group:
                slot.piece = nn.Parameter(bucket.view(slot), requires_grad=False)
            if bucket.transient:
                transient.append(bucket)
            elif bucket.separate:
                self._halved.append(bucket)
        # In the model's order, which is the same on every rank; the buckets are not.
        for slot in slots:
            self._adopt(slot, lender or self)
        for bucket in transient:
            bucket.free()
        if not transient:
            return None
        unit = self.residency.add(transient, previous)
        self._units.update(dict.fromkeys(transient, unit))
        return unit

    def add_loose(
        self, parameters: Iterable[nn.Parameter], stages: tuple[int, ...], lender: Lender | None
    ) -> None:
        """Parameters of no model stay whole, since nothing tells when they are in use."""
        ranks = self.peers.model.size
        slots = [
            Slot(
                f"a parameter of shape {tuple(p.shape)}",
                p,
                self.peers,
                (whole_region(p.shape),) * ranks,
                p.dtype,
                stages,
            )
            for p in parameters
        ]
        self.add(slots, lender=lender, stage=2)

    def shard_gradients(self, stepped: Iterable[tuple[Tensor, bool]]) -> None:
        """Given each parameter and whether its optimizer shards, choose how to sum each bucket.

        Where the update is followed by an all-gather, a reduce-scatter makes up one all-reduce.
        """
        verdicts: dict[Bucket, bool] = {}
        for parameter, shards in stepped:
            if (slot := self.slot_of(parameter)) and not slot.bucket.is_divided:
                verdicts[slot.bucket] = shards and verdicts.get(slot.bucket, True)
        for bucket, shards in verdicts.items():
            bucket.shards_gradients = shards and bucket.peers.shards.size > 1

    def units_of(self, slots: Iterable[Slot]) -> list[Unit]:
        return list(dict.fromkeys(self._units[s.bucket] for s in slots if s.bucket in self._units))

    def working(self, slot: Slot) -> Tensor:
        """What a module computes with, while the slot's unit is held."""
        bucket, piece = slot.bucket, slot.piece.requires_grad_(slot.parameter.requires_grad)
        if bucket.rounded_to is not None and has_compiled():
            # The compiler would give up on any function that meets a `Rounded`.
            self.residency.stop_rounding(bucket)
        bucket.wait()
        shown = piece if slot.present is None else slot.present(piece)
        if bucket.rounded_to is None:
            return shown
        restore = functools.partial(self.residency.stop_rounding, bucket)
        return Rounded.of(shown, bucket.rounded_to, restore)

    def lend(self, slot: Slot) -> Tensor:
        if not self.mesh.phase.in_forward:
            self.refresh()
        return self.unsharded(slot)

    def unsharded(self, slot: Slot) -> Tensor:
        """The parameter to compute with, whether or not its unit is unsharded now."""
        unit = self._units.get(slot.bucket)
        if unit is None or unit.holds:
            return self.working(slot)
        self.residency.stop_rounding(slot.bucket)
        with self.residency.borrow(unit):
            piece = slot.piece.requires_grad_(slot.parameter.requires_grad).clone()
        return piece if slot.present is None else slot.present(piece)

    def differentiate(self, grad: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """`torch.autograd.grad`, also with respect to parameters that zero=3 has sharded."""
        self.residency.pin()
        slots = [self.slot_of(x) for x in args[1]]
        leaves = [slot.piece if slot else x for slot, x in zip(slots, args[1], strict=True)]

        def shown(slot: Slot | None, gradient: Tensor | None) -> Tensor | None:
            if slot is None or gradient is None or slot.present is None:
                return gradient
            # An expert's gradient has the tokens of all its `ep` ranks, which each get a copy.
            ranks = 1 if slot.peers is self.peers else self.mesh.layout.ep
            return slot.present(gradient / ranks)

        return tuple(map(shown, slots, grad(args[0], tuple(leaves), *args[2:], **kwargs)))

    def keep_edit(self, changed: Tensor) -> None:
        """If a forward pass has changed a weight's working copy, change the true weight too."""
        address = getattr(changed, "local", changed).data_ptr()
        for slot in (slot for slot in self.slots if slot.bucket.separate and slot.size):
            if 0 <= address - slot.piece.data_ptr() < slot.piece.nbytes:
                own = slice(slot.divided.start, slot.divided.stop)
                slot.own_weights.copy_(slot.piece.detach().view(-1)[own])

    def before_edit(self) -> None:
        self.residency.drop_spares()

    def refresh(self) -> None:
        """Bring gathered and half-precision weights up to date with what the user has edited."""
        if self._edits != self.mesh.phase.edits:
            self._edits = self.mesh.phase.edits
            self.before_edit()
        self.publish(bucket for bucket in self._halved if bucket.is_stale)

    def publish(self, buckets: Iterable[Bucket]) -> None:
        """After an update of the shards, make the weights that the forward pass reads.

        Half-precision copies are read through `working` only, so each block waits for its own while
        those before it compute. Spread experts take their pieces directly, and the script can read
        all other weights on its next line.
        """
        resident = [bucket for bucket in buckets if not bucket.transient]
        resident.sort(key=lambda bucket: (bucket.separate, bucket.slots[0].index))
        for bucket in resident:
            bucket.gather()
        for bucket in resident:
            if not bucket.separate or bucket.peers is not self.peers:
                bucket.wait()

    def check_in_place(self, slot: Slot) -> None:
        bucket = slot.bucket
        expected = bucket.whole.data_ptr() + slot.offset * bucket.whole.itemsize
        if slot.is_plain and slot.size and slot.parameter.data_ptr() != expected:
            # `p.data = ...` has moved it out of its bucket.
            slot.check_form()
            bucket.view(slot).copy_(slot.parameter.detach())
            slot.parameter.data = bucket.view(slot)

    def _adopt(self, slot: Slot, lender: Lender) -> None:
        parameter, bucket = slot.parameter, slot.bucket
        wrapped = slot.is_cut or bucket.separate
        on_gradient, on_accumulation = has_gradient_hooks(parameter)
        if on_accumulation or (on_gradient and wrapped):
            raise IsotrainError(
                f"The hook on {slot.name!r} would see only a part of its gradient. Use p.grad "
                "after engine.backward instead."
            )
        if not parameter.is_meta:
            bucket.store(slot, from_first_rank(parameter, self.mesh))
        elif parameter.is_floating_point():
            # So that a weight which nothing initialises or loads cannot pass unnoticed.
            bucket.view(slot).fill_(math.nan)
            slot.own_weights.fill_(math.nan)

        parameter.grad = None
        if wrapped:
            whole_piece = bucket.whole[slot.within_bucket]
            place = (
                (slot.own_weights, slot.divided) if bucket.separate else (whole_piece, slot.held)
            )
            replacement = ShardedParameter(*place).requires_grad_(parameter.requires_grad)
            vars(replacement).update(vars(parameter), slot=slot, lender=lender)
            mark_as_parameter(replacement)
            swap_contents(parameter, replacement)
        else:
            if parameter.is_meta:
                vars(slot.piece).update(vars(parameter))
                swap_contents(parameter, slot.piece.requires_grad_(parameter.requires_grad))
            else:
                parameter.data = bucket.view(slot)
            slot.piece = parameter

        slot.index = len(self.slots)
        self.slots.append(slot)
        self._by_tensor[id(parameter)] = self._by_tensor[id(slot.piece)] = slot
