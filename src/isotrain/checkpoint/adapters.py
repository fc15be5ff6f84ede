"""peft models: a base model's weights under longer names, and adapters that are saved alone."""

import functools
import json
import re
import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from isotrain.checkpoint.pretrained import is_diffusers
from isotrain.checkpoint.provenance import dry_run
from isotrain.formats.huggingface import ADAPTER_CONFIG, LORA_CONFIG

_WRAPPING = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def has_adapters(module: nn.Module) -> bool:
    return _is_wrapped(module) or getattr(module, "_hf_peft_config_loaded", False)


def base_model(module: Any) -> nn.Module:
    base: nn.Module = module.get_base_model() if _is_wrapped(module) else module
    return base


def adapter_sources(module: Any, tensors: Mapping[str, Tensor], **options: Any) -> list[str]:
    """The names of the tensors that the adapters' files are made from."""
    saves = (functools.partial(as_stored, module, name, **options) for name in module.peft_config)
    found = [dry_run(save, tensors) for save in saves]
    return sorted({name for saved in found for _, names, _ in saved.values() for name in names})


def adapter_names(module: Any, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For the active adapter, each name in the model -> its name in the adapter's file."""
    saved = dry_run(functools.partial(as_stored, module, active(module)), tensors).items()
    return {names[0]: stored for stored, (_, names, computed) in saved if not computed}


def active(module: Any) -> str:
    names = module.active_adapters if _is_wrapped(module) else module.active_adapters()
    return names if isinstance(names, str) else str(names[0])


def as_stored(
    module: Any, adapter: str, tensors: dict[str, Tensor], **options: Any
) -> dict[str, Tensor]:
    """An adapter's tensors as its file has them."""
    prefix = "" if _is_wrapped(module) or is_diffusers(module) else "base_model.model."
    chosen = sys.modules["peft"].get_peft_model_state_dict(module, tensors, adapter, **options)
    return {prefix + name: tensor for name, tensor in chosen.items()}


def config_files(module: Any) -> dict[str, str]:
    """The active adapter's config, with what the library's own save adds to it."""
    config = module.peft_config[active(module)].to_dict()
    if _is_wrapped(module):
        base = module.get_base_model()
        name = config["base_model_name_or_path"] or vars(base).get("name_or_path") or None
        config |= {"inference_mode": True, "base_model_name_or_path": name}
        if config["task_type"] is None:
            origin = {"base_model_class": type(base).__name__}
            config["auto_mapping"] = origin | {"parent_library": type(base).__module__}
    text = json.dumps(config, indent=2, sort_keys=True, default=sorted)
    return {LORA_CONFIG if is_diffusers(module) else ADAPTER_CONFIG: text}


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
