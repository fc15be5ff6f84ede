"""The gradient reducer: all-reduces or reduce-scatters buckets during the backward pass."""

from __future__ import annotations

import operator
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from isotrain.batch.loss import Roots
from isotrain.errors import IsotrainError, WarnOnce
from isotrain.kernels.weights import direct_weight, send_to
from isotrain.parallel.data.buckets import Bucket, ParamRecord
from isotrain.parallel.data.gradients import LazyGradients, NoSyncGradient
from isotrain.parallel.data.graph import BackwardGraph, collect_terms, shared_leaf, walk
from isotrain.parallel.data.in_flight import InFlight
from isotrain.parallel.data.store import Store
from isotrain.precision.policy import Policy
from isotrain.runtime.exchange import Table
from isotrain.runtime.group import Group
from isotrain.runtime.lines import user_site
from isotrain.sharding.sharded import Sharded
from isotrain.sharding.spec import ShardingSpec
from isotrain.torch_internals import (
    accumulation_hooks,
    foreach,
    has_gradient_hooks,
    run_backward,
    without_modes,
    without_overrides,
)

_REMEMBERED_PLANS = 16


class Reducer:
    """One `accumulating` block spans a user's call, and holds one `run` for each micro-batch.

    A gradient moves from `record.unsharded`, where it adds up, to `_summed`, then to `p.grad`.
    """

    def __init__(
        self, store: Store, warn: WarnOnce, policy: Policy, on_leaf: Callable[[Tensor], None] | None
    ) -> None:
        """`on_leaf` takes charge of the gradients of leaves that are not in the store."""
        self._on_leaf = on_leaf
        # Where the ranks' losses are averaged, an input gets its own rank's gradient, as in DDP.
        self.leaf_factor = 1
        self._store, self._mesh, self._warn = store, store.mesh, warn
        self._hooks: list[RemovableHandle] = []
        self._watched = 0
        self._policy = policy
        self._running = False
        self._earlier: dict[ParamRecord, Tensor] = {}
        self._unsummed: dict[ParamRecord, tuple[Tensor | None, dict[Group, Tensor]]] = {}
        self._summed: dict[ParamRecord, Tensor] = {}
        self._lazy = LazyGradients(store)
        self._adds_to_earlier = False
        self._skipped_sync = False
        self._queue: deque[tuple[list[ParamRecord], set[ParamRecord]]] = deque()
        self._awaited: dict[ParamRecord, set[ParamRecord]] = {}
        # The codes of this pass's plan if all ranks have it, and of those that have left nothing to
        # sweep. Only a node that is written in Python can bring gradients that a plan lacks.
        self._agreed: tuple[int, ...] | None = None
        self._complete: deque[tuple[int, ...]] = deque(maxlen=_REMEMBERED_PLANS)
        self._in_flight = InFlight(self._mesh.layout)
        self._stages = self._mesh.along("pp", "pp")
        self._host_stages = self._mesh.along("control", "pp", host=True)

    def watch_new_parameters(self) -> None:
        """Hook the parameters that the store has taken in since the last call."""
        for record in self._store.records[self._watched :]:
            if record.dtype.is_floating_point or record.dtype.is_complex:
                # Frozen weights get the hook too, in case they are unfrozen later.
                unsharded, hook = (
                    record.unsharded,
                    _PostAccumulateHook(weakref.ref(self), record.index),
                )
                trainable = record.parameter.requires_grad
                self._hooks.append(
                    unsharded.requires_grad_().register_post_accumulate_grad_hook(hook)
                )
                unsharded.requires_grad_(trainable)
        self._watched = len(self._store.records)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def scaled(self, roots: Roots) -> Roots:
        """With fp16's loss scale, which `set_grads` takes out again."""
        scale = self._policy.loss_scale
        return roots if scale is None else [(root, (g * scale).to(g.dtype)) for root, g in roots]

    @contextmanager
    def accumulating(self, rescaled: bool = False) -> Iterator[None]:
        """Set `p.grad` aside, for autograd to start afresh. End with `set_grads` or `skip_sync`."""
        with without_modes():
            for record in self._store.records:
                self._set_aside(record)
        self._skipped_sync = False
        self._adds_to_earlier = (
            not rescaled and self._policy.loss_scale is None and self._stages.size == 1
        )
        try:
            yield
        except BaseException:
            self._queue.clear()
            self._in_flight.abandon()
            self._summed.clear()
            for record in self._store.records:
                record.unsharded.grad, record.terms = None, {}
                record.parameter.grad = self._earlier.pop(record, None)
            raise

    def run(self, seeds: Roots, last: bool) -> None:
        """One backward pass. Gradients are summed over ranks if they are sharded, or if `last`."""

        def meet() -> Roots:
            if last or self._store.stage >= 2:
                self._mesh.rollcall.meet_data("the backward pass")
            return seeds

        self.run_after(meet, [root for root, _ in seeds], last)

    def run_after(
        self,
        meet: Callable[[], Roots],
        roots: list[Tensor],
        last: bool,
        retain_graph: bool = False,
        inputs: Sequence[Tensor] = (),
    ) -> None:
        """`meet` gives the `roots` their gradients. The ranks compare graphs at its meeting."""
        reducing = last or self._store.stage >= 2
        unsharder = self._store.unsharder
        with ExitStack() as undo:
            with without_modes():
                inputs = [
                    record.unsharded if (record := self._store.record_of(x)) else x for x in inputs
                ]
                if inputs:
                    unsharder.pin()
                graph = walk(roots)
                arrivals = self._arrivals(graph, inputs)
                hooks, unit_order = unsharder.register_backward_hooks(graph.nodes)
                if (factor := self.leaf_factor) != 1:
                    others = (x for _, x in graph.leaves if self._store.record_of(x) is None)
                    hooks += [leaf.register_hook(lambda g: g * factor) for leaf in others]
                writers = [] if inputs else self._direct_writers(graph)
                sharers = [] if inputs else self._sharers(graph)
                undo.callback(self._end_pass, hooks, writers, sharers)
                custom = [node.name() for node in graph.custom]
                del graph
                with self._planning(arrivals, unit_order, custom) if reducing else nullcontext():
                    gradients = [gradient for _, gradient in meet()]
            self._running = True
            if roots:
                with self._policy.backward():
                    run_backward(roots, gradients, retain_graph, inputs)
        with without_modes():
            while self._queue:
                self._start(self._queue.popleft()[0])
            if reducing:
                self._in_flight.advance(drained=1)
                self._sweep()
                self._in_flight.advance(drained=1)
            unsharder.reset()

    def _end_pass(
        self, hooks: list[RemovableHandle], writers: list[Node], sharers: list[Node]
    ) -> None:
        self._running = False
        self._awaited.clear()
        for hook in hooks:
            hook.remove()
        for node in writers:
            send_to(node, None)
        for node in sharers:
            collect_terms(node, None)

    def set_grads(self, factor: Tensor | None = None) -> None:
        """Add the summed gradients, times `factor`, to `p.grad`."""
        with without_modes():
            self._in_flight.advance(drained=3)
            if self._stages.size > 1:
                self._join_stages()
            factor = self._policy.unscaling(list(self._summed.values()), factor)
            if factor is not None and self._summed:
                foreach("mul_")(list(self._summed.values()), factor)
            fresh = [
                (record, self._as_gradient(record, flat))
                for record, flat in self._summed.items()
                if not self._add_in_place(record, flat)
            ]
            for record, gradient in fresh:
                if record in self._earlier:
                    self._earlier[record].add_(gradient)
                else:
                    record.parameter.grad = gradient
            for record, gradient in self._earlier.items():
                record.parameter.grad = gradient
            self._summed.clear()
            self._earlier.clear()

    @property
    def can_skip_sync(self) -> bool:
        return self._store.stage < 2 and self._stages.size == 1

    def skip_sync(self) -> None:
        """Leave the gradients unsummed, behind a proxy that sums them if it is read."""
        with without_modes():
            for record in self._store.records:
                if record.has_gradient:
                    self._unsummed[record] = record.unsharded.grad, record.terms
                    record.unsharded.grad, record.terms = None, {}
                    record.parameter.grad = NoSyncGradient.of(record, self.flush)
                elif record in self._earlier:
                    record.parameter.grad = self._earlier.pop(record)
        self._skipped_sync = True

    def flush(self) -> None:
        """Sum what `skip_sync` left."""
        if self._skipped_sync:
            with self.accumulating():
                self.run([], last=True)
                self.set_grads()

    def _set_aside(self, record: ParamRecord) -> None:
        gradient, unsummed = record.parameter.grad, self._unsummed.pop(record, None)
        if gradient is not None:
            record.parameter.grad = None
        if isinstance(gradient, NoSyncGradient):
            record.unsharded.grad, record.terms = unsummed or (None, {})
        elif gradient is not None:
            self._earlier[record] = gradient
        elif unsummed is not None:
            self._earlier.pop(record, None)

    def _arrivals(self, graph: BackwardGraph, inputs: Sequence[Tensor]) -> dict[ParamRecord, int]:
        """The parameters that will get a gradient, each with a number that falls with time."""
        wanted, arrivals = {id(tensor) for tensor in inputs}, {}
        for number, leaf in graph.leaves:
            record = self._store.record_of(leaf)
            if wanted and id(leaf) not in wanted:
                continue
            if record is not None and leaf is not record.unsharded:
                raise IsotrainError(
                    f"{record.name!r} is sharded, and goes into a custom autograd function outside "
                    "its own module's forward. Pass `p.clone()` there instead of `p`."
                )
            if record is not None and not record.parameter.requires_grad:
                # Frozen since the forward pass.
                leaf.requires_grad_(False)
            elif record is not None:
                record.check_form()
                arrivals[record] = number
                if has_gradient_hooks(leaf)[0] and (
                    self._mesh.data.size > 1 or self._mesh.layout.micro > 1
                ):
                    self._warn(
                        "gradient hook",
                        f"At {user_site()}, the hook on {record.name!r} sees the gradient of some "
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

    def _direct_writers(self, graph: BackwardGraph) -> list[Node]:
        """Have the kernels that can do so write their weights' gradients into the buckets."""
        found = self._records_behind(graph, direct_weight)
        for node, record in found:
            send_to(node, record.gradient_so_far)
        return [node for node, _ in found]

    def _sharers(self, graph: BackwardGraph) -> list[Node]:
        """Take over the sums of gradients over `cp` and `tp` ranks, to make them by buckets."""
        found = self._records_behind(graph, shared_leaf)
        for node, record in found:
            collect_terms(node, record.add_term)
        return [node for node, _ in found]

    def _records_behind(
        self, graph: BackwardGraph, leaf_of: Callable[[Node], Tensor | None]
    ) -> list[tuple[Node, ParamRecord]]:
        """The nodes whose leaf is a trained weight with no hook that would miss its gradient."""
        leaves = ((node, leaf_of(node)) for node in graph.custom)
        records = ((node, self._store.record_of(leaf)) for node, leaf in leaves if leaf is not None)
        return [
            (node, record)
            for node, record in records
            if record
            and record.unsharded.requires_grad
            and not has_gradient_hooks(record.unsharded)[0]
        ]

    @contextmanager
    def _planning(
        self, arrivals: dict[ParamRecord, int], unit_order: list[int], custom: list[str]
    ) -> Iterator[None]:
        """If all ranks will get the same gradients in the same order, reduce them as they come."""
        waiting = [record for record in self._store.records if record.has_gradient]
        groups = _by_bucket({*arrivals, *waiting})
        groups.sort(key=lambda records: -min(arrivals.get(record, 1 << 62) for record in records))
        order = [
            [2 * record.index + (record in arrivals) for record in records] for records in groups
        ]
        own = [zlib.crc32(repr(part).encode()) for part in ((order, unit_order), sorted({*custom}))]
        codes: Table = []
        with (
            self._lazy.keeping_only(self._earlier),
            self._mesh.rollcall.attached(own, codes.extend),
        ):
            yield
        self._agreed = tuple(own) if all(other == own for other in codes) else None
        if self._agreed in self._complete:
            self._store.unsharder.trust_order()
        elif self._agreed is None and self._store.stage == 3:
            self._mesh.rollcall.forget()
        if all(other[0] == own[0] for other in codes):
            for records in groups:
                missing = {record for record in records if record in arrivals}
                self._queue.append((records, missing))
                self._awaited.update(dict.fromkeys(missing, missing))

    def arrived(self, index: int) -> None:
        record = self._store.records[index]
        if not self._running:
            raise IsotrainError(
                f"{record.name!r} got a gradient from this rank's rows alone. Call "
                "engine.backward(loss) in place of loss.backward()."
            )
        with without_overrides():
            is_sparse = (gradient := record.unsharded.grad) is not None and gradient.is_sparse
        if is_sparse:
            raise IsotrainError(
                f"{record.name!r} has a sparse gradient, which cannot be summed over ranks or "
                "micro-batches. Build its layer with sparse=False."
            )
        if record in self._awaited:
            self._awaited.pop(record).discard(record)
            while self._queue and not self._queue[0][1]:
                with without_modes():
                    self._start(self._queue.popleft()[0])

    def _sweep(self) -> None:
        """Reduce what no plan covered: branches that differ by rank, reentrant checkpoints."""
        left = [record.index for record in self._store.records if record.has_gradient]
        if self._agreed in self._complete and not left:
            return
        counts = self._mesh.rollcall.meet_data("the end of the backward pass", [len(left)])
        if not any(count for (count,) in counts):
            self._complete.extend([self._agreed] if self._agreed else [])
        else:
            self._complete.clear()
            indexes = {
                index for some in self._mesh.host_data.gather_objects(left) for index in some
            }
            for records in _by_bucket(self._store.records[index] for index in indexes):
                self._start(records)

    def _start(self, records: list[ParamRecord]) -> None:
        # Waiting frees nothing while gradients stay unsharded, unless they add to earlier ones.
        is_bounded = records[0].bucket.shards_gradients or bool(self._earlier)
        self._in_flight.start(records, self._take_sum, is_bounded)

    def _take_sum(self, record: ParamRecord, flat: Tensor) -> None:
        if self._adds_to_earlier and self._add_in_place(record, flat):
            return
        if record in self._summed:
            self._summed[record] += flat
        else:
            self._summed[record] = flat

    def _add_in_place(self, record: ParamRecord, flat: Tensor) -> bool:
        """Add to an earlier gradient, if there is one and it takes no communication."""
        if (earlier := self._earlier.get(record)) is None:
            return False
        if isinstance(earlier, Sharded) and earlier.spec is _gradient_spec(record):
            earlier.local.add_(flat)
        elif (
            record.is_model_sharded
            or record.bucket.shards_gradients
            or isinstance(earlier, Sharded)
        ):
            return False
        else:
            earlier.add_(flat.view(record.shape))
        return True

    def _as_gradient(self, record: ParamRecord, flat: Tensor) -> Tensor:
        bucket = record.bucket
        if record.is_model_sharded or (bucket.shards_gradients and bucket.is_divided):
            return Sharded(flat, _gradient_spec(record))
        return self._lazy.add(record, flat) if bucket.shards_gradients else flat.view(record.shape)

    def _join_stages(self) -> None:
        """Every stage learns which gradients exist, and adds up those of weights that it shares."""
        stages, records = self._stages, self._store.records
        used = torch.tensor(
            [record in self._summed for record in records], dtype=torch.int32, device="cpu"
        )
        self._host_stages.all_reduce(used)
        for record in (
            record for record, count in zip(records, used.tolist(), strict=True) if count
        ):
            spec = _gradient_spec(record)
            if record not in self._summed:
                self._summed[record] = record.bucket.shard.new_zeros(spec.stop - spec.start)
            own, holders = self._summed[record], sorted({s % stages.size for s in record.stages})
            if len(holders) == stages.size:
                stages.all_reduce(own)
            elif len(holders) > 1 and stages.index in holders:
                parts = {h: own if h == stages.index else torch.empty_like(own) for h in holders}
                others = [holder for holder in holders if holder != stages.index]
                sends, receives = [(own, h) for h in others], [(parts[h], h) for h in others]
                stages.send_receive(sends, receives).wait()
                self._summed[record] = torch.stack([*parts.values()]).sum(0)


class _PostAccumulateHook(NamedTuple):
    """Autograd holds its hooks where the garbage collector cannot see, so this holds nothing."""

    reducer: weakref.ref[Reducer]
    record: int

    def __call__(self, _: Tensor) -> None:
        if (reducer := self.reducer()) is not None:
            reducer.arrived(self.record)


def is_stored(parameter: Tensor) -> bool:
    """Whether any Engine that is not closed has taken this parameter in, or any has sharded it."""
    if isinstance(parameter, Sharded):
        return True
    return any(isinstance(hook, _PostAccumulateHook) for hook in accumulation_hooks(parameter))


def _by_bucket(records: Iterable[ParamRecord]) -> list[list[ParamRecord]]:
    groups: dict[Bucket, list[ParamRecord]] = {}
    for record in sorted(records, key=operator.attrgetter("index"), reverse=True):
        groups.setdefault(record.bucket, []).append(record)
    return list(groups.values())


def _gradient_spec(record: ParamRecord) -> ShardingSpec:
    return record.divided if record.bucket.shards_gradients else record.held
