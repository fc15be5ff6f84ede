"""Real ranks, forked from a server that has torch imported, and plain PyTorch to compare with.

def case(engine):                # a training loop that returns a nest of tensors
    ...
assert_same(case, "dp=2,zero=3")  # every rank's result equals plain PyTorch's

Both are on `DEVICE`: the CPU, or under `pytest --sim` simulated GPUs.
"""

import contextlib
import dataclasses
import itertools
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import re
import socket
import time
import traceback
import warnings
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map

import isotrain
from tests import simcuda

DEVICE = "cuda" if simcuda.is_installed() else "cpu"
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.preload"])


class RankFailure(Exception):
    """A rank raised, died or did not finish. The message holds its traceback."""


def run_ranks(function, ranks, *args, env=None, timeout=180):
    """Call `function(*args)` on each of `ranks` processes of one job, and list the results."""
    # The server finds what to preload only from the project's folder, and a test may have left it.
    with contextlib.chdir(Path(__file__).parent.parent):
        multiprocessing.forkserver.ensure_running()
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    variables = {
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "GLOO_SOCKET_IFNAME": "lo",
        **(env or {}),
    }
    call = cloudpickle.dumps((function, args))
    processes, pipes, results = [], {}, {}
    try:
        for rank in range(ranks):
            ours, theirs = _FORKS.Pipe()
            own = {**variables, "RANK": rank, "LOCAL_RANK": rank}
            processes.append(_FORKS.Process(target=_rank_main, args=(call, own, theirs)))
            processes[-1].start()
            theirs.close()
            pipes[ours] = rank
        deadline = time.monotonic() + timeout
        while waiting := [pipe for pipe, rank in pipes.items() if rank not in results]:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            if not ready:
                raise RankFailure(f"ranks {[pipes[p] for p in waiting]} ran past {timeout} s")
            for pipe in ready:
                results[pipes[pipe]] = _result(pipe, pipes[pipe])
        return [results[rank] for rank in range(ranks)]
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
        del store


def _result(pipe, rank):
    try:
        succeeded, value = cloudpickle.loads(pipe.recv_bytes())
    except EOFError:
        raise RankFailure(f"rank {rank} died") from None
    if not succeeded:
        raise RankFailure(f"rank {rank} failed:\n{value}")
    return value


def _rank_main(call, variables, pipe):
    os.environ.update({name: str(value) for name, value in variables.items()})
    # Only if need be: after this call and a fork, torch's threads race to rebuild its pool.
    if torch.get_num_threads() > 1:
        torch.set_num_threads(1)
    # As in a script: a loader's workers would otherwise start a fork server of their own.
    multiprocessing.set_start_method("fork", force=True)
    # A warning means that a run may differ from one process, so tests must expect theirs.
    warnings.simplefilter("error", isotrain.IsotrainWarning)
    try:
        function, args = cloudpickle.loads(call)
        message = cloudpickle.dumps((True, on_host(function(*args))))
    except BaseException:
        message = cloudpickle.dumps((False, traceback.format_exc()))
    pipe.send_bytes(message)
    # Leaving now would look like a crash to the ranks that are still at work.
    with contextlib.suppress(EOFError, OSError):
        pipe.recv_bytes()


class PlainPyTorch:
    """Stands where the Engine would, so that a case runs with its Engine lines taken out."""

    process_index, num_processes = 0, 1
    is_main_process = is_local_main_process = True
    clip_grad_norm_ = staticmethod(torch.nn.utils.clip_grad_norm_)
    clip_grad_value_ = staticmethod(torch.nn.utils.clip_grad_value_)

    def __init__(self, device=DEVICE):
        self.device = torch.device(device)

    def prepare(self, *objects, plan=None):
        if self.device.type != "cpu":
            objects = self._on_device(objects)
        return objects[0] if len(objects) == 1 else objects

    def _on_device(self, objects):
        """The `.to(device)` lines of a plain script."""
        for item in objects:
            if isinstance(item, torch.nn.Module):
                item.to(self.device)
        for item in objects:
            if isinstance(item, torch.optim.Optimizer) and item.state:
                item.load_state_dict(item.state_dict())
        loader = torch.utils.data.DataLoader
        return tuple(_Moving(x, self.device) if isinstance(x, loader) else x for x in objects)

    def backward(self, loss, weight=None, **kwargs):
        loss.backward(**kwargs)
        return loss.detach()

    def forward_backward(self, loss_fn, batch):
        loss = loss_fn(batch)
        return self.backward(loss[0] if isinstance(loss, tuple) else loss)

    def gather(self, value):
        return value

    def no_sync(self, model=None):
        return contextlib.nullcontext()


@dataclasses.dataclass
class _Moving:
    loader: torch.utils.data.DataLoader
    device: torch.device

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return (_moved(batch, self.device) for batch in self.loader)


def _moved(nest, device):
    def move(leaf):
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            return dataclasses.replace(leaf, **_moved(vars(leaf), device))
        return leaf.to(device) if isinstance(leaf, torch.Tensor | PackedSequence) else leaf

    return tree_map(move, nest, is_leaf=lambda value: isinstance(value, PackedSequence))


def on_device(nest):
    return nest if DEVICE == "cpu" else _moved(nest, DEVICE)


def on_host(nest):
    return nest if DEVICE == "cpu" else _moved(nest, "cpu")


def weights(model):
    """Whole copies of a model's weights and buffers. Every rank calls it."""
    return {name: value.cpu().clone() for name, value in model.state_dict().items()}


def gradients(model):
    """Whole copies of a model's gradients. Every rank calls it."""
    named = model.named_parameters()
    return {name: None if p.grad is None else p.grad.cpu().clone() for name, p in named}


def run_engine(case, layout, ranks=None, env=None, **settings):
    """Each rank's result of `case(Engine(layout, **settings))`."""
    ranks = ranks or isotrain.Layout.parse(layout).processes
    return run_ranks(lambda: case(isotrain.Engine(layout, **settings)), ranks, env=env)


def assert_same(case, *layouts, tolerance=1e-10, expected=None, env=None, **settings):
    """In each layout, every rank's result of `case(engine)` equals plain PyTorch's."""
    expected = on_host(case(PlainPyTorch())) if expected is None else expected

    def in_turn(some):
        return [case(isotrain.Engine(layout, **settings)) for layout in some]

    # Layouts of one size share a job, since starting ranks costs more than most cases do.
    for ranks, same in itertools.groupby(layouts, lambda x: isotrain.Layout.parse(x).processes):
        some = list(same)
        for rank, results in enumerate(run_ranks(in_turn, ranks, some, env=env)):
            for layout, result in zip(some, results, strict=True):
                try:
                    assert_close(result, expected, tolerance)
                except AssertionError as error:
                    raise AssertionError(f"{layout}, rank {rank}: {error}") from None


def assert_close(result, expected, tolerance=1e-10):
    torch.testing.assert_close(result, expected, atol=tolerance, rtol=tolerance, check_device=False)


def expecting_warning(case, pattern):
    """The case, which under an Engine must give exactly one warning that matches `pattern`."""

    def checked(engine):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = case(engine)
        ours = [str(w.message) for w in caught if w.category is isotrain.IsotrainWarning]
        if not isinstance(engine, PlainPyTorch):
            assert len(ours) == 1 and re.search(pattern, ours[0]), ours
        return result

    return checked
