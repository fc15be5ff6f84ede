"""A checkpoint written by one process, behind the common writer interface."""

import secrets
from pathlib import Path

import torch

from isotrain.formats.base import Contents, OptimizerState, Writer
from isotrain.formats.native.cutting import bounded
from isotrain.formats.native.folders import data_file
from isotrain.formats.native.manifest import (
    MANIFEST_FILE,
    Group,
    Manifest,
    Optimizer,
    StoredTensor,
    Training,
    encode_manifest,
)
from isotrain.formats.native.pieces import DataWriter, Part
from isotrain.formats.native.values import encode
from isotrain.formats.safetensors_file import in_file_order
from isotrain.formats.side_files import write_side_files


class NativeWriter(Writer):
    """With `store`, the data goes straight there, beside any older data."""

    def __init__(self, folder: Path, contents: Contents, store: Path | None = None) -> None:
        super().__init__(folder, contents, in_file_order(contents.tensors))
        self._manifest = describe(contents)
        infos = ((name, contents.tensors[name]) for name in self.order)
        announced = (
            part
            for name, info in infos
            for part in _parts(name, torch.empty(info.shape, dtype=info.dtype, device="meta"))
        )
        if store is not None:
            self.sent = [data_file(store, 0, secrets.token_hex(4))]
        self._data = DataWriter(self.sent[0] if store else data_file(folder, 0, "0" * 8), announced)

    def _write(self, name: str, tensor: torch.Tensor) -> None:
        self._data.write(_parts(name, tensor))

    def _finish(self) -> None:
        self._manifest.add(*self._data.finish(durably=False))
        write_side_files(self.folder, self.contents.files)
        (self.folder / MANIFEST_FILE).write_bytes(encode_manifest(self._manifest))


def describe(contents: Contents) -> Manifest:
    """The manifest of any format's contents, with no pieces yet."""
    manifest = Manifest(
        tensors={name: StoredTensor.of(info) for name, info in contents.tensors.items()},
        values={name: encode(value, name, None) for name, value in contents.values.items()},
        paths=contents.paths,
    )
    if (training := contents.training) is not None:
        optimizers = [_describe_optimizer(optimizer) for optimizer in training.optimizers]
        manifest.training = Training(
            step=training.step,
            models=training.models,
            optimizers=optimizers,
            exports=training.exports,
        )
    return manifest


def _describe_optimizer(optimizer: OptimizerState) -> Optimizer:
    groups = [
        Group(
            params=group["params"],
            settings={key: encode(v, key, None) for key, v in group.items() if key != "params"},
        )
        for group in optimizer.param_groups
    ]
    return Optimizer(by_position=optimizer.by_position, groups=groups, state=optimizer.state)


def _parts(name: str, tensor: torch.Tensor) -> list[Part]:
    return [(name, offset, box) for offset, box in bounded((0,) * tensor.ndim, tensor)]
