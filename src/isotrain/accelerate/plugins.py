"""Accelerate's plugins. Each stands for a section of its config file, and is read like one."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotrain.accelerate.arguments import Location
from isotrain.config import Config, accelerate, syntax
from isotrain.config.document import Node
from isotrain.layout import Layout

# The file's key for each keyword that is spelled otherwise, and the keywords that it lacks.
_FSDP_KEYS = {
    "fsdp_version": "version",
    "cpu_offload": "offload_params",
    "transformer_cls_names_to_wrap": "transformer_layer_cls_to_wrap",
}
_FSDP_TUNING = ("state_dict_config", "optim_state_dict_config", "limit_all_gathers")


@dataclass
class DeepSpeedPlugin:
    """ZeRO settings for isotrain's own sharding. DeepSpeed itself is not needed."""

    hf_ds_config: Location | Mapping[str, Any] | None = None
    gradient_accumulation_steps: int | None = None
    gradient_clipping: float | None = None
    zero_stage: int | None = None
    offload_optimizer_device: str | None = None
    offload_param_device: str | None = None
    offload_optimizer_nvme_path: str | None = None
    offload_param_nvme_path: str | None = None
    zero3_init_flag: bool | None = None
    zero3_save_16bit_model: bool | None = None

    def __post_init__(self) -> None:
        self.deepspeed_config: dict[str, Any] = {}
        self._file: Node | None = None
        self._shown: dict[str, Any] = {}
        if isinstance(self.hf_ds_config, Mapping):
            self.deepspeed_config = copy.deepcopy(dict(self.hf_ds_config))
        elif self.hf_ds_config is not None:
            self._file = syntax.parse(Path(self.hf_ds_config).expanduser())
            self.deepspeed_config = self._file.plain() or {}

    def is_zero3_init_enabled(self) -> bool:
        return False

    def zero3_init_context_manager(self, enable: bool = False) -> contextlib.nullcontext[None]:
        """Scripts use this to build a model whole. Here every model is whole until `prepare`."""
        return contextlib.nullcontext()


class FullyShardedDataParallelPlugin:
    """Takes the keywords of Accelerate's plugin. Those that only tune FSDP are listed."""

    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings)


@dataclass(kw_only=True)
class ParallelismConfig:
    dp_replicate_size: int | None = None
    dp_shard_size: int | None = None
    tp_size: int | None = None
    cp_size: int | None = None
    sp_size: int | None = None


def read_deepspeed(plugin: DeepSpeedPlugin, dtype: str | None, clipping: float | None) -> Config:
    """The settings, with whatever the script has changed in `deepspeed_config` by now."""
    values = {field.name: getattr(plugin, field.name) for field in dataclasses.fields(plugin)[1:]}
    section, listed = _section(plugin, "deepspeed_config", values)
    own = plugin._file
    if plugin.deepspeed_config != (own.plain() if own else {}):
        own = syntax.from_values(plugin.deepspeed_config, Path("DeepSpeed's config"), line=0)
    config = accelerate.read_deepspeed(section, dtype, own, clipping)
    return dataclasses.replace(config, without_effect=(*listed, *config.without_effect))


def fill_in(plugin: DeepSpeedPlugin, config: Config, accumulation: int) -> None:
    """Show scripts the settings in use."""
    plugin.zero_stage = (config.layout and config.layout.zero) or 0
    plugin.gradient_accumulation_steps = accumulation
    plugin.gradient_clipping = config.loop.gradient_clipping or 0.0
    plugin.deepspeed_config["gradient_accumulation_steps"] = accumulation
    if not isinstance(plugin.deepspeed_config.get("zero_optimization"), dict):
        plugin.deepspeed_config["zero_optimization"] = {}
    plugin.deepspeed_config["zero_optimization"]["stage"] = plugin.zero_stage
    plugin._shown = copy.deepcopy(plugin.deepspeed_config)


def edits(plugin: DeepSpeedPlugin) -> Node:
    """What the script has written into `deepspeed_config` since `fill_in`."""
    now = plugin.deepspeed_config.items()
    changed = {key: value for key, value in now if value not in (plugin._shown.get(key), "auto")}
    return syntax.from_values(changed, Path("DeepSpeed's config"), line=0)


def read_fsdp(plugin: FullyShardedDataParallelPlugin, hosts: int) -> Config:
    values = {_FSDP_KEYS.get(key, key): value for key, value in vars(plugin).items()}
    tuning = [key for key in _FSDP_TUNING if values.pop(key, None) is not None]
    if offload := values.get("offload_params"):  # A flag, or torch's CPUOffload.
        values["offload_params"] = getattr(offload, "offload_params", True)
    section, listed = _section(plugin, "fsdp_config", values)
    section.check_keys(accelerate.KEYS.sections["fsdp_config"].valid)  # Unlike a file's keys.
    return Config(layout=accelerate.fsdp_layout(section, hosts), without_effect=(*listed, *tuning))


def with_parallelism(layout: Layout, parallelism: ParallelismConfig) -> Layout:
    section, _ = _section(parallelism, "parallelism_config", vars(parallelism))
    return accelerate.with_parallelism(layout, section) or layout


def _section(owner: object, name: str, values: Mapping[str, Any]) -> tuple[Node, list[str]]:
    """`values` as a checked section of Accelerate's file, and its keys without effect."""
    words = {k: v.name if isinstance(v, enum.Enum) else v for k, v in values.items()}
    node = syntax.from_values(words, Path(type(owner).__name__), line=0)
    return node, accelerate.KEYS.sections[name].survey(node)
