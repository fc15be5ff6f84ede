"""Taking weights out of a run. The main process can do it alone, unless they are sharded."""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass
from types import MethodType
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from isotrain import checkpoint, pytree
from isotrain.accelerate.arguments import Location
from isotrain.accelerate.operations import whole
from isotrain.accelerate.state import current_mesh, shared
from isotrain.checkpoint.own_saves import is_whole, showing
from isotrain.engine import Engine
from isotrain.layout import Layout
from isotrain.parallel.data.parameter import ShardedParameter
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.wrapper import Wrapper
from isotrain.torch_internals import uncompiled, without_modes


def get_state_dict(engine: Engine, model: nn.Module) -> dict[str, Any]:
    """A collective, with the result on the main process, only where the weights are sharded."""
    if is_whole(model):
        return model.state_dict()
    return _half_weights(uncompiled(model)) or engine.get_state_dict(model)


def _half_weights(module: nn.Module) -> dict[str, Any] | None:
    """Below zero=3, each process has these whole, and DeepSpeed's scripts save them from one."""
    state = module.state_dict(keep_vars=True)
    masters = [value for value in state.values() if isinstance(value, ShardedParameter)]
    if not masters or any(p.record.is_model_sharded or p.record.bucket.transient for p in masters):
        return None
    with without_modes():
        if any(p.record.bucket.is_stale for p in masters):
            current_mesh().rollcall.meet("reading weights that have changed since the last step")
        held = {id(value): value for value in state.values() if isinstance(value, Tensor)}
        held |= {id(p): p.provider.unsharded_param(p.record) for p in masters}
        copies = {key: value.detach().to("cpu", copy=True) for key, value in held.items()}
    return {name: copies.get(id(value), value) for name, value in state.items()}


def save(
    obj: Any, f: Any, save_on_each_node: bool = False, safe_serialization: bool = False
) -> None:
    """`torch.save` on the main process. If `obj` has sharded tensors, all must call it."""
    obj, job = _with_whole_tensors(obj), current_mesh().job
    if (job.local_rank if save_on_each_node else job.rank) == 0:
        if safe_serialization:
            safetensors.torch.save_file(obj, f, metadata={"format": "pt"})
        else:
            torch.save(obj, f)


def extract_model_from_parallel(
    model: nn.Module,
    keep_fp32_wrapper: bool = True,
    keep_torch_compile: bool = True,
    recursive: bool = False,
) -> nn.Module:
    """A prepared model has no wrapper at any depth, so only `torch.compile`'s can come off."""
    if not keep_fp32_wrapper and shared.warn and shared.mixed_precision not in (None, "no"):
        shared.warn(
            "keep_fp32_wrapper",
            f"keep_fp32_wrapper=False has no effect: the model still computes in "
            f"{shared.mixed_precision} and returns float32. For a plain model, load "
            "get_state_dict(model) into a new one.",
        )
    return model if keep_torch_compile else uncompiled(model)


def is_compiled_module(module: nn.Module) -> bool:
    """Whether this is what `torch.compile` made of a module."""
    return uncompiled(module) is not module


def _with_whole_tensors(value: Any) -> Any:
    sharded = any(isinstance(leaf, Wrapper) for leaf in pytree.leaves(value))
    return pytree.map_tensors(whole, value) if sharded else value


def save_model(engine: Engine, model: nn.Module, folder: Location, max_shard_bytes: int) -> None:
    mesh, state = engine.mesh, _Weights(uncompiled(model))
    if is_whole(model):
        if not engine.is_main_process:
            return
        job = copy.copy(mesh.job)
        job.size, job.watchdog = 1, None
        mesh = Mesh(job, Layout(dp=1))
    with without_modes():
        checkpoint.save_model(state, mesh, folder, max_shard_bytes)


def save_half_weights_alone(model: nn.Module) -> None:
    """Where `get_state_dict` needs no other process, neither does `save_pretrained`."""
    module = uncompiled(model)
    if is_whole(module) or (gathering := vars(module).get("save_pretrained")) is None:
        return

    @functools.wraps(inner := gathering.__func__)
    def alone(module: nn.Module, *args: Any, **options: Any) -> Any:
        half = _half_weights(module) if options.get("state_dict") is None else None
        with showing(module, half or {}):
            return inner(module, *args, **options)

    vars(module)["save_pretrained"] = MethodType(alone, module)


@dataclass(frozen=True)
class _Weights:
    module: nn.Module

    def tensors(self) -> dict[str, Tensor]:
        return self.module.state_dict(keep_vars=True)

    def loaded(self) -> None:
        """Nothing depends on these weights."""
