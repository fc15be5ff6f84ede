"""Finds a config file, and tells whose it is."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from isotrain import environment
from isotrain.config import native, syntax
from isotrain.config.document import Node
from isotrain.config.settings import Config
from isotrain.errors import InputError

SUFFIXES = (".yaml", ".yml", ".json", ".toml")


def load(path: str | Path | Config | None = None) -> Config:
    """The settings in `path`; by default in ISOTRAIN_CONFIG, the project's file or the user's."""
    if isinstance(path, Config):
        return path
    path = path or environment.setting("config") or find()
    return _with_loop_flags(read(path) if path else Config())


def find() -> Path | None:
    """`isotrain.yaml` here or above, up to the repository's root; else the user's `config.yaml`."""
    here = Path.cwd()
    folders = [here, *here.parents]
    root = next((n for n, folder in enumerate(folders) if (folder / ".git").exists()), 0)
    stems = [folder / "isotrain" for folder in folders[: root + 1]]
    for stem in [*stems, environment.user_config_folder() / "config"]:
        found = [path for suffix in SUFFIXES if (path := stem.with_suffix(suffix)).is_file()]
        if len(found) > 1:
            raise InputError(f"Both {found[0]} and {found[1]} are configs. Keep one.")
        if found:
            return found[0]
    return None


def read(path: str | Path) -> Config:
    """The settings in one file."""
    path = Path(path).expanduser().absolute()
    return dataclasses.replace(native.read(syntax.parse(path)), path=path)


def _with_loop_flags(config: Config) -> Config:
    """The launcher passes on Accelerate's two flags for the loop, and they beat the file."""

    def flag(name: str) -> Node:
        return Node(environment.setting(name), Path(f"ISOTRAIN_{name.upper()}"), line=0)

    loop = config.loop
    if steps := flag("gradient_accumulation_steps").integer():
        loop = dataclasses.replace(loop, gradient_accumulation_steps=steps)
    if (limit := flag("gradient_clipping").number()) is not None:
        loop = dataclasses.replace(loop, gradient_clipping=limit or None)
    return dataclasses.replace(config, loop=loop)
