"""Layers, optimizers and batches that need special care, or a refusal."""

import copy

import pytest
import torch
from torch import nn

from isotrain import Engine, IsotrainError
from tests.cases import mlp, training
from tests.harness import DEVICE, PlainPyTorch, RankFailure, assert_same, run_engine


def normalised(norm):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), norm(8), nn.Tanh(), nn.Linear(8, 3)).double()


def test_sync_batch_norm_is_one_process_s_batch_norm():
    expected = training(lambda: normalised(nn.BatchNorm1d))(PlainPyTorch())
    assert_same(training(lambda: normalised(nn.SyncBatchNorm)), "dp=2", expected=expected)


class Lookahead(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.inner = torch.optim.SGD(parameters, lr=0.1)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        self.inner.step()


def test_an_optimizer_that_wraps_another_runs_whole_and_is_refused_sharded():
    case = training(optimizer=Lookahead)
    assert_same(case, "dp=2")
    with pytest.raises(RankFailure, match="Lookahead wraps another optimizer"):
        run_engine(case, "dp=2,zero=1")


@pytest.mark.parametrize("option", [{"max_norm": 1.0}, {"scale_grad_by_freq": True}])
def test_embeddings_that_depend_on_the_rows_at_hand_are_refused(option):
    def case(engine):
        engine.prepare(nn.Sequential(nn.Embedding(4, 2, **option)))

    with pytest.raises(RankFailure, match="'0' has max_norm or scale_grad_by_freq"):
        run_engine(case, "dp=2")


def test_micro_batches_refuse_a_batch_whose_rows_come_second():
    def case(engine):
        rows = torch.utils.data.DataLoader(torch.ones(4, 7, 5).double(), 4)
        model, loader = engine.prepare(mlp(), rows)
        engine.forward_backward(lambda x: model(x).mean(), next(iter(loader)).transpose(0, 1))

    with pytest.raises(RankFailure, match="Put the rows first"):
        run_engine(case, "micro=2")


def test_a_plain_backward_pass_through_freed_weights_names_the_remedy():
    def case(engine):
        loss = engine.prepare(mlp())(torch.ones(2, 5, dtype=torch.float64, device=DEVICE)).mean()
        with pytest.raises(IsotrainError, match=r"in place of loss\.backward"):
            loss.backward()

    run_engine(case, "dp=2,zero=3")


@pytest.mark.parametrize("layout", ["dp=2", "dp=2,zero=3"])
def test_a_second_engine_takes_a_copy_of_a_prepared_model_only(layout):
    def case(engine):
        model = engine.prepare(mlp())
        second = Engine(layout) if engine.num_processes > 1 else engine
        if second is not engine:
            with pytest.raises(IsotrainError, match="earlier Engine"):
                second.prepare(model)
        return training(lambda: copy.deepcopy(model))(second)

    assert_same(case, layout)
