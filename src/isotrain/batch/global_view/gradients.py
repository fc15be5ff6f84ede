"""Wherever the script can see a gradient, it gets the reference's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.batch.global_view.propagation import GlobalPropagator
from isotrain.batch.mode import Args, Kwargs, Route, RowMode
from isotrain.batch.states import RowState, Shard, state_of, with_state_of
from isotrain.errors import IsotrainError
from isotrain.pytree import replaced_in, tensors_in
from isotrain.runtime.lines import user_site
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.wrapper import Function, full_tensor_of
from isotrain.torch_internals import without_modes

_PENDING = "_isotrain_gradient"


@dataclass
class _Pending(RowState):
    """What this rank has yet to add to a leaf's `.grad`. The ranks add it up when that is read."""

    gradient: Tensor | None = None


class _OnGradient(torch.autograd.Function):
    """The identity, with `change` applied to the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        with without_modes():
            return ctx.change(gradient), None


class Gradients:
    def __init__(
        self, mesh: Mesh, propagator: GlobalPropagator, mode: RowMode, differentiate: Route
    ) -> None:
        self._mesh, self._propagator, self._rows = mesh, propagator, propagator.rows
        self._mode, self._differentiate = mode, differentiate
        self.in_hook = False
        # By identity, each leaf that is no prepared weight, and its gradient before this pass.
        self._leaves: dict[int, tuple[Tensor, Tensor | None]] = {}

    def _complete(self, part: Tensor) -> Tensor:
        """A replicated tensor's gradient, from this rank's part of it."""
        return self._rows.all_reduce(full_tensor_of(part), "a gradient")

    def _part(self, complete: Tensor) -> Tensor:
        return complete / self._mesh.data.size

    def _shown(self, x: Tensor, gradient: Tensor) -> Tensor:
        """Autograd's gradient for `x`, as the script should see it."""
        return with_state_of(x, gradient) if _is_shard(x) else self._complete(gradient)

    def _for(self, x: Tensor, gradient: Tensor) -> Tensor:
        """A gradient that the script gave for `x`, as autograd needs it on this rank."""
        shard, given = state_of(x), state_of(gradient)
        if type(given) is Shard and not (type(shard) is Shard and _are_alike(shard, given)):
            gradient, given = self._propagator.gathered(gradient, "a gradient"), None
        if type(shard) is not Shard:
            return self._part(gradient)
        own = gradient if type(given) is Shard else self._rows.cut(gradient, shard, x)
        return own * 0 if shard.batch.dummy else own

    def attribute(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """Reads `x.grad`, or with a second argument assigns it."""
        x, pending = args[0], args[0].__dict__.pop(_PENDING, None)
        if args[1:] or func.__name__ == "__delete__":
            if _is_shard(x) and args[1:] and args[1] is not None:
                return func(x, self._for(x, args[1]))
            return func(x, *map(self._whole, args[1:]))
        if isinstance(pending, _Pending):
            self._refuse_in_pipeline()
            if (new := pending.gradient) is not None:
                new = new if _is_shard(x) else self._complete(new)
                x.grad = new if x.grad is None else x.grad + new
        if (gradient := func(x)) is None:
            return None
        if _is_shard(x):
            return with_state_of(x, gradient)
        return gradient if x.is_leaf else self._complete(gradient)

    def _refuse_in_pipeline(self) -> None:
        if self._mesh.layout.pp > 1:
            raise IsotrainError(
                f"{user_site()} asks for the gradient of a tensor that is no prepared weight, "
                "which cannot cross pipeline stages. Prepare its optimizer, or leave pp out."
            )

    def _whole(self, x: Any) -> Any:
        return self._rows.gather(x, "grad") if isinstance(x, Tensor) and _is_shard(x) else x

    def register_hook(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        x, hook = args
        if isinstance(x, nn.Parameter):
            return func(x, hook)
        self._refuse_in_pipeline()
        # Not the tensor, which its own hook would keep alive.
        like = with_state_of(x, torch.empty((), device=x.device).expand(x.shape))

        def with_whole(gradient: Tensor | None) -> Tensor | None:
            if gradient is None:
                return hook(gradient)  # type: ignore[no-any-return]
            with without_modes():
                shown = self._shown(like, gradient)
            try:
                with self._mode.alone():
                    self.in_hook = True
                    changed = hook(shown)
            finally:
                self.in_hook = False
            with without_modes():
                return None if changed is None else self._for(like, changed)

        return func(x, with_whole)

    def grad(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """`torch.autograd.grad`."""
        outputs, inputs = (tensors_in([arg]) for arg in args[:2])
        given = kwargs.get("grad_outputs")
        listed = given if isinstance(given, list | tuple) else [given] * len(outputs)
        if not all(map(_is_shard, (*outputs, *inputs))):
            self._rows.require_whole_batch("torch.autograd.grad")
        starts = [
            self._for(x, torch.ones_like(x) if start is None else start)
            for x, start in zip(outputs, listed, strict=True)
        ]
        results = self._differentiate(func, (outputs, inputs), {**kwargs, "grad_outputs": starts})
        with torch.set_grad_enabled(bool(kwargs.get("create_graph"))):
            pairs = zip(inputs, results, strict=True)
            return tuple(None if g is None else self._shown(x, g) for x, g in pairs)

    def custom_function(self, apply: Function, args: Args, kwargs: Kwargs) -> Any:
        """Nothing is known of its backward pass, so it gets whole tensors and whole gradients."""

        # Stages without the loss pass zeros back, of which the function could make anything.
        reached: list[Any] = [self._mesh.coordinates()["pp"] == self._mesh.layout.pp - 1]

        def complete(part: Tensor) -> Tensor:
            gradient = self._complete(part)
            reached[0] = reached[0] or gradient.any()
            return gradient

        def part(gradient: Tensor) -> Tensor:
            own = self._part(gradient)
            return own if reached[0] is True else own.where(torch.as_tensor(reached[0]), 0)

        def run(*args: Any, **kwargs: Any) -> Any:
            if self._mesh.data.size == 1 or not torch.is_grad_enabled():
                return apply(*args, **kwargs)
            inputs = [_on_gradient(x, part) if isinstance(x, Tensor) else x for x in args]
            return replaced_in(apply(*inputs, **kwargs), lambda x: _on_gradient(x, complete))

        return self._propagator.follow(apply, args, kwargs, run, lambda _: None)

    def set_aside(self, leaf: Tensor) -> None:
        """Called before a backward pass, for each of its leaves that is no prepared weight."""
        if leaf.numel() and id(leaf) not in self._leaves:
            self._leaves[id(leaf)], leaf.grad = (leaf, leaf.grad), None

    @contextmanager
    def collecting_leaves(self, scale: Tensor | float | None) -> Iterator[None]:
        """Around the backward passes of one batch, whose loss was multiplied by `scale`."""
        try:
            yield
        finally:
            with without_modes():
                while self._leaves:
                    leaf, earlier = self._leaves.popitem()[1]
                    pending = vars(leaf).setdefault(_PENDING, _Pending())
                    if (new := leaf.grad) is not None:
                        new = new if scale is None else new / scale
                        old = pending.gradient
                        pending.gradient = new if old is None else old + new
                    leaf.grad = earlier


def _is_shard(x: Tensor) -> bool:
    return type(state_of(x)) is Shard


def _are_alike(a: Shard, b: Shard) -> bool:
    same_rows = a.batch.total == b.batch.total and a.mask is b.mask
    return same_rows and (a.dim, a.segments) == (b.dim, b.segments)


def _on_gradient(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    return _OnGradient.apply(x, change) if x.requires_grad else x  # type: ignore[no-untyped-call]
