"""A recipe file, read into one checked value."""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from isotrain.config import Precision
from isotrain.config.document import Node
from isotrain.errors import InputError
from isotrain.formats.files import locate
from isotrain.formats.remote import RemotePath
from isotrain.layout import Layout
from isotrain.tracking import Trackers
from isotrain.trainer.recipe import registry
from isotrain.trainer.recipe.document import read_document
from isotrain.trainer.recipe.entries import Entry, place, plain, read_entry

_COUNTS = ("batch_size", "epochs", "max_steps", "stop_at", "evaluate_every", "report_every")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The keys of a recipe, which docs/recipes.md describes."""

    home: Path
    imports: tuple[str, ...] = ()
    seed: int = 0
    model: Entry
    data: Entry
    held_out: Entry | float | None = None
    batch_size: int
    shuffle: bool = True
    workers: int = 0
    loss: Entry | None = None
    optimizer: Entry
    decay_vectors: bool = True
    schedule: Entry | None = None
    clip_norm: float | None = None
    epochs: int | None = None
    max_steps: int | None = None
    stop_at: int | None = None
    evaluate_every: int | None = None
    report_every: int = 10
    hooks: tuple[Entry, ...] = ()
    processes: int | None = None
    layout: Layout | None = None
    precision: Precision | None = None
    exact_random: bool = False
    log_with: tuple[str, ...] = ()
    folder: Path

    def as_data(self) -> dict[str, Any]:
        """Every key, as plain values that read back as this recipe from any folder."""
        return {field.name: plain(getattr(self, field.name)) for field in dataclasses.fields(self)}

    def as_yaml(self) -> str:
        yaml, text = YAML(), io.StringIO()
        yaml.width = 4096
        yaml.dump(self.as_data(), text)
        return text.getvalue()


def read_recipe(path: Path, settings: Sequence[str] = ()) -> Recipe:
    """The recipe in a YAML, JSON or TOML file, with `key.path=value` settings over it."""
    return recipe_in(read_document(path, settings), path)


def recipe_in(root: Node, path: Path) -> Recipe:
    root.check_keys([field.name for field in dataclasses.fields(Recipe)])
    for key in ("model", "data", "optimizer", "batch_size"):
        if not root[key].given:
            raise InputError(f"{path} has no `{key}`, which every recipe needs.")
    home = _path(root["home"], path.resolve().parent) or path.resolve().parent
    values: dict[str, Any] = {
        "home": home,
        "imports": tuple(_import(node, home) for node in root["imports"].items()),
        "folder": _path(root["folder"], home) or Path("runs", path.stem).absolute(),
        "held_out": _held_out(root["held_out"], home),
        "hooks": tuple(read_entry("hook", node, home) for node in _listed(root["hooks"])),
        "seed": root["seed"].integer(0, 2**32 - 1),
        "workers": root["workers"].integer(0, 1024),
        "processes": root["processes"].integer(),
        "clip_norm": root["clip_norm"].number(positive=True),
        "log_with": tuple(filter(None, (node.text() for node in root["log_with"].items()))),
    }
    for kind in ("model", "data", "loss", "optimizer", "schedule"):
        values[kind] = read_entry(kind, root[kind], home) if root[kind].given else None
    values |= {key: root[key].integer() for key in _COUNTS}
    values |= {key: root[key].flag() for key in ("shuffle", "decay_vectors", "exact_random")}
    for key, parse in (("layout", Layout.parse), ("precision", Precision.parse)):
        text = _pairs(root[key])
        with root[key].blamed():
            values[key] = None if text is None else parse(text)
    with root["log_with"].blamed():
        Trackers(values["log_with"], is_main=False)
    if values["evaluate_every"] and values["held_out"] is None:
        raise root["evaluate_every"].error("there is nothing to evaluate on. Give `held_out`.")
    if not values["epochs"] and not values["max_steps"]:
        values["epochs"] = 1
    return Recipe(**{key: value for key, value in values.items() if value is not None})


def _path(node: Node, home: Path) -> Path | None:
    if not (text := node.text()):
        return None
    with node.blamed():
        path = locate(text)
    is_whole = path.is_absolute() or isinstance(path, RemotePath)
    return (path if is_whole else place(node, home) / path).resolve()


def _import(node: Node, home: Path) -> str:
    source = node.text() or ""
    source = str(_path(node, home)) if source.endswith(".py") else source
    with node.blamed():
        registry.load_module(source, home)
    return source


def _held_out(node: Node, home: Path) -> Entry | float | None:
    if isinstance(node.value, dict) or (node.text() or "0")[0].isalpha():
        return read_entry("data", node, home)
    if (share := node.number()) is not None and share >= 1:
        raise node.error("give a fraction of the data, below 1, or a `type` for other data.")
    return share or None


def _listed(node: Node) -> list[Node]:
    return [node] if isinstance(node.value, dict) else node.items()


def _pairs(node: Node) -> str | None:
    """A layout or a precision as text, which it may also be given as keys."""
    if not isinstance(node.value, dict):
        return node.text()
    pairs = [
        f"{item.text()}" if key == "dtype" else f"{key}={item.text()}"
        for key, value in node.value.items()
        for item in value.items()
    ]
    return ",".join(sorted(pairs, key=lambda pair: "=" in pair))
