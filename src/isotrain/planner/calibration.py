"""Time this machine's products, operators and collectives. All ranks do it at once, as in a run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import platform
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn

from isotrain import environment
from isotrain.layout import Layout
from isotrain.planner.hardware import PRESETS, Hardware, Link
from isotrain.planner.work import Operation, describe
from isotrain.runtime import host
from isotrain.runtime.group import Group
from isotrain.runtime.job import Job, join
from isotrain.runtime.mesh import Mesh
from isotrain.torch_internals import TorchDispatchMode, without_modes

# Raise this when the way of timing changes, so that cached figures are passed over.
_METHOD = 1
_ROUNDS = 5
_DTYPES = {"fp64": torch.float64, "bf16": torch.bfloat16, "fp16": torch.float16}
# Rows, inputs and outputs of linear layers, from thin to square.
_SHAPES = ((16, 768, 768), (64, 256, 1024), (1024, 64, 256), (256, 384, 384), (512, 512, 768))
# How much longer each side of a GPU's operands is.
_GPU_SCALE = 8
# What a CPU rank's interpreter and libraries take.
_PROCESS_BYTES = 400 << 20


def of_job(job: Job, refresh: bool = False) -> Hardware:
    """This job's machines, from the cache if rank 0 has it. Every rank calls it."""
    mesh = Mesh(job, Layout(dp=job.size))
    path = _cache_file(job.device.type, job.size, job.local_size, torch.get_num_threads())
    hardware: Hardware | None = None if refresh or job.rank else _load(path)
    hardware = mesh.host_world.broadcast_object(hardware)
    if hardware is None:
        with without_modes(), torch.enable_grad():
            hardware = cast(Hardware, mesh.host_world.broadcast_object(_calibrate(mesh)))
        if job.rank == 0:
            _store(path, hardware)
    memory = min(size for (size,) in mesh.host_world.gather_numbers([_memory(job)]))
    return dataclasses.replace(hardware, memory=memory)


