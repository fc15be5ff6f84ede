"""Blocks in the global view, which run bare on their shards once that is shown to be the same.

A block is examined on the side, in the local view, and the ranks agree on the verdict. One that is
not cleared is followed in the global view, and its children are examined in turn.
"""

from __future__ import annotations

import enum
import functools
import zlib
from collections.abc import Hashable, Sized
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from isotrain import pytree
from isotrain.batch.global_view.redistribute import is_replicated
from isotrain.batch.global_view.view import GlobalView
from isotrain.batch.mode import without_row_tracking
from isotrain.batch.states import RowState, Shard, Unknown, set_state, state_of
from isotrain.nn import MoE
from isotrain.parallel.attributes import Path, at_path, copied, is_cache, tensors_by_path
from isotrain.parallel.bare import Bare, Template, Verdict, template_for, with_states
from isotrain.parallel.intercept import Forward, eagerly, intercept, is_compiled
from isotrain.parallel.row_probe import Arguments, agree, dry_run
from isotrain.rng import generators
from isotrain.sharding.batch import BatchShard
from isotrain.sharding.wrapper import full_tensor_of
from isotrain.torch_internals import in_backward, without_modes

# A block whose attributes keep changing is followed for a while, and not examined at each call.
_MOST_CHANGES = 3


@dataclass
class _GlobalVerdict(Verdict):
    # By its place among the tensors, the dimension along which a replicated input is sharded.
    cuts: dict[int, int] = field(default_factory=dict)
    # What the block adds to a key-value cache or a list that it is passed.
    stored: list[tuple[Path, Template]] = field(default_factory=list)
    changes: int = 0


