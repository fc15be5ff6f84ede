"""A copy of the model on the meta device, in its precision, and a list of its weights."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.config import Precision
from isotrain.errors import WarnOnce
from isotrain.layout import Layout
from isotrain.parallel.blocks import find_blocks
from isotrain.parallel.expert import find_experts
from isotrain.parallel.fusion import fuse
from isotrain.parallel.intercept import intercept
from isotrain.parallel.plan import Plan, infer_plan
from isotrain.planner.fake import FakeTensor
from isotrain.planner.recorder import FakeMesh, Recorder
from isotrain.planner.sample import Sample, undisturbed
from isotrain.precision.policy import Policy
from isotrain.sharding.wrapper import Wrapper
from isotrain.torch_internals import own_buffers, own_modules, own_parameters

_LARGEST_REAL_BUFFER = 1 << 20


@dataclass(frozen=True)
class Weight:
    name: str
    # The first block that holds it, or "".
    block: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    compute_dtype: torch.dtype
    trainable: bool
    of_experts: bool
    # The dtype in which zero=3 may gather it, if that is not `compute_dtype`.
    rounded_to: torch.dtype | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class MetaModel:
    loss: Callable[[nn.Module, Any], Tensor]

    def __init__(
        self,
        model: nn.Module,
        sample: Sample,
        precision: Precision,
        on_gpu: bool,
        plan: Mapping[str, str] | None,
    ) -> None:
        self.sample, self.precision, self.on_gpu = sample, precision, on_gpu
        self.model: nn.Module = _twin(model, {})
        self.blocks, self.experts = find_blocks(self.model), find_experts(self.model)
        self.kinds = {name: _kind(block) for name, block in self.blocks.items()}
        self.known_shapes: dict[Hashable, Any] = {}
        self._original, self._overrides = model, plan
        fuse(self.model)
        self._list_weights(*self._apply_precision())

    @functools.cached_property
    def plan(self) -> Plan:
        with undisturbed():
            return infer_plan(self._original, self._overrides)

    def weight_of(self, parameter: Tensor) -> Weight:
        return self._by_parameter[id(parameter)]

    def _apply_precision(self) -> tuple[dict[int, torch.dtype], dict[int, torch.dtype]]:
        """fp8 keeps bf16 tensors between its products, so it is traced as bf16."""
        precision = self.precision
        if precision.dtype == "fp8":
            precision = dataclasses.replace(precision, dtype="bf16")
        # zero=3 turns off autocast's cache, which holds nothing that autograd does not.
        mesh = FakeMesh(Layout(dp=1, zero=3), Recorder())
        with warnings.catch_warnings(action="ignore"):
            policy = Policy(precision, mesh, WarnOnce())
            low_precision = policy.adapt(self.model)
        if policy.is_mixed:
            intercept(self.model, policy.run_model)
        return low_precision, policy.rounded(self.model) if precision is self.precision else {}

    def _list_weights(
        self, low_precision: dict[int, torch.dtype], rounded: dict[int, torch.dtype]
    ) -> None:
        owners = {id(p): n for n, b in reversed(self.blocks.items()) for p in b.parameters()}
        stacks = {id(p) for m in self.experts.values() for p in m.parameters(recurse=False)}
        self._by_parameter = {}
        for name, p in self.model.named_parameters():
            self._by_parameter[id(p)] = Weight(
                name,
                owners.get(id(p), ""),
                tuple(p.shape),
                p.dtype,
                low_precision.get(id(p), p.dtype),
                p.requires_grad,
                id(p) in stacks,
                rounded.get(id(p)),
            )
        self.weights = {weight.name: weight for weight in self._by_parameter.values()}
        every_name = self.model.named_parameters(remove_duplicate=False)
        self.first_names = {name: self.weight_of(p).name for name, p in every_name}


def _kind(block: nn.Module) -> Hashable:
    named = block.named_parameters()
    return hash((type(block), *((name, p.shape, p.dtype, p.requires_grad) for name, p in named)))


def _twin(module: nn.Module, made: dict[int, Any]) -> Any:
    """A copy in training mode, without hooks or weights. The module may be a prepared one."""

    def weightless(p: Tensor) -> Tensor:
        return nn.Parameter(torch.empty(p.shape, dtype=p.dtype, device="meta"), p.requires_grad)

    def on_host(buffer: Tensor) -> Tensor:
        if buffer.numel() > _LARGEST_REAL_BUFFER:
            return FakeTensor.of(tuple(buffer.shape), buffer.dtype)
        if buffer.is_meta or isinstance(buffer, Wrapper):
            return torch.zeros(buffer.shape, dtype=buffer.dtype, device="cpu")
        return buffer.detach().to("cpu", copy=True)

    if id(module) in made:
        return made[id(module)]
    twin = made[id(module)] = object.__new__(type(module))
    vars(twin).update(
        {
            key: copy.copy(value) if isinstance(value, list | dict | set) else value
            for key, value in vars(module).items()
            if key not in ("forward", "_compiled_call_impl")
        }
        | vars(nn.Module())
    )
    for table, replace in ((own_parameters, weightless), (own_buffers, on_host)):
        for name, tensor in table(module).items():
            if tensor is not None and id(tensor) not in made:
                made[id(tensor)] = replace(tensor)
            table(twin)[name] = None if tensor is None else made[id(tensor)]
    for name, child in own_modules(module).items():
        own_modules(twin)[name] = None if child is None else _twin(child, made)
    return twin
