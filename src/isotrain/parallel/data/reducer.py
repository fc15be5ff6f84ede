"""Sum gradients over the data ranks while the backward pass runs, and publish them as `p.grad`."""

from __future__ import annotations

import functools
import math
import operator
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from isotrain.batch.loss import Roots
from isotrain.errors import IsotrainError, WarnOnce
from isotrain.kernels.weights import direct_weight, send_to
from isotrain.layout import Layout
from isotrain.parallel.data.gradients import LazyGradients, NoSyncGradient
from isotrain.parallel.data.graph import Graph, collect_terms, shared_leaf, walk
from isotrain.parallel.data.slots import Bucket, Slot
from isotrain.parallel.data.store import Store
from isotrain.precision.policy import Policy
from isotrain.runtime.group import FINISHED, Group, Pending
from isotrain.runtime.lines import user_site
from isotrain.sharding.sharded import Sharded
from isotrain.sharding.spread import Spread
from isotrain.torch_internals import (
    accumulation_hooks,
    foreach,
    has_gradient_hooks,
    run_backward,
    without_modes,
    without_overrides,
)

# Each reduce-scatter in flight holds a whole bucket of gradients.
IN_FLIGHT = 2


class Reducer:
    """One `accumulating` block spans a user's call, and holds one `run` for each micro-batch.

    A gradient moves from its piece, where autograd adds it up, to `_summed`, and then to `p.grad`.
    On the way, its bucket is summed over the model's ranks, the shards and the replicas in turn.
    """

    def __init__(
        self, store: Store, warn: WarnOnce, policy: Policy, on_leaf: Callable[[Tensor], None] | None
    ) -> None:
        """`on_leaf` takes charge of the gradients of leaves that are not in the store."""
        self._on_leaf = on_leaf
        self._store, self._mesh, self._warn = store, store.mesh, warn
        self._hooks: list[RemovableHandle] = []
        self._watched = 0
        self._policy = policy
        self._running = False
        self._earlier: dict[Slot, Tensor] = {}
        self._unsummed: dict[Slot, tuple[Tensor | None, dict[Group, Tensor]]] = {}
        self._summed: dict[Slot, Tensor] = {}
        self._lazy = LazyGradients(store)
        self._adds_to_earlier = False
        self._holding_back = False
        self._queue: deque[tuple[list[Slot], set[Slot]]] = deque()
        self._awaited: dict[Slot, set[Slot]] = {}
        # The reductions that wait for each of the three sums.
        self._in_flight: list[deque[Iterator[None]]] = [deque(), deque(), deque()]
        self._stages = self._mesh.along("pp", "pp")
        self._host_stages = self._mesh.along("control", "pp", host=True)

    def watch_new_parameters(self) -> None:
        """Hook the parameters that the store has taken in since the last call."""
        for slot in self._store.slots[self._watched :]:
            if slot.dtype.is_floating_point or slot.dtype.is_complex:
                # Frozen weights get the hook too, in case they are unfrozen later.
                piece, hook = slot.piece, _Arrival(weakref.ref(self), slot.index)
                trainable = slot.parameter.requires_grad
                self._hooks.append(piece.requires_grad_().register_post_accumulate_grad_hook(hook))
                piece.requires_grad_(trainable)
        self._watched = len(self._store.slots)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def scaled(self, roots: Roots) -> Roots:
        """With fp16's loss scale, which `publish` takes out again."""
        scale = self._policy.loss_scale
        return roots if scale is None else [(root, (g * scale).to(g.dtype)) for root, g in roots]

    @contextmanager
    def accumulating(self, rescaled: bool = False) -> Iterator[None]:
        """Set `p.grad` aside, so that autograd starts afresh. End with `publish` or `hold_back`."""
        with without_modes():
            for slot in self._store.slots:
                self._set_aside(slot)
        self._holding_back = False
        self._adds_to_earlier = (
            not rescaled and self._policy.loss_scale is None and self._stages.size == 1
        )
        try:
            yield
        except BaseException:
            for reductions in self._in_flight:
                reductions.clear()
            self._summed.clear()
            for slot in self._store.slots:
                slot.piece.grad, slot.terms = None, {}
                slot.parameter.grad = self._earlier.pop(slot, None)
            raise

    def run(
        self, seeds: Roots, last: bool, retain_graph: bool = False, inputs: Sequence[Tensor] = ()
    ) -> None:
        """One backward pass. Gradients are summed over ranks if they are sharded, or if `last`."""
        reducing = last or self._store.stage >= 2
        residency = self._store.residency
        with without_modes():
            roots, gradients = [root for root, _ in seeds], [gradient for _, gradient in seeds]
            inputs = [slot.piece if (slot := self._store.slot_of(x)) else x for x in inputs]
            if inputs:
                residency.pin()
            graph = walk(roots)
            arrivals = self._arrivals(graph, inputs)
            hooks, unit_order = residency.arm(graph.nodes)
            writers = [] if inputs else self._direct_writers(graph)
            sharers = [] if inputs else self._sharers(graph)
            del graph
            if reducing:
                self._plan(arrivals, unit_order)
        self._running = True
        try:
            if roots:
                with self._policy.backward():
                    run_backward(roots, gradients, retain_graph, inputs)
        finally:
            self._running = False
            self._awaited.clear()
            for hook in hooks:
                hook.remove()
            for node in writers:
                send_to(node, None)
            for node in sharers:
                collect_terms(node, None)
        with without_modes():
            while self._queue:
                self._start(self._queue.popleft()[0])
            if reducing:
                self._advance(drained=1)
                self._sweep()
                self._advance(drained=1)
            residency.reset()

    def publish(self, factor: Tensor | None = None) -> None:
        """Add the summed gradients, times `factor`, to `p.grad`."""
        with without_modes():
            self._advance(drained=3)
            if self._stages.size > 1:
                self._join_stages()
            factor = self._policy.unscaling(list(self._summed.values()), factor)
            if factor is not None and self._summed:
                foreach("mul_")(list(self._summed.values()), factor)
            fresh = [
                (slot, self._as_gradient(slot, flat))
                for slot, flat in self._summed.items()
                if not self._add_in_place(slot, flat)
            ]
            for slot, gradient in fresh:
                if slot in self._earlier:
                    self._earlier[slot].add_(gradient)
                else:
                    slot.parameter.grad = gradient
            for slot, gradient in self._earlier.items():
                slot.parameter.grad = gradient
            self._summed.clear()
            self._earlier.clear()

    @property
    def can_hold_back(self) -> bool:
        return self._store.stage < 2 and self._stages.size == 1

    def hold_back(self) -> None:
        """Leave the gradients unsummed, behind a stand-in that sums them if it is read."""
        with without_modes():
            for slot in self._store.slots:
                if slot.has_gradient:
                    self._unsummed[slot] = slot.piece.grad, slot.terms
                    slot.piece.grad, slot.terms = None, {}
                    slot.parameter.grad = NoSyncGradient.of(slot, self.flush)
                elif slot in self._earlier:
                    slot.parameter.grad = self._earlier.pop(slot)
        self._holding_back = True

    def flush(self) -> None:
        """Sum what `hold_back` left."""
        if self._holding_back:
            with self.accumulating():
                self.run([], last=True)
                self.publish()

    def _set_aside(self, slot: Slot) -> None:
        gradient, unsummed = slot.parameter.grad, self._unsummed.pop(slot, None)
        if gradient is not None:
            slot.parameter.grad = None
        if isinstance(gradient, NoSyncGradient):
            slot.piece.grad, slot.terms = unsummed or (None, {})
        elif gradient is not None:
            self._earlier[slot] = gradient
        elif unsummed is not None:
            self._earlier.pop(slot, None)

    def _arrivals(self, graph: Graph, inputs: Sequence[Tensor]) -> dict[Slot, int]:
        """The slots that will get a gradient, each with a number that falls as time goes on."""
        wanted, arrivals = {id(tensor) for tensor in inputs}, {}
        for number, leaf in graph.leaves:
            slot = self._store.slot_of(leaf)
            if wanted and id(leaf) not in wanted:
                continue
            if slot is not None and leaf is not slot.piece:
                raise IsotrainError(
                    f"{slot.name!r} is sharded, and goes into a custom autograd function outside "
                    "its own module's forward. Pass `p.clone()` there instead of `p`."
                )
            if slot is not None and not slot.parameter.requires_grad:
                # Frozen since the forward pass.
                leaf.requires_grad_(False)
            elif slot is not None:
                slot.check_form()
                arrivals[slot] = number
                if has_gradient_hooks(leaf)[0] and (
                    self._mesh.data.size > 1 or self._mesh.layout.micro > 1
                ):
                    self._warn(
                        "gradient hook",
                        f"At {user_site()}, the hook on {slot.name!r} sees the gradient of some "
                        "rows only, which is right only if it is linear, like a mask. Change "
                        "p.grad after engine.backward instead.",
                    )
            elif self._on_leaf is not None:
                self._on_leaf(leaf)
            elif isinstance(leaf, nn.Parameter) and self._mesh.job.size > 1:
                self._warn(
                    "unprepared parameter",
                    f"The loss at {user_site()} depends on a parameter of shape "
                    f"{tuple(leaf.shape)} that is in no prepared model or optimizer, so its "
                    "gradient covers this rank's rows only. Pass its model or optimizer to "
                    "engine.prepare, or freeze it.",
                )
        return arrivals

    def _direct_writers(self, graph: Graph) -> list[Node]:
        """Have the kernels that can do so write their weights' gradients into the buckets."""
        writers = []
        for node in graph.custom:
            leaf = direct_weight(node)
            slot = None if leaf is None else self._store.slot_of(leaf)
            if slot and slot.piece.requires_grad and not has_gradient_hooks(slot.piece)[0]:
                send_to(node, slot.gradient_so_far)
                writers.append(node)
        return writers

    def _sharers(self, graph: Graph) -> list[Node]:
        """Take over the sums of gradients over `cp` and `tp` ranks, to make them by buckets."""
        sharers = []
        for node in graph.custom:
            leaf = shared_leaf(node)
            slot = None if leaf is None else self._store.slot_of(leaf)
            if slot and slot.piece.requires_grad and not has_gradient_hooks(slot.piece)[0]:
                collect_terms(node, slot.add_term)
                sharers.append(node)
        return sharers

    def _plan(self, arrivals: dict[Slot, int], unit_order: list[int]) -> None:
        """If all ranks will get the same gradients in the same order, reduce them as they come."""
        waiting = [slot for slot in self._store.slots if slot.has_gradient]
        groups = _by_bucket({*arrivals, *waiting})
        groups.sort(key=lambda slots: -min(arrivals.get(slot, 1 << 62) for slot in slots))
        order = [[2 * slot.index + (slot in arrivals) for slot in slots] for slots in groups]
        code = zlib.crc32(repr((order, unit_order)).encode())
        meet = functools.partial(self._mesh.rollcall.meet_data, "the backward pass", [code])
        codes = self._lazy.keep_only(self._earlier, meet)
        if all(other == [code] for other in codes):
            for slots in groups:
                missing = {slot for slot in slots if slot in arrivals}
                self._queue.append((slots, missing))
                self._awaited.update(dict.fromkeys(missing, missing))

    def arrived(self, index: int) -> None:
        slot = self._store.slots[index]
        if not self._running:
            raise IsotrainError(
                f"{slot.name!r} got a gradient from this rank's rows alone. Call "
                "engine.backward(loss) in place of loss.backward()."
            )
        with without_overrides():
            is_sparse = (gradient := slot.piece.grad) is not None and gradient.is_sparse
        if is_sparse:
            raise IsotrainError(
                f"{slot.name!r} has a sparse gradient, which cannot be summed over ranks or "
                "micro-batches. Build its layer with sparse=False."
            )
        if slot in self._awaited:
            self._awaited.pop(slot).discard(slot)
            while self._queue and not self._queue[0][1]:
                with without_modes():
                    self._start(self._queue.popleft()[0])

    def _sweep(self) -> None:
        """Reduce what no plan covered: branches that differ by rank, reentrant checkpoints."""
        left = [slot.index for slot in self._store.slots if slot.has_gradient]
        counts = self._mesh.rollcall.meet_data("the end of the backward pass", [len(left)])
        if any(count for (count,) in counts):
            indexes = {
                index for some in self._mesh.host_data.gather_objects(left) for index in some
            }
            for slots in _by_bucket(self._store.slots[index] for index in indexes):
                self._start(slots)

    def _start(self, slots: list[Slot]) -> None:
        reduction = self._reduce(slots)
        next(reduction)
        self._in_flight[0].append(reduction)
        # Waiting frees nothing while gradients stay whole, unless they add to earlier ones.
        self._advance(is_bounded=slots[0].bucket.shards_gradients or bool(self._earlier))

    def _advance(self, drained: int = 0, is_bounded: bool = False) -> None:
        """Move older reductions on to their next sum, and all past the first `drained` sums.

        It goes by counts, never by what has finished, so that all ranks keep to one order.
        """
        layout = self._mesh.layout
        most = IN_FLIGHT if is_bounded else math.inf
        limits = int(shares_weights(layout)), most, most if layout.replicas > 1 else 0
        for stage, reductions in enumerate(self._in_flight):
            while len(reductions) > (0 if stage < drained else limits[stage]):
                reduction = reductions.popleft()
                next(reduction, None)
                if stage < 2:
                    self._in_flight[stage + 1].append(reduction)

    def _reduce(self, slots: list[Slot]) -> Iterator[None]:
        """Sum a bucket's gradients. It pauses after starting each of the three sums."""
        yield from _sum_terms(slots)
        bucket, peers = slots[0].bucket, slots[0].peers
        flat = result = bucket.take_gradients(slots)
        if bucket.shards_gradients:
            result = torch.empty_like(bucket.own)
            pending = peers.shards.reduce_scatter(result, flat, wait=False)
        else:
            pending = peers.everyone.all_reduce(flat, wait=False)
        yield
        pending.wait()
        del flat
        if bucket.shards_gradients:
            pending = peers.replicas.all_reduce(result, wait=False)
        yield
        pending.wait()
        for slot in slots:
            flat = result[slot.within_shard if bucket.shards_gradients else slot.within_bucket]
            if self._adds_to_earlier and self._add_in_place(slot, flat):
                continue
            if slot in self._summed:
                self._summed[slot] += flat
            else:
                self._summed[slot] = flat

    def _add_in_place(self, slot: Slot, flat: Tensor) -> bool:
        """Add to an earlier gradient, if there is one and it takes no communication."""
        if (earlier := self._earlier.get(slot)) is None:
            return False
        if isinstance(earlier, Sharded) and earlier.spread is _gradient_spread(slot):
            earlier.local.add_(flat)
        elif slot.is_cut or slot.bucket.shards_gradients or isinstance(earlier, Sharded):
            return False
        else:
            earlier.add_(flat.view(slot.shape))
        return True

    def _as_gradient(self, slot: Slot, flat: Tensor) -> Tensor:
        bucket = slot.bucket
        if slot.is_cut or (bucket.shards_gradients and bucket.is_divided):
            return Sharded(flat, _gradient_spread(slot))
        return self._lazy.add(slot, flat) if bucket.shards_gradients else flat.view(slot.shape)

    def _join_stages(self) -> None:
        """Every stage learns which gradients exist, and adds up those of weights that it shares."""
        stages, slots = self._stages, self._store.slots
        used = torch.tensor(
            [slot in self._summed for slot in slots], dtype=torch.int32, device="cpu"
        )
        self._host_stages.all_reduce(used)
        for slot in (slot for slot, count in zip(slots, used.tolist(), strict=True) if count):
            spread = _gradient_spread(slot)
            if slot not in self._summed:
                self._summed[slot] = slot.bucket.own.new_zeros(spread.stop - spread.start)
            own, holders = self._summed[slot], sorted({s % stages.size for s in slot.stages})
            if len(holders) == stages.size:
                stages.all_reduce(own)
            elif len(holders) > 1 and stages.index in holders:
                parts = {h: own if h == stages.index else torch.empty_like(own) for h in holders}
                others = [holder for holder in holders if holder != stages.index]
                sends, receives = [(own, h) for h in others], [(parts[h], h) for h in others]
                stages.send_receive(sends, receives).wait()
                self._summed[slot] = torch.stack([*parts.values()]).sum(0)


