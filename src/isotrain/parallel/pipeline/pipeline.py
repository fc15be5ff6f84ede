"""Decide which stage runs each operation and block, and bring their arguments there."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.batch import nests
from isotrain.batch.context import GlobalBatch
from isotrain.batch.formula import formula_of
from isotrain.batch.objective import Holder, Seeds
from isotrain.batch.share import tag_of
from isotrain.errors import IsotrainError
from isotrain.parallel.data.slots import Slot
from isotrain.parallel.data.store import Store
from isotrain.parallel.intercept import Forward, swapped
from isotrain.parallel.pipeline import outputs
from isotrain.parallel.pipeline.rehearsal import Blank, Rehearsals, signature
from isotrain.parallel.pipeline.schedules import stages_a_rank
from isotrain.parallel.pipeline.staged import Form, Staged, Wires, link
from isotrain.parallel.pipeline.stages import Stages
from isotrain.runtime.lines import user_line
from isotrain.sharding.wrapper import Function, Wrapper
from isotrain.torch_internals import (
    function_modes,
    next_sequence_number,
    own_buffers,
    own_parameters,
    sequence_number,
    set_function_modes,
    swap_contents,
    tree_leaves,
    tree_map_only,
    without_modes,
)

# The shape of the result, or the result itself, depends on the values.
_NEEDS_VALUES = frozenset(
    """item tolist numpy array as_bool as_int as_float index format equal allclose nonzero argwhere
    masked_select unique unique_consecutive bincount""".split()  # noqa: SIM905
)
# transformers collects these through hooks inside the blocks.
_HIDDEN_OUTPUTS = ("output_attentions", "output_router_logits")


class Pipeline(Holder):
    def __init__(self, batch: GlobalBatch, store: Store) -> None:
        self._batch, self._store, self._mesh = batch, store, batch.mesh
        layout = self._mesh.layout
        self.wires = Wires(self._mesh)
        self._last = layout.pp * stages_a_rank(layout) - 1
        self.own_stages = list(range(self.wires.ranks.index, self._last + 1, layout.pp))
        # Under a schedule, each pass runs one stage, and cannot wait for a later one.
        self.scheduled = False
        self.in_step = False
        self._running = set(self.own_stages)
        self._reached = 0
        self._block: nn.Module | None = None
        self._rehearsals = Rehearsals(batch)
        self._blocks: dict[nn.Module, tuple[str, Forward, Hashable]] = {}
        self._models: list[nn.Module] = []
        self._buffers: list[tuple[dict[str, Any], str, int]] = []
        # The numbers of the autograd nodes that each block call made, and the block.
        self._inside: list[tuple[int, int, str]] = []
        store.staged = self._stage_weight

    def add_model(self, model: nn.Module, blocks: dict[str, nn.Module], stages: Stages) -> None:
        self._models.append(model)
        self._blocks.update({b: (name, b.forward, _kind(b)) for name, b in blocks.items()})
        for module in model.modules():
            saved = module.state_dict(keep_vars=True) if (table := own_buffers(module)) else {}
            for name in (name for name in table if name in saved):
                self._buffers.append((table, name, stages.of_parameter(table[name])[0]))

    @contextmanager
    def running(self, stage: int | None) -> Iterator[None]:
        self.scheduled, self._running = True, set() if stage is None else {stage}
        try:
            yield
        finally:
            self.scheduled, self._running = False, set(self.own_stages)

    def finish_step(self) -> None:
        """Wait for what is under way, and give all stages the running statistics of each."""
        with without_modes():
            self.wires.drain()
            self._inside.clear()
            for table, name, stage in self._buffers:
                if table[name].numel():
                    value = table[name].data.view(-1).view(torch.uint8)
                    self.wires.ranks.broadcast(value, stage % self.wires.ranks.size)

    def run_model(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A forward pass. In the plain loop it goes in micro-batches, which fill the pipeline."""
        if self._store.forward_depth > 1:
            return forward(*args, **kwargs)
        self._refuse_hidden_outputs(kwargs)
        batch, rows = self._batch, nests.count_rows((args, kwargs)) or 1
        count = 1 if self.scheduled else min(self._mesh.layout.micro, rows)
        self._reached = 0
        if count == 1 or batch.share is None:
            output = forward(*args, **kwargs)
        else:
            output = self._in_parts(forward, (args, kwargs), rows, count)
        if not self.scheduled:
            self.wires.drain()
        return output

    def _in_parts(self, forward: Forward, arguments: Any, rows: int, count: int) -> Any:
        batch = self._batch
        assert batch.share is not None
        whole = (
            batch.share
            if batch.share.rows == rows
            else type(batch.share)(rows, batch.share.offset, None, batch.share.filler)
        )
        randomness, results, parts = batch.randomness.snapshot(), [], []
        for selection, part in (whole.part(index, count) for index in range(count)):

            def cut(x: Tensor, selection: slice = selection) -> Tensor:
                return x[selection] if x.shape[:1] == (rows,) else x

            with without_modes():
                args, kwargs = nests.map_tensors(cut, arguments)
                own = [x for x in nests.tensors((args, kwargs)) if tag_of(x) is None]
                batch.mark(own, part)
                batch.randomness.restore(randomness)
            self._reached = 0
            with batch.working_on(part, in_parts=True):
                results.append(forward(*args, **kwargs))
                batch.mark(results[-1], part)
            parts.append(part)
        with without_modes():
            return outputs.merge(results, parts, whole)

    def _refuse_hidden_outputs(self, kwargs: dict[str, Any]) -> None:
        configs = [getattr(model, "config", None) for model in self._models]
        for option in _HIDDEN_OUTPUTS:
            if kwargs.get(option, any(getattr(config, option, False) for config in configs)):
                raise IsotrainError(
                    f"{option}=True collects tensors from inside the blocks, which a pipeline "
                    f"cannot carry between stages. Set {option}=False, or use a layout without pp."
                )

    def run_block(
        self, block: nn.Module, stage: int, forward: Forward, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if self._block is not None:
            return forward(*args, **kwargs)
        modes, name = function_modes(), self._blocks[block][0]
        with without_modes():
            given = nests.tensors((args, kwargs))
            self._check(given)
            start = next_sequence_number()
            outline = self._rehearse_block(block, modes, (args, kwargs), given)
            self._inside.append((start, next_sequence_number(), name))
            inputs = [self._bring(x, stage, f"the block {name!r}") for x in given]
            values: Sequence[Tensor | None] = [None] * len(outline.forms)
            if stage in self._running:
                start = next_sequence_number()
                output = self._call(
                    block, forward, modes, (args, kwargs), given, map(_value, inputs)
                )
                self._inside.append((start, next_sequence_number(), name))
                values = self._checked(name, outputs.flatten(output), outline.forms)
            self._reached = stage
            pairs = zip(outline.forms, values, strict=True)
            staged = [Staged.following(inputs, self, stage, form, value) for form, value in pairs]
            return outline.fill(staged, given, self._batch.share)

    def _call(
        self,
        block: nn.Module,
        forward: Forward,
        modes: Any,
        arguments: Any,
        given: Any,
        values: Any,
    ) -> Any:
        tagged = (
            outputs.carry_tag(x, v, i) for i, (x, v) in enumerate(zip(given, values, strict=True))
        )
        args, kwargs = nests.map_tensors(lambda _: next(tagged), arguments)
        self._block = block
        set_function_modes(modes)
        try:
            return forward(*args, **kwargs)
        finally:
            set_function_modes([])
            self._block = None

    def _rehearse_block(
        self, block: nn.Module, modes: Any, arguments: Any, given: list[Tensor]
    ) -> outputs.Outline:
        _, forward, kind = self._blocks[block]

        def rehearse(blank: Blank) -> outputs.Outline:
            tables = [t for m in block.modules() for t in (own_parameters(m), own_buffers(m))]
            places = [(t, name) for t in tables for name, x in t.items() if x is not None]
            stand_ins = [blank(self._working_form(table[name])) for table, name in places]
            with swapped(places, stand_ins):
                values = [blank(Form.of(x)) for x in given]
                return outputs.Outline.of(
                    self._call(block, forward, modes, arguments, given, values)
                )

        share = self._batch.share
        state = (block.training, self._batch.in_parts, share and share.rows)
        trainable = tuple(p.requires_grad for p in block.parameters())
        tags = tuple((type(tag_of(x)), formula_of(x) is None) for x in given)
        return self._rehearsals.recall(
            (kind, state, trainable, tags, signature(arguments)), rehearse
        )

    def _working_form(self, tensor: Tensor) -> Form:
        slot = self._store.slot_of(tensor)
        return Form.of(tensor)._replace(dtype=slot.compute_dtype if slot else tensor.dtype)

    @staticmethod
    def _checked(name: str, values: list[Tensor], forms: list[Form]) -> list[Tensor]:
        if [Form.of(value)[:2] for value in values] != [form[:2] for form in forms]:
            raise IsotrainError(
                f"What the block {name!r} returns depends on its data, so other stages cannot know "
                f"it: it gave {[tuple(v.shape) for v in values]}, and on zeros "
                f"{[form.shape for form in forms]}. Use a layout without pp."
            )
        return values

    def _stage_weight(self, slot: Slot, lend: Callable[[], Tensor]) -> Tensor:
        if self._block is not None:
            if not self._running.intersection(slot.stages) and not self._batch.rehearsing:
                raise IsotrainError(
                    f"The block {self._blocks[self._block][0]!r} uses {slot.name!r}, which is on "
                    "another stage. Register that parameter on the block too."
                )
            form = Form(slot.shape, slot.compute_dtype, False)
            return (
                torch.zeros(form.shape, dtype=form.dtype, device=self.wires.device)
                if self._batch.rehearsing
                else lend()
            )
        stage = min(slot.stages, key=lambda stage: abs(stage - self._reached))
        form = Form(slot.shape, slot.compute_dtype, slot.parameter.requires_grad)
        staged = Staged.following((), self, stage, form, lend() if stage in self._running else None)
        staged.is_weight = True
        return staged

    def operate(self, name: str, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operation outside the blocks, on the latest stage of its arguments."""
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        staged = [x for x in given if isinstance(x, Staged)]
        if self._block is not None:
            raise IsotrainError(
                f"The block {self._blocks[self._block][0]!r} uses a tensor that it was not passed, "
                f"at {user_line()}. A pipeline carries only a block's arguments: pass it as one."
            )
        self._check(given)
        in_place = name.endswith("_") or kwargs.get("inplace", False)
        if (
            in_place
            and not isinstance(given[0], Staged)
            and func.__name__.startswith(("__i", "add_"))
        ):
            # `total += x` takes whatever comes back, and so can move to x's stage.
            args = (self._placed(args[0].clone(), staged[0].stage), *args[1:])
            return (
                self.operate(name, func, args, kwargs)
                if self.scheduled
                else self._on_all(name, func, (given[0], *args[1:]), kwargs)
            )
        masks = name == "getitem" and any(x.dtype == torch.bool for x in staged if x is not args[0])
        leaves_the_model = not self.in_step and name in ("detach", "data", "cpu")
        if (
            name in _NEEDS_VALUES
            or masks
            or leaves_the_model
            or (in_place and not isinstance(given[0], Staged))
        ):
            return self._on_all(name, func, args, kwargs)

        stage = max(x.stage for x in [x for x in staged if not x.is_weight] or staged)
        inputs = {
            id(x): self._bring(
                x,
                stage,
                f"{name} at {user_line()}"
                if x is not None and getattr(x, "stage", stage) > stage
                else name,
            )
            for x in given
        }
        if stage in self._running:
            values = tree_map_only(Tensor, lambda x: _value(inputs[id(x)]), (args, kwargs))
            result = func(*values[0], **values[1])
            result = _value(inputs[id(given[0])]) if in_place else result
        else:
            result = self._rehearse_operation(name, func, args, kwargs, in_place)
        if not any(isinstance(x, Tensor | _Rehearsed) for x in tree_leaves(result)):
            return self._on_all(name, func, args, kwargs)

        def staged_result(x: Any) -> Tensor:
            form, value = (x.form, None) if isinstance(x, _Rehearsed) else (Form.of(x), x)
            new = Staged.following(list(inputs.values()), self, stage, form, value)
            new.is_weight = all(x.is_weight for x in staged)
            return new.whole() if not (self.in_step or form.shape or in_place) else new

        result = tree_map_only((Tensor, _Rehearsed), staged_result, result)
        if in_place:
            swap_contents(given[0], result)
            return given[0]
        return result

    def _rehearse_operation(
        self, name: str, func: Function, args: Any, kwargs: dict[str, Any], in_place: bool
    ) -> Any:
        if in_place:
            given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            needs = any(x.requires_grad for x in given) and given[0].is_floating_point()
            return _Rehearsed(Form.of(given[0])._replace(requires_grad=needs and name != "detach_"))
        plain = [x for x in tree_leaves((args, kwargs)) if type(x) is Tensor]
        # Here the values of plain arguments decide the shape of the result.
        by_value = name in ("getitem", "repeat_interleave") and any(
            not x.is_floating_point() and (x.dtype == torch.bool or name != "getitem")
            for x in plain
        )

        def rehearse(blank: Blank) -> Any:
            kinds = Staged if by_value else Tensor
            blanks = tree_map_only(kinds, lambda x: blank(Form.of(x)), (args, kwargs))
            result = func(*blanks[0], **blanks[1])
            return tree_map_only(Tensor, lambda x: _Rehearsed(Form.of(x)), result)

        key = (
            object()
            if by_value
            else (getattr(func, "__code__", func), (*kwargs,), signature((args, kwargs)))
        )
        return self._rehearsals.recall(key, rehearse, fake=not by_value)

    def _placed(self, tensor: Tensor, stage: int) -> Staged:
        value = tensor if stage in self._running else None
        return Staged.following([tensor], self, stage, Form.of(tensor), value)

    def _on_all(self, name: str, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(Staged, lambda x: self.everywhere(x, name), (args, kwargs))
        return func(*args, **kwargs)

    def everywhere(self, tensor: Staged, reason: str) -> Tensor:
        if self.scheduled:
            raise IsotrainError(
                f"{user_line()} needs a value of stage {tensor.stage} on every rank ({reason}), "
                "but inside forward_backward the stages are at different micro-batches. Use the "
                "loss that it returns, or the plain loop with engine.backward."
            )
        tensor.check_graph()
        if not self.in_step:
            self._mesh.rollcall.meet_model(f"reading a value of stage {tensor.stage}")
        return self.wires.broadcast(tensor)

    def _bring(self, tensor: Tensor, stage: int, user: str) -> Tensor:
        """The tensor on `stage`, relayed through the stages between so that order is kept."""
        if not isinstance(tensor, Staged) or tensor.stage == stage:
            return tensor
        if self.scheduled and tensor.stage > stage:
            raise IsotrainError(
                f"{user} runs on stage {stage} but needs a tensor from the later stage "
                f"{tensor.stage}, which a schedule cannot carry. Register the model's modules in "
                "the order that they run, or use the plain loop with engine.backward."
            )
        step = 1 if stage > tensor.stage else -1
        following = tensor.stage + step
        if following not in tensor.arrived:
            if not self.in_step:
                self._mesh.rollcall.meet_model(f"using a value of stage {tensor.stage}")
            tensor.arrived[following] = self.wires.hop(
                tensor, following, following in self._running
            )
        return self._bring(tensor.arrived[following], stage, user)

    def _check(self, tensors: Sequence[Tensor]) -> None:
        """Refuse a tensor that left a block by some other way than its return value."""
        nodes = [x.grad_fn for x in tensors if not isinstance(x, Wrapper) and x.grad_fn]
        for tensor in tensors:
            if isinstance(tensor, Staged):
                tensor.check_graph()
        seen = set(nodes)
        while nodes:
            node = nodes.pop()
            number = sequence_number(node)
            place = bisect.bisect_right(self._inside, (number, 1 << 64, "")) - 1
            if place >= 0 and number < self._inside[place][1]:
                raise IsotrainError(
                    f"{user_line()} uses a tensor that the block {self._inside[place][2]!r} stored "
                    "instead of returning it, which a pipeline cannot carry. Return it."
                )
            if node.name() != "_BroadcastBackward":
                following = {child for child, _ in node.next_functions if child} - seen
                seen |= following
                nodes += following

    def held(self, value: Tensor) -> Tensor:
        self._check([value])
        stage = value.stage if isinstance(value, Staged) else self._last
        if stage not in self._running:
            return torch.zeros(value.shape, dtype=value.dtype, device=self.wires.device)
        return _whole(_value(value)).detach().clone()

    def seeds(self, value: Tensor, gradient: Tensor) -> Seeds:
        if not isinstance(value, Staged):
            return super().seeds(value, gradient * (self._last in self._running))
        start = link(lambda: torch.zeros((), device=self.wires.device), [value])
        real = [] if value.value is None else super().seeds(_whole(value.value), gradient)
        return [(start, torch.zeros_like(start)), *real]


class _Rehearsed:
    def __init__(self, form: Form) -> None:
        self.form = form


def _value(tensor: Tensor) -> Tensor:
    value = tensor.value if isinstance(tensor, Staged) else tensor
    assert value is not None, "only the running stage asks"
    return value


def _whole(tensor: Tensor) -> Tensor:
    return tensor.whole() if isinstance(tensor, Wrapper) else tensor


def _kind(block: nn.Module) -> Hashable:
    """Equal for blocks that differ only in their weights and their place in the list."""
    settings = [
        (type(module), name, repr(value))
        for module in block.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | tuple | None)
        and not name.endswith(("idx", "index"))
    ]
    return hash((*settings, *(tuple(p.shape) for p in block.parameters())))
