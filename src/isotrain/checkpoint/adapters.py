"""peft models: a base model's weights under longer names, and adapters that are saved alone."""

import re
import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from isotrain.checkpoint.provenance import dry_run

_WRAPPING = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def has_adapters(module: nn.Module) -> bool:
    return _is_wrapped(module) or getattr(module, "_hf_peft_config_loaded", False)


def base_model(module: Any) -> nn.Module:
    base: nn.Module = module.get_base_model() if _is_wrapped(module) else module
    return base


def adapter_sources(module: Any, tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of the tensors that the adapters' files are made from."""
    found = [_dry_save(module, adapter, tensors) for adapter in module.peft_config]
    return sorted({name for saved in found for _, names, _ in saved.values() for name in names})


def adapter_names(module: Any, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For the active adapter, each name in the model -> its name in `adapter_model.safetensors`."""
    active = module.active_adapters if _is_wrapped(module) else module.active_adapters()
    prefix = "" if _is_wrapped(module) else "base_model.model."
    saved = _dry_save(module, active[0], tensors).items()
    return {names[0]: prefix + stored for stored, (_, names, computed) in saved if not computed}


def base_names(module: Any, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For the base model's tensors, each name in the model -> the name that it had before peft."""
    base = base_model(module)
    path = next(name for name, child in module.named_modules() if child is base)
    prefix = f"{path}." if path else ""
    adapters = set(module.peft_config)
    names = {n: _WRAPPING.sub("", n.removeprefix(prefix)) for n in tensors if n.startswith(prefix)}
    return {name: plain for name, plain in names.items() if adapters.isdisjoint(plain.split("."))}


def _is_wrapped(module: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(module, peft.PeftModel)


def _dry_save(
    module: nn.Module, adapter: str, tensors: Mapping[str, Tensor]
) -> dict[str, tuple[Tensor, tuple[str, ...], bool]]:
    select = sys.modules["peft"].get_peft_model_state_dict
    return dry_run(lambda given: select(module, given, adapter), tensors)
