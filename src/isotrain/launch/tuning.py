"""Settings that a process must have from its start: threads, the allocator, visible GPUs."""

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from isotrain.errors import InputError
from isotrain.runtime import host

# By default glibc gives each large tensor back to the kernel, and faults it in again next step.
_ALLOCATOR = {"hugetlb": 1, "mmap_max": 0, "trim_threshold": 1 << 40}
# Cached scraps of aligned blocks keep freed tensors from merging, which costs a fifth more memory.
_ALLOCATOR |= {"tcache_count": 0, "mxfast": 0}
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def gpu_count(variables: Mapping[str, str]) -> int:
    """The GPUs that ranks with these variables would use. Asks torch only if there is a driver."""
    if not _may_use_gpus(variables):
        return 0
    command = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    words = subprocess.run(command, env=variables, capture_output=True, text=True).stdout.split()
    return int(words[-1]) if words and words[-1].isdecimal() else 0


def count_of(word: str, variables: Mapping[str, str]) -> int:
    """A number of ranks as torchrun takes it: a number, `gpu`, `cpu`, or `auto` for either."""
    if word.removeprefix("-").isdecimal():
        return int(word)
    if (word := word.lower()) not in ("auto", "gpu", "cpu"):
        raise InputError(f"Cannot read -n {word}. Give a number, auto, gpu or cpu.")
    gpus = 0 if word == "cpu" else gpu_count(variables)
    if word == "gpu" and not gpus:
        raise InputError("-n gpu asks for a rank for each GPU, but torch finds none. Use -n auto.")
    return gpus or host.cores()


def _may_use_gpus(variables: Mapping[str, str]) -> bool:
    wants_cpu = variables.get("ISOTRAIN_DEVICE", "").lower() == "cpu"
    return not wants_cpu and any(Path(driver).exists() for driver in _GPU_DRIVERS)


def tuned(variables: Mapping[str, str], processes: int) -> dict[str, str]:
    """`variables` with defaults for what the user has not set."""
    result = dict(variables)
    if not result.get("OMP_NUM_THREADS"):
        result["OMP_NUM_THREADS"] = str(max(host.cores() // processes, 1))
    own = result.get("GLIBC_TUNABLES", "")
    is_set = "glibc.malloc." in own or any(name.startswith("MALLOC_M") for name in result)
    if not is_set and not _may_use_gpus(result):
        one_heap = {"arena_max": 1} if result["OMP_NUM_THREADS"] == "1" else {}
        settings = [f"glibc.malloc.{key}={value}" for key, value in (_ALLOCATOR | one_heap).items()]
        result["GLIBC_TUNABLES"] = ":".join(filter(None, [own, *settings]))
    return result
