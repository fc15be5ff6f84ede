"""Shared memory as a torch.distributed process group."""

# torch's stubs describe the C++ overloads, of which a subclass needs only the main ones.
# mypy: disable-error-code="override, assignment"

from __future__ import annotations

import itertools
import math
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from isotrain.runtime.shm.arrays import NOTHING, Bytes, Reduction, Views
from isotrain.runtime.shm.collectives import SLOT, Collectives
from isotrain.runtime.shm.mail import Mail
from isotrain.runtime.shm.segment import SharedSegment, Unavailable, share
from isotrain.runtime.shm.work import FinishedWork, Lane, QueuedWork, Receiving

Tensors = Sequence[Tensor]


def connect(
    store: dist.Store, index: int, ranks: Sequence[int], timeout: timedelta, spin: bool
) -> SharedMemoryGroup:
    """Make a group on every one of `ranks`, or raise `Unavailable` on every one."""
    segment, group, problem = None, None, ""
    try:
        segment = SharedSegment(
            share(store, index, len(ranks)), index, ranks, timeout.total_seconds()
        )
        group = SharedMemoryGroup(segment, spin)
    except (OSError, Unavailable) as error:
        problem = str(error)
    store.set(f"problem/{index}", f":{problem}")
    problems = store.multi_get([f"problem/{peer}" for peer in range(len(ranks))])
    if (worst := max(problems)[1:]) or group is None:
        if segment is not None:
            segment.close()
        raise Unavailable(worst.decode())
    return group


