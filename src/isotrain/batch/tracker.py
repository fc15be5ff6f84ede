"""What one Engine knows about the batch that is being worked on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from isotrain import pytree
from isotrain.batch.collectives import gather_rows
from isotrain.batch.formula import Formula, Partial, Term, formula_of, terms_of
from isotrain.batch.loss import GlobalTotals, LocalTotals, Loss, LossOwner, pooling_group, weighted
from isotrain.batch.partial import as_formula
from isotrain.batch.propagation import Propagator
from isotrain.batch.splitting import as_loaded, count_rows
from isotrain.batch.states import (
    REPLICATED,
    Cause,
    Positional,
    RowState,
    Shard,
    Unknown,
    batch_of,
    is_untraced,
    set_state,
    state_of,
    with_state_of,
)
from isotrain.batch.writes import Writes
from isotrain.errors import InputError, IsotrainError, WarnOnce
from isotrain.rng.shared import Randomness
from isotrain.runtime.lines import Site, user_site
from isotrain.runtime.mesh import Mesh
from isotrain.runtime.rollcall import NEXT_BATCH
from isotrain.sharding.batch import BatchShard
from isotrain.sharding.wrapper import full_tensor_of
from isotrain.torch_internals import own_buffers, version, without_modes

# Keeps apart the row numbers of ranks whose batches did not come from a prepared loader.
_RANK_STRIDE = 1 << 20
View = Literal["local", "global"]


class RowTracker:
    """Without `is_global`, each rank has a batch of its own, and their losses are averaged."""

    def __init__(
        self, mesh: Mesh, warn: WarnOnce, is_global: bool, exact_random: bool, view: View = "local"
    ) -> None:
        self.mesh, self.warn, self.is_global, self.view = mesh, warn, is_global, view
        layout = mesh.layout
        self.randomness = Randomness(mesh.device, exact_random)
        self.over_ranks = is_global and mesh.data.size > 1
        self.is_active = self.over_ranks or exact_random or layout.micro * layout.pp > 1
        self.remedy = 'Use Engine(view="global") or apply it to engine.gather(x)' + (
            ", with micro=1." if layout.micro > 1 else "."
        )
        if view == "global":
            self.remedy = "Do it in the loop, outside forward_backward, or leave out micro and pp."
        writes = Writes(self.warn_of, self.remedy)
        self.propagator = Propagator(mesh.phase, writes, self.remedy)
        # What each open loader last gave out, the latest last.
        self.loaded: dict[object, BatchShard] = {}
        self.has_documents = False
        # Earlier batches, as from itertools.cycle, by the lengths that this step has read of them.
        self.reused: dict[int, BatchShard] = {}
        # What has run that depends on more than a call's signature, for a block that is examined.
        self.effects: set[str] = set()
        self._working_on: BatchShard | None = None
        self._models: list[nn.Module] = []
        self._buffered: list[tuple[str, nn.Module]] = []
        self._sightings: Counter[object] = Counter()
        pooling_group(mesh)

    @property
    def batch(self) -> BatchShard | None:
        """The rows of the model call or micro-batch under way, or else of the latest batch."""
        return self._working_on or next(reversed(self.loaded.values()), None)

    @property
    def forks_randomness(self) -> bool:
        """Whether other rows of the batch are computed elsewhere, or must draw as if they were."""
        divided = self.over_ranks or self.mesh.phase.in_micro_batch
        return divided or self.randomness.exact or self.mesh.layout.pp > 1

    @property
    def divides_batch(self) -> bool:
        layout = self.mesh.layout
        in_pipeline = layout.pp > 1 and layout.micro > 1
        return self.over_ranks or self.mesh.phase.in_micro_batch or in_pipeline

    def add_model(self, model: nn.Module) -> None:
        self._models.append(model)
        self._buffered += [named for named in model.named_modules() if own_buffers(named[1])]

    def module_holding(self, *tensors: Tensor | None) -> str:
        """The name of the module that one of `tensors` belongs to, for messages."""
        wanted = {id(tensor) for tensor in tensors if tensor is not None}
        for name, module in (named for model in self._models for named in model.named_modules()):
            own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
            if any(id(tensor) in wanted for tensor in own):
                return f"{name!r} ({type(module).__name__})"
        return "BatchNorm"

    def is_weight_shaped(self, tensor: Tensor) -> bool:
        if self.batch is not None and tensor.shape[:1] == (self.batch.rows,):
            return isinstance(tensor, nn.Parameter)
        return any(p.shape == tensor.shape for model in self._models for p in model.parameters())

    # Rows enter at a loader or at a model. Only there do sizes decide anything.

    def load(self, source: object, rows: Any, batch: BatchShard) -> None:
        is_followed = self.is_active and self.view == "local"
        tensors = pytree.tensors(rows) if is_followed else []
        tokens = None if batch.documents else self._as_tokens(tensors, batch)
        self.has_documents |= bool(batch.documents)
        self.loaded.pop(source, None)
        self.loaded[source] = tokens or batch
        self.propagator.knows_sizes = False
        self.propagator.row_counts.clear()
        for x in tensors:
            is_tokens = tokens is not None and x.shape[:2] == (1, tokens.rows)
            state = Shard(tokens, 1) if tokens and is_tokens else as_loaded(x, batch)
            self.propagator.assign(x, state)

    def _as_tokens(self, tensors: list[Tensor], batch: BatchShard) -> BatchShard | None:
        """In one long row, with no sign of its documents, `exact_random` draws by token."""
        shape = tensors[0].shape if tensors and self.randomness.exact else ()
        if len(shape) < 2 or shape[0] != 1 or (batch.rows == 1 and batch.rows_first):
            return None
        own = [0 if batch.dummy else shape[1]]
        counts = [n for (n,) in self.mesh.rollcall.meet_data(NEXT_BATCH, own)]
        offset = 0 if batch.dummy else sum(counts[: self.mesh.data.index])
        return replace(batch, rows=shape[1], offset=offset, total=sum(counts), packed=True)

    def batch_in(self, arguments: Any) -> BatchShard:
        """The rows that some arguments hold. Tensors from no loader are this rank's own."""
        if found := batch_of(pytree.tensors(arguments)):
            return found
        if self.view == "global":
            return self._working_on or BatchShard(1, 0, 1)
        if self.batch is not None:
            return self.batch
        rows = count_rows(arguments) or 1
        if not (self.randomness.exact and self.over_ranks):
            return BatchShard(rows, self.mesh.data.index * _RANK_STRIDE)
        by_rank = [row[0] for row in self.mesh.rollcall.meet_data("a forward pass", [rows])]
        return BatchShard(rows, sum(by_rank[: self.mesh.data.index]), sum(by_rank))

    def take_as_rows(self, arguments: Any, batch: BatchShard) -> bool:
        """Where no row is known to be among a model's arguments, its tensors are rows.

        Returns whether any row can then be followed through the model.
        """
        if self.view == "global":
            return True
        tensors = [
            x for x in pytree.tensors(arguments) if x.ndim and not isinstance(x, nn.Parameter)
        ]
        if batch_of(tensors) is None:
            untraced = [x for x in tensors if _may_be_rows(x)]
            for tensor in untraced:
                if tensor.size(0) == untraced[0].size(0):
                    set_state(tensor, as_loaded(tensor, batch))
        return not all(map(is_untraced, tensors))

    def take_as_results(self, output: Any, batch: BatchShard) -> None:
        """For a model whose rows came in something other than tensors, such as a graph object."""
        for x in pytree.tensors(output):
            if state_of(x) is None and x.ndim and not self.is_weight_shaped(x):
                self.propagator.assign(x, as_loaded(x, batch))

    @contextmanager
    def working_on(self, batch: BatchShard | None, is_micro_batch: bool = False) -> Iterator[None]:
        phase, before = self.mesh.phase, (self._working_on, self.propagator.knows_sizes)
        self._working_on = batch or self._working_on
        try:
            with phase.during(in_micro_batch=is_micro_batch or phase.in_micro_batch):
                yield
        finally:
            self._working_on, self.propagator.knows_sizes = before

    def forked_randomness(self, training: bool) -> AbstractContextManager[None]:
        """Around a model's forward pass, so that different rows get independent numbers."""
        if self.batch is None or not self.forks_randomness:
            return nullcontext()
        return self.randomness.forward_pass(self.batch, training)

    @contextmanager
    def in_micro_batches(self) -> Iterator[None]:
        """Around all the micro-batches of one batch."""
        before = self._buffer_versions()
        yield
        for name, _ in sorted(self._buffer_versions().items() - before.items()):
            self.warn(
                f"buffers of {name.rpartition('.')[0]} in micro-batches",
                f"The buffer {name!r} changes in each forward pass, so the micro-batches at "
                f"{user_site()} change it more often than one process would. Use micro=1.",
            )

    def warn_of_one_part(self) -> None:
        self.warn(
            "one micro-batch",
            f"At {user_site()} the batch cannot be divided into micro-batches, so it runs as one. "
            "Pass the loader's tensors on unchanged, or give each one an entry for each row.",
        )

    # Rows leave through a loss, a buffer or `gather`.

    def warn_of(self, causes: Iterable[Cause]) -> None:
        """The global view promises more than a warning, and refuses."""
        for cause in causes if self.divides_batch else ():
            if self.view == "global":
                raise IsotrainError(cause.message)
            self.warn(cause.message, cause.message)

    def read_loss(self, loss: Tensor, weight: Tensor | float | None) -> Loss:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = (
                f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            )
            raise InputError(f"The loss must be a tensor with one element, not {found}.")
        formula: Formula
        self.current_state(loss)
        if weight is not None and self.view == "local":
            formula = weighted(loss, weight, self.batch)
        elif self.divides_batch:
            formula = as_formula(loss)
        else:
            # Ranks with batches of their own average their losses, from whichever line.
            formula = Term("replicated", loss, 1, loss.dtype, Site("backward"))
        read = Loss(formula, self.propagator.branches.take())
        self.warn_of(cause for term in read.terms.values() for cause in term.causes)
        if self.divides_batch:
            self.warn_of(self._buffers_with_rows())
        return read

    def pool(self, totals: list[LocalTotals]) -> GlobalTotals:
        """Add up the ranks' and the micro-batches' totals. Every rank calls it."""
        return GlobalTotals(totals, self.mesh, self.warn, self._sightings)

    def current_state(self, tensor: Tensor) -> RowState | None:
        """The tensor's state, with what has been written to its memory through another."""
        for _, state in self.propagator.tracked([tensor]):
            set_state(tensor, state)
        return state_of(tensor)

    def _buffer_versions(self) -> dict[str, int]:
        with without_modes():
            found = self.buffers()
            return {f"{n}.{key}": version(b) for n, _, key, b in found if not b.is_inference()}

    def buffers(self) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
        """Each buffer, with its module's name, that module and its own name."""
        for name, module in self._buffered:
            tensors = own_buffers(module).items()
            yield from (
                (name, module, key, buffer) for key, buffer in tensors if buffer is not None
            )

    def _buffers_with_rows(self) -> Iterator[Cause]:
        for name, module, key, buffer in self.buffers():
            has_rows = isinstance(state := state_of(buffer), Shard | Unknown | Partial)
            if has_rows and key in module.state_dict(keep_vars=True):
                yield Cause(
                    f"The buffer {key!r} of {name or 'the model'!r} is updated from this rank's "
                    f"rows ({_origin(state)}), so it differs between ranks and from one process. "
                    f"{self.remedy}"
                )

    def gather(self, nest: Any) -> Any:
        tensors, in_micro_batch = pytree.tensors(nest), self.mesh.phase.in_micro_batch
        self.effects.add("overrides")
        if in_micro_batch and any(tensor.requires_grad for tensor in tensors):
            raise IsotrainError(
                "gather cannot reach the rows of other micro-batches. Use micro=1 for a loss that "
                "compares rows with each other."
            )
        if in_micro_batch:
            self.warn(
                f"gather at {user_site()}",
                f"gather inside a micro-batch, at {user_site()}, covers that part of the batch "
                "only. Call it on the whole batch, outside forward_backward, or use micro=1.",
            )
        with without_modes():
            if self.mesh.phase.dry_run:
                return pytree.map_tensors(self._stand_in, nest)
            self.mesh.rollcall.meet("gather")
            batch = batch_of(tensors) or self.batch
            nest = pytree.map_tensors(self._settled, nest) if tensors else nest
            if self.mesh.data.size > 1:
                return gather_rows(nest, self.mesh, batch is not None and batch.dummy)
            return pytree.map_tensors(self._stand_in, nest) if self.is_active else nest

    @staticmethod
    def _stand_in(tensor: Tensor) -> Tensor:
        """For what `gather` gives where this rank has all the rows."""
        if isinstance(state_of(tensor), Shard | Unknown | Partial):
            set_state(tensor := tensor.view_as(tensor), REPLICATED)
        return tensor

    def _settled(self, tensor: Tensor) -> Tensor:
        """A plain tensor; for a sum or a mean over rows, its value over the global batch."""
        state = self.current_state(tensor)
        formula = formula_of(tensor) if self.over_ranks else None
        if formula is None:
            self.warn_of(state.causes if isinstance(state, Unknown) else ())
            is_positions = isinstance(state, Positional) and 0 in state.dims and state.selection
            if is_positions or (isinstance(state, Shard) and state.scattered):
                message = (
                    f"gather at {user_site()} cannot put what a mask has chosen on each rank in "
                    "one process's order. Gather first, and apply the mask afterwards."
                )
                self.warn_of([Cause(message)])
            return with_state_of(tensor, full_tensor_of(tensor))
        with torch.no_grad():
            value = self.pooled(loss := Loss(formula)).value([loss])
        set_state(value, REPLICATED)
        return value

    @torch.no_grad()
    def pooled(self, loss: Loss) -> GlobalTotals:
        """The global totals of a formula that every rank has, outside a backward pass."""
        self.warn_of(cause for term in loss.terms.values() for cause in term.causes)
        return self.pool([loss.totals(_FirstStage(self.mesh), self.mesh.device)])


def _may_be_rows(tensor: Tensor) -> bool:
    """Data may be made with `arange`, unless that numbers this rank's rows of a loaded batch."""
    state = state_of(tensor)
    return is_untraced(tensor) or (isinstance(state, Positional) and not state.sized)


def _origin(state: RowState | None) -> str:
    if isinstance(state, Partial):
        return f"at {next(term.site for term in terms_of(state.formula) if term.batch)}"
    causes = state.causes if isinstance(state, Unknown) else ()
    return f"at {causes[0].message.split()[0]}" if causes else f"before {user_site()}"


class _FirstStage(LossOwner):
    def __init__(self, mesh: Mesh) -> None:
        self._counts = mesh.coordinates()["pp"] == 0

    def counted(self, value: Tensor) -> Tensor:
        value = full_tensor_of(value).detach()
        return value if self._counts else torch.zeros_like(value)
