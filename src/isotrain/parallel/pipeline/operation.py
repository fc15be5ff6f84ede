"""An operation outside the blocks, which runs on the latest stage among its arguments."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from isotrain.errors import IsotrainError
from isotrain.parallel.pipeline.shape_inference import Blank, ShapeInference, signature
from isotrain.parallel.pipeline.staged import PipelineRuntime, Staged, TensorMeta, value_of
from isotrain.runtime.lines import user_line
from isotrain.sharding.wrapper import Function, is_inexact
from isotrain.torch_internals import swap_contents, tree_leaves, tree_map_only

# The shape of the result, or the result itself, depends on the values.
_NEEDS_VALUES = frozenset(
    """item tolist numpy array as_bool as_int as_float as_index format equal allclose nonzero
    argwhere masked_select unique unique_consecutive bincount""".split()  # noqa: SIM905
)


@dataclass
class _Elsewhere:
    """A result that another stage computes."""

    meta: TensorMeta


class StagedOperation:
    def __init__(
        self,
        pipeline: PipelineRuntime,
        shapes: ShapeInference,
        name: str,
        func: Function,
        args: Any,
        kwargs: dict[str, Any],
    ) -> None:
        self._pipeline, self._name, self._func = pipeline, name, func
        self._shapes, self._arguments = shapes, (args, kwargs)
        self._given = [x for x in tree_leaves(self._arguments) if isinstance(x, Tensor)]
        self._staged = [x for x in self._given if isinstance(x, Staged)]
        self._in_place = name.endswith("_") or kwargs.get("inplace", False)

    def run(self) -> Any:
        pipeline, given, staged = self._pipeline, self._given, self._staged
        if pipeline.block is not None:
            raise IsotrainError(
                f"The block {pipeline.block!r} uses a tensor that it was not passed, at "
                f"{user_line()}. A pipeline carries only a block's arguments: pass it as one."
            )
        if self._name == "setitem_":
            # `x[i] += y` changes a slice, and then assigns it.
            staged[0].missed_change = None
        pipeline.check(given)
        stage = max(x.stage for x in [x for x in staged if not x.is_weight] or staged)
        if self._in_place and not isinstance(given[0], Staged):
            return self._onto_plain(stage)
        if self._needs_values():
            return self._on_all_ranks()
        if self._in_place and staged[0].stage != stage and staged[0].slice_of is not None:
            staged[0].slice_of.missed_change = user_line()

        inputs = {id(x): pipeline.bring(x, stage, self._name) for x in given}
        if stage in pipeline.running_stages:
            args, kwargs = tree_map_only(Tensor, lambda x: value_of(inputs[id(x)]), self._arguments)
            result = self._func(*args, **kwargs)
            result = value_of(inputs[id(given[0])]) if self._in_place else result
        else:
            result = self._inferred()
        if not any(isinstance(x, Tensor | _Elsewhere) for x in tree_leaves(result)):
            return self._on_all_ranks()

        def staged_result(x: Tensor | _Elsewhere) -> Tensor:
            meta, value = (x.meta, None) if isinstance(x, _Elsewhere) else (TensorMeta.of(x), x)
            new = Staged.following(list(inputs.values()), pipeline, stage, meta, value)
            new.is_weight = all(x.is_weight for x in staged)
            new.slice_of = staged[0] if self._name == "getitem" and len(given) == 1 else None
            # In the plain loop, a scalar is there for one rank alone to print.
            return (
                new
                if pipeline.phase.in_lockstep or meta.shape or self._in_place
                else new.full_tensor()
            )

        result = tree_map_only((Tensor, _Elsewhere), staged_result, result)
        if not self._in_place:
            return result
        swap_contents(given[0], result)
        return given[0]

    def _needs_values(self) -> bool:
        if self._name == "getitem":
            return any(x.dtype == torch.bool for x in self._staged if x is not self._given[0])
        leaves_the_graph = (
            self._name in ("detach", "data", "cpu") and not self._pipeline.phase.in_lockstep
        )
        return self._name in _NEEDS_VALUES or leaves_the_graph

    def _onto_plain(self, stage: int) -> Any:
        pipeline, (args, kwargs) = self._pipeline, self._arguments
        if not pipeline.phase.scheduled:
            return self._on_all_ranks()
        if self._name not in ("add_", "sub_") or args[0].ndim:
            raise IsotrainError(
                f"{user_line()} changes a tensor of every stage in place ({self._name}) with a "
                f"value of stage {stage}, which forward_backward cannot do. Make a new tensor, as "
                "in x = x + y, or use the plain loop with engine.backward."
            )
        # `total += x` takes whatever comes back, so the total can move to x's stage.
        value = args[0].clone() if stage in pipeline.running_stages else None
        total = Staged.following([args[0]], pipeline, stage, TensorMeta.of(args[0]), value)
        return pipeline.operate(self._name, self._func, (total, *args[1:]), kwargs)

    def _on_all_ranks(self) -> Any:
        def everywhere(tensor: Staged) -> Tensor:
            return self._pipeline.everywhere(tensor, self._name)

        args, kwargs = tree_map_only(Staged, everywhere, self._arguments)
        return self._func(*args, **kwargs)

    def _inferred(self) -> Any:
        name, given = self._name, self._given
        if self._in_place:
            tracked = any(x.requires_grad for x in given) and is_inexact(given[0])
            meta = TensorMeta.of(given[0])._replace(requires_grad=tracked and name != "detach_")
            return _Elsewhere(meta)
        if custom := getattr(self._func, "custom_function", None):
            return self._inferred_on_zeros(*custom)
        # A plain mask or repeat counts decide the shape by their values; CTC checks its lengths.
        masked = any(x.dtype == torch.bool for x in given if not isinstance(x, Staged))
        counted = name in ("repeat_interleave", "ctc_loss") and given[1:]
        by_value = (name == "getitem" and masked) or counted

        def infer(blank: Blank) -> Any:
            kinds = Staged if by_value else Tensor
            args, kwargs = tree_map_only(kinds, lambda x: blank(TensorMeta.of(x)), self._arguments)
            return tree_map_only(
                Tensor, lambda x: _Elsewhere(TensorMeta.of(x)), self._func(*args, **kwargs)
            )

        # Decorated functions, such as the kernels, share their code.
        code = name, getattr(self._func, "__code__", self._func)
        key = object() if by_value else (code, *self._arguments[1], signature(self._arguments))
        return self._shapes.recall(key, infer, fake=not by_value)

    def _inferred_on_zeros(self, kind: type, places: list[int]) -> Any:
        """A custom autograd function may hand memory to a kernel, which fake tensors lack.

        If the arguments at `places` are known to have its rows, one row is enough.
        """
        given = self._arguments[0]
        args = [TensorMeta.of(x) if isinstance(x, Tensor) else x for x in given]
        for place in places:
            args[place] = _with_rows(args[place], 1)

        def infer(blank: Blank) -> Any:
            result = self._func(*(blank(x) if type(x) is TensorMeta else x for x in args))
            return tree_map_only(Tensor, lambda x: _Elsewhere(TensorMeta.of(x)), result)

        found = self._shapes.recall((kind, signature(args)), infer, fake=False)
        if not places:
            return found
        rows = len(given[places[0]])
        return tree_map_only(_Elsewhere, lambda x: _Elsewhere(_with_rows(x.meta, rows)), found)


def _with_rows(meta: TensorMeta, rows: int) -> TensorMeta:
    return meta._replace(shape=(rows, *meta.shape[1:]))
