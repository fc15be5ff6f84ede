"""Putting a checkpoint's state into a run. Everything is compared before anything changes."""

import copy
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from isotrain.checkpoint.agreement import listing
from isotrain.checkpoint.optimizers import OptimizerRestore
from isotrain.checkpoint.parts import boxes_of, fits, holds_alike, live_tensors, tied_names
from isotrain.checkpoint.run import DROPPED, GENERATORS, Registered, Run
from isotrain.checkpoint.source import Source, sharded_tensors
from isotrain.errors import InputError
from isotrain.formats.base import KeyPath, TensorInfo, numbered
from isotrain.formats.boxes import Box
from isotrain.formats.native.manifest import Training, of_rank
from isotrain.formats.tree import branches, unflatten

# What a script makes, as opposed to what the Engine adds for itself.
_USERS_OBJECT = re.compile(r"(scheduler|loader|object)(_\d+)?")


class Restore:
    """Making one changes nothing. `notes` says where the run will differ from the saved one."""

    def __init__(self, run: Run, source: Source) -> None:
        self._run, self.source = run, source
        self._manifest = source.manifest
        self.notes = list(source.notes)
        self._targets: list[tuple[str, Tensor]] = []
        training = self._manifest.training or Training()
        weights = [live_tensors(model) for model in run.models]
        problems = self._count("model", len(training.models), len(weights), required=True)
        problems += self._count(
            "optimizer", len(training.optimizers), len(run.optimizers), not source.converted
        )
        for number, (keys, tensors) in enumerate(zip(training.models, weights, strict=False)):
            problems += self._match(numbered("model", number), keys, tensors)
        loose = dict(run.loose_parameters(weights))
        present = {name: name for name in loose if name in self._manifest.tensors}
        if source.converted:
            self._note_absent([name for name in loose if name not in present])
            loose = {name: loose[name] for name in present}
        problems += self._match("optimizers", present, loose)
        saved = {id(tensor): self._manifest.tensors[key].info for key, tensor in self._targets}
        self._optimizers = []
        # A wrong model makes its optimizer wrong too, and saying both would hide the cause.
        pairs = [] if problems else zip(training.optimizers, run.optimizers, strict=False)
        for number, (stored, live) in enumerate(pairs):
            name = numbered("optimizer", number)
            self._optimizers.append(OptimizerRestore(name, stored, live, source, saved))
            problems += self._optimizers[-1].problems
            self.notes += self._optimizers[-1].notes
        if problems:
            raise InputError(
                f"{source.path} does not fit this run, so nothing was loaded.{problems}\n"
                "Prepare the same objects as the run that saved it, or use load_weights."
            )
        self._states = self._read_objects()
        source.fetch(self._needed())

    def _needed(self) -> Iterator[tuple[str, Box]]:
        for key, tensor in self._targets:
            yield from boxes_of(key, tensor)
        for optimizer in self._optimizers:
            yield from optimizer.needed()

    def load_objects(self) -> None:
        """Objects go first: unlike tensors, they may still refuse their state."""
        for name, (entry, state) in self._states.items():
            if name != GENERATORS:
                entry.object.load_state_dict(state)

    def load_tensors(self) -> None:
        for key, tensor in self._targets:
            self.source.fill(key, tensor)
        for optimizer in self._optimizers:
            optimizer.load()

    def finish(self) -> None:
        for model in self._run.models:
            model.loaded()
        for optimizer in self._run.optimizers:
            optimizer.loaded()
        if GENERATORS in self._states:
            entry, state = self._states[GENERATORS]
            entry.object.load_state_dict(state)

    def _count(self, kind: str, saved: int, live: int, required: bool) -> str:
        counts = f"{kind}s: {saved} saved, {live} prepared"
        if live > saved and required:
            return f"\n  {counts}"
        if live != saved:
            self.notes.append(f"{counts}; they are matched in order")
        return ""

    def _match(self, title: str, keys: dict[str, str], tensors: dict[str, Tensor]) -> str:
        missing, different, untied = [], [], []
        for names in tied_names(tensors):
            tensor, found = tensors[names[0]], [name for name in names if name in keys]
            if not found:
                missing.append(f"{names[0]}: {TensorInfo.of(tensor)}")
            elif not fits(info := self._manifest.tensors[keys[found[0]]].info, tensor):
                different.append(f"{found[0]}: {info} saved, {TensorInfo.of(tensor)} here")
            elif not self._are_tied([keys[name] for name in found], tensor):
                untied.append(" and ".join(found))
            else:
                self._targets.append((keys[found[0]], tensor))
        extra = [
            f"{name}: {self._manifest.tensors[key].info}"
            for name, key in keys.items()
            if name not in tensors
        ]
        return (
            listing(f"{title}, different", different)
            + listing(f"{title}, only here", missing)
            + listing(f"{title}, only in the checkpoint", extra)
            + listing(f"{title}, tied here but not in the checkpoint", untied)
        )

    def _are_tied(self, keys: list[str], tensor: Tensor) -> bool:
        """Other formats store a tied tensor once for each name, so there the values decide."""
        first, *others = dict.fromkeys(keys)
        if not others or not self.source.converted:
            return not others
        if not all(fits(self._manifest.tensors[key].info, tensor) for key in others):
            return False
        return all(holds_alike(tensor, self.source.read_into, first, key) for key in others)

    def _read_objects(self) -> dict[str, tuple[Registered, Any]]:
        objects, values = self._run.objects(), self._manifest.values
        saved = [n for n in values if _USERS_OBJECT.fullmatch(n) and values[n] != DROPPED]
        if extra := [name for name in saved if name not in objects]:
            self.notes.append(
                f"saved, but not prepared or registered before the load: {', '.join(extra)}"
            )
        states, flattened = {}, self._flattened()
        for name, entry in objects.items():
            if name in values and (rank := self._whose(name, entry)) is not None:
                own, sharded = of_rank(name, rank), {}
                if name != GENERATORS and self._has_tensors(name):
                    sharded = sharded_tensors(name, entry.object.state_dict())
                state = self.source.value(values[own], self._run.mesh.device, sharded)
                states[name] = entry, state
            elif name not in values and name in flattened:
                live = entry.object.state_dict()
                states[name] = entry, self._rebuilt(name, flattened[name], live)
        self._note_absent([name for name in objects if name not in values and name not in states])
        return states

    def _flattened(self) -> dict[str | int, dict[KeyPath, Any]]:
        """The encoded leaves of each object that another format has taken apart."""
        paths = self._manifest.paths
        leaves = {name: {"$tensor": name} for name in self._manifest.tensors}
        leaves |= self._manifest.values
        return branches({paths[name]: leaf for name, leaf in leaves.items() if paths.get(name)})

    def _rebuilt(self, name: str, leaves: dict[KeyPath, Any], live: Any) -> Any:
        """The state that `leaves` make up. Flattening loses types, which `live` supplies."""
        if () in leaves or any(str(path[0]).startswith("$") for path in leaves):
            return self.source.value(unflatten(leaves), self._run.mesh.device, {})
        below = branches(leaves)
        if all(isinstance(key, int) for key in below):
            known = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
            items = [
                self._rebuilt(f"{name}.{n}", below[n], known.get(int(n))) for n in sorted(below)
            ]
            return tuple(items) if isinstance(live, tuple) else items
        state = copy.copy(live) if isinstance(live, dict) else {}
        keys = {str(key): key for key in state}
        self._note_absent([f"{name}.{text}" for text in keys if text not in below])
        for text, branch in below.items():
            key = keys.get(str(text), text)
            state[key] = self._rebuilt(f"{name}.{text}", branch, state.get(key))
        return state

    def _has_tensors(self, name: str) -> bool:
        return any(key == name or key.startswith(f"{name}.") for key in self._manifest.tensors)

    def _whose(self, name: str, entry: Registered) -> int | None:
        """The rank whose saved state this one takes, if any."""
        mesh, ranks = self._run.mesh, self._manifest.ranks.get(name)
        if ranks is not None and self._manifest.mesh == mesh.sizes and mesh.job.rank < len(ranks):
            return ranks[mesh.job.rank]
        if entry.per_rank:
            return None
        # Generators that nobody seeded always differ, and a loader's state includes them.
        if ranks is not None and entry.kind not in (GENERATORS, "loader"):
            self.notes.append(
                f"{name} differed between the ranks of another layout; every rank took rank 0's"
            )
        return 0

    def _note_absent(self, names: list[str]) -> None:
        if names:
            self.notes.append(f"not in the checkpoint, and left unchanged: {', '.join(names)}")
