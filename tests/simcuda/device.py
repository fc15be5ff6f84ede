"""The Python half of the simulated device: `torch.cuda`, storages, and the host's waits."""

import collections
import contextlib
import ctypes
import os
import traceback
import types

from .library import library

# isort: split
import torch

# Each is called with the cause, whenever the host waits for the device.
on_sync = []
# The storages that collectives are using, by address.
in_flight = collections.Counter()

_DEVICES = 16
_PROPERTIES = types.SimpleNamespace(
    name="Simulated GPU",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)


@contextlib.contextmanager
def counting_syncs():
    """Yields a count of the host's waits for the device, by their cause and their line."""
    counts = collections.Counter()

    def count(cause):
        frames = [f for f in traceback.extract_stack()[:-2] if "/torch/" not in f.filename]
        counts[f"{cause} at " + " < ".join(f"{f.name}:{f.lineno}" for f in frames[:-5:-1])] += 1

    with calling_on_sync(count):
        yield counts


@contextlib.contextmanager
def calling_on_sync(callback):
    on_sync.append(callback)
    library.set_on_sync(_synchronized)
    try:
        yield
    finally:
        on_sync.remove(callback)
        library.set_on_sync(_synchronized if on_sync else None)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _synchronized(cause):
    for callback in on_sync:
        callback(cause.decode())


@contextlib.contextmanager
def unobserved():
    """The simulator's own operations are hidden from modes and from autograd."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def _index(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return library.exchange_device(-1) if index is None else index


def _count():
    return int(os.environ.get("SIMULATED_GPUS", _DEVICES))


class _Stream:
    """A device's one stream."""

    cuda_stream = 0

    def __init__(self, device=None):
        self.device = torch.device("cuda", _index(device))

    def __eq__(self, other):
        return self.device == other.device

    def synchronize(self):
        torch.accelerator.synchronize(self.device)


def install():
    memory = torch.accelerator.memory
    runtime = types.SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: library.pin(address, size) and 0,
        cudaHostUnregister=lambda address: library.pin(address, 0) and 0,
    )
    replacements = {
        "_initialized": True,
        "_lazy_init": lambda: None,
        "init": lambda: None,
        "is_available": lambda: _count() > 0,
        "device_count": _count,
        "current_device": _index,
        "set_device": lambda device: library.exchange_device(_index(device)),
        # Dynamo keeps these in a table, so each must be a function of its own.
        "_exchange_device": lambda index: library.exchange_device(index),
        "_maybe_exchange_device": lambda index: library.exchange_device(index),
        "synchronize": lambda device=None: _Stream(device).synchronize(),
        "current_stream": _Stream,
        "default_stream": _Stream,
        "set_stream": lambda stream: None,
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda *_, **__: True,
        "get_device_capability": lambda device=None: (_PROPERTIES.major, _PROPERTIES.minor),
        "get_device_properties": lambda device=None: _PROPERTIES,
        "get_device_name": lambda device=None: _PROPERTIES.name,
        "cudart": lambda: runtime,
        "check_error": lambda code: None,
        "empty_cache": lambda: None,
        "reset_peak_memory_stats": lambda device=None: memory.reset_peak_memory_stats(device),
        "memory_allocated": lambda device=None: memory.memory_allocated(device),
        "max_memory_allocated": lambda device=None: memory.max_memory_allocated(device),
    }
    for name, value in replacements.items():
        setattr(torch.cuda, name, value)
        if hasattr(torch.cuda.random, name):
            setattr(torch.cuda.random, name, value)
    library.hand_out_default_generators(True)
    torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{n}") for n in range(_DEVICES))
    library.hand_out_default_generators(False)
    _install_storages()


def _install_storages():
    """The CPU build compiles these methods without their CUDA branches."""
    storage = torch.UntypedStorage
    originals = {name: getattr(storage, name) for name in ("resize_", "clone", "copy_", "cpu")}

    def as_bytes(memory):
        return torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)

    def resize_(self, size):
        assert self.resizable(), "Trying to resize storage that is not resizable"
        assert not in_flight[self._cdata], "a storage was resized while NCCL was using it"
        library.resize_storage(self._cdata, size)
        return self

    on_device = {
        "resize_": resize_,
        "clone": lambda self: as_bytes(self).clone().untyped_storage(),
        "cpu": lambda self: as_bytes(self).cpu().untyped_storage(),
        "copy_": lambda self, source, *_: as_bytes(self).copy_(as_bytes(source)).untyped_storage(),
    }

    def method(name):
        def call(*arguments, **options):
            if not any(isinstance(x, storage) and x.is_cuda for x in arguments):
                return originals[name](*arguments, **options)
            with unobserved():
                return on_device[name](*arguments)

        return call

    for name in originals:
        setattr(storage, name, method(name))

    @unobserved()
    def to(self, device, non_blocking):
        return as_bytes(self).to(device).untyped_storage()

    torch.storage._to = to
