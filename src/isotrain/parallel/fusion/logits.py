"""Logits that are not computed until something other than a cross-entropy reads them.

A model computes its logits in one place and its loss in another, and returns both. So the head
gives out a promise, which passes through reshaping and casts, lets `F.cross_entropy` run the fused
kernel, and turns into the plain tensor, in place, at any other use.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from isotrain import kernels
from isotrain.errors import IsotrainError
from isotrain.kernels.checks import recording_apart
from isotrain.kernels.cross_entropy import chunk_rows, has_kernel
from isotrain.kernels.dispatch import are_alike, autocast_dtype, kernel_for, needs_gradient
from isotrain.kernels.weights import fits_linear
from isotrain.sharding.wrapper import Function, Nesting, Wrapper, arguments_of, operation_name
from isotrain.torch_internals import (
    is_whole_pass,
    keeps_graph,
    running_node,
    saves_through_hooks,
    swap_contents,
    tree_leaves,
    tree_map_only,
    will_run,
    without_autocast,
    without_dispatch_modes,
    wrapper_like,
)

_RESHAPES = frozenset({"view", "reshape", "flatten", "contiguous"})
_CASTS = frozenset({"float", "double", "to"})


@kernel_for(kernels.linear)
def deferred_logits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """`F.linear`, put off if the result would be larger than the copy of the weight this takes."""
    dtype = autocast_dtype(x)
    if not needs_gradient(x, weight, bias) or not are_alike(x, weight, bias, dtype=dtype):
        return NotImplemented
    dtype = dtype or x.dtype
    if not fits_linear(x, weight, bias) or x.numel() // x.size(-1) <= chunk_rows(x.size(-1)):
        return NotImplemented
    if saves_through_hooks() or not has_kernel(x, len(weight), dtype):
        return NotImplemented
    # Copies, since the logits may be read after the next step, or after zero=3 frees the weight.
    head = _Head(weight.to(dtype, copy=True), None if bias is None else bias.to(dtype, copy=True))
    rows = x.to(dtype, copy=True, memory_format=torch.contiguous_format)
    form = torch.empty((*x.shape[:-1], len(weight)), dtype=dtype, device="meta")
    return head.promise(rows, form, None, lambda _: kernels.linear(rows, head.weight, head.bias))


@dataclass
class _Head:
    """One call of a head, and all the promises that have come of it, oldest first."""

    weight: Tensor
    bias: Tensor | None
    promises: list[weakref.ref[Logits]] = field(default_factory=list)
    has_fused_loss: bool = False
    # Until a fused loss's last backward pass: the logits computed since, and the hook on each.
    bypassed: list[tuple[Tensor, RemovableHandle]] | None = None

    def promise(
        self, rows: Tensor, form: Tensor, source: Logits | None, make: Callable[[Any], Tensor]
    ) -> Logits:
        logits: Logits = _Promise.apply(rows, self.weight, self.bias, form)  # type: ignore[no-untyped-call]
        logits.origin = _Origin(self, rows, form, source, make)
        self.promises.append(weakref.ref(logits))
        return logits

    def fulfil(self) -> None:
        """Compute all at once, so that views and copies are what they would have been."""
        waiting = [logits for promise in self.promises if (logits := promise()) is not None]
        self.promises = []
        with recording_apart():
            for logits in waiting:
                origin = vars(logits).pop("origin")
                value = origin.make(origin.source)
                vars(value).update(vars(logits))
                swap_contents(logits, value)
                vars(value)["fulfilled"] = logits
        if self.bypassed is not None:
            self.bypassed += [(x, x.register_hook(_refuse_partial_pass)) for x in waiting]  # type: ignore[no-untyped-call]

    def note_fused(self, loss: Tensor) -> None:
        """A hook that is put on the logits from now on would miss this loss's gradient."""
        self.has_fused_loss = True
        self.bypassed = bypassed = self.bypassed if self.bypassed is not None else []
        head = weakref.ref(self)

        def check(_: Any) -> None:
            if any(x.retains_grad or len(own.hooks_dict_ref() or ()) > 1 for x, own in bypassed):
                _refuse_gradient()
            if not keeps_graph():
                bypassed.clear()
                if (alive := head()) is not None:
                    alive.bypassed = None

        assert loss.grad_fn is not None
        loss.grad_fn.register_prehook(check)


@dataclass
class _Origin:
    """The logits are `make(source)`, and also the head's product with `rows`."""

    head: _Head
    rows: Tensor
    form: Tensor
    source: Logits | None
    make: Callable[[Any], Tensor]


def _refuse_gradient() -> None:
    raise IsotrainError(
        "The loss was computed without these logits, so they get no gradient from it. Ask for it "
        "before the loss is computed, or pass fuse=False to the Engine."
    )


@unserializable_hook  # type: ignore[untyped-decorator]
def _refuse_partial_pass(_: Tensor) -> None:
    """Such a pass may be for the gradient of these very logits."""
    node = running_node()
    earlier = [source for source, _ in node.next_functions if source] if node else []
    if not is_whole_pass() or not all(map(will_run, earlier)):
        _refuse_gradient()


