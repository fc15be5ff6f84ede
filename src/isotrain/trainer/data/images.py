"""Labelled images, as `(pixels, label)` pairs with pixels from −1 to 1."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from isotrain.errors import InputError
from isotrain.extras import require
from isotrain.trainer.data.folders import HIDDEN, SPLITS, files_under

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")


class ImageFolder(Dataset[tuple[Tensor, int]]):
    """Images in one subfolder for each class, numbered in the order of `classes`, else sorted.

    Each is turned upright, scaled and cropped at its centre to `size` pixels square.
    """

    def __init__(
        self,
        folder: Path,
        size: int = 224,
        channels: Literal[1, 3] = 3,
        classes: Sequence[str] | None = None,
    ) -> None:
        folder = Path(folder).expanduser()
        if not folder.is_dir():
            raise InputError(f"There is no folder at {folder}.")
        if size < 1 or channels not in (1, 3):
            raise InputError("size is 1 or more, and channels is 1 or 3.")
        self.size, self.mode = size, "L" if channels == 1 else "RGB"
        found = {
            path.name: images
            for path in sorted(folder.iterdir())
            if not HIDDEN.match(path.name)
            and (images := [file for file in files_under(path) if file.suffix.lower() in SUFFIXES])
        }
        if not found:
            raise InputError(f"{folder} has no images in subfolders, as in cat/1.png, dog/2.jpg.")
        if not classes and "train" in found and found.keys() <= SPLITS.keys():
            raise InputError(f"{folder} holds splits, not classes. Name {folder / 'train'}.")
        self.classes = list(classes or found)
        if unknown := [name for name in found if name not in self.classes]:
            raise InputError(f"{folder / unknown[0]} is not among the classes {self.classes}.")
        self.samples = [
            (path, index) for index, name in enumerate(self.classes) for path in found.get(name, ())
        ]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        pillow = require("PIL.Image", "recipes", "Reading images")
        operations = require("PIL.ImageOps", "recipes", "Reading images")
        try:
            with pillow.open(path) as stored:
                image = _eight_bit(operations.exif_transpose(stored), pillow).convert(self.mode)
        except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
            raise InputError(f"Cannot read the image {path}: {error}") from None
        pixels = np.atleast_3d(np.array(operations.fit(image, (self.size, self.size))))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 127.5 - 1, label


def _eight_bit(image: Any, pillow: Any) -> Any:
    """Pillow's own conversion clips 16-bit values, and shows what transparency hides."""
    if image.mode.startswith("I"):
        return pillow.fromarray((np.array(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, whose range is not known.")
    if image.has_transparency_data:
        return pillow.alpha_composite(
            pillow.new("RGBA", image.size, "white"), image.convert("RGBA")
        )
    return image


def digits() -> TensorDataset:
    """The 1,797 handwritten digits of 8 × 8 pixels that scikit-learn ships."""
    data = require("sklearn.datasets", "recipes", "The digits data set").load_digits()
    pixels = torch.tensor(data.images, dtype=torch.float32).unsqueeze(1) / 8 - 1
    return TensorDataset(pixels, torch.tensor(data.target, dtype=torch.int64))
