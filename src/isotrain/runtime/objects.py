"""Python objects as bytes, for collectives on the host."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch
from torch import Tensor, nn

_NUMPY_DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.float32, torch.float64}
)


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
        if _is_like_an_array(value):
            # torch would pickle all of a view's storage, and takes ten times as long.
            return torch.from_numpy, (value.resolve_neg().numpy(),)
        if not isinstance(value, Tensor) or value.is_cpu or value.is_meta:
            return NotImplemented
        facts = value.device.type, value.requires_grad, isinstance(value, nn.Parameter)
        return _to_device, (value.detach().cpu(), *facts)


def _is_like_an_array(value: Any) -> bool:
    if type(value) is not Tensor or not value.is_cpu or value.requires_grad or value.is_nested:
        return False
    return value.layout == torch.strided and value.dtype in _NUMPY_DTYPES


def _to_device(copy: Tensor, kind: str, requires_grad: bool, is_parameter: bool) -> Tensor:
    moved = copy.to(torch.device(kind))
    return (nn.Parameter(moved, False) if is_parameter else moved).requires_grad_(requires_grad)
