"""Simulated GPUs for torch's CPU build: sixteen "cuda" devices, and an "nccl" between them.

They have the rules of CUDA and NCCL as we read them, and nothing of their speed or their kernels.
`pytest --sim` runs tests on them, and `python -m tests.simcuda COMMAND` any other program.
"""

import os
import sys
from pathlib import Path

_SITE = str(Path(__file__).parent / "site")


def variables():
    """What gives the simulated GPUs to each Python process that starts with it."""
    path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return {"PYTHONPATH": os.pathsep.join(dict.fromkeys([_SITE, *filter(None, path)]))}


def is_installed():
    return f"{__name__}.device" in sys.modules


def install():
    """Import torch with the simulated GPUs in it. Nothing may have imported it before."""
    # peft imports it if it is there, and it would load its kernels for a real GPU.
    sys.modules["bitsandbytes"] = None
    if not is_installed():
        from . import device, nccl

        # isort: split
        # They import torch, which `device` must be the first to do.
        from . import attention, operators

        device.install()
        nccl.install()
        attention.install()
        operators.install()
