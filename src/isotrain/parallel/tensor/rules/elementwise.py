"""Pointwise operations, casts and dropout, on local shards."""

from __future__ import annotations

import math
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from isotrain.errors import IsotrainError
from isotrain.parallel.tensor.placed import (
    Placed,
    local_of,
    local_shard,
    place_results,
    placement_of,
    stay_put,
)
from isotrain.parallel.tensor.placement import OpSharding, Placement, align, remembered
from isotrain.parallel.tensor.registry import LocalCall, OpCall, rule
from isotrain.runtime.lines import user_line

_TENSOR = object()


@rule("""pointwise clone gelu silu silu_ mish relu6 leaky_relu leaky_relu_ elu selu celu softplus
    softsign hardtanh hardswish hardsigmoid log_sigmoid tanhshrink masked_fill masked_fill_ rsub
    true_divide negative zero_ fill_ copy_ zeros_like ones_like empty_like full_like""")
def pointwise(call: OpCall, *args: Any, **kwargs: Any) -> Any:
    return _pointwise(call, args, kwargs, may_remember=True)


def _pointwise(call: OpCall, args: Any, kwargs: dict[str, Any], may_remember: bool = False) -> Any:
    if call.name == "where" and len(args) + len(kwargs) == 1:
        return NotImplemented
    if kwargs.get("device") is not None or kwargs.get("requires_grad"):
        return NotImplemented
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    in_place = call.name.endswith("_") or bool(kwargs.get("inplace"))
    written = tensors[0]
    if in_place and not isinstance(written, Placed):
        return NotImplemented
    alignment = _broadcast(tuple(map(placement_of, tensors)), in_place)
    func, count, names = call.func, len(args), tuple(kwargs)
    values = [_TENSOR if isinstance(x, Tensor) else x for x in (*args, *kwargs.values())]

    def run(*shards: Tensor) -> Any:
        found = iter(shards)
        filled = [next(found) if value is _TENSOR else value for value in values]
        return func(*filled[:count], **dict(zip(names, filled[count:], strict=True)))

    if may_remember and not in_place and stay_put(tensors, alignment.operands, alignment.axes):
        return LocalCall(func if len(tensors) == count and not names else run, alignment.result)
    pairs = zip(tensors, alignment.operands, strict=True)
    result = run(
        *[local_shard(call.submesh, tensor, target, alignment.axes) for tensor, target in pairs]
    )
    if in_place and isinstance(written, Placed):
        return written.changed()
    return place_results(call.submesh, result, alignment.result)


@remembered
def _broadcast(operands: tuple[Placement, ...], in_place: bool) -> OpSharding:
    labels = [range(-len(operand.shape), 0) for operand in operands]
    # Moving the smaller operands costs less.
    by_size = sorted(range(len(operands)), key=lambda index: -math.prod(operands[index].shape))
    return align(operands, labels, max(labels, key=len), [0] if in_place else by_size)


@rule("to type type_as _to_copy float double half bfloat16 long int bool cpu cuda")
def cast(call: OpCall, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    others = [arg.new_empty(0) if isinstance(arg, Placed) else arg for arg in args]
    if not isinstance(tensor, Placed):
        return call.func(tensor, *others, **kwargs) if args else NotImplemented
    if call.name == "cpu" and not call.submesh.in_step:
        return NotImplemented
    local = tensor.local
    result = call.func(local, *others, **kwargs)
    if not isinstance(result, Tensor):
        return result
    if result.device != local.device:
        return NotImplemented
    return tensor if result is local else tensor.with_local(result)


@rule("contiguous", unary=True)
def contiguous(call: OpCall, tensor: Placed, *args: Any, **kwargs: Any) -> LocalCall:
    return LocalCall(methodcaller("contiguous", *args, **kwargs), tensor.placement, is_view=True)


@rule("new new_empty new_zeros new_ones new_full new_tensor new_empty_strided")
def like_type(call: OpCall, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(value, Placed) for value in (*args, *kwargs.values())):
        return NotImplemented
    return call.func(local_of(tensor), *args, **kwargs)


@rule("untyped_storage data_ptr", unary=True)
def memory(call: OpCall, tensor: Placed) -> Any:
    if call.name == "data_ptr" and not tensor.is_cpu:
        # A custom kernel would take the shard's address with the full tensor's shape.
        raise IsotrainError(
            f"{user_line()} takes the address of a tensor that is split over ranks. Use the "
            "model's plain PyTorch implementation, or a layout without tp and cp."
        )
    return call.func(tensor.local)


@rule("dropout", unary=True)
def dropout(
    call: OpCall,
    tensor: Placed,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    train: bool = True,
) -> Tensor:
    if p == 0 or not (training and train):
        return tensor
    with call.submesh.own_random(tensor.placement.axes):
        result = torch.nn.functional.dropout(tensor.local, p, True, inplace)
    return tensor.changed() if inplace else tensor.with_local(result)


@rule("rand_like randn_like bernoulli bernoulli_ normal_ uniform_ exponential_", unary=True)
def random(call: OpCall, tensor: Placed, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("generator") is not None:
        return NotImplemented
    with call.submesh.own_random(tensor.placement.axes):
        return _pointwise(call, (tensor, *args), kwargs)
