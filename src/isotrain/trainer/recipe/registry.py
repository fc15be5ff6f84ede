"""What a recipe's `type:` can name: registered factories, torch's own names, and import paths."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from isotrain import hooks, models, optim
from isotrain.errors import InputError, suggest
from isotrain.trainer import data
from isotrain.trainer.recipe.pretrained import pretrained

Factory = Callable[..., Any]
F = TypeVar("F", bound=Factory)


@dataclass(frozen=True)
class Kind:
    """One of the things that a recipe builds. Names not in `named` are sought in `modules`."""

    makes: tuple[type, ...]
    modules: tuple[ModuleType, ...] = ()
    named: dict[str, Factory] = field(default_factory=dict)

    def can_make(self, factory: Any) -> bool:
        """Whether a class is of this kind, or a function is declared to return one."""
        if inspect.isfunction(factory):
            factory = factory.__annotations__.get("return")
            if isinstance(factory, str):
                return factory.rpartition(".")[2] in (made.__name__ for made in self.makes)
        elif factory is Tensor:
            return False
        return inspect.isclass(factory) and issubclass(factory, self.makes)

    def choices(self) -> dict[str, Factory]:
        found = {
            name: value
            for module in reversed(self.modules)
            for name, value in vars(module).items()
            if not name.startswith("_") and self.can_make(value)
        }
        return found | self.named


KINDS = {
    "model": Kind((nn.Module,), (models, nn), {**models.PRESETS, "pretrained": pretrained}),
    "data": Kind(
        (torch.utils.data.Dataset,),
        named={
            "text": data.Text,
            "chat": data.Chat,
            "table": data.Table,
            "image_folder": data.ImageFolder,
            "python_docs": data.python_docs,
            "digits": data.digits,
        },
    ),
    "loss": Kind((nn.Module, Tensor), (nn.modules.loss, nn.functional)),
    "optimizer": Kind((torch.optim.Optimizer,), (optim, torch.optim)),
    "schedule": Kind((torch.optim.lr_scheduler.LRScheduler,), (optim, torch.optim.lr_scheduler)),
    "hook": Kind((hooks.Hook,), (hooks,)),
}


def register(kind: str, name: str | None = None) -> Callable[[F], F]:
    """A decorator that lets recipes name a class or function. They list its file in `imports`.

    Args:
        kind: `model`, `data`, `loss`, `optimizer`, `schedule` or `hook`.
        name: The name in recipes. By default its own.

    Examples:
        >>> @register("model", "probe")
        ... def probe(width: int = 64):
        ...     return torch.nn.Linear(width, 10)
    """
    if kind not in KINDS:
        raise InputError(f"A recipe has nothing of the kind {kind!r}. {suggest(str(kind), KINDS)}")

    def decorate(factory: F) -> F:
        key = name or factory.__name__
        if KINDS[kind].named.setdefault(key, factory) is not factory:
            raise InputError(f"There is already a {kind} named {key!r}. Choose another name.")
        return factory

    return decorate


def find(kind: str, name: str, home: Path) -> Factory:
    """The factory for a name in any case, a `package.module.Name`, or a `file.py:Name`."""
    choices = KINDS[kind].choices()
    if name in choices:
        return choices[name]
    if "." not in name and ":" not in name:
        for choice, factory in choices.items():
            if _loosely(choice) == _loosely(name):
                return factory
        raise InputError(f"there is no {kind} named {name!r}. {suggest(name, choices)}")
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    module = load_module(source, home)
    if not callable(found := getattr(module, attribute, None)):
        names = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{source} has no {attribute!r}. {suggest(attribute, names)}")
    # A recipe may call its author's code, but not whatever is installed, such as os.system.
    own = found.__module__ == module.__name__ and _is_beside(module, source, home)
    if not own and not KINDS[kind].can_make(found):
        base = KINDS[kind].makes[0].__name__
        raise InputError(
            f"{name} is neither a subclass of {base} nor a function annotated to return one. "
            f"To use it anyway, pass it to isotrain.trainer.register({kind!r})."
        )
    return cast(Factory, found)


def load_module(source: str, home: Path) -> ModuleType:
    """Import a `file.py`, or a module that is installed or in `home`."""
    folder, name, file = home, source, None
    if source.endswith(".py"):
        file = (home / Path(source).expanduser()).resolve()
        if not file.is_file():
            raise InputError(f"there is no file at {file}.")
        folder, name = file.parent, file.stem
    if "__main__" in name.split("."):
        raise InputError(f"{source} is a program, which importing would run.")
    # Last, so that a stray file beside a recipe cannot stand in for a library.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        module = import_module(name)
    except (ImportError, SyntaxError, ValueError, TypeError) as error:
        raise InputError(f"cannot import {source}: {error}.") from None
    if file and Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise InputError(f"another module is already named {name!r}. Rename {file}.")
    return module


def _is_beside(module: ModuleType, source: str, home: Path) -> bool:
    file = Path(getattr(module, "__file__", None) or "/").resolve()
    installed = any(file.is_relative_to(Path(p).resolve()) for p in (sys.prefix, sys.base_prefix))
    return not installed and (source.endswith(".py") or file.is_relative_to(home.resolve()))


def _loosely(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
