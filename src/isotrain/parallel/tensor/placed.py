"""`Placed`, the counterpart of DTensor: it has the full shape, and holds a local shard."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from isotrain.errors import IsotrainError
from isotrain.parallel.tensor.placement import Axes, DimShard, Placement, remembered
from isotrain.parallel.tensor.redistribute import redistribute
from isotrain.parallel.tensor.registry import LocalCall, OpCall, run_rule
from isotrain.parallel.tensor.submesh import SubMesh
from isotrain.sharding.wrapper import (
    OWN,
    Function,
    Nesting,
    Wrapper,
    on_full_tensors,
    operation_name,
)
from isotrain.torch_internals import (
    direct_apply,
    make_wrapper,
    never_compile_alone,
    tree_leaves,
    tree_map_only,
    without_overrides,
)

_MOST_REMEMBERED = 4096
_SCALARS = frozenset({bool, float, str, type(None), type(...), torch.dtype, torch.memory_format})
_grad_fn, _requires_grad = Tensor.grad_fn.__get__, Tensor.requires_grad.__get__  # type: ignore[union-attr, attr-defined]


class Placed(Wrapper):
    """Has the full shape, and holds `local`: this rank's elements under `placement`.

    Rules work on `local`, which carries the autograd history; its gradient is the true gradient of
    those elements. The wrapper hangs off that history, for code that hands it to autograd itself.
    """

    depth = Nesting.PLACED
    submesh: SubMesh
    placement: Placement
    _local: Tensor
    _node: Any = None
    _aliases: _Aliases | None = None

    @staticmethod
    def __new__(cls: type[Placed], local: Tensor, placement: Placement, submesh: SubMesh) -> Placed:
        tensor = make_wrapper(cls, placement.shape, local.dtype, local.device)
        tensor.submesh, tensor.placement, tensor._local = submesh, placement, local
        return tensor

    @property
    def local(self) -> Tensor:
        with without_overrides():
            node = _grad_fn(self)
            if node is None and _requires_grad(self) and torch.is_grad_enabled():
                leaf: Tensor = _Unwrap.apply(self)  # type: ignore[no-untyped-call]
                return leaf
            if node is not self._node and node is not None and torch.is_grad_enabled():
                # A custom autograd function has made this, so the history is the wrapper's.
                self._local, self._node = _Unwrap.apply(self), node  # type: ignore[no-untyped-call]
        return self._local

    @property
    def stored(self) -> Tensor:
        """`local`, for its shape and strides: reading this adds nothing to autograd's graph."""
        return self._local

    def full_tensor(self) -> Tensor:
        """The full tensor, plain and differentiable. Every rank of the sub-mesh calls it."""
        return local_shard(self.submesh, self, Placement(self.placement.shape))

    def with_local(self, local: Tensor) -> Tensor:
        """Other elements under the same placement."""
        return place(self.submesh, local, self.placement)

    def view_of(self, local: Tensor, placement: Placement) -> Placed:
        """Like `place`, for a `local` that may share this tensor's memory."""
        aliases = self._share()
        # Even a view that is not sharded stays wrapped, so that a change to it is seen.
        view = wrap(self.submesh, local, placement)
        view._aliases = aliases
        aliases.members.append(weakref.ref(view))
        return view

    def view_under(self, placement: Placement) -> Placed:
        """These elements under another placement. A change to either shows in both."""
        copy = _counting_changes(local_shard(self.submesh, self, placement))
        self._track_view(copy, placement)
        return self.view_of(copy, placement)

    def is_alias_of(self, other: Tensor) -> bool:
        """Whether a change to either is announced to the other."""
        return isinstance(other, Placed) and self._share() is other._share()

    def changed(self) -> Placed:
        """Call this after changing `local` in place."""
        self._share().announce_change()
        return self

    def forget_history(self) -> Placed:
        with without_overrides():
            self._local, self._node = self._local.detach(), None
            self.detach_()
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        held = tuple(self._local.shape)
        return f"Placed(shape={self.placement.shape}, {self.dtype}, {held} held here)"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.full_tensor().detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().detach().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.autograd.grad:  # It has the same name as the attribute.
            return cls.handle("autograd_grad", func, args, kwargs or {})
        if len(types) == 1 and (name := operation_name(func)) not in OWN and not is_compiling():
            return _dispatch(name, func, args, kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # Autograd has already recorded this operation, on the wrappers.
        with torch.no_grad():
            if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
                return args[0].view_of(args[0].local.detach(), args[0].placement)
            return super().__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def handle(
        cls, name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return _dispatch(name, func, args, kwargs)

    def _share(self) -> _Aliases:
        if self._aliases is None:
            self._aliases = _Aliases(self.submesh, [weakref.ref(self)])
        return self._aliases

    def _track_view(self, copy: Tensor, placement: Placement) -> None:
        self.submesh.stay_eager()
        view = _RedistributedView(self.local, self.placement, copy, placement, copy._version)
        self._share().views.append(view)


never_compile_alone(Placed.__torch_function__)


def _dispatch(name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operation as it was decided before, or by its rule, or on all-gathered tensors."""
    tensors: list[Any] = []
    key = func, _signature(args, tensors), _signature(kwargs.items(), tensors) if kwargs else ()
    for first in tensors:
        if isinstance(first, Placed):
            break
    else:
        first = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, Placed))
    submesh = first.submesh
    if (found := submesh.local_calls.get(key)) is None:
        found = run_rule(call := OpCall(name, func, submesh), first, args, kwargs)
        if type(found) is not LocalCall:
            return _on_full_tensors(call, args, kwargs) if found is NotImplemented else found
        if len(submesh.local_calls) > _MOST_REMEMBERED:
            submesh.local_calls.clear()
        if not any(x is None for x in tensors) and not (found.is_view and tensors[1:]):
            submesh.local_calls[key] = found
    run, placement, is_view = found
    if is_view:
        return first.view_of(run(first.local), placement)
    return place_results(submesh, run(*[local_of(x) for x in tensors if x is not None]), placement)


def _signature(values: Iterable[Any], tensors: list[Tensor | None]) -> Hashable:
    """All that a rule may go by. `tensors` gets the tensors, and None for an unknown value."""
    key: list[Any] = []
    for value in values:
        if (kind := type(value)) is Placed:
            tensors.append(value)
            key.append(value.placement)
        elif kind is int:
            key.append(value)
        elif kind in (tuple, list, torch.Size):
            key += kind, _signature(value, tensors)
        elif kind is slice:
            key += kind, _signature((value.start, value.stop, value.step), tensors)
        elif kind in _SCALARS:
            # Unlike the values, their texts tell 1 from 1.0 and True, and 0.0 from -0.0.
            key.append(repr(value))
        elif isinstance(value, Tensor):
            tensors.append(value)
            key += kind, placement_of(value), value.requires_grad
        else:
            tensors.append(None)
            key.append(kind)
    return tuple(key)


def place_results(submesh: SubMesh, result: Any, placement: Placement) -> Any:
    if isinstance(result, Tensor):
        return place(submesh, result, placement)
    return tree_map_only(Tensor, lambda local: place(submesh, local, placement), result)


def place(submesh: SubMesh, local: Tensor, placement: Placement) -> Tensor:
    """The tensor of which this rank holds `local`. One that is not sharded at all is plain."""
    return wrap(submesh, local, placement) if placement.shards else local


def wrap(submesh: SubMesh, local: Tensor, placement: Placement) -> Placed:
    """Like `place`, but wrapped even if it is not sharded."""
    if not local.requires_grad:
        return Placed(local, placement, submesh)
    if not torch.is_grad_enabled():
        return Placed(local.detach(), placement, submesh)
    with without_overrides():
        placed: Placed = _wrap(local, (placement, submesh))
        placed._node = _grad_fn(placed)
    return placed


def placement_of(tensor: Tensor) -> Placement:
    return tensor.placement if isinstance(tensor, Placed) else Placement(tuple(tensor.shape))


def local_of(tensor: Tensor) -> Tensor:
    return tensor.local if isinstance(tensor, Placed) else tensor


def local_shard(submesh: SubMesh, tensor: Tensor, target: Placement, working: Axes = ()) -> Tensor:
    """This rank's elements of any tensor under `target`, for work that differs along `working`."""
    shared = _copied_along(target.shards, working) if working else ()
    if not shared and isinstance(tensor, Placed) and tensor.placement.shards == target.shards:
        return tensor.local
    return redistribute(submesh, local_of(tensor), placement_of(tensor), target, (), shared)


def stay_put(tensors: Iterable[Tensor], targets: Iterable[Placement], working: Axes = ()) -> bool:
    """Whether `local_shard` would move nothing, with gradients on or off."""
    return all(
        placement_of(tensor).shards == target.shards
        and not (
            _copied_along(target.shards, working)
            and (isinstance(tensor, Placed) or tensor.requires_grad)
        )
        for tensor, target in zip(tensors, targets, strict=True)
    )


@remembered
def _copied_along(shards: tuple[DimShard, ...], axes: Axes) -> Axes:
    return tuple(axis for axis in axes if all(shard.axis != axis for shard in shards))


def summed_to(
    submesh: SubMesh,
    local: Tensor,
    source: Placement,
    summed: Axes,
    target: Placement | None = None,
) -> Tensor:
    """The tensor of which the ranks along `summed` each hold a term."""
    target = target or source
    return place(submesh, redistribute(submesh, local, source, target, summed), target)


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, where: tuple[Placement, SubMesh]) -> Tensor:
        ctx.where = where
        ctx.set_materialize_grads(False)
        return Placed(local, *where)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        placement, submesh = ctx.where
        return None if gradient is None else local_shard(submesh, gradient, placement), None


_wrap = direct_apply(_Wrap)


class _Rewrap(torch.autograd.Function):
    """Hangs a wrapper off the history that its `local` has after a change in place."""

    @staticmethod
    def forward(ctx: Any, placed: Placed, local: Tensor) -> Tensor:
        ctx.where = placed.placement, placed.submesh
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(placed)
        return placed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None]:
        return None, _Wrap.backward(ctx, gradient)[0]


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placed: Placed) -> Tensor:
        ctx.where = placed.placement, placed.submesh
        return placed._local.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        placement, submesh = ctx.where
        return place(submesh, gradient, placement)


