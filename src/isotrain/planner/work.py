"""The FLOPs, memory traffic and collectives of some of a step, independent of the hardware."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isotrain.torch_internals import tree_leaves

_FORMATS = {torch.float64: "fp64", torch.float16: "fp16", torch.bfloat16: "bf16"}
# Where a product's left matrix stands among the arguments. The right one follows it.
_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1}
_ALLOCATIONS = ("empty", "new_empty", "_unsafe_view", "lift_fresh")
# These read only the rows that they return.
_LOOKUPS = ("embedding", "index", "index_select", "gather", "nll_loss_forward")


class Message(NamedTuple):
    """A collective along some axes of the mesh, and the bytes that one rank sends in it."""

    group: str
    axes: tuple[str, ...]
    kind: str
    sent: int


class Operation(NamedTuple):
    """One operator's needs. `kind` is "product", "attention", or the operator's own name."""

    kind: str
    format: str
    flops: int
    elements: int
    moved: int


@dataclass(eq=False)
class Work:
    operations: Counter[Operation] = field(default_factory=Counter)
    messages: Counter[Message] = field(default_factory=Counter)
    # Operators that the host dispatches, views included.
    dispatches: int = 0
    # Calls from Python, and those among them that go through tensor parallelism's rules.
    calls: int = 0
    split_calls: int = 0
    # Bytes of routing counts that every data rank tells every other.
    shared_counts: int = 0

    @property
    def flops(self) -> int:
        return sum(operation.flops * count for operation, count in self.operations.items())


def describe(name: str, args: Sequence[Any], result: Any) -> Operation | None:
    """The needs of an operator that is not a view, or None if it computes nothing."""
    inputs, outputs = (
        [x for x in tree_leaves(nest) if isinstance(x, Tensor)] for nest in (args, result)
    )
    if not outputs or name.startswith(_ALLOCATIONS):
        return None
    if name in _LOOKUPS:
        inputs = outputs
    elif name.endswith("_like") or name.startswith("new_"):
        inputs = []
    moved = sum(_distinct_elements(x) * x.itemsize for x in (*inputs, *outputs))
    first = inputs[0] if inputs else outputs[0]
    kind, flops = _arithmetic(name, args, outputs[0])
    elements = max(first.numel(), outputs[0].numel())
    return Operation(kind, _FORMATS.get(first.dtype, "fp32"), flops, elements, moved)


def _arithmetic(name: str, args: Sequence[Any], output: Tensor) -> tuple[str, int]:
    if name in _PRODUCTS:
        left, right = args[_PRODUCTS[name] :][:2]
        return "product", 2 * left.numel() * right.size(-1)
    if name == "convolution":
        slid = args[0] if args[6] else output
        return "product", 2 * slid.numel() * math.prod(args[1].shape[1:])
    if name == "convolution_backward":
        slid = args[1] if args[7] else args[0]
        return "product", 2 * slid.numel() * math.prod(args[2].shape[1:]) * sum(args[10][:2])
    if name.startswith("_scaled_dot_product"):
        backward = name.endswith("backward")
        query, key = args[backward:][:2]
        causal = any(argument is True for argument in args)
        # Two products forward. Backward has four, and makes the scores again.
        flops = (10 if backward else 4) * query.numel() * key.size(-2)
        return "causal attention" if causal else "attention", flops // (1 + causal)
    return name.rstrip("_") + " tanh" * any(arg == "tanh" for arg in args if type(arg) is str), 0


def _distinct_elements(tensor: Tensor) -> int:
    return math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
