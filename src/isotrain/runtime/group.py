"""A process group, and its collectives. A group of one sends nothing."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from isotrain.runtime import exchange, objects
from isotrain.runtime.exchange import Table
from isotrain.runtime.shm.backend import SharedMemoryGroup
from isotrain.runtime.watchdog import Watchdog

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_OPERATIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
# A tensor, and the index of the peer that it goes to or comes from.
Message = tuple[Tensor, int]


class Pending(Protocol):
    """A collective that has started."""

    def wait(self) -> Any: ...


class _Finished:
    def wait(self) -> None:
        """There is nothing to wait for."""


FINISHED = _Finished()


@dataclass
class _Watched:
    group: Group
    works: list[dist.Work]

    def wait(self) -> None:
        # gloo hangs if a send or a receive is waited for twice.
        while self.works:
            self.group.call(self.works.pop(0).wait)
            self.group.watch_device()


@dataclass(eq=False)
class Group:
    """Some ranks, of which this one is `ranks[index]`. Peers are named by their index.

    `traffic` counts the bytes that this rank sends, under the group's name, as a ring would.
    `device` is the accelerator that runs the collectives, or None if the host does.
    """

    name: str
    ranks: tuple[int, ...]
    index: int
    process_group: dist.ProcessGroup | None
    traffic: Counter[str]
    watchdog: Watchdog | None = None
    device: torch.device | None = None

    def __post_init__(self) -> None:
        self._event: torch.Event | None = None

    @property
    def size(self) -> int:
        return len(self.ranks)

    def all_reduce(self, tensor: Tensor, operation: str = "sum", wait: bool = True) -> Pending:
        """Combine `tensor` over the ranks, in place."""
        if self.size == 1:
            return FINISHED
        self._count(2 * tensor.nbytes * (self.size - 1) // self.size, tensor)
        op = _OPERATIONS[operation]
        return self._start(dist.all_reduce, tensor, op, self.process_group, not wait)

    def all_gather(self, whole: Tensor, part: Tensor, wait: bool = True) -> Pending:
        """Fill `whole` with every rank's `part`, which may be this rank's slice of it."""
        if self.size == 1:
            if whole.data_ptr() != part.data_ptr():
                whole.view(-1).copy_(part.view(-1))
            return FINISHED
        self._count(part.nbytes * (self.size - 1), whole, part)
        return self._start(_all_gather, whole.view(-1), part.view(-1), self.process_group, not wait)

    def reduce_scatter(self, part: Tensor, whole: Tensor, wait: bool = True) -> Pending:
        """Fill `part` with this rank's slice of the sum of `whole`."""
        if self.size == 1:
            return self.all_gather(part, whole)
        self._count(part.nbytes * (self.size - 1), whole, part)
        # Unlike its other collectives, torch leaves this one's complex numbers to the backend.
        tensors = (x.view(-1).view(x.dtype.to_real()) for x in (part, whole))
        return self._start(
            _reduce_scatter, *tensors, dist.ReduceOp.SUM, self.process_group, not wait
        )

    def all_to_all(
        self, sent: Tensor, sent_rows: Sequence[int], received_rows: Sequence[int]
    ) -> Tensor:
        """Send consecutive rows to each rank, and return the rows from each, in rank order."""
        if self.size == 1:
            return sent.clone()
        received = sent.new_empty((sum(received_rows), *sent.shape[1:]))
        self._count(sent.nbytes - sent[: sent_rows[self.index]].nbytes, sent)
        rows = (list(received_rows), list(sent_rows))
        self._start(dist.all_to_all_single, received, sent, *rows, self.process_group)
        return received

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Give every rank the `tensor` of rank `source`."""
        if self.size > 1:
            self._count(tensor.nbytes * (self.size - 1) * (self.index == source), tensor)
            self._start(dist.broadcast, tensor, self.ranks[source], self.process_group)

    def send_receive(
        self, sends: Sequence[Message] = (), receives: Sequence[Message] = ()
    ) -> Pending:
        """Start sends and receives that make progress together. Keep the tensors until the wait.

        Under NCCL a send ends only when it is received, and may hold up all later work. So ranks
        that send to each other do it in one call, and all order their calls alike. If only some
        ranks make the first call, `connect` comes before it.
        """
        calls: list[tuple[Any, Tensor, int]] = [(dist.isend, *message) for message in sends]
        calls += [(dist.irecv, *message) for message in receives]
        # A backend that starts them one by one then connects the pairs in one order everywhere.
        calls.sort(key=lambda call: call[2])
        self._count(sum(tensor.nbytes for tensor, _ in sends), *(call[1] for call in calls))
        batch = [
            dist.P2POp(call, tensor, self.ranks[peer], self.process_group)
            for call, tensor, peer in calls
            if tensor.numel()
        ]
        return self._start(dist.batch_isend_irecv, batch) if batch else FINISHED

    def connect(self) -> None:
        """Make NCCL's communicator, which takes all of the group's ranks."""
        if self.device is not None and self.size > 1:
            self._start(
                dist.all_reduce,
                torch.zeros(1, device=self.device),
                dist.ReduceOp.SUM,
                self.process_group,
            )

    def barrier(self) -> None:
        """Wait until every rank is here."""
        if self.size > 1:
            self.call(dist.barrier, self.process_group)

    def gather_numbers(self, numbers: Sequence[int]) -> Table:
        """Every rank's equally long list of integers. For host groups."""
        handle = self.process_group
        if isinstance(handle, SharedMemoryGroup) and handle.can_exchange(numbers):
            gather = handle.exchange
        elif handle is not None and not isinstance(handle, SharedMemoryGroup):
            gather = functools.partial(exchange.all_gather_numbers, handle)
        else:
            table = torch.empty(self.size, len(numbers), dtype=torch.int64, device="cpu")
            self.all_gather(table, torch.tensor(numbers, dtype=torch.int64, device="cpu"))
            return table.tolist()
        self._count(8 * len(numbers) * (self.size - 1))
        found: Table = self.call(gather, numbers)
        return found

    def post_numbers(self, numbers: Sequence[int], after: Future[Table] | None) -> Future[Table]:
        """`gather_numbers` without the wait. It follows the one that was posted before it."""
        handle = self.process_group
        self._count(8 * len(numbers) * (self.size - 1))
        if isinstance(handle, SharedMemoryGroup):
            return handle.start_exchange(numbers)
        return exchange.in_background(lambda: exchange.all_gather_numbers(handle, numbers), after)

    def gather_objects(self, value: Any) -> list[Any]:
        """Every rank's picklable `value`, in rank order."""
        if self.size == 1:
            return [value]
        messages = [b""] * self.size
        self.call(dist.all_gather_object, messages, objects.dumps(value), self.process_group)
        return [objects.loads(message) for message in messages]

    def broadcast_object(self, value: Any, source: int = 0) -> Any:
        """The picklable `value` of rank `source`."""
        if self.size == 1:
            return value
        messages = [objects.dumps(value) if self.index == source else b""]
        self.call(dist.broadcast_object_list, messages, self.ranks[source], self.process_group)
        return value if self.index == source else objects.loads(messages[0])

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call something that waits for this group's ranks, under the watchdog's eye."""
        if self.watchdog is None:
            return function(*arguments)
        return self.watchdog.watch(self.ranks, function, *arguments)

    def watch_device(self, works: Sequence[dist.Work] = ()) -> None:
        """Show the watchdog what the device has yet to finish: NCCL's calls only queue it."""
        if self.device is None or self.watchdog is None:
            return
        if works:
            self.watchdog.watch_queued(self, self.ranks, works[-1].is_completed)
            return
        self._event = self._event or torch.Event(self.device)
        self._event.record()
        self.watchdog.watch_queued(self, self.ranks, self._event.query)

    def _start(self, collective: Callable[..., Any], *arguments: Any) -> Pending:
        started = self.call(collective, *arguments) or []
        works = started if isinstance(started, list) else [started]
        self.watch_device(works)
        return _Watched(self, works) if works else FINISHED

    def _count(self, sent: int, *tensors: Tensor) -> None:
        # gloo would silently reduce the gaps in a strided view.
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise ValueError("Collectives take contiguous tensors.")
        self.traffic[self.name] += sent
