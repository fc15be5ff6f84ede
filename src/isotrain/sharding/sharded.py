"""Sharded weights, gradients and optimizer state, which behave as the full tensor does."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isotrain.errors import IsotrainError
from isotrain.runtime.lines import is_called_by
from isotrain.sharding.spec import ShardingSpec
from isotrain.sharding.views import FUSED_UPDATES, Gathered
from isotrain.sharding.wrapper import Function, Wrapper, is_pointwise, on_full_tensors
from isotrain.torch_internals import (
    foreach,
    make_wrapper,
    tree_leaves,
    tree_map_only,
)

_KEEP_SPEC = frozenset(
    """detach alias clone contiguous float double half bfloat16 zero_ fill_ copy_
    zeros_like ones_like empty_like full_like""".split()  # noqa: SIM905
)
_OVERWRITES = frozenset(
    "normal_ uniform_ kaiming_uniform_ constant_ trunc_normal_".split()  # noqa: SIM905
)
_NORMS = ("norm", "linalg_vector_norm")


class Sharded(Wrapper):
    """Holds `local`, this rank's elements under `spec`, flat.

    Elementwise operations and norms work on the local elements. Any other operation all-gathers the
    full tensor first, so that it gives one process's result, and every rank must call it.
    """

    local: Tensor
    spec: ShardingSpec

    @staticmethod
    def __new__(cls: type[Sharded], local: Tensor, spec: ShardingSpec) -> Sharded:
        tensor = make_wrapper(cls, spec.shape, local.dtype, spec.mesh.device)
        tensor.local, tensor.spec = local, spec
        return tensor

    def full_tensor(self) -> Tensor:
        """A plain copy of the full tensor."""
        self.spec.mesh.rollcall.meet(f"reading a sharded tensor of shape {self.spec.shape}")
        return self.spec.gather(self.local.to(self.spec.mesh.device))

    def to_local(self) -> Tensor:
        """The elements that this rank holds."""
        return self.local

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded(shape={self.spec.shape}, {self.dtype}, {self.local.numel()} held here)"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.full_tensor()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    @classmethod
    def handle(
        cls, name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if name.startswith("_foreach_") or (
            name in FUSED_UPDATES and isinstance(args[0], list | tuple)
        ):
            return _for_each(name.removeprefix("_foreach_"), func, args, kwargs)
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return _unscale(func, *args)
        if name in ("untyped_storage", "storage", "data_ptr"):
            if is_called_by("safetensors"):
                raise IsotrainError(
                    "safetensors reads a tensor's memory, where this rank has "
                    "only a part of it. Use engine.save_model, or engine.get_state_dict."
                )
            return func(args[0].local)
        if name.startswith("new") and isinstance(args[0], Sharded):
            return func(args[0].local.new_empty(0, device=args[0].device), *args[1:], **kwargs)
        if (order := norm_order(name, args, kwargs)) is not None:
            return norms([args[0]], order)[0]
        if name == "data":
            # Unlike `.data`, this shares the version counter that tells of edits.
            return Sharded(args[0].local.detach(), args[0].spec)
        if name == "set_data_":
            if args[0].dtype != args[1].dtype or args[0].shape != args[1].shape:
                raise IsotrainError("Change a weight's dtype or shape before prepare, not after.")
            if args[0].device != args[1].device:
                raise IsotrainError(
                    f"A sharded weight cannot move from {args[0].device} to {args[1].device}. For "
                    "a whole model there, use copy.deepcopy(model) or engine.get_state_dict."
                )
            args[0].detach().copy_(args[1])
            return None
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if torch.is_grad_enabled() and any(
            type(x) is Sharded and x.requires_grad for x in operands
        ):
            raise IsotrainError(
                "A copy of a sharded tensor cannot be trained. Make it with copy.deepcopy, which "
                "gives a whole tensor, or before prepare."
            )
        written = kwargs.get("out", operands[0] if name.endswith("_") else None)
        spec = next(tensor.spec for tensor in operands if isinstance(tensor, Sharded))
        places = {x.device for x in map(local_elements, operands) if x.ndim or not x.is_cpu}
        is_elementwise = name in _KEEP_SPEC or name in FUSED_UPDATES or is_pointwise(name)
        if (
            (is_elementwise or _only_casts(name, args, kwargs))
            and (name, len(args) + len(kwargs)) != ("where", 1)
            and (written is None or isinstance(written, Sharded))
            and all(_lines_up(tensor, spec) for tensor in operands)
            and (name not in FUSED_UPDATES or len(places) == 1)
        ):
            # Offloaded state is on the host, whatever device it shows.
            place = places.pop() if len(places) == 1 else spec.mesh.device
            place = place if written is None else written.local.device
            args, kwargs = tree_map_only(Tensor, lambda t: _local(t, spec, place), (args, kwargs))
            result = func(*args, **kwargs)
            spec.mesh.phase.edits += written is not None
            return Sharded(result, spec) if written is None else written
        return _on_full_tensors(name, func, args, kwargs, written)


def local_elements(tensor: Tensor) -> Tensor:
    """What this rank stores of a tensor, sharded or not."""
    return tensor.local if isinstance(tensor, Sharded) else tensor


def elements(tensor: Tensor, spec: ShardingSpec) -> Tensor:
    """This rank's flat elements, under `spec`, of a tensor that may be sharded another way."""
    if not isinstance(tensor, Sharded):
        return spec.select(tensor)
    if tensor.spec is spec:
        return tensor.local
    if tensor.spec.regions == spec.regions and tensor.spec.shards.size == 1:
        return tensor.local[spec.start : spec.stop]
    return spec.select(tensor.full_tensor())


