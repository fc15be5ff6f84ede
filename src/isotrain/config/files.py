"""Finds a config file, and tells whose it is."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path

from isotrain import environment
from isotrain.config import accelerate, colossalai, deepspeed, native, syntax
from isotrain.config.document import Node
from isotrain.config.settings import Config
from isotrain.errors import InputError

SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_ONLY_OURS = [key for key in native.KEYS if key not in deepspeed.KEYS.valid]


def load(path: str | Path | Config | None = None) -> Config:
    """The settings in `path`; by default in ISOTRAIN_CONFIG, the project's file or the user's."""
    if isinstance(path, Config):
        return path
    path = path or environment.setting("config") or find()
    return _with_launcher_flags(read(path) if path else Config())


def find() -> Path | None:
    """`isotrain.yaml` here or above, up to the repository's root; else the user's `config.yaml`."""
    here = Path.cwd()
    folders = [here, *here.parents]
    root = next((n for n, folder in enumerate(folders) if (folder / ".git").exists()), 0)
    stems = [folder / "isotrain" for folder in folders[: root + 1]]
    stems.append(environment.user_config_folder() / "config")
    return next(filter(None, map(with_any_suffix, stems)), None)


def with_any_suffix(stem: Path) -> Path | None:
    """The one config file of this name, in whichever language."""
    try:
        found = [path for suffix in SUFFIXES if (path := stem.with_suffix(suffix)).is_file()]
    except PermissionError:  # A container's user often cannot enter its home.
        return None
    if len(found) > 1:
        raise InputError(f"Both {found[0]} and {found[1]} are configs. Keep one.")
    return found[0] if found else None


def write(config: Config, path: Path, *, replace: bool = False) -> None:
    """Write isotrain's own file, whole or not at all."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"Cannot write {path}: end its name in one of {', '.join(SUFFIXES)}.")
    text, path = native.as_text(config, path.suffix.lower()), path.resolve()
    draft = path.with_name(f".{path.name}.new")
    try:
        if path.exists() and not replace:
            raise InputError(f"{path} exists. Add --force to replace it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def read(path: str | Path) -> Config:
    """The settings in one file."""
    path = Path(path).expanduser().absolute()
    if path.suffix.lower() == ".py":
        return dataclasses.replace(colossalai.read(path), path=path)
    root = syntax.parse(path)
    if not isinstance(root.value, dict | None):
        raise root.error("not a config: expected keys with values, such as `layout: zero=1`.")
    return dataclasses.replace(_reader_for(root)(root), path=path)


def _reader_for(root: Node) -> Callable[[Node], Config]:
    """The format that knows the most of the file's keys; among equals, the nearest to the rest."""
    formats: dict[Callable[[Node], Config], list[str]] = {
        native.read: native.KEYS,
        deepspeed.read: deepspeed.KEYS.valid,
        accelerate.read: accelerate.KEYS.valid,
    }
    keys = list(root.entries())[:100]

    def fit(reader: Callable[[Node], Config]) -> tuple[int, int]:
        unknown = [key for key in keys if key not in formats[reader]]
        near = sum(bool(get_close_matches(key, formats[reader], 1, 0.8)) for key in unknown)
        return -len(unknown), near

    reader = max(formats, key=fit)
    # DeepSpeed ignores unknown keys. But it reads only JSON, and these would be meant for isotrain.
    own = [key for key in keys if get_close_matches(key, _ONLY_OURS, 1, 0.8)]
    if reader is deepspeed.read and (own or root.file.suffix.lower() in (".yaml", ".yml", ".toml")):
        root.check_keys(formats[reader])
    return reader


def _with_launcher_flags(config: Config) -> Config:
    """Flags that the launcher passes on as variables beat the file."""

    def flag(name: str) -> Node:
        return Node(environment.setting(name), Path(f"ISOTRAIN_{name.upper()}"), line=0)

    loop = config.loop
    if steps := flag("gradient_accumulation_steps").integer():
        loop = dataclasses.replace(loop, gradient_accumulation_steps=steps)
    if (limit := flag("gradient_clipping").number()) is not None:
        loop = dataclasses.replace(loop, gradient_clipping=limit or None)
    compiles, device = flag("compile").flag(), flag("device")
    return dataclasses.replace(
        config,
        loop=loop,
        timeout=flag("timeout").number(positive=True) or config.timeout,
        compile=config.compile if compiles is None else compiles,
        cpu=device.is_word("cpu") if device.given else config.cpu,
    )
