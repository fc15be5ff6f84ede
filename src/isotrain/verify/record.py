"""One process's tensors on disk, and a rank's comparison of its own elements with them."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from isotrain import pytree
from isotrain.batch import splitting
from isotrain.errors import IsotrainError
from isotrain.formats.base import dtype_name
from isotrain.formats.raw import as_bytes
from isotrain.sharding.regions import window
from isotrain.sharding.sharded import Sharded
from isotrain.verify.journal import Entry

# The elements that are compared at a time.
_PORTION = 1 << 18


class Record:
    """Files are named by their contents, so a weight that does not change is stored once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._latest: dict[str, Entry] = {}

    def write(self, tensors: Mapping[str, Tensor | None], evolving: bool) -> dict[str, Any]:
        """Store whole tensors. If they are `evolving`, also measure each one's latest change."""
        entries = {name: t if t is None else self._write(t) for name, t in tensors.items()}
        for name, entry in entries.items():
            if evolving and entry is not None:
                before = self._latest.get(name)
                if before is not None and before["shape"] == entry["shape"]:
                    unchanged = before["file"] == entry["file"]
                    change = 0 if unchanged else _sums(self._open(entry), self._open(before))[0]
                    entry["change"] = change
                self._latest[name] = entry
        return entries

    def _write(self, tensor: Tensor) -> Entry:
        is_parameter, tensor = isinstance(tensor, torch.nn.Parameter), _whole(tensor)
        data = as_bytes(tensor)
        path = self._folder / xxhash.xxh3_128_hexdigest(data)
        try:
            if not path.exists():
                path.write_bytes(data)
        except OSError as error:
            raise IsotrainError(
                f"Cannot keep one process's tensors in {self._folder}: {error.strerror}. Lower "
                "--steps, or set TMPDIR to a folder with room."
            ) from None
        return {
            "file": path.name,
            "is_parameter": is_parameter,
            "shape": list(tensor.shape),
            "dtype": dtype_name(tensor.dtype),
            "size": _sums(tensor, tensor)[1],
            "epsilon": torch.finfo(tensor.dtype).eps if _is_inexact(tensor) else 0,
        }

    def _open(self, entry: Entry) -> Tensor:
        count, dtype = math.prod(entry["shape"]), getattr(torch, entry["dtype"])
        path = str(self._folder / entry["file"])
        return torch.from_file(path, False, count, dtype=dtype, device="cpu").view(entry["shape"])

    def compare(
        self, tensors: Mapping[str, Tensor | None], recorded: Mapping[str, Entry | None]
    ) -> dict[str, Any]:
        """Measure this rank's elements against the record, and then give them its values.

        So each comparison starts from equal numbers, and rounding cannot build up into what looks
        like a fault. Adam would otherwise turn the noise in a gradient near zero into a full step.
        """
        return {name: self._compare(t, recorded.get(name)) for name, t in tensors.items()}

    def _compare(self, tensor: Tensor | None, entry: Entry | None) -> Entry | None:
        if tensor is None:
            return None
        found: Entry = {"shape": list(tensor.shape), "count": 0, "sums": [0.0, 0.0, 0.0]}
        if entry is not None and entry["shape"] == found["shape"]:
            for ours, theirs in _pairs(tensor, self._open(entry)):
                found["count"] += ours.numel()
                sums = _sums(ours, theirs)
                found["sums"] = np.add(found["sums"], sums).tolist()
                if sums[0]:
                    ours.copy_(theirs)
        return found


def _whole(tensor: Tensor) -> Tensor:
    """In one process, even a sharded tensor has all its elements."""
    plain = tensor.local.view(tensor.shape) if isinstance(tensor, Sharded) else tensor.to_dense()
    return plain.detach().cpu().resolve_conj().contiguous()


def _pairs(tensor: Tensor, whole: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    if isinstance(tensor, Sharded):
        for offset, box in tensor.spec.boxes(tensor.local):
            yield box, window(whole, offset, box.shape)
    else:
        yield tensor.detach().to_dense(), whole


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _sums(ours: Tensor, theirs: Tensor) -> tuple[float, float, float]:
    """The sums of (ours - theirs)², of theirs², and of (ours - theirs) × theirs.

    An element that is not finite counts for nothing if it is not finite on both sides.
    """
    totals = np.zeros(3)
    flat = (torch.view_as_real(t) if t.is_complex() else t for t in (ours, theirs))
    for pair in zip(*(t.reshape(-1).split(_PORTION) for t in flat), strict=True):
        a, b = (part.cpu() for part in pair)
        # float32 is several times faster, and good enough while the squares stay in its range.
        if a.dtype != torch.float32 or b.dtype != a.dtype or not 1e-12 < b @ b < 1e24:
            a, b = a.double(), b.double()
            kept = a.isfinite() | b.isfinite()
            a, b = (a, b) if kept.all() else (a[kept], b[kept])
        difference = a - b
        totals += [(difference @ difference).item(), (b @ b).item(), (difference @ b).item()]
    return totals[0], totals[1], totals[2]


def row_digests(batch: Any, rows: int) -> list[str] | None:
    """A digest of each row of a batch, or None if the batch does not come apart into rows."""
    digests = []
    for row in range(rows):
        try:
            leaves = pytree.leaves(splitting.take_rows(batch, rows, slice(row, row + 1)))
        except splitting.NotRowsError:
            return None
        digest = xxhash.xxh3_64()
        for leaf in leaves:
            if isinstance(leaf, Tensor) and leaf.ndim:
                digest.update(as_bytes(_whole(leaf)))
            elif isinstance(leaf, np.ndarray | str | bytes):
                digest.update(repr(np.asarray(leaf).tolist()).encode(errors="replace"))
        digests.append(digest.hexdigest())
    return digests
