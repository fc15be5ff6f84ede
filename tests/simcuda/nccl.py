"""NCCL's rules, over gloo.

It takes device tensors of NCCL's dtypes only. A result has no values until `wait`, and a tensor
must not change before then.

Every call blocks until its peers have matched it. That is the worst that a GPU can do: a large
send ends only when it is received, a first message connects its ranks, and under CUDA's lazy
loading a kernel's first launch waits for all running kernels, NCCL's among them. Here any launch
may be a first one, so a program that finishes does not rest on NCCL running beside other work.
"""

import collections
import contextlib
import ctypes
import functools

import torch
import torch.distributed as dist

from . import device
from .library import library

_DTYPES = {
    *(torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
}
# By kind of collective, the calls that this process has made.
calls = collections.Counter()
# The unfinished work inside `queueing`, and the unstarted work inside a batch.
_queue = _batch = None


@contextlib.contextmanager
def queueing():
    """The other extreme: calls and waits return at once, and the host blocks when it next reads.

    For tests of hangs only, since kernels in between compute with values that have not arrived.
    """
    global _queue

    def finish(_):
        while _queue:
            _queue.pop(0).wait()
        library.set_busy(False)

    _queue = []
    with device.calling_on_sync(finish):
        yield
    _queue = None


def _host(tensor):
    """The same memory, as a CPU tensor."""
    if not tensor.is_cuda:
        raise RuntimeError("No backend type associated with device type cpu")
    if tensor.device.index != torch.cuda.current_device():
        raise RuntimeError(f"A tensor on {tensor.device} was given to another GPU's communicator")
    if not tensor.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"Input tensor data type is not supported for NCCL: {tensor.dtype}")
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    assert tensor.untyped_storage().nbytes(), "NCCL was given a freed storage"
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)


def _bytes(tensor):
    if not tensor.numel():
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return tensor.reshape(-1).view(torch.uint8)


class _Work(dist.Work):
    """`transfer` fills `result` from a copy of `source`, and `wait` moves that to `output`."""

    def __init__(self, transfer, source=None, output=None, result=None):
        super().__init__()
        self._output, self._result = output, result
        if output is not None:
            _bytes(_host(output)).fill_(0xFF)
        self._used = [(x, _bytes(_host(x)).clone()) for x in (source, output) if x is not None]
        device.in_flight.update(x.untyped_storage()._cdata for x, _ in self._used)
        if _queue is not None:
            _queue.append(transfer)
            library.set_busy(True)
        elif _batch is not None:
            _batch.append(transfer)
        else:
            transfer.wait()

    def is_completed(self):
        return not _queue

    @device.unobserved()
    def wait(self, timeout=None):
        used, self._used = self._used, []
        for tensor, before in used:
            device.in_flight[tensor.untyped_storage()._cdata] -= 1
            unchanged = torch.equal(_bytes(_host(tensor)), before)
            assert unchanged, "a tensor changed while NCCL was using it"
        if used and self._output is not None:
            _bytes(_host(self._output)).copy_(_bytes(self._result))
        self._output = self._result = None
        return True


def _collective(method):
    @functools.wraps(method)
    @device.unobserved()
    def counted(self, *arguments, **options):
        # Only a lone message has a communicator for its pair. The group's is made by all its ranks.
        is_lone_message = method.__name__ in ("send", "recv") and _batch is None
        if not (self._is_connected or is_lone_message):
            self._gloo.barrier().wait()
            self._is_connected = True
        calls[method.__name__] += 1
        return method(self, *arguments, **options)

    return counted


class Nccl(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout=timeout)
        self._name, self._is_connected = "", False

    @_collective
    def allreduce(self, tensors, opts):
        total = _host(tensors[0]).clone()
        return _Work(self._gloo.allreduce([total], opts), None, tensors[0], total)

    @_collective
    def broadcast(self, tensors, opts):
        value = _bytes(_host(tensors[0]).clone())
        transfer = self._gloo.broadcast([value], opts)
        if opts.rootRank == self.rank():
            return _Work(transfer, tensors[0])
        return _Work(transfer, None, tensors[0], value)

    @_collective
    def all_gather_single(self, whole, part, opts=None):
        assert whole.dtype == part.dtype and whole.numel() == part.numel() * self.size()
        own, parts = _bytes(_host(part).clone()), _bytes(_host(whole).clone())
        transfer = self._gloo.allgather([[*parts.view(self.size(), len(own))]], [own])
        return _Work(transfer, part, whole, parts)

    @_collective
    def reduce_scatter_single(self, part, whole, opts):
        assert whole.dtype == part.dtype and whole.numel() == part.numel() * self.size()
        totals = _host(whole).clone().view(self.size(), part.numel())
        return _Work(self._gloo.allreduce(totals, opts.reduceOp), whole, part, totals[self.rank()])

    @_collective
    def all_to_all_single(self, received, sent, received_rows, sent_rows, opts=None):
        rows = _host(received).clone()
        transfer = self._gloo.alltoall_base(rows, _host(sent).clone(), received_rows, sent_rows)
        return _Work(transfer, sent, received, rows)

    # NCCL has no tags: messages match by their order alone.
    @_collective
    def send(self, tensors, peer, tag):
        return _Work(self._gloo.send([_host(tensors[0]).clone()], peer, 0), tensors[0])

    @_collective
    def recv(self, tensors, peer, tag):
        value = _host(tensors[0]).clone()
        return _Work(self._gloo.recv([value], peer, 0), None, tensors[0], value)

    def barrier(self, opts=None):
        return self._gloo.barrier()

    def getBackendName(self):
        return "nccl"

    def shutdown(self):
        """gloo closes its own sockets."""

    # torch keeps these in its C++ backends, of which this group has none.
    def _set_group_name(self, name):
        self._name = name

    def _set_group_desc(self, description):
        """Nothing reads it."""

    group_name = property(lambda self: self._name)
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    alltoall_base = all_to_all_single


def _batched(start):
    """Messages in one batch make progress together."""

    @functools.wraps(start)
    def batch_isend_irecv(messages):
        global _batch
        _batch = transfers = []
        try:
            works = start(messages)
        finally:
            _batch = None
        for transfer in transfers:
            transfer.wait()
        return works

    return batch_isend_irecv


def _in_place_of_nccl(make_group):
    @functools.wraps(make_group)
    def renamed(*arguments, **options):
        def rename(value):
            return "simulated_nccl" if isinstance(value, str) and value == "nccl" else value

        return make_group(*map(rename, arguments), **{k: rename(v) for k, v in options.items()})

    return renamed


def install():
    dist.Backend.register_backend("simulated_nccl", Nccl, devices=["cuda"])
    dist.batch_isend_irecv = _batched(dist.batch_isend_irecv)
    for name in ("init_process_group", "new_group", "new_subgroups_by_enumeration"):
        setattr(dist, name, _in_place_of_nccl(getattr(dist, name)))
