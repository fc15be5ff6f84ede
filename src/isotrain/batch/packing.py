"""Padding-free batches, as transformers defines them: one long row of concatenated documents."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from isotrain import pytree
from isotrain.sharding.batch import BatchShard

IGNORED_LABEL = -100
# FlashAttention's description of the documents.
_EDGES = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens")
_LONGEST = ("max_length_q", "max_length_k", "max_seqlen")


def has_tokens(value: Any, tokens: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == (1, tokens)


def holds_only_tokens(values: Mapping[Any, Any], tokens: int) -> bool:
    """Whether each value has an entry for each token, describes the documents, or is single."""
    return all(
        name in _EDGES or has_tokens(value, tokens) or pytree.is_single_value(value)
        for name, value in values.items()
    )


def find_documents(batch: Any) -> BatchShard | None:
    """All the tokens of a batch, if it is padding-free."""
    if not isinstance(batch, Mapping):
        return None
    positions = batch.get("position_ids")
    given = next((batch[name] for name in _EDGES if name in batch), None)
    if isinstance(positions, Tensor) and positions.ndim == 2 and positions.numel():
        starts = (positions[0] == positions[0].min()).nonzero().flatten().tolist()
        edges = (0, *filter(None, starts), positions.size(1))
    elif isinstance(given, Tensor) and given.ndim == 1:
        edges = tuple(dict.fromkeys(given.tolist()))
    else:
        return None
    if edges[0] or not holds_only_tokens(batch, tokens := edges[-1]):
        return None
    return BatchShard(tokens, 0, tokens, rows_first=False, packed=True, documents=edges)


def predicts_across_documents(batch: Mapping[str, Any], tokens: BatchShard) -> bool:
    """Whether a document's first token is a target, which the document before it predicts."""
    if "shift_labels" in batch or not has_tokens(labels := batch.get("labels"), tokens.rows):
        return False
    assert isinstance(labels, Tensor)
    return bool((labels[0, [*tokens.documents[1:-1]]] != IGNORED_LABEL).any())


def take_tokens(nest: Any, tokens: int, selection: slice) -> Any:
    return pytree.map_tensors(lambda x: x[:, selection] if has_tokens(x, tokens) else x, nest)


def describing(nest: Any, shard: BatchShard) -> Any:
    """A batch or a call's arguments, with the description of `shard`'s documents alone."""
    lengths = [end - start for start, end in itertools.pairwise(shard.documents)]

    def own(name: Any, value: Any) -> Any:
        if name in _EDGES and isinstance(value, Tensor):
            edges = torch.tensor(shard.documents, dtype=value.dtype, device="cpu")
            return edges.to(value.device, non_blocking=True)
        return max(lengths) if name in _LONGEST and value is not None else value

    def described(values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        return pytree.rebuilt(values, {name: own(name, value) for name, value in values.items()})

    return pytree.map_leaves(described, nest, lambda value: isinstance(value, Mapping))
