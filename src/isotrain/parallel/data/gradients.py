"""`p.grad` that is completed when it is read: ZeRO-1's shard, and the gradient under `no_sync`."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch import Tensor

from isotrain.parallel.data.buckets import ParamRecord
from isotrain.parallel.data.store import Store
from isotrain.sharding.sharded import Sharded, norm_order
from isotrain.sharding.spec import ShardingSpec
from isotrain.sharding.wrapper import Function, Nesting, Wrapper, is_pointwise
from isotrain.torch_internals import (
    make_wrapper,
    swap_contents,
    tree_leaves,
    tree_map_only,
    without_dispatch_modes,
    without_modes,
)


class LazyGradient(Sharded):
    """A reduce-scattered shard that its first use all-gathers in place, even on one rank alone.

    Norms and scaling, which all ranks make alike when they clip, leave it sharded.
    """

    depth = Nesting.LAZY
    number: int
    owner: LazyGradients
    # In place of the shard, for what still holds this in C++, as another tensor's `grad` does.
    gathered: Tensor | None = None

    def full_tensor(self) -> Tensor:
        return _plain(self).clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.full_tensor())

    @classmethod
    def handle(
        cls, name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        first, *others = (x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        order = norm_order(name, args, kwargs)
        scales = name.endswith("_") and (name == "zero_" or is_pointwise(name))
        if _is_sharded(first) and (order or scales) and not any(t.ndim for t in others):
            first.owner.all_gather_unless_all_call(f"{name} {order} {first.number}")
            if _is_sharded(first):
                return Sharded.handle(name, func, args, kwargs)
        args, kwargs = tree_map_only(LazyGradient, _plain, (args, kwargs))
        return func(*args, **kwargs)


def _is_sharded(tensor: Tensor) -> TypeGuard[LazyGradient]:
    return isinstance(tensor, LazyGradient) and tensor.gathered is None


def _plain(tensor: Tensor) -> Tensor:
    if _is_sharded(tensor):
        tensor.owner.all_gather()
    return vars(tensor).get("gathered", tensor)  # type: ignore[no-any-return]


class LazyGradients:
    """Keeps this rank's shards until the next reduction, for a rank that has yet to read them.

    The others serve that rank at their next barrier, and no shard changes without one before it.
    """

    def __init__(self, store: Store) -> None:
        # The job holds this until it exits, and must not keep the model alive by it.
        self._store, self._mesh = weakref.ref(store), store.mesh
        self._shards: dict[int, tuple[Tensor, ShardingSpec, weakref.ref[LazyGradient]]] = {}
        self._gathers = self._mesh.rollcall.offer(self._serve)
        self._compares = self._mesh.rollcall.offer(self._serve_if_calls_differ)

    def add(self, record: ParamRecord, local: Tensor) -> LazyGradient:
        gradient = LazyGradient(local, record.divided)
        gradient.number, gradient.owner = record.index, self
        if not self._shards:
            self._mesh.job.serve_at_exit(self._mesh.rollcall)
            self._mesh.rollcall.wait_at_checks()
        self._shards[record.index] = local, record.divided, weakref.ref(gradient)
        return gradient

    def all_gather(self) -> None:
        self._mesh.rollcall.request(self._gathers)

    def all_gather_unless_all_call(self, call: str) -> None:
        self._mesh.rollcall.request(self._compares, zlib.crc32(call.encode()))

    @contextmanager
    def keeping_only(self, current: dict[ParamRecord, Tensor]) -> Iterator[None]:
        """Around a barrier, drop the shards of all but the gradients that go on adding up."""
        continued = {record.index: gradient for record, gradient in current.items()}
        held = ((index, gradient()) for index, (_, _, gradient) in self._shards.items())
        dropped = {i: g is not None for i, g in held if g is None or g is not continued.get(i)}
        if any(dropped.values()):
            # The script has kept an old gradient, and may read it at any time.
            self.all_gather()
        yield
        self._shards = {i: shard for i, shard in self._shards.items() if i not in dropped}

    def _serve_if_calls_differ(self, wanted: bool, by_all: bool) -> None:
        if not by_all:
            self._serve()

    def _serve(self, *_: bool) -> None:
        shards, self._shards, store = self._shards, {}, self._store()
        with without_modes(), without_dispatch_modes(), torch.inference_mode(False):
            for index in sorted(shards):
                local, spec, reference = shards[index]
                whole = spec.gather(local)
                if (gradient := reference()) is None:
                    continue
                parameter = None if store is None else store.records[index].parameter
                is_current = parameter is not None and parameter.grad is gradient
                gradient.local = spec.select(whole)
                swap_contents(gradient, whole)
                vars(whole)["gathered"] = gradient
                if parameter is not None and is_current:
                    parameter.grad = gradient


class NoSyncGradient(Wrapper):
    """`p.grad` under `no_sync`: using it sums the gradients first."""

    record: ParamRecord
    reduce: Callable[[], None]

    @classmethod
    def of(cls, record: ParamRecord, reduce: Callable[[], None]) -> NoSyncGradient:
        marker = make_wrapper(cls, record.shape, record.dtype, record.parameter.device)
        marker.record, marker.reduce = record, reduce
        return marker

    def full_tensor(self) -> Tensor:
        self.reduce()
        assert self.record.parameter.grad is not None
        return self.record.parameter.grad

    @classmethod
    def handle(
        cls, name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        args, kwargs = tree_map_only(NoSyncGradient, NoSyncGradient.full_tensor, (args, kwargs))
        return func(*args, **kwargs)
