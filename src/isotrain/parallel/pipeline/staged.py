"""A value that lives on one stage, and is a placeholder on the others.

Every rank runs the same operations on these, and so builds the same autograd graph of
placeholders, beside the real graph of its own stage. Backward passes therefore meet the transfers
between stages in the same order everywhere.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from isotrain.errors import IsotrainError
from isotrain.runtime.lines import user_line
from isotrain.runtime.phase import Phase
from isotrain.sharding.wrapper import Function, Nesting, Wrapper
from isotrain.torch_internals import make_wrapper, tree_leaves


class TensorMeta(NamedTuple):
    """All that other stages know of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> TensorMeta:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.requires_grad)


class PipelineRuntime(Protocol):
    """What staged values and their operations need of the `Pipeline`."""

    device: torch.device
    phase: Phase
    running_stages: set[int]
    block: str | None
    micro_batch: object | None

    def check(self, tensors: Sequence[Tensor]) -> None: ...

    def bring(self, tensor: Tensor, stage: int, user: str) -> Tensor: ...

    def operate(self, name: str, func: Function, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def everywhere(self, tensor: Staged, reason: str) -> Tensor: ...


class Staged(Wrapper):
    depth = Nesting.STAGED
    takes_kernels_whole = True
    runtime: PipelineRuntime
    stage: int
    # None on the ranks, and in the passes, that do not run this stage.
    value: Tensor | None
    # Computed from weights alone, so that it follows the activations and not the reverse.
    is_weight: bool
    arrived: dict[int, Staged]
    # The micro-batch of a plain call that this was computed for, if it covers only that.
    micro_batch: object | None
    slice_of: Staged | None = None
    # The line at which a slice of this was changed on another stage.
    missed_change: str | None = None

    @staticmethod
    def unlinked(
        runtime: PipelineRuntime, stage: int, meta: TensorMeta, value: Tensor | None
    ) -> Staged:
        tensor = make_wrapper(Staged, meta.shape, meta.dtype, runtime.device)
        tensor.runtime, tensor.stage, tensor.value = runtime, stage, value
        tensor.is_weight, tensor.arrived, tensor.micro_batch = False, {}, runtime.micro_batch
        return tensor

    @staticmethod
    def following(
        inputs: Sequence[Tensor],
        runtime: PipelineRuntime,
        stage: int,
        meta: TensorMeta,
        value: Tensor | None,
    ) -> Staged:
        """A value whose backward pass comes before that of `inputs`."""
        if not (meta.requires_grad and torch.is_grad_enabled()):
            return Staged.unlinked(runtime, stage, meta, value)
        linked: Staged = link(lambda: Staged.unlinked(runtime, stage, meta, value), inputs)
        return linked

    def check_graph(self) -> None:
        if self.missed_change is not None:
            raise IsotrainError(
                f"{self.missed_change} changes a slice with a value of a later stage, which does "
                "not reach the tensor that it was cut from. Assign it: x[i] = y."
            )
        node = self.grad_fn
        if node is not None and node.name() not in ("_LinkBackward", "_SendRecvBackward"):
            raise IsotrainError(
                f"{node.name().removesuffix('Backward')}, a custom autograd function or a "
                "reentrant checkpoint, runs outside the model's blocks, where a pipeline cannot "
                "follow it. Move it into a block, or pass use_reentrant=False."
            )

    def full_tensor(self) -> Tensor:
        return self.runtime.everywhere(self, "reading a value")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Staged(shape={tuple(self.shape)}, {self.dtype}, on stage {self.stage})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().detach().__reduce_ex__(protocol)

    @classmethod
    def handle(
        cls, name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        for value in (*args, *kwargs.values()):
            for item in value if isinstance(value, list | tuple) else (value,):
                if isinstance(item, Staged):
                    return item.runtime.operate(name, func, args, kwargs)
        raise IsotrainError(f"A pipeline cannot find its values among the arguments of {name}.")


class StoredOnStage(Wrapper):
    """Stands for a tensor that a block left in an attribute, where the block has not run."""

    block: str

    @staticmethod
    def of(block: str, meta: TensorMeta, device: torch.device) -> StoredOnStage:
        tensor = make_wrapper(StoredOnStage, meta.shape, meta.dtype, device)
        tensor.block = block
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Stored(shape={tuple(self.shape)}, on the stage of {self.block!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self

    @classmethod
    def handle(
        cls, name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        raise not_returned(next(x.block for x in tree_leaves((args, kwargs)) if type(x) is cls))


def not_returned(block: str) -> IsotrainError:
    return IsotrainError(
        f"{user_line()} uses a tensor that the block {block!r} stored instead of returning it, "
        "which a pipeline cannot carry. Return it."
    )


def value_of(tensor: Tensor) -> Tensor:
    value = tensor.value if isinstance(tensor, Staged) else tensor
    assert value is not None, "only the running stage asks"
    if tensor.requires_grad and tensor.is_leaf and not value.requires_grad:
        # `requires_grad_()` reaches only the placeholder.
        value.requires_grad_()
    return value


def link(make: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Any:
    anchor = torch.empty(0, requires_grad=True, device="cpu")
    return _Link.apply(make, anchor, *(tensor for tensor in inputs if tensor.requires_grad))  # type: ignore[no-untyped-call]


class _Link(torch.autograd.Function):
    """An edge that carries order, and no gradient."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.inputs = len(inputs)
        return make()

    @staticmethod
    def backward(ctx: Any, _: Any) -> tuple[None, ...]:
        return (None,) * (1 + int(ctx.inputs))
