"""transformers models, whose files may name and arrange weights differently from the model.

The conversions are transformers' own, so every family that it knows is covered.
"""

import copy
import functools
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.checkpoint.agreement import on_each, require_same, together
from isotrain.formats import hub, open_checkpoint
from isotrain.formats.base import CheckpointError, Contents, Reader, TensorInfo, View
from isotrain.formats.boxes import Box
from isotrain.runtime import host
from isotrain.runtime.mesh import Mesh

# Names that from_pretrained also drops without a word: buffers that older releases saved.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.attn\.(masked_)?bias$")


def open_on_each(mesh: Mesh, doing: str, path: str | os.PathLike[str]) -> Reader:
    """Every rank's reader of `path`. For a Hub name, only each host's first rank asks the Hub."""
    group, name = mesh.host_world, os.fspath(path)
    hosts = group.gather_objects(host.identity() if hub.is_hub_name(name) else None)
    if any(hosts):
        first = hosts.index(hosts[group.index])
        asks = first == group.index and hosts[first]
        files = together(group, doing, lambda: hub.download(name) if asks else None)
        commits = [file.parent.name if (file := files[hosts.index(h)]) else name for h in hosts]
        require_same(group, f"revision of {name}", commits)
        path = files[first] or path
    return on_each(group, doing, lambda: open_checkpoint(path))


def is_pretrained(module: nn.Module) -> bool:
    # Without that import no such model can exist, and importing takes seconds.
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def is_diffusers(module: nn.Module) -> bool:
    modeling = sys.modules.get("diffusers.models.modeling_utils")
    return modeling is not None and isinstance(module, modeling.ModelMixin)


def config_files(module: Any, tensors: Iterable[Tensor]) -> dict[str, str]:
    """The text of `config.json` and, for a model that generates, `generation_config.json`."""
    if is_diffusers(module) and hasattr(module, "to_json_string"):
        return {"config.json": module.to_json_string()}
    if not is_pretrained(module):
        return {}
    config = copy.deepcopy(module.config)
    config.architectures = [type(module).__name__]
    config.dtype = next((t.dtype for t in tensors if t.is_floating_point()), config.dtype)
    files = {"config.json": config.to_json_string()}
    if module.can_generate():
        files["generation_config.json"] = module.generation_config.to_json_string()
    return files


def without_implied(module: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors less those that `from_pretrained` ties or rebuilds by itself."""
    ties = module.get_expanded_tied_weights_keys(all_submodels=True)
    implied = {name for name, source in ties.items() if tensors.get(name) is tensors.get(source)}
    implied.update(module._keys_to_ignore_on_save or ())
    return {name: tensor for name, tensor in tensors.items() if name not in implied}


def as_stored(module: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as the family's published files have them."""
    from transformers.core_model_loading import revert_weight_conversion

    stored: dict[str, Tensor] = revert_weight_conversion(module, tensors)
    return stored


def is_dispensable(module: Any, name: str, missing: bool) -> bool:
    """Whether the model declares that it may lack, or be given without use, the tensor `name`."""
    if missing:
        patterns = [*(module._keys_to_ignore_on_load_missing or ())]
        patterns += map(re.escape, module._keys_to_ignore_on_save or ())
    else:
        patterns = [*(module._keys_to_ignore_on_load_unexpected or ()), *_OBSOLETE]
    return any(re.search(pattern, name) for pattern in patterns)


def as_in_model(module: Any, names: Collection[str], reader: Reader) -> Reader:
    """`reader` under the model's `names`. Tensors that match none keep a name of their own."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(module)
    renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
    known, prefix = dict.fromkeys(names, True), module.base_model_prefix
    renamed: dict[str, str] = {}
    conversions: dict[str, _Conversion] = {}
    for stored in sorted(reader.tensors, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(stored, renamings, converters, prefix, known)
        if name not in known:
            name, pattern = loading.rename_source_key(stored, [], [], prefix, known)
        if pattern is None:
            renamed[stored if name in renamed else name] = stored
            continue
        if name not in conversions:
            converter = next(c for c in converters if pattern in c.source_patterns)
            conversions[name] = _Conversion(module, reader, converter, name)
        conversions[name].sources.setdefault(pattern, []).append(stored)

    made_by = {name: each for each in conversions.values() for name in each.results}
    tensors = {name: reader.tensors[stored] for name, stored in renamed.items()}
    tensors |= {name: each.results[name] for name, each in made_by.items()}

    # A tensor's boxes are read one after another, so keeping one result is enough.
    @functools.lru_cache(maxsize=1)
    def convert(conversion: _Conversion, rows: range | None) -> dict[str, Tensor]:
        return conversion.run(rows)

    def read(name: str, box: Box) -> Tensor:
        if name not in made_by:
            return reader.read(renamed[name], box)
        if made_by[name].stacks:
            rows = range(box[0].start, box[0].stop)
            return convert(made_by[name], rows)[name][(slice(None), *box[1:])]
        return convert(made_by[name], None)[name][box]

    return View(reader.path, Contents(tensors), read)


class _Conversion:
    """Stored tensors that transformers joins, splits or permutes into some of the model's."""

    def __init__(self, module: Any, reader: Reader, converter: Any, name: str) -> None:
        self._module, self._reader, self._converter, self._name = module, reader, converter, name
        self.sources: dict[str, list[str]] = {}

    @functools.cached_property
    def results(self) -> dict[str, TensorInfo]:
        try:
            return {name: TensorInfo.of(t) for name, t in self.run(None, dry=True).items()}
        except (RuntimeError, ValueError) as error:
            raise CheckpointError(
                self._reader.path, f"lacks or has misshapen parts of {self._name!r}: {error}"
            ) from error

    @functools.cached_property
    def stacks(self) -> bool:
        """Whether row `i` comes from the `i`-th source alone, as with experts."""
        first = self._converter.operations[0]
        counts = {len(names) for names in self.sources.values()}
        if type(first).__name__ != "MergeModulelist" or first.dim != 0:
            return False
        single = self.run(range(1), dry=True)
        return all(
            counts == {info.shape[0]} and single[name].shape == (1, *info.shape[1:])
            for name, info in self.results.items()
        )

    def run(self, rows: range | None, dry: bool = False) -> dict[str, Tensor]:
        converter = copy.deepcopy(self._converter)
        for pattern, names in self.sources.items():
            for stored in names if rows is None else names[rows.start : rows.stop]:
                info = self._reader.tensors[stored]
                tensor = (
                    torch.empty(info.shape, dtype=info.dtype, device="meta")
                    if dry
                    else self._reader.read(stored)
                )
                converter.add_tensor(self._name, stored, pattern, tensor)
        made = converter.convert(self._name, model=self._module, config=self._module.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in made.items()}
