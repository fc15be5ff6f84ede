"""A model's weights on their way in, from any supported format."""

import os
import warnings
from collections.abc import Mapping

from torch import Tensor, nn

from isotrain.checkpoint import adapters, pretrained
from isotrain.checkpoint.agreement import listing, on_each, together
from isotrain.checkpoint.parts import fill, fits, holds_alike, live_tensors, tied_names
from isotrain.checkpoint.saving import finish_saves
from isotrain.errors import InputError, IsotrainWarning
from isotrain.formats import Reader, TensorInfo
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.state import ModelState


def load_weights(
    model: ModelState, mesh: Mesh, path: str | os.PathLike[str], strict: bool = True
) -> list[str]:
    """Fill the model from a file, a folder or a Hub name. Each rank reads what it holds.

    Without `strict`, tensors that `path` lacks keep their values, and their names are returned.
    """
    mesh.rollcall.meet("load_weights")
    finish_saves()
    group, doing = mesh.host_world, f"Loading weights from {os.fspath(path)}"
    reader = pretrained.open_on_each(mesh, doing, path)
    match = on_each(group, doing, lambda: _Match(model.module, live_tensors(model), reader, strict))
    together(group, doing, match.fill)
    model.loaded()
    if strict and (alike := _models_like_the_first(reader)) > 1:
        warnings.warn(
            f"{os.fspath(path)} holds {alike} models that fit, and the first was loaded. If that "
            "is intended, pass strict=False. `isotrain ckpt convert --model N` takes out another.",
            IsotrainWarning,
            stacklevel=3,
        )
    if match.unused and strict:
        unused = listing("not loaded", match.unused)
        warnings.warn(
            f"{os.fspath(path)} has tensors that the model has no place for.{unused}\n"
            "If that is intended, pass strict=False.",
            IsotrainWarning,
            stacklevel=3,
        )
    return match.missing


def _models_like_the_first(reader: Reader) -> int:
    """Nothing tells such models apart, as with a teacher and its student."""
    forms = [
        {name: reader.tensors[stored].shape for name, stored in model.items()}
        for model in (reader.contents.training.models if reader.contents.training else ())
    ]
    return forms.count(forms[0]) if forms else 0


class _Match:
    """Which stored tensor each live one takes. Making one changes nothing."""

    def __init__(
        self, module: nn.Module, tensors: Mapping[str, Tensor], reader: Reader, strict: bool
    ) -> None:
        of_a_run, reader = reader.contents.training is not None, reader.weights()
        names, owner = {name: name for name in tensors}, module
        if adapters.has_adapters(module) and not names.keys() <= reader.tensors.keys():
            names = adapters.adapter_names(module, tensors)
            if reader.tensors.keys().isdisjoint(names.values()):
                names, owner = adapters.base_names(module, tensors), adapters.base_model(module)
        converts = pretrained.is_pretrained(owner)
        # A conversion may keep the name, so only a run's own state is known to need none.
        if converts and not (of_a_run and set(names.values()) <= reader.tensors.keys()):
            reader = pretrained.as_in_model(owner, set(names.values()), reader)
        self._reader = reader
        self._pairs: list[tuple[Tensor, list[str]]] = []
        self.missing: list[str] = []
        for tied in tied_names({name: tensors[name] for name in names}):
            if stored := [names[name] for name in tied if names[name] in reader.tensors]:
                self._pairs.append((tensors[tied[0]], stored))
            elif not (converts and pretrained.is_dispensable(owner, names[tied[0]], True)):
                self.missing.append(tied[0])
        known = {*names.values(), *dict(module.named_buffers())}
        self.unused = [
            name
            for name in reader.tensors
            if name not in known
            and not (converts and pretrained.is_dispensable(owner, name, False))
        ]
        self._check_shapes(strict)
        self._check_scales()
        self._check_ties()

    def fill(self) -> None:
        for tensor, stored in self._pairs:
            fill(tensor, self._reader.read_into, stored[0])

    def _check_shapes(self, strict: bool) -> None:
        infos = self._reader.tensors
        different = [
            f"{name}: {infos[name]} stored, {TensorInfo.of(tensor)} in the model"
            for tensor, stored in self._pairs
            for name in stored
            if not fits(infos[name], tensor)
        ]
        if different or (self.missing and (strict or not self._pairs)):
            remedy = (
                "Build the model from the same configuration."
                if different or not self._pairs
                else "To keep the model's own values for what is missing, pass strict=False."
            )
            raise InputError(
                f"{self._reader.path} does not fit this model, so nothing was loaded."
                + listing("different", different)
                + listing("only in the model", self.missing)
                + listing("only stored", self.unused)
                + f"\n{remedy}"
            )

    def _check_scales(self) -> None:
        """Quantised float8 has the names and the shapes of the weights, but not their values."""
        infos = self._reader.tensors
        for scale in self.unused:
            name = scale.removesuffix("_inv").removesuffix("_scale")
            if name != scale and name in infos and infos[name].dtype.itemsize == 1:
                raise InputError(
                    f"{self._reader.path} is quantised: {name} means nothing without {scale}, "
                    "which this model has no place for. Load unquantised weights."
                )

    def _check_ties(self) -> None:
        for tensor, (first, *others) in self._pairs:
            for other in others:
                if not holds_alike(tensor, self._reader.read_into, first, other):
                    raise InputError(
                        f"{self._reader.path} has different values for {first} and {other}, "
                        "which this model ties. Build the model without that tie."
                    )
