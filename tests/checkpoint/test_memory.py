"""Saving and loading hold a bounded buffer beside the rank's own state."""

import ctypes
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.harness import DEVICE, run_engine

M_MMAP_THRESHOLD = -3


def rise(call):
    """The bytes by which the process's resident memory peaks above its level before `call`."""

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    call()
    return resident("VmHWM") - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_no_rank_holds_a_second_copy(tmp_path):
    layers, width = 48, 1024
    own = layers * width * width * 4 // 2

    def case(engine):
        if DEVICE != "cpu":
            # Simulated device memory lies in glibc's heap, whose gaps would count as copies.
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        engine.prepare(model)
        return [
            rise(lambda: engine.save_state(tmp_path / "run")),
            rise(lambda: engine.load_state(tmp_path / "run")),
            rise(lambda: engine.save_model(model, tmp_path / "out")),
            rise(lambda: engine.load_weights(model, tmp_path / "out")),
            rise(lambda: engine.save_state(tmp_path / "run", blocking=False)) - own,
            rise(engine.wait_for_save),
        ]

    for rises in run_engine(case, "dp=2,zero=3"):
        assert max(rises) < own / 2, rises
