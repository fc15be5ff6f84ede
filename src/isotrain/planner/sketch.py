"""Rough figures for all layouts at once, which decide the few that are worked out in full.

They take one process's trace, and assume that tensor and context ranks divide it perfectly.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isotrain.layout import Layout
from isotrain.planner.cost import CostModel
from isotrain.planner.space import RECOMPUTE, Space
from isotrain.planner.workload import Untraceable

Column = NDArray[np.float64]


class Sketch(NamedTuple):
    seconds: Column
    # Bytes that the number of rows does not change, and those that it does.
    lasting: Column
    activations: Column


def _totals(model: CostModel, recompute: str, rows: int) -> list[float]:
    """Seconds in kernels and on the host, and the bytes that are kept, and that come and go."""
    try:
        trace = model.workload.trace(Layout(recompute=recompute), rows)
    except Untraceable:
        return [1e18] * 4
    kernels = host = kept = passing = 0.0
    for segment, count in Counter(segment for _, segment in trace.calls).items():
        for work in (segment.forward.work, segment.backward.work, segment.recomputed):
            kernels += model.clock.device(work)[0] * count
            host += model.clock.host(work, True) * count
        kept += segment.forward.change * count
        passing = max(passing, segment.forward.peak - segment.forward.change, segment.backward.peak)
    return [kernels, host, kept, passing]


def sketch(model: CostModel, space: Space) -> Sketch:
    workload, hardware = model.workload, model.hardware
    shape, zero, replicas, micro, schedule, recompute, offload = space.columns.values()
    facts = [
        (s.dp, s.tp, s.cp, s.pp, s.ep, s.tp_grid[-1], s.tp_mode == "1d", s.sp) for s in space.shapes
    ]
    dp, tp, cp, pp, ep, side, flat, sp = np.array(facts, float)[shape].T
    rows = np.ceil(np.ceil(workload.sample.rows / dp) / micro)
    turns = 1 + (schedule == 1)

    def sending(size: Column, ranks: Column, inner: Column | float) -> Column:
        """Seconds for one turn of a ring, whose members lie `inner` ranks apart."""
        inside, between = hardware.inside_host.bandwidth, hardware.between_hosts.bandwidth
        together = np.maximum(hardware.ranks_per_host / inner, 1)
        rate = np.where(ranks <= together, inside, np.minimum(inside, between * together))
        seconds: Column = size * (ranks - 1) / ranks / rate * hardware.crowding
        return seconds

    modes = RECOMPUTE[: int(recompute.max()) + 1]
    one, two = (np.array([_totals(model, mode, count) for mode in modes]) for count in (1, 2))
    fixed, by_row = (2 * one - two)[recompute].T, (two - one)[recompute].T
    kernels, _, kept, passing = (np.maximum(fixed, 0) / tp + by_row * rows / tp / cp).clip(min=0)
    # Without sp, every tensor rank has the whole residual stream, and norms it.
    repeated = (flat > sp) * (tp - 1)
    kernels *= 1 + 0.04 * repeated
    host = one[recompute, 1] * np.where(tp * cp > 1, 3, 1)

    blocks = [segment for block, segment in workload.base.calls if block]
    base_rows = min(workload.sample.rows, 2)
    stream = sum(s.handed[0][0] for s in blocks if s.handed) / base_rows * rows / cp
    kept += stream * repeated / tp * np.where(recompute == 0, 4, 1)
    stream /= 1 if workload.precision.dtype == "fp32" else 2
    repeats = 1 + (recompute > 0) / 2
    weights = workload.weights.values()
    dense, experts = (
        sum(w.size * w.dtype.itemsize for w in weights if w.of_experts == kind)
        for kind in (False, True)
    )
    # On a grid, activations travel along rows and weights along columns, in every pass.
    on_grid = sending(stream * 21 * side / tp, side, 1.0) + sending(
        3 * dense / side, tp / side, side
    )
    talk = np.where(flat, sending(stream * (8 + 2 * sp), tp, 1.0), on_grid) * repeats
    talk += 2 * sending((dense + experts / ep) / tp, cp, tp)
    talk += sending(stream * cp / tp, cp, tp) * (1 - hardware.overlap) * 4
    talk += sending(stream * 8, ep, tp * cp) * repeats
    one_pass = (np.maximum(kernels, host) if hardware.gpu else kernels + host) + talk
    bubble = (pp - 1) / turns / np.where(schedule == 2, 2, 1)
    passes = one_pass / pp * (micro + bubble)

    everything = max(dense + experts, 1)
    trained = sum(w.size * w.dtype.itemsize for w in weights if w.trainable) / everything
    narrow = sum(w.size * w.compute_dtype.itemsize for w in weights) / everything
    whole = (dense / tp + experts / np.where(ep > 1, ep, tp)) / pp
    shards = np.where(zero > 0, dp / replicas, 1)
    shard = np.where(
        zero > 0, (dense / tp + experts / np.where(ep > 1, 1, tp)) / pp / shards, whole
    )
    state = shard * trained * workload.stepper.states
    gradients = np.where(zero > 1, shard, whole) * trained
    lasting = (
        np.where(zero == 3, shard, whole * narrow + shard * (narrow < 1))
        + gradients * (micro > 1)
        + state * (offload == 0)
    )
    in_flight = np.where(schedule == 3, micro, np.minimum(micro, pp * (1 + (turns - 1) / 2)))
    activations = kept / pp * in_flight + passing / 2
    handed = sum(whole for segment in blocks[:1] for whole, _ in segment.handed) / base_rows * rows
    activations += handed * in_flight * (pp > 1)

    # In a single pass, the gradients take the place of the activations.
    activations = np.maximum(activations, gradients * (micro == 1))

    gather = sending(whole, shards, tp * cp)
    summing = np.where(
        zero > 1,
        (gather + 2 * sending(shard, replicas, tp * cp * shards)) * micro,
        2 * sending(whole, dp, tp * cp),
    )
    during = summing * trained + 2 * gather * narrow * micro * (zero == 3)
    hidden = hardware.overlap * passes * np.where(zero > 1, 2 / 3, 2 / 3 / micro)
    update = (3 * shard * trained + 2 * state) / hardware.memory_bandwidth * hardware.crowding
    update += (
        2 * state / np.array([np.inf, hardware.host_bandwidth, hardware.disk_bandwidth])[offload]
    )
    # A little of what is hidden counts, so that the layout which sends less comes first.
    exposed = np.maximum(during - hidden, 0.02 * during) + gather * narrow * trained * (zero < 3)
    return Sketch(passes + exposed + update, lasting, activations)
