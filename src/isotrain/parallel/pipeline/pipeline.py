"""The pipeline runtime: which stages a pass runs, and how activations reach them."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.batch import splitting
from isotrain.batch.loss import LossOwner
from isotrain.batch.states import state_of
from isotrain.batch.tracker import RowTracker
from isotrain.errors import IsotrainError
from isotrain.parallel.data.buckets import ParamRecord
from isotrain.parallel.data.store import Store
from isotrain.parallel.intercept import Forward
from isotrain.parallel.pipeline import outputs
from isotrain.parallel.pipeline.operation import StagedOperation
from isotrain.parallel.pipeline.p2p import P2P
from isotrain.parallel.pipeline.schedules import stages_a_rank
from isotrain.parallel.pipeline.shape_inference import ShapeInference
from isotrain.parallel.pipeline.staged import (
    Staged,
    StoredOnStage,
    TensorMeta,
    link,
    not_returned,
    value_of,
)
from isotrain.parallel.pipeline.stages import Stages
from isotrain.runtime.lines import user_line
from isotrain.sharding.batch import BatchShard
from isotrain.sharding.wrapper import Function, Wrapper
from isotrain.torch_internals import (
    in_backward,
    next_sequence_number,
    own_buffers,
    sequence_number,
    without_modes,
)

# transformers collects these through hooks inside the blocks.
_HIDDEN_OUTPUTS = ("output_attentions", "output_router_logits")


class Pipeline(LossOwner):
    def __init__(self, tracker: RowTracker, store: Store) -> None:
        self._tracker, self._store, self._mesh = tracker, store, tracker.mesh
        layout = self._mesh.layout
        self.p2p = P2P(self._mesh)
        self._last = layout.pp * stages_a_rank(layout) - 1
        self.own_stages = list(range(self.p2p.ranks.index, self._last + 1, layout.pp))
        self.phase, self.device = self._mesh.phase, self._mesh.device
        self.running_stages = set(self.own_stages)
        self.reached = 0
        # Stands for the micro-batch that a plain call of the model has come to.
        self.micro_batch: object | None = None
        # The name of the block whose forward is running.
        self.block: str | None = None
        self.shapes = ShapeInference(tracker)
        self._models: list[nn.Module] = []
        self._buffers: list[tuple[dict[str, Any], str, int]] = []
        # The numbers of the autograd nodes that each block call made, and the block.
        self._inside: list[tuple[int, int, str]] = []

    def add_model(self, model: nn.Module, stages: Stages) -> None:
        self._models.append(model)
        for module in model.modules():
            saved = module.state_dict(keep_vars=True) if (table := own_buffers(module)) else {}
            for name in (name for name in table if name in saved):
                self._buffers.append((table, name, stages.of_parameter(table[name])[0]))

    @contextmanager
    def running(self, stage: int | None) -> Iterator[None]:
        """Under a schedule, each pass runs one stage, and cannot wait for a later one."""
        self.running_stages = set() if stage is None else {stage}
        try:
            with self.phase.during(scheduled=True):
                yield
        finally:
            self.running_stages = set(self.own_stages)

    @contextmanager
    def unscheduled(self) -> Iterator[None]:
        """A plain pass through all stages, before a schedule has sent anything."""
        before, self.running_stages = self.running_stages, set(self.own_stages)
        try:
            with self.phase.during(scheduled=False):
                yield
        finally:
            self.running_stages = before

    def finish_step(self) -> None:
        """Wait for what is under way, and give all stages the running statistics of each."""
        with without_modes():
            self.p2p.drain()
            self._inside.clear()
            for table, name, stage in self._buffers:
                if table[name].numel():
                    value = table[name].data.view(-1).view(torch.uint8)
                    self.p2p.ranks.broadcast(value, stage % self.p2p.ranks.size)

    def run_model(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A forward pass. In the plain loop it goes in micro-batches, which fill the pipeline."""
        self._refuse_hidden_outputs(kwargs)
        rows = splitting.count_rows((args, kwargs)) or 1
        micro, own = 1 if self.phase.scheduled else self._mesh.layout.micro, self._tracker.batch
        # A rank with one row must take the same way as those with two.
        has_more = own is not None and (own.total or 0) > self._mesh.data.size
        self.reached = 0
        if micro == 1 or own is None or (rows == 1 and not has_more):
            output = forward(*args, **kwargs)
        else:
            output = self._in_micro_batches(forward, (args, kwargs), rows)
        if not self.phase.scheduled:
            self.p2p.drain()
        return output

    def _in_micro_batches(self, forward: Forward, arguments: Any, rows: int) -> Any:
        tracker, results = self._tracker, []
        with without_modes():
            whole = tracker.batch_in(arguments)
            count = min(self._mesh.layout.micro, splitting.most_parts(whole, rows))
            micro_batches = splitting.micro_batches(arguments, whole, rows, count, is_call=True)
            if len(micro_batches) < count:
                tracker.warn_of_one_part()
            randomness = tracker.randomness.snapshot(everything=True)
        with tracker.in_micro_batches():
            for (args, kwargs), micro_batch in micro_batches:
                with without_modes():
                    tracker.randomness.restore(randomness)
                self.reached, self.micro_batch = 0, object()
                try:
                    with tracker.working_on(micro_batch, is_micro_batch=True):
                        results.append(forward(*args, **kwargs))
                finally:
                    self.micro_batch = None
        with without_modes():
            return _joined(results, whole)

    def _refuse_hidden_outputs(self, kwargs: dict[str, Any]) -> None:
        configs = [getattr(model, "config", None) for model in self._models]
        for option in _HIDDEN_OUTPUTS:
            if kwargs.get(option, any(getattr(config, option, False) for config in configs)):
                raise IsotrainError(
                    f"{option}=True collects tensors from inside the blocks, which a pipeline "
                    f"cannot carry between stages. Set {option}=False, or use a layout without pp."
                )

    def before_edit(self) -> None:
        self._store.before_edit()

    def unsharded_param(self, record: ParamRecord) -> Tensor:
        """A parameter that is used outside its module, as a value of the nearest stage with it."""
        if not self.phase.in_forward:
            self._store.refresh()
        unsharded_param = functools.partial(self._store.unsharded_now, record)
        if self.block is not None:
            if not self.running_stages.intersection(record.stages) and not self.phase.dry_run:
                raise IsotrainError(
                    f"The block {self.block!r} uses {record.name!r}, which is on "
                    "another stage. Register that parameter on the block too."
                )
            meta = TensorMeta(record.shape, record.compute_dtype, False)
            return (
                torch.zeros(meta.shape, dtype=meta.dtype, device=self.device)
                if self.phase.dry_run
                else unsharded_param()
            )
        if in_backward() and self.running_stages.intersection(record.stages):
            # A checkpoint inside a block runs its layers again, as that block did.
            return unsharded_param()
        stage = min(record.stages, key=lambda stage: abs(stage - self.reached))
        meta = TensorMeta(record.shape, record.compute_dtype, record.parameter.requires_grad)
        staged = Staged.following(
            (), self, stage, meta, unsharded_param() if stage in self.running_stages else None
        )
        staged.is_weight = True
        return staged

    def operate(self, name: str, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        return StagedOperation(self, self.shapes, name, func, args, kwargs).run()

    @contextmanager
    def making_nodes_of(self, block: str) -> Iterator[None]:
        start, self.block = next_sequence_number(), block
        try:
            yield
        finally:
            self.block = None
            if next_sequence_number() > start:
                self._inside.append((start, next_sequence_number(), block))

    def everywhere(self, tensor: Staged, reason: str) -> Tensor:
        if self.phase.scheduled:
            raise IsotrainError(
                f"{user_line()} needs a value of stage {tensor.stage} on every rank ({reason}), "
                "but inside forward_backward the stages are at different micro-batches. Use the "
                "loss that it returns, or the plain loop with engine.backward."
            )
        tensor.check_graph()
        self._check_micro_batch(tensor)
        if not self.phase.in_lockstep:
            self._mesh.rollcall.meet_model(f"reading a value of stage {tensor.stage}")
        return self.p2p.broadcast(tensor)

    def bring(self, tensor: Tensor, stage: int, user: str) -> Tensor:
        """The tensor on `stage`, relayed through the stages between so that order is kept."""
        if not isinstance(tensor, Staged) or tensor.stage == stage:
            return tensor
        if self.phase.scheduled and tensor.stage > stage:
            raise IsotrainError(
                f"At {user_line()}, {user} runs on stage {stage} but needs a tensor from stage "
                f"{tensor.stage}, which a schedule cannot carry. Register the model's modules in "
                "the order that they run, or use the plain loop with engine.backward."
            )
        step = 1 if stage > tensor.stage else -1
        following = tensor.stage + step
        if following not in tensor.arrived:
            if in_backward():
                raise IsotrainError(
                    f"At {user_line()}, a checkpoint covers more than one stage, which a pipeline "
                    "cannot recompute. Checkpoint each block by itself, or use recompute=full."
                )
            if not self.phase.in_lockstep:
                self._mesh.rollcall.meet_model(f"using a value of stage {tensor.stage}")
            tensor.arrived[following] = self.p2p.send_recv(
                tensor, following, following in self.running_stages
            )
            tensor.arrived[following].micro_batch = tensor.micro_batch
        return self.bring(tensor.arrived[following], stage, user)

    def check(self, tensors: Sequence[Tensor]) -> None:
        """Refuse a tensor that left a block by some other way than its return value."""
        nodes = [x.grad_fn for x in tensors if not isinstance(x, Wrapper) and x.grad_fn]
        for tensor in tensors:
            if isinstance(tensor, StoredOnStage):
                raise not_returned(tensor.block)
            if isinstance(tensor, Staged):
                tensor.check_graph()
                self._check_micro_batch(tensor)
        seen = set(nodes)
        while nodes:
            node = nodes.pop()
            number = sequence_number(node)
            place = bisect.bisect_right(self._inside, (number, 1 << 64, "")) - 1
            if place >= 0 and number < self._inside[place][1]:
                raise not_returned(self._inside[place][2])
            if node.name() != "_BroadcastBackward":
                following = {child for child, _ in node.next_functions if child} - seen
                seen |= following
                nodes += following

    def _check_micro_batch(self, tensor: Staged) -> None:
        of_rows = not tensor.is_weight or state_of(tensor) is not None
        if of_rows and tensor.micro_batch not in (None, self.micro_batch) and not in_backward():
            raise IsotrainError(
                f"{user_line()} uses a tensor that the model or a hook stored while the call ran "
                "in micro-batches, so it covers only one of them. Return it from the model, use "
                "it inside engine.forward_backward, or use micro=1."
            )

    def counted(self, value: Tensor) -> Tensor:
        self.check([value])
        stage = value.stage if isinstance(value, Staged) else self._last
        if stage not in self.running_stages:
            return torch.zeros(value.shape, dtype=value.dtype, device=self.device)
        return super().counted(value_of(value))

    def starts(self, value: Tensor) -> list[tuple[Tensor, bool]]:
        if not isinstance(value, Staged):
            return [
                (start, self._last in self.running_stages) for start, _ in super().starts(value)
            ]
        start = link(lambda: torch.zeros((), device=self.device), [value])
        return [(start, False), *([] if value.value is None else super().starts(value.value))]


def _joined(results: list[Any], whole: BatchShard) -> Any:
    """Merge the micro-batches' results, the only use that they are fit for afterwards."""
    marks = {id(x): (x, x.micro_batch) for x in outputs.flatten(results) if isinstance(x, Staged)}
    for tensor, _ in marks.values():
        tensor.micro_batch = None
    merged = outputs.merge(results, whole)
    for key in marks.keys() - map(id, outputs.flatten(merged)):
        tensor, micro_batch = marks[key]
        tensor.micro_batch = micro_batch
    return merged
