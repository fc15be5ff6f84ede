"""The backend for CPU tensors: shared memory within a host, and gloo between hosts."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from isotrain import environment
from isotrain.errors import InputError, IsotrainError, suggest
from isotrain.runtime import host
from isotrain.runtime.shm import backend
from isotrain.runtime.shm.segment import Unavailable

BACKEND = "isotrain"
_TRANSPORTS = ("auto", "shm", "gloo")


def requested() -> str:
    """The transport that `ISOTRAIN_TRANSPORT` asks for."""
    name = (environment.setting("transport") or "auto").strip().lower()
    if name not in _TRANSPORTS:
        raise InputError(f"ISOTRAIN_TRANSPORT={name} is not valid. {suggest(name, _TRANSPORTS)}")
    return name


def cpu_backend() -> str:
    """The name to give torch.distributed for a group of CPU tensors."""
    if requested() == "gloo":
        return "gloo"
    dist.Backend.register_backend(BACKEND, _create, extended_api=True, devices=["cpu"])
    return BACKEND


def transport_of(group: dist.ProcessGroup) -> str:
    """What a group's tensors travel by: shm, gloo or nccl."""
    if isinstance(group, backend.SharedMemoryGroup):
        return "shm"
    name = str(dist.get_backend(group))
    return "gloo" if name == BACKEND else name


def _create(options: Any, _: Any) -> Any:
    """Each group finds out for itself whether its ranks can share memory."""
    store, index, size = options.store, options.group_rank, options.group_size
    ranks = options.global_ranks_in_group or range(size)
    # With more ranks than cores, a spinning rank would starve the one that it waits for.
    spin = max(size, environment.membership().local_size) <= host.cores()
    try:
        return backend.connect(store, index, ranks, options.timeout, spin)
    except Unavailable as reason:
        if requested() == "shm":
            raise IsotrainError(
                f"ISOTRAIN_TRANSPORT is shm, but ranks {list(ranks)} cannot share memory: "
                f"{reason}. Unset it, and they will use gloo."
            ) from None
    return dist.ProcessGroupGloo(store, index, size, timeout=options.timeout)
