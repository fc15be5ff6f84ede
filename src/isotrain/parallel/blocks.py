"""Find the blocks that a model repeats: the units of sharding, recomputation and pipelining."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

_Named = tuple[str, nn.Module]


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The members of the model's outermost layer lists, by name, in the order of registration.

    A model without such a list is taken as a list of its own children.
    """
    found = list(_in_lists("", model))
    if not found and len(children := list(_callable_members("", model))) > 1:
        found = children
    first_names = {module: name for name, module in reversed(found)}
    return {name: module for name, module in found if first_names[module] == name}


def _members(prefix: str, module: nn.Module) -> list[_Named]:
    """The children that have weights."""
    return [
        (f"{prefix}.{name}" if prefix else name, child)
        for name, child in module.named_children()
        if next(child.parameters(), None) is not None
    ]


def _callable_members(prefix: str, module: nn.Module) -> Iterator[_Named]:
    for name, child in _members(prefix, module):
        if type(child).forward is nn.Module.forward:
            yield from _callable_members(name, child)
        else:
            yield name, child


def _in_lists(prefix: str, module: nn.Module) -> Iterator[_Named]:
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        for name, child in _members(prefix, module):
            yield from _in_lists(name, child)
        return
    members = list(_callable_members(prefix, module))
    kinds = Counter(type(child) for _, child in members)
    repeated = {type(child) for _, child in members if kinds[type(child)] > 1 and _has_parts(child)}
    for name, child in members:
        inner = [] if type(child) in repeated else list(_in_lists(name, child))
        if len(inner) > 1 and all(_has_parts(block) for _, block in inner):
            yield from inner
        elif not repeated or _has_parts(child):
            yield name, child


def _has_parts(module: nn.Module) -> bool:
    return bool(_members("", module))
