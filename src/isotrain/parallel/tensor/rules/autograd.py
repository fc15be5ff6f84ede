"""Autograd's own entry points, turned from the wrappers to the history that `local` carries."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isotrain.parallel.tensor.placed import (
    Placed,
    local_of,
    local_shard,
    place,
    placement_of,
)
from isotrain.parallel.tensor.registry import OpCall, rule
from isotrain.sharding.wrapper import full_tensor_of
from isotrain.torch_internals import without_subclasses


@rule("detach data", unary=True)
def detach(call: OpCall, tensor: Placed) -> Tensor:
    detached = tensor.view_of(call.func(tensor.local), tensor.placement)
    return detached if call.submesh.in_step else full_tensor_of(detached)


@rule("detach_", unary=True)
def detach_in_place(call: OpCall, tensor: Placed) -> Tensor:
    return tensor.forget_history()


@rule("set_data_")
def set_data(call: OpCall, tensor: Tensor, value: Tensor) -> Any:
    if not isinstance(tensor, Placed):
        return NotImplemented
    with torch.no_grad():
        tensor.local.data = local_shard(call.submesh, value, tensor.placement)
    return None


@rule("register_hook", unary=True)
def register_hook(call: OpCall, tensor: Placed, hook: Callable[[Tensor], Tensor | None]) -> Any:
    submesh, placement = call.submesh, tensor.placement

    def on_full(gradient: Tensor) -> Tensor:
        # Ranks see a full gradient, so that the hook may keep it, or use it on one rank alone.
        full = full_tensor_of(place(submesh, gradient, placement))
        replaced = hook(full)
        return local_shard(submesh, full if replaced is None else replaced, placement)

    if tensor.is_leaf:
        with without_subclasses():
            return call.func(tensor, hook)
    return tensor.local.register_hook(on_full)


@rule("retain_grad", unary=True)
def retain_grad(call: OpCall, tensor: Placed) -> None:
    reference = weakref.ref(tensor)

    def keep(gradient: Tensor) -> None:
        if (owner := reference()) is not None:
            earlier = vars(owner).get("retained", 0)
            owner.grad = vars(owner)["retained"] = gradient + earlier

    if not tensor.is_leaf:
        register_hook(call, tensor, keep)


@rule("backward")
def backward(call: OpCall, roots: Any, gradient: Any = None, **kwargs: Any) -> Any:
    roots, gradients = _local_roots(call, roots, kwargs.pop("grad_tensors", gradient))
    if kwargs.get("inputs") is not None:
        kwargs["inputs"] = [local_of(tensor) for tensor in _listed(kwargs["inputs"])]
    return torch.autograd.backward(roots, gradients, **kwargs)


@rule("autograd_grad")
def grad(call: OpCall, outputs: Any, inputs: Any, grad_outputs: Any = None, **kwargs: Any) -> Any:
    roots, gradients = _local_roots(call, outputs, grad_outputs)
    inputs = _listed(inputs)
    # A leaf wrapper is in the graph itself, and its gradient arrives wrapped.
    ends = [t if not isinstance(t, Placed) or t.is_leaf else t.local for t in inputs]
    with without_subclasses():
        results = call.func(roots, ends, gradients, **kwargs)
    return tuple(
        result if result is None or end is tensor else tensor.with_local(result)
        for tensor, end, result in zip(inputs, ends, results, strict=True)
    )


def _local_roots(call: OpCall, roots: Any, gradients: Any) -> tuple[list[Tensor], list[Any]]:
    roots = _listed(roots)
    gradients = [None] * len(roots) if gradients is None else _listed(gradients)
    pairs = [
        (full_tensor_of(root), None)
        if gradient is None
        else (local_of(root), local_shard(call.submesh, gradient, placement_of(root)))
        for root, gradient in zip(roots, gradients, strict=True)
    ]
    return [root for root, _ in pairs], [gradient for _, gradient in pairs]


def _listed(tensors: Tensor | Sequence[Any]) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)
