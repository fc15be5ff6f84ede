"""The device mesh: a job's ranks as a grid, and the process groups along its axes."""

from __future__ import annotations

from collections import Counter

import numpy as np

from isotrain.layout import Layout
from isotrain.runtime.group import Group
from isotrain.runtime.job import Job
from isotrain.runtime.phase import Phase
from isotrain.runtime.rollcall import RollCall

DATA_AXES = ("replicate", "shard", "ep")


class Mesh:
    """Tensor ranks are neighbours, since they talk most, and pipeline stages are furthest apart.

    The axes are `pp`, then `replicate`, `shard` and `ep`, which together make `dp`, then `cp`, then
    `tp0`, `tp1`, ... for the dimensions of `Layout.tp_grid`.
    """

    def __init__(self, job: Job, layout: Layout) -> None:
        assert layout.dp is not None, "the layout has been resolved"
        job.finish_serving()
        self.job = job
        self.layout = layout
        self.device = job.device
        self.tp_axes = tuple(f"tp{number}" for number in range(len(layout.tp_grid)))
        self.model_axes = ("pp", "cp", *self.tp_axes)
        self.sizes = {
            "pp": layout.pp,
            "replicate": layout.replicas,
            "shard": layout.dp // (layout.replicas * layout.ep),
            "ep": layout.ep,
            "cp": layout.cp,
            **dict(zip(self.tp_axes, layout.tp_grid, strict=True)),
        }
        self.traffic: Counter[str] = Counter()
        self.phase = Phase()
        self._groups: dict[tuple[str, tuple[str, ...], str, bool], Group] = {}

        self.world = self.along("world", *self.sizes)
        self.data = self.along("dp", *DATA_AXES)
        self.host_world = self.along("control", *self.sizes, host=True)
        self.host_data = self.along("control", *DATA_AXES, host=True)
        self.rollcall = RollCall(
            self.along("control", *DATA_AXES, purpose="roll call", host=True),
            self.along("control", *self.model_axes, purpose="roll call", host=True),
            job.rounds,
            self.phase,
        )

    def coordinates(self, rank: int | None = None) -> dict[str, int]:
        """Where a rank, by default this one, stands on each axis."""
        place = np.unravel_index(self.job.rank if rank is None else rank, [*self.sizes.values()])
        return dict(zip(self.sizes, map(int, place), strict=True))

    def along(self, name: str, *axes: str, purpose: str = "", host: bool = False) -> Group:
        """The ranks that differ from this one only on `axes`, with traffic counted as `name`.

        Every rank of the job makes the first call for a group, in the same order.
        """
        key = (name, axes, purpose, host)
        if key not in self._groups:
            inner = [place for place, axis in enumerate(self.sizes) if axis in axes]
            outer = [place for place in range(len(self.sizes)) if place not in inner]
            grid = np.arange(self.job.size).reshape([*self.sizes.values()])
            width = int(np.prod([self.sizes[axis] for axis in axes]))
            partition = grid.transpose(outer + inner).reshape(-1, width).tolist()
            ranks = tuple(next(row for row in partition if self.job.rank in row))
            handle = self.job.process_group(partition, purpose, host) if width > 1 else None
            index = ranks.index(self.job.rank)
            device = None if host or self.device.type == "cpu" else self.device
            watchdog = self.job.watchdog
            self._groups[key] = Group(name, ranks, index, handle, self.traffic, watchdog, device)
        return self._groups[key]
