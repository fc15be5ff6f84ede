"""The parts of Accelerate that isotrain leaves out. They can be imported, and refuse to run."""

import functools
from typing import Any, NoReturn

from isotrain.errors import InputError

_DEVICE_MAPS = (
    "Device maps and layer-by-layer offload serve inference. To train a large model, use zero=3, "
    "tp or pp, with a model built under torch.device('meta') and Engine.load_weights."
)
# Each remedy, and the names that it is for.
_LEFT_OUT = {
    _DEVICE_MAPS: """cpu_offload cpu_offload_with_hook disk_offload dispatch_model init_on_device
        infer_auto_device_map init_empty_weights load_checkpoint_and_dispatch check_device_map
        load_checkpoint_in_model set_module_tensor_to_device get_balanced_memory get_max_memory
        AlignDevicesHook CpuOffload ModelHook add_hook_to_module remove_hook_from_module
        align_module_device has_offloaded_params offload_state_dict offload_weight
        load_offloaded_weight load_offloaded_weights save_offload_index OffloadedWeightsLoader""",
    "For a pipeline, launch with --layout pp=N.": "prepare_pippy",
    "Launch with --layout tp=N,pp=N, or with a config that has them.": """MegatronLMPlugin
        MegatronLMDummyDataLoader AbstractTrainStep BertTrainStep GPTTrainStep T5TrainStep""",
    "Build a torch scheduler.": "MegatronLMDummyScheduler",
    "Launch with --layout tp=N.": "TorchTensorParallelPlugin TorchTensorParallelConfig",
    "Launch with --layout cp=N.": "TorchContextParallelConfig DeepSpeedSequenceParallelConfig",
    "Set `compile: true` in the config, or call torch.compile.": """TorchDynamoPlugin DynamoBackend
        compile_regions""",
    "mixed_precision='fp8' uses torchao's default recipe.": """AORecipeKwargs TERecipeKwargs
        FP8RecipeKwargs convert_model_to_fp8_ao""",
    "Load the model with transformers' BitsAndBytesConfig.": """BnbQuantizationConfig
        load_and_quantize_model""",
    "Use save_state and load_state, and `isotrain ckpt convert`.": """save_fsdp_model
        load_fsdp_model save_fsdp_optimizer load_fsdp_optimizer merge_fsdp_weights""",
    "A sharded weight can be read and written as it is, on every process.": "GatheredParameters",
    "Communication hooks change the gradients. Leave them out.": "DDPCommunicationHookType",
    "Use prepare_data_loader.": """DataLoaderShard DataLoaderDispatcher BatchSamplerShard
        IterableDatasetShard""",
    "Give its value as a string.": "PrecisionType RNGType ComputeEnvironment",
    "Use `isotrain launch` or notebook_launcher.": "PrepareForLaunch debug_launcher",
    "Use torch.profiler.": "ProfileKwargs",
    "Run `isotrain config default`.": "write_basic_config",
}
_REMEDIES = {name: remedy for remedy, names in _LEFT_OUT.items() for name in names.split()}
# Accelerate's other utilities are plain functions of their arguments, which serve here as well.
_STANDALONE = """compare_versions is_torch_version patch_environment clear_environment str_to_bool
    get_int_from_env parse_choice_from_env recursively_apply concatenate convert_to_fp32
    convert_outputs_to_fp32 find_batch_size find_device honor_type listify slice_tensors
    find_tied_parameters compute_module_sizes convert_bytes merge_dicts get_pretty_name"""
_REMEDIES |= dict.fromkeys(_STANDALONE.split(), "It holds no state: import Accelerate's own.")

MEMBERS = {
    "scaler": "The loss scale is accelerator.engine.loss_scale, and gradients come unscaled.",
    "profile": "Use torch.profiler, or isotrain.hooks.profile.",
    "lomo_backward": "LOMO steps inside the backward pass. Use a torch optimizer, and zero=3.",
    "verify_device_map": _DEVICE_MAPS,
    **dict.fromkeys(
        ("fp8_backend", "fp8_recipe_handler"), "fp8 is always torchao's, with its default recipe."
    ),
    **dict.fromkeys(
        """torch_device_mesh is_composable_parallelism_enabled data_parallel_rank
        data_parallel_shard_rank tensor_parallel_rank context_parallel_rank pipeline_parallel_rank
        deepspeed_ulysses_dl_adapter""".split(),  # noqa: SIM905
        "The layout splits the model and the sequences. Use process_index and engine.layout.",
    ),
}
"""What to use in place of the members that an Accelerator lacks."""


def unsupported(what: str, remedy: str) -> InputError:
    return InputError(f"isotrain.accelerate does not support {what}. {remedy}")


def device_map_error() -> InputError:
    return unsupported("a model that a device map spreads over devices", _DEVICE_MAPS)


class _Refused(type):
    """Calling such a class is an error, and so is reading it as an enum."""

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        name = cls.__mro__[-2].__name__
        raise unsupported(name, _REMEDIES[name])

    def __getattr__(cls, name: str) -> Any:
        if name.isupper():
            cls()
        raise AttributeError(name)


@functools.cache
def refusal(name: str) -> Any:
    """A module's `__getattr__`. Scripts import names for branches that they may never take."""
    if name not in _REMEDIES:
        raise AttributeError(
            f"isotrain.accelerate has no {name!r}. docs/migration.md lists what it has."
        )
    return _Refused(name, (), {})