class _Arrival(NamedTuple):
    """Autograd holds its hooks where the garbage collector cannot see, so this holds nothing."""

    reducer: weakref.ref[Reducer]
    slot: int

    def __call__(self, _: Tensor) -> None:
        if (reducer := self.reducer()) is not None:
            reducer.arrived(self.slot)


def is_stored(parameter: Tensor) -> bool:
    """Whether any Engine that is not closed has taken this parameter in, or any has sharded it."""
    if isinstance(parameter, Sharded):
        return True
    return any(isinstance(hook, _Arrival) for hook in accumulation_hooks(parameter))


def shares_weights(layout: Layout) -> bool:
    """Whether some ranks of a model use the same weights on different tokens."""
    return layout.cp > 1 or layout.sp or layout.tp_mode != "1d"


def _sum_terms(slots: list[Slot]) -> Iterator[None]:
    """Add the slots' terms to their gradients, by one all-reduce for each group. It pauses once."""
    sums: list[tuple[list[Slot], Tensor, Pending]] = []
    for group in dict.fromkeys(group for slot in slots for group in slot.terms):
        members = [slot for slot in slots if group in slot.terms]
        flat = torch.cat([slot.terms.pop(group).reshape(-1) for slot in members])
        sums.append((members, flat, group.all_reduce(flat, wait=False) if len(flat) else FINISHED))
    yield
    for members, flat, pending in sums:
        pending.wait()
        for slot, total in zip(members, flat.split([slot.size for slot in members]), strict=True):
            earlier, total = slot.piece.grad, total.view(slot.piece_shape)
            slot.piece.grad = total if earlier is None else earlier.add_(total)


def _by_bucket(slots: Iterable[Slot]) -> list[list[Slot]]:
    groups: dict[Bucket, list[Slot]] = {}
    for slot in sorted(slots, key=operator.attrgetter("index"), reverse=True):
        groups.setdefault(slot.bucket, []).append(slot)
    return list(groups.values())


def _gradient_spread(slot: Slot) -> Spread:
    return slot.divided if slot.bucket.shards_gradients else slot.held
