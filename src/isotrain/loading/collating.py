"""Collate a global batch once, as the reference does, and cut it into the data ranks' shards."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from isotrain import pytree
from isotrain.batch import packing, splitting
from isotrain.batch.splitting import Collated, Loaded
from isotrain.batch.tracker import RowTracker
from isotrain.errors import IsotrainError
from isotrain.loading import comparing
from isotrain.loading.comparing import Match
from isotrain.rng import generators
from isotrain.sharding.batch import BatchShard

_GLOBAL_VIEW = 'Use Engine(view="global").'
_DIFFERS = (
    "The loader's batch does not have one entry for each row, so each rank collates its own "
    f"samples, and that gives other values or padding than collating them together. {_GLOBAL_VIEW}"
)
_CROSSES = (
    "In the loader's padding-free batch, a document's first token has a label, which the document "
    f"before it predicts. Ranks and micro-batches lose those terms. Label it -100. {_GLOBAL_VIEW}"
)
_KEEPS_STATE = (
    "The collate function gives the same samples another batch each time, so it keeps state, such "
    "as a counter or a generator. The ranks take turns at calling it, which changes that state "
    "otherwise than in one process. Draw from torch's global generator, and count in the loop."
)
# One sample in this many is collated again, to see which sizes follow the number of samples.
# The first batch, which settles whether batches are ragged, gets twice as many.
_PROBED_SHARE = 32


class Collator:
    """Runs where the user's collate function would, which may be in a worker.

    If the ranks `take_turns` at collating, it checks that the function keeps no state.
    """

    def __init__(
        self, collate: Callable[[Any], Any], tracker: RowTracker, take_turns: bool = False
    ) -> None:
        layout, self._collate, self._take_turns = tracker.mesh.layout, collate, take_turns
        self._ranks, self._micro = tracker.mesh.data.size, layout.micro
        self._is_global, self._has_stages = tracker.view == "global", layout.pp > 1
        self._cuts = tracker.is_active or self._ranks > 1
        self._is_ragged = self._is_checked = False

    def collate(self, samples: Any, count: int) -> tuple[Any, list[Loaded]]:
        """The global batch of `count` samples, and each data rank's shard of it."""
        # A data set's `__getitems__` may have made a batch of them already.
        if not (self._cuts and isinstance(samples, list) and len(samples) == count):
            whole = self._collate(samples)
            return whole, self.cut(whole, count)
        # A collate function may change its samples.
        kept = [_copied(sample) for sample in samples]
        whole = self._collate(samples)
        shards = self.cut(whole, count, kept)
        if self._take_turns and not self._is_checked and self._keeps_state(kept[:1]):
            shards = [replace(loaded, warning=_KEEPS_STATE) for loaded in shards]
        self._is_checked = True
        return whole, shards

    def cut(self, whole: Any, count: int, samples: list[Any] | None = None) -> list[Loaded]:
        """The shards of a batch of `count` samples, which may be collated again if given."""
        if not self._cuts:
            return [Loaded(whole, BatchShard(count, 0, count).split(0, 1)[1], count)]
        tokens = packing.find_documents(whole)
        if tokens is not None and (count > 1 or len(tokens.documents) > 2):
            crosses = packing.predicts_across_documents(whole, tokens)
            if not (crosses and self._is_global):
                is_divided = self._ranks * self._micro > 1
                warning = _CROSSES if crosses and is_divided else None
                return self._by_documents(whole, count, tokens, warning)
        if self._is_global:
            return self._for_global_view(whole, count, samples)
        return self._by_rows(whole, count, samples) or self._by_samples(whole, count, samples)

    def _by_documents(
        self, whole: Any, count: int, tokens: BatchShard, warning: str | None
    ) -> list[Loaded]:
        shards, found = tokens.shards(self._ranks), []
        counts = tuple(0 if shard.dummy else shard.rows for _, shard in shards)
        for selection, shard in shards:
            rows = packing.take_tokens(whole, tokens.rows, selection)
            shard = replace(shard, counts=counts)
            placements = [
                (shard, 1) if packing.has_tokens(x, tokens.rows) else None
                for x in pytree.tensors(whole)
            ]
            rows = rows if self._is_global else packing.describing(rows, shard)
            found.append(Loaded(rows, shard, count, placements, warning))
        return found

    def _for_global_view(self, whole: Any, count: int, samples: list[Any] | None) -> list[Loaded]:
        """Any cut is exact here, since the view gathers what a rank lacks."""
        leaves: list[Any] = []
        pytree.map_leaves(leaves.append, whole, lambda value: isinstance(value, PackedSequence))
        arrays = [x for x in leaves if isinstance(x, Tensor) and x.layout == torch.strided]
        lengths = [len(x) for x in arrays if x.ndim]
        total = max(count if count in lengths else next(iter(lengths), 1), 1)
        has_parts = self._has_stages or self._micro > 1

        def is_cut(x: Tensor) -> bool:
            # Also the likes of images, of which a row may have any number.
            is_data = x.ndim > 1 and x.is_floating_point() and len(x) >= self._ranks
            return total > 1 and (x.shape[:1] == (total,) or (is_data and not has_parts))

        cut = {id(x) for x in arrays if is_cut(x)}
        by_length = {
            length: BatchShard(length, 0, length).shards(self._ranks)
            for length in {total, *(len(x) for x in arrays if id(x) in cut)}
        }
        shards = [shard if total > 1 else BatchShard(1, 0, 1) for _, shard in by_length[total]]
        if has_parts and samples and total == count > 1 and set(lengths) != {total}:
            with contextlib.suppress(Exception):
                with_parts, match = self._with_micro_batches(whole, samples)
                shards = with_parts if match <= Match.PADDED else shards
        found = []
        for rank, shard in enumerate(shards):
            own = {length: each[rank] for length, each in by_length.items()}
            own[total] = own[total][0], shard
            taken = {id(x): x[own[len(x)][0]] for x in arrays if id(x) in cut}
            placements = [
                (own[len(x)][1], 0) if id(x) in cut else None for x in pytree.tensors(whole)
            ]
            found.append(Loaded(comparing.replaced(whole, taken), shard, count, placements))
        return found

    def _by_rows(self, whole: Any, count: int, samples: list[Any] | None) -> list[Loaded] | None:
        """None unless all of the batch's arrays and lists have an entry for each row."""
        if self._is_ragged:
            return None
        rows, dims = count, None
        is_square = any(x.shape[:2] == (count, count) for x in pytree.tensors(whole))
        is_plain = splitting.has_rows_first(whole, count) and not is_square
        if samples and count > 1 and (self._take_turns or not is_plain):
            few = samples[: max(count * (1 if self._is_checked else 2) // _PROBED_SHARE, 1)]
            part = None
            # A collate function may be unable to make a batch of so few, or may drop them all.
            with contextlib.suppress(Exception):
                part = self._again(few)
            if part is not None:
                rows, dims = comparing.find_rows(whole, count, part, len(few))
                # A later batch's arrays may have as many entries as rows by chance.
                self._is_ragged = dims is None and rows > 1
                if dims is None:
                    return None
        if dims is None and not splitting.has_rows_first(whole, rows):
            rows = splitting.count_rows(whole) or 1
            if not (rows < count and splitting.has_rows_first(whole, rows)):
                return None
        batch = BatchShard(rows, 0, rows, rows_first=not any(dim for _, dim in dims or ()))
        return [
            Loaded(
                splitting.take_rows(whole, rows, selection)
                if dims is None
                else comparing.replaced(whole, comparing.taken(dims, selection)),
                shard,
                rows,
            )
            for selection, shard in batch.shards(self._ranks)
        ]

    def _by_samples(self, whole: Any, count: int, samples: list[Any] | None) -> list[Loaded]:
        """For stacked pairs, varying numbers of images, graphs and the like."""
        batch = BatchShard(count, 0, count, rows_first=False)
        if self._ranks == 1 and (samples is None or self._micro == 1):
            return [Loaded(whole, batch, count)]
        if samples is None:
            raise IsotrainError(
                "Cannot divide the loader's batch among the ranks: its arrays and lists do not all "
                f"have one entry for each row. Let the DataLoader make the batches. {_GLOBAL_VIEW}"
            )
        if self._micro > 1:
            shards, match = self._with_micro_batches(whole, samples)
            nests = [shard.collated.by_shard[Collated.key(shard)] for shard in shards]
        else:
            shards = [shard for _, shard in batch.shards(self._ranks)]
            nests, match = self._apart(whole, samples, shards)
        warning = _DIFFERS if match is Match.DIFFERENT else None
        return [Loaded(*pair, count, warning=warning) for pair in zip(nests, shards, strict=True)]

    def _with_micro_batches(self, whole: Any, samples: list[Any]) -> tuple[list[BatchShard], Match]:
        """The ranks' shards, each with what its samples and its micro-batches' are collated to."""
        batch = BatchShard(len(samples), 0, len(samples), rows_first=self._is_global)
        count = min(self._micro, -(-batch.rows // self._ranks))
        shards = [shard for _, shard in batch.shards(self._ranks)]
        nests, match = self._apart(whole, samples, shards)
        by_rank = [{Collated.key(shard): nest} for shard, nest in zip(shards, nests, strict=True)]
        if count > 1:
            parts = [part for shard in shards for _, part in shard.shards(count)]
            nests, of_parts = self._apart(whole, samples, parts)
            match = max(match, of_parts)
            for index, (part, nest) in enumerate(zip(parts, nests, strict=True)):
                by_rank[index // count].setdefault(Collated.key(part), nest)
        collated = (Collated(count, own, match <= Match.PADDED) for own in by_rank)
        return [replace(s, collated=c) for s, c in zip(shards, collated, strict=True)], match

    def _apart(
        self, whole: Any, samples: list[Any], shards: list[BatchShard]
    ) -> tuple[list[Any], Match]:
        """Each shard's samples collated alone, and padded as in the whole batch if that is all."""
        places = [slice(shard.offset, shard.offset + shard.rows) for shard in shards]
        nests = [whole if len(shards) == 1 else self._again(samples[place]) for place in places]
        real = [index for index, shard in enumerate(shards) if not shard.dummy]
        padded, match = comparing.compare(
            whole, [nests[index] for index in real], [places[index] for index in real]
        )
        for index, nest in zip(real, padded, strict=True):
            nests[index] = nest
        return nests, match

    def _again(self, samples: list[Any]) -> Any:
        with generators.forked(generators.on_host()):
            return self._collate([_copied(sample) for sample in samples])

    def _keeps_state(self, samples: list[Any]) -> bool:
        # Some collate functions cannot take so few samples.
        with contextlib.suppress(Exception):
            first, second = self._again(samples), self._again(samples)
            return comparing.digest(first, objects=False) != comparing.digest(second, objects=False)
        return False


def _copied(sample: Any) -> Any:
    return sample.copy() if isinstance(sample, dict | list) else sample