def norms(tensors: Sequence[Tensor], order: float, have_met: bool = False) -> Tensor:
    """The norm of each full tensor, with one collective for all that are sharded."""
    parts = [local_elements(tensor).detach().to(tensor.device) for tensor in tensors]
    parts = [part if part.numel() else part.new_zeros(1) for part in parts]
    specs = [tensor.spec for tensor in tensors if isinstance(tensor, Sharded)]
    if not specs:
        return torch.stack(foreach("norm")(parts, order))
    dtype = functools.reduce(torch.promote_types, (part.real.dtype for part in parts))
    # In half precision, round once, as one process does.
    wide = {"dtype": torch.float32} if dtype.itemsize < 4 else {}
    values = torch.stack(foreach("norm")(parts, order, **wide))
    mesh = specs[0].mesh
    call, group = f"the norm of {len(tensors)} sharded tensors", specs[0].shards
    if all(spec.shards is group and spec.is_replicated for spec in specs):
        # The other ranks of a model may hold these as plain tensors by now.
        meet: Callable[[str], object] = mesh.rollcall.meet_data
        owned = [isinstance(t, Sharded) or group.index == 0 for t in tensors]
    else:
        meet, group = mesh.rollcall.meet, mesh.world
        owned = [t.spec.owned if isinstance(t, Sharded) else group.index == 0 for t in tensors]
    if not have_met:
        meet(call)
    counted = torch.tensor(owned).to(mesh.device, non_blocking=True)
    powers = torch.where(counted, values.to(mesh.device, torch.float64), 0)
    if order == math.inf:
        group.all_reduce(powers, "max")
        return powers.to(dtype)
    group.all_reduce(powers.pow_(order))
    return powers.pow_(1 / order).to(dtype)


def norm_order(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float | None:
    """The order, if the call asks for a plain norm over all elements."""
    if name not in _NORMS:
        return None
    options = {
        key: value for key, value in kwargs.items() if value is not None and value is not False
    }
    order = args[1] if len(args) == 2 else options.pop("p", options.pop("ord", 2))
    order = 2 if order == "fro" else order
    plain = len(args) in (1, 2) and not options and isinstance(order, int | float) and order > 0
    return float(order) if plain else None


def _only_casts(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this is `to` with no change of device, as `Module.to` and optimizers call it."""
    if name != "to" or not isinstance(args[0], Sharded):
        return False
    devices = [
        v for v in (*args[1:], *kwargs.values()) if isinstance(v, str | torch.device | Tensor)
    ]
    return all(isinstance(v, torch.device) and v == args[0].device for v in devices)


def _lines_up(tensor: Tensor, spec: ShardingSpec) -> bool:
    if isinstance(tensor, Sharded):
        return tensor.spec == spec
    if isinstance(tensor, Wrapper) or (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    return tensor.ndim == 0 or tuple(tensor.shape) == spec.shape


def _local(tensor: Tensor, spec: ShardingSpec, device: torch.device) -> Tensor:
    if isinstance(tensor, Sharded):
        tensor = tensor.local
    elif tensor.ndim:
        tensor = spec.select(tensor)
    elif tensor.is_cpu:
        return tensor
    return tensor.to(device)


def _for_each(name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name == "norm":
        return list(norms(args[0], args[1] if len(args) > 1 else kwargs.get("ord", 2)))
    results = []
    for index in range(len(args[0])):
        row = tuple(arg[index] if _is_column(arg) else arg for arg in args)

        def on_one(*items: Any) -> Any:
            pairs = zip(items, args, strict=True)
            lists = [[item] if _is_column(arg) else item for item, arg in pairs]
            result = func(*lists, **kwargs)
            return items[0] if name.endswith("_") else result[0]

        sharded = any(isinstance(item, Sharded) for item in row)
        results.append(Sharded.handle(name, on_one, row, {}) if sharded else on_one(*row))
    return results


def _is_column(argument: Any) -> bool:
    return isinstance(argument, list | tuple) and len(argument) > 0


def _unscale(func: Function, gradients: list[Tensor], overflowed: Tensor, factor: Tensor) -> None:
    """For a script's own `GradScaler`, which must skip the same steps on every rank."""
    func([local_elements(gradient) for gradient in gradients], overflowed, factor)
    mesh = next(x.spec.mesh for x in gradients if isinstance(x, Sharded))
    mesh.phase.edits += 1
    mesh.rollcall.meet("unscaling sharded gradients")
    mesh.world.all_reduce(overflowed, "max")


def _on_full_tensors(
    name: str, func: Function, args: Any, kwargs: dict[str, Any], written: Tensor | None
) -> Any:
    copies: dict[int, Gathered] = {}

    def gather(tensor: Sharded) -> Tensor:
        blank = tensor is written and name in _OVERWRITES
        copies[id(tensor)] = Gathered(tensor, tensor.local, tensor.spec, blank)
        return copies[id(tensor)].full

    result, gathered = on_full_tensors(Sharded, gather, func, args, kwargs)
    for tensor, _, is_changed in gathered:
        if is_changed or name in FUSED_UPDATES or tensor is written:
            copies[id(tensor)].write_back()
    if isinstance(written, Sharded):
        return None if result is None else written
    if name == "numpy":
        # Nothing could carry a change of this array back to the shards.
        result.flags.writeable = False
    for copy in () if name in ("cpu", "cuda", "to") else copies.values():
        result = copy.with_views(result)
    return result
