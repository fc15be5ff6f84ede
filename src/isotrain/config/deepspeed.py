"""DeepSpeed's JSON as isotrain settings."""

from __future__ import annotations

import dataclasses
from typing import Any

from isotrain.config.document import Keys, Node, OpenKeys
from isotrain.config.precision import Precision, fp16_with_scale
from isotrain.config.settings import Config, Loop
from isotrain.config.syntax import from_values
from isotrain.layout import Layout

OFFLOAD = {"none": "none", "cpu": "cpu", "nvme": "disk"}
# DeepSpeed clips unless it is told not to, and Accelerate fills "auto" with the same limit.
USUAL_CLIPPING = 1.0

_SCALE = "loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale"
_BF16 = Keys(
    "enabled",
    "immediate_grad_update check_grad_overflow bf16_master_weights_and_grads bf16_optimizer_states",
)
_BUFFERS = "nvme_path pin_memory buffer_count"
_STAGE_3 = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold
    max_live_parameters max_reuse_distance gather_16bit_weights_on_model_save
    module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential
    adaptive_prefetch_bucket_size adaptive_prefetch_min_size adaptive_prefetch_max_size"""
_ZERO = Keys(
    "stage cpu_offload",
    """allgather_partitions allgather_bucket_size overlap_comm reduce_scatter reduce_bucket_size
    contiguous_gradients use_multi_rank_bucket_allreduce load_from_fp32_weights elastic_checkpoint
    offload_param cpu_offload_param cpu_offload_params cpu_offload_use_pin_memory sub_group_size
    ignore_unused_parameters legacy_stage1 round_robin_gradients parameter_alignment zenflow
    zero_hpz_partition_size zero_quantized_weights zero_quantized_nontrainable_weights
    zero_quantized_gradients zeropp_loco_param mics_shard_size mics_hierarchical_params_gather
    memory_efficient_linear pipeline_loading_checkpoint override_module_apply compute_grad_norm
    log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory leaf_module
    stage3_gather_fp16_weights_on_model_save retain_gpu_grad_partition_until_step reflow """
    + " ".join(f"{key} stage3_{key}" for key in _STAGE_3.split()),
    offload_optimizer=Keys(
        "device",
        f"{_BUFFERS} pipeline pipeline_read pipeline_write fast_init ratio super_offload "
        "cpuadam_cores_perc",
    ),
    offload_param=Keys(f"device {_BUFFERS} buffer_size max_in_cpu"),
)
# The keys without effect are named here to tell whose file it is.
KEYS = OpenKeys(
    "gradient_accumulation_steps gradient_clipping sequence_parallel_size gradient_allreduce_op",
    """train_batch_size train_micro_batch_size_per_gpu steps_per_print wall_clock_breakdown
    memory_breakdown dump_state prescale_gradients gradient_predivide_factor sparse_gradients
    communication_data_type seq_parallel_comm_data_type seq_parallel_communication_data_type
    disable_allgather fp32_allreduce zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
    dataloader_drop_last vocabulary_size graph_harvesting use_data_before_expert_parallelism
    data_parallel_size autotuning comet compile compression_training curriculum_learning
    data_efficiency eigenvalue elasticity nebula pipeline quantize_training sparse_attention
    timers weight_quantization quantization datastates deterministic_mode disable_python_gc
    log_level managed_gradient_accumulation expert_parallel activation_checkpointing aio checkpoint
    comms_logger csv_monitor data_types flops_profiler hybrid_engine progressive_layer_drop
    tensorboard wandb""",
    zero_optimization=_ZERO,
    fp16=Keys(
        f"enabled {_SCALE}", "auto_cast consecutive_hysteresis fp16_master_weights_and_grads"
    ),
    bf16=_BF16,
    bfloat16=_BF16,
    amp=OpenKeys("enabled opt_level"),
    torch_autocast=OpenKeys("enabled dtype"),
    tensor_parallel=Keys(
        "autotp_size",
        """tp tensor_parallel tp_size tp_overlap_comm tp_grain_size dtype partition_config
        preset_model vocab_parallel_lm_head vocab_parallel_ce_backend vocab_parallel_embedding
        injection_policy_tuple keep_module_on_host replace_with_kernel_inject kernel_inject""",
    ),
    optimizer=OpenKeys(
        "type",
        params=Keys(
            """lr betas eps weight_decay adam_w_mode torch_adam bias_correction amsgrad momentum
            dampening nesterov max_coeff min_coeff max_grad_norm freeze_step cuda_aware
            comm_backend_name coeff_beta factor_max factor_min factor_threshold var_freeze_step
            var_update_scaler local_step_scaler local_step_clipper fp32_optimizer_states fused
            muon_lr adam_lr ns_method foreach"""
        ),
    ),
    scheduler=OpenKeys(
        "type",
        params=Keys(
            """warmup_min_lr warmup_max_lr warmup_num_steps warmup_type total_num_steps
            last_batch_iteration warmup_min_ratio cos_min_ratio lr_range_test_min_lr
            lr_range_test_step_size lr_range_test_step_rate lr_range_test_staircase cycle_min_lr
            cycle_max_lr decay_lr_rate cycle_first_step_size cycle_second_step_size
            cycle_first_stair_count cycle_second_stair_count decay_step_size cycle_momentum
            cycle_min_mom cycle_max_mom decay_mom_rate"""
        ),
    ),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Given:
    """What Accelerate's settings say. It stands in for `"auto"`, and must agree with the rest."""

    dtype: str | None = None
    zero: int | None = None
    offload: str | None = None
    accumulation: int | None = None
    clipping: float | None = None


