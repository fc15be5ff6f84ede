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


def attribute_tables(modules: Iterable[nn.Module]) -> list[Table]:
    """The live tables of the modules' plain attributes and buffers."""
    return [table for module in modules for table in (vars(module), own_buffers(module))]


def is_cache(value: Any) -> bool:
    """Whether this is one of transformers' key-value caches, or a layer of one."""
    return hasattr(type(value), "get_seq_length")


def cache_tensors(arguments: Any) -> list[Tensor]:
    """The tensors in the key-value caches among some arguments."""
    inside = [vars(leaf) for leaf in pytree.leaves(arguments) if is_cache(leaf)]
    return [*pytree.tensors(inside), *cache_tensors(inside)] if inside else []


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
