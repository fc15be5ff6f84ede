"""The models that `isotrain plan` can be asked about."""

from __future__ import annotations

import inspect
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from isotrain import models, pytree
from isotrain.config.syntax import read_text
from isotrain.errors import InputError, suggest
from isotrain.extras import require
from isotrain.formats import hub
from isotrain.planner.sample import Sample

# The ends of transformers' class names, and the class that builds a model to train for each.
_TASKS = {
    "ForMaskedLM": "AutoModelForMaskedLM",
    "ForImageClassification": "AutoModelForImageClassification",
    "ForSequenceClassification": "AutoModelForSequenceClassification",
}
_MOST_LAYERS = 4096
_LONGEST_DEFAULT = 2048


@dataclass(frozen=True)
class ModelSource:
    """A zoo preset, a folder with a `config.json`, a Hub name, or `file.py:function`."""

    text: str

    def build(self) -> nn.Module:
        """The model, with random weights, on the default device."""
        return self._made()[0]

    def weightless(self, rows: int, length: int | None) -> tuple[nn.Module, Sample]:
        with torch.device("meta"):
            model, batch = self._made()
        if batch is None:
            batch = _guess_batch(model, length)
        elif length is not None:
            raise InputError(f"{self.text} returns its own batch, so leave --seq out.")
        sample = Sample.of(pytree.map_tensors(_with_values, batch), rows)
        if length is not None and sample.tokens is None:
            raise InputError(f"{self.text} takes images, so leave --seq out.")
        return model, sample

    def _made(self) -> tuple[nn.Module, Any]:
        text, path = self.text, Path(self.text).expanduser()
        file, _, function = text.rpartition(":")
        if file.endswith(".py"):
            return _from_function(file, function)
        if text.endswith(".py"):
            raise InputError(f"Name the function that makes the model: {text}:FUNCTION.")
        if text in models.PRESETS:
            return models.build(text), None
        if path.exists():
            return _from_config(path / "config.json" if path.is_dir() else path), None
        if hub.is_hub_name(text):
            return _from_config(hub.download_side_files(text) / "config.json"), None
        raise InputError(
            f"{text!r} is not a preset, a folder, a Hub name (owner/name) or file.py:function. "
            + suggest(text, models.PRESETS)
        )


def _from_function(file: str, name: str) -> tuple[nn.Module, Any]:
    from isotrain.trainer.recipe.registry import load_module

    try:
        with torch.device("cpu"):
            module = load_module(file, Path.cwd())
        if not callable(function := getattr(module, name, None)):
            own = [key for key, value in vars(module).items() if inspect.isfunction(value)]
            raise InputError(f"{file} has no function {name!r}. {suggest(name, own)}")
        made = function()
    except InputError:
        raise
    except Exception as error:  # The user's code may fail in any way.
        raise InputError(f"{file}:{name} fails with {type(error).__name__}: {error}") from None
    model, batch = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise InputError(
            f"{file}:{name} returned a {type(model).__name__}. Return a model, or (model, batch)."
        )
    return model, batch


def _from_config(path: Path) -> nn.Module:
    """Only classes that transformers itself has are used: a repository's code is never run."""
    try:
        values = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(values, dict) or not isinstance(kind := values.pop("model_type", 0), str):
        raise InputError(f"{path} has no model_type, so it is not a transformers config.")
    depths = [n for key, n in values.items() if "layer" in key and type(n) is int]
    if max(depths, default=0) > _MOST_LAYERS:
        raise InputError(f"{path} has {max(depths)} layers, and the limit is {_MOST_LAYERS}.")
    transformers = require("transformers", "transformers", str(path))
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{path}: transformers does not know the model_type {kind!r}. Upgrade it, or build the "
            "model in a function and name that as file.py:function."
        )
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(values)
        named = next(iter(config.architectures or ()), "")
        usual = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
        auto = next((auto for end, auto in _TASKS.items() if named.endswith(end)), usual)
        model: nn.Module = getattr(transformers, auto).from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )
    except Exception as error:  # A wrong value may fail in any way.
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"transformers cannot build a model from {path}: {reason}") from None
    return model


def _guess_batch(model: nn.Module, length: int | None) -> Any:
    config, name = getattr(model, "config", None), type(model).__name__
    if type(model).__module__.startswith(models.__name__):
        return models.example_batch(model, 1, length)
    label = torch.zeros(1, dtype=torch.int64)
    if getattr(model, "main_input_name", None) == "pixel_values":
        side = getattr(config, "image_size", 224)
        sides = side if isinstance(side, list | tuple) else (side, side)
        image = torch.zeros(1, getattr(config, "num_channels", 3), *sides)
        return {"pixel_values": image, "labels": label}
    if not any(isinstance(module, nn.Embedding) for module in model.modules()):
        raise InputError(
            f"Cannot guess the input of a {name}. Have the function return (model, batch)."
        )
    context = getattr(config, "max_position_embeddings", None)
    if length is None and context is None:
        raise InputError(f"Give the tokens in a row with --seq: {name} does not state its context.")
    tokens = torch.ones(1, length or min(context or 0, _LONGEST_DEFAULT), dtype=torch.int64)
    if config is None:
        return tokens, tokens
    return {"input_ids": tokens, "labels": label if name.endswith("Classification") else tokens}


def _with_values(tensor: Tensor) -> Tensor:
    return torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu") if tensor.is_meta else tensor
