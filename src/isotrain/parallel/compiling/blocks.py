"""Compile block by block, so that one graph serves all blocks that are alike."""

import importlib.util
import shutil
from typing import Any

import torch
from torch import nn

from isotrain import environment
from isotrain.errors import WarnOnce
from isotrain.parallel.attributes import is_cache
from isotrain.parallel.compiling.products import compiler_options
from isotrain.parallel.expert import find_experts
from isotrain.parallel.intercept import Forward, intercept
from isotrain.runtime.mesh import Mesh


def can_compile(device: torch.device, warn: WarnOnce) -> bool:
    """Whether compiling can work here. If not, say why."""
    obstacle = None
    if device.type != "cpu":
        if importlib.util.find_spec("triton") is None:
            obstacle = "Triton is not installed"
    elif shutil.which(environment.variable("CXX") or "g++") is None:
        obstacle = "There is no C++ compiler (install g++, or set CXX)"
    if obstacle is not None:
        warn("compile", f"{obstacle}, so the model runs uncompiled, with the same numbers.")
    return obstacle is None


def compile_forward(module: nn.Module, mesh: Mesh, fuses: bool) -> Forward:
    forward, layout = module.forward, mesh.layout
    compiled: Forward
    if layout.tp * layout.cp > 1 or layout.schedule == "zero-bubble":
        from isotrain.parallel.compiling.segments import InSegments

        compiled = InSegments(module.forward)
        # Segments are compiled for fixed shapes, and each step gives an expert other tokens.
        for experts in find_experts(module).values():
            intercept(experts, torch.compiler.disable(_call))
    else:
        options = compiler_options() if fuses and mesh.device.type == "cpu" else None
        compiled = torch.compile(module.forward, options=options)

    def run(*args: Any, **kwargs: Any) -> Any:
        # Each layer and length of transformers' cache would use up one of torch's few graphs.
        has_cache = any(map(is_cache, (*args, *kwargs.values())))
        return (forward if has_cache else compiled)(*args, **kwargs)

    return run


def _call(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)
