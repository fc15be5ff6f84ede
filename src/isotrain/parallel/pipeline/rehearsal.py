"""Learn the form of what another stage computes, without that stage's weights or data."""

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
from isotrain.parallel.pipeline.staged import Form
from isotrain.rng import generators
from isotrain.torch_internals import fake_tensors

T = TypeVar("T")
Blank = Callable[[Form], Tensor]
_REMEMBERED = 4096


def signature(nest: Any) -> Hashable:
    """What the form of a result may depend on."""

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return Form.of(leaf)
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


class Rehearsals:
    def __init__(self, batch: RowTracker) -> None:
        self._batch = batch
        self._device = batch.mesh.device
        self._known: dict[Hashable, Any] = {}

    def recall(self, key: Hashable, rehearse: Callable[[Blank], T], fake: bool = True) -> T:
        """What `rehearse` returns when it is given a maker of blank tensors; run once for a key."""
        kind = self._device.type
        key = (
            key,
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        )
        if key not in self._known:
            if len(self._known) > _REMEMBERED:
                self._known.clear()
            self._known[key] = self._rehearse(rehearse, fake)
        result: T = self._known[key]
        return result

    def _rehearse(self, rehearse: Callable[[Blank], T], fake: bool) -> T:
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
                    return rehearse(self._blank)
            return rehearse(self._blank)

    def _blank(self, form: Form) -> Tensor:
        zeros = torch.zeros(form.shape, dtype=form.dtype, device=self._device)
        # Not a leaf, which could not be changed in place.
        return zeros.requires_grad_().clone() if form.requires_grad else zeros
