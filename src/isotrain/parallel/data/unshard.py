"""zero=3 (FSDP): unshard a unit for its forward or backward pass, prefetch the next, reshard."""

from __future__ import annotations

import bisect
import functools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from isotrain.errors import IsotrainError
from isotrain.parallel.data.buckets import Bucket
from isotrain.runtime.rollcall import RollCall, Service
from isotrain.torch_internals import (
    in_backward,
    next_sequence_number,
    sequence_number,
    without_dispatch_modes,
    without_modes,
)

_FORWARD, _BACKWARD = 1, -1
_REMEMBERED_CALLS = 1 << 16


@dataclass(eq=False)
class FSDPUnit:
    """The buckets of one block, or of what a model has outside its blocks."""

    buckets: list[Bucket]
    neighbours: dict[int, FSDPUnit] = field(default_factory=dict)
    services: dict[tuple[int, bool], int] = field(default_factory=dict)
    is_unsharded: bool = False
    holds: int = 0

    def unshard(self) -> None:
        for bucket in self.buckets:
            bucket.all_gather()
        self.is_unsharded = True

    def wait(self) -> None:
        for bucket in self.buckets:
            bucket.wait()

    def reshard(self) -> None:
        if self.is_unsharded and not self.holds:
            self.is_unsharded = False
            for bucket in self.buckets:
                bucket.reshard()


@dataclass
class _ForwardCall:
    """The autograd nodes numbered `start` up to `stop` need these units' weights."""

    start: int
    stop: int
    units: Sequence[FSDPUnit]


