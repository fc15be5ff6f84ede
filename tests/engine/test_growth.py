"""What grows with the model, or with the shapes that a run has seen, by counts."""

import gc
import sys

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from isotrain import models
from tests.harness import run_engine

pytestmark = pytest.mark.cpu


def python_calls(function, *arguments):
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return len(calls)


def test_prepare_is_linear_in_modules():
    def case(engine):
        def stack(depth):
            return nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(depth)))

        return [python_calls(engine.prepare, stack(depth)) for depth in (2, 50, 400)]

    # One rank, since the calls that a wait takes vary.
    ((_, small, large),) = run_engine(case, "micro=2")
    assert large < 8.2 * small


def test_new_shapes_in_a_pipeline_cost_little_and_leave_nothing():
    def case(engine):
        model = models.GPT(vocab_size=16, context=32, width=8, depth=2, heads=2)
        model, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters(), 0.01))

        def steps(lengths):
            for length in lengths:
                tokens = torch.ones(4, length, dtype=torch.long)
                engine.forward_backward(lambda part: model(part, part).loss, tokens)
                optimizer.step()
            gc.collect()
            return len(gc.get_objects())

        before, after = steps(range(3, 8)), steps(range(8, 18))
        return after - before, python_calls(steps, [20]) / python_calls(steps, [20])

    for objects, steps in run_engine(case, "pp=2,micro=2"):
        assert objects < 100
        assert steps < 2


class PeakBytes(TorchDispatchMode):
    """The most bytes that the storages made inside have held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._storages = 0, WeakIdKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            for x in tree_leaves(result):
                if type(x) is torch.Tensor and x.is_cpu:
                    self._storages[x.untyped_storage()] = None
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._storages))
        return result


def test_building_and_loading_hold_a_shard_and_one_tensor(tmp_path):
    def case(engine):
        peaks = []
        for fill in (engine.prepare, lambda model: engine.load_weights(model, tmp_path)):
            with torch.device("meta"):
                # Tensors of 4 MiB, each in a bucket of its own, and two to a block.
                blocks = [[nn.Linear(1024, 1024, bias=False) for _ in range(2)] for _ in range(2)]
                model = nn.Sequential(*(nn.Sequential(*block) for block in blocks))
            with PeakBytes() as memory:
                fill(model)
            peaks.append(memory.peak / 2**20)
            engine.save_model(model, tmp_path)
        return peaks

    for peaks in run_engine(case, "dp=2,zero=3"):
        assert peaks == pytest.approx([8 + 4] * 2, abs=0.1)
