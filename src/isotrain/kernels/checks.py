"""Compare a kernel with its eager form on a GPU, once, before training relies on it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from isotrain.errors import IsotrainWarning
from isotrain.torch_internals import without_autocast, without_dispatch_modes, without_modes

# The kernel's results and the eager form's.
Outcomes = tuple[Sequence[Tensor], Sequence[Tensor]]
# In units of rounding, by an element's bytes. A GPU's exponential is off by several in float32.
_TOLERANCE = {2: 2, 4: 64, 8: 64}


@contextmanager
def recording_apart() -> Iterator[None]:
    """Record gradients, whatever the mode, autocast or checkpoint of the pass under way."""
    with (
        without_modes(),
        without_autocast(),
        torch.inference_mode(False),
        torch.enable_grad(),
        saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield


def sample(device: torch.device, dtype: torch.dtype, *shape: int, seed: int = 0) -> Tensor:
    """Normal values from a generator of their own, in eighths, which TF32 holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return values.mul_(8).round_().div_(8).to(device, dtype)


def outcome(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    """A function's value and gradients, on copies of the inputs."""
    copies = [x.clone().requires_grad_() for x in inputs]
    y = function(*copies)
    return [y, *torch.autograd.grad(y, copies, sample(y.device, y.dtype, *y.shape, seed=9))]


def passes(
    name: str, remedy: str, compare: Callable[..., Outcomes], device: torch.device, *form: object
) -> bool:
    """Whether `compare(device, *form)` gives two sides that agree. If not, warn."""
    try:
        with recording_apart(), without_dispatch_modes():
            cause = _difference(*compare(device, *form))
    except Exception as error:  # Triton alone has a dozen kinds, with no common base.
        cause = f"cannot run ({type(error).__name__}: {error})"
    if cause is not None:
        warnings.warn(
            f"On {device}, {name} {cause}, so the model's own code runs instead. {remedy}",
            IsotrainWarning,
            stacklevel=2,
        )
    return cause is None


def checks(name: str, remedy: str) -> Callable[[Callable[..., Outcomes]], Callable[..., bool]]:
    """Turn a comparison into its verdict, which is found once for each set of arguments."""
    return lambda compare: functools.cache(functools.partial(passes, name, remedy, compare))


def _difference(found: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
    coarsest = min((x.dtype for x in expected), key=lambda dtype: dtype.itemsize)
    limit = _TOLERANCE[coarsest.itemsize] * torch.finfo(coarsest).eps
    for a, b in zip(found, expected, strict=True):
        error, size = (a.double() - b.double()).norm().item(), b.double().norm().item()
        if a.dtype != b.dtype or not error <= limit * size:
            return f"differs from plain PyTorch in {coarsest} (by {error:.2g} in {size:.2g})"
    return None