class _Promise(torch.autograd.Function):
    """Its backward pass runs only if a custom autograd function took the promise as it was."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, form: Tensor) -> Any:
        ctx.save_for_backward(rows, weight)
        return wrapper_like(Logits, form, rows.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        flat = gradient.to(rows.dtype).reshape(-1, len(weight))
        of_bias = flat.sum(0) if ctx.needs_input_grad[2] else None
        return (flat @ weight).view(rows.shape), flat.T @ rows.flatten(0, -2), of_bias, None


class Logits(Wrapper):
    depth = Nesting.LAZY
    origin: _Origin
    # On the shell that is left of a promise, which autograd may still hold and hand out.
    fulfilled: Tensor | None = None

    def full_tensor(self) -> Tensor:
        if self.fulfilled is not None:
            return self.fulfilled
        self.origin.head.fulfil()
        return self

    @classmethod
    def handle(
        cls, name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        found = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Logits)]
        promises, result = [x for x in found if x.fulfilled is None], None
        if func is torch.autograd.grad and any(x.origin.head.has_fused_loss for x in promises):
            _refuse_gradient()
        if len(promises) == 1 and torch.is_grad_enabled() and not saves_through_hooks():
            if func is F.cross_entropy:
                result = promises[0]._cross_entropy(args, kwargs)
            elif args and args[0] is promises[0]:
                result = promises[0]._rearranged(name, func, args[1:], kwargs)
        if result is not None:
            return result
        args, kwargs = tree_map_only(Logits, Logits.full_tensor, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # Its name is that of the attribute `grad`, which a wrapper answers by itself.
        if func is torch.autograd.grad:
            return cls.handle("autograd", func, args, kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # Code that goes around Python, and below autograd, which has already taken the promise.
        def value(logits: Logits) -> Tensor:
            if logits.fulfilled is not None:
                return logits.fulfilled
            origin = logits.origin
            return F.linear(origin.rows, origin.head.weight, origin.head.bias).to(origin.form.dtype)

        if operation_name(func).endswith("_"):
            raise IsotrainError(
                f"{func} cannot change these logits. Pass fuse=False to the Engine."
            )
        args, kwargs = tree_map_only(Logits, value, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _rearranged(
        self, name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor | None:
        """Another promise, if the operation leaves each row of logits as it is."""
        origin, rows = self.origin, self.origin.rows
        given = tree_leaves((args, kwargs))
        if name == "getitem" and _takes_whole_rows(args[0], rows.ndim):
            rows = func(rows, *args)
        elif name in _CASTS and set(kwargs) <= {"dtype"} and set(map(type, given)) <= {torch.dtype}:
            pass
        elif name not in _RESHAPES or not set(map(type, given)) <= {int, torch.Size}:
            return None
        with without_dispatch_modes():
            form = func(origin.form, *args, **kwargs)
        if form is origin.form:
            return self
        widens = torch.promote_types(origin.form.dtype, form.dtype) == form.dtype
        if form.shape[-1:] != origin.form.shape[-1:] or form.ndim < 2 or not widens:
            return None
        if not form.is_floating_point() or not form.numel():
            return None
        rows = rows.reshape(*form.shape[:-1], -1)
        return origin.head.promise(rows, form, self, lambda source: func(source, *args, **kwargs))

    def _cross_entropy(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        given, origin = arguments_of(F.cross_entropy, args, kwargs), self.origin
        target, ignored, head = given["target"], given["ignore_index"], origin.head
        options = [given[key] for key in ("weight", "size_average", "reduce")]
        if given["input"] is not self or any(x is not None for x in options):
            return None
        if given["label_smoothing"] or given["reduction"] not in ("mean", "sum"):
            return None
        if origin.rows.ndim != 2 or target.dtype != torch.int64 or not kernels.can_fuse(target):
            return None
        dtype = origin.form.dtype if autocast_dtype(self) is None else torch.float32
        with without_autocast():
            total = kernels.linear_cross_entropy(
                origin.rows, head.weight, head.bias, target, ignored, dtype
            )
        head.note_fused(total)
        if given["reduction"] == "sum":
            return total
        # As in torch, the mean of nothing is NaN, and its gradient zero.
        count = (target != ignored).sum()
        return torch.where(count > 0, total / count.clamp(min=1), math.nan)


def _takes_whole_rows(index: Any, ndim: int) -> bool:
    """Whether an index only slices the leading dimensions, as `[..., :-1, :]` does."""
    entries = index if type(index) is tuple else (index,)
    if not all(entry is ... or _is_plain_slice(entry) for entry in entries) or not entries:
        return False
    reaches_last = len(entries) >= ndim or ... in entries
    return not reaches_last or entries[-1] == slice(None)


def _is_plain_slice(entry: Any) -> bool:
    ends = (entry.start, entry.stop, entry.step) if type(entry) is slice else [entry]
    return type(entry) is slice and all(end is None or type(end) is int for end in ends)
