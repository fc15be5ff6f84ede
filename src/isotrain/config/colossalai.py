"""Colossal-AI's `config.py` as isotrain settings."""

from __future__ import annotations

from difflib import get_close_matches
from pathlib import Path
from typing import Any

from isotrain.config import deepspeed
from isotrain.config.document import Keys, Node, OpenKeys
from isotrain.config.precision import Precision, fp16_with_scale
from isotrain.config.python_syntax import Assignments
from isotrain.config.settings import Config, Loop
from isotrain.layout import Layout

_SIZE = OpenKeys("size")
_GROWTH = "growth_factor backoff_factor growth_interval"
_SCALER = f"initial_scale min_scale max_scale hysteresis {_GROWTH}"
_KEYS = Keys(
    "gradient_accumulation clip_grad_norm NUM_MICRO_BATCHES",
    # Colossal-AI derives the data-parallel size, whatever `data` says.
    parallel=OpenKeys(pipeline=_SIZE, moe=_SIZE, tensor=OpenKeys("size mode depth")),
    fp16=OpenKeys("mode"),
    zero=Keys(
        """level static_loss_scale dynamic_loss_scale clip_grad cpu_offload
        gradient_accumulation_steps""",
        """overlap_comm reduce_scatter reduce_bucket_size contiguous_gradients allreduce_always_fp32
        postscale_gradients gradient_predivide_factor allgather_bucket_size round_robin_gradients
        ignore_unused_parameters fp16_master_weights_and_gradients offload_param_config aio_config
        prefetch_bucket_size max_live_parameters max_reuse_distance param_persistence_threshold
        sub_group_size verbose elastic_checkpoint""",
        dynamic_loss_args=Keys("init_scale scale_factor scale_window min_scale delayed_shift"),
        offload_optimizer_config=OpenKeys("device"),
        # Since 0.1.
        model_config=OpenKeys("tensor_placement_policy", offload_config=OpenKeys("device")),
        optimizer_config=Keys(
            f"cpu_offload {_SCALER}",
            "gpu_margin_mem_ratio keep_unsharded dp_process_group mp_process_group verbose",
        ),
    ),
)
_FP16_KEYS = {
    "TORCH": Keys(f"mode enabled init_scale {_GROWTH}"),
    "NAIVE": Keys(f"mode clip_grad {_SCALER}", "log_num_zeros_in_grad verbose"),
    "APEX": Keys(
        "mode enabled opt_level loss_scale min_loss_scale max_loss_scale",
        """cast_model_type patch_torch_functions keep_batchnorm_fp32 master_weights
        cast_model_outputs num_losses verbosity""",
    ),
}


def read(path: Path) -> Config:
    names = Assignments(path)
    root = Node({key: names.node(key) for key in _KEYS.valid if key != "fp16"}, path)
    fp16, zero = names.node("fp16"), root["zero"]
    listed = _KEYS.survey(root) + _own_constants(names, path)

    layout = _layout(root["parallel"], zero, root["NUM_MICRO_BATCHES"])
    if layout.pp == 1:
        listed += root.present("NUM_MICRO_BATCHES")
    mode = fp16["mode"].choice([*_FP16_KEYS, "NONE"]) or "NONE"
    listed += _FP16_KEYS.get(mode, _KEYS.sections["fp16"]).survey(fp16)
    if zero["level"].given:
        unused = "static_loss_scale" if zero["dynamic_loss_scale"].flag() else "dynamic_loss_args"
        listed += zero.present(unused, "model_config", "optimizer_config")
    if zero.entries() and mode != "NONE":
        raise fp16.error("Colossal-AI's zero has its own fp16 settings. Keep fp16 or zero.")

    accumulation = _one_of(root["gradient_accumulation"], zero["gradient_accumulation_steps"])
    clipping = _one_of(root["clip_grad_norm"], zero["clip_grad"], fp16["clip_grad"])
    return Config(
        layout=None if layout == Layout() else layout,
        precision=_zero_precision(zero) if zero.entries() else _amp_precision(fp16, mode),
        loop=Loop(
            gradient_accumulation_steps=accumulation.integer(),
            gradient_clipping=clipping.number() or None,
        ),
        without_effect=tuple(listed),
    )