class Unsharder:
    """Any rank can request an all-gather, so it may run a block that the others skip."""

    def __init__(self, rollcall: RollCall) -> None:
        self._rollcall = rollcall
        self._units: list[FSDPUnit] = []
        self._offered: list[Service] = []
        self._calls: list[_ForwardCall] = []
        self._restorers: dict[Bucket, int] = {}
        # Prefetched, or kept because the next use is near.
        self._spare: set[FSDPUnit] = set()
        self._borrowed: FSDPUnit | None = None
        self._recomputed: Sequence[FSDPUnit] = ()
        self._pinned = self._has_hooks = self._is_agreed = False

    def add(self, buckets: list[Bucket], previous: FSDPUnit | None) -> FSDPUnit:
        """A unit, which is prefetched during the forward pass of `previous`, and the reverse."""
        unit = FSDPUnit(buckets)
        if previous is not None:
            previous.neighbours[_FORWARD], unit.neighbours[_BACKWARD] = unit, previous
        for key in (
            (way, is_unsharded)
            for way in (_FORWARD, 0, _BACKWARD)
            for is_unsharded in (False, True)
        ):
            unit.services[key] = self._offer(functools.partial(self._serve, unit, *key))
        for bucket in buckets:
            restore = functools.partial(self._restore, unit, bucket)
            self._restorers[bucket] = self._offer(restore)
        self._units.append(unit)
        return unit

    def _offer(self, service: Service) -> int:
        # Weakly, since a sharded `.grad` refers to the mesh from where the collector cannot see.
        self._offered.append(service)
        return self._rollcall.offer(weakref.proxy(service))

    def stop_rounding(self, bucket: Bucket) -> None:
        """Have a bucket's true values in place of the rounded ones, now and from now on."""
        if bucket.rounded_to is not None:
            with without_modes(), without_dispatch_modes():
                self._rollcall.request(self._restorers[bucket])

    @contextmanager
    def unsharded(self, units: Sequence[FSDPUnit], keep: bool = False) -> Iterator[None]:
        """Unshard the weights inside, and again for the backward pass of what runs inside."""
        recomputing = in_backward()
        self._acquire(units, 0 if recomputing else _FORWARD)
        start = next_sequence_number()
        try:
            yield
        finally:
            if recomputing:
                # Reentrant checkpointing runs its backward pass next, without our hooks.
                self._release(self._recomputed)
                self._recomputed = units
            else:
                self._release(units, keep and torch.is_grad_enabled())
                if next_sequence_number() > start:
                    self._calls.append(_ForwardCall(start, next_sequence_number(), units))
                    if len(self._calls) > 2 * _REMEMBERED_CALLS:
                        del self._calls[:_REMEMBERED_CALLS]

    @contextmanager
    def borrow(self, unit: FSDPUnit) -> Iterator[None]:
        """Unshard a unit inside only. It stays until the next, for a loop over parameters."""
        if self._borrowed not in (None, unit):
            assert self._borrowed is not None
            self._borrowed.reshard()
        self._borrowed = unit
        if unit.is_unsharded:
            unit.holds += 1
            unit.wait()
        else:
            self._acquire([unit], 0)
        try:
            yield
        finally:
            self._release([unit], keep=True)

    def register_backward_hooks(self, nodes: list[Node]) -> tuple[list[RemovableHandle], list[int]]:
        """Hook a graph so that each call's units are unsharded while its nodes run.

        Returns the hooks, and for the ranks to compare, the order of units and the unsharded ones.
        """
        nodes = sorted(nodes, key=sequence_number) if self._calls else []
        self._has_hooks = True
        handles, order = [], []
        for call in reversed(self._calls if nodes and not self._pinned else []):
            if call.stop <= sequence_number(nodes[0]):
                break
            first, end = (
                bisect.bisect_left(nodes, edge, key=sequence_number)
                for edge in (call.start, call.stop)
            )
            if first < end:
                before = functools.partial(self._before_backward, call.units)
                after = functools.partial(self._after_backward, call.units)
                handles.append(nodes[end - 1].register_prehook(before))
                handles.append(nodes[first].register_hook(after))
                order += [unit.services[0, False] for unit in call.units]
        held = [unit.services[0, True] for unit in self._units if unit.is_unsharded]
        return handles, order + held

    def trust_order(self) -> None:
        """The ranks have compared their orders, so this backward pass's hooks need not ask."""
        self._is_agreed = True

    def refuse_without_hooks(self, _: object) -> None:
        """A hook for a backward pass that is about to need weights which were freed."""
        if not (self._has_hooks or self._pinned):
            raise IsotrainError(
                "Under zero=3, this backward pass would not find the weights. Call "
                "engine.backward(loss) in place of loss.backward()."
            )

    def pin(self) -> None:
        """Keep every unit unsharded until `reset`, for a backward pass whose order is unknown."""
        if not self._pinned:
            self._acquire(self._units, 0)
        self._pinned = True

    def drop_spares(self) -> None:
        while self._spare:
            self._spare.pop().reshard()

    def reset(self) -> None:
        """Free everything, after a backward pass or before the weights change."""
        self._recomputed = ()
        self._pinned = self._has_hooks = self._is_agreed = False
        self._spare.clear()
        for unit in self._units:
            unit.holds = 0
            unit.reshard()

    def _before_backward(self, units: Sequence[FSDPUnit], _: object) -> None:
        self._acquire(units, _BACKWARD)

    def _after_backward(self, units: Sequence[FSDPUnit], *_: object) -> None:
        self._release(units)

    def _acquire(self, units: Sequence[FSDPUnit], way: int) -> None:
        with without_modes():
            for unit in units:
                while not unit.holds and not self._request(unit, way):
                    pass
                unit.holds += 1

    def _request(self, unit: FSDPUnit, way: int) -> bool:
        """False if it must be asked again, since other units have come and gone meanwhile."""
        prefetches = way in unit.neighbours and not unit.neighbours[way].is_unsharded
        key = way * prefetches, unit.is_unsharded
        if way == _BACKWARD and self._is_agreed:
            self._serve(unit, *key, wanted=True, by_all=True)
        elif in_backward():
            # Gradients are reduced in between, which a rank that only joins in could not do.
            self._rollcall.request(unit.services[key])
        else:
            return self._rollcall.request_in_series(unit.services[key])
        return True

    def _release(self, units: Sequence[FSDPUnit], keep: bool = False) -> None:
        with without_modes():
            for unit in units:
                unit.holds = max(unit.holds - 1, 0)
                if keep:
                    self._spare.add(unit)
                else:
                    unit.reshard()

    def _restore(self, unit: FSDPUnit, bucket: Bucket, *_: bool) -> None:
        bucket.rounded_to = None
        bucket.all_gather()
        bucket.wait()
        if not unit.is_unsharded:
            bucket.reshard()

    def _serve(
        self, unit: FSDPUnit, way: int, is_unsharded: bool, wanted: bool, by_all: bool
    ) -> None:
        had_it = unit.is_unsharded
        if not is_unsharded:
            unit.unshard()
        if by_all and (upcoming := unit.neighbours.get(way)) is not None:
            upcoming.unshard()
            self._spare.add(upcoming)
        unit.wait()
        if not wanted and (by_all or not had_it):
            unit.reshard()
