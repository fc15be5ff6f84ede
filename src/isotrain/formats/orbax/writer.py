"""Writes a tree as plain zarr 2 with no device placement, so that it restores on any mesh."""

import json
import time
from pathlib import Path
from typing import Any

import torch

from isotrain.errors import InputError
from isotrain.formats.base import Contents, KeyPath, Writer
from isotrain.formats.orbax import metadata
from isotrain.formats.orbax.arrays import ZARR_CODES, write_array
from isotrain.formats.side_files import write_side_files

_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_SCALAR_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_RESERVED = {
    metadata.TREE_FILE,
    metadata.STEP_FILE,
    metadata.SHARDING_FILE,
    metadata.STRINGS_FILE,
    metadata.COMMIT_FILE,
    "manifest.ocdbt",
}


def nested_paths(names: list[str]) -> dict[str, KeyPath]:
    """Dotted names as nested dicts. `a.b` stays one key if there is also a leaf `a`."""
    leaves = set(names)
    paths: dict[str, KeyPath] = {}
    for name in names:
        keys = name.split(".")
        clashes = any(".".join(keys[:end]) in leaves for end in range(1, len(keys)))
        paths[name] = (name,) if clashes or "" in keys else tuple(keys)
    return paths


def is_storable(value: Any) -> bool:
    """Whether JSON gives `value` back, but for tuples, which become lists."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_storable(child) for key, child in value.items())
    if isinstance(value, list | tuple):
        return all(map(is_storable, value))
    return value is None or isinstance(value, int | float | str)


class OrbaxWriter(Writer):
    def __init__(self, folder: Path, contents: Contents) -> None:
        super().__init__(folder, contents)
        for name in [*contents.tensors, *contents.values]:
            parts = name.replace("\\", "/").split("/")
            if {"", ".", ".."} & set(parts) or parts[0] in _RESERVED or not name.isprintable():
                raise InputError(f"Orbax cannot name a folder {name!r}. Rename it with --rules.")
        for name, info in contents.tensors.items():
            if info.numel == 0 or info.dtype not in ZARR_CODES:
                raise InputError(f"Orbax cannot hold {name!r}, {info}. Drop it with --rules.")

    def _write(self, name: str, tensor: torch.Tensor) -> None:
        write_array(self.folder / name, tensor)

    def _finish(self) -> None:
        contents = self.contents
        paths = nested_paths([*contents.tensors, *contents.values]) | contents.paths
        kinds = dict.fromkeys(contents.tensors, "np.ndarray")
        strings, carried = {}, []
        for name, value in contents.values.items():
            if value is None or value == {} or value in ([], ()):
                kinds[name] = "None" if value is None else "Dict" if value == {} else "List"
            elif isinstance(value, str):
                kinds[name], strings[name] = "string", value
            else:
                carried.append((paths[name], value))
                if type(value) in _SCALAR_DTYPES and not abs(value) >= 2**63:
                    kinds[name] = "scalar"
                    number = torch.tensor(value, dtype=_SCALAR_DTYPES[type(value)])
                    write_array(self.folder / name, number)
        entries = _closing_gaps({paths[name]: kind for name, kind in kinds.items()})
        optimizers = contents.training.optimizers if contents.training else []
        groups = [g for optimizer in optimizers for g in optimizer.param_groups if is_storable(g)]
        custom = {"isotrain": {"values": carried, "param_groups": groups}}
        tree = {
            "tree_metadata": {
                str(tuple(map(str, path))): _entry(path, entries[path])
                for path in sorted(entries, key=_tree_order)
            },
            "use_ocdbt": False,
            "use_zarr3": False,
            "store_array_data_equal_to_fill_value": True,
            "custom_metadata": custom if carried or groups else None,
        }
        now = time.time_ns()
        step = {
            "item_handlers": _HANDLER,
            "init_timestamp_nsecs": now,
            "commit_timestamp_nsecs": now,
        }
        write_side_files(self.folder, contents.files)
        (self.folder / metadata.TREE_FILE).write_text(json.dumps(tree))
        (self.folder / metadata.STEP_FILE).write_text(json.dumps(step))
        (self.folder / metadata.COMMIT_FILE).touch()
        if strings:
            (self.folder / metadata.STRINGS_FILE).write_text(json.dumps(strings))


def _closing_gaps(entries: dict[KeyPath, str]) -> dict[KeyPath, str]:
    """Orbax needs every place in a list, so those that a selection emptied hold None."""
    nodes = {path[:end] for path in entries for end in range(1, len(path) + 1)}
    gaps = {}
    for node in nodes:
        if isinstance(index := node[-1], int):
            if index > len(nodes) + 2**16:
                raise InputError(f"The list index of {node} is beyond any real tree.")
            while index > 0 and (*node[:-1], index - 1) not in nodes:
                index -= 1
                gaps[(*node[:-1], index)] = "None"
    return entries | gaps


def _tree_order(path: KeyPath) -> list[tuple[bool, str | int]]:
    return [(isinstance(key, str), key) for key in path]


def _entry(path: KeyPath, kind: str) -> dict[str, Any]:
    keys = [
        {
            "key": str(key),
            "key_type": metadata.SEQUENCE_KEY if isinstance(key, int) else metadata.DICT_KEY,
        }
        for key in path
    ]
    value = {"value_type": kind, "skip_deserialize": kind in ("None", "Dict", "List")}
    return {"key_metadata": keys, "value_metadata": value}
