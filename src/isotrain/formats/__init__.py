"""Checkpoint formats behind one reader and one writer interface. Nothing here needs other ranks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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


def __getattr__(name: str) -> Any:
    """Imported on first use, so that a rules file is read without torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "recognition" if name == "open_checkpoint" else "base"
    return getattr(import_module(f"{__name__}.{home}"), name)
