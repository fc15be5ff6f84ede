"""A recipe's text with the command line's settings over it. Reading it needs no torch."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from isotrain.config import syntax
from isotrain.config.document import Node
from isotrain.errors import InputError

_COMMAND_LINE = Path("the command line")
_MOST_LAYERS = 4096
_DEPTH = re.compile(r"(\w+_)?(depth|layers|blocks)|n_layer")


def read_document(path: Path, settings: Sequence[str] = ()) -> Node:
    """The tree in a YAML, JSON or TOML file, with `key.path=value` settings over it."""
    root = syntax.parse(path)
    for setting in settings:
        root = _with_setting(root, setting)
    _check_depths(root["model"])
    return root


def _check_depths(node: Node) -> None:
    if isinstance(node.value, list):
        for item in node.value:
            _check_depths(item)
    elif isinstance(node.value, dict):
        for key, item in node.value.items():
            count = item.plain() if _DEPTH.fullmatch(key) else None
            if isinstance(count, int | float) and count > _MOST_LAYERS:
                raise item.error(f"{count} layers are past the limit of {_MOST_LAYERS}.")
            _check_depths(item)


def _with_setting(root: Node, setting: str) -> Node:
    name, equals, text = (part.strip() for part in setting.partition("="))
    if not equals or not all(name.split(".")):
        raise InputError(
            f"Cannot read --set {setting!r}. Write key=value, as in optimizer.lr=1e-3."
        )
    if name.count(".") >= syntax.MAX_DEPTH:
        raise InputError(f"A key of --set is past the limit of {syntax.MAX_DEPTH} levels.")
    # Only brackets and quotes start YAML, so that a path may hold `#` or `: `.
    if text.startswith(("[", "{", "'", '"')) or text in ("null", "~"):
        value = syntax.parse_yaml(text, _COMMAND_LINE)
    else:
        value = Node(text or None, _COMMAND_LINE)
    return _replaced(root, name.split("."), _without_lines(value, name))


def _without_lines(node: Node, name: str) -> Node:
    value = node.value
    if isinstance(value, dict):
        value = {key: _without_lines(item, f"{name}.{key}") for key, item in value.items()}
    elif isinstance(value, list):
        value = [_without_lines(item, name) for item in value]
    return Node(value, _COMMAND_LINE, 0, name)


def _replaced(node: Node, keys: Sequence[str], new: Node) -> Node:
    if not keys:
        return new
    if isinstance(node.value, list):
        if not keys[0].isdecimal() or int(keys[0]) >= len(node.value):
            raise new.error(f"{node.name} is a list, with items 0 to {len(node.value) - 1}.")
        items = list(node.value)
        items[int(keys[0])] = _replaced(items[int(keys[0])], keys[1:], new)
        return dataclasses.replace(node, value=items)
    if isinstance(node.value, str) and node.name in ("layout", "precision"):
        raise new.error(f"give the whole {node.name}, as in --set {node.name}={node.value}.")
    entries = {"type": node} if isinstance(node.value, str) else node.entries()
    child = entries.get(keys[0]) or Node(None, new.file, 0, f"{node.name}.{keys[0]}".lstrip("."))
    return dataclasses.replace(node, value=entries | {keys[0]: _replaced(child, keys[1:], new)})
