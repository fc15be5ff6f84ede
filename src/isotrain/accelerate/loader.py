"""A prepared DataLoader with Accelerate's meaning: `batch_size` rows for each process."""

from __future__ import annotations

import contextlib
import copy
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

from isotrain import pytree
from isotrain.accelerate import operations
from isotrain.accelerate.arguments import DataLoaderConfiguration
from isotrain.accelerate.dealing import Deal, DealtBatches, DealtStream
from isotrain.accelerate.dispatch import Dispatcher
from isotrain.accelerate.state import current_mesh
from isotrain.accelerate.stepping import GradientState
from isotrain.accelerate.unsupported import unsupported
from isotrain.errors import InputError, IsotrainWarning
from isotrain.rng import generators
from isotrain.runtime.mesh import Mesh
from isotrain.runtime.rollcall import NEXT_BATCH

_END = object()


class SeedableRandomSampler(RandomSampler):
    """A `RandomSampler` whose order follows from `data_seed`, or torch's seed, and the epoch."""

    def __init__(self, *args: Any, data_seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial_seed = torch.initial_seed() if data_seed is None else data_seed
        self.generator: torch.Generator = self.generator or torch.Generator()
        self.epoch = 0

    def __iter__(self) -> Iterator[int]:
        self.generator.manual_seed(self.initial_seed + self.epoch)
        yield from super().__iter__()
        self.epoch += 1

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class AcceleratedLoader(DataLoader[Any]):
    """Has the attributes of the user's loader. It reads one batch ahead, to know its last.

    Every pass sets the generators of `rng_types` to the main process's state. `place` is the
    index and the number of processes to deal for, if those are not the job's.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        mesh: Mesh,
        options: DataLoaderConfiguration,
        rng_types: Iterable[str] = (),
        device: torch.device | None = None,
        place: tuple[int, int] | None = None,
    ) -> None:
        loader = _seedable(loader, options.data_seed) if options.use_seedable_sampler else loader
        vars(self).update(vars(loader))
        self._mesh, self._options = mesh, copy.copy(options)
        self._original, self._device = loader, device
        self._place = place or (mesh.data.index, mesh.data.size)
        self._peers = mesh.along("control", *mesh.model_axes, host=True)
        self._indexes: Any = (
            loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        )
        self._sampler = getattr(self._indexes, "sampler", self._indexes)
        self._deal = self._plan_deal()
        self._batches = self._plan_batches()
        if self._dealt is None and not options.even_batches and self._deal.processes > 1:
            note = "even_batches=False has no effect on a stream or with dispatch_batches: the last"
            warnings.warn(f"{note} round is filled.", IsotrainWarning, stacklevel=2)
        self._order = self._order_generators()
        self._level = operations.named_generators(rng_types, mesh.device)
        # A loader that one process of several reads alone has an order of its own.
        self._level += self._order if self._deal.processes > 1 or mesh.data.size == 1 else []
        self._start: list[Any] = []
        self._resuming = False
        self._abandoned = False
        self._position = 0
        self.iteration = 0
        self.end_of_dataloader = False

    def __len__(self) -> int:
        if isinstance(self._batches, Dispatcher):
            return self._deal.rounds(len(self._original))
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        stateful = self._options.use_stateful_dataloader
        return self.pass_from(self._position if self._resuming and stateful else 0)

    @property
    def dealt(self) -> DealtBatches | None:
        """This process's batches of indices, unless the loader is a stream or is dispatched."""
        return self._dealt

    @property
    def total_batch_size(self) -> int:
        return self._deal.rows

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    @property
    def remainder(self) -> int:
        """The real rows of the last round, or 0 if it is whole or they are not known."""
        if isinstance(self._batches, Dispatcher):
            return self._batches.remainder
        if self._dealt is not None:
            return self._dealt.remainder
        countable = isinstance(self.dataset, Sized) and self._deal.rows and not self.drop_last
        return self.total_dataset_length % self._deal.rows if countable else 0

    def set_epoch(self, epoch: int) -> None:
        self.iteration = epoch
        for part in {id(p): p for p in (self._indexes, self._sampler, self.dataset)}.values():
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def pass_from(self, skip: int) -> Iterator[Any]:
        """One pass without its first `skip` batches, which a map-style dataset never loads."""
        # After a `break`, the unbroken run draws a new order, unless the script asks for the rest.
        self._resuming &= skip > 0 or not self._abandoned
        self.end_of_dataloader, self._position, self._abandoned = False, skip, False
        GradientState.loaders.append(self)
        try:
            with self._starting():
                if self._dealt is not None:
                    self._dealt.skip, skip = skip, 0
                batches = itertools.islice(self._batches, skip, None)
                batch = next(batches, _END)
            while batch is not _END:
                if self._device is not None:
                    batch = pytree.to_device(batch, self._device)
                following = next(batches, _END)
                self.end_of_dataloader = following is _END
                self._position += 1
                self._level_peers()
                yield batch
                batch = following
            self.iteration, self._position, self.end_of_dataloader = self.iteration + 1, 0, False
        finally:
            GradientState.loaders.remove(self)
            self._abandoned = self._position > 0 and self not in GradientState.loaders

    def state_dict(self) -> dict[str, Any]:
        """Enough to repeat the current pass's order, or after its last batch, to start the next."""
        within = self._position > 0 and not self.end_of_dataloader
        return {
            "iteration": self.iteration + self.end_of_dataloader,
            "position": self._position if within else 0,
            "generators": self._start if within else generators.get_states(self._drawn_from),
            "after_break": generators.get_states(self._order)
            if within and self._abandoned
            else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "iteration" not in state:
            raise InputError(
                "The checkpoint's loader was prepared by an Engine, whose batches differ. Resume "
                "with an Engine, or prepare the loader after load_state."
            )
        self.iteration, self._position = state["iteration"], state["position"]
        self._resuming, self.end_of_dataloader = self._position > 0, False
        # A sampler has a generator only among several processes, and their number may change.
        saved, live = state["generators"], generators.get_states(self._drawn_from)
        self._start = saved[: len(live)] + live[len(saved) :]
        after_break = state.get("after_break")
        self._abandoned = after_break is not None
        generators.set_states(self._order, (after_break or self._start[1:])[: len(self._order)])

    @property
    def _drawn_from(self) -> list[torch.Generator]:
        return [torch.default_generator, *self._order]

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        """Around the first batch of a pass, which is when its order is drawn."""
        resuming, self._resuming = self._resuming, False
        with generators.forked([torch.default_generator] * resuming):
            if resuming:
                generators.set_states(self._drawn_from, self._start)
            self.set_epoch(self.iteration)
            operations.level(self._level, self._mesh, "the start of a shuffled loader's pass")
            self._level_peers()
            self._start = generators.get_states(self._drawn_from)
            yield

    def _level_peers(self) -> None:
        """Ranks that share a copy of the model are one process, and must draw as one."""
        if self._peers.size > 1:
            self._mesh.rollcall.meet_model(NEXT_BATCH)
            chosen = generators.all_generators(self._mesh.device)
            states = self._peers.broadcast_object(generators.get_states(chosen))
            generators.set_states(chosen, states)

    def _plan_deal(self) -> Deal:
        source = self._indexes
        size, drop_last = getattr(source, "batch_size", None), getattr(source, "drop_last", False)
        return Deal(*self._place, size, self._options.split_batches, drop_last)

    def _plan_batches(self) -> DataLoader[Any] | Dispatcher:
        loader, deal, options = self._original, self._deal, self._options
        streamed = isinstance(loader.dataset, IterableDataset)
        self._dealt: DealtBatches | None = None
        if streamed if options.dispatch_batches is None else options.dispatch_batches:
            if self._place != (self._mesh.data.index, self._mesh.data.size):
                raise InputError(
                    "Dispatched batches go to the job's own processes. Leave out num_processes and "
                    "process_index, or give dispatch_batches=False."
                )
            return Dispatcher(loader, deal, self._mesh)
        # A copy keeps the loader's class and every option, and DataLoader bars plain assignment.
        own = copy.copy(loader)
        vars(own)["_iterator"] = None
        if not streamed:
            self._dealt = DealtBatches(self._indexes, deal, options.even_batches)
            vars(own)["sampler" if loader.batch_sampler is None else "batch_sampler"] = self._dealt
            vars(self)["batch_sampler"] = own.batch_sampler
        elif deal.batch_size is None:
            whole = Deal(deal.index, deal.processes, 1, False, deal.drop_last)
            vars(own)["dataset"] = DealtStream(loader.dataset, whole)
        elif deal.processes > 1:
            size = deal.rows // deal.processes
            vars(own).update(
                dataset=DealtStream(loader.dataset, deal),
                batch_size=size,
                batch_sampler=BatchSampler(loader.sampler, size, deal.drop_last),
            )
        return own

    def _order_generators(self) -> list[torch.Generator]:
        """The sampler's or the dataset's own generator, which every rank needs in one state."""
        owner: Any = self.dataset if isinstance(self.dataset, IterableDataset) else self._sampler
        if owner is not self.dataset and getattr(owner, "generator", False) is None:
            if self._options.use_seedable_sampler:
                owner.generator = torch.Generator()
            elif self._deal.processes > 1 and self._dealt is not None:
                seed = int(torch.empty((), dtype=torch.int64).random_())
                owner.generator = torch.Generator().manual_seed(seed)
        generator = getattr(owner, "generator", None)
        return [generator] if isinstance(generator, torch.Generator) else []


def _seedable(loader: DataLoader[Any], seed: int | None) -> DataLoader[Any]:
    """A copy of the loader with a `SeedableRandomSampler` in place of its `RandomSampler`."""
    key = "sampler" if loader.batch_sampler is None else "batch_sampler"
    indexes = copy.copy(getattr(loader, key))
    if not isinstance(old := getattr(indexes, "sampler", indexes), RandomSampler):
        return loader
    settings = old.data_source, old.replacement, old.num_samples, old.generator
    new, own = SeedableRandomSampler(*settings, data_seed=seed), copy.copy(loader)
    if old is not indexes:
        indexes.sampler = new
    vars(own)[key] = new if old is indexes else indexes
    return own


def prepare_data_loader(
    dataloader: DataLoader[Any],
    device: torch.device | None = None,
    num_processes: int | None = None,
    process_index: int | None = None,
    split_batches: bool = False,
    put_on_device: bool = False,
    rng_types: Sequence[str] | None = None,
    dispatch_batches: bool | None = None,
    even_batches: bool = True,
    **options: Any,
) -> AcceleratedLoader:
    """The batches of one process, as `Accelerator.prepare` deals them, but in no checkpoint.

    `options` are the other fields of `DataLoaderConfiguration`. For every batch on each process:
    `prepare_data_loader(loader, num_processes=1, process_index=0)`.
    """
    mesh = current_mesh()
    for name in ("slice_fn_for_dispatch", "torch_device_mesh"):
        if options.pop(name, None) is not None:
            raise unsupported(f"prepare_data_loader({name}=...)", "Leave it out.")
    index = mesh.data.index if process_index is None else process_index
    if not 0 <= index < (processes := num_processes or mesh.data.size):
        raise InputError(f"There is no process {index} among {processes}.")
    if dispatch_batches is None and not put_on_device:
        dispatch_batches = False
    loading = DataLoaderConfiguration(split_batches, dispatch_batches, even_batches, **options)
    device = torch.device(device or mesh.device) if put_on_device else None
    return AcceleratedLoader(dataloader, mesh, loading, rng_types or (), device, (index, processes))


class _Rest:
    """A loader without its first batches."""

    def __init__(self, loader: Any, skip: int) -> None:
        self._loader, self._skip = loader, skip

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __len__(self) -> int:
        return max(len(self._loader) - self._skip, 0)

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self._loader, AcceleratedLoader):
            return self._loader.pass_from(self._skip)
        return itertools.islice(self._loader, self._skip, None)


def skip_first_batches(dataloader: Iterable[Any], num_batches: int = 0) -> Any:
    """The rest of a pass, for the first epoch after `load_state`."""
    if num_batches < 0:
        raise InputError(f"Cannot skip {num_batches} batches: give 0 or more.")
    return _Rest(dataloader, num_batches)
