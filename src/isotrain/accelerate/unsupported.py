"""The parts of Accelerate that isotrain leaves out. They can be imported, and refuse to run."""

from typing import Any, NoReturn

from isotrain.errors import InputError

_DEVICE_MAPS = (
    "Device maps and layer-by-layer offload serve inference. To train a large model, use zero=3, "
    "tp or pp, with a model built under torch.device('meta') and Engine.load_weights."
)
_REMEDIES = {
    **dict.fromkeys(
        (
            "cpu_offload",
            "cpu_offload_with_hook",
            "disk_offload",
            "dispatch_model",
            "infer_auto_device_map",
            "init_empty_weights",
            "load_checkpoint_and_dispatch",
        ),
        _DEVICE_MAPS,
    ),
    "prepare_pippy": "For a pipeline, launch with --layout pp=N.",
    "MegatronLMPlugin": "Launch with --layout tp=N,pp=N, or with a config that has them.",
    "MegatronLMDummyScheduler": "Build a torch scheduler.",
    "TorchTensorParallelPlugin": "Launch with --layout tp=N.",
    "TorchDynamoPlugin": "Set `compile: true` in the config, or call torch.compile.",
    "AORecipeKwargs": "mixed_precision='fp8' uses torchao's default recipe.",
    "ProfileKwargs": "Use torch.profiler.",
    "write_basic_config": "Run `isotrain config default`.",
}


def unsupported(what: str, remedy: str) -> InputError:
    return InputError(f"isotrain.accelerate does not support {what}. {remedy}")


def device_map_error() -> InputError:
    return unsupported("a model that a device map spreads over devices", _DEVICE_MAPS)


def refusal(name: str) -> Any:
    """A module's `__getattr__`. Scripts import names for branches that they may never take."""
    if name not in _REMEDIES:
        raise AttributeError(f"isotrain.accelerate has no {name!r}.")

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported(name, _REMEDIES[name])

    return refuse
