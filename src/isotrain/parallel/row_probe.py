"""Find out by experiment whether a module keeps rows apart, where the rules cannot tell.

Routing tokens to experts and packing sequences both sort rows, and then put them back. So the
module is run on the side with some rows changed, to see whether the others' results move.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from isotrain import pytree
from isotrain.batch.states import Cause, Shard, Unknown, set_state, state_of, with_state_of
from isotrain.batch.tracker import RowTracker
from isotrain.parallel.attributes import attribute_tables, copied, rewound
from isotrain.parallel.intercept import Forward, eagerly, swapped
from isotrain.rng import generators
from isotrain.sharding.wrapper import Wrapper, full_tensor_of
from isotrain.torch_internals import (
    global_hook_tables,
    hook_tables,
    own_parameters,
    without_dispatch_modes,
    without_modes,
)

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# Changes a tensor whose dimensions are (segment, row, the rest).
_Change = Callable[[Tensor], Tensor]


def presumed_state(result: Tensor, inputs: Sequence[Tensor]) -> Shard | None:
    """Where a result should have its rows, if the module has kept them apart."""
    shards = [(x, state) for x in inputs if isinstance(state := state_of(x), Shard)]
    for x, shard in shards:
        if result.shape[: shard.dim + 1] == x.shape[: shard.dim + 1]:
            return shard
    for x, shard in shards[:1]:
        dims = [dim for dim, size in enumerate(result.shape[:2]) if size == x.size(shard.dim)]
        return replace(shard, dim=dims[0]) if dims else None
    return None


@contextmanager
def dry_run(module: nn.Module, tracker: RowTracker) -> Iterator[None]:
    """Inside, the module calls no hook and no peer, and changes neither itself nor the RNG."""
    modules = list(module.modules())
    hooks = [table for each in modules for table in hook_tables(each)] + global_hook_tables()
    # A transformers model collects its hidden states with hooks, into a list of that call's own.
    models = (each for each in modules if hasattr(each, "base_model_prefix"))
    inside = {id(t) for model in models for each in model.modules() for t in hook_tables(each)}
    kept = [
        {key: hook for key, hook in table.items() if id(table) in inside and _is_capture(hook)}
        for table in hooks
    ]
    tables = [*attribute_tables(modules), *map(own_parameters, modules)]
    places = [(t, name) for t in tables for name, x in t.items() if _can_be_copied(x)]
    with without_dispatch_modes():
        with without_modes(), torch.no_grad():
            copies = [with_state_of(table[name], table[name].clone()) for table, name in places]
        with (
            torch.no_grad(),
            tracker.mesh.phase.during(dry_run=True),
            generators.forked(generators.all_generators(tracker.mesh.device)),
            rewound(attribute_tables(modules)),
            rewound(hooks, kept),
            swapped(places, copies),
        ):
            yield
    # Autocast would go on using the weights that it cast here without a gradient.
    torch.clear_autocast_cache()


def _is_capture(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def _can_be_copied(value: Any) -> bool:
    """Not a quantized weight, nor one that would have to be gathered."""
    is_shard = isinstance(value, Wrapper) and not isinstance(value, nn.Parameter)
    return type(value) in (Tensor, nn.Parameter) or is_shard


def keeps_rows_apart(
    module: nn.Module,
    forward: Forward,
    tracker: RowTracker,
    arguments: Arguments,
    causes: set[Cause],
) -> set[Cause]:
    """Those of `causes` that the experiment shows to be harmless."""
    try:
        probe = _Probe(module, eagerly(forward), tracker, arguments)
        if not probe.passes():
            return set()
    except Exception:
        # The module cannot take these rows, so nothing has been shown.
        return set()
    tables = (table for each in list(module.modules())[1:] for table in hook_tables(each))
    has_hooks = not all(_is_capture(hook) for table in tables for hook in table.values())
    # A cause that did not come up again may lie in a hook.
    return causes & probe.causes if has_hooks else causes


class _Probe:
    def __init__(
        self, module: nn.Module, run: Forward, tracker: RowTracker, arguments: Arguments
    ) -> None:
        self._module, self._forward = module, run
        self._tracker, self._arguments = tracker, arguments
        states = map(state_of, pytree.tensors(arguments))
        self._batch = next(state.batch for state in states if isinstance(state, Shard))
        # A single row is doubled.
        self._rows = max(self._batch.rows, 2)
        self._noise = torch.Generator().manual_seed(0)
        self._has_drawn = False
        self.causes: set[Cause] = set()

    def passes(self) -> bool:
        before, half = self._run(lambda x: x), self._rows // 2
        for changed, kept in ((slice(half), slice(half, None)), (slice(half, None), slice(half))):
            after = self._run(lambda x, changed=changed: self._disturbed(x, changed))  # type: ignore[misc]
            pairs = list(zip(before, after, strict=True))
            if not all(agree(a[:, kept], b[:, kept]) for a, b in pairs):
                return False
            if all(agree(a[:, changed], b[:, changed]) for a, b in pairs):
                return False
        # Nor may a row's result depend on its position. Noise does, and may.
        rolled = [] if self._has_drawn else self._run(lambda x: x.roll(1, 1))
        return all(agree(a.roll(1, 1), b) for a, b in zip(before, rolled, strict=False))

    def _disturbed(self, x: Tensor, rows: slice) -> Tensor:
        # Other rows' values are valid, whatever they mean.
        others = x.roll(1, 1)
        if x.is_floating_point() and x.ndim > 2 and x.min() > torch.finfo(x.dtype).min / 2:
            others = 3 * others + torch.randn(x.shape, generator=self._noise, device="cpu").to(x)
        elif self._batch.rows == 1 and x.ndim == 3:
            others = others.flip(2)
        x[:, rows] = others[:, rows]
        return x

    def _by_row(self, x: Tensor, shard: Shard, rows: int) -> Tensor:
        """As (segment, row, ...), where the third dimension is left out if it has length 1."""
        split: Tensor = x.movedim(shard.dim, 0).unflatten(0, (len(shard.all_segments()), rows, -1))
        return split.squeeze(2)

    def _lists_rows(self, value: Any) -> bool:
        is_list = type(value) is list and len(value) == self._rows
        return is_list and all(isinstance(x, Tensor) and x.shape == value[0].shape for x in value)

    def _run(self, change: _Change) -> list[Tensor]:
        batch = replace(self._batch, rows=self._rows)

        def changed(x: Tensor) -> Tensor:
            if not isinstance(shard := state_of(x), Shard):
                return x
            rows = self._by_row(full_tensor_of(x).detach(), shard, self._batch.rows)
            rows = change(torch.cat([rows] * (self._rows // self._batch.rows), 1))
            others = [size for dim, size in enumerate(x.shape) if dim != shard.dim]
            result = rows.reshape(-1, *others).movedim(0, shard.dim).contiguous()
            set_state(result, replace(shard, batch=batch, ambiguous=False))
            return result

        with dry_run(self._module, self._tracker), self._tracker.working_on(batch):
            with without_modes():
                given = copied(pytree.map_tensors(changed, self._arguments), clone=True)
                args, kwargs = given
                start = generators.fingerprint(self._tracker.mesh.device)
            output = self._forward(*args, **kwargs)
            with without_modes():
                self._has_drawn |= generators.fingerprint(self._tracker.mesh.device) != start
                found = []
                for result in pytree.tensors(pytree.map_leaves(_stacked, output, self._lists_rows)):
                    state = self._tracker.current_state(result)
                    self.causes.update(state.causes if isinstance(state, Unknown) else ())
                    if not isinstance(state, Unknown | None) or not result.ndim:
                        continue
                    if (shard := presumed_state(result, pytree.tensors(given))) is not None:
                        found.append(self._by_row(full_tensor_of(result), shard, self._rows))
                    elif state is not None and len(result) % self._rows == 0:
                        # Several entries for each row, such as an image's patches.
                        found.append(self._by_row(full_tensor_of(result), Shard(batch), self._rows))
                    elif state is not None:
                        raise ValueError("a result does not have one entry for each row")
                # Without gradients a layer may take another way, which the rules can follow.
                states = ((x, state_of(x)) for x in pytree.tensors(output))
                return found or [
                    self._by_row(full_tensor_of(x), state, self._rows)
                    for x, state in states
                    if type(state) is Shard
                ]


def _stacked(leaf: Any) -> Any:
    if type(leaf) is not list or not isinstance(state_of(leaf[0]), Unknown):
        return leaf
    return with_state_of(leaf[0], torch.stack([*map(full_tensor_of, leaf)]))


def agree(first: Tensor, second: Tensor) -> bool:
    """Within rounding, since a product over other numbers of tokens may add in another order."""
    if first.is_complex() and second.is_complex():
        return agree(first.real, second.real) and agree(first.imag, second.imag)
    if first.shape != second.shape or not first.is_floating_point():
        return torch.equal(first, second)
    is_low = first.itemsize < 4 or torch.is_autocast_enabled(first.device.type)
    tolerance = 2e-2 if is_low else torch.finfo(first.dtype).eps ** 0.6
    first, second = (x.double().nan_to_num(0, 0, 0).clamp(-1e30, 1e30) for x in (first, second))
    return bool((first - second).norm() <= tolerance * first.norm())
