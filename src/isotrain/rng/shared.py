"""Independent random numbers for different rows, and the same ones for everything else.

All ranks keep the same *shared* stream. A model's forward pass leaves that stream alone and runs
on a generator seeded from it. The seed holds both a part that is common to all ranks and the
offset of this rank's rows, so recomputation, which restores the generator, needs nothing else.
Outside a pass, each draw for rows takes its seed from the shared stream, for the same reason.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from isotrain.errors import IsotrainError
from isotrain.rng import generators
from isotrain.runtime.group import Group
from isotrain.sharding.batch import BatchShard
from isotrain.torch_internals import in_backward

_LOW = 0xFFFFFFFF
_UNREPEATABLE = (
    "A checkpoint around a whole prepared model cannot repeat its dropout or noise. Checkpoint the "
    "blocks inside the model, or use the layout's recompute=full."
)


class Randomness:
    def __init__(self, device: torch.device, exact: bool) -> None:
        self.exact = exact
        self._device = device
        self._generators = generators.torch_generators(device)
        # Evaluation counts apart, so that it can run on one rank without moving training's seeds.
        self._passes = {"training": 0, "other": 0}
        self._depth = 0
        # Draws for rows from the shared stream, since the ranks last compared it.
        self.row_draws = 0
        self._shared_seed: int | None = None
        self._unrepeatable = False

    @property
    def in_pass(self) -> bool:
        if self._depth > 0:
            return True
        if not in_backward():
            self._shared_seed = torch.initial_seed()
        # Recomputation has restored the generator of what it repeats.
        return torch.initial_seed() != self._shared_seed

    def state_dict(self) -> dict[str, int]:
        return dict(self._passes)

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._passes.update(state)

    def snapshot(self, everything: bool = False) -> Any:
        chosen = generators.all_generators(self._device) if everything else self._generators
        return generators.get_states(chosen), self.state_dict()

    def restore(self, snapshot: Any) -> None:
        states, passes = snapshot
        generators.set_states(generators.all_generators(self._device)[: len(states)], states)
        self.load_state_dict(passes)

    def align(self, group: Group, everything: bool = False, source: int = 0) -> None:
        """Give a host group's ranks the shared stream of one of them."""
        if group.size > 1:
            self.restore(group.broadcast_object(self.snapshot(everything), source))
            self._shared_seed = torch.initial_seed()

    @contextmanager
    def forward_pass(self, batch: BatchShard, training: bool) -> Iterator[None]:
        if self.in_pass:
            yield
            return
        kind = "training" if training else "other"
        self._passes[kind] += not in_backward()
        common = generators.mix(generators.fingerprint(), kind, self._passes[kind])
        checked = self._refusing_draws if in_backward() else nullcontext
        with self._forked(common, batch), checked():
            yield

    @contextmanager
    def _refusing_draws(self) -> Iterator[None]:
        """Around a recomputed pass, which cannot know the number of the first."""
        self._unrepeatable, start = True, generators.fingerprint(self._device)
        try:
            yield
        finally:
            self._unrepeatable = False
            # Blocks that run bare draw unseen. With `exact`, none does, and each is seeded anew.
            if not self.exact and generators.fingerprint(self._device) != start:
                raise IsotrainError(_UNREPEATABLE)

    def for_rows(self, batch: BatchShard) -> AbstractContextManager[None]:
        """Around one draw for rows, inside a pass or not."""
        if self._unrepeatable:
            raise IsotrainError(_UNREPEATABLE)
        if self.in_pass:
            return nullcontext()
        return self._forked(int(torch.randint(1 << 31, (), device="cpu")), batch)

    @contextmanager
    def _forked(self, common: int, batch: BatchShard) -> Iterator[None]:
        with generators.forked(self._generators):
            self._seed(common, batch.offset)
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1

    @contextmanager
    def block(self) -> Iterator[None]:
        """What follows a block draws the same numbers whether or not this rank ran it."""
        if not self.in_pass:
            yield
            return
        common, offset = self._position()
        self._seed(generators.mix(common, "inside"), offset)
        try:
            yield
        finally:
            self._seed(generators.mix(common, "after"), offset)

    def draw_once(self, draw: Callable[[], Any]) -> Any:
        """Inside a pass, the same numbers on every rank."""
        common, offset = self._position()
        self._set(common)
        try:
            return draw()
        finally:
            self._seed(generators.mix(common, "next"), offset)

    @contextmanager
    def from_first_row(self) -> Iterator[None]:
        """Inside a pass, around a draw for all rows of the global batch."""
        common, offset = self._position()
        self._seed(common, 0)
        try:
            yield
        finally:
            self._seed(self._position()[0], offset)

    def draw_by_row(self, draw: Callable[[int], Tensor], rows: int) -> list[Tensor]:
        """Inside a pass, numbers for each row that depend only on its place in the batch."""
        common, offset = self._position()
        drawn = []
        for row in range(rows):
            self._set(generators.mix(common, "row", offset + row))
            drawn.append(draw(row))
        self._seed(generators.mix(common, "next"), offset)
        return drawn

    def _seed(self, common: int, offset: int) -> None:
        # The CPU generator draws from the low half of its seed only.
        self._set(common << 32 | (generators.mix(common) ^ offset) & _LOW)

    def _position(self) -> tuple[int, int]:
        seed = torch.initial_seed()
        return seed >> 32, (seed ^ generators.mix(seed >> 32)) & _LOW

    def _set(self, seed: int) -> None:
        for generator in self._generators:
            generator.manual_seed(seed)
