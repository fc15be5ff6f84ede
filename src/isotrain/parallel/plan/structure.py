"""Families that the probe cannot look into, but that show in the shapes of a module's weights."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor, nn

from isotrain.parallel.plan.entries import ParamPlan, Units
from isotrain.parallel.plan.families import Family
from isotrain.parallel.plan.layers import expert_stacks

# Grouped matrix products want rows of a multiple of 16 bytes.
_ALIGNMENT = 8


def stock_families(model: nn.Module) -> Iterator[Family]:
    names = {id(weight): name for name, weight in model.named_parameters()}
    for module in model.modules():
        attends = isinstance(module, nn.MultiheadAttention)
        found = (
            _attention(module) if isinstance(module, nn.MultiheadAttention) else _experts(module)
        )
        if entries := {names[id(weight)]: entry for weight, entry in found}:
            yield Family(entries, attends)


def _attention(module: nn.MultiheadAttention) -> Iterator[tuple[Tensor, ParamPlan]]:
    if module.in_proj_weight is None or module.num_heads == 1:
        return
    heads = np.arange(module.embed_dim) // module.head_dim
    fused, single = (Units.of(module.num_heads, np.tile(heads, parts)) for parts in (3, 1))
    for weight in (module.in_proj_weight, module.in_proj_bias):
        if weight is not None:
            yield weight, ParamPlan(tuple(weight.shape), "column", 0, (fused,))
    out = module.out_proj.weight
    yield out, ParamPlan(tuple(out.shape), "row", 1, (single,))


def _experts(module: nn.Module) -> Iterator[tuple[Tensor, ParamPlan]]:
    """Stacks that widen, perhaps with a fused gate, and a last one that narrows again."""
    if not (stacks := expert_stacks(module)):
        return
    *ups, down = stacks
    for outputs, inputs in ((1, 2), (2, 1))[:: -1 if getattr(module, "is_transposed", 0) else 1]:
        width, hidden = down.size(outputs), down.size(inputs)
        if all(up.size(inputs) == width and up.size(outputs) % hidden == 0 for up in ups):
            break
    else:
        return
    unit = math.gcd(hidden, _ALIGNMENT)

    def entry(weight: Tensor, role: str, dim: int) -> tuple[Tensor, ParamPlan]:
        units = Units.of(hidden // unit, np.arange(weight.size(dim)) % hidden // unit)
        return weight, ParamPlan(tuple(weight.shape), role, dim, (units,), of_experts=True)

    yield from (entry(up, "column", outputs) for up in ups)
    yield entry(down, "row", inputs)
    widened = {up.size(outputs) for up in ups} - {width}
    for bias in module.parameters(recurse=False):
        if bias.ndim == 2 and len(bias) == len(down) and bias.size(1) in widened:
            yield entry(bias, "column", 1)