class GlobalBare(Bare):
    def __init__(self, module: nn.Module, view: GlobalView, compiled: Forward | None) -> None:
        super().__init__(module, view.tracker, compiled)
        self._view, self._has_weights = view, any(True for _ in module.parameters())
        self._wraps_children = False

    def __call__(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._view.is_on:
            return super().__call__(forward, args, kwargs)
        compiled = self._compiled or (forward if is_compiled(forward) else None)
        with without_modes():
            arguments, inputs = self._with_rows((args, kwargs))
            verdict = self._global_verdict(forward, arguments, inputs, compiled is not None)
            if verdict is not None and verdict.cuts:
                arguments = self._cut(arguments, verdict.cuts)
                inputs = _shards_in(arguments)
        if verdict is None or verdict.results is None:
            # The block may change what it was passed, so it gets no copy.
            return eagerly(forward)(*args, **kwargs)
        self._view.propagator.parallel_calls += self._has_weights
        with self._view.local.mode.alone() if verdict.needs_mode else without_row_tracking():
            output = (compiled or forward)(*arguments[0], **arguments[1])
        for path, template in verdict.stored:
            set_state(at_path(arguments, path), template(inputs))
        return with_states(output, verdict.results, inputs)

    def _with_rows(self, arguments: Arguments) -> tuple[Arguments, list[Shard]]:
        """After a gather, the rows are sharded again where the next block begins."""
        tensors, batch = pytree.tensors(arguments), self._tracker.batch
        for x in tensors:
            self._view.propagator.usable(x, state_of(x))
        shards = [state for state in map(state_of, tensors) if type(state) is Shard]
        if shards or not tensors or batch is None or batch.documents:
            return arguments, shards
        if is_replicated(tensors[0]) and tensors[0].shape[:1] == (batch.total,) != (1,):
            arguments = self._cut(arguments, {0: 0}, batch)
        return arguments, _shards_in(arguments)

    def _cut(
        self, arguments: Arguments, cuts: dict[int, int], batch: BatchShard | None = None
    ) -> Arguments:
        batch, places = batch or _shards_in(arguments)[0].batch, iter(range(1 << 30))

        def own(x: Tensor) -> Tensor:
            dim = cuts.get(next(places))
            return x if dim is None else self._view.rows.cut(x, Shard(batch, dim))

        return pytree.map_tensors(own, arguments)  # type: ignore[no-any-return]

    def _global_verdict(
        self, forward: Forward, arguments: Arguments, shards: list[Shard], compiles: bool
    ) -> _GlobalVerdict | None:
        if not (self._tracker.mesh.phase.in_forward or in_backward()):
            # Called by itself, so no forward pass has forked the RNG for its rows.
            return None
        if not shards or any(self._hooks) or (key := self._key(arguments, shards[0])) is None:
            self._wrap_children()
            return None
        earlier: Any = self._verdicts.get(key)
        # Recomputation must repeat the first run.
        if in_backward() or self._verdict(key) is not None:
            return earlier  # type: ignore[no-any-return]
        changes = earlier.changes + 1 if earlier and earlier.calls_left > 0 else 0
        if changes > _MOST_CHANGES:
            earlier.results = None
            return None
        verdict = self._agreed(eagerly(forward), arguments, compiles)
        self._remember(key, replace(verdict, changes=changes))
        if verdict.results is None:
            self._wrap_children()
        return verdict

    def _key(self, arguments: Arguments, first: Shard) -> Hashable | None:
        """All that a verdict may depend on, alike on every rank. None if there can be none."""
        total, ranks = first.batch.total or 1, self._tracker.mesh.data.size
        key: list[Any] = [self._module.training, torch.is_grad_enabled(), total < 2 * ranks]
        key += arguments[1]
        for leaf in pytree.leaves((arguments[0], [*arguments[1].values()])):
            if not isinstance(leaf, Tensor):
                if _is_opaque(leaf):
                    return None
                key.append(leaf if leaf is None or isinstance(leaf, bool | str) else type(leaf))
            elif type(state := state_of(leaf)) is not Shard:
                key.append((leaf.ndim, *(size % total == 0 for size in leaf.shape[:2])))
            elif state.mask is not None or state.batch.total != total:
                return None
            else:
                key.append((leaf.ndim, state.dim, len(state.segments)))
        values = (*arguments[0], *arguments[1].values())
        lists = (x for x in values if isinstance(x, list | tuple) and len(x) == total)
        # Such as each row's length, which would not be sharded with the rows.
        return None if any(not pytree.tensors(x) for x in lists) else tuple(key)

    def _agreed(self, run: Forward, arguments: Arguments, compiles: bool) -> _GlobalVerdict:
        """Sizes only suggest which replicated inputs have rows. The examination decides."""
        total = _shards_in(arguments)[0].batch.total or 1
        likely, every = dict[int, int](), dict[int, int]()
        for place, x in enumerate(pytree.tensors(arguments)):
            dims = [dim for dim, size in enumerate(x.shape[:2]) if size % total == 0]
            if dims and is_replicated(x):
                every[place] = dims[0]
                likely |= {place: 0} if dims[0] == 0 < x.ndim - 1 else {}
        options = [likely, every, {}]
        for cuts in (each for place, each in enumerate(options) if each not in options[:place]):
            try:
                verdict, code = self._examined(run, self._cut(arguments, cuts), compiles)
            except Exception:
                # The block cannot take these shards.
                verdict, code = None, 0
            codes = self._tracker.mesh.rollcall.meet_data("a block's first call", [code])
            if verdict is not None and all(other == [code] for other in codes):
                return replace(verdict, cuts=cuts)
        return _GlobalVerdict(None, True, self._attribute_values())

    def _examined(
        self, run: Forward, arguments: Arguments, compiles: bool
    ) -> tuple[_GlobalVerdict | None, int]:
        """The rules judge a run on each row twice, and the rows once must give the same."""
        tracker, attributes = self._tracker, self._attribute_values()
        batch = _shards_in(arguments)[0].batch
        twice = replace(batch, rows=2 * batch.rows)
        with dry_run(self._module, tracker), tracker.working_on(twice):
            given = copied(pytree.map_tensors(functools.partial(_twice, twice), arguments), True)
            known, inputs = dict(tensors_by_path(given)), _shards_in(given)
            before, start = self._attribute_values(), generators.fingerprint(tracker.mesh.device)
            with self._view.local.mode.alone():
                found = self._examine(run, given, dry=True)
            has_drawn = generators.fingerprint(tracker.mesh.device) != start
            after, copies = self._attribute_values(), [*self._module.parameters()]
            has_changed = [*map(id, before)] != [*map(id, after)] or self._holds_rows()
        pairs = zip(copies, self._module.parameters(), strict=True)
        # Only a followed block's edits of its weights reach their shards.
        has_changed |= not all(a is b or torch.equal(a, b) for a, b in pairs)
        stored = {p: x for p, x in tensors_by_path(given) if x is not known.get(p)}
        results, needs_mode = pytree.tensors(found.output), "overrides" in found.effects
        states = [tracker.current_state(x) for x in (*results, *stored.values(), *known.values())]
        templates = [template_for(state_of(x), inputs) for x in stored.values()]
        if found.keeps or found.branches or has_changed or "reduces" in found.effects:
            return None, 0
        if found.results is None or None in templates or (needs_mode and not compiles):
            return None, 0
        if any(isinstance(state, Unknown) for state in states):
            return None, 0
        with dry_run(self._module, tracker), self._view.local.mode.alone():
            args, kwargs = copied(arguments, clone=True)
            once = pytree.tensors(run(*args, **kwargs))
        if not all(_is_half(a, b, has_drawn) for a, b in zip(once, results, strict=True)):
            return None, 0
        code = zlib.crc32(repr([getattr(state, "dim", None) for state in states]).encode()) | 1
        paths = [(path, each) for path, each in zip(stored, templates, strict=True) if each]
        return _GlobalVerdict(found.results, needs_mode, attributes, stored=paths), code

    def _holds_rows(self) -> bool:
        """Whether rows were written into the dry run's copy of a weight or a buffer."""
        held = (*self._module.parameters(), *self._module.buffers(), *self._attribute_values())
        states = (state_of(x) for x in held if isinstance(x, Tensor))
        return any(getattr(state, "batch", None) for state in states)

    def _wrap_children(self) -> None:
        if not self._wraps_children:
            self._wraps_children = True
            for child in _worth_examining(self._module):
                intercept(child, GlobalBare(child, self._view, None))


def in_local_view(view: GlobalView, forward: Forward, args: Any, kwargs: Any) -> Any:
    return view.locally(forward, args, kwargs) if view.is_on else forward(*args, **kwargs)


def _worth_examining(module: nn.Module) -> list[nn.Module]:
    """The children, but for torch's own layers, which have rules."""
    found = []
    for child in module.children():
        is_torchs = type(child).__module__.startswith("torch.")
        found += _worth_examining(child) if is_torchs or isinstance(child, MoE) else [child]
    return found


def _shards_in(arguments: Any) -> list[Any]:
    states: list[RowState | None] = [*map(state_of, pytree.tensors(arguments))]
    return [state for state in states if type(state) is Shard]


def _is_opaque(value: Any) -> bool:
    """Whether an argument could hold rows, or be changed, where that would not be seen."""
    if is_cache(value):
        # In generation, the caller may reorder it.
        return not torch.is_grad_enabled()
    is_object = hasattr(value, "__dict__") and not (callable(value) or isinstance(value, enum.Enum))
    return is_object or (isinstance(value, Sized) and not isinstance(value, str | nn.Module))


def _twice(batch: BatchShard, x: Tensor) -> Tensor:
    if type(shard := state_of(x)) is not Shard:
        return x
    set_state(x := torch.cat([x, x], shard.dim), replace(shard, batch=batch))
    return x


def _is_half(once: Tensor, twice: Tensor, has_drawn: bool) -> bool:
    is_rows = type(shard := state_of(twice)) is Shard
    halves = twice.chunk(2, shard.dim) if is_rows else [twice]  # type: ignore[union-attr]
    if any(half.shape != once.shape for half in halves):
        return False
    # Noise that no row went into would differ between the ranks.
    return (
        is_rows
        if has_drawn
        else all(agree(full_tensor_of(once), full_tensor_of(x)) for x in halves)
    )
