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
from isotrain.runtime.group import Pending, is_done
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.wrapper import Function, Wrapper
from isotrain.torch_internals import make_wrapper


class Form(NamedTuple):
    """All that other stages know of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Form:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.requires_grad)


class Director(Protocol):
    wires: Wires

    def operate(self, name: str, func: Function, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def everywhere(self, tensor: Staged, reason: str) -> Tensor: ...


class Staged(Wrapper):
    depth = 1
    director: Director
    stage: int
    # None on the ranks, and in the passes, that do not run this stage.
    value: Tensor | None
    # Computed from weights alone, so that it follows the activations and not the reverse.
    is_weight: bool
    arrived: dict[int, Staged]

    @staticmethod
    def unlinked(director: Director, stage: int, form: Form, value: Tensor | None) -> Staged:
        tensor = make_wrapper(Staged, form.shape, form.dtype, director.wires.device)
        tensor.director, tensor.stage, tensor.value = director, stage, value
        tensor.is_weight, tensor.arrived = False, {}
        return tensor

    @staticmethod
    def following(
        inputs: Sequence[Tensor], director: Director, stage: int, form: Form, value: Tensor | None
    ) -> Staged:
        """A value whose backward pass comes before that of `inputs`."""
        if not (form.requires_grad and torch.is_grad_enabled()):
            return Staged.unlinked(director, stage, form, value)
        linked: Staged = link(lambda: Staged.unlinked(director, stage, form, value), inputs)
        return linked

    def check_graph(self) -> None:
        node = self.grad_fn
        if node is not None and node.name() not in ("_LinkBackward", "_HopBackward"):
            raise IsotrainError(
                f"{node.name().removesuffix('Backward')}, a custom autograd function or a "
                "reentrant checkpoint, runs outside the model's blocks, where a pipeline cannot "
                "follow it. Move it into a block, or pass use_reentrant=False."
            )

    def whole(self) -> Tensor:
        return self.director.everywhere(self, "reading a value")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Staged(shape={tuple(self.shape)}, {self.dtype}, on stage {self.stage})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().detach().__reduce_ex__(protocol)

    @classmethod
    def handle(
        cls, name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        for value in (*args, *kwargs.values()):
            for item in value if isinstance(value, list | tuple) else (value,):
                if isinstance(item, Staged):
                    return item.director.operate(name, func, args, kwargs)
        raise IsotrainError(f"A pipeline cannot find its values among the arguments of {name}.")


def value_of(tensor: Tensor) -> Tensor:
    value = tensor.value if isinstance(tensor, Staged) else tensor
    assert value is not None, "only the running stage asks"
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


def _plain(value: Tensor | None) -> Tensor | None:
    return value.whole() if isinstance(value, Wrapper) else value


class Wires:
    """Carries values to neighbouring stages, and their gradients back."""

    def __init__(self, mesh: Mesh) -> None:
        self.device = mesh.device
        self.ranks = mesh.along("pp", "pp")
        # NCCL matches messages by order alone, so each flow between two ranks has its own group.
        self._flows = {
            (gradient, upward): mesh.along("pp", "pp", purpose=f"flow {gradient} {upward}")
            for gradient in (False, True)
            for upward in (False, True)
        }
        self._sent: list[tuple[Pending, Tensor]] = []

    def hop(self, source: Staged, stage: int, arrives_here: bool) -> Staged:
        value = _plain(source.value)
        if value is not None and not source.requires_grad:
            value = value.detach()
        moved: Staged
        moved, received = _Hop.apply(source, value, self, stage, arrives_here)  # type: ignore[no-untyped-call]
        moved.value, moved.is_weight = received if arrives_here else None, source.is_weight
        return moved

    def broadcast(self, source: Staged) -> Tensor:
        whole: Tensor = _Broadcast.apply(source, _plain(source.value), self)  # type: ignore[no-untyped-call]
        return whole

    def send(self, tensor: Tensor, stage: int, gradient: bool) -> None:
        peer = stage % self.ranks.size
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        while self._sent and is_done(self._sent[0][0]):
            self._sent.pop(0)[0].wait()
        if copy.numel():
            flow = self._flows[gradient, self.ranks.index < peer]
            self._sent.append((flow.send(copy.view(-1).view(torch.uint8), peer), copy))

    def receive(self, form: Form, stage: int, gradient: bool) -> Tensor:
        peer = stage % self.ranks.size
        tensor = torch.empty(form.shape, dtype=form.dtype, device=self.device)
        if tensor.numel():
            flow = self._flows[gradient, peer < self.ranks.index]
            flow.receive(tensor.view(-1).view(torch.uint8), peer).wait()
        return tensor

    def drain(self) -> None:
        while self._sent:
            self._sent.pop(0)[0].wait()


class _Hop(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, source: Staged, value: Tensor | None, wires: Wires, stage: int, arrives: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.wires, ctx.form, ctx.stages = wires, Form.of(source), (source.stage, stage)
        ctx.leaves, ctx.arrives = value is not None, arrives
        if value is not None:
            wires.send(value, stage, gradient=False)
        received = torch.empty(0, device=wires.device)
        if arrives:
            received = wires.receive(ctx.form, source.stage, gradient=False)
        return Staged.unlinked(source.director, stage, ctx.form, None), received

    @staticmethod
    def backward(ctx: Any, _: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        wires, form, (source, target) = ctx.wires, ctx.form, ctx.stages
        if ctx.arrives:
            if gradient is None:
                gradient = torch.zeros(form.shape, dtype=form.dtype, device=wires.device)
            wires.send(gradient, source, gradient=True)
        returned = wires.receive(form, target, gradient=True) if ctx.leaves else None
        return None, returned, None, None, None


class _Broadcast(torch.autograd.Function):
    """Each stage's backward pass yields a part of a plain tensor's gradient; the parts add up."""

    @staticmethod
    def forward(ctx: Any, source: Staged, value: Tensor | None, wires: Wires) -> Tensor:
        ctx.wires, ctx.owns = wires, value is not None
        whole = torch.empty(source.shape, dtype=source.dtype, device=wires.device)
        if value is not None:
            whole.copy_(value)
        if whole.numel():
            wires.ranks.broadcast(whole.view(-1).view(torch.uint8), source.stage % wires.ranks.size)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        ctx.wires.ranks.all_reduce(total)
        return None, total if ctx.owns else None, None
