"""Accelerate's questions about the machine: `is_wandb_available` and its like."""

import functools
import importlib.util
import re
from collections.abc import Callable
from typing import Any

import torch

from isotrain import environment
from isotrain.accelerate.unsupported import refusal
from isotrain.errors import InputError

# isotrain trains on none of these, so a script must not take its branch for them.
_NEVER = """hpu mlu mps musa neuron npu sdaa xpu xccl torch_xla sagemaker megatron_lm lomo
    transformer_engine transformer_engine_mxfp8"""
_PACKAGES = {
    **dict.fromkeys(("bnb", "4bit_bnb", "8bit_bnb", "bitsandbytes_multi_backend"), "bitsandbytes"),
    "fp8": "torchao",
}
_ANSWERS: dict[str, Callable[[], bool]] = {
    "cuda": torch.cuda.is_available,
    "rocm": lambda: torch.version.hip is not None and torch.cuda.is_available(),
    "bf16": lambda: not torch.cuda.is_available() or torch.cuda.is_bf16_supported(),
    # These are built in.
    **dict.fromkeys(("fp16", "deepspeed", "torchdata_stateful_dataloader"), lambda: True),
    **dict.fromkeys(_NEVER.split(), lambda: False),
}


def probe_or_refusal(name: str) -> Any:
    """A module's `__getattr__`."""
    match = re.fullmatch(r"is_(\w+)_available", name)
    return functools.partial(_is_available, match[1]) if match else refusal(name)


def _is_available(what: str, *_: Any, **__: Any) -> bool:
    if what in _ANSWERS:
        return _ANSWERS[what]()
    return importlib.util.find_spec(_PACKAGES.get(what, what)) is not None


def get_torch_accelerator_backend(check_available: bool = True) -> tuple[str | None, Any]:
    """`("cuda", torch.cuda)`, or without a GPU `(None, None)`."""
    has_gpu = torch.cuda.is_available() if check_available else torch.backends.cuda.is_built()
    return ("cuda", torch.cuda) if has_gpu else (None, None)


def parse_flag_from_env(key: str, default: bool = False) -> bool:
    """Whether the environment variable `key` says yes, as in `parse_flag_from_env("DEBUG")`."""
    word = (environment.variable(key) or str(default)).lower()
    if word not in ("y", "yes", "t", "true", "on", "1", "n", "no", "f", "false", "off", "0"):
        raise InputError(f"{key}={word} is not valid. Use 1 or 0.")
    return word in ("y", "yes", "t", "true", "on", "1")
