"""Partition a model's blocks into pipeline stages of even cost."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from isotrain.errors import InputError
from isotrain.layout import Layout
from isotrain.parallel.pipeline.schedules import stages_a_rank
from isotrain.sharding.regions import Region


def balance(costs: Sequence[float], count: int) -> list[int]:
    """The stage of each block, for `count` runs of blocks whose squared costs sum to the least."""
    ends = [0.0, *itertools.accumulate(costs)]
    # For each number of blocks: the best score so far, and the lengths of its runs.
    best = {taken: (ends[taken] ** 2, [taken]) for taken in range(1, len(costs) + 1)}
    for runs in range(2, count + 1):
        best = {
            taken: min(
                (score + (ends[taken] - ends[before]) ** 2, [*lengths, taken - before])
                for before, (score, lengths) in best.items()
                if before < taken
            )
            for taken in range(runs if runs < count else len(costs), len(costs) + 1)
        }
    return [stage for stage, length in enumerate(best[len(costs)][1]) for _ in range(length)]


def _cost(modules: Sequence[nn.Module]) -> int:
    """Products with weights dominate, and an embedding is only looked up."""
    multiplying = (module for module in modules if not isinstance(module, nn.Embedding))
    return sum(p.numel() for module in multiplying for p in module.parameters(recurse=False))


class Stages:
    """What lies outside the blocks goes with the block that was registered before it."""

    def __init__(self, model: nn.Module, blocks: dict[str, nn.Module], layout: Layout) -> None:
        self._ranks = layout.pp
        self.count = layout.pp * stages_a_rank(layout)
        if self.count > max(len(blocks), 1):
            other = "schedule=1f1b" if layout.pp <= len(blocks) else f"pp={max(len(blocks), 1)}"
            raise InputError(
                f"The layout '{layout}' needs {self.count} stages, but {type(model).__name__} has "
                f"{len(blocks)} blocks to cut at. Use {other}."
            )
        numbers = {block: number for number, block in enumerate(blocks.values())}
        beside: list[list[nn.Module]] = [[] for _ in range(max(len(blocks), 1))]
        self.outside: list[nn.Module] = []
        latest = 0
        for module in _outside_and_blocks(model, numbers):
            latest = max(latest, numbers.get(module, 0))
            beside[latest] += module.modules() if module in numbers else [module]
            if module not in numbers:
                self.outside.append(module)

        costs = [_cost(modules) for modules in beside]
        chosen = balance(costs, self.count) if self.count > 1 else [0] * len(costs)
        self.of_block = dict(zip(blocks, chosen, strict=False))
        self._users: dict[int, set[int]] = {}
        for stage, modules in zip(chosen, beside, strict=True):
            for module in modules:
                for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                    self._users.setdefault(id(tensor), set()).add(stage)

    def of_parameter(self, tensor: Tensor) -> tuple[int, ...]:
        """The stages that hold a parameter or a buffer: several, if it is tied."""
        return tuple(sorted(self._users[id(tensor)]))

    def spread(self, regions: Sequence[Region], stages: Sequence[int]) -> tuple[Region | None, ...]:
        """The regions of one stage's ranks, repeated for each pipeline rank that holds them."""
        holders = {stage % self._ranks for stage in stages}
        return tuple(r if rank in holders else None for rank in range(self._ranks) for r in regions)


def _outside_and_blocks(module: nn.Module, blocks: dict[nn.Module, int]) -> Iterator[nn.Module]:
    yield module
    for child in () if module in blocks else module.children():
        yield from _outside_and_blocks(child, blocks)
