"""Saving and resuming a run."""

import functools
import logging
import os
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from isotrain.checkpoint import saving
from isotrain.checkpoint.agreement import listing, on_each, on_main, require_same, together
from isotrain.checkpoint.capture import Capture, Plan
from isotrain.checkpoint.parts import is_whole_here
from isotrain.checkpoint.preemption import EXIT_STATUS, Preemption
from isotrain.checkpoint.restore import Restore
from isotrain.checkpoint.run import Registered, Run
from isotrain.checkpoint.source import Found, Source, find, sharded_tensors
from isotrain.errors import InputError, IsotrainError, IsotrainWarning, WarnOnce
from isotrain.formats import CheckpointError
from isotrain.formats.native import folders
from isotrain.formats.staging import local_path
from isotrain.runtime.group import Group
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.state import Stateful
from isotrain.torch_internals import tree_leaves

_log = logging.getLogger(__name__)

Location = str | os.PathLike[str]


class Checkpointer:
    """Covers `models`, `optimizers`, what is registered, and the random number generators.

    Every rank makes every call, except a save with `alone`, which involves no other rank.
    """

    def __init__(self, mesh: Mesh, is_trial: bool = False) -> None:
        self._mesh, self._is_trial = mesh, is_trial
        self._run = Run(mesh)
        self.models = self._run.models
        self.optimizers = self._run.optimizers
        self.loaded_step: int | None = None
        self._background = saving.Background()
        self._preemption = Preemption()
        weakref.finalize(self, self._preemption.stop).atexit = False
        self._root: Path | None = None
        # The roots that were saved to, each with its last `keep`, and those that a restart tries.
        self._keeps: dict[Path, int | None] = {}
        self._restart_roots: set[Path] = set()
        self._damaged: set[Path] = set()
        self._warn = WarnOnce()

    def register(self, kind: str, obj: Stateful, per_rank: bool = False) -> None:
        """Cover `obj`, as the next of its `kind`.

        Ranks get back their own states in the layout that saved them. In another, all get rank
        0's state, or, if the state is `per_rank` by design, keep what they have.
        """
        for method in ("state_dict", "load_state_dict"):
            if not callable(getattr(obj, method, None)):
                raise InputError(
                    f"A {type(obj).__name__} has no {method} method, so it cannot be checkpointed."
                )
        if kind == "object":
            # Refuse what cannot be stored now, not hours later at the first save.
            sharded_tensors(f"{type(obj).__name__}.state_dict()", obj.state_dict())
        if not any(entry.object is obj for entry in self._run.registered):
            self._run.registered.append(Registered(kind, obj, per_rank))

    @contextmanager
    def leaving_out(self, kind: str) -> Iterator[None]:
        """What is first registered inside, as this `kind`, is not covered."""
        entries, count = self._run.registered, len(self._run.registered)
        yield
        entries[count:] = [entry for entry in entries[count:] if entry.kind != kind]

    def save(
        self, root: Location, step: int, keep: int | None = None, blocking: bool = True
    ) -> Path:
        """Write `root/step-NNNNNNNN`, and then delete all but the newest `keep`."""
        self._mesh.rollcall.meet(f"save_state at step {step}")
        if keep is not None and (type(keep) is not int or keep < 1):
            raise InputError(f"keep={keep!r} is not valid: give 1 or more, or None to keep all.")
        folder = folders.step_folder(local_path(root), step)
        self._save(folder, step, keep, blocking, self._mesh.host_world)
        self._keeps[folder.parent.absolute()] = keep
        self._name_root(folder.parent.absolute())
        return folder

    def save_to(
        self, folder: Location, step: int, blocking: bool = True, alone: bool = False
    ) -> Path:
        """Write exactly `folder`, replacing a checkpoint there and leaving its other files."""
        if not alone:
            self._mesh.rollcall.meet(f"save_state at step {step}")
        group = self._alone() if alone else self._mesh.host_world
        self._save(local_path(folder), step, None, blocking, group)
        return local_path(folder)

    def load(self, path: Location, missing_ok: bool = False) -> Path | None:
        """Resume from a checkpoint, or a root's newest whole one. Returns the one that it was."""
        path = local_path(path)
        self._mesh.rollcall.meet("load_state")
        found = self._load(path, missing_ok, self._mesh.host_world)
        if found.is_root:
            if missing_ok:
                self._restart_roots.add(path.absolute())
            self._name_root(path.absolute())
        return found.source.path if found.source else None

    def wait(self) -> None:
        """Finish a background save, and raise if it failed."""
        self._background.wait()

    def close(self) -> None:
        self._preemption.stop()
        try:
            self._background.close()
        finally:
            for held in (self.models, self.optimizers, self._run.registered):
                held.clear()

    def at_step_boundary(self, step: int) -> None:
        """If any rank has had SIGTERM, save to the root that the job named, and exit."""
        if self._root is None or not self._any_rank_terminated():
            return
        self._preemption.saving = True
        try:
            self.wait()
        except IsotrainError:
            _log.warning("Saving again, since the last background save failed.")
        # One of several roots may be for chosen checkpoints, such as the best, which must stay.
        keep = self._keeps.get(self._root) if len(self._keeps) == 1 else None
        folder = self.save(self._root, step, keep)
        if self._mesh.job.rank == 0:
            _log.warning("Stopping on SIGTERM. The run is saved in %s.", folder)
            if not any(entry.kind == "loader" for entry in self._run.registered):
                _log.warning(
                    "No loader was prepared, so if this step's batch had been drawn, a resumed run "
                    "will skip it. To resume exactly, take batches from a prepared DataLoader."
                )
        raise SystemExit(EXIT_STATUS)

    def _any_rank_terminated(self) -> bool:
        mesh, call = self._mesh, "the end of a step"
        flags = mesh.rollcall.meet(call, [int(self._preemption.requested)])
        requested = max(flag for (flag,) in flags)
        model_ranks = mesh.along("control", *mesh.model_axes, host=True)
        if model_ranks.size > 1:
            requested = max(flag for (flag,) in model_ranks.gather_numbers([requested]))
        return bool(requested)

    def _name_root(self, root: Path) -> None:
        if root in self._restart_roots or self._root not in self._restart_roots:
            self._root = root
        self._preemption.listen()

    def _alone(self) -> Group:
        if not self._holds_everything():
            raise _not_alone(self._mesh)
        return Group("control", (self._mesh.job.rank,), 0, None, Counter())

    def _holds_everything(self) -> bool:
        """Whether no weight and no optimizer state is split between processes."""
        state = [self._run.weights(), [[o.parameters(), o.state()] for o in self.optimizers]]
        return all(map(is_whole_here, tree_leaves(state)))

    def _save(
        self, folder: Path, step: int, keep: int | None, blocking: bool, group: Group
    ) -> None:
        if self._is_trial:
            folder.mkdir(parents=True, exist_ok=True)
            return
        self.wait()
        folder, doing = folder.absolute(), f"Saving {folder}"
        groups = (group for live in self.optimizers for group in live.optimizer.param_groups)
        gradients = (p.grad for group in groups for p in group["params"])
        if self._mesh.phase.latest == "backward" and any(g is not None for g in gradients):
            self._warn(
                "accumulating",
                f"{folder} is saved between a backward pass and its optimizer step. Gradients are "
                "not saved, so a resumed run would lose them. Save only right after a step.",
            )
        plan = self._plan(folder, step, group, doing)
        self._damaged.discard(folder)
        if later := on_main(group, doing, lambda: self._later_steps(folder)):
            self._warn(
                f"later steps in {folder.parent}",
                f"{later[0]} is from an earlier run and has a higher step than {folder.name}, so "
                f"load_state would choose it. Delete it, or save this run under another root.",
            )
        if not blocking:
            together(group, doing, plan.detach)
        draft = on_main(group, doing, lambda: folders.Draft.begin(folder))

        def prune() -> None:
            if keep is not None:
                folders.prune(folder, keep, self._damaged)

        if blocking:
            saving.write(plan, draft, group, prune)
            return
        if group.size > 1:
            group = self._mesh.along("control", *self._mesh.sizes, purpose="checkpoint", host=True)
        self._background.start(functools.partial(saving.write, plan, draft, group, prune))

    def _plan(self, folder: Path, step: int, group: Group, doing: str) -> Plan:
        capture = on_each(group, doing, lambda: Capture(self._run, step))
        if group.size == 1 and capture.split_tensors():
            raise _not_alone(self._mesh)
        names, summaries = zip(*group.gather_objects((str(folder), capture.summary)), strict=True)
        require_same(group, "folder", list(names))
        return capture.plan(list(summaries), group.index)

    def _later_steps(self, folder: Path) -> list[Path]:
        if (step := folders.step_of(folder)) is None:
            return []
        steps = folders.steps_in(folder.parent)
        return [p for p in steps if (folders.step_of(p) or 0) > step and p not in self._damaged]

    def _load(self, path: Path, missing_ok: bool, group: Group) -> Found:
        self.wait()
        self.loaded_step = None
        require_same(group, "path", group.gather_objects(str(path.absolute())))
        found = find(path, group)
        if found.source is None:
            if missing_ok:
                return found
            problem = "does not exist."
            if path.exists():
                problem = "holds no checkpoint of a run. For weights alone, use load_weights."
            raise CheckpointError(path, f"{problem} To start afresh, pass missing_ok=True.")
        self._damaged.update(folder.absolute() for folder in found.damaged)
        if found.damaged:
            damage = listing("damaged", map(str, found.damaged.values()))
            message = f"Resuming from {found.source.path}, the newest whole checkpoint.{damage}"
            warnings.warn(message, IsotrainWarning, stacklevel=4)
        self._restore(found.source, group)
        return found

    def _restore(self, source: Source, group: Group) -> None:
        doing = f"Loading {source.path}"
        restore = on_each(group, doing, lambda: Restore(self._run, source))
        if restore.notes:
            message = f"This run will differ from the one in {source.path}."
            warnings.warn(message + listing("why", restore.notes), IsotrainWarning, stacklevel=5)
        together(group, doing, restore.load_objects)
        together(group, doing, restore.load_tensors)
        restore.finish()
        self.loaded_step = source.manifest.training.step if source.manifest.training else None


def _not_alone(mesh: Mesh) -> IsotrainError:
    return IsotrainError(
        f"In the layout '{mesh.layout}' no process holds the whole state, so one cannot save "
        "it alone. Make the call on every process, or use data parallelism with zero=0."
    )
