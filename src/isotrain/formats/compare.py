"""Two checkpoints of any formats, tensor by tensor."""

import math
from dataclasses import dataclass, field

import torch

from isotrain.formats.base import Progress, Reader, numbered
from isotrain.formats.orbax.optax import torch_state
from isotrain.formats.published import published
from isotrain.formats.training import aliases
from isotrain.formats.tree import Lazy, Tree, lazy_tensors

_BLOCK_ELEMENTS = 2**20


@dataclass
class Difference:
    name: str
    a: str
    b: str
    """Each side's dtype and shape."""
    elements: int | None = None
    """How many differ. None, like the rest, if the shapes do."""
    max_absolute: float | None = None
    relative_error: float | None = None
    """The norm of the difference over the norm of `a`."""


@dataclass
class Comparison:
    scope: str
    equal: int = 0
    different: list[Difference] = field(default_factory=list)
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)

    @property
    def same(self) -> bool:
        return not (self.different or self.only_in_a or self.only_in_b)


def compare(
    a: Reader,
    b: Reader,
    tolerance: tuple[float, float] | None = None,
    weights_only: bool = False,
    progress: Progress = lambda done, total: None,
) -> Comparison:
    """Bit for bit, or with `(atol, rtol)` by value: `|a - b| <= atol + rtol * |a|`."""
    scope, left, right = _line_up(a, b, weights_only)
    result = Comparison(scope)
    # Some formats store a tied weight under all its names, and some under the first.
    tied = aliases(a.contents.training) | aliases(b.contents.training) if scope == "weights" else ()
    result.only_in_a = [name for name in left if name not in right and name not in tied]
    result.only_in_b = [name for name in right if name not in left and name not in tied]
    shared = [name for name in left if name in right]
    total, done = sum(left[name].info.nbytes for name in shared), 0
    for name in shared:
        if difference := _difference(name, left[name], right[name], tolerance):
            result.different.append(difference)
        else:
            result.equal += 1
        done += left[name].info.nbytes
        progress(done, total)
    return result


def _line_up(
    a: Reader, b: Reader, weights_only: bool
) -> tuple[str, dict[str, Lazy], dict[str, Lazy]]:
    """Formats name the same weight differently, so finds the names under which most agree."""
    weights = ("weights", _weights(a, b), _weights(b, a))
    if weights_only:
        return weights
    stored = ("all tensors", lazy_tensors(a), lazy_tensors(b))
    if stored[1].keys() == stored[2].keys():
        return stored
    first, second = torch_state(Tree.of(a)), torch_state(Tree.of(b))
    if first and second:
        return "training state", first.to_tree().tensors, second.to_tree().tensors
    return max(stored, weights, key=lambda pair: len(pair[1].keys() & pair[2].keys()))


def _weights(reader: Reader, other: Reader) -> dict[str, Lazy]:
    """Of two runs, every model. Against a bare model, the first, as published if that fits."""
    weights, training = lazy_tensors(reader.weights()), reader.contents.training
    if other.contents.training is None:
        choices = [tree.tensors, weights] if (tree := published(reader)) else [weights]
        return max(choices, key=lambda choice: len(choice.keys() & other.tensors.keys()))
    for number in range(1, len(training.models)) if training else ():
        tensors = lazy_tensors(reader.weights(number))
        weights |= {f"{numbered('model', number)}/{name}": lazy for name, lazy in tensors.items()}
    return weights


def _difference(
    name: str, a: Lazy, b: Lazy, tolerance: tuple[float, float] | None
) -> Difference | None:
    difference = Difference(name, str(a.info), str(b.info))
    if a.info.shape != b.info.shape:
        return difference
    same_dtype = a.info.dtype == b.info.dtype
    count, largest, error, norm = 0, 0.0, 0.0, 0.0
    first, second = a.read().contiguous().view(-1), b.read().contiguous().view(-1)
    if same_dtype and (not len(first) or torch.equal(_bits(first), _bits(second))):
        return None
    wide = torch.complex128 if first.is_complex() or second.is_complex() else torch.float64
    for start in range(0, len(first), _BLOCK_ELEMENTS):
        x, y = (tensor[start : start + _BLOCK_ELEMENTS] for tensor in (first, second))
        wide_x, wide_y = x.to(wide), y.to(wide)
        atol, rtol = tolerance or (0.0, 0.0)
        unequal = ~torch.isclose(wide_y, wide_x, rtol=rtol, atol=atol, equal_nan=True)
        if tolerance is None and same_dtype:
            unequal = (_bits(x) != _bits(y)).any(-1)
        matching = (wide_x == wide_y) | (wide_x.isnan() & wide_y.isnan())
        distance = (wide_x - wide_y).abs().masked_fill(matching, 0).nan_to_num(math.inf, math.inf)
        count += int(unequal.sum())
        largest = max(largest, distance.max().item())
        error += distance.square().sum().item()
        norm += wide_x.abs().nan_to_num(0, 0).square().sum().item()
    if count == 0 and tolerance is not None:
        return None
    difference.elements, difference.max_absolute = count, largest
    difference.relative_error = math.sqrt(error / norm) if norm else math.inf if error else 0.0
    return difference


def _bits(flat: torch.Tensor) -> torch.Tensor:
    """One row of integers for each element."""
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(flat.itemsize, torch.int64)
    return flat.as_strided((len(flat),), (1,)).view(integer).view(len(flat), -1)
