"""Accelerate's YAML, with its FSDP, DeepSpeed, Megatron-LM and parallelism sections."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from isotrain.config import deepspeed, syntax
from isotrain.config.document import Keys, Node, OpenKeys
from isotrain.config.native import read_gpu_ids
from isotrain.config.precision import Precision
from isotrain.config.settings import Config, Launch, Loop
from isotrain.layout import Layout

_TYPES = ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP", "DEEPSPEED", "MEGATRON_LM", "TP")
_OTHER_DEVICES = ("NPU", "MLU", "SDAA", "MUSA", "XPU", "HPU", "NEURON")
_SECTION_OF = {
    "FSDP": "fsdp_config",
    "DEEPSPEED": "deepspeed_config",
    "MEGATRON_LM": "megatron_lm_config",
    "TP": "tp_config",
}
# In the order of FSDP's numbers, 1 to 5.
ZERO_OF = {
    "FULL_SHARD": 3,
    "SHARD_GRAD_OP": 2,
    "NO_SHARD": 0,
    "HYBRID_SHARD": 3,
    "HYBRID_SHARD_ZERO2": 2,
}


def _prefixed(prefix: str, read: str, inert: str = "") -> Keys:
    """Accelerate takes the keys of most sections with and without the section's prefix."""
    both = (" ".join(f"{prefix}{key} {key}" for key in keys.split()) for keys in (read, inert))
    section = OpenKeys(*both)
    section.prefix = prefix
    return section


KEYS = Keys(
    """compute_environment distributed_type mixed_precision fp16 use_cpu num_processes num_machines
    machine_rank gpu_ids main_process_ip main_process_port dynamo_backend""",
    """debug rdzv_backend same_network main_training_function enable_cpu_affinity downcast_bf16
    tpu_name tpu_zone tpu_use_cluster tpu_use_sudo tpu_vm tpu_env command_file commands
    fp8_config ipex_config mpirun_config""",
    fsdp_config=_prefixed(
        "fsdp_",
        "version sharding_strategy reshard_after_forward offload_params activation_checkpointing",
        """auto_wrap_policy transformer_layer_cls_to_wrap min_num_params backward_prefetch
        backward_prefetch_policy forward_prefetch state_dict_type use_orig_params ignored_modules
        cpu_ram_efficient_loading sync_module_states activation_checkpointing_offload""",
    ),
    deepspeed_config=OpenKeys(
        """deepspeed_config_file zero_stage gradient_accumulation_steps gradient_clipping
        offload_optimizer_device""",
    ),
    megatron_lm_config=_prefixed(
        "megatron_lm_",
        """tp_degree pp_degree num_micro_batches sequence_parallelism recompute_activations
        recompute_granularity use_distributed_optimizer gradient_clipping optimizer_cpu_offload
        expert_model_parallel_size context_parallel_size""",
        "expert_tensor_parallel_size",
    ),
    parallelism_config=_prefixed(
        "parallelism_config_", "dp_replicate_size dp_shard_size tp_size cp_size sp_size"
    ),
    dynamo_config=_prefixed("dynamo_", "backend"),
    tp_config=OpenKeys("tp_size"),
)