def _own_constants(names: Assignments, path: Path) -> list[str]:
    """Scripts keep their own values in the file too, so only a near miss is an unknown key."""
    others = {n: line for n, line in names.lines.items() if n not in [*names.used, *_KEYS.valid]}
    for name, line in others.items():
        if not name.isupper() and (near := get_close_matches(name, _KEYS.valid, 1, 0.85)):
            raise Node(None, path, line, name).error(f"unknown key. Did you mean {near[0]!r}?")
    return list(others)


def _one_of(*nodes: Node) -> Node:
    given = [node for node in nodes if node.number()]
    if len({node.number() for node in given}) > 1:
        raise given[1].error(f"{given[0].name} gives another value. Keep one.")
    return (given or nodes)[0]


def _size(node: Node) -> int | None:
    return (node["size"] if isinstance(node.value, dict) else node).integer()


def _layout(parallel: Node, zero: Node, micro: Node) -> Layout:
    tensor, pp = parallel["tensor"], _size(parallel["pipeline"]) or 1
    values: dict[str, Any] = {
        "pp": pp,
        "micro": (micro.integer() or 1) if pp > 1 else 1,
        "ep": _size(parallel["moe"]) or 1,
    }
    size, mode = _size(tensor) or 1, None
    if isinstance(tensor.value, dict):
        mode = tensor["mode"].choice(["none", "1d", "2d", "2.5d", "3d", "sequence"])
    if mode == "sequence":
        values["cp"] = size
    elif size > 1:
        values |= {"tp": size, "tp_mode": "1d" if mode in (None, "none") else mode}
        values["depth"] = (tensor["depth"].integer() or 1) if mode else 1
    if zero["level"].given:
        device = zero["offload_optimizer_config"]["device"].choice(deepspeed.OFFLOAD) or "none"
        values["zero"] = zero["level"].integer(1, 3)
        values["offload"] = "cpu" if zero["cpu_offload"].flag() else deepspeed.OFFLOAD[device]
    elif zero.entries():
        if zero.entries().keys() - {"model_config", "optimizer_config"}:
            raise zero.error("level is missing. Add level=2 or level=3.")
        model = zero["model_config"]
        offloads = (
            model["tensor_placement_policy"].choice(["cuda", "cpu", "auto"]) in ("cpu", "auto")
            or model["offload_config"]["device"].is_word("cpu")
            or zero["optimizer_config"]["cpu_offload"].flag()
        )
        values |= {"zero": 3, "offload": "cpu" if offloads else "none"}
    with parallel.blamed():
        return Layout(**values)


def _zero_precision(zero: Node) -> Precision:
    """Colossal-AI's ZeRO always casts the model to fp16."""
    if not zero["level"].given:
        return _scaled(zero["optimizer_config"])
    dynamic = zero["dynamic_loss_args"]
    factor = dynamic["scale_factor"].number(positive=True)
    scale = {
        "initial_scale": dynamic["init_scale"].number() or 2.0**32,
        "growth_factor": factor,
        "backoff_factor": factor and 1 / factor,
        "growth_interval": dynamic["scale_window"].integer() or 1000,
        "hysteresis": dynamic["delayed_shift"].integer(),
        "min_scale": dynamic["min_scale"].number(),
    }
    static = None if zero["dynamic_loss_scale"].flag() else zero["static_loss_scale"].number() or 1
    with zero.blamed():
        return fp16_with_scale("half", scale, static)


def _amp_precision(fp16: Node, mode: str) -> Precision | None:
    dtype, weights = deepspeed.apex_level(fp16["opt_level"])
    if mode == "NONE" or dtype == "fp32" or fp16["enabled"].flag() is False:
        return Precision() if fp16.given else None
    if mode == "NAIVE":
        return _scaled(fp16)
    scale = {key: fp16[key].number() for key in _GROWTH.split()} | {
        "initial_scale": fp16["init_scale"].number(),
        "min_scale": fp16["min_loss_scale"].number(),
        "max_scale": fp16["max_loss_scale"].number(),
    }
    static = None if fp16["loss_scale"].is_word("dynamic") else fp16["loss_scale"].number()
    with fp16.blamed():
        return fp16_with_scale(weights, scale, static)


def _scaled(section: Node) -> Precision:
    """Half weights under Colossal-AI's own dynamic loss scale."""
    given = {key: value for key in _SCALER.split() if (value := section[key].number())}
    initial = min(2.0**32, given.get("max_scale", 2.0**32))
    defaults = {"initial_scale": initial, "growth_interval": 1000, "hysteresis": 2}
    with section.blamed():
        return fp16_with_scale("half", defaults | given)
