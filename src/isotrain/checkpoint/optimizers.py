"""Restoring an optimizer, whose state is stored by parameter name."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from isotrain.checkpoint.agreement import listing
from isotrain.checkpoint.source import Source
from isotrain.formats.base import TensorInfo
from isotrain.formats.boxes import Box, box_at, full_box
from isotrain.formats.native.manifest import Optimizer
from isotrain.sharding.state import OptimizerState, shared_state

# These choose a kernel for this machine and layout. They are not part of the experiment.
_OF_THE_MACHINE = frozenset(["fused", "foreach", "capturable", "differentiable", "param_names"])
_ADDED_BY_SCHEDULERS = frozenset(
    ["initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"]
)


class OptimizerRestore:
    """Making one changes nothing. `saved` gives each parameter's stored form, by its id."""

    def __init__(
        self,
        title: str,
        stored: Optimizer,
        live: OptimizerState,
        source: Source,
        saved: dict[int, TensorInfo],
    ) -> None:
        self._stored, self._live, self._source, self._saved = stored, live, source, saved
        self._groups = live.parameters()
        self._parameters = {name: p for group in self._groups for name, p in group.items()}
        self._names = {name: name for name in self._parameters}
        if stored.by_position:
            positions = [name for group in stored.groups for name in group.params]
            self._names = dict(zip(positions, self._parameters, strict=False))
        self.problems = listing(title, self._other_kind() or self._other_parameters())
        self.notes = [] if stored.groups else [f"{title} kept its settings, as none were saved"]
        self._settings = [
            {key: self._value(tree) for key, tree in group.settings.items()}
            for group in stored.groups
        ]

    def needed(self) -> Iterator[tuple[str, Box]]:
        """What `load` will read."""
        tensors = self._source.manifest.tensors
        for name, slots in self._stored.state.items():
            for slot, key in slots.items():
                if key not in tensors:
                    self._value(self._source.manifest.values[key])
                elif spec := self._live.state_spec(self._names[name], slot, tensors[key].shape):
                    local = torch.empty(spec.stop - spec.start, device="meta")
                    yield from ((key, box_at(at, box.shape)) for at, box in spec.boxes(local))
                else:
                    yield key, full_box(tensors[key].shape)

    def load(self) -> None:
        for group, settings in zip(self._live.optimizer.param_groups, self._settings, strict=False):
            for key in settings.keys() - _OF_THE_MACHINE:
                group[key] = _updated(group.get(key), settings[key])
        if (targets := self._existing_tensors()) is not None:
            for key, tensor in targets:
                self._source.fill(key, tensor)
            return
        shared = shared_state(self._live.optimizer)
        self._live.clear()
        self._live.optimizer.state.update(shared)
        for stored_name, slots in self._stored.state.items():
            for slot, key in slots.items():
                self._load_slot(self._names[stored_name], slot, key)

    def _existing_tensors(self) -> list[tuple[str, Tensor]] | None:
        """The live state, if it has the saved form: freeing it for new would fragment memory."""
        live = {
            (n, slot): v for n, slots in self._live.state().items() for slot, v in slots.items()
        }
        targets, tensors = [], self._source.manifest.tensors
        for name, slots in self._stored.state.items():
            for slot, key in slots.items():
                tensor = live.pop((self._names[name], slot), None)
                if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
                    return None
                if key not in tensors or tensors[key].info != TensorInfo.of(tensor):
                    return None
                targets.append((key, tensor))
        return None if live else targets

    def _load_slot(self, name: str, slot: str, key: str) -> None:
        manifest = self._source.manifest
        # torch counts steps in a float32 tensor, and other frameworks in integers.
        recount = slot == "step" and self._source.converted and self._is_torchs()
        if key in manifest.tensors:
            info = manifest.tensors[key].info
            dtype = self._dtype(name, slot, info.dtype)
            dtype = torch.float32 if recount and not dtype.is_floating_point else dtype
            self._source.fill(key, self._allocate(name, slot, info.shape, dtype))
        elif recount:
            count = self._value(manifest.values[key])
            self._live.allocate(name, slot, (), torch.float32).fill_(count)
        else:
            self._live.assign(name, slot, self._value(manifest.values[key]))

    def _allocate(self, name: str, slot: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Fused optimizers pair elements by their place in memory, also under `channels_last`."""
        tensor, parameter = self._live.allocate(name, slot, shape, dtype), self._parameters[name]
        if tensor.shape == parameter.shape and not parameter.is_contiguous():
            tensor = torch.empty_like(parameter, dtype=dtype)
            self._live.assign(name, slot, tensor)
        return tensor

    def _is_torchs(self) -> bool:
        return any(
            kind.__module__.startswith("torch.optim.") and kind is not torch.optim.Optimizer
            for kind in type(self._live.optimizer).__mro__
        )

    def _dtype(self, name: str, slot: str, dtype: torch.dtype) -> torch.dtype:
        """State that had its parameter's dtype follows the parameter to a new one."""
        parameter = self._parameters[name]
        before = self._saved.get(id(parameter))
        follows = before is not None and before.dtype == dtype and slot != "step"
        return parameter.dtype if follows else dtype

    def _value(self, tree: Any) -> Any:
        device = next((p.device for p in self._parameters.values()), torch.device("cpu"))
        return self._source.value(tree, device, {})

    def _other_kind(self) -> list[str]:
        optimizer, stored = self._live.optimizer, self._stored
        kind = type(optimizer).__name__
        if stored.kind is not None:
            return [] if stored.kind == kind else [f"{stored.kind} saved, {kind} here"]
        if not stored.groups:
            return []
        # Releases of torch add settings, but do not also remove some.
        theirs = stored.groups[0].settings.keys() - _OF_THE_MACHINE - _ADDED_BY_SCHEDULERS
        unknown = sorted(theirs - optimizer.param_groups[0].keys())
        if unknown and optimizer.defaults.keys() - _OF_THE_MACHINE - theirs:
            return [f"saved with {', '.join(unknown)}, which {kind} does not have"]
        return []

    def _other_parameters(self) -> list[str]:
        stored, problems = self._stored, []
        sizes = [len(group.params) for group in stored.groups], [len(g) for g in self._groups]
        if stored.groups and (
            len(sizes[0]) != len(sizes[1]) or (stored.by_position and sizes[0] != sizes[1])
        ):
            return [f"groups of {sizes[0]} parameters saved, and of {sizes[1]} here"]
        for number, (theirs, ours) in enumerate(zip(stored.groups, self._groups, strict=False)):
            names = dict.fromkeys(self._names.get(name, name) for name in theirs.params)
            problems += [f"{n} is in group {number} only here" for n in ours if n not in names]
            problems += [f"{n} was in group {number} when saved" for n in names if n not in ours]
        if problems:
            return problems
        tensors = self._source.manifest.tensors
        for stored_name, slots in stored.state.items():
            if (name := self._names.get(stored_name)) is None:
                problems.append(f"{stored_name} has saved state, but is not optimized here")
                continue
            shapes = {tensors[key].shape for key in slots.values() if key in tensors} - {()}
            shape = tuple(self._parameters[name].shape)
            if stored.by_position and len(shapes) == 1 and shapes != {shape}:
                problems.append(f"{name} is {list(shape)}, but its state is {list(shapes.pop())}")
        return problems


def _updated(live: Any, saved: Any) -> Any:
    """`saved`, written into the tensors of `live` if it has some: a scheduler may hold them."""
    if isinstance(live, Tensor) and isinstance(saved, int | float):
        return live.detach().fill_(saved)
    if isinstance(live, tuple) and isinstance(saved, tuple | list) and len(live) == len(saved):
        return tuple(map(_updated, live, saved))
    return saved
