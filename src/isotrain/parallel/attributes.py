"""What modules remember between calls, so that an extra run of a block leaves no trace."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from isotrain import pytree
from isotrain.batch.states import with_state_of
from isotrain.torch_internals import own_buffers

Table = dict[str, Any]
Path = tuple[Any, ...]


def attribute_tables(modules: Iterable[nn.Module]) -> list[Table]:
    """The live tables of the modules' plain attributes and buffers."""
    return [table for module in modules for table in (vars(module), own_buffers(module))]


def is_cache(value: Any) -> bool:
    """Whether this is one of transformers' key-value caches, or a layer of one."""
    return hasattr(type(value), "get_seq_length")


def tensors_by_path(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """The tensors in lists, dicts and key-value caches, each with the keys that lead to it."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, dict | list | tuple) or is_cache(value):
        entries = vars(value) if is_cache(value) else value
        for key, entry in entries.items() if isinstance(entries, dict) else enumerate(entries):
            yield from tensors_by_path(entry, (*path, key))


def at_path(value: Any, path: Path) -> Any:
    for key in path:
        value = (vars(value) if is_cache(value) else value)[key]
    return value


def copied(arguments: Any, clone: bool = False) -> Any:
    """The same values in new lists, dicts and caches, which the model may go on to change."""

    def copy_of(leaf: Any) -> Any:
        if clone and isinstance(leaf, Tensor):
            return with_state_of(leaf, leaf.clone())
        if not is_cache(leaf):
            return leaf
        cache = copy.copy(leaf)
        vars(cache).update(copied(vars(leaf), clone))
        return cache

    return pytree.map_leaves(copy_of, arguments)


@contextmanager
def rewound(tables: list[Table], earlier: list[Table] | None = None) -> Iterator[None]:
    """Inside, the tables hold their `earlier` entries. Whatever is assigned there is undone."""
    present = [table.copy() for table in tables]
    _fill(tables, earlier or present)
    try:
        yield
    finally:
        _fill(tables, present)


def _fill(tables: list[Table], contents: list[Table]) -> None:
    for table, entries in zip(tables, contents, strict=True):
        for name in table.keys() - entries.keys():
            del table[name]
        table.update(entries)
