"""A `type:` entry, checked against the signature of what it names."""

from __future__ import annotations

import functools
import inspect
import math
import re
import sys
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import pydantic
import torch

from isotrain.config.document import Node
from isotrain.errors import suggest
from isotrain.torch_internals import tree_map_only
from isotrain.trainer.data.text import NameOrFolder
from isotrain.trainer.recipe import registry

# How many leading arguments the run supplies: the parameters, or the optimizer.
_SUPPLIED = {"optimizer": 1, "schedule": 1}
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Entry:
    """A factory and its typed arguments, which may be entries themselves."""

    kind: str
    type: str
    factory: registry.Factory
    node: Node
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)

    def takes(self, name: str) -> bool:
        return name in _signature(self.factory).parameters

    @property
    def arguments(self) -> dict[str, Any]:
        """Those that are given, by name. Not for an optimizer or a schedule."""
        return dict(_signature(self.factory).bind_partial(*self.args, **self.kwargs).arguments)

    def with_defaults(self, **defaults: Any) -> Entry:
        missing = {key: value for key, value in defaults.items() if key not in self.arguments}
        return replace(self, kwargs=self.kwargs | missing)

    def build(self, *supplied: Any) -> Any:
        args, kwargs = _built(self.args), _built(self.kwargs)
        if _is_loss_function(self.kind, self.factory):
            return functools.partial(_call_loss, self.factory, args, kwargs)
        try:
            return self.factory(*supplied, *args, **kwargs)
        except Exception as error:
            kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
            raise self.node.error(f"{kind}{error}") from error

    def as_data(self) -> dict[str, Any]:
        """Plain values that read back as this entry."""
        args = {"args": plain(self.args)} if self.args else {}
        return {"type": self.type, **args, **plain(self.kwargs)}


