"""The `cp` and `tp` sub-mesh: the ranks that work on the same rows of one pipeline stage."""

from __future__ import annotations

import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from isotrain.parallel.tensor.placement import CONTEXT, Axes
from isotrain.parallel.tensor.strategy import TPStrategy
from isotrain.runtime.group import Group
from isotrain.runtime.lines import user_line
from isotrain.runtime.mesh import Mesh
from isotrain.torch_internals import in_backward

_log = logging.getLogger("isotrain")


class NotLocalError(Exception):
    """An operation that is being traced needs more than this rank's shards, and must stay eager."""


class SubMesh:
    """The `cp` and `tp` axes of the mesh, with a group for each set of them."""

    def __init__(self, mesh: Mesh) -> None:
        names = ("cp", *mesh.tp_axes)
        self.mesh = mesh
        self.strategy = TPStrategy.of(mesh.layout)
        self.sizes = self.strategy.sizes
        self.rank = tuple(mesh.coordinates()[name] for name in names)
        # How often each operation had to gather what the layout had sharded.
        self.gathers: Counter[str] = Counter()
        # The last inputs of linear layers, for the layers beside them to share.
        self.recent_inputs: deque[Any] = deque(maxlen=2)
        # The `LocalCall` that each signature of a call has led to.
        self.local_calls: dict[Hashable, Any] = {}
        # Stands in for `redistribute` on the copy of the sub-mesh that the compiler works with.
        self.traced_redistribute: Callable[..., torch.Tensor] | None = None
        wide = [axis for axis, size in enumerate(self.sizes) if size > 1]
        self._groups = {
            axes: mesh.along("cp" if axes == (CONTEXT,) else "tp", *(names[a] for a in axes))
            for count in range(1, len(wide) + 1)
            for axes in itertools.combinations(wide, count)
        }

    @property
    def inside_model(self) -> bool:
        # A pipeline's stages are at different points, so their ranks could not compare calls.
        return self.mesh.phase.in_lockstep or self.mesh.layout.pp > 1

    @property
    def in_step(self) -> bool:
        """Whether all ranks are sure to be running the same code."""
        return self.inside_model or in_backward()

    def stay_eager(self) -> None:
        """Keep the operation under way out of compiled code."""
        if self.traced_redistribute is not None:
            raise NotLocalError

    def group(self, axes: Axes) -> Group:
        """The ranks that differ from this one on `axes`, for a collective that is to run now."""
        self.stay_eager()
        if not self.in_step:
            self.mesh.rollcall.meet_model("using a model's output that is split over ranks")
        return self._groups[axes]

    def report_gather(self, operation: str, shape: tuple[int, ...]) -> None:
        self.stay_eager()
        if not self.inside_model:
            return
        self.gathers[operation] += 1
        if self.gathers[operation] == 1 and not any(self.rank) and self.mesh.data.index == 0:
            _log.warning(
                "%s at %s cannot work on the parts of a split tensor of shape %s, so it gathers "
                "them. The result is exact; this costs time and memory.",
                *(operation, user_line(), shape),
            )

    def draw_seed(self, axes: Axes) -> int:
        """A seed that differs along `axes`. It advances every rank's generator equally."""
        self.stay_eager()
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        return hash((seed, *(self.rank[axis] for axis in axes))) % (1 << 62)

    @contextmanager
    def own_random(self, axes: Axes) -> Iterator[None]:
        """Inside, ranks along `axes` draw independent numbers, and the others the same."""
        seed, device = self.draw_seed(axes), self.mesh.device
        cuda = device.type == "cuda"
        generator = torch.cuda.default_generators[device.index] if cuda else torch.default_generator
        state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(state)
