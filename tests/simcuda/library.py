"""Compile `device.cpp`, once for each torch, and load it."""

import ctypes
import hashlib
import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path


def _load():
    assert "torch._C" not in sys.modules, "install the simulator before importing torch"
    distribution = importlib.metadata.distribution("torch")
    torch = Path(distribution.locate_file("torch"))
    if (torch / "lib/libtorch_cuda.so").exists():
        sys.exit("The simulated GPUs need a CPU build of torch, and this one has CUDA.")
    source = Path(__file__).with_name("device.cpp")
    digest = hashlib.sha256(source.read_bytes() + distribution.version.encode()).hexdigest()
    built = Path(sys.prefix, f"simcuda-{digest[:12]}.so")
    if not built.exists():
        draft = built.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-w", source, "-o", draft]
        command += [f"-I{torch}/include", f"-I{torch}/include/torch/csrc/api/include"]
        command += [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
        subprocess.run(command, check=True)
        draft.replace(built)
    ctypes.CDLL(str(torch / "lib/libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(built))


library = _load()
library.install()
library.resize_storage.argtypes = library.pin.argtypes = ctypes.c_void_p, ctypes.c_size_t
