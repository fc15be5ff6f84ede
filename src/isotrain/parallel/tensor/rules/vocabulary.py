"""Vocabulary-parallel embedding and cross-entropy."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.parallel.first_order import first_order
from isotrain.parallel.tensor.placed import (
    Placed,
    local_shard,
    place,
    placement_of,
    summed_to,
)
from isotrain.parallel.tensor.placement import Coordinates, Placement, local_shape, remembered
from isotrain.parallel.tensor.registry import OpCall, rule
from isotrain.parallel.tensor.rules.reductions import upcast_dtype
from isotrain.runtime.group import Group
from isotrain.sharding.wrapper import full_tensor_of


@remembered
def _positions(vocabulary: Placement, rank: Coordinates, device: torch.device) -> Tensor:
    """Where this rank keeps each word, or -1."""
    held = vocabulary.held(0, rank)
    return torch.tensor(np.where(held, held.cumsum() - 1, -1), device=device)


def _look_up(positions: Tensor, words: Tensor) -> Tensor:
    # `index_select` refuses a word outside the vocabulary, as the whole operation would.
    return positions.index_select(0, words.reshape(-1)).view(words.shape)


def _vocabulary(placement: Placement, dim: int) -> Placement:
    return Placement((placement.shape[dim],), tuple(shard.at(0) for shard in placement.on(dim)))


@rule("embedding")
def embedding(
    call: OpCall,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if call.func is not F.embedding or not isinstance(weight, Placed):
        return NotImplemented
    if max_norm is not None or scale_grad_by_freq or sparse:
        return NotImplemented
    call.submesh.stay_eager()
    submesh, words, table = call.submesh, full_tensor_of(input), weight.local
    vocabulary = _vocabulary(weight.placement, 0)
    positions = _look_up(_positions(vocabulary, submesh.rank, table.device), words)
    if padding_idx is not None:
        padding_idx = int(_positions(vocabulary, submesh.rank, torch.device("cpu"))[padding_idx])
        padding_idx = padding_idx if padding_idx >= 0 else None
    if not len(table):
        table = F.pad(table, (0, 0, 0, 1))
    rows = F.embedding(positions.clamp(min=0), table, padding_idx)
    rows = rows.masked_fill((positions < 0).unsqueeze(-1), 0)
    target = Placement((*words.shape, 0)).resized(-1, weight.size(1), weight.placement.on(1))
    return summed_to(submesh, rows, target, vocabulary.axes)


@rule("cross_entropy")
def cross_entropy(
    call: OpCall,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    legacy = size_average is not None or reduce is not None
    if legacy or reduction not in ("none", "sum", "mean") or not 0 <= label_smoothing <= 1:
        return NotImplemented
    if input.ndim < 2 or target.shape != (input.size(0), *input.shape[2:]):
        return NotImplemented
    if target.dtype != torch.int64 or (weight is not None and label_smoothing):
        return NotImplemented
    call.submesh.stay_eager()
    submesh, labels, logits = call.submesh, full_tensor_of(target), input.movedim(1, -1)
    source = placement_of(logits)
    vocabulary = _vocabulary(source, -1)
    tokens = Placement(source.shape[:-1], source.without(vocabulary.axes).shards)
    counted = labels != ignore_index
    labels = labels.where(counted, 0)

    local = local_shard(submesh, logits, source)
    if torch.is_autocast_enabled(local.device.type):
        local = local.to(upcast_dtype(local.dtype))
    rows, own_labels = local.flatten(0, -2), local_shard(submesh, labels, tokens).reshape(-1)
    if vocabulary.shards:
        positions = _look_up(_positions(vocabulary, submesh.rank, rows.device), own_labels)
        smoothing = label_smoothing, vocabulary.shape[0]
        losses = _VocabParallelCrossEntropy.apply(
            rows, positions, smoothing, submesh.group(vocabulary.axes)
        )  # type: ignore[no-untyped-call]
    else:
        losses = F.cross_entropy(
            rows, own_labels, reduction="none", label_smoothing=label_smoothing
        )
    losses = full_tensor_of(place(submesh, losses.view(local_shape(tokens, submesh.rank)), tokens))

    # From here on there is one number for each token, so every rank does it all.
    weights = counted if weight is None else full_tensor_of(weight)[labels] * counted
    losses = losses.where(counted, 0) * weights
    if reduction != "none":
        losses = losses.sum(dtype=upcast_dtype(losses.dtype))
    if reduction == "mean":
        # With nothing to count, torch gives NaN and a gradient of zero.
        count = weights.sum()
        losses = (losses / count.where(count != 0, 1)).where(count != 0, torch.nan)
    return losses.to(local.dtype)


class _VocabParallelCrossEntropy(torch.autograd.Function):
    """Each token's loss, from three numbers a token that the ranks exchange."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, positions: Tensor, smoothing: tuple[float, int], group: Group
    ) -> Tensor:
        spread, words = ctx.smoothing = smoothing
        ctx.width = logits.size(1)
        logits = logits.to(upcast_dtype(logits.dtype))
        row_sums = logits.sum(1) if spread else None
        if not ctx.width:
            logits = logits.new_full((len(logits), 1), -torch.inf)
        peaks = logits.amax(1).clamp_(min=torch.finfo(logits.dtype).min)
        powers = (logits - peaks[:, None]).exp_()
        wanted = logits.gather(1, positions.clamp(min=0)[:, None])[:, 0].where(positions >= 0, 0)
        if row_sums is not None:
            wanted = wanted * (1 - spread) + row_sums * (spread / words)
        ours = torch.stack([peaks, powers.sum(1), wanted])
        everyone = ours.new_empty(group.size, *ours.shape)
        if ours.numel():
            group.all_gather(everyone, ours)
        all_peaks, totals, wanted = everyone.unbind(1)
        # Peaks and totals stay apart: large logits would round a total's logarithm away.
        top = all_peaks.amax(0)
        total = (totals * (all_peaks - top).exp()).sum(0)
        ctx.save_for_backward(powers, (peaks - top).exp() / total, positions)
        return top - wanted.sum(0) + total.log()

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        powers, scales, positions = ctx.saved_tensors
        spread, words = ctx.smoothing
        result = powers * (scales * gradient)[:, None]
        wanted = (gradient * (spread - 1)).where(positions >= 0, 0)
        result.scatter_add_(1, positions.clamp(min=0)[:, None], wanted[:, None])
        if spread:
            result -= gradient[:, None] * (spread / words)
        return result[:, : ctx.width], None, None, None
