"""Python objects as bytes, for collectives on the host."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch
from torch import Tensor, nn


def dumps(value: Any) -> bytes:
    """A pickle in which each device tensor travels as a host copy, to the receiver's own device.

    torch would unpickle it onto the sender's GPU, and so open a context there in every rank.
    """
    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


# Only the job's own ranks send these.
loads = pickle.loads


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.is_cpu or value.is_meta:
            return NotImplemented
        facts = value.device.type, value.requires_grad, isinstance(value, nn.Parameter)
        return _to_device, (value.detach().cpu(), *facts)


def _to_device(copy: Tensor, kind: str, requires_grad: bool, is_parameter: bool) -> Tensor:
    moved = copy.to(torch.device(kind))
    return (nn.Parameter(moved, False) if is_parameter else moved).requires_grad_(requires_grad)
