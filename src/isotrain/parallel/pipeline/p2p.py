"""P2P communication: send and receive activations between stages, and their gradients back."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor

from isotrain.errors import IsotrainError
from isotrain.parallel.pipeline.schedules import Action, Exchange, Program
from isotrain.parallel.pipeline.staged import Staged, TensorMeta
from isotrain.runtime.group import Message, Pending
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.wrapper import Wrapper


def _plain(value: Tensor | None) -> Tensor | None:
    return value.full_tensor() if isinstance(value, Wrapper) else value


class P2P:
    """Point-to-point messages between stages, in an order that is safe where sends block.

    In the plain loop every rank meets the transfers in the same order, and makes each at once.
    Under a schedule the ranks are at different micro-batches, so an action's tensors are held until
    the exchange that the schedule has for them.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.device = mesh.device
        self.ranks = mesh.along("pp", "pp")
        self.ranks.connect()
        self._hosts = mesh.along("control", "pp", purpose="message sizes", host=True)
        # The latest batch of messages, and the tensors that must outlive it.
        self._in_flight: list[tuple[Pending, list[Message]]] = []
        # Under a schedule: what the running action was sent, and what it is to send.
        self._inbox: deque[Tensor] | None = None
        self._outbox: list[Tensor] = []

    def actions(self, program: Program) -> Generator[Action, None, None]:
        """Yield this rank's actions, and make the exchanges between them."""
        arrived: dict[Action, list[Tensor]] = {}
        try:
            for entry in program:
                if isinstance(entry, Exchange):
                    arrived |= self._exchange(entry)
                    continue
                self._inbox, self._outbox = deque(arrived.pop(entry, ())), []
                yield entry
                if self._inbox:
                    raise _out_of_step()
        finally:
            self._inbox, self._outbox = None, []

    def _exchange(self, exchange: Exchange) -> dict[Action, list[Tensor]]:
        """An action's tensors are known only once it has run, so the hosts tell their sizes."""
        sizes = torch.tensor([len(data) for data in self._outbox], dtype=torch.int64, device="cpu")
        header = [torch.tensor([len(sizes)], device="cpu"), sizes]
        peers = [action.stage % self.ranks.size for action in exchange.sends]
        headers = [(numbers, peer) for peer in peers for numbers in header]
        told = self._hosts.send_receive(headers)
        arriving, receives = {}, []
        for action in exchange.receives:
            peer = (action.stage + (-1 if action.kind == "forward" else 1)) % self.ranks.size
            sizes_there = self._numbers_from(peer, self._numbers_from(peer, 1)[0])
            arriving[action] = [self._buffer(size) for size in sizes_there]
            receives += [(buffer, peer) for buffer in arriving[action]]
        self._start([(data, peer) for peer in peers for data in self._outbox], receives)
        self._in_flight.append((told, headers))
        return arriving

    def _numbers_from(self, peer: int, count: int) -> list[int]:
        numbers = torch.empty(count, dtype=torch.int64, device="cpu")
        self._hosts.send_receive(receives=[(numbers, peer)]).wait()
        return numbers.tolist()

    def _buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def _start(self, sends: list[Message], receives: list[Message]) -> None:
        """A batch that only sends runs beside the work that follows, until the next batch."""
        self.drain()
        self._in_flight.append((self.ranks.send_receive(sends, receives), sends))
        if receives:
            self.drain()

    def drain(self) -> None:
        in_flight, self._in_flight = self._in_flight, []
        for pending, _ in in_flight:
            pending.wait()

    def send_recv(self, source: Staged, stage: int, arrives_here: bool) -> Staged:
        value = _plain(source.value)
        if value is not None and not source.requires_grad:
            value = value.detach()
        moved: Staged
        moved, received = _SendRecv.apply(source, value, self, stage, arrives_here)  # type: ignore[no-untyped-call]
        moved.value, moved.is_weight = received if arrives_here else None, source.is_weight
        return moved

    def broadcast(self, source: Staged) -> Tensor:
        whole: Tensor = _Broadcast.apply(source, _plain(source.value), self)  # type: ignore[no-untyped-call]
        return whole

    def send(self, tensor: Tensor, stage: int) -> None:
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        if not copy.numel():
            return
        data = copy.view(-1).view(torch.uint8)
        if self._inbox is None:
            self._start([(data, stage % self.ranks.size)], [])
        else:
            self._outbox.append(data)

    def receive(self, meta: TensorMeta, stage: int) -> Tensor:
        if not (size := math.prod(meta.shape) * meta.dtype.itemsize):
            return torch.empty(meta.shape, dtype=meta.dtype, device=self.device)
        if self._inbox is None:
            self._start([], [(data := self._buffer(size), stage % self.ranks.size)])
        elif not self._inbox or len(data := self._inbox.popleft()) != size:
            raise _out_of_step()
        # Not a view, so that the model may change it in place.
        return data.view(meta.dtype).view(meta.shape).data


def _out_of_step() -> IsotrainError:
    return IsotrainError(
        "The pipeline's stages disagree on which tensors pass between them. Every rank must run "
        "the same operations on a micro-batch: let no branch in loss_fn depend on the rank."
    )


class _SendRecv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, source: Staged, value: Tensor | None, p2p: P2P, stage: int, arrives: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.p2p, ctx.meta, ctx.stages = p2p, TensorMeta.of(source), (source.stage, stage)
        ctx.leaves, ctx.arrives = value is not None, arrives
        if value is not None:
            p2p.send(value, stage)
        received = torch.empty(0, device=p2p.device)
        if arrives:
            received = p2p.receive(ctx.meta, source.stage)
        return Staged.unlinked(source.runtime, stage, ctx.meta, None), received

    @staticmethod
    def backward(ctx: Any, _: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        p2p, meta, (source, target) = ctx.p2p, ctx.meta, ctx.stages
        if ctx.arrives:
            if gradient is None:
                gradient = torch.zeros(meta.shape, dtype=meta.dtype, device=p2p.device)
            p2p.send(gradient, source)
        returned = p2p.receive(meta, target) if ctx.leaves else None
        return None, returned, None, None, None


class _Broadcast(torch.autograd.Function):
    """Each stage's backward pass yields a term of a plain tensor's gradient; the terms add up."""

    @staticmethod
    def forward(ctx: Any, source: Staged, value: Tensor | None, p2p: P2P) -> Tensor:
        ctx.p2p, ctx.owns = p2p, value is not None
        whole = torch.empty(source.shape, dtype=source.dtype, device=p2p.device)
        if value is not None:
            whole.copy_(value)
        if whole.numel():
            p2p.ranks.broadcast(whole.view(-1).view(torch.uint8), source.stage % p2p.ranks.size)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        ctx.p2p.ranks.all_reduce(total)
        return None, total if ctx.owns else None, None
