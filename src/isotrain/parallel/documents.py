"""Run a model on a rank's documents of a padding-free batch.

That is exact only if the model keeps documents apart, which no rule can show, since the tokens'
positions say where they end. So the first call is preceded by two short ones, in which a change to
one document must leave the next one's results alone.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from isotrain import pytree
from isotrain.batch import packing
from isotrain.batch.formula import Partial, terms_of
from isotrain.batch.global_view.view import GlobalView
from isotrain.batch.mode import Args, Kwargs
from isotrain.batch.states import Shard, Unknown, batch_of, set_state, state_of
from isotrain.batch.tracker import RowTracker
from isotrain.errors import IsotrainError
from isotrain.parallel.pipeline.pipeline import Pipeline
from isotrain.parallel.row_probe import agree
from isotrain.runtime.lines import user_site
from isotrain.sharding.batch import BatchShard
from isotrain.sharding.wrapper import full_tensor_of
from isotrain.torch_internals import in_backward, without_modes

Call = Callable[..., Any]
_PROBED_TOKENS = 8


class Verdict(enum.IntEnum):
    APART = 0
    UNCLEAR = 1
    MIXED = 2


class Documents:
    def __init__(
        self, tracker: RowTracker, view: GlobalView | None, pipeline: Pipeline | None
    ) -> None:
        self._tracker, self._view, self._pipeline = tracker, view, pipeline
        self._mesh, self._phase = tracker.mesh, tracker.mesh.phase
        self._verdicts: dict[Hashable, Verdict] = {}

    def tokens_in(self, arguments: Any) -> BatchShard | None:
        """The documents that an outermost call of a model is given, if any."""
        if self._phase.in_forward or in_backward():
            return None
        batch = batch_of(pytree.tensors(arguments))
        return batch if batch is not None and batch.documents else None

    def run_model(
        self, model: nn.Module, run: Call, args: Args, kwargs: Kwargs, tokens: BatchShard
    ) -> Any:
        is_divided = self._mesh.data.size * self._mesh.layout.micro > 1
        if (view := self._view) is None or not view.is_on:
            if is_divided and self._verdict(model, run, args, kwargs, tokens) is Verdict.MIXED:
                cause = _cause(model, Verdict.MIXED)
                self._tracker.warn(f"documents of {id(model)}", f"{cause} They are now cut apart.")
            return run(*args, **kwargs)
        with without_modes():
            args, kwargs = view.split((args, kwargs))
            tokens = batch_of(pytree.tensors((args, kwargs))) or tokens
        if (verdict := self._verdict(model, run, args, kwargs, tokens)) is Verdict.APART:
            with without_modes():
                kwargs = packing.describing(kwargs, tokens)
            return view.locally(lambda *a, **k: _as_tokens(run(*a, **k), tokens), args, kwargs)
        if self._phase.in_micro_batch:
            raise IsotrainError(f"{_cause(model, verdict)} Or use micro=1.")
        if is_divided:
            self._tracker.warn(
                f"documents of {id(model)}",
                f"{_cause(model, verdict)} Until then every rank runs the whole batch, which is "
                "exact, but no faster than on one.",
            )
        return view.run_model(model, run, *view.whole((args, kwargs), only_rows=True))

    def _verdict(
        self, model: nn.Module, run: Call, args: Args, kwargs: Kwargs, tokens: BatchShard
    ) -> Verdict:
        named = dict[Any, Any]([*enumerate(args), *kwargs.items()])
        flags = [
            (name, value if type(value) is bool else type(value)) for name, value in named.items()
        ]
        key = id(model), model.training, torch.is_grad_enabled(), *flags
        if key not in self._verdicts:
            with without_modes():
                is_plain = packing.holds_only_tokens(named, tokens.rows)
            verdict = Verdict.UNCLEAR
            if self._agreed(not is_plain) == 0:
                with self._pipeline.unscheduled() if self._pipeline else nullcontext():
                    verdict = Verdict(self._agreed(self._probe(run, named, len(args), tokens)))
            self._verdicts[key] = verdict
        return self._verdicts[key]

    def _agreed(self, code: int) -> int:
        with without_modes():
            return max(self._mesh.rollcall.meet_data("a model's first packed batch", [code]))[0]

    def _probe(self, run: Call, named: dict[Any, Any], count: int, tokens: BatchShard) -> Verdict:
        length = min(tokens.documents[1], _PROBED_TOKENS)
        pair = replace(tokens, rows=2 * length, offset=0, total=2 * length, dummy=False, counts=())
        randomness, results, is_followed = self._tracker.randomness, [], True
        for is_changed in (False, True):
            with without_modes():
                snapshot = randomness.snapshot(everything=True)
                given = _two_documents(named, tokens, length, is_changed)
                given = packing.describing(given, replace(pair, documents=(0, length, 2 * length)))
                # As one document, so that a pipeline does not cut it in two.
                _as_tokens(given, shard := replace(pair, documents=(0, 2 * length)))
            with self._view.local.mode.alone() if self._view else nullcontext():
                output = run(*(given.pop(place) for place in range(count)), **given)
            with without_modes():
                randomness.restore(snapshot)
                is_followed &= all(_is_followed(leaf, shard) for leaf in pytree.leaves(output))
                results.append([full_tensor_of(x).detach() for x in pytree.tensors(output)])
        with without_modes():
            pairs = [*zip(*results, strict=True)]
            if by_token := [both for both in pairs if packing.has_tokens(both[0], 2 * length)]:
                pairs = [(a[:, length:], b[:, length:]) for a, b in by_token]
            elif "labels" not in named:
                return Verdict.UNCLEAR
            if not all(agree(*both) for both in pairs):
                return Verdict.MIXED if by_token else Verdict.UNCLEAR
        return Verdict.APART if is_followed and pairs else Verdict.UNCLEAR


def _two_documents(
    named: dict[Any, Any], tokens: BatchShard, length: int, is_changed: bool
) -> dict[Any, Any]:
    """The start of the first document, twice. Only the second has labels."""
    starts = {
        k: x.detach()[:, :length] for k, x in named.items() if packing.has_tokens(x, tokens.rows)
    }
    found = dict(named)
    for name, second in starts.items():
        first = second
        if name in ("labels", "shift_labels"):
            first = torch.full_like(second, packing.IGNORED_LABEL)
            second = torch.cat([first[:, :1], starts.get("input_ids", second)[:, 1:]], 1)
        elif name == "seq_idx":
            second = first + 1
        elif is_changed and second.is_floating_point():
            first = -second
        elif is_changed and name != "attention_mask" and not _are_positions(name, second):
            first = (second == 0).to(second.dtype)
        found[name] = torch.cat([first, second], 1)
    return found


def _are_positions(name: Any, x: Tensor) -> bool:
    counts = x.ndim == 2 and x.tolist() == [[*range(x.size(1))]]
    return name == "position_ids" or (name != "input_ids" and counts)


def _as_tokens(nest: Any, tokens: BatchShard) -> Any:
    with without_modes():
        for x in pytree.tensors(nest):
            if packing.has_tokens(x, tokens.rows) and not getattr(state_of(x), "causes", ()):
                set_state(x, Shard(tokens, 1))
    return nest


def _is_followed(leaf: Any, tokens: BatchShard) -> bool:
    """Whether the global view can use a result: it is by token, or a formula of sums over them."""
    if not isinstance(leaf, Tensor):
        return pytree.is_single_value(leaf)
    if isinstance(state := state_of(leaf), Partial):
        return not any(term.causes for term in terms_of(state.formula))
    is_by_token = packing.has_tokens(leaf, tokens.rows) and not getattr(state, "causes", ())
    return is_by_token or not isinstance(state, Shard | Unknown)


def _cause(model: nn.Module, verdict: Verdict) -> str:
    call = f"At {user_site()}, {type(model).__name__}"
    if verdict is Verdict.UNCLEAR:
        return (
            f"{call} cannot be shown to keep the documents of a padding-free batch apart. Pass it "
            "and have it return tensors with an entry for each token, or pad the batch."
        )
    return (
        f"{call} lets the documents of a padding-free batch affect each other. For a transformers "
        "model, pass use_cache=False and position_ids, and no attention_mask."
    )
