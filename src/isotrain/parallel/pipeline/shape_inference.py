"""Shape inference: learn what another stage computes on fake tensors, without its weights."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from isotrain import pytree
from isotrain.batch.partial import unseen_by_checkpoints
from isotrain.batch.tracker import RowTracker
from isotrain.parallel.pipeline.staged import TensorMeta
from isotrain.rng import generators
from isotrain.torch_internals import fake_tensors

T = TypeVar("T")
Blank = Callable[[TensorMeta], Tensor]
_REMEMBERED = 4096
_SMALL_BYTES = 4 << 20


def signature(nest: Any) -> Hashable:
    """What the shape of a result may depend on."""

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return TensorMeta.of(leaf)
        simple = isinstance(leaf, int | float | str | slice | torch.dtype | None) or leaf is ...
        return repr(leaf) if simple else type(leaf)

    return tuple(map(describe, pytree.leaves(nest)))


@contextmanager
def _without_logs(mode: Any) -> Iterator[None]:
    """torch logs a traceback for each operation that fails on fake tensors."""
    logger = logging.getLogger(type(mode).__module__)
    before, logger.disabled = logger.disabled, True
    try:
        with mode:
            yield
    finally:
        logger.disabled = before


class ShapeInference:
    def __init__(self, tracker: RowTracker) -> None:
        self._tracker = tracker
        self._device = tracker.mesh.device
        # Results that this step and the one before have used, and those that took fake tensors.
        self._recent: dict[Hashable, Any] = {}
        self._previous: dict[Hashable, Any] = {}
        self._costly: dict[Hashable, Any] = {}
        self._step = 0

    def recall(self, key: Hashable, infer: Callable[[Blank], T], fake: bool = True) -> T:
        """What `infer` returns when it is given a maker of blank tensors, remembered by `key`."""
        kind = self._device.type
        key = (
            key,
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        )
        if (step := self._tracker.mesh.phase.step) != self._step or len(self._recent) > _REMEMBERED:
            self._step, self._previous, self._recent = step, self._recent, {}
        for results in (self._recent, self._previous, self._costly):
            if key in results:
                result: T = results[key]
                break
        else:
            result, is_costly = self._infer(infer, fake)
            if is_costly:
                if len(self._costly) > _REMEMBERED:
                    self._costly.clear()
                self._costly[key] = result
        self._recent[key] = result
        return result

    def _infer(self, infer: Callable[[Blank], T], fake: bool) -> tuple[T, bool]:
        with (
            self._tracker.mesh.phase.during(dry_run=True),
            generators.forked(generators.torch_generators(self._device)),
            # A checkpoint around the block must not count what this saves.
            unseen_by_checkpoints(),
        ):
            # Fake tensors take ten times as long as small real ones. On a GPU, zeros could trip an
            # assertion in a kernel, which ends the process.
            if fake and self._device.type == "cpu":
                with suppress(Exception):
                    return infer(self._small_blanks()), False
            if fake:
                # Code that looks at values, such as a router's, fails on fake tensors in many
                # ways. A real fault comes up again on the zeros below.
                with suppress(Exception), _without_logs(fake_tensors()):
                    return infer(self._blank), True
            return infer(self._blank), fake

    def _small_blanks(self) -> Blank:
        left = _SMALL_BYTES

        def blank(meta: TensorMeta) -> Tensor:
            nonlocal left
            if (left := left - math.prod(meta.shape) * meta.dtype.itemsize) < 0:
                raise MemoryError
            return self._blank(meta)

        return blank

    def _blank(self, meta: TensorMeta) -> Tensor:
        zeros = torch.zeros(meta.shape, dtype=meta.dtype, device=self._device)
        # Not a leaf, which could not be changed in place.
        return zeros.requires_grad_().clone() if meta.requires_grad else zeros
