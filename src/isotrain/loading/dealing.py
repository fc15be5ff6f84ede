"""Deal a batch's shards from the rank that loaded it to the ranks that train on it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from isotrain.batch.splitting import Loaded
from isotrain.runtime import objects
from isotrain.runtime.group import Group
from isotrain.runtime.mesh import DATA_AXES, Mesh
from isotrain.runtime.rollcall import NEXT_BATCH

Bytes = bytes | memoryview


class Dealer:
    def __init__(self, mesh: Mesh, pins: bool) -> None:
        self._mesh, self._pins = mesh, pins
        shape = [size if axis in DATA_AXES else 1 for axis, size in mesh.sizes.items()]
        places = np.arange(mesh.data.size).reshape(shape)
        # For each rank of the job, which shard it trains on.
        self.shard_of: list[int] = np.broadcast_to(places, [*mesh.sizes.values()]).ravel().tolist()

    def exchange(self, for_each_rank: Sequence[Bytes]) -> list[Bytes]:
        """What each rank has for this one. Every rank calls it."""
        self._mesh.rollcall.meet(NEXT_BATCH)
        return all_to_all(self._mesh.host_world, for_each_rank)

    def opened(self, message: Bytes) -> Loaded:
        loaded: Loaded = objects.loads(message)
        return loaded.pin_memory() if self._pins else loaded


def all_to_all(group: Group, messages: Sequence[Bytes]) -> list[Bytes]:
    """Bruck's algorithm: a rank talks to 2 log N others, where a direct one would need N sockets.

    A message that has `distance` ranks to go makes one hop for each bit of that number.
    """
    size, index = group.size, group.index
    held = [messages[(index + distance) % size] for distance in range(size)]
    for hop in (1 << bit for bit in range((size - 1).bit_length())):
        moving = [distance for distance in range(size) if distance & hop]
        lengths = np.array([len(held[distance]) for distance in moving])
        theirs = _passed_on(group, hop, lengths, len(lengths))
        joined = np.frombuffer(bytearray().join(held[distance] for distance in moving), np.uint8)
        arrived = _passed_on(group, hop, joined, theirs.sum()).data
        edges = itertools.pairwise([0, *theirs.cumsum()])
        for distance, (start, stop) in zip(moving, edges, strict=True):
            held[distance] = arrived[start:stop]
    return [held[(index - source) % size] for source in range(size)]


def _passed_on(group: Group, hop: int, sent: np.ndarray, expected: int) -> np.ndarray:
    received = np.empty(expected, sent.dtype)
    group.send_receive(
        [(torch.from_numpy(sent), (group.index + hop) % group.size)],
        [(torch.from_numpy(received), (group.index - hop) % group.size)],
    ).wait()
    return received
