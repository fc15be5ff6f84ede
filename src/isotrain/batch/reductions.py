"""The total and the count of each call that sums or averages over rows."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from isotrain.batch.rules import Call, rule_for
from isotrain.sharding.wrapper import Function, arguments_of, operation_name, python_signature


@dataclass
class Reduced:
    """The `result` of a call, as `start + (total / count) ** power` over a tensor of `shape`."""

    result: Tensor
    total: Callable[[], Tensor]
    count: Tensor | float | None
    shape: tuple[int, ...]
    power: float = 1
    start: Tensor | None = None


def reduce(func: Function, call: Call) -> Reduced:
    """Run a call whose rule says that it sums over the rows."""
    name, args, kwargs = operation_name(func), call.args, call.kwargs
    if inspect.isfunction(func) and "reduction" in python_signature(func).parameters:
        return _loss(func, call)
    if name.startswith("scatter_add"):
        start = args[0].clone()
        result = func(*args, **kwargs)
        return Reduced(result, lambda: result - start, None, args[2].shape, start=start)
    source = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor | list | tuple))
    source = source if isinstance(source, Tensor) else source[0]
    result = func(*args, **kwargs)
    if name in ("mean", "batch_mean"):
        return _as_mean(result, source.numel() // max(result.numel(), 1), source)
    if name == "nanmean":
        dims = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
        count = (~source.isnan()).sum(dims).view(result.shape)
        return Reduced(result, lambda: source.nansum(dims).view(result.shape), count, source.shape)
    if name.endswith("norm"):
        order = args[1] if len(args) > 1 else kwargs.get("p", kwargs.get("ord"))
        order = 2 if order in (None, "fro") else order
        return Reduced(result, lambda: _upcast(result) ** order, None, source.shape, 1 / order)
    return _as_sum(result, source)


def root(total: Tensor, power: float) -> Tensor:
    """A norm from its sum. As in torch, a norm of zero has a gradient of zero."""
    is_zero = total == 0
    return torch.where(is_zero, 0, torch.where(is_zero, 1, total) ** power)


def _upcast(tensor: Tensor) -> Tensor:
    """A copy that cannot overflow when it is multiplied by a count."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _as_sum(result: Tensor, source: Tensor) -> Reduced:
    return Reduced(result, result.clone, None, tuple(source.shape))


def _as_mean(result: Tensor, count: Tensor | int, source: Tensor) -> Reduced:
    def total() -> Tensor:
        # The mean of nothing is NaN, but its sum is zero, and still reaches the same weights.
        if isinstance(count, int) and count == 0:
            return (source.sum() * 0).expand(result.shape).clone()
        return _upcast(result) * count

    return Reduced(result, total, count, tuple(source.shape))


def _loss(func: Function, call: Call) -> Reduced:
    given, name = arguments_of(func, call.args, call.kwargs), operation_name(func)
    source = next(iter(given.values()))
    reduction = given["reduction"]
    if given.get("reduce") is not None or given.get("size_average") is not None:
        reduction = "sum" if given["size_average"] is False else "mean"
        given.update(reduce=None, size_average=None, reduction=reduction)
    target = given.get("target")
    labelled = "ignore_index" in given and target is not None and not target.is_floating_point()
    if labelled and reduction == "mean":
        # Summed first: with no labelled token here, the mean would be NaN.
        total = func(**{**given, "reduction": "sum"})
        count = _labelled_weight(given["target"], given["ignore_index"], given.get("weight"))
        return Reduced(total / count.to(total.dtype), lambda: total, count, source.shape)
    result = func(*call.args, **call.kwargs)
    if reduction == "sum":
        return _as_sum(result, source)
    if name in ("mse_loss", "l1_loss") and given.get("weight") is not None:
        return _as_mean(result, given["weight"].sum().detach(), source)
    if name == "ctc_loss":
        return _as_mean(result, source.size(1), source)
    if reduction == "batchmean":
        return _as_mean(result, len(source) if source.ndim else 1, source)
    return _as_mean(result, _averaged(func, call), source)


def _averaged(func: Function, call: Call) -> int:
    """How many values a loss averages, once its operands are broadcast."""
    signature = (rule := rule_for(func)) and rule(call)
    assert signature is not None
    labelled = (zip(labels, x.shape, strict=False) for x, labels in signature.operands)
    sizes = {label: size for pairs in labelled for label, size in pairs if size != 1}
    return math.prod(sizes.get(label, 1) for label in signature.summed)


def _labelled_weight(target: Tensor, ignored: int | None, weights: Tensor | None) -> Tensor:
    labelled = target != (-100 if ignored is None else ignored)
    if weights is None:
        return labelled.sum()
    return (weights.detach()[torch.where(labelled, target, 0)] * labelled).sum()
