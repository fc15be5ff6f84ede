"""Forward passes that call a kernel where they can, and the layer's own forward elsewhere."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from isotrain import kernels
from isotrain.kernels.checks import recording_apart
from isotrain.kernels.dispatch import autocast_dtype, is_tiny
from isotrain.nn.replacement import Replacement
from isotrain.parallel.fusion.logits import deferred_logits
from isotrain.parallel.fusion.probe import FusionProbe, InputKind, settings
from isotrain.parallel.fusion.recognition import Kernel, recogniser_for
from isotrain.precision.casts import HALVES
from isotrain.torch_internals import own_parameters, without_dispatch_modes

_CPU = torch.device("cpu")


def fuse(model: nn.Module, leave: Iterable[nn.Module] = ()) -> None:
    """Give a model's layers their kernels, before anything else wraps them."""
    left, head = {module for part in leave for module in part.modules()}, _find_head(model)
    known: dict[Hashable, Kernel | None] = {}
    for module in (module for module in model.modules() if module not in left):
        # None for a forward that is not a method, since something else has replaced it.
        forward = getattr(module.forward, "__func__", None)
        if forward is not type(module).forward:
            continue
        if forward is nn.Linear.forward:
            _Fused(module, _head if module is head else _linear)
        elif forward is nn.Embedding.forward:
            _Fused(module, _embedding)
        elif forward is nn.RMSNorm.forward:
            _Fused(module, _rms_norm)
        elif recogniser_for(module) is not None:
            _Fused(module, _Recognised(known))


def _find_head(model: nn.Module) -> nn.Module | None:
    """The last layer that scores a vocabulary. A wrong guess costs one copy of its weight."""
    sizes = {m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)}
    layers = (m for m in reversed(list(model.modules())) if isinstance(m, nn.Linear))
    return next((m for m in layers if m.in_features < m.out_features in sizes), None)


class _Fused(Replacement):
    def __init__(self, module: nn.Module, kernel: Kernel) -> None:
        super().__init__(module, "fused")
        self._kernel = kernel
        self._is_tiny = all(is_tiny(p.numel()) for p in module.parameters())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = None
        if len(args) == 1 and not kwargs and isinstance(x := args[0], Tensor) and self._gains(x):
            result = self._kernel(self.__self__, x)
        return self.__wrapped__(*args, **kwargs) if result is None else result

    def _gains(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling():
            return False
        return not (
            self._is_tiny and type(x) is Tensor and is_tiny(x.numel())
        ) and kernels.can_fuse(x)


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return kernels.linear(x, layer.weight, layer.bias)


def _head(layer: nn.Linear, x: Tensor) -> Tensor:
    return deferred_logits(x, layer.weight, layer.bias)


def _embedding(layer: nn.Embedding, indexes: Tensor) -> Tensor | None:
    if layer.max_norm is not None or layer.scale_grad_by_freq or layer.sparse:
        return None
    return kernels.embedding(indexes, layer.weight, layer.padding_idx)


def _rms_norm(layer: nn.RMSNorm, x: Tensor) -> Tensor | None:
    if layer.eps is None or not layer.elementwise_affine or len(layer.normalized_shape) != 1:
        return None
    return kernels.rms_norm(x, layer.weight, layer.eps)


class _Recognised:
    """Probes a module when it is first called, and again if its settings or its inputs change.

    `known` is shared, so that alike layers are probed once.
    """

    def __init__(self, known: dict[Hashable, Kernel | None]) -> None:
        self._known = known
        # A module that counts its calls has new settings each time.
        self._probes_left = 16

    def __call__(self, module: nn.Module, x: Tensor) -> Tensor | None:
        dtype, device = x.dtype, x.device
        on_gpu = device.type not in ("cpu", "meta")
        # In half precision a kernel rounds at other points than the module. Only a GPU repays that.
        suits = dtype in (torch.float32, torch.float64) or (on_gpu and dtype in HALVES)
        if not suits or x.is_nested or x.ndim < 2:
            return None
        form = InputKind(x.ndim, x.size(-1), dtype, device if on_gpu else _CPU)
        if on_gpu:
            weights = ((k, p.dtype) for k, p in own_parameters(module).items() if p is not None)
            form = form._replace(autocast=autocast_dtype(x), weights=tuple(weights))
        if (key := (form, settings(module))) not in self._known:
            if not self._probes_left or (recognise := recogniser_for(module)) is None:
                return None
            self._probes_left -= 1
            with recording_apart(), without_dispatch_modes():
                self._known[key] = recognise(module, FusionProbe(module, form))
        kernel = self._known[key]
        return None if kernel is None else kernel(module, x)
