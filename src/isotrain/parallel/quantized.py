"""bitsandbytes' 4-bit layers, as in QLoRA: frozen bytes, with their scales beside the parameter."""

import json
import re
import sys
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.errors import IsotrainError
from isotrain.layout import Layout
from isotrain.parallel.data.store import from_first_rank
from isotrain.runtime.mesh import Mesh

_PACKED = ".weight.quant_state.bitsandbytes__"
_MADE_ANEW = re.compile(r"(^|\.)weight\.(nested_quant_map$|quant_state\.bitsandbytes__)")


def _layers(model: nn.Module, bits: int = 4) -> dict[str, Any]:
    bnb = sys.modules.get("bitsandbytes")
    names = ("Linear4bit", "Embedding4bit") if bits == 4 else ("Linear8bitLt", "Embedding8bit")
    kinds = tuple(getattr(bnb.nn, name) for name in names) if bnb else ()
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}


def check_quantized(model: nn.Module, layout: Layout) -> None:
    for bits, remedy in ((4, "zero=3 shards such layers"), (8, "for zero=3, use 4 bits")):
        is_refused = layout.auto or layout.model_ranks > 1 or (bits == 8 and layout.zero == 3)
        if is_refused and (name := next(iter(_layers(model, bits)), None)) is not None:
            raise IsotrainError(
                f"{name!r} is one of bitsandbytes' {bits}-bit layers, which the layout '{layout}' "
                f"cannot take. Name a layout without tp, cp and pp; {remedy}."
            )


def place_quantized(model: nn.Module, mesh: Mesh) -> None:
    """Quantise what is not yet, and give every rank the first one's scales."""
    check_quantized(model, mesh.layout)
    for layer in _layers(model).values():
        state = layer.to(mesh.device).weight.quant_state
        # To evaluate, it would rearrange and round its weights for good, and then pass no gradient.
        layer.support_avx512bf16_for_cpu = False
        for scales in [
            state.absmax,
            *((state.offset, state.state2.absmax) if state.nested else ()),
        ]:
            scales.copy_(from_first_rank(scales, mesh))


class QuantizedState:
    """Two entries of such a layer's `state_dict` are made anew each time, so nothing could load
    into them. This holds on to them, and passes on what is loaded."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = _layers(model)
        self._held: dict[str, Tensor] = {}

    def lasting(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        for name in filter(_MADE_ANEW.search, tensors) if self._layers else ():
            if name not in self._held or not torch.equal(self._held[name], tensors[name]):
                self._held[name] = tensors[name]
        return tensors | self._held

    def loaded(self) -> None:
        for name, tensor in self._held.items():
            layer, is_packed, _ = f".{name}".partition(_PACKED)
            if is_packed and (state := self._layers[layer[1:]].weight.quant_state).nested:
                state.offset.fill_(json.loads(bytes(tensor.tolist()))["nested_offset"])
