"""Ways to run a training function: seeded, from a notebook, or with the batch that fits."""

from __future__ import annotations

import functools
import gc
import inspect
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from isotrain.accelerate.state import Function, PartialState
from isotrain.accelerate.unsupported import unsupported
from isotrain.errors import IsotrainError
from isotrain.extras import require

_NO_MEMORY = ("out of memory", "can't allocate memory", "CUDNN_STATUS_NOT_SUPPORTED")


def set_seed(seed: int, device_specific: bool = False, deterministic: bool = False) -> None:
    """Seed Python, NumPy and torch. With `device_specific`, each process adds its index."""
    seed += PartialState().process_index if device_specific else 0
    for start in (random.seed, np.random.seed, torch.manual_seed):
        start(seed)
    if deterministic:
        torch.use_deterministic_algorithms(True)


def notebook_launcher(
    function: Function,
    args: Sequence[Any] = (),
    num_processes: int | None = None,
    mixed_precision: str | None = None,
    use_port: str | int | None = None,
    *,
    num_nodes: int = 1,
    **options: Any,
) -> Any:
    """`isotrain.notebook_launcher`, which finds a free port itself and takes the `options`."""
    from isotrain.launch.notebook import notebook_launcher as launch

    if num_nodes != 1:
        raise unsupported("notebook_launcher on several hosts", "Use `isotrain launch`.")
    if use_port is not None:
        print("Without effect in isotrain: use_port (a free one is taken)", file=sys.stderr)
    return launch(function, args, num_processes, precision=mixed_precision, **options)


def tqdm(*args: Any, main_process_only: bool = True, **options: Any) -> Any:
    """tqdm's bar, shown once on each host unless `main_process_only` is false."""
    if main_process_only and not PartialState().is_local_main_process:
        options["disable"] = True
    return require("tqdm.auto", "hub", "A progress bar").tqdm(*args, **options)


def release_memory(*objects: Any) -> list[None]:
    """Collect garbage, and return a None to assign over each of `objects`."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    return [None] * len(objects)


def find_executable_batch_size(
    function: Function | None = None,
    starting_batch_size: int = 128,
    reduce_batch_size_fn: Callable[[], int] | None = None,
) -> Function:
    """Call `function(batch_size, ...)` with a tenth fewer rows each time that memory runs out."""
    if function is None:
        return lambda f: find_executable_batch_size(f, starting_batch_size, reduce_batch_size_fn)
    batch_size = starting_batch_size

    @functools.wraps(function)
    def search(*args: Any, **kwargs: Any) -> Any:
        nonlocal batch_size
        try:
            inspect.signature(function).bind(batch_size, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"The decorator passes the batch size first: {error}.") from None
        while batch_size > 0:
            release_memory()
            try:
                return function(batch_size, *args, **kwargs)
            except RuntimeError as error:
                if not any(sign in str(error) for sign in _NO_MEMORY):
                    raise
            batch_size = reduce_batch_size_fn() if reduce_batch_size_fn else int(batch_size * 0.9)
        raise IsotrainError("No executable batch size found: even one row runs out of memory.")

    return search
