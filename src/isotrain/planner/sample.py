"""A sample batch to plan with, the loss to take of it, and a peek at a loader."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from isotrain import pytree
from isotrain.batch import splitting
from isotrain.errors import InputError
from isotrain.rng import generators
from isotrain.sharding.wrapper import full_tensor_of

Loss = Callable[[nn.Module, Any], Tensor]

_PEEKED_BATCHES = 3
_PEEK_SECONDS = 120
_MOST_TOKENS = 2**27


@dataclass(frozen=True)
class Sample:
    """Some rows, which stand for a global batch of `rows`."""

    batch: Any
    rows: int

    @staticmethod
    def of(batch: Any, rows: int | None = None) -> Sample:
        if not pytree.tensors(batch) or not (own := splitting.count_rows(batch)):
            raise InputError("A sample batch must hold tensors, with an entry for each row.")
        return Sample(pytree.map_tensors(lambda x: x.detach().cpu(), batch), rows or own)

    @property
    def tokens(self) -> int | None:
        """The length of a row, if the batch is text."""
        first = pytree.tensors(self.batch)[0]
        return first.size(1) if first.ndim == 2 and not first.is_floating_point() else None

    def with_rows(self, rows: int) -> Any:
        own = splitting.count_rows(self.batch) or 1

        def resized(x: Tensor) -> Tensor:
            if x.shape[:1] != (own,):
                return x.clone()
            # Images stay one row in memory, however many are asked for.
            if x.is_floating_point():
                return x[:1].clone().expand(rows, *x.shape[1:])
            if (count := rows * x[0].numel()) > _MOST_TOKENS:
                raise InputError(f"A pass has {count} tokens, and the limit is {_MOST_TOKENS}.")
            return x[torch.arange(rows) % own]

        return pytree.map_tensors(resized, self.batch)


def ways_to_a_loss(model: nn.Module, batch: Any) -> Iterator[Loss]:
    """Guesses at what the loop does with a batch, the likeliest first."""
    names = inspect.signature(type(model).forward).parameters
    has_cache = getattr(getattr(model, "config", None), "use_cache", None) is not None
    takes_any = any(p.kind is p.VAR_KEYWORD for p in names.values())
    options = {"use_cache": False} if has_cache and (takes_any or "use_cache" in names) else {}

    def by_name(model: nn.Module, batch: Any) -> Tensor:
        given = {key: value for key, value in batch.items() if takes_any or key in names}
        return _scored(model(**given | options), pytree.tensors(batch)[-1])

    def by_position(count: int) -> Loss:
        def loss(model: nn.Module, batch: Any) -> Tensor:
            tensors = pytree.tensors(batch)
            return _scored(model(*tensors[:count], **options), tensors[-1])

        return loss

    if isinstance(batch, Mapping):
        yield by_name
    counts = range(1, min(len(pytree.tensors(batch)), len(names) - 1) + 1)
    yield from map(by_position, counts)
    yield lambda model, batch: _scored(model(batch), pytree.tensors(batch)[-1])


def _scored(output: Any, target: Tensor) -> Tensor:
    """The model's own loss, or one that needs about the memory of the loop's."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(own, Tensor):
        return own
    first = next(x for x in pytree.tensors(output) if x.is_floating_point())
    if first.ndim < 2:
        return first.mean()
    if target.dtype == torch.int64 and target.shape == first.shape[:-1]:
        return F.cross_entropy(first.flatten(0, -2), torch.zeros_like(target).flatten())
    return full_tensor_of(first).square().mean()


def undisturbed() -> contextlib.AbstractContextManager[None]:
    """Draws inside leave the host's global generators as they were."""
    return generators.forked(generators.all_generators(torch.device("cpu")))


def peek(loader: DataLoader[Any]) -> Sample | None:
    """The largest of a few batches, or None for a stream, which reading would use up."""
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return None
    with undisturbed():
        try:
            sampler = copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})
        except TypeError:  # It holds a generator or a file.
            return None
        lists = [list(indices) for indices in itertools.islice(sampler, _PEEKED_BATCHES)]
        batches = [batch for batch in _fetch(loader, lists) if pytree.tensors(batch)]
    if not batches:
        return None
    return Sample.of(max(batches, key=lambda b: sum(x.nbytes for x in pytree.tensors(b))))


def _fetch(loader: DataLoader[Any], lists: list[list[int]]) -> list[Any]:
    """A forked worker reads the rows, so that a generator inside the dataset is not advanced."""
    options: dict[str, Any] = {"batch_sampler": lists, "collate_fn": loader.collate_fn}
    if sys.platform == "linux" and not multiprocessing.current_process().daemon:
        worker: dict[str, Any] = {"num_workers": 1, "worker_init_fn": loader.worker_init_fn}
        worker.update(options, multiprocessing_context="fork", timeout=_PEEK_SECONDS)
        # A dataset on the GPU, or one that needs more shared memory than there is, cannot fork.
        with contextlib.suppress(RuntimeError):
            return list(DataLoader(loader.dataset, **worker))
    return list(DataLoader(loader.dataset, **options))
