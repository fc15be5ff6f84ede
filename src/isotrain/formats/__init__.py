"""Checkpoint formats behind one reader and one writer interface. Nothing here needs other ranks."""

from isotrain.formats.base import (
    CheckpointError,
    Contents,
    NoCheckpoint,
    Reader,
    TensorInfo,
    Writer,
)
from isotrain.formats.recognition import open_checkpoint

__all__ = [
    "CheckpointError",
    "Contents",
    "NoCheckpoint",
    "Reader",
    "TensorInfo",
    "Writer",
    "open_checkpoint",
]