def read(root: Node) -> Config:
    kind = _distributed_type(root)
    listed = KEYS.survey(root)
    for other, section in _SECTION_OF.items():
        if other != kind and root[section].entries():
            listed = [name for name in listed if not name.startswith(section)] + [section]

    launch = _launch(root)
    if kind == "NO":  # Accelerate starts one process, whatever the count says.
        listed += root.present("num_processes") if (launch.processes or 1) > 1 else []
        launch = dataclasses.replace(launch, processes=1)

    dtype = _dtype(root)
    config = Config(precision=Precision(dtype) if dtype else None)
    if kind == "FSDP":
        layout = fsdp_layout(root["fsdp_config"], launch.hosts or 1)
        config = dataclasses.replace(config, layout=layout)
    elif kind == "DEEPSPEED":
        config = read_deepspeed(root["deepspeed_config"], dtype, None, deepspeed.USUAL_CLIPPING)
    elif kind == "MEGATRON_LM":
        config = _megatron(root["megatron_lm_config"], dtype)
    elif kind == "TP":  # Accelerate 1.5 wrote this.
        layout = Layout(tp=root["tp_config"]["tp_size"].integer() or 1)
        config = dataclasses.replace(config, layout=layout)

    backend = _get(root["dynamo_config"], "dynamo_", "backend")
    backend = backend if backend.given else root["dynamo_backend"]
    compiles = backend.given and not backend.is_word("no", "false")
    if compiles and not backend.is_word("inductor"):
        listed.append(f"{backend.name} (compile uses torch's default backend)")
    return dataclasses.replace(
        config,
        layout=with_parallelism(config.layout, root["parallelism_config"]),
        compile=compiles,
        cpu=bool(root["use_cpu"].flag()) or kind == "MULTI_CPU",
        launch=launch,
        without_effect=(*listed, *config.without_effect),
    )


def _get(section: Node, prefix: str, key: str) -> Node:
    short, full = section[key], section[prefix + key]
    if short.given and full.given:
        raise short.error(f"already given as {prefix}{key} on line {full.line}. Keep one.")
    return short if short.given else full


def _distributed_type(root: Node) -> str | None:
    place = root["compute_environment"]
    if place.choice(["LOCAL_MACHINE", "AMAZON_SAGEMAKER"]) == "AMAZON_SAGEMAKER":
        raise place.error(
            "isotrain does not start SageMaker jobs. Use LOCAL_MACHINE inside the job."
        )
    node = root["distributed_type"]
    if node.is_word("xla", "tpu", *(f"multi_{name.lower()}" for name in _OTHER_DEVICES)):
        name = "TPU (XLA)" if node.is_word("xla", "tpu") else node.text()
        raise node.error(f"{name} is not supported: isotrain runs on CPUs and CUDA GPUs.")
    if node.given:
        # A YAML 1.1 tool that rewrites the file turns NO into false.
        return "NO" if node.is_word("false") else node.choice(_TYPES)
    return next((kind for kind, section in _SECTION_OF.items() if root[section].entries()), None)


def _dtype(root: Node) -> str | None:
    node = root["mixed_precision"]
    if node.is_word("no", "none", "false"):
        return "fp32"
    named = node.choice(["no", "fp32", "bf16", "fp16", "fp8"])
    return named or ("fp16" if root["fp16"].flag() else None)


def _launch(root: Node) -> Launch:
    count = root["num_processes"]
    return Launch(
        processes=None if count.is_word("-1") else count.integer(),
        hosts=hosts if (hosts := root["num_machines"].integer()) != 1 else None,
        host_rank=root["machine_rank"].integer(0) if hosts not in (None, 1) else None,
        main_address=root["main_process_ip"].text(),
        main_port=root["main_process_port"].integer(0, 65535),
        gpu_ids=read_gpu_ids(root["gpu_ids"]),
    )


def fsdp_layout(section: Node, hosts: int) -> Layout:
    def get(key: str) -> Node:
        return _get(section, "fsdp_", key)

    # FSDP 1 names a strategy, under either key. FSDP 2 has a flag.
    named, reshard = get("sharding_strategy"), get("reshard_after_forward")
    if get("version").integer(1, 2) == 2 and reshard.given:
        named = reshard
    node = named if named.given else reshard
    if (node.text() or "").isdecimal():
        strategy = list(ZERO_OF)[(node.integer(1, 5) or 1) - 1]
    elif node is reshard and "shard" not in (node.text() or "").lower():
        strategy = "SHARD_GRAD_OP" if node.flag() is False else "FULL_SHARD"
    else:
        strategy = node.choice(ZERO_OF) or "FULL_SHARD"
    return Layout(
        zero=ZERO_OF[strategy],
        replicas=hosts if strategy.startswith("HYBRID") else 1,
        offload="cpu" if get("offload_params").flag() else "none",
        recompute="full" if get("activation_checkpointing").flag() else "none",
    )


