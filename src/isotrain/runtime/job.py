"""The processes of one run, and the process groups between them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import torch.distributed as dist

from isotrain import environment

Partition = tuple[tuple[int, ...], ...]


class Job:
    """This process's place among the ranks. Engines made one after another share it."""

    def __init__(self) -> None:
        member = environment.membership()
        self.local_rank = member.local_rank
        self.device = torch.device("cpu")
        if torch.cuda.is_available():
            self.device = torch.device("cuda", member.local_rank)
            torch.cuda.set_device(self.device)
        if member.size > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self._groups: dict[tuple[Partition, str, bool], dist.ProcessGroup] = {}

    def process_group(
        self, partition: Sequence[Sequence[int]], purpose: str, host: bool
    ) -> dist.ProcessGroup:
        """This rank's group in a partition of all ranks. Every rank makes the first call.

        Groups with different purposes order their messages independently. A host group carries
        CPU tensors, so that using it never waits for an accelerator.
        """
        key = (tuple(map(tuple, partition)), purpose, host)
        if key not in self._groups:
            backend = "nccl" if self.device.type == "cuda" and not host else "gloo"
            self._groups[key], _ = dist.new_subgroups_by_enumeration(key[0], backend=backend)
        return self._groups[key]


@functools.cache
def join() -> Job:
    """Join the job that started this process; with no launcher, a job of one."""
    return Job()
