import contextlib
import gc
import random
import re

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import isotrain
from isotrain.cli.trials import MemoryWatch
from isotrain.planner.sample import peek
from tests import cases
from tests.harness import PlainPyTorch, assert_close, run_ranks, weights
from tests.planner.workloads import small


def train(engine):
    """Returns the weights, and the peak bytes of the last step."""
    watch = MemoryWatch(engine.device)
    torch.manual_seed(0)
    model = small().double()
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1024, (16, 32))]
    loader = DataLoader(rows, 8, shuffle=True)
    model, optimizer, loader = engine.prepare(model, cases.sgd(model.parameters()), loader)
    for steps, batch in enumerate(loader):
        with watch if steps else contextlib.nullcontext():
            engine.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
    return weights(model), watch.peak


def test_auto_stays_under_a_limit_that_data_parallelism_exceeds(cache):
    limit = 27 << 20

    def job():
        results = []
        # The first run only warms the libraries up, the planner's among them.
        for settings in ({"memory": limit}, {"layout": "dp=2"}, {"memory": limit}):
            engine = isotrain.Engine(**{"layout": "auto"} | settings)
            gc.collect()
            results.append((*train(engine), str(engine.layout)))
        return results[1:], engine.cost()

    expected, _ = train(PlainPyTorch())
    results = run_ranks(job, 2, env=cache)
    for ((_, plain_peak, _), (trained, peak, layout)), cost in results:
        assert peak < limit < plain_peak
        assert layout == str(cost.layout) == results[0][0][1][2]
        assert cost.peak_bytes == pytest.approx(peak, rel=0.15)
        assert_close(trained, expected)


class Stream(IterableDataset):
    def __init__(self):
        self.rows = iter(cases.table())

    def __iter__(self):
        return self.rows


def test_every_rank_hears_why_auto_cannot_choose(cache):
    def attempt(loader, memory=None, sample=None):
        engine, model = isotrain.Engine("auto", memory=memory), cases.mlp()
        try:
            engine.prepare(model, cases.sgd(model.parameters()), loader, sample=sample)
        except isotrain.IsotrainError as error:
            return str(error)
        return str(engine.layout), sum(1 for _ in loader.dataset)

    def job():
        return [
            attempt(DataLoader(cases.table(), 4), memory=100),
            attempt(DataLoader(cases.table(), 4), memory="lots"),
            attempt(DataLoader(Stream(), 4)),
            attempt(DataLoader(Stream(), 4), sample=torch.zeros(4, 9).double()),
            attempt(DataLoader(Stream(), 4), sample=cases.table()[:4]),
        ]

    for tight, misspelt, stream, wrong, given in run_ranks(job, 2, env=cache):
        assert re.search(r"No layout of 2 processes fits.* too much", tight)
        assert "'lots' is not a size" in misspelt
        assert "stream" in stream and "sample=" in stream
        assert "cannot run the model" in wrong
        assert given[0].startswith("dp=2") and given[1] == 23


class Noisy:
    """Draws from every generator that a dataset might use."""

    def __init__(self):
        self.own = np.random.default_rng(0)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        draws = [index, self.own.random(), random.random(), np.random.rand(), torch.rand(())]
        return torch.tensor(draws)


@pytest.mark.parametrize("has_generator", [False, True])
def test_a_look_at_a_loader_changes_none_of_its_batches(has_generator):
    def batches(looks):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1) if has_generator else None
        loader = DataLoader(Noisy(), 5, shuffle=True, generator=generator)
        assert not looks or peek(loader).rows == 5
        return list(loader)

    assert_close(batches(True), batches(False), 0)
