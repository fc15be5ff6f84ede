"""Everything that a checkpoint covers, and the names that it goes under."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isotrain.formats.base import numbered
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.state import ModelState, OptimizerState, Stateful, shared_state

GENERATORS = "generators"
# The state of a loader that the script had let go of by the time of the save.
DROPPED = {"dropped": True}


@dataclass(frozen=True)
class Registered:
    kind: str
    object: Stateful
    per_rank: bool = False


@dataclass
class Run:
    mesh: Mesh
    models: list[ModelState] = field(default_factory=list)
    optimizers: list[OptimizerState] = field(default_factory=list)
    registered: list[Registered] = field(default_factory=list)

    def objects(self) -> dict[str, Registered]:
        """In the order of loading: the generators last, since the others may draw from them."""
        objects, counts = {}, Counter[str]()
        for entry in self.registered:
            objects[numbered(entry.kind, counts[entry.kind])] = entry
            counts[entry.kind] += 1
        for number, model in enumerate(self.models):
            for path, module in model.module.named_modules():
                if type(module).get_extra_state is not nn.Module.get_extra_state:
                    name = f"extra_state.{numbered('model', number)}.{path}".removesuffix(".")
                    objects[name] = Registered("extra_state", _ExtraState(module))
        for number, live in enumerate(self.optimizers):
            if not type(live.optimizer).__module__.startswith(("torch.optim.", "isotrain.")):
                name = f"extra_state.{numbered('optimizer', number)}"
                objects[name] = Registered("extra_state", _OptimizerExtras(live.optimizer))
        objects[GENERATORS] = Registered(GENERATORS, _Generators(self.mesh.device))
        return objects

    def weights(self) -> list[dict[str, Tensor]]:
        return [model.tensors() for model in self.models]

    def loose_parameters(self, weights: list[dict[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Parameters that are in an optimizer and in no model, such as a learned temperature."""
        seen = {id(tensor): tensor for tensors in weights for tensor in tensors.values()}
        for number, optimizer in enumerate(self.optimizers):
            for group in optimizer.parameters():
                for name, parameter in group.items():
                    if id(parameter) not in seen:
                        seen[id(parameter)] = parameter
                        yield f"{numbered('optimizer', number)}.parameters.{name}", parameter


@dataclass(frozen=True)
class _ExtraState:
    module: nn.Module

    def state_dict(self) -> Any:
        return self.module.get_extra_state()

    def load_state_dict(self, state: Any) -> None:
        self.module.set_extra_state(state)


@dataclass(frozen=True)
class _OptimizerExtras:
    """What an optimizer from outside torch keeps beside its groups and its parameters' state."""

    optimizer: torch.optim.Optimizer

    def state_dict(self) -> dict[str, Any]:
        added = dict(self.optimizer.state_dict())
        for usual in ("state", "param_groups"):
            added.pop(usual, None)
        return {"added": added, "shared": shared_state(self.optimizer)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["added"]:
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), **state["added"]})
        self.optimizer.state.update(state["shared"])


@dataclass(frozen=True)
class _Generators:
    """The process's default random number generators."""

    device: torch.device

    def state_dict(self) -> dict[str, Any]:
        version, words, gaussian = random.getstate()
        state = {
            "torch": torch.get_rng_state(),
            "numpy": np.random.get_state(legacy=False),
            "python": (version, np.array(words, dtype=np.uint32), gaussian),
        }
        if (kind := self.device.type) != "cpu":
            state[kind] = torch.get_device_module(kind).get_rng_state(self.device)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        torch.set_rng_state(state["torch"])
        np.random.set_state(state["numpy"])
        version, words, gaussian = state["python"]
        random.setstate((version, tuple(words.tolist()), gaussian))
        if (kind := self.device.type) in state:
            torch.get_device_module(kind).set_rng_state(state[kind], self.device)
