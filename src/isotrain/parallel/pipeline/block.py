"""A block under pipeline parallelism: it runs on its stage, and the others infer its shapes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from isotrain import pytree
from isotrain.batch.states import batch_of
from isotrain.batch.tracker import RowTracker
from isotrain.errors import IsotrainError
from isotrain.parallel.attributes import attribute_tables, is_cache, rewound
from isotrain.parallel.bare import causes_of, host_draws, signature_of_call
from isotrain.parallel.data.store import Store
from isotrain.parallel.intercept import Forward, swapped
from isotrain.parallel.pipeline import outputs
from isotrain.parallel.pipeline.pipeline import Pipeline
from isotrain.parallel.pipeline.shape_inference import Blank, signature
from isotrain.parallel.pipeline.staged import Staged, StoredOnStage, TensorMeta, value_of
from isotrain.sharding.batch import BatchShard
from isotrain.torch_internals import (
    function_modes,
    own_buffers,
    own_parameters,
    set_function_modes,
    without_modes,
)

Modes = list[TorchFunctionMode]


class StagedBlock:
    """Made before anything else wraps the block's forward, and called around all that does."""

    def __init__(
        self,
        name: str,
        block: nn.Module,
        stage: int,
        pipeline: Pipeline,
        tracker: RowTracker,
        store: Store,
    ) -> None:
        self._name, self._block, self._stage = name, block, stage
        self._pipeline, self._tracker, self._store = pipeline, tracker, store
        self._own_forward, self._kind = block.forward, _kind(block)

    def __call__(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        pipeline, stage, modes = self._pipeline, self._stage, function_modes()
        if pipeline.block is not None:
            return forward(*args, **kwargs)
        with without_modes():
            given = pytree.tensors((args, kwargs))
            pipeline.check(given)
            if any(map(is_cache, pytree.leaves((args, kwargs)))):
                raise IsotrainError(
                    f"The block {self._name!r} was passed a key-value cache, which cannot span "
                    "pipeline stages. Call its transformers model with use_cache=False."
                )
            outline = self._inferred(modes, (args, kwargs))
            inputs = [pipeline.bring(x, stage, f"the block {self._name!r}") for x in given]
            values: Sequence[Tensor | None] = [None] * len(outline.metas)
            if stage in pipeline.running_stages:
                output = self._call(forward, modes, (args, kwargs), [*map(value_of, inputs)])
                values = self._checked(outputs.flatten(output), outline.metas)
                known = {cause for x in given for cause in causes_of(x)}
                found = (cause for x in pytree.tensors(output) for cause in causes_of(x))
                self._tracker.warn_of(cause for cause in found if cause not in known)
            else:
                for (number, name), meta in outline.stored.items():
                    stand_in = StoredOnStage.of(self._name, meta, pipeline.p2p.device)
                    vars([*self._block.modules()][number])[name] = stand_in
            pipeline.reached = stage
            pairs = zip(outline.metas, values, strict=True)
            staged = [Staged.following(inputs, pipeline, stage, *pair) for pair in pairs]
            return outline.fill(
                staged, given, batch_of(given) or self._tracker.batch or BatchShard(1)
            )

    def _call(self, forward: Forward, modes: Modes, arguments: Any, values: list[Tensor]) -> Any:
        pairs = enumerate(zip(pytree.tensors(arguments), values, strict=True))
        tagged = (outputs.carry_state(given, value, number) for number, (given, value) in pairs)
        args, kwargs = pytree.map_tensors(lambda _: next(tagged), arguments)
        before = _contents((args, kwargs))
        with self._pipeline.making_nodes_of(self._name):
            set_function_modes(modes)
            try:
                output = forward(*args, **kwargs)
            finally:
                set_function_modes([])
        if [*map(id, _contents((args, kwargs)))] != [*map(id, before)]:
            raise IsotrainError(
                f"The block {self._name!r} changes the tensors in a list, dict or object that it "
                "was passed, which other stages cannot see. Return them from the block instead."
            )
        return output

    def _inferred(self, modes: Modes, arguments: Any) -> outputs.OutputMeta:
        block, given = self._block, pytree.tensors(arguments)

        def infer(blank: Blank) -> outputs.OutputMeta:
            tables = [t for m in block.modules() for t in (own_parameters(m), own_buffers(m))]
            places = [(t, name) for t in tables for name, x in t.items() if x is not None]
            blanks = [blank(self._working_meta(t[name])) for t, name in places]
            values, draws = [blank(TensorMeta.of(x)) for x in given], host_draws()
            known = [vars(module).copy() for module in block.modules()]
            # What the block caches, such as a rotary table, would be kept for the real run.
            with rewound(attribute_tables(block.modules())), swapped(places, blanks):
                output = self._call(self._own_forward, modes, arguments, values)
                outline = outputs.OutputMeta.of(output)
                outline.stored = {
                    (number, name): TensorMeta.of(x)
                    for number, module in enumerate(block.modules())
                    for name, x in vars(module).items()
                    if isinstance(x, Tensor) and x.requires_grad
                    if x is not known[number].get(name)
                }
            if host_draws() != draws:
                self._tracker.warn(
                    "host draws in a block",
                    f"The block {self._name!r} draws from Python's or numpy's generator, which "
                    "then differs between stages, also for the loop's own draws. Draw with torch.",
                )
            return outline

        batch, in_micro_batch = self._tracker.batch, self._tracker.mesh.phase.in_micro_batch
        state = (
            block.training,
            in_micro_batch,
            batch and batch.rows,
            signature_of_call(*arguments)[1],
        )
        trainable = tuple(p.requires_grad for p in block.parameters())
        key = (self._kind, state, trainable, signature(arguments))
        return self._pipeline.shapes.recall(key, infer)

    def _working_meta(self, tensor: Tensor) -> TensorMeta:
        record = self._store.record_of(tensor)
        return TensorMeta.of(tensor)._replace(
            dtype=record.compute_dtype if record else tensor.dtype
        )

    def _checked(self, values: list[Tensor], metas: list[TensorMeta]) -> list[Tensor]:
        if [TensorMeta.of(value)[:2] for value in values] != [meta[:2] for meta in metas]:
            raise IsotrainError(
                f"What the block {self._name!r} returns depends on its data, so other stages "
                f"cannot know it: it gave {[tuple(v.shape) for v in values]}, and on zeros "
                f"{[meta.shape for meta in metas]}. Use a layout without pp."
            )
        return values


def _contents(arguments: Any) -> list[Tensor]:
    """The tensors in some arguments, and in the attributes of objects such as a cache."""
    leaves = pytree.leaves(arguments)
    objects = [x for x in leaves if not isinstance(x, Tensor | nn.Module)]
    return pytree.tensors([leaves, [getattr(x, "__dict__", None) for x in objects]])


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
