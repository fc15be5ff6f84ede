import os
import random
import socket
from pathlib import Path
from unittest import mock

import pytest

from tests import simcuda, stores

# Ranks are forked, and a fork after threaded work hangs.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["HF_HUB_OFFLINE"] = "1"
# Most tests start more ranks than a machine has GPUs. `python -m tests.gpu` uses real ones.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# A client of an object store that no test has given a server gets a port of ours that refuses it.
_NO_STORE = socket.socket()
_NO_STORE.bind(("127.0.0.1", 0))
stores.use_endpoint(_NO_STORE.getsockname()[1])

# The folders whose tests also run on simulated GPUs, unless they are marked `cpu`.
SIMULATED = {
    *("accelerate", "checkpoint", "engine", "kernels", "models", "offload", "optim", "pipeline"),
    *("precision", "simcuda", "tensor", "trainer"),
}


def pytest_addoption(parser):
    parser.addoption("--sim", action="store_true", help="run on simulated GPUs")
    parser.addoption(
        "--sample", type=float, default=1.0, metavar="SHARE", help="with --sim, a seeded part"
    )
    parser.addoption("--seed", default="0", help="chooses the sample")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if config.getoption("sim"):
        simcuda.install()
        os.environ.update(simcuda.variables())


@pytest.fixture(autouse=True, scope="session")
def tiny_models_as_large_ones():
    """As on the ranks, for which `preload` does it."""
    with (
        mock.patch("isotrain.kernels.dispatch.LEAST_SIZE", 0),
        mock.patch("isotrain.parallel.data.buckets.LEAST_BYTES", 0),
    ):
        yield


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        needs_gpus = item.get_closest_marker("sim") is not None
        if not config.getoption("sim"):
            return not needs_gpus
        folder = item.path.relative_to(Path(__file__).parent).parts[0]
        suits = folder in SIMULATED and item.get_closest_marker("cpu") is None
        draw = random.Random(config.getoption("seed") + item.nodeid).random()
        # A sample has all of the library's own GPU tests. Those of whole programs take minutes.
        return (suits and needs_gpus) or (
            (suits or needs_gpus) and draw < config.getoption("sample")
        )

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
