"""Saving and resuming a run."""

import functools
import logging
import os
import warnings
import weakref
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import Tensor

from isotrain import environment
from isotrain.checkpoint import replicas, saving
from isotrain.checkpoint.agreement import listing, on_each, on_main, require_same, together
from isotrain.checkpoint.capture import Capture, Plan, Summary, require_same_structure
from isotrain.checkpoint.claims import Claim, living_rival
from isotrain.checkpoint.parts import is_whole_here, trained
from isotrain.checkpoint.preemption import EXIT_STATUS, Preemption
from isotrain.checkpoint.restore import Restore
from isotrain.checkpoint.run import GENERATORS, Registered, Run
from isotrain.checkpoint.snapshot import Snapshot, sample
from isotrain.checkpoint.source import Found, find, sharded_tensors
from isotrain.errors import InputError, IsotrainError, IsotrainWarning, WarnOnce
from isotrain.formats import CheckpointError
from isotrain.formats.base import numbered
from isotrain.formats.files import locate
from isotrain.formats.native import folders
from isotrain.formats.stores import StoreError
from isotrain.runtime.group import Group
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.state import Stateful
from isotrain.torch_internals import tree_leaves, without_modes

_log = logging.getLogger(__name__)

_COMPARE_EVERY = 200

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
        self._preemption = Preemption(mesh.phase)
        weakref.finalize(self, self._preemption.stop).atexit = False
        self._claims: dict[Path, Claim] = {}
        self._release = weakref.finalize(self, _release, self._claims)
        self._compare_every = _compare_every()
        # Between two steps that something else keeps apart: the state at the end of the first.
        self._snapshot: Snapshot | None = None
        self._after_update: list[Tensor] = []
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
        if not self.covers(obj):
            self._run.registered.append(Registered(kind, obj, per_rank))

    def covers(self, obj: object) -> bool:
        """Whether `obj` is registered, or is the `item` of a wrapper that is."""
        held = (entry.object for entry in self._run.registered)
        return any(each is obj or getattr(each, "item", None) is obj for each in held)

    @contextmanager
    def leaving_out(self, kind: str) -> Iterator[None]:
        """What is first registered inside, as this `kind`, is not covered."""
        entries, count = self._run.registered, len(self._run.registered)
        yield
        entries[count:] = [entry for entry in entries[count:] if entry.kind != kind]

    @contextmanager
    def covering(
        self, models: Collection[object], optimizers: Collection[object]
    ) -> Iterator[None]:
        """Inside, only these modules and optimizers are covered, and no loader or scheduler.

        That is for a front end, which saves those itself.
        """
        whole = self._run
        self._run = Run(
            self._mesh,
            [each for each in whole.models if each.module in models],
            [each for each in whole.optimizers if each.optimizer in optimizers],
            [each for each in whole.registered if each.kind not in ("loader", "scheduler")],
        )
        try:
            yield
        finally:
            self._run = whole

    def small_objects(self) -> dict[str, Stateful]:
        """By name, what a run has of its own: the random number generators, and the loss scale."""
        kinds = ("random", "precision", GENERATORS)
        return {name: e.object for name, e in self._run.objects().items() if e.kind in kinds}

    def save(
        self, root: Location, step: int, keep: int | None = None, blocking: bool = True
    ) -> Path:
        """Write `root/step-NNNNNNNN`, and then delete all but the newest `keep`."""
        self._mesh.rollcall.meet(f"save_state at step {step}")
        if keep is not None and (type(keep) is not int or keep < 1):
            raise InputError(f"keep={keep!r} is not valid: give 1 or more, or None to keep all.")
        folder = folders.step_folder(locate(root), step)
        self._save(folder, folder.parent, step, keep, blocking, self._mesh.host_world)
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
        folder = locate(folder)
        try:
            self._save(folder, folder, step, None, blocking, group)
        finally:
            if blocking and (claim := self._claims.pop(folder.absolute(), None)):
                claim.release()
        return folder

    def load(self, path: Location, missing_ok: bool = False) -> Path | None:
        """Resume from a checkpoint, or a root's newest whole one. Returns the one that it was."""
        path = locate(path)
        self._mesh.rollcall.meet("load_state")
        found = self._load(path, missing_ok, self._mesh.host_world)
        if found.is_root:
            if missing_ok:
                self._restart_roots.add(path.absolute())
                self._look_for_rival(path.absolute())
            self._name_root(path.absolute())
        return found.opened.source.path if found.opened else None

    def wait(self) -> None:
        """Finish a background save, and raise if it failed."""
        self._background.wait()

    def close(self) -> None:
        self._preemption.stop()
        try:
            self._background.close()
        finally:
            self._release()
            self._snapshot = None
            for held in (self.models, self.optimizers, self._run.registered):
                held.clear()

    def after_update(self, is_counted: bool) -> None:
        """An optimizer has stepped, and the step `is_counted` if that is the first one."""
        self._snapshot, step = None, self._mesh.phase.step
        if self._root is not None:
            with without_modes():
                self._after_update = sample(self._run)
        every, group = self._compare_every, self._mesh.host_world
        if is_counted and group.size > 1 and every and step % every == 0:
            with without_modes():
                weights = {
                    f"{numbered('model', number)}.{name}": tensor
                    for number, model in enumerate(self.models)
                    for name, tensor in trained(model).items()
                }
                if drifted := replicas.differences(weights, group):
                    raise replicas.drift_error(drifted, step, "")

    def at_step_boundary(self, step: int) -> None:
        """If any rank has had SIGTERM, save to the root that the job named, and exit."""
        if self._root is not None and self._any_rank_terminated(self._mesh.rollcall.is_steady):
            self._save_and_exit(step)

    def pause(self, may_be_edited: bool) -> None:
        """At a step's boundary: an evaluation, or the end of an epoch, may delay the next one.

        Before an evaluation the weights `may_be_edited` for it, and are then not the run's.
        """
        if self._root is not None and not self._is_trial:
            expected = self._after_update if may_be_edited else None
            self._snapshot = Snapshot(self._run, self._mesh.phase.step, expected)

    def in_pause(self) -> None:
        """All ranks are here. If any has had SIGTERM, save the state at the last boundary."""
        snapshot, phase = self._snapshot, self._mesh.phase
        if snapshot is None or phase.in_lockstep or not self._any_rank_terminated():
            return
        with without_modes():
            if all(self._mesh.host_world.gather_objects(snapshot.is_intact())):
                self._save_and_exit(snapshot.step, snapshot.capture)
        self._snapshot = None
        if self._mesh.job.rank == 0:
            _log.warning(
                "SIGTERM: nothing can be saved until the next step ends, since the script has "
                "changed weights or other large tensors after the last one."
            )

    def _save_and_exit(self, step: int, capture: Capture | None = None) -> None:
        assert self._root is not None
        self._preemption.saving = True
        try:
            self.wait()
        except IsotrainError:
            _log.warning("Saving again, since the last background save failed.")
        # One of several roots may be for chosen checkpoints, such as the best, which must stay.
        keep = self._keeps.get(self._root) if len(self._keeps) == 1 else None
        folder = folders.step_folder(self._root, step)
        self._save(folder, self._root, step, keep, True, self._mesh.host_world, capture)
        self._preemption.has_saved = True
        if self._mesh.job.rank == 0:
            _log.warning("Stopping on SIGTERM. The run is saved in %s.", folder)
            if not any(entry.kind == "loader" for entry in self._run.registered):
                _log.warning(
                    "No loader was prepared, so if this step's batch had been drawn, a resumed run "
                    "will skip it. To resume exactly, take batches from a prepared DataLoader."
                )
        raise SystemExit(EXIT_STATUS)

    def _any_rank_terminated(self, is_steady: bool = False) -> bool:
        """A steady step does not ask, but goes by what was heard during its backward pass."""
        rollcall, call = self._mesh.rollcall, "the end of a step"
        requested = rollcall.is_terminated
        if not is_steady:
            requested = [1] in rollcall.meet_data(call, [int(self._preemption.requested)])
        return any(rollcall.meet_model(call, int(requested)))

    def _name_root(self, root: Path) -> None:
        if root in self._restart_roots or self._root not in self._restart_roots:
            self._root = root
        self._after_update = sample(self._run)
        self._preemption.listen(speaks=self._mesh.job.rank == 0)

    def _look_for_rival(self, root: Path) -> None:
        """Now, rather than at the first save, which may be hours away or in a hurry."""

        def look() -> str | None:
            with suppress(OSError, StoreError):  # The root may be for reading only.
                return None if self._is_trial else living_rival(root)
            return None

        if rival := on_main(self._mesh.host_world, f"Loading {root}", look):
            self._warn(
                f"rival in {root}",
                f"Another job saves to {root}: {rival}. While it runs, this one cannot save there. "
                "End that job, or give this one a root of its own.",
            )

    def _alone(self) -> Group:
        if not self._holds_everything():
            raise _not_alone(self._mesh)
        return Group("control", (self._mesh.job.rank,), 0, None, Counter())

    def _holds_everything(self) -> bool:
        """Whether no weight and no optimizer state is split between processes."""
        state = [self._run.weights(), [[o.parameters(), o.state()] for o in self.optimizers]]
        return all(map(is_whole_here, tree_leaves(state)))

    def _save(
        self,
        folder: Path,
        root: Path,
        step: int,
        keep: int | None,
        blocking: bool,
        group: Group,
        capture: Capture | None = None,
    ) -> None:
        if self._is_trial:
            folder.mkdir(parents=True, exist_ok=True)
            return
        self.wait()
        folder, root, doing = folder.absolute(), root.absolute(), f"Saving {folder}"
        groups = (group for live in self.optimizers for group in live.optimizer.param_groups)
        gradients = (p.grad for group in groups for p in group["params"])
        is_inside_step = capture is None and self._mesh.phase.latest == "backward"
        if is_inside_step and any(g is not None for g in gradients):
            self._warn(
                "accumulating",
                f"{folder} is saved between a backward pass and its optimizer step. Gradients are "
                "not saved, so a resumed run would lose them. Save only right after a step.",
            )
        plan = self._plan(folder, step, group, capture)
        self._damaged.discard(folder)
        if later := on_main(group, doing, lambda: self._later_steps(folder)):
            self._warn(
                f"later steps in {folder.parent}",
                f"{later[0]} is from an earlier run and has a higher step than {folder.name}, so "
                f"load_state would choose it. Delete it, or save this run under another root.",
            )
        if not blocking:
            together(group, doing, plan.detach)
        claim = self._claims.setdefault(root, Claim(root))

        def begin() -> folders.Draft:
            if claim.hold() and root != folder:
                folders.tidy_root(root)
            return folders.Draft.begin(folder)

        draft = on_main(group, doing, begin)
        prune = functools.partial(self._prune, folder, keep)
        if blocking:
            saving.write(plan, draft, group, claim, prune)
        else:
            if group.size > 1:
                axes = self._mesh.sizes
                group = self._mesh.along("control", *axes, purpose="checkpoint", host=True)
            self._background.start(
                functools.partial(saving.write, plan, draft, group, claim, prune)
            )
        self._preemption.has_saved = self._preemption.requested

    def _prune(self, newest: Path, keep: int | None, is_finite: bool) -> None:
        if not is_finite:
            _log.warning("The weights in %s hold infinities or NaNs.", newest)
        try:
            for folder in folders.outdated(newest, keep, self._damaged, is_finite) if keep else ():
                folders.delete(folder)
        except (OSError, StoreError) as error:
            _log.warning("%s is saved, but an older checkpoint was not deleted. %s", newest, error)

    def _plan(self, folder: Path, step: int, group: Group, given: Capture | None) -> Plan:
        def summarized() -> tuple[Capture, Summary]:
            capture = given or Capture(self._run, step)
            return capture, capture.summary

        capture, own = on_each(group, f"Saving {folder}", summarized)
        if group.size == 1 and capture.split_tensors():
            raise _not_alone(self._mesh)
        names, summaries = zip(*group.gather_objects((str(folder), own)), strict=True)
        require_same(group, "folder", list(names))
        require_same_structure(list(summaries))
        found = replicas.differences(capture.tensors, group) if group.size > 1 else {}
        if drifted := {name: ranks for name, ranks in found.items() if not capture.is_buffer(name)}:
            raise replicas.drift_error(drifted, step, ", so nothing was saved")
        if found:
            self._warn(
                "buffers differ",
                f"Some buffers differ between ranks, and {folder} has the first rank's. If a rank "
                "needs its own, keep it in an object for register_for_checkpointing."
                + listing("buffers", (f"{name}: {ranks}" for name, ranks in found.items())),
            )
        return capture.plan(list(summaries), group.index, found)

    def _later_steps(self, folder: Path) -> list[Path]:
        if (step := folders.step_of(folder)) is None:
            return []
        return [p for p in folders.steps_in(folder.parent, after=step) if p not in self._damaged]

    def _load(self, path: Path, missing_ok: bool, group: Group) -> Found[Restore]:
        self.wait()
        self.loaded_step = self._snapshot = None
        require_same(group, "path", group.gather_objects(str(path.absolute())))
        found = find(path, group, functools.partial(Restore, self._run))
        if (restore := found.opened) is None:
            if missing_ok:
                return found
            problem = "does not exist."
            if path.exists():
                problem = "holds no checkpoint of a run. For weights alone, use load_weights."
            raise CheckpointError(path, f"{problem} To start afresh, pass missing_ok=True.")
        source, doing = restore.source, f"Loading {restore.source.path}"
        self._damaged.update(folder.absolute() for folder in found.damaged)
        if found.damaged:
            damage = listing("damaged", map(str, found.damaged.values()))
            message = f"Resuming from {source.path}, the newest whole checkpoint.{damage}"
            warnings.warn(message, IsotrainWarning, stacklevel=4)
        if restore.notes:
            message = f"This run will differ from the one in {source.path}."
            warnings.warn(message + listing("why", restore.notes), IsotrainWarning, stacklevel=4)
        together(group, doing, restore.load_objects)
        together(group, doing, restore.load_tensors)
        restore.finish()
        self.loaded_step = source.manifest.training.step if source.manifest.training else None
        return found


def _compare_every() -> int:
    steps = environment.setting("compare_every") or str(_COMPARE_EVERY)
    if not steps.strip().isdecimal():
        raise InputError(f"ISOTRAIN_COMPARE_EVERY={steps} is not valid: give a number of steps.")
    return int(steps)


def _release(claims: dict[Path, Claim]) -> None:
    while claims:
        claims.popitem()[1].release()


def _not_alone(mesh: Mesh) -> IsotrainError:
    return IsotrainError(
        f"In the layout '{mesh.layout}' no process holds the whole state, so one cannot save "
        "it alone. Make the call on every process, or use data parallelism with zero=0."
    )
