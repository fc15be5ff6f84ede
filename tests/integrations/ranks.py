"""Many scripts in many layouts, and each under the stock front end, in one job of two ranks.

Importing a front end takes longer than all of its scripts do.
"""

import contextlib
import gc
import importlib
import os
import traceback
from unittest import mock

import torch

from isotrain.runtime.job import join
from isotrain.sharding.sharded import local_elements
from isotrain.torch_internals import without_modes
from tests.harness import assert_close, run_ranks

_OF_THE_JOB = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def _attempt(scripts, name, layout):
    try:
        return getattr(scripts, name)(f"{name}-{layout}")
    except Exception:
        return traceback.format_exc()


def _on_each_rank(module, plain, runs, folder):
    scripts, results = importlib.import_module(f"tests.integrations.{module}"), {}
    os.chdir(folder)
    gc.freeze()
    # A script's variants, which may resume from it, run on the same rank.
    families = [*dict.fromkeys(name.partition("_")[0] for name in plain)]
    own = families[int(os.environ["RANK"]) :: 2]
    alone = {name: value for name, value in os.environ.items() if name not in _OF_THE_JOB}
    with mock.patch.dict(os.environ, alone, clear=True):
        for name in (name for name in plain if name.partition("_")[0] in own):
            results[name, "plain"] = _attempt(scripts, name, "plain")
    scripts.adapt()
    job = join()
    job.users.add(scripts)
    # If the ranks fall out of step, the results so far say why.
    with contextlib.suppress(RuntimeError):
        for name, layout in runs:
            os.environ["ISOTRAIN_LAYOUT"] = layout
            job.barrier()
            results[name, layout] = _attempt(scripts, name, layout)
            # So that all ranks have the same Engines left.
            gc.collect()
            for engine in set(job.users) - {scripts}:
                engine.close()
    return results


class Results:
    """A script takes a folder's name, and returns a dict. Its "split" is not compared.

    The scripts go by name, so that only the ranks import their module.
    """

    def __init__(self, module, plain, runs, folder, env=None):
        env = {"ISOTRAIN_TIMEOUT": os.environ.get("ISOTRAIN_TIMEOUT", 90), **(env or {})}
        self.by_rank = run_ranks(
            _on_each_rank, 2, module, plain, runs, folder, env=env, timeout=500
        )
        self.folder = folder

    def of(self, script, layout):
        found = [results[script, layout] for results in self.by_rank if (script, layout) in results]
        failures = [result for result in found if isinstance(result, str)]
        assert not failures, "\n".join(dict.fromkeys(failures))
        assert len(found) == (1 if layout == "plain" else 2), "An earlier script stopped the job."
        return found

    def assert_same(self, script, layout, reference=None, tolerance=1e-5):
        (expected,) = self.of(reference or script, "plain")
        for result in self.of(script, layout):
            for key in result.keys() - {"split"}:
                try:
                    assert_close(result[key], expected[key], tolerance)
                except AssertionError as error:
                    raise AssertionError(f"{key}: {error}") from None

    def assert_split(self, script, layout, *more):
        """No rank has much more than half of what the layout divides."""
        (whole,) = self.of(script, "plain")
        divided = {"dp=2": ["rows", "state", *more], "zero=3": ["rows", "weights", "state", *more]}
        for result in self.of(script, layout):
            for what in divided.get(layout, ["weights", "state"]):
                assert 0 < result["split"][what] <= 0.65 * whole["split"][what], what


class Meter:
    """Counts the rows that this rank gives a block in training, and the elements that it stores."""

    def __init__(self, block):
        self.rows = 0
        block.register_forward_pre_hook(self._count)

    def _count(self, _, inputs):
        with without_modes():
            self.rows += len(inputs[0]) * torch.is_grad_enabled()

    def read(self, model, optimizer):
        state = [x for entries in optimizer.state.values() for x in entries.values()]
        return {
            "rows": self.rows,
            "weights": sum(local_elements(p).numel() for p in model.parameters()),
            "state": sum(local_elements(x).numel() for x in state if torch.is_tensor(x)),
        }
