"""Overlap the optimizer step with the all-gather of the buckets that it has already updated."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import optim

from isotrain.parallel.data.buckets import Bucket

# Each portion costs the host a call of the optimizer, so they are few, and never small.
MOST, LEAST_BYTES = 4, 32 << 20


def step_and_all_gather(
    optimizer: optim.Optimizer, hooked_step: Callable[..., Any], buckets: Mapping[int, Bucket]
) -> list[Bucket]:
    """Step an elementwise optimizer. Returns those of its tensors' buckets that are being gathered.

    `buckets` has each tensor's, by its `id`. The early portions run as the closure of one call,
    so that whatever wraps the step runs once.
    """
    plain_step, groups = inspect.unwrap(type(optimizer).step), optimizer.param_groups
    # The others' gathers overlap with the forward pass, or send nothing.
    gathered = [
        b for b in dict.fromkeys(buckets.values()) if not b.separate and b.shard.numel() < b.size
    ]
    size = max(sum(bucket.full.nbytes for bucket in gathered) // MOST, LEAST_BYTES)
    portions: list[list[Bucket]] = [[]]
    room = size
    for bucket in gathered:
        if room <= 0:
            portions.append([])
            room = size
        portions[-1].append(bucket)
        room -= bucket.full.nbytes
    if len(portions) == 1 or inspect.unwrap(hooked_step) is not plain_step:
        hooked_step()
        return []
    turns = {bucket: turn for turn, portion in enumerate(portions[:-1]) for bucket in portion}
    tensors = [group["params"] for group in groups]

    def keep_only(turn: int | None) -> None:
        for group, own in zip(groups, tensors, strict=True):
            group["params"] = [t for t in own if turns.get(buckets.get(id(t))) == turn]  # type: ignore[arg-type]

    @torch.no_grad()
    def early() -> None:
        for turn, portion in enumerate(portions[:-1]):
            keep_only(turn)
            plain_step(optimizer)
            for bucket in portion:
                bucket.all_gather()
        keep_only(None)

    hooked_step(early)
    return list(turns)
