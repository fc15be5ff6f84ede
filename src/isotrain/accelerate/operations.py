"""Accelerate's collectives. They run over the data-parallel ranks, in every layout."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from isotrain import pytree
from isotrain.accelerate.state import current_mesh
from isotrain.accelerate.unsupported import unsupported
from isotrain.batch.collectives import gather_rows
from isotrain.errors import InputError, IsotrainError, suggest
from isotrain.rng import generators
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.wrapper import Wrapper


class DistributedOperationException(IsotrainError):
    """The processes gave a collective tensors that do not go together."""


def wait_for_everyone() -> None:
    """Wait until every process is here."""
    current_mesh().rollcall.meet("wait_for_everyone")


def whole(tensor: Tensor) -> Tensor:
    """A plain tensor, also of one that the layout has split. Then every rank must call it."""
    return tensor.full_tensor().detach() if isinstance(tensor, Wrapper) else tensor


def holds_only_tensors(nest: Any) -> bool:
    return all(isinstance(leaf, Tensor) for leaf in pytree.leaves(nest))


def gather(tensor: Any) -> Any:
    """Join every process's tensors along the first dimension. A single value counts as a row."""
    mesh = current_mesh()
    if mesh.job.size == 1:
        return tensor
    if not holds_only_tensors(tensor):
        raise InputError("gather takes tensors, or nests of them. For others, use gather_object.")
    rows = pytree.map_tensors(lambda t: torch.atleast_1d(whole(t).detach()), tensor)
    mesh.rollcall.meet_data("gather")
    return gather_rows(rows, mesh, is_dummy=False)


def gather_object(object: Any) -> Any:
    """Join every process's list of picklable objects."""
    mesh = current_mesh()
    if mesh.job.size == 1:
        return object
    object = pytree.map_tensors(whole, object)
    mesh.rollcall.meet_data("gather_object")
    return [item for items in mesh.host_data.gather_objects(object) for item in items]


def reduce(tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
    """The sum, mean or maximum of each tensor over the processes."""
    reductions = ("sum", "mean", "max")
    if reduction not in reductions:
        raise InputError(f"Unknown reduction {reduction!r}. {suggest(str(reduction), reductions)}")
    if scale != 1:
        raise InputError("reduce's scale works on TPUs only. Multiply the result instead.")
    mesh = current_mesh()

    def combine(own: Tensor) -> Tensor:
        total = _copy_for(mesh, "reduce", own)
        mesh.data.all_reduce(total.detach(), "max" if reduction == "max" else "sum")
        return (total / mesh.data.size if reduction == "mean" else total).to(own.device)

    return pytree.map_tensors(combine, tensor)


def broadcast(tensor: Any, from_process: int = 0) -> Any:
    """Overwrite each tensor with that of `from_process`."""
    mesh = current_mesh()

    def overwrite(own: Tensor) -> Tensor:
        value = _copy_for(mesh, "broadcast", own).detach()
        mesh.data.broadcast(value, from_process)
        own.detach().copy_(value)
        return own

    return pytree.map_tensors(overwrite, tensor)


def broadcast_object_list(object_list: list[Any], from_process: int = 0) -> list[Any]:
    """Overwrite the list with that of `from_process`. Of ranks that share it, the first speaks."""
    mesh = current_mesh()
    mesh.rollcall.meet("broadcast_object_list")
    speaks = mesh.data.index == from_process and mesh.data.ranks[0] == 0
    lists = mesh.host_world.gather_objects(object_list if speaks else None)
    if (received := next((found for found in lists if found is not None), None)) is None:
        raise InputError(f"There is no process {from_process} among {mesh.data.size}.")
    object_list[:] = received
    return object_list


def pad_across_processes(
    tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
) -> Any:
    """Pad each tensor along `dim` to the longest among the processes, ready for `gather`."""
    mesh = current_mesh()

    def pad(own: Tensor) -> Tensor:
        fits = -own.ndim <= dim < own.ndim
        sizes = own.ndim, own.shape[dim] if fits else 0
        ndims, lengths = zip(*mesh.rollcall.meet_data("pad_across_processes", sizes), strict=True)
        if len(set(ndims)) > 1:
            raise DistributedOperationException(
                f"pad_across_processes needs as many dimensions on every process, but got {ndims}."
            )
        if not fits:
            return own
        shape = list(own.shape)
        shape[dim] = max(lengths) - own.shape[dim]
        own = whole(own)
        padding = own.new_full(shape, pad_index)
        return torch.cat([padding, own] if pad_first else [own, padding], dim)

    return pytree.map_tensors(pad, tensor)


def copy_tensor_to_devices(tensor: Tensor | None = None) -> Tensor:
    """On every process, the tensor that one of them gives. The others give None."""
    mesh = current_mesh()
    mesh.rollcall.meet_data("copy_tensor_to_devices")
    forms = mesh.host_data.gather_objects(None if tensor is None else (tensor.shape, tensor.dtype))
    if not (given := [form for form in forms if form]):
        raise DistributedOperationException("copy_tensor_to_devices got None on every process.")
    own = torch.zeros(given[0][0], dtype=given[0][1]) if tensor is None else tensor
    total: Tensor = reduce(own.to(mesh.device), "sum")
    return total


def synchronize_rng_states(
    rng_types: Iterable[str], generator: torch.Generator | None = None
) -> None:
    """Give every process the main one's state of the generators `torch`, `cuda` or `generator`."""
    mesh = current_mesh()
    level(named_generators(rng_types, mesh.device, generator), mesh, "synchronize_rng_states")


def synchronize_rng_state(rng_type: str, generator: torch.Generator | None = None) -> None:
    """`synchronize_rng_states`, for one generator."""
    synchronize_rng_states([rng_type], generator)


def named_generators(
    rng_types: Iterable[str], device: torch.device, generator: torch.Generator | None = None
) -> list[torch.Generator]:
    """Those of the named generators that exist."""
    if unknown := sorted((wanted := set(rng_types)) - {"generator", "torch", "cuda"}):
        raise unsupported(f"rng_types {unknown}", "Choose from generator, torch and cuda.")
    found = [generator, *generators.torch_generators(device)]
    kinds = zip(("generator", "torch", "cuda"), found, strict=False)
    return [each for kind, each in kinds if kind in wanted and each is not None]


def level(chosen: list[torch.Generator], mesh: Mesh, call: str) -> None:
    if chosen and mesh.job.size > 1:
        mesh.rollcall.meet(call)
        states = mesh.host_world.broadcast_object(generators.get_states(chosen))
        generators.set_states(chosen, states)


def send_to_device(tensor: Any, device: torch.device | str, non_blocking: bool = False) -> Any:
    return pytree.map_tensors(lambda t: t.to(device, non_blocking=non_blocking), tensor)


def _copy_for(mesh: Mesh, call: str, tensor: Tensor) -> Tensor:
    """A dense copy on the device, once all processes are known to have the same shape."""
    tensor, kind = whole(tensor), f"{tensor.dtype} {tuple(tensor.shape)}"
    codes = mesh.rollcall.meet_data(call, [zlib.crc32(kind.encode())])
    if any(code != codes[0] for code in codes):
        kinds = ", ".join(mesh.host_data.gather_objects(kind))
        raise DistributedOperationException(
            f"{call} needs the same shape on every process, but got {kinds}."
        )
    return tensor.to(mesh.device, copy=True, memory_format=torch.contiguous_format)