def read_deepspeed(
    section: Node, dtype: str | None, own: Node | None = None, usual_clipping: float | None = None
) -> Config:
    """Accelerate's few DeepSpeed keys, with DeepSpeed's `own` settings or the file they name."""

    def get(key: str) -> Node:
        node = section[key]
        return dataclasses.replace(node, value=None) if node.is_word("auto") else node

    file, stage = section["deepspeed_config_file"], get("zero_stage").integer(0, 3)
    if own is None and (name := file.text()) and not file.is_word("none"):
        places = [Path(name).expanduser().absolute(), section.file.parent / name]
        if not (path := next((place for place in places if place.is_file()), None)):
            raise file.error(f"there is no file {' or '.join(dict.fromkeys(map(str, places)))}.")
        own = syntax.parse(path)
    if stage is None and (own is None or _leaves_stage_open(own)):
        stage = 2
    clipping, device = get("gradient_clipping"), get("offload_optimizer_device")
    given = deepspeed.Given(
        dtype=dtype,
        zero=stage,
        offload=deepspeed.OFFLOAD.get(device.choice(deepspeed.OFFLOAD) or ""),
        accumulation=get("gradient_accumulation_steps").integer(),
        clipping=0.0 if clipping.is_word("none") else clipping.number(),
    )
    return deepspeed.read(own or Node(None, section.file, section.line), given, usual_clipping)


def _leaves_stage_open(own: Node) -> bool:
    zero = own["zero_optimization"]
    return isinstance(zero.value, dict) and zero["stage"].is_word("auto")


def _megatron(section: Node, dtype: str | None) -> Config:
    def get(key: str) -> Node:
        return _get(section, "megatron_lm_", key)

    tp, pp = get("tp_degree").integer() or 1, get("pp_degree").integer() or 1
    recompute = get("recompute_granularity").choice(["selective", "full"])
    values: dict[str, Any] = {
        "zero": 1 if get("use_distributed_optimizer").flag() else 0,
        "tp": tp,
        "sp": bool(get("sequence_parallelism").flag()) and tp > 1,
        "pp": pp,
        "micro": get("num_micro_batches").integer() or 1,
        "cp": get("context_parallel_size").integer() or 1,
        "ep": get("expert_model_parallel_size").integer() or 1,
        "recompute": recompute or ("selective" if get("recompute_activations").flag() else "none"),
        "offload": "cpu" if get("optimizer_cpu_offload").flag() else "none",
    }
    weights = "half" if dtype in ("bf16", "fp16") else "float32"
    return Config(
        layout=Layout(**values),
        precision=Precision(dtype, weights=weights) if dtype else None,
        loop=Loop(gradient_clipping=get("gradient_clipping").number() or None),
    )


def with_parallelism(layout: Layout | None, section: Node) -> Layout | None:
    """`layout` with the sizes of a `parallelism_config`."""
    replicas, shards, tp, cp, sp = (
        _get(section, "parallelism_config_", f"{axis}_size").integer()
        for axis in ("dp_replicate", "dp_shard", "tp", "cp", "sp")
    )
    values: dict[str, Any] = {"tp": tp} if tp else {}
    if cp or sp:  # Two ways to split the sequence, with the same result.
        values["cp"] = (cp or 1) * (sp or 1)
    if replicas or shards:
        values["dp"] = (replicas or 1) * (shards or 1)
        if (shards or 1) == 1:
            values |= {"zero": 0, "replicas": 1} if values["dp"] > 1 else {}
        else:
            values |= {"zero": (layout and layout.zero) or 3, "replicas": replicas or 1}
    if not values:
        return layout
    with section.blamed():
        return dataclasses.replace(layout or Layout(), **values)