def of_this_host(processes: int, refresh: bool = False) -> Hardware:
    """This machine, as `isotrain launch -n processes` would divide it. It may start a small job."""
    from isotrain.launch.notebook import notebook_launcher
    from isotrain.launch.tuning import gpu_count, tuned

    variables = environment.snapshot()
    gpus = gpu_count(variables)
    threads = environment.number("OMP_NUM_THREADS") or int(tuned({}, processes)["OMP_NUM_THREADS"])
    ranks = min(processes, gpus or max(host.cores() // threads, 2))
    path = _cache_file("cuda" if gpus else "cpu", ranks, ranks, threads)
    if refresh or (hardware := _load(path)) is None:
        settings = {"OMP_NUM_THREADS": threads}
        hardware = notebook_launcher(_in_job, (), ranks, layout=f"dp={ranks}", env=settings)
        _store(path, hardware)
    if gpus:
        return hardware
    return dataclasses.replace(
        hardware,
        memory=_host_memory(processes),
        ranks_per_host=processes,
        crowding=processes / ranks,
    )


def _in_job() -> Hardware:
    return of_job(join(), refresh=True)


def _memory(job: Job) -> int:
    if job.device.type == "cuda":
        return int(torch.cuda.get_device_properties(job.device).total_memory)
    return _host_memory(job.local_size)


def _host_memory(ranks: int) -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", name).read_text()))
    return max(total // ranks - _PROCESS_BYTES, total // ranks // 4)


def _cache_file(*facts: Any) -> Path:
    machine = platform.node(), platform.machine(), host.cores(), environment.setting("transport")
    key = xxhash.xxh64_hexdigest(repr((*facts, machine, torch.__version__, _METHOD)).encode())
    return environment.user_cache_folder() / "hardware" / f"{key}.json"


def _load(path: Path) -> Hardware | None:
    try:
        return Hardware.from_values(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError, KeyError):
        return None


def _store(path: Path, hardware: Hardware) -> None:
    # Without a cache that can be written, the next plan calibrates again.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            json.dump(hardware.as_values(), draft, indent=1)
        Path(draft.name).replace(path)


def _calibrate(mesh: Mesh) -> Hardware:
    job, device = mesh.job, mesh.device
    on_gpu = device.type == "cuda"
    scale = _GPU_SCALE if on_gpu else 1
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        timer = _Timer(device)
        exercise = _exercise(device, scale)
        for _ in range(_ROUNDS):
            mesh.host_world.barrier()
            with timer:
                exercise()
        # The fastest, since other processes can only add to a time.
        seconds = {operation: min(times) for operation, times in timer.seconds.items()}
        flops, operand_bandwidth = _fit_products(seconds)
        rates = {"fp32": flops} | {k: flops * r for k, r in _format_ratios(device, scale).items()}
        operators = _rates(seconds, lambda operation: operation.moved * (not operation.flops))
        attention = _rates(seconds, lambda op: op.flops * (op.kind != "product"))
        operators["optimizer"] = _optimizer_bandwidth(device, scale)
        dispatch = _dispatch_seconds(device)

    inside, between = _links(mesh, scale)
    return Hardware(
        name=torch.cuda.get_device_name(device) if on_gpu else "this machine's CPU",
        measured=True,
        gpu=on_gpu,
        memory=_memory(job),
        ranks_per_host=job.local_size,
        flops=rates,
        memory_bandwidth=operators["add"],
        operand_bandwidth=operand_bandwidth,
        attention={kind: rate / flops for kind, rate in attention.items()},
        operators=operators,
        dispatch=dispatch,
        kernel=Hardware.kernel * on_gpu,
        inside_host=inside,
        between_hosts=between,
        # On a CPU, a collective takes its time from the core that computes.
        overlap=Hardware.overlap * on_gpu,
    )


def _timed(function: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start, result = now(), function()
    return now() - start, result


def _fastest(function: Callable[[], Any], device: torch.device, rounds: int = _ROUNDS) -> float:
    function()
    return min(_timed(function, device)[0] for _ in range(rounds))


class _Timer(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device
        self.seconds: dict[Operation, list[float]] = defaultdict(list)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        seconds, result = _timed(lambda: func(*args, **kwargs), self._device)
        name, given = func.overloadpacket.__name__, (*args, *kwargs.values())
        operation = None if func.is_view else describe(name, given, result)
        if operation is not None and (operation.flops or operation.elements >= 1 << 16):
            self.seconds[operation].append(seconds)
        return result


def _exercise(device: torch.device, scale: int) -> Callable[[], None]:
    """The operators that transformers spend their time in, forward and backward."""

    def leaf(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float32, device=device, requires_grad=True)

    layers = [(leaf(m * scale, k * scale), leaf(n * scale, k * scale)) for m, k, n in _SHAPES]
    stream, heads = leaf(512 * scale, 512 * scale), leaf(2 * scale, 4, 128 * scale, 64)
    gain = leaf(512 * scale)
    functions: list[Callable[[Tensor], Tensor]] = [
        *(F.gelu, F.silu, torch.tanh, torch.exp, F.dropout),
        functools.partial(F.gelu, approximate="tanh"),
        lambda x: x.softmax(-1),
        lambda x: x.log_softmax(-1),
        lambda x: F.layer_norm(x, gain.shape, gain, gain),
        lambda x: x.pow(2) * gain + x,
    ]

    def exercise() -> None:
        for x, weight in layers:
            torch.autograd.grad(y := F.linear(x, weight), (x, weight), y)
        for function in functions:
            torch.autograd.grad(function(stream), (stream, gain), stream, allow_unused=True)
        for causal in (False, True):
            mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=causal)
            torch.autograd.grad(mixed, heads, heads)

    return exercise


def _fit_products(seconds: dict[Operation, float]) -> tuple[float, float]:
    """The two rates under which flops and operands' bytes best explain the products' times."""
    products = {op: spent for op, spent in seconds.items() if op.kind == "product"}
    needs = np.array([[op.flops / spent, op.moved / spent] for op, spent in products.items()])
    costs = np.linalg.lstsq(needs, np.ones(len(needs)), rcond=None)[0]
    if costs.min() <= 0:
        return float(np.median(needs[:, 0])), 1e30
    return float(1 / costs[0]), float(1 / costs[1])


def _rates(seconds: dict[Operation, float], amount: Callable[[Operation], int]) -> dict[str, float]:
    return {
        kind: sum(amount(op) for op in seconds if op.kind == kind)
        / sum(spent for op, spent in seconds.items() if op.kind == kind)
        for kind in sorted({op.kind for op in seconds if amount(op)})
    }


def _format_ratios(device: torch.device, scale: int) -> dict[str, float]:
    def seconds(dtype: torch.dtype) -> float:
        # Small, since a CPU without half-precision units can be a hundred times slower at it.
        square = torch.ones(128 * scale * scale, 128 * scale * scale, dtype=dtype, device=device)
        return _fastest(lambda: F.linear(square, square), device, 3)

    single = seconds(torch.float32)
    return {name: single / seconds(dtype) for name, dtype in _DTYPES.items()}


def _optimizer_bandwidth(device: torch.device, scale: int) -> float:
    """Too large for the caches, as a model is. Adam reads four numbers and writes three."""
    weight = nn.Parameter(torch.ones(scale * (3 << 20), dtype=torch.float32, device=device))
    weight.grad = torch.ones_like(weight)
    return 7 * weight.nbytes / _fastest(torch.optim.AdamW([weight], fused=True).step, device, 3)


def _dispatch_seconds(device: torch.device) -> float:
    layers = nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(4, 4), nn.Tanh())))
    layers, x = layers.to(device, torch.float32), torch.ones(2, 2, 4, dtype=torch.float32)
    x, counter = x.to(device), _Counter()  # type: ignore[no-untyped-call]

    def step() -> None:
        torch.autograd.grad(layers(x).sum(), list(layers.parameters()))

    with counter:
        step()
    return _fastest(step, device, 3 * _ROUNDS) / counter.count


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


def _links(mesh: Mesh, scale: int) -> tuple[Link, Link]:
    """Inside a host and between hosts. One that the job does not have is taken from a preset."""
    job, device, assumed = mesh.job, mesh.device, PRESETS["h100"]
    if job.size == 1:
        return assumed.inside_host, assumed.between_hosts
    if job.local_size == job.size:
        return _link(mesh.world, device, scale), assumed.between_hosts
    if job.local_size == 1 or job.size % job.local_size:
        return (link := _link(mesh.world, device, scale)), link
    hosts = Mesh(job, Layout(dp=job.size, replicas=job.size // job.local_size))
    inside, between = (_link(hosts.along("dp", a), device, scale) for a in ("shard", "replicate"))
    return inside, between


def _link(group: Group, device: torch.device, scale: int) -> Link:
    def collectives(count: int) -> dict[str, Callable[[], Any]]:
        part = torch.zeros(count // group.size, dtype=torch.float32, device=device)
        whole, rows = part.repeat(group.size), [len(part)] * group.size
        return {
            "all_reduce": lambda: group.all_reduce(whole),
            "all_gather": lambda: group.all_gather(whole, part),
            "reduce_scatter": lambda: group.reduce_scatter(part, whole),
            "all_to_all": lambda: group.all_to_all(whole, rows, rows),
        }

    short = [_fastest(call, device, 2 * _ROUNDS) for call in collectives(group.size).values()]
    latency, kinds = statistics.median(short), {}
    for kind, call in collectives(scale * scale << 19).items():
        before = group.traffic[group.name]
        seconds = _fastest(call, device)
        sent = (group.traffic[group.name] - before) / (_ROUNDS + 1)
        kinds[kind] = sent / max(seconds - latency, seconds / 2)
    return Link(kinds["all_gather"], latency / (group.size - 1).bit_length(), kinds)
