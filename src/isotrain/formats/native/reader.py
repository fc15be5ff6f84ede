"""A checkpoint, or the newest of a root, behind the common reader interface."""

from pathlib import Path
from typing import Any

import torch

from isotrain.formats.base import CheckpointError, Contents, OptimizerState, Reader, Training
from isotrain.formats.boxes import Box, box_shape
from isotrain.formats.native.folders import is_checkpoint, steps_in
from isotrain.formats.native.manifest import MANIFEST_FILE, VERSION, Manifest, read_manifest
from isotrain.formats.native.pieces import open_data
from isotrain.formats.native.values import decode_plain
from isotrain.formats.side_files import find_side_files


class NativeReader(Reader):
    """Every read verifies the checksums of the pieces that it touches."""

    format = "isotrain"

    def __init__(self, path: Path) -> None:
        self._steps = [] if is_checkpoint(path) else steps_in(path)
        folder = self._steps[0] if self._steps else path
        self._manifest = read_manifest(folder)
        self._data = open_data(folder, self._manifest)
        try:
            super().__init__(folder, _contents(folder, self._manifest))
        except (TypeError, ValueError, KeyError, RecursionError) as error:
            raise CheckpointError(folder / MANIFEST_FILE, f"has a bad value: {error}") from None

    def _read(self, name: str, box: Box) -> torch.Tensor:
        tensor = torch.empty(box_shape(box), dtype=self.tensors[name].dtype, device="cpu")
        self._data.read_into(name, tuple(side.start for side in box), tensor, verify=True)
        return tensor

    def check(self) -> list[str]:
        return [str(error) for error in self._data.damage()]

    def details(self) -> dict[str, Any]:
        manifest = self._manifest
        details = {
            "version": VERSION,
            "layout": manifest.layout,
            "mesh": manifest.mesh,
            "data_files": len(manifest.files),
            "checkpoints": [path.name for path in self._steps] or None,
        }
        return {name: value for name, value in details.items() if value is not None}

    def placement(self, name: str) -> str | None:
        return self._manifest.tensors[name].placement


def _contents(folder: Path, manifest: Manifest) -> Contents:
    training = None
    if manifest.training is not None:
        optimizers = [
            OptimizerState(
                optimizer.state,
                [
                    {key: decode_plain(value) for key, value in group.settings.items()}
                    | {"params": group.params}
                    for group in optimizer.groups
                ],
                optimizer.by_position,
            )
            for optimizer in manifest.training.optimizers
        ]
        stored = manifest.training
        training = Training(stored.models, optimizers, stored.step, stored.exports)
    embedded = {name: text.encode() for name, text in manifest.side_files.items()}
    return Contents(
        tensors={name: tensor.info for name, tensor in manifest.tensors.items()},
        values={name: decode_plain(value) for name, value in manifest.values.items()},
        paths=manifest.paths,
        files=embedded | find_side_files(folder),
        training=training,
    )
