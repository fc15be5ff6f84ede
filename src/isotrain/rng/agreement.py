"""Keep the ranks on one shared random stream, when some have drawn from it more than others."""

from __future__ import annotations

import random
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from isotrain.errors import WarnOnce
from isotrain.rng import generators
from isotrain.rng.shared import Randomness
from isotrain.runtime.exchange import Table
from isotrain.runtime.lines import user_site
from isotrain.runtime.mesh import Mesh
from isotrain.runtime.rollcall import NEXT_BATCH

# A digest has a field each for torch's, numpy's and Python's generators.
_BITS = 21
_FIELDS = [((1 << _BITS) - 1) << _BITS * place for place in range(3)]
_NOT_SHARED = -1


class _Report(NamedTuple):
    digest: int
    # Of the counts of forward passes, which seed them.
    passes: int
    row_draws: int
    # The digest when the step began.
    at_start: int


class StreamAgreement:
    """Ranks compare digests before each batch, or in a steady step at the backward pass's meeting.

    Where they differ, all take the stream of the rank that has drawn for rows most often: after
    `generate`, that of the longest sequence, as in one process. Among equals it is the first's.
    """

    def __init__(self, mesh: Mesh, randomness: Randomness, warn: WarnOnce) -> None:
        self._mesh, self._randomness, self._warn = mesh, randomness, warn
        self._model = mesh.along("control", *mesh.model_axes, host=True)
        self._agreed = self._at_start = self._digest()

    def begin_step(self) -> None:
        self._at_start = self._digest()

    def compare(self) -> None:
        """A meeting of the data ranks, before a batch."""
        self._at_start = 0
        self._mend(self._mesh.rollcall.meet_data(NEXT_BATCH, self._report(is_shared=True)))
        self._at_start = self._agreed

    def within_model(self, call: str, everything: bool = False) -> None:
        """A meeting of the ranks that work on the same rows, who then have their first's stream."""
        if self._model.size > 1:
            own = self._digest() if everything else generators.fingerprint(self._mesh.device)
            if len({*self._mesh.rollcall.meet_model(call, own ^ self._passes())}) > 1:
                self._randomness.align(self._model, everything)

    def at_next_meeting(self, is_shared: bool) -> AbstractContextManager[None]:
        """Ranks that make batches of their own may seed apart, so their stream is not shared."""
        return self._mesh.rollcall.attached(self._report(is_shared), self._mend)

    def _report(self, is_shared: bool) -> _Report:
        at_start = self._at_start if is_shared else _NOT_SHARED
        return _Report(self._digest(), self._passes(), self._randomness.row_draws, at_start)

    def _mend(self, table: Table) -> None:
        reports = [_Report(*row) for row in dict.fromkeys(map(tuple, table))]
        if all(report.at_start == _NOT_SHARED for report in reports):
            return
        source = max(reports, key=lambda report: report.row_draws)
        if any(report[:2] != source[:2] for report in reports):
            self._randomness.align(self._mesh.host_data, True, table.index([*source]))
            self._mesh.rollcall.stay_unsteady()
            if any(self._has_drawn_apart(report, source) for report in reports):
                self._warn(
                    "split stream",
                    f"Before the step at {user_site()}, some ranks drew more random numbers than "
                    "others, so this one step's draws differ from one process's. Make a draw on "
                    "every rank, or give it a generator of its own.",
                )
        self._agreed, self._randomness.row_draws = source.digest, 0

    def _has_drawn_apart(self, report: _Report, source: _Report) -> bool:
        """Whether a rank began its step with another generator than `source`, and has used it."""
        if _NOT_SHARED in (report.at_start, source.at_start):
            return False
        used = _FIELDS[0] * self._randomness.exact | report.digest ^ self._agreed
        return any(
            field & used and field & (report.at_start ^ source.at_start) for field in _FIELDS
        )

    def _passes(self) -> int:
        return hash((*self._randomness.state_dict().values(),))

    def _digest(self) -> int:
        _, key, *position = np.random.get_state()
        parts = (
            generators.fingerprint(self._mesh.device),
            generators.mix(np.asarray(key).tobytes(), str(position)),
            hash(random.getstate()[1]),
        )
        return sum(part % (1 << _BITS) << _BITS * place for place, part in enumerate(parts))


class Rejoining:
    """After `generate`, which ends at a different step on each rank, and before a shared draw.

    Only then, since one rank may generate alone while the others wait in a barrier of their own.
    """

    def __init__(self, mesh: Mesh, randomness: Randomness) -> None:
        self._mesh, self._randomness = mesh, randomness
        self._service = mesh.rollcall.offer(self._serve)
        self.has_sampled = False

    def before_shared_draw(self) -> None:
        while self.has_sampled and self._randomness.row_draws:
            self._mesh.rollcall.request(self._service)
        self.has_sampled = False

    def _serve(self, asked: bool, by_all: bool) -> None:
        group, own = self._mesh.host_data, self._randomness
        table = group.gather_numbers([self._mesh.phase.in_forward, own.row_draws])
        if by_all:
            own.align(group, source=table.index(max(table)))
            own.row_draws = 0
        # A rank that asks for weights in a forward pass is still generating.
        if not any(in_forward for in_forward, _ in table):
            self.has_sampled = False
