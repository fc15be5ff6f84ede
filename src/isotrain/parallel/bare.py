"""Run a block bare, under no function mode, once it has been shown to keep rows apart.

Following each operation of each layer would cost the host several times the layer itself. So a
block is followed on its first call with each signature, and its results' row states are remembered.
"""

from __future__ import annotations

import itertools
import operator
import pickle
import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from isotrain import pytree
from isotrain.batch.formula import Partial, attach, formula_of, replace_terms, terms_of
from isotrain.batch.mode import current_routes, without_row_tracking
from isotrain.batch.routes import LocalRoutes
from isotrain.batch.states import Cause, RowState, Shard, Unknown, merged, set_state, state_of
from isotrain.batch.tracker import RowTracker
from isotrain.parallel.attributes import copied, tensors_by_path
from isotrain.parallel.intercept import Forward, eagerly, is_compiled
from isotrain.parallel.row_probe import Arguments, dry_run, keeps_rows_apart, presumed_state
from isotrain.rng import generators
from isotrain.runtime.lines import user_site
from isotrain.sharding.wrapper import is_inexact
from isotrain.torch_internals import (
    global_hook_tables,
    held_elsewhere,
    hook_tables,
    in_backward,
    without_modes,
)

# Calls until a block is followed again, in case it branches on something that was not seen.
_RECHECK_AFTER = 500
_MOST_SIGNATURES = 64
# From a call's tracked inputs, the state of one result.
Template = Callable[[Sequence[Any]], RowState | None]


@dataclass
class Verdict:
    # None if the block must be followed.
    results: list[Template] | None
    # Whether compiled code must leave some operations to the mode, such as BatchNorm.
    needs_mode: bool
    attributes: list[Any]
    calls_left: int = _RECHECK_AFTER


@dataclass
class Findings:
    """What one followed call has shown."""

    output: Any
    results: list[Template] | None
    keeps: bool
    # It may take another way on other data.
    branches: bool
    effects: set[str]


