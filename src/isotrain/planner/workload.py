"""What is to be trained: a model, a batch, an optimizer and a precision, with their traces."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn, optim

from isotrain.config import Precision
from isotrain.errors import IsotrainError
from isotrain.layout import Layout
from isotrain.nn import MoE
from isotrain.parallel.data.optimizer import ELEMENTWISE
from isotrain.parallel.data.store import is_plain
from isotrain.parallel.pipeline.schedules import stages_a_rank
from isotrain.parallel.pipeline.stages import Stages
from isotrain.planner.meta_model import MetaModel, Weight
from isotrain.planner.sample import Sample, undisturbed, ways_to_a_loss
from isotrain.planner.tracing import FakeRun, Trace, traced_layout


class Untraceable(IsotrainError):
    """The model does not run on fake tensors, or not in this layout."""


@dataclass(frozen=True)
class Stepper:
    """An optimizer, as far as cost goes. The default is AdamW."""

    name: str = "AdamW"
    # Numbers of state for each weight.
    states: float = 2.0
    fuses: bool = True
    shards: bool = True
    offloads: bool = True

    @staticmethod
    def of_all(optimizers: Sequence[optim.Optimizer]) -> Stepper:
        """The most demanding of each trait. Until one is prepared, the optimizer may be any."""
        if not (steppers := [Stepper.of(optimizer) for optimizer in optimizers]):
            return Stepper(offloads=False)
        return Stepper(
            " and ".join(dict.fromkeys(stepper.name for stepper in steppers)),
            max(stepper.states for stepper in steppers),
            fuses=all(stepper.fuses for stepper in steppers),
            shards=all(stepper.shards for stepper in steppers),
            offloads=all(stepper.offloads for stepper in steppers),
        )

    @staticmethod
    def of(optimizer: optim.Optimizer) -> Stepper:
        kind, group = type(optimizer), optimizer.param_groups[0]
        fuses = isinstance(optimizer, optim.Adam) and group.get("fused") is not False
        elementwise = any(kind.step is known.step for known in ELEMENTWISE)
        shards = elementwise or getattr(kind, "shards_exactly", False)
        return Stepper(kind.__name__, _states(optimizer), fuses, shards, elementwise)


STEPPERS = {
    "adamw": Stepper(),
    "adam": Stepper("Adam"),
    "sgd": Stepper("SGD", 0, fuses=False),
    "momentum": Stepper("SGD with momentum", 1, fuses=False),
}


def _states(optimizer: optim.Optimizer) -> float:
    """Step a copy of the optimizer over one small matrix, and count what it keeps."""
    if isinstance(optimizer, optim.LBFGS):
        return 2 * float(optimizer.param_groups[0]["history_size"]) + 2
    weight = nn.Parameter(torch.ones(128, 128, device="cpu"))
    weight.grad = torch.ones_like(weight)
    twin = object.__new__(type(optimizer))
    try:
        with undisturbed():
            vars(twin).update({k: v for k, v in vars(optimizer).items() if k != "step"})
            optim.Optimizer.__init__(twin, [weight], optimizer.defaults)
            plain = {"params": [weight], "fused": None, "capturable": False}
            twin.param_groups = [optimizer.param_groups[0] | plain]
            twin.state = defaultdict(dict)
            twin.step()
    except Exception:  # Someone else's optimizer may fail in any way. Most keep what Adam does.
        return Stepper.states
    kept = [value for value in twin.state[weight].values() if isinstance(value, Tensor)]
    return sum(value.nbytes for value in kept if value.ndim) / weight.nbytes


class Workload(MetaModel):
    """Remembers its traces, so that layouts which share one cost nothing more.

    `others` are models that train beside this one. Their weights count, but not their passes.
    """

    def __init__(
        self,
        model: nn.Module,
        sample: Sample,
        stepper: Stepper | None = None,
        precision: Precision | None = None,
        *,
        on_gpu: bool = False,
        plan: Mapping[str, str] | None = None,
        others: Sequence[nn.Module] = (),
        fuses: bool | None = None,
    ) -> None:
        super().__init__(model, sample, precision or Precision(), on_gpu, plan)
        self.name, self.stepper = type(model).__name__, stepper or Stepper()
        self.buffer_bytes = sum(b.numel() * b.itemsize for b in self.model.buffers())
        self._traces: dict[tuple[Layout, int, bool], Trace | Untraceable] = {}
        self._stages: dict[tuple[int, int], tuple[dict[str, int], dict[str, tuple[int, ...]]]] = {}
        self._needed: frozenset[str] | None = None
        self._fuses = fuses

        own = {id(parameter) for parameter in model.parameters()}
        self.others = [
            Weight(f"{number}/{name}", "", tuple(p.shape), p.dtype, p.dtype, p.requires_grad, False)
            for number, other in enumerate(others)
            for name, p in other.named_parameters()
            if id(p) not in own
        ]
        self.is_alone = not others
        mixtures = [module for module in self.model.modules() if isinstance(module, MoE)]
        # A balance loss needs the whole batch's counts, which a first round of passes finds.
        self.counts_ahead = bool(mixtures)
        drops = any(layer.capacity_factor is not None for layer in mixtures)
        norms = any(m.training and "BatchNorm" in type(m).__name__ for m in model.modules())
        self.takes_micro_batches = not (drops or norms)
        self.base = self._first_trace()
        self._needed = self.base.ran

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights.values())

    @functools.cached_property
    def most_tensor_ranks(self) -> int:
        """The most ranks along one axis that each get a shard of every sharded weight."""
        split = ((e, e.dim) for e in self.plan.entries.values() if e.dim is not None)
        return min((e.units[-1].count if e.units else e.shape[dim] for e, dim in split), default=1)

    def fuses(self, layout: Layout) -> bool:
        return not is_plain(layout) if self._fuses is None else self._fuses

    def is_traced(self, layout: Layout, rows: int) -> bool:
        return (traced_layout(layout), rows, self.fuses(layout)) in self._traces

    def trace(self, layout: Layout, rows: int) -> Trace:
        """One rank's pass over a micro-batch of `rows`, as if it held every stage."""
        key = traced_layout(layout), rows, self.fuses(layout)
        if key not in self._traces:
            try:
                self._traces[key] = FakeRun(self, key[0], self._needed).run(rows, key[2])
            except Exception as error:  # A model may fail in any way.
                reason = str(error).strip().partition("\n")[0]
                failure = Untraceable(f"{self.name} fails with {type(error).__name__}: {reason}")
                failure.__cause__, self._traces[key] = error, failure
        if isinstance(trace := self._traces[key], Untraceable):
            raise trace
        return trace

    def stages(self, layout: Layout) -> tuple[dict[str, int], dict[str, tuple[int, ...]]]:
        """The stage of each block, and the stages of each weight, by name."""
        key = layout.pp, stages_a_rank(layout)
        if key not in self._stages:
            stages = Stages(self.model, self.blocks, layout)
            users = {name: stages.of_parameter(p) for name, p in self.model.named_parameters()}
            self._stages[key] = stages.of_block, users
        return self._stages[key]

    def _first_trace(self) -> Trace:
        """Settles `loss`: the first way to one under which the model runs."""
        failures = []
        for loss in ways_to_a_loss(self.model, self.sample.batch):
            self.loss = loss
            self._traces.clear()
            try:
                return self.trace(Layout(), min(self.sample.rows, 2))
            except Untraceable as failure:
                failures.append(failure)
        raise failures[0]
