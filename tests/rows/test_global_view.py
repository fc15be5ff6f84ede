"""In the global view, a loop that was written for one device gives that device's results."""

import random
import traceback
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from isotrain import Engine, Layout
from tests.cases import mlp, table
from tests.harness import PlainPyTorch, assert_close, gradients, on_host, run_ranks, weights
from tests.rows.loops import CLASSES, LOOPS


def train(engine, loop):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, CLASSES)).double()
    x, t = torch.randn(34, 8).double(), torch.rand(34).double()
    rows = [(x[i], torch.randint(CLASSES, ()), t[i], f"row {i}") for i in range(34)]
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    net, optimizer, loader = engine.prepare(net, optimizer, DataLoader(rows, 12, shuffle=True))
    seen = []
    for batch in loader:
        loss = LOOPS[loop](net, *batch, seen)
        loss.backward()
        seen += [loss.item(), nn.utils.clip_grad_norm_(net.parameters(), 1.0).item()]
        optimizer.step()
        optimizer.zero_grad()
    texts = [each for each in seen if isinstance(each, str)]
    return texts, [each for each in seen if each not in texts], weights(net)


# These differentiate with respect to something other than the weights, which pipelines refuse.
NOT_IN_PIPELINES = {"gradient_penalty", "irm_penalty", "adversarial", "saliency"}
NOT_IN_PIPELINES |= {"gradient_norm_penalty"}


def all_loops(layout):
    results = {}
    for loop in LOOPS:
        try:
            with Engine(layout, view="global") as engine:
                results[loop] = train(engine, loop)
        except Exception:
            results[loop] = traceback.format_exc()
    return results


@pytest.mark.parametrize("layout", ["dp=2", "dp=3,zero=3", "dp=2,tp=2", "dp=2,pp=2,micro=2"])
def test_fifty_losses_and_habits(layout):
    ranks, wrong = run_ranks(all_loops, Layout.parse(layout).processes, layout), {}
    for loop in LOOPS:
        texts, *expected = on_host(train(PlainPyTorch(), loop))
        for result in (rank[loop] for rank in ranks):
            if "pp" in layout and loop in NOT_IN_PIPELINES:
                assert "cannot cross pipeline stages" in result
                continue
            try:
                assert not isinstance(result, str), result
                assert result[0] == texts
                assert_close([*result[1:]], expected, 1e-9)
            except AssertionError as error:
                wrong[loop] = str(error)
    assert not wrong, "\n".join(f"## {loop}: {error}" for loop, error in wrong.items())


def test_a_custom_function_that_was_bound_before_the_engine_is_exact_or_warns():
    class Normalised(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            return z * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient / gradient.norm()

    def case(make_engine):
        apply, engine, net = Normalised.apply, make_engine(), mlp()
        net, loader = engine.prepare(net, DataLoader(table(), 23))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            apply(net(next(iter(loader))[0])).square().mean().backward()
        return gradients(net), any("bound before" in str(each.message) for each in caught)

    for found, has_warned in run_ranks(case, 2, lambda: Engine(view="global")):
        assert has_warned == (torch.__version__ >= "2.14")
        if not has_warned:
            assert_close(found, on_host(case(PlainPyTorch)[0]))