def read(
    root: Node, given: Given | None = None, usual_clipping: float | None = USUAL_CLIPPING
) -> Config:
    given = given or Given()
    listed = KEYS.survey(root)
    fixed = _without_auto(root)
    if (reduction := fixed["gradient_allreduce_op"]).choice(["mean", "sum"]) == "sum":
        raise reduction.error(
            "isotrain gives the gradient of one process, not the sum of the ranks'. Leave this "
            "out, and scale the loss if you need to."
        )
    zero = fixed["zero_optimization"]
    if isinstance(zero.value, str):  # Once a flag, for stage 1.
        zero = from_values({"stage": int(bool(zero.flag()))}, zero.file, line=zero.line)
    device = zero["offload_optimizer"]["device"]
    offload = "cpu" if zero["cpu_offload"].flag() else OFFLOAD.get(device.choice(OFFLOAD) or "")
    accumulation, clipping = fixed["gradient_accumulation_steps"], fixed["gradient_clipping"]

    stage = _agreed(zero["stage"], zero["stage"].integer(0, 3), given.zero)
    layout = Layout(
        zero=stage or 0,
        offload=_agreed(device, offload, given.offload) or "none",
        tp=fixed["tensor_parallel"]["autotp_size"].integer(0) or 1,
        cp=fixed["sequence_parallel_size"].integer() or 1,
    )
    precision = _precision(root, fixed, given.dtype)
    if precision is None or precision.dtype != "fp16":
        listed += fixed["fp16"].present(*_SCALE.split())
    limit = _agreed(clipping, clipping.number(), given.clipping)
    loop = Loop(
        gradient_accumulation_steps=_agreed(
            accumulation, accumulation.integer(), given.accumulation
        ),
        gradient_clipping=usual_clipping if limit is None else limit or None,
    )
    sizes = fixed.present("train_batch_size", "train_micro_batch_size_per_gpu")
    if len(sizes) == 2 and loop.gradient_accumulation_steps is None:
        listed.append("the gradient_accumulation_steps that the batch sizes imply (write it out)")
    return Config(
        layout=layout,
        precision=precision,
        loop=loop,
        without_effect=tuple(listed),
        deepspeed=root.plain() or {},
    )


def _without_auto(node: Node) -> Node:
    if isinstance(node.value, dict):
        entries = {key: _without_auto(entry) for key, entry in node.value.items()}
        return dataclasses.replace(node, value=entries)
    return dataclasses.replace(node, value=None) if node.is_word("auto") else node


def _agreed(node: Node, here: Any, elsewhere: Any) -> Any:
    if here is not None and elsewhere is not None and here != elsewhere:
        raise node.error(
            f"{here} here, but Accelerate's settings say {elsewhere}. Make them agree, or write "
            '"auto" here.'
        )
    return elsewhere if here is None else here


def _precision(root: Node, fixed: Node, dtype: str | None) -> Precision | None:
    """DeepSpeed's own two modes keep half weights; `amp` and `torch_autocast` do not."""
    sections = ("fp16", "bf16", "bfloat16", "amp", "torch_autocast")
    enabled = [key for key in sections if fixed[key]["enabled"].flag()]
    formats = [_format(key, fixed[key]) for key in enabled]
    for key, (name, _) in zip(enabled[1:], formats[1:], strict=True):
        # Autocast may run over half weights.
        if key != "torch_autocast" or name != formats[0][0]:
            raise fixed[key].error(f"{enabled[0]} is enabled too, and differs. Enable one.")
    weights = "half"
    if enabled:
        section, (name, weights) = fixed[enabled[0]], formats[0]
        dtype = _agreed(section, name, None if dtype == "fp32" else dtype)
    elif dtype in ("fp16", "bf16") and fixed[dtype]["enabled"].given:
        _agreed(fixed[dtype]["enabled"], "false", dtype)
    elif dtype is None and any(root[key]["enabled"].given for key in sections):
        undecided = any(root[key]["enabled"].is_word("auto") for key in sections)
        dtype = None if undecided else "fp32"

    if dtype != "fp16":
        weights = weights if dtype == "bf16" else "float32"
        return Precision(dtype, weights=weights) if dtype else None
    scale = fixed["fp16"]
    power = scale["initial_scale_power"].integer(0, 64)
    values = {
        "initial_scale": 2.0 ** (16 if power is None else power),
        "growth_interval": scale["loss_scale_window"].integer() or 1000,
        "hysteresis": scale["hysteresis"].integer() or 2,
        "min_scale": scale["min_loss_scale"].number(),
    }
    static = scale["loss_scale"].number()
    with scale.blamed():
        return fp16_with_scale(weights, values, static)


def _format(key: str, section: Node) -> tuple[str, str]:
    """The dtype and the weights that an enabled section stands for."""
    if key == "amp":
        return apex_level(section["opt_level"])
    if key != "torch_autocast":
        return Precision.parse(key).dtype, "half"
    name = (section["dtype"].text() or "fp16").removeprefix("torch.")
    with section.blamed():
        return Precision.parse({"half": "fp16", "float": "fp32"}.get(name, name)).dtype, "float32"


def apex_level(node: Node) -> tuple[str, str]:
    """The dtype and the weights that one of Apex's optimisation levels stands for."""
    level = node.choice(["O0", "O1", "O2", "O3"]) or "O1"
    return "fp32" if level == "O0" else "fp16", "half" if level > "O1" else "float32"
