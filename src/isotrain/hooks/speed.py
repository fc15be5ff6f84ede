"""How fast a run goes: throughput, model FLOPs utilisation, and where a step's time is spent."""

import copy
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from isotrain.errors import InputError
from isotrain.hooks.base import Hook, Run
from isotrain.torch_internals import tree_leaves, tree_map_only, without_modes


class _Rate(Hook):
    """Sums amounts over the steps since the last report, with a clock that skips evaluations."""

    priority = 30

    def before_fit(self, run: Run) -> None:
        self._amounts: dict[str, float] = {}
        self._since = time.perf_counter()

    def after_step(self, run: Run) -> None:
        for name, amount in self._work(run).items():
            self._amounts[name] = self._amounts.get(name, 0) + amount

    def before_evaluation(self, run: Run) -> None:
        self._paused = _now(run)

    def after_evaluation(self, run: Run) -> None:
        self._since += _now(run) - self._paused

    def report(self, run: Run) -> None:
        seconds = _now(run) - self._since
        run.metrics |= {name: amount / seconds for name, amount in self._amounts.items()}
        self._amounts, self._since = {}, self._since + seconds

    def _work(self, run: Run) -> dict[str, float]:
        raise NotImplementedError


class Throughput(_Rate):
    """`train/rows_per_s`, and for `input_ids` also `train/tokens_per_s`, padding included.

    Examples:
        >>> Trainer(model, optimizer, hooks=[Throughput()]).fit(loader)["train/tokens_per_s"]
    """

    def _work(self, run: Run) -> dict[str, float]:
        work: dict[str, float] = {"train/rows_per_s": run.rows}
        if isinstance(run.batch, Mapping) and "input_ids" in run.batch:
            work["train/tokens_per_s"] = run.rows * run.batch["input_ids"].shape[1:].numel()
        return work


class FlopsUtilisation(_Rate):
    """`train/tflops` a process, and `train/mfu`, their share of the device's peak.

    Model FLOPs are those of the matrix products and convolutions of one process's forward and
    backward pass, with attention in full and without recomputation.

    Args:
        peak_tflops: One device's peak, such as 989 for an H100 in bf16.
        flops_per_row: By default they are counted, once for each shape of row, on a copy of the
            model that has no data.

    Examples:
        >>> Trainer(model, optimizer, hooks=[FlopsUtilisation(peak_tflops=989)])
    """

    def __init__(self, peak_tflops: float, flops_per_row: float | None = None) -> None:
        for name, value in (("peak_tflops", peak_tflops), ("flops_per_row", flops_per_row)):
            if value is not None and not value > 0:
                raise InputError(f"{name}={value} is not valid: give a number above 0.")
        self.peak_tflops, self.flops_per_row = peak_tflops, flops_per_row
        self._counts: dict[Any, float] = {}

    def attach(self, run: Run) -> None:
        if self.flops_per_row is None:
            self._skeleton = _without_data(run.model).train()

    def _work(self, run: Run) -> dict[str, float]:
        flops = run.rows * (self.flops_per_row or self._count(run))
        tflops = flops / 1e12 / run.engine.num_processes
        return {"train/tflops": tflops, "train/mfu": tflops / self.peak_tflops}

    def _count(self, run: Run) -> float:
        tensors = [leaf for leaf in tree_leaves(run.batch) if isinstance(leaf, Tensor)]
        shapes = tuple(tensor.shape[1:] for tensor in tensors)
        if shapes not in self._counts:
            # Two rows, since batch normalisation refuses one.
            batch = tree_map_only(Tensor, lambda tensor: _meta(tensor, rows=2), run.batch)
            try:
                with without_modes(), FlopCounterMode(display=False) as counter:
                    loss = run.forward(self._skeleton, batch).loss
                    assert loss is not None
                    loss.backward()
            except (RuntimeError, NotImplementedError) as error:
                raise InputError(
                    f"Cannot count this model's FLOPs without running it on data ({error}). "
                    "Give FlopsUtilisation its flops_per_row."
                ) from error
            self._counts[shapes] = counter.get_total_flops() / 2
        return self._counts[shapes]


class Timing(Hook):
    """Seconds a step in `time/data`, `time/forward_backward` and `time/optimizer`; `eval/seconds`.

    On an accelerator it waits for the device at each boundary, which costs some overlap.

    Examples:
        >>> Trainer(model, optimizer, hooks=[Timing()]).fit(loader)["time/optimizer"]
    """

    priority = 30

    def before_fit(self, run: Run) -> None:
        self._totals: dict[str, float] = defaultdict(float)
        self._steps = 0

    def before_step(self, run: Run) -> None:
        self._totals["time/data"] += run.waited
        self._since = _now(run)

    def after_backward(self, run: Run) -> None:
        self._lap(run, "time/forward_backward")

    def after_step(self, run: Run) -> None:
        self._lap(run, "time/optimizer")
        self._steps += 1

    def report(self, run: Run) -> None:
        run.metrics |= {name: total / self._steps for name, total in self._totals.items()}
        self.before_fit(run)

    def before_evaluation(self, run: Run) -> None:
        self._since = _now(run)

    def evaluated(self, run: Run) -> None:
        run.metrics["eval/seconds"] = _now(run) - self._since

    def _lap(self, run: Run, name: str) -> None:
        start, self._since = self._since, _now(run)
        self._totals[name] += self._since - start


def _now(run: Run) -> float:
    """The time once the device has done all that it was asked to."""
    if run.engine.device.type != "cpu":
        torch.accelerator.synchronize(run.engine.device)
    return time.perf_counter()


def _meta(tensor: Tensor, rows: int | None = None) -> Tensor:
    shape = (rows, *tensor.shape[1:]) if rows and tensor.ndim else tensor.shape
    return torch.empty(shape, dtype=tensor.dtype, device="meta")


def _without_data(model: nn.Module) -> nn.Module:
    copies: dict[int, Any] = {id(buffer): _meta(buffer) for buffer in model.buffers()}
    copies |= {id(p): nn.Parameter(_meta(p), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, copies)
