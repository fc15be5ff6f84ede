"""The Engine under a front end."""

import sys
import warnings
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from torch import nn

from isotrain.engine import Engine
from isotrain.errors import InputError, IsotrainWarning

# The adapters override private methods, which any minor release may change.
TESTED = {
    "accelerate": "1.16",
    "lightning": "2.6",
    "sentence_transformers": "6.3",
    "transformers": "5.27",
    "trl": "1.21",
}
_OWNER = "_isotrain_owner"


@dataclass
class _Owner:
    engine: Engine
    options: dict[str, Any]

    def __reduce__(self) -> Any:
        # A copy of the model is a plain model.
        return tuple, ()


def engine_for(model: nn.Module | None, options: dict[str, Any]) -> Engine:
    """A model stays with the Engine of its first trainer, which may have sharded it."""
    given = {name: value for name, value in options.items() if value is not None}
    owner = getattr(model, "__dict__", {}).get(_OWNER)
    if not isinstance(owner, _Owner) or owner.engine.is_closed:
        owner = _Owner(Engine(view="global", **given), given)
    elif changed := [name for name in given if given[name] != owner.options.get(name)]:
        raise InputError(
            f"An earlier trainer has this model, with another {changed[0]}. Give both the same, or "
            "give this one copy.deepcopy(model)."
        )
    if model is not None:
        vars(model)[_OWNER] = owner
    return owner.engine


def check_versions(*packages: str) -> None:
    for package in filter(TESTED.__contains__, packages):
        if not f"{(version := metadata.version(package))}.".startswith(f"{TESTED[package]}."):
            warnings.warn(
                f"isotrain is tested with {package} {TESTED[package]}, and this is {version}. "
                "Compare a few steps with the same script under plain python, or install that "
                "release.",
                IsotrainWarning,
                stacklevel=2,
            )


def any_terminated(engine: Engine, is_terminated: bool) -> bool:
    """At the end of a step, whether any rank has had SIGTERM."""
    rollcall, call = engine.mesh.rollcall, "the end of a Trainer's step"
    return any(rollcall.meet_model(call, [1] in rollcall.meet_data(call, [int(is_terminated)])))


def announce(engine: Engine, batch: str) -> None:
    """People who come from DDP expect each process to add a batch of its own."""
    if (count := engine.num_processes) > 1:
        engine.print(
            f"isotrain: {count} processes, in the layout '{engine.layout}', train as one would. "
            f"{batch} is the global batch, and is not multiplied by {count}.",
            file=sys.stderr,
        )
