"""A part of a prepared model that is called by itself, such as an encoder or a generator."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from isotrain.checkpoint.pretrained import is_pretrained
from isotrain.parallel.intercept import Forward, eagerly
from isotrain.parallel.model import ParallelModel
from isotrain.parallel.step import Step
from isotrain.torch_internals import in_backward


def parts_around(model: nn.Module, blocks: Iterable[str]) -> list[nn.Module]:
    """The modules between a model and its blocks that can be called."""
    paths = {name[:end] for name in blocks for end, letter in enumerate(name) if letter == "."}
    parts = dict.fromkeys(map(model.get_submodule, sorted(paths)))
    return [part for part in parts if type(part).forward is not nn.Module.forward]


class OwnPass:
    """Around such a part. Outside the model's forward pass, its call is a pass of its own."""

    def __init__(self, model: ParallelModel, part: nn.Module, step: Step) -> None:
        self._part, self._step = model.for_part(part), step
        # A model of the user's own does not know to turn off the cache of one that it holds.
        self._is_held = is_pretrained(part) and not model.takes_use_cache
        self._was_alone = False

    def __call__(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = self._step
        forward = eagerly(forward, blocks_too=False) if step.tracker.is_active else forward
        # Recomputation must repeat the first run.
        if not in_backward():
            self._was_alone = not (step.phase.in_forward or step.phase.dry_run)
        if not self._was_alone:
            return forward(*args, **(self._part.checked(kwargs) if self._is_held else kwargs))

        def run(*args: Any, **kwargs: Any) -> Any:
            return step.forward(self._part, forward, args, kwargs)

        mixed = step.policy.is_mixed
        return step.policy.run_model(run, args, kwargs) if mixed else run(*args, **kwargs)
