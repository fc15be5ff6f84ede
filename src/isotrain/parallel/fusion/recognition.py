"""The hand-written layers that have a kernel: norms, GELUs and gated MLPs."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from isotrain import kernels
from isotrain.nn.replacement import Replacement
from isotrain.parallel.fusion.probe import CASTS, FusionProbe, is_activation
from isotrain.torch_internals import has_call_hooks, own_modules, own_parameters

# Computes a module's output, or gives None for an input that is left to the module.
Kernel = Callable[[Any, Tensor], Tensor | None]
Recogniser = Callable[[nn.Module, FusionProbe], Kernel | None]


def recogniser_for(module: nn.Module) -> Recogniser | None:
    """What to try on a module, going by its name and its members. Only a probe decides."""
    name, layers = type(module).__name__.lower(), own_modules(module).values()
    weights = {key: p.ndim for key, p in own_parameters(module).items() if p is not None}
    if type(module).__module__.startswith("torch.nn.") or None in layers:
        return None
    if "norm" in name and not layers and weights in ({"weight": 1}, {"weight": 1, "bias": 1}):
        return _norm
    if "gelu" in name and not layers and not weights:
        return _gelu
    return _gated if not weights and len(_projections(module)) == 3 and len(layers) <= 4 else None


def _norm(module: nn.Module, probe: FusionProbe) -> Kernel | None:
    members = {k: probe.vector() for k, p in own_parameters(module).items() if p is not None}
    for eps in (
        v for key, v in vars(module).items() if "eps" in key and type(v) is float and v > 0
    ):
        # Only the smallest inputs show where the epsilon is added.
        scales = (1, math.sqrt(eps))
        for function in (_rms_norm, _layer_norm) if "bias" not in members else (_layer_norm,):
            formula = functools.partial(function, eps=eps)
            if probe.agrees(functools.partial(formula, **members), scales, members, CASTS):
                norm = probe.on_device(formula)
                return None if norm is None else functools.partial(_normalise, norm)
    return None


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return kernels.rms_norm(x, weight, eps)


def _layer_norm(x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def _normalise(norm: Callable[..., Tensor], module: Any, x: Tensor) -> Tensor | None:
    weights = {k: getattr(module, k) for k, p in own_parameters(module).items() if p is not None}
    # On a GPU, the norm casts its operands.
    fits = all(
        w.shape == x.shape[-1:] and (w.dtype == x.dtype or not x.is_cpu) for w in weights.values()
    )
    suits = fits and x.is_contiguous() and kernels.can_fuse(*weights.values())
    return norm(x, **weights) if suits else None


def _gelu(module: nn.Module, probe: FusionProbe) -> Kernel | None:
    forms = (functools.partial(F.gelu, approximate=form) for form in ("none", "tanh"))
    gelu = next((form for form in forms if probe.agrees(form, (1, 4), {}, CASTS)), None)
    kernel = None if gelu is None else probe.on_device(gelu)
    return None if kernel is None else lambda _, x: kernel(x)


def _projections(module: nn.Module) -> list[str]:
    layers = own_modules(module).items()
    return [name for name, layer in layers if not is_activation(layer)]


class _StandIn:
    """A projection, which is only ever called. It notes when."""

    def __init__(self, name: str, probe: FusionProbe, calls: list[str]) -> None:
        self._name, self._calls = name, calls
        self._weight, self._bias = probe.vector(), probe.vector()

    def __call__(self, x: Tensor) -> Tensor:
        self._calls.append(self._name)
        return x * self._weight + self._bias


def _gated(module: nn.Module, probe: FusionProbe) -> Kernel | None:
    names = _projections(module)
    others = [name for name in own_modules(module) if name not in names]
    for order in itertools.permutations(names):
        calls: list[str] = []
        members = {name: _StandIn(name, probe, calls) for name in names}
        gate, up, down = (members[name] for name in order)
        formula = functools.partial(_swiglu, gate, up, down)
        # The order of the calls matters where projections draw random numbers, as LoRA's do.
        if probe.agrees(formula, (1,), members) and calls == [*order, *order]:
            return functools.partial(_through_gate, order, others)
    return None


def _swiglu(gate: Any, up: Any, down: Any, x: Tensor) -> Any:
    return down(F.silu(gate(x)) * up(x))


def _through_gate(order: tuple[str, ...], skipped: list[str], module: Any, x: Tensor) -> Any:
    layers = own_modules(module)
    if any(has_call_hooks(layers[name]) for name in skipped):
        return None
    gate, up, down = (layers[name] for name in order)
    overwrite = _keeps_no_output(gate) and _keeps_no_output(up)
    return down(kernels.swiglu(gate(x), up(x), overwrite))


def _keeps_no_output(layer: nn.Module) -> bool:
    """Whether this is a plain linear layer, whose result only its caller sees."""
    own = layer.forward.__wrapped__ if isinstance(layer.forward, Replacement) else None
    return getattr(own, "__func__", None) is nn.Linear.forward and not has_call_hooks(layer)
