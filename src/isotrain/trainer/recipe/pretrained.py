"""transformers' models, for recipes."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch import nn

from isotrain.errors import InputError, suggest
from isotrain.extras import require
from isotrain.formats.hub import is_hub_name
from isotrain.trainer.data.text import NameOrFolder

_AUTO_CLASSES = {
    "causal_lm": "AutoModelForCausalLM",
    "masked_lm": "AutoModelForMaskedLM",
    "image_classification": "AutoModelForImageClassification",
}
# With any other of its arguments, peft may read the base model's weights to make the adapters.
_NEED_NO_WEIGHTS = """r lora_alpha lora_dropout target_modules exclude_modules use_rslora bias
    rank_pattern alpha_pattern layers_to_transform layers_pattern fan_in_fan_out task_type"""


def pretrained(
    name: NameOrFolder,
    task: Literal["causal_lm", "masked_lm", "image_classification"] = "causal_lm",
    classes: int | None = None,
    lora: dict[str, Any] | bool = False,
    quantize: Literal["nf4", "fp4"] | None = None,
    dtype: Literal["float32", "bfloat16"] = "float32",
) -> nn.Module:
    """A model from the Hub or a folder. On the meta device only its config is read.

    `classes` gives a classifier a new head. `lora` is true, or the arguments of peft's
    `LoraConfig`. Its frozen weights may have another `dtype`, and `quantize` keeps those of the
    linear layers in 4 bits, as in `pretrained("base", lora={"r": 16}, quantize="nf4")`.
    """
    if classes is not None and task != "image_classification":
        raise InputError("classes belongs to task=image_classification. Leave it out.")
    if lora is False and (quantize or dtype != "float32"):
        raise InputError(
            "quantize and dtype are for frozen weights. Give `lora`, or a `precision`."
        )
    transformers = require("transformers", "transformers", "A pretrained model")
    transformers.logging.disable_progress_bar()
    auto = getattr(transformers, _AUTO_CLASSES[task])
    head = {"num_labels": classes} if classes else {}
    options = {"dtype": getattr(torch, dtype), "trust_remote_code": False}
    four_bits = (
        {"quantization_config": _four_bits(transformers, quantize, dtype)} if quantize else {}
    )
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **head)
        if torch.get_default_device().type == "meta":
            model = auto.from_config(config, **options)
            with contextlib.suppress(OSError):  # Most models have none.
                model.generation_config = transformers.GenerationConfig.from_pretrained(name)
        else:
            mismatches = {"ignore_mismatched_sizes": bool(head)}
            model = auto.from_pretrained(
                name, config=config, use_kernels=False, **mismatches, **options, **four_bits
            )
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load {name!r} for {task}: {error}") from None
    if lora is not False:
        model = _with_lora(model, {} if lora is True else lora, task, has_new_head=bool(head))
    return cast(nn.Module, model)


def loads_by_shard(arguments: dict[str, Any]) -> bool:
    """Whether `pretrained` can build this model on the meta device, for `load_weights` to fill."""
    name, lora = arguments["name"], arguments.get("lora")
    if isinstance(lora, dict) and lora.keys() - _NEED_NO_WEIGHTS.split():
        return False
    is_changed = arguments.get("classes") or arguments.get("quantize")
    return not is_changed and (Path(name).is_dir() or is_hub_name(name))


def start_adapters(model: nn.Module) -> None:
    """Give the adapters of a model on the meta device their first values, as peft does."""
    layer: Any
    for layer in model.modules():
        if hasattr(type(layer), "reset_lora_parameters"):
            for name in layer.adapter_layer_names:
                getattr(layer, name).to_empty(device="cpu")
            layer.reset_lora_parameters("default", True)


def _four_bits(transformers: Any, kind: str, dtype: str) -> Any:
    require("bitsandbytes", "qlora", "A model in 4 bits")
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_use_double_quant=True,
    )


def _with_lora(model: Any, given: dict[str, Any], task: str, has_new_head: bool) -> Any:
    peft = require("peft", "lora", "LoRA")
    known = [field.name for field in dataclasses.fields(peft.LoraConfig)]
    for key in given.keys() - known:
        raise InputError(f"lora takes no {key!r}. {suggest(key, known)}")
    usual: dict[str, Any] = {"target_modules": "all-linear"}
    if task == "causal_lm":
        usual["task_type"] = "CAUSAL_LM"
    if has_new_head:
        heads = [name for name, child in model.named_children() if child is not model.base_model]
        usual |= {"modules_to_save": heads, "exclude_modules": heads}
    return peft.get_peft_model(model, peft.LoraConfig(**(usual | given)))
