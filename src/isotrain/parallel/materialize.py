"""Give a model that was built on the meta device its first values, one tensor at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from isotrain.runtime.mesh import Mesh
from isotrain.sharding.sharded import Sharded, local_elements
from isotrain.sharding.wrapper import is_inexact
from isotrain.torch_internals import own_buffers, swap_contents


def blank_modules(model: nn.Module) -> dict[nn.Module, bool]:
    """The modules that hold a meta tensor, and whether all that they hold is meta."""
    found = {}
    for module in model.modules():
        meta = [tensor.is_meta for tensor in (*module.parameters(), *module.buffers())]
        if any(meta):
            found[module] = all(meta)
    return found


def make_real(tensor: Tensor, device: torch.device) -> None:
    """Give a meta tensor memory, filled with a value that shows that it is not yet set."""
    real = torch.full(tensor.shape, _unset(tensor.dtype), dtype=tensor.dtype, device=device)
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    vars(real).update(vars(tensor))
    swap_contents(tensor, real)


def _unset(dtype: torch.dtype) -> float:
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return torch.iinfo(dtype).min if dtype.is_signed else 0


@torch.no_grad()
def initialise(model: nn.Module, blank: dict[nn.Module, bool]) -> None:
    """Run the modules' own initialisers. All ranks draw the same numbers and keep their parts."""
    for module, owner in _children_first(model, None, set()):
        own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        if not (blank.get(module) or (module in blank and own and all(map(_is_unset, own)))):
            continue
        reset = getattr(module, "reset_parameters", None) or getattr(
            module, "_reset_parameters", None
        )
        if owner is not None:
            # transformers keeps each family's initialiser on the model.
            owner._init_weights(module)  # type: ignore[operator]
        if reset is not None and (owner is None or any(map(_is_unset, own))):
            reset()


def _children_first(
    module: nn.Module, owner: nn.Module | None, seen: set[nn.Module]
) -> Iterator[tuple[nn.Module, nn.Module | None]]:
    if module not in seen:
        seen.add(module)
        owner = module if hasattr(module, "_init_weights") and hasattr(module, "config") else owner
        for child in module.children():
            yield from _children_first(child, owner, seen)
        yield module, owner


def _is_unset(tensor: Tensor) -> bool:
    own = _holds_unset(local_elements(tensor).detach())
    # Every rank must answer alike, and some hold no part of it.
    return (
        [1] in tensor.spec.mesh.host_world.gather_numbers([own])
        if isinstance(tensor, Sharded)
        else own
    )


def _holds_unset(tensor: Tensor) -> bool:
    if is_inexact(tensor):
        return bool(tensor.isnan().any())
    return tensor.dtype.is_signed and bool((tensor == _unset(tensor.dtype)).any())


def still_unset(model: nn.Module, mesh: Mesh) -> list[str]:
    """The names of the tensors that nothing has initialised or loaded."""
    named = [*model.named_parameters(), *model.named_buffers()]
    own = [name for name, tensor in named if _holds_unset(local_elements(tensor).detach())]
    return list(
        dict.fromkeys(name for names in mesh.host_world.gather_objects(own) for name in names)
    )


def buffers_of(model: nn.Module) -> Iterator[Tensor]:
    tables = (own_buffers(module).values() for module in model.modules())
    yield from {id(b): b for table in tables for b in table if b is not None}.values()