def read_entry(kind: str, node: Node, home: Path) -> Entry:
    """An entry is keys with a `type`, or the type alone. `args` lists positional arguments."""
    keys = {} if isinstance(node.value, str) else dict(node.entries())
    type_node = node if isinstance(node.value, str) else keys.pop("type", node["type"])
    if not (name := type_node.text()):
        raise node.error(f"give a `type`. {suggest('', registry.KINDS[kind].choices())}")
    with type_node.blamed():
        factory = registry.find(kind, name, home)
    signature = _signature(factory)
    skipped = 2 if _is_loss_function(kind, factory) else _SUPPLIED.get(kind, 0)
    parameters = list(signature.parameters.values())[skipped:]
    named = {p.name: p for p in parameters if p.kind not in _VARIADIC}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def value(item: Node, parameter: inspect.Parameter | None) -> Any:
        return _typed(item, _annotation(factory, parameter), kind, home)

    positional = keys.pop("args").items() if "args" in keys and "args" not in named else []
    leading = iter(p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    args = [value(item, next(leading, None)) for item in positional]
    for key, item in keys.items():
        if key not in named and not takes_any:
            raise item.error(f"{name} takes no {key!r}. {suggest(key, named) if named else ''}")
    kwargs = {key: value(item, named.get(key)) for key, item in keys.items()}
    implied = {"total_steps": 1} if kind == "schedule" and "total_steps" in named else {}
    try:
        signature.bind(*[None] * skipped, *args, **(implied | kwargs))
    except TypeError as error:
        raise node.error(f"{name}: {error}.") from None
    return Entry(kind, name, factory, node, args, kwargs)


def place(node: Node, home: Path) -> Path:
    """The folder that a relative path starts from: `home`, or for `--set` the current one."""
    return home if node.line else Path.cwd()


def plain(value: Any) -> Any:
    if isinstance(value, Entry):
        return value.as_data()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if isinstance(value, bool | int | float | None) else str(value)


def _call_loss(
    function: registry.Factory, args: Any, kwargs: Any, logits: Any, targets: Any
) -> Any:
    """Tensors among the arguments, such as class weights, follow the logits to their device."""
    args, kwargs = tree_map_only(
        torch.Tensor, lambda tensor: tensor.to(logits.device, non_blocking=True), (args, kwargs)
    )
    return function(logits, targets, *args, **kwargs)


def _is_loss_function(kind: str, factory: registry.Factory) -> bool:
    return kind == "loss" and not inspect.isclass(factory)


def _signature(factory: registry.Factory) -> inspect.Signature:
    try:
        return inspect.signature(factory)
    except ValueError:
        return inspect.signature(lambda *args, **kwargs: None)


def _annotation(factory: Any, parameter: inspect.Parameter | None) -> Any:
    annotation = parameter.annotation if parameter else Any
    if isinstance(annotation, str):
        owner = factory.func if isinstance(factory, functools.partial) else factory
        holder = type("Holder", (), {"__annotations__": {"value": annotation}})
        try:
            scope = vars(sys.modules[owner.__module__])
            return typing.get_type_hints(holder, scope, scope, include_extras=True)["value"]
        except (NameError, TypeError, AttributeError, KeyError):
            return Any
    return Any if annotation is inspect.Parameter.empty else annotation


def _typed(node: Node, annotation: Any, kind: str, home: Path) -> Any:
    """The value as the annotation wants it: `1` is a number for a rate, and text for a column."""
    guess = _guessed(node, kind, home)
    if _holds_entry(guess) or annotation is Any:
        return guess
    if annotation == NameOrFolder and (text := node.text()):
        folder = place(node, home) / Path(text).expanduser()
        return str(folder.resolve()) if folder.exists() else text
    numbers = isinstance(guess, list) and all(type(item) in (int, float) for item in guess)
    if numbers and annotation in (torch.Tensor, torch.Tensor | None):
        return _Vector(map(float, guess))
    try:
        config = pydantic.ConfigDict(arbitrary_types_allowed=True)
        adapter = pydantic.TypeAdapter(tuple[annotation], config=config)
    except (pydantic.PydanticUserError, TypeError):
        return guess
    problem = None
    candidates = (
        [_texts(node), guess]
        if _wants(annotation, str, Path) and not _is_open(guess, annotation)
        else [guess]
    )
    for candidate in candidates:
        # pydantic would read `true` as the number 1.
        if isinstance(candidate, bool) and not _wants(annotation, bool):
            continue
        try:
            (value,) = adapter.validate_python((candidate,))
        except pydantic.ValidationError as error:
            problem = error.errors()[0]["msg"].replace("Input should be", "expected")
            continue
        if not (isinstance(value, float) and math.isnan(value)):
            return _located(value, place(node, home))
        problem = "expected a number"
    raise node.error(f"{_texts(node)!r} is not valid: {problem or 'expected no true or false'}.")


class _Vector(list[float]):
    """A list that is built as a tensor, such as a loss's class weights."""


def _is_open(guess: Any, annotation: Any) -> bool:
    """Whether this is a mapping with values of any type, of which only the keys must be text."""
    return isinstance(guess, dict) and _wants(annotation, cast(type, Any))


def _wants(annotation: Any, *kinds: type) -> bool:
    return annotation in kinds or any(_wants(a, *kinds) for a in typing.get_args(annotation))


def _guessed(node: Node, kind: str, home: Path) -> Any:
    if isinstance(node.value, dict):
        if "type" in node.value:
            return read_entry(kind if kind in ("model", "data") else "model", node, home)
        return {key: _guessed(item, kind, home) for key, item in node.value.items()}
    if isinstance(node.value, list):
        return [_guessed(item, kind, home) for item in node.value]
    if node.value is None:
        return None
    if re.fullmatch(r"[-+]?\d[\d_]{0,30}(?<!_)", text := node.value.strip()):
        return int(text.replace("_", ""))
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        return float(text)
    return _WORDS.get(text.lower(), node.value)


def _texts(node: Node) -> Any:
    if isinstance(node.value, dict):
        return {key: _texts(item) for key, item in node.value.items()}
    return [_texts(item) for item in node.value] if isinstance(node.value, list) else node.value


def _holds_entry(value: Any) -> bool:
    items = list(value.values()) if isinstance(value, dict) else value
    return any(map(_holds_entry, items)) if isinstance(items, list) else isinstance(value, Entry)


def _located(value: Any, folder: Path) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_located(item, folder) for item in value)
    if not isinstance(value, Path):
        return value
    # A link to a file keeps its name, which tells the format. The Hub's cache is made of them.
    path = folder / value.expanduser()
    return path.parent.resolve() / path.name if path.is_file() else path.resolve()


def _built(value: Any) -> Any:
    if isinstance(value, Entry):
        return value.build()
    if isinstance(value, _Vector):
        return torch.tensor(list(value))
    if isinstance(value, dict):
        return {key: _built(item) for key, item in value.items()}
    return type(value)(map(_built, value)) if isinstance(value, list | tuple) else value
