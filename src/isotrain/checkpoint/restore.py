"""Putting a checkpoint's state into a run. Everything is compared before anything changes."""

import copy
import re
from typing import Any

from torch import Tensor

from isotrain.checkpoint.agreement import listing
from isotrain.checkpoint.optimizers import OptimizerRestore
from isotrain.checkpoint.parts import fits, tied_names
from isotrain.checkpoint.run import GENERATORS, Registered, Run
from isotrain.checkpoint.source import Source, sharded_tensors
from isotrain.errors import InputError
from isotrain.formats.base import TensorInfo
from isotrain.formats.native.manifest import Training, numbered, of_rank

# What a script makes, as opposed to what the Engine adds for itself.
_USERS_OBJECT = re.compile(r"(scheduler|loader|object)(_\d+)?")


class Restore:
    """Making one changes nothing. `notes` says where the run will differ from the saved one."""

    def __init__(self, run: Run, source: Source) -> None:
        self._run, self._source = run, source
        self._manifest = source.manifest
        self.notes = list(source.notes)
        self._targets: list[tuple[str, Tensor]] = []
        training = self._manifest.training or Training()
        weights = run.weights()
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

    def load_objects(self) -> None:
        """Objects go first: unlike tensors, they may still refuse their state."""
        for name, (entry, state) in self._states.items():
            if name != GENERATORS:
                entry.object.load_state_dict(state)

    def load_tensors(self) -> None:
        for key, tensor in self._targets:
            self._source.fill(key, tensor)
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
            # Other formats store a tied tensor once for each name.
            elif len({keys[name] for name in found}) > 1 and not self._source.converted:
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

    def _read_objects(self) -> dict[str, tuple[Registered, Any]]:
        objects, values = self._run.objects(), self._manifest.values
        if extra := [n for n in values if _USERS_OBJECT.fullmatch(n) and n not in objects]:
            self.notes.append(
                f"saved, but not prepared or registered before the load: {', '.join(extra)}"
            )
        states = {}
        for name, entry in objects.items():
            if name in values and (rank := self._whose(name, entry)) is not None:
                own, sharded = of_rank(name, rank), {}
                if name != GENERATORS and self._has_tensors(name):
                    sharded = sharded_tensors(name, entry.object.state_dict())
                state = self._source.value(values[own], self._run.mesh.device, sharded)
                states[name] = entry, state
            elif self._source.converted and any(key.startswith(f"{name}.") for key in values):
                states[name] = entry, self._from_leaves(name, entry.object.state_dict())
        self._note_absent([name for name in objects if name not in values and name not in states])
        return states

    def _from_leaves(self, name: str, live: Any) -> Any:
        """State that another format flattened, put back in the shape that the live state has."""
        if name in self._manifest.values:
            return self._source.value(self._manifest.values[name], self._run.mesh.device, {})
        if name in self._manifest.tensors:
            return self._source.value({"$tensor": name}, self._run.mesh.device, {})
        if not isinstance(live, dict | list):
            self._note_absent([name])
            return live
        state = copy.copy(live)
        for key, item in live.items() if isinstance(live, dict) else enumerate(live):
            state[key] = self._from_leaves(f"{name}.{key}", item)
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