class Followed:
    """Around a module that is always followed. Where the rules lose track, it asks a probe."""

    def __init__(self, module: nn.Module, tracker: RowTracker, can_probe: bool = True) -> None:
        self._module, self._tracker, self._can_probe = module, tracker, can_probe
        self._eager = module.forward
        # For each cause that a probe has looked into, whether the rows stayed apart after all.
        self._probed: dict[Cause, bool] = {}

    def __call__(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = eagerly(forward, blocks_too=False)
        if not isinstance(current_routes(), LocalRoutes):
            return run(*args, **kwargs)
        return self._follow(run, (args, kwargs))

    def _follow(self, run: Forward, arguments: Arguments) -> Any:
        # The block may add to a cache or a list that it is passed.
        before = copied(arguments)
        output = run(*arguments[0], **arguments[1])
        with without_modes():
            inputs, results = pytree.tensors(before), pytree.tensors(output)
            given = [state for x in inputs if isinstance(state := state_of(x), Shard | Unknown)]
            if not given:
                return output
            if not any(isinstance(state_of(x), Shard | Unknown | Partial) for x in results):
                self._lose_track(results, inputs)
            known = merged(*map(causes_of, inputs))
            doubted = [x for x in results if isinstance(self._tracker.current_state(x), Unknown)]
            opaque = {cause for x in doubted for cause in causes_of(x) if cause.is_opaque}
            fresh = opaque - {*known, *self._probed}
        if fresh and self._can_probe and not (self._tracker.mesh.phase.dry_run or known):
            apart = keeps_rows_apart(self._module, self._eager, self._tracker, before, fresh)
            self._probed |= {cause: cause in apart for cause in fresh}
        with without_modes():
            for result in results if doubted else ():
                self._clear(result, inputs)
        return output

    def _lose_track(self, results: list[Tensor], inputs: list[Tensor]) -> None:
        """Rows went in and none came out, so some compiled or foreign code lies between."""
        for result in results:
            if state_of(result) is None and (state := presumed_state(result, inputs)):
                message = (
                    f"Rows pass through {type(self._module).__name__}, called at {user_site()}, by "
                    f"a way that isotrain cannot follow. {self._tracker.remedy}"
                )
                set_state(result, Unknown(state.batch, (Cause(message, is_opaque=True),)))

    def _clear(self, result: Tensor, inputs: list[Tensor]) -> None:
        def remaining(causes: tuple[Cause, ...]) -> tuple[Cause, ...]:
            return tuple(cause for cause in causes if not self._probed.get(cause))

        if (formula := formula_of(result)) is not None:
            attach(result, replace_terms(formula, lambda t: replace(t, causes=remaining(t.causes))))
        elif isinstance(state := state_of(result), Unknown):
            self._tracker.propagator.writes.forget(result)
            causes = remaining(state.causes)
            shard = None if causes else presumed_state(result, inputs)
            set_state(result, shard or Unknown(state.batch, causes))


class Bare(Followed):
    """Around a block. With `compiled`, or inside the user's `torch.compile`, that is what runs."""

    def __init__(self, module: nn.Module, tracker: RowTracker, compiled: Forward | None) -> None:
        super().__init__(module, tracker)
        self._compiled = compiled
        modules = list(module.modules())
        self._attributes = [vars(each).values() for each in modules]
        # A hook inside the block may keep what it sees. The block's own run outside this.
        self._hooks = [table for each in modules[1:] for table in hook_tables(each)]
        self._hooks += global_hook_tables()
        self._verdicts: dict[Hashable, Verdict] = {}
        self._latest: Verdict | None = None

    def __call__(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        compiled = self._compiled or (forward if is_compiled(forward) else None)
        phase = self._tracker.mesh.phase
        with without_row_tracking() as is_following:
            inputs, key = signature_of_call(args, kwargs)
            # Recomputation must repeat the first run.
            verdict = self._latest if in_backward() else self._verdict(key)
            if not (is_following and inputs):
                verdict = Verdict([], is_following, [])
            elif phase.dry_run or any(self._hooks):
                verdict = Verdict(None, True, [])
            elif not (phase.in_forward or compiled or in_backward()):
                # Called by itself, so no forward pass has forked the RNG for its rows.
                verdict = self._latest = Verdict(None, True, [])
            if verdict and verdict.results is not None and not verdict.needs_mode:
                output = (compiled or forward)(*args, **kwargs)
                return with_states(output, verdict.results, inputs)
        run = eagerly(forward)
        if verdict is None and not in_backward():
            if compiled is None:
                return self._decide(run, (args, kwargs), key, False)
            # On the side, so that the first step has the same bits as any other.
            with dry_run(self._module, self._tracker):
                self._decide(run, copied((args, kwargs), clone=True), key, True)
            return self(forward, args, kwargs)
        if verdict is None or verdict.results is None:
            return self._follow(run, (args, kwargs))
        return with_states((compiled or forward)(*args, **kwargs), verdict.results, inputs)

    def _verdict(self, key: Hashable) -> Verdict | None:
        self._latest = verdict = self._verdicts.get(key)
        if verdict is None:
            return None
        verdict.calls_left -= 1
        attributes = itertools.chain(*self._attributes)
        is_same = all(map(operator.is_, attributes, verdict.attributes))
        return verdict if is_same and verdict.calls_left > 0 else None

    def _decide(self, run: Forward, arguments: Arguments, key: Hashable, compiles: bool) -> Any:
        attributes = self._attribute_values()
        found = self._examine(run, arguments, dry=compiles)
        needs_mode = "overrides" in found.effects
        is_followed = found.keeps or (not compiles and (found.branches or needs_mode))
        self._remember(key, Verdict(None if is_followed else found.results, needs_mode, attributes))
        return found.output

    def _attribute_values(self) -> list[Any]:
        return [*itertools.chain(*self._attributes)]

    def _remember(self, key: Hashable, verdict: Verdict) -> None:
        if len(self._verdicts) > _MOST_SIGNATURES:
            self._verdicts.clear()
        self._verdicts[key] = self._latest = verdict

    def _examine(self, run: Forward, arguments: Arguments, dry: bool) -> Findings:
        tracker, propagator = self._tracker, self._tracker.propagator
        with without_modes():
            inputs, draws = signature_of_call(*arguments)[0], host_draws()
        outer, propagator.made, tracker.effects = (propagator.made, tracker.effects), [], set()

        def recorded(*args: Any, **kwargs: Any) -> Any:
            try:
                with tracker.mesh.phase.during(dry_run=dry):
                    return run(*args, **kwargs)
            finally:
                made[:] = {id(x): x for x in propagator.made or ()}.values()
                effects.update(tracker.effects)
                propagator.made, tracker.effects = outer

        made: list[Tensor] = []
        effects: set[str] = set()
        with tracker.mesh.phase.during(dry_run=False):
            output = self._follow(recorded, arguments)
        with without_modes():
            results = pytree.tensors(output)
            templates = [template_for(state_of(x), inputs) for x in results]
            if any(isinstance(state_of(x), Partial) and is_inexact(x) for x in made):
                effects.add("reduces")
            expected = {*map(id, (*results, *pytree.tensors(arguments)))}
            expected |= {id(x) for _, x in tensors_by_path(arguments)}
            made[:] = [x for x in made if id(x) not in expected]
            # What the block keeps, say for an auxiliary loss, would have no state when run bare.
            keeps = bool(held_elsewhere(made))
            reads = "reads" in effects and not any(self._probed.values())
        found = None if None in templates else [each for each in templates if each]
        return Findings(output, found, keeps, reads or host_draws() != draws, effects)


def signature_of_call(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[RowState], Hashable]:
    """The states of a call's inputs that have rows, and all that a verdict may depend on."""
    inputs: list[RowState] = []
    key: list[Any] = [*kwargs]
    for leaf in pytree.leaves((args, [*kwargs.values()])):
        if not isinstance(leaf, Tensor):
            key.append(leaf if leaf is None or isinstance(leaf, bool | str) else type(leaf))
        elif isinstance(state := state_of(leaf), Shard):
            inputs.append(state)
            is_single, segments = state.batch.rows == 1, len(state.segments)
            key.append((leaf.ndim, state.dim, segments, is_single, state.batch.packed))
        elif isinstance(state, Unknown | Partial):
            inputs.append(state)
            key.append((leaf.ndim, type(state)))
        else:
            key.append((leaf.ndim, state))
    return inputs, tuple(key)


def template_for(state: RowState | None, inputs: Sequence[RowState]) -> Template | None:
    if any(isinstance(each, Partial) for each in (state, *inputs)):
        return None
    if isinstance(state, Unknown):
        known = merged(*(each.causes for each in inputs if isinstance(each, Unknown)))
        own = [cause for cause in state.causes if cause not in known]

        def unknown(now: Sequence[Any]) -> Unknown:
            return Unknown(now[0].batch, merged(*(getattr(x, "causes", ()) for x in now), own))

        return unknown
    if not isinstance(state, Shard):
        return None if getattr(state, "selection", None) else lambda _: state
    for place, like in enumerate(inputs):
        if isinstance(like, Shard) and like.lines_up_with(state) and like.mask is state.mask:
            dim = state.dim
            return lambda now: now[place] if now[place].dim == dim else replace(now[place], dim=dim)
    return None


def with_states(output: Any, templates: list[Template], inputs: Sequence[RowState]) -> Any:
    results = [output] if type(output) is Tensor else pytree.tensors(output)
    for result, template in zip(results, templates, strict=False):
        if not isinstance(result, nn.Parameter):
            set_state(result, template(inputs))
    return output


def causes_of(tensor: Tensor) -> tuple[Cause, ...]:
    if (formula := formula_of(tensor)) is not None:
        return merged(*(term.causes for term in terms_of(formula)))
    return state.causes if isinstance(state := state_of(tensor), Unknown) else ()


def host_draws() -> bytes:
    return pickle.dumps(generators.get_states([np.random, random]))
