"""The interface of a tracker, and the plain values that it is given."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


class Tracker(ABC):
    """A destination for metrics. Only the main process calls it.

    Examples:
        >>> class Printer(Tracker):
        ...     def log(self, values, step=None):
        ...         print(step, values)
        >>> Engine(log_with=Printer()).log({"loss": 2.5})
        0 {'loss': 2.5}
    """

    @property
    def name(self) -> str:
        """What warnings and `get_tracker` call it. By default the name of its class."""
        return type(self).__name__

    @abstractmethod
    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Record values. Tensors have become numbers or lists, and nested keys `outer/inner`."""

    def log_settings(self, settings: Mapping[str, Any]) -> None:  # noqa: B027
        """Record the run's hyperparameters."""

    def close(self) -> None:  # noqa: B027
        """Write out what is pending."""


def plain(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """One flat mapping, without tensors or NumPy values."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= plain(value, f"{prefix}{key}/")
        else:
            flat[f"{prefix}{key}"] = _plain_value(value)
    return flat


def _plain_value(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.item() if np.prod(value.shape) == 1 else value.tolist()
    return [_plain_value(item) for item in value] if isinstance(value, list | tuple) else value


def warn_left_out(tracker: str, key: str, value: Any) -> None:
    """Python shows each distinct warning once."""
    warnings.warn(
        f"{tracker} cannot record {key!r}, of type {type(value).__name__}, and leaves it out.",
        stacklevel=2,
    )
