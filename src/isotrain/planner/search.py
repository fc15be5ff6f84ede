"""Find the fastest layouts that fit."""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from isotrain.layout import Layout
from isotrain.planner.cost import CostModel, Prediction
from isotrain.planner.sketch import sketch
from isotrain.planner.space import COLUMNS, RECOMPUTE, Space
from isotrain.planner.step import micro_batch_sizes
from isotrain.planner.workload import Untraceable
from isotrain.units import size_text

# The search is bounded by counts, not by the clock, so that its answer is repeatable.
_MOST_PREDICTIONS, _MOST_TRACES = 150, 6
# How far a sketch may be from a prediction, and its layout still be looked at.
_TIME_SLACK, _MEMORY_SLACK = 1.15, 1.1
# Sketches err most between ways to divide the ranks, so this many are tried in any case.
_FEWEST_SHAPES = 4
_MOST_DOUBLINGS, _MOST_PROCESSES = 10, 1 << 16


@dataclass(frozen=True)
class Ranking:
    processes: int
    limit: int
    # The fastest first. If none fits, the one that comes nearest.
    predictions: list[Prediction]
    candidates: int
    searched: bool = True

    @property
    def fits(self) -> bool:
        return self.predictions[0].peak_bytes <= self.limit


class _Search:
    """Takes layouts in the order of their sketches, which it corrects with each prediction."""

    def __init__(self, model: CostModel, processes: int, limit: int, plain_loop: bool) -> None:
        self._model, self._limit = model, limit
        self.space = Space(model.workload, processes, plain_loop)
        self._sketch = sketch(model, self.space)
        self._seconds = self._sketch.seconds.copy()
        self._activations = self._sketch.activations.copy()
        self._open = np.ones(len(self.space), bool)
        self._shape = self.space.columns["shape"]
        # Layouts of one kin differ in nothing that a trace shows but the number of rows.
        grids = [(s.tp_mode, s.tp_grid, s.sp, s.cp, s.ep) for s in self.space.shapes]
        numbers = {grid: number for number, grid in enumerate(grids)}
        self._kin = np.array([numbers[grid] for grid in grids])[self._shape] * len(RECOMPUTE)
        self._kin += self.space.columns["recompute"]
        # Sketches of one family err alike. A pipeline's leave out what its stages cost the host.
        is_pipeline = np.array([s.pp > 1 for s in self.space.shapes])[self._shape]
        self._family = 2 * self._kin + is_pipeline
        self._corrections: dict[int, float] = {}
        self.found: list[Prediction] = []

    def fastest(self, top: int) -> list[Prediction]:
        fitting: list[Prediction] = []
        tried, kept, traces = Counter[int](), Counter[int](), 0
        each = max(top // len(self.space.shapes) + 1, 2)
        rows = np.flatnonzero(self._sketch.lasting <= self._limit * _MEMORY_SLACK)
        for _ in range(_MOST_PREDICTIONS + 2 * top):
            rows = rows[self._open[rows]]
            near = rows[self._bytes(rows) <= self._limit * _MEMORY_SLACK]
            if not len(near):
                break
            slowest = fitting[top - 1].seconds if len(fitting) >= top else np.inf
            if self._seconds[near].min() > slowest * _TIME_SLACK:
                near = near[~np.isin(self._shape[near], list(tried))]
                if len(tried) >= _FEWEST_SHAPES or not len(near):
                    break
            row = int(near[self._seconds[near].argmin()])
            layout, shape = self.space.layout(row), int(self._shape[row])
            if not self._is_traced(layout):
                traces += 1
                if traces > (_MOST_TRACES + top) * (1 if fitting else 3):
                    self._open[self._kin == self._kin[row]] = False
                    continue
            prediction = self._predict(row)
            tried[shape] += 1
            if prediction is not None and prediction.peak_bytes <= self._limit:
                kept[shape] += 1
                # Offloading only costs time, where the state fits without it.
                self._open[self._like(row, *COLUMNS[:-1])] = False
                fitting = _varied([*fitting, prediction], each)
            if kept[shape] >= 3 * each or tried[shape] >= 8 * each:
                self._open[self._shape == shape] = False
        return fitting[:top]

    def smallest(self, tries: int = 12) -> Prediction:
        for _ in range(tries):
            if len(rows := np.flatnonzero(self._open)):
                self._predict(int(rows[np.lexsort((self._seconds[rows], self._bytes(rows)))[0]]))
        # Plain data parallelism can always be traced.
        self.found = self.found or [self._model.predict(self.space.layout(0))]
        return min(self.found, key=lambda prediction: prediction.peak_bytes)

    def _bytes(self, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        return self._sketch.lasting[rows] + self._activations[rows]

    def _like(self, row: int, *keys: str) -> NDArray[np.intp]:
        """The rows that have the same values as `row` for these keys."""
        rows = np.flatnonzero(self._shape == self._shape[row])
        for column in map(self.space.columns.__getitem__, keys):
            rows = rows[column[rows] == column[row]]
        return rows

    def _is_traced(self, layout: Layout) -> bool:
        workload = self._model.workload
        return workload.is_traced(layout, micro_batch_sizes(layout, workload.sample.rows)[0])

    def _predict(self, row: int) -> Prediction | None:
        self._open[row] = False
        try:
            prediction = self._model.predict(self.space.layout(row))
        except Untraceable:
            self._open[self._kin == self._kin[row]] = False
            return None
        self.found.append(prediction)
        # The least so far, so that one slow layout does not hide the rest of its family.
        number, correction = int(self._family[row]), prediction.seconds / self._sketch.seconds[row]
        if correction < self._corrections.get(number, np.inf):
            self._corrections[number], family = correction, self._family == number
            self._seconds[family] = self._sketch.seconds[family] * correction
        # What the sketch missed of this layout's memory, it misses of its shape's others too.
        alike = self._like(row, "shape", "recompute", "micro", "schedule")
        self._activations[alike] = np.maximum(
            self._activations[alike], prediction.memory["activations"]
        )
        return prediction


def _varied(predictions: list[Prediction], each: int) -> list[Prediction]:
    """In order of speed, with at most `each` that divide the ranks in the same way."""
    counts: Counter[tuple[int, ...]] = Counter()
    kept = []
    for prediction in sorted(predictions, key=lambda p: (round(p.seconds, 7), p.peak_bytes)):
        layout = prediction.layout
        counts[shape := (*layout.tp_grid, layout.sp, layout.cp, layout.pp, layout.ep)] += 1
        kept += [prediction] * (counts[shape] <= each)
    return kept


def rank_layouts(
    model: CostModel, processes: int, limit: int, top: int = 10, plain_loop: bool = False
) -> Ranking:
    search = _Search(model, processes, limit, plain_loop)
    predictions = search.fastest(top) or [search.smallest()]
    return Ranking(processes, limit, predictions, len(search.space))


def rank_given(model: CostModel, layouts: list[Layout], limit: int, top: int) -> Ranking:
    """Those that fit by their speed, then the others by their size."""
    predictions = [model.predict(layout) for layout in dict.fromkeys(layouts)]
    predictions.sort(key=lambda p: (max(p.peak_bytes, limit), p.seconds))
    return Ranking(layouts[0].processes, limit, predictions[:top], len(predictions), searched=False)


def fewest_that_fit(model: CostModel, ranking: Ranking, plain_loop: bool = False) -> Ranking | None:
    """Double the processes until a layout fits, or until more of them stop helping."""
    for _ in range(_MOST_DOUBLINGS):
        if (processes := 2 * ranking.processes) > _MOST_PROCESSES:
            break
        search = _Search(model, processes, ranking.limit, plain_loop)
        found = search.fastest(1) or [search.smallest(3)]
        before = ranking.predictions[0].peak_bytes
        ranking = dataclasses.replace(ranking, processes=processes, predictions=found)
        if ranking.fits:
            return ranking
        if found[0].peak_bytes > 0.95 * before and processes > 4:
            break
    return None


def shortfall(ranking: Ranking, larger: Ranking | None) -> str:
    """Why nothing fits, and what would."""
    nearest = ranking.predictions[0]
    remedy = "More processes would not help: use a smaller batch, shorter rows or lower precision."
    if not ranking.searched:
        remedy = "Leave --layout out to search the others."
    elif larger is not None:
        remedy = f"{larger.processes} processes would do, with {larger.predictions[0].layout}."
    job = f"{ranking.processes} process{'es' * (ranking.processes > 1)}"
    return (
        f"No layout {'of' if ranking.searched else 'given for'} {job} fits in "
        f"{size_text(ranking.limit)} each. The nearest, {nearest.layout}, needs "
        f"{size_text(nearest.peak_bytes)} ({nearest.mostly}), which is "
        f"{size_text(nearest.peak_bytes - ranking.limit)} too much. {remedy}"
    )