@dataclass
class _RedistributedView:
    """A copy under another placement, which the model takes for a view."""

    original: Tensor
    source: Placement
    copy: Tensor
    target: Placement
    version: int


@dataclass
class _Aliases:
    """The tensors that would share memory in one process."""

    submesh: SubMesh
    members: list[weakref.ref[Placed]]
    views: list[_RedistributedView] = field(default_factory=list)

    def announce_change(self) -> None:
        # A later view may be a copy of an earlier one's copy.
        changed = []
        for view in reversed(self.views):
            changed.append(view.copy._version != view.version)
            if changed[-1]:
                view.original.copy_(redistribute(self.submesh, view.copy, view.target, view.source))
        for view, is_current in zip(self.views, reversed(changed), strict=True):
            if not is_current:
                view.copy.copy_(redistribute(self.submesh, view.original, view.source, view.target))
            view.version = view.copy._version
        if not torch.is_grad_enabled():
            return
        with without_overrides():
            for member in (reference() for reference in self.members):
                if member is None or not member._local.requires_grad:
                    continue
                if member.grad_fn is member._node:
                    _Rewrap.apply(member, member._local)  # type: ignore[no-untyped-call]
                    member._node = member.grad_fn


def _on_full_tensors(call: OpCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run any operation as one process would, with whatever it changes or views."""

    def gather(tensor: Placed) -> Tensor:
        if tensor.placement.shards:
            call.submesh.report_gather(call.name, tensor.placement.shape)
        return _counting_changes(tensor.full_tensor())

    result, gathered = on_full_tensors(Placed, gather, call.func, args, kwargs)
    for tensor, full, is_changed in gathered:
        if tuple(full.shape) != tensor.placement.shape:
            raise IsotrainError(
                f"{call.name} changes the shape of a tensor that is split over ranks, in place. "
                f"Use {call.name.rstrip('_')} instead."
            )
        if is_changed:
            if full is not tensor.local:
                tensor.local.copy_(local_shard(call.submesh, full, tensor.placement))
            tensor.changed()
            result = tensor if result is full else result
        elif call.name != "cpu":
            result = _as_views(result, tensor, full)
    return result


def _as_views(result: Any, tensor: Placed, full: Tensor) -> Any:
    """Make the results that view a gathered copy into views of the tensor itself."""

    def is_view(output: Any) -> bool:
        if type(output) is not Tensor or output.layout != torch.strided or not full.numel():
            return False
        return output.untyped_storage().data_ptr() == full.untyped_storage().data_ptr()

    if not any(map(is_view, tree_leaves(result))):
        return result
    if tensor.placement.shards:
        tensor._track_view(full, placement_of(full))
    return tree_map_only(
        Tensor, lambda t: tensor.view_of(t, placement_of(t)) if is_view(t) else t, result
    )


def _counting_changes(tensor: Tensor) -> Tensor:
    """A tensor made in inference mode has no version, so take a copy that has."""
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        return tensor.clone()