class SharedMemoryGroup(dist.ProcessGroup):
    """torch calls these methods, from Python and from C++, under the names of 2.11 to 2.13."""

    def __init__(self, segment: SharedSegment, spin: bool) -> None:
        super().__init__(segment.index, segment.size)  # type: ignore[call-arg]
        self._segment = segment
        self._collectives = Collectives(segment)
        self._mail = Mail(segment)
        self._lane = Lane(segment, spin)
        self._finished = FinishedWork([])
        self._names = {"name": "", "description": ""}

    def can_exchange(self, numbers: Sequence[int]) -> bool:
        return 8 * len(numbers) <= SLOT

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's equally long list. Making tensors would take longer than the exchange."""
        table: list[list[int]] = self._lane.run(lambda: self._exchange(numbers))
        return table

    def start_exchange(self, numbers: Sequence[int]) -> Future[list[list[int]]]:
        return self._lane.submit(lambda: self._exchange(numbers))

    def _exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        message = array("q", numbers).tobytes()
        messages = self._collectives.exchange(f"exchange of {len(message)} bytes", message)
        return [array("q", message).tolist() for message in messages]

    def barrier(self, opts: Any = None) -> dist.Work:
        return self._start(opts, [], Views(), [(self._collectives.barrier, "barrier")])

    def broadcast(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        (tensor,), views, source = tensors, Views(), getattr(opts, "rootRank", 0)
        label = _label(f"broadcast from {self._segment.name([source])}", tensor)
        data = views.of(tensor, written=source != self._segment.index)
        return self._start(
            opts, tensors, views, [(self._collectives.broadcast, label, data, source)]
        )

    def allreduce(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        (tensor,) = tensors
        return self.allreduce_coalesced([tensor], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        views, calls = Views(), []
        for tensor in tensors:
            reduce = _reduction(opts, tensor)
            label = _label(f"all-reduce ({reduce.operation})", tensor)
            calls.append((self._collectives.all_reduce, label, views.of(tensor, True), reduce))
        return self._start(opts, tensors, views, calls)

    def reduce(self, tensors: Tensors, opts: Any) -> dist.Work:
        wanted = opts.rootRank == self._segment.index
        return self.allreduce(tensors if wanted else [tensors[0].detach().clone()], opts)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        (results,), (part,), views = outputs, inputs, Views()
        data = views.of(part)
        pieces = self._each(views, results, part, written=True)
        call = (self._collectives.all_gather, _label("all-gather", part), pieces, data)
        return self._start(opts, results, views, [call])

    def all_gather_single(self, whole: Tensor, part: Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([whole], [part], opts)

    def all_gather_single_coalesced(
        self, wholes: Tensors, parts: Tensors, opts: Any = None
    ) -> dist.Work:
        views, calls = Views(), []
        for whole, part in zip(wholes, parts, strict=True):
            pieces, label = self._split(views, whole, part, True), _label("all-gather", part)
            calls.append((self._collectives.all_gather, label, pieces, views.of(part)))
        return self._start(opts, wholes, views, calls)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None
    ) -> dist.Work:
        (part,), (terms,), views = outputs, inputs, Views()
        call = self._scatter_call(views, part, self._each(views, terms, part), opts)
        return self._start(opts, outputs, views, [call])

    def reduce_scatter_single(self, part: Tensor, whole: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([part], [whole], opts)

    def reduce_scatter_single_coalesced(
        self, parts: Tensors, wholes: Tensors, opts: Any = None
    ) -> dist.Work:
        views = Views()
        calls = [
            self._scatter_call(views, part, self._split(views, whole, part, False), opts)
            for part, whole in zip(parts, wholes, strict=True)
        ]
        return self._start(opts, parts, views, calls)

    def all_to_all_single(
        self,
        received: Tensor,
        sent: Tensor,
        received_rows: Sequence[int],
        sent_rows: Sequence[int],
        opts: Any = None,
    ) -> dist.Work:
        views, label = Views(), f"all-to-all of {_dtype([sent, received])}"
        results = self._rows(views.of(received, True), received, received_rows)
        parts = self._rows(views.of(sent), sent, sent_rows)
        call = (self._collectives.all_to_all, label, results, parts)
        return self._start(opts, [received], views, [call])

    def alltoall(self, received: Tensors, sent: Tensors, opts: Any = None) -> dist.Work:
        return self._route("all-to-all", dict(enumerate(received)), dict(enumerate(sent)), opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> dist.Work:
        received = dict(enumerate(outputs[0])) if outputs else {}
        return self._route("gather", received, {opts.rootRank: inputs[0]}, opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> dist.Work:
        sent = dict(enumerate(inputs[0])) if inputs else {}
        return self._route("scatter", {opts.rootRank: outputs[0]}, sent, opts)

    def send(self, tensors: Tensors, peer: int, tag: int) -> dist.Work:
        (tensor,), views = tensors, Views()
        self._mail.send(views.of(tensor), str(tensor.dtype), peer, tag)
        return self._finished

    def recv(self, tensors: Tensors, peer: int | None, tag: int) -> dist.Work:
        (tensor,), views = tensors, Views()
        receipt = self._mail.post(views, views.of(tensor, True), str(tensor.dtype), peer, tag)
        return Receiving(tensors, self._mail, receipt)

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        return self.recv(tensors, None, tag)

    def set_timeout(self, timeout: timedelta) -> None:
        self._segment.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self._lane.close()
        self._segment.close()

    def _get_backend(self, device: torch.device) -> Any:
        """From torch 2.14, `batch_isend_irecv` asks every group for its backend."""
        return self

    def getBackendName(self) -> str:
        return "shm"

    # torch keeps a group's names in its C++ backends, of which this group has none.
    def getGroupName(self) -> str:
        return self._names["name"]

    def setGroupName(self, name: str) -> None:
        self._names["name"] = name

    def getGroupDesc(self) -> str:
        return self._names["description"]

    def setGroupDesc(self, description: str) -> None:
        self._names["description"] = description

    abort = shutdown
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    _set_group_name, group_name = setGroupName, property(getGroupName)
    _set_group_desc, group_desc = setGroupDesc, property(getGroupDesc)

    def _start(
        self, opts: Any, results: Tensors, views: Views, calls: Sequence[tuple[Any, ...]]
    ) -> dist.Work:
        """Run each `(function, *arguments)`, now or in the background."""

        def operation() -> None:
            for function, *arguments in calls:
                function(*arguments)
            views.finish()

        if getattr(opts, "asyncOp", True):
            return QueuedWork(list(results), self._lane.submit(operation), self._lane.hurry)
        self._lane.run(operation)
        return self._finished

    def _scatter_call(
        self, views: Views, part: Tensor, terms: list[Bytes], opts: Any
    ) -> tuple[Callable[..., None], str, Bytes, list[Bytes], Reduction]:
        reduce = _reduction(opts, part)
        label = _label(f"reduce-scatter ({reduce.operation})", part)
        return self._collectives.reduce_scatter, label, views.of(part, True), terms, reduce

    def _route(
        self, name: str, received: dict[int, Tensor], sent: dict[int, Tensor], opts: Any
    ) -> dist.Work:
        views, peers = Views(), range(self._segment.size)
        if max(*received, *sent, 0) not in peers:
            raise ValueError(f"A {name} among {len(peers)} ranks was given more tensors than that.")
        label = f"{name} of {_dtype([*sent.values(), *received.values()])}"
        results = [views.of(received[p], True) if p in received else NOTHING for p in peers]
        parts = [views.of(sent[p]) if p in sent else NOTHING for p in peers]
        call = (self._collectives.all_to_all, label, results, parts)
        return self._start(opts, [*received.values()], views, [call])

    def _each(
        self, views: Views, tensors: Tensors, like: Tensor, written: bool = False
    ) -> list[Bytes]:
        """The bytes of one tensor for each rank, all of the size of `like`."""
        _dtype([like, *tensors])
        if (sizes := [tensor.numel() for tensor in tensors]) != [like.numel()] * self._segment.size:
            raise ValueError(
                f"Expected {self._segment.size} tensors of {like.numel()} elements, not {sizes}."
            )
        return [views.of(tensor, written) for tensor in tensors]

    def _split(self, views: Views, whole: Tensor, part: Tensor, written: bool) -> list[Bytes]:
        """The bytes of `whole`, as one piece of the size of `part` for each rank."""
        _dtype([whole, part])
        if whole.numel() != (size := self._segment.size) * part.numel():
            raise ValueError(
                f"{size} parts of {part.numel()} elements do not make a whole of {whole.numel()}."
            )
        return list(views.of(whole, written).reshape(size, part.nbytes))

    def _rows(self, data: Bytes, tensor: Tensor, rows: Sequence[int]) -> list[Bytes]:
        """`data` cut after each count of rows; with no counts, evenly."""
        size, row = self._segment.size, math.prod(tensor.shape[1:]) * tensor.itemsize
        rows = rows or [len(tensor) // size] * size
        if len(rows) != size or sum(rows) != len(tensor) or min(rows) < 0:
            raise ValueError(f"Cannot cut {len(tensor)} rows into {rows} for {size} ranks.")
        edges = itertools.pairwise([0, *itertools.accumulate(rows)])
        return [data[start * row : stop * row] for start, stop in edges]


def _label(name: str, tensor: Tensor) -> str:
    return f"{name} of {tensor.numel()} {tensor.dtype}"


def _dtype(tensors: Tensors) -> torch.dtype:
    if len(dtypes := {tensor.dtype for tensor in tensors}) > 1:
        raise ValueError(f"A collective takes one dtype, not {sorted(map(str, dtypes))}.")
    return dtypes.pop()


def _reduction(opts: Any, tensor: Tensor) -> Reduction:
    return Reduction("sum" if opts is None else opts.reduceOp.op.name.lower(), tensor.dtype)
