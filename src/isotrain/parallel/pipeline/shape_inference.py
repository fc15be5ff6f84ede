"""Shape inference: learn what another stage computes on fake tensors, without its weights."""

from __future__ import annotations

import logging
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
    def __init__(self, batch: RowTracker) -> None:
        self._batch = batch
        self._device = batch.mesh.device
        self._known: dict[Hashable, Any] = {}

    def recall(self, key: Hashable, infer: Callable[[Blank], T], fake: bool = True) -> T:
        """What `infer` returns when it is given a maker of blank tensors; run once for a key."""
        kind = self._device.type
        key = (
            key,
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        )
        if key not in self._known:
            if len(self._known) > _REMEMBERED:
                self._known.clear()
            self._known[key] = self._infer(infer, fake)
        result: T = self._known[key]
        return result

    def _infer(self, infer: Callable[[Blank], T], fake: bool) -> T:
        with (
            self._batch.mesh.phase.during(dry_run=True),
            generators.forked(generators.torch_generators(self._device)),
            # A checkpoint around the block must not count what this saves.
            unseen_by_checkpoints(),
        ):
            if fake:
                # Code that looks at values, such as a router's, fails on fake tensors in many
                # ways. A real fault comes up again on the zeros below.
                with suppress(Exception), _without_logs(fake_tensors()):
                    return infer(self._blank)
            return infer(self._blank)

    def _blank(self, meta: TensorMeta) -> Tensor:
        zeros = torch.zeros(meta.shape, dtype=meta.dtype, device=self._device)
        # Not a leaf, which could not be changed in place.
        return zeros.requires_grad_().clone() if meta.requires_grad else zeros
