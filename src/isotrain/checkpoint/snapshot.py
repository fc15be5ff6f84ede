"""The state at a step's boundary, kept so that SIGTERM can save it during an evaluation.

Saving the live state there would resume after the evaluation's start, without what follows it, such
as a scheduler's step. Large tensors are not copied, so it holds only while they stay as they are.
"""

import itertools
from contextlib import suppress

import torch
from torch import Tensor

from isotrain.checkpoint.capture import Capture
from isotrain.checkpoint.replicas import checksums
from isotrain.checkpoint.run import Run
from isotrain.sharding.sharded import local_elements

_SAMPLED = 64


def sample(run: Run) -> list[Tensor]:
    """A few trained elements, which show whether other weights, such as an average, are put in."""
    groups = (group for live in run.optimizers for group in live.optimizer.param_groups)
    held = (local_elements(p) for group in groups for p in group["params"] if p.requires_grad)
    first = itertools.islice((t for t in held if t.numel() and t.is_contiguous()), 1)
    return [tensor.detach().view(-1)[:_SAMPLED].clone() for tensor in first]


class Snapshot:
    """If the script has run since the optimizer, `expected` is the `sample` from before that."""

    def __init__(self, run: Run, step: int, expected: list[Tensor] | None) -> None:
        self.step = step
        self.capture: Capture | None = None
        # What cannot be saved is an error of a save, not of a run that never gets SIGTERM.
        with suppress(Exception):
            capture = Capture(run, step)
            self._shared = capture.set_aside()
            self._sums = checksums(self._shared)
            if expected is None or all(map(torch.equal, expected, sample(run))):
                self.capture = capture

    def is_intact(self) -> bool:
        return self.capture is not None and checksums(self._shared) == self._sums
