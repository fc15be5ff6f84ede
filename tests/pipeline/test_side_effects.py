"""What blocks and models do beside returning a result."""

import logging
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from isotrain import IsotrainError, IsotrainWarning
from tests.cases import classify, table, training
from tests.harness import DEVICE, RankFailure, assert_same, on_device, run_engine
from tests.pipeline.test_recompute import Chain


class Block(nn.Linear):
    def __init__(self, effect=lambda block, y, *args: None):
        super().__init__(5, 5)
        self.effect = effect

    def forward(self, x, *args):
        self.effect(self, y := super().forward(x).tanh(), *args)
        return y


class Caching(Block):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(5.0, device=x.device).cos()
        return super().forward(x * self.table)


class Drawing(Block):
    def forward(self, x):
        return super().forward(x * random.random())


class Reentrant(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


def frozen_inputs():
    model = Chain(Reentrant, lambda block, x: block(x.requires_grad_()))
    model.first.requires_grad_(False)
    return model


def test_caches_pythons_draws_and_inputs_that_are_given_a_gradient():
    def drawing():
        return Chain(Block, lambda block, x: block(x * random.random()))

    cases = [training(make, epochs=1) for make in (lambda: Chain(Caching), drawing, frozen_inputs)]
    assert_same(lambda engine: [case(engine) for case in cases], "pp=2,micro=2")


def test_what_a_pipeline_cannot_follow_is_named():
    def case(engine):
        def run(model):
            model = engine.prepare(model)
            return model, classify(model, on_device(table(4).tensors))

        appending = Chain(lambda: Block(lambda _, y, ys: ys.append(y)), lambda b, x: b(x, []))
        with pytest.raises(IsotrainError, match="changes the tensors in a list"):
            run(appending)

        model, loss = run(Chain(lambda: Block(lambda b, y: setattr(b, "penalty", y.mean()))))
        with pytest.raises(IsotrainError, match="stored instead of returning"):
            loss + model.blocks[1 - engine.process_index].penalty

        model, seen = Chain(Block), []
        model.blocks[1].register_forward_hook(lambda _, args, y: seen.append(y))
        run(model)
        with pytest.raises(IsotrainError, match="covers only one of them"):
            seen[-1].mean()

        with pytest.warns(IsotrainWarning, match="Python's or numpy's generator"):
            run(Chain(Drawing))
        with pytest.warns(IsotrainWarning, match="changes in each forward pass"):
            run(Chain(lambda: nn.utils.parametrizations.spectral_norm(Block())))

    run_engine(case, "pp=2,micro=2")


def test_every_micro_batch_meets_the_same_draw_of_pythons_generator():
    def scaled(block, x):
        return block(x) * random.uniform(0.5, 1.5)

    assert_same(training(lambda: Chain(Block, scaled), plain=False), "micro=2", "pp=2,micro=2")


def test_a_slice_takes_a_later_stages_value_by_assignment_only():
    class Mixing(Chain):
        def forward(self, x):
            early = self.blocks[0](self.first(x)) * 2
            self.run(early, self.blocks[1](early.clone())[:, 0])
            return early

    def assign(early, late):
        early[:, 0] += late

    assert_same(training(lambda: Mixing(Block, assign), epochs=1), "pp=2")
    with pytest.raises(RankFailure, match="does not reach the tensor"):
        run_engine(training(lambda: Mixing(Block, lambda x, y: x[:, 0].add_(y))), "pp=2")


class Balanced(Block):
    def forward(self, x):
        y = super().forward(x)
        return y, torch.stack([y, y.cos()]).mean(1).square().sum()


class WithBalance(Chain):
    def forward(self, x):
        x, first = self.blocks[0](x)
        x, second = self.blocks[1](x)
        return torch.stack([self.first(x), -x]), first + second


def test_the_dimension_of_the_rows_is_carried_through_blocks():
    def loss(model, batch):
        out, balance = model(batch[0])
        scores, lengths = out.log_softmax(2), torch.full_like(batch[1], 2)
        return balance + nn.functional.ctc_loss(scores, batch[1][:, None] + 1, lengths, lengths - 1)

    assert_same(training(lambda: WithBalance(Balanced), loss, epochs=1), "pp=2,micro=2")


def test_a_block_that_fails_on_fake_tensors_logs_nothing():
    class Grouped(nn.Linear):
        def forward(self, x):
            # On fake tensors, this takes only bfloat16.
            wide, weight = (
                x.float().repeat(1, 4)[:, :8].contiguous(),
                torch.ones(1, 8, 8, device=x.device),
            )
            ends = torch.tensor([len(x)], dtype=torch.int32, device=x.device)
            return super().forward(x) + nn.functional.grouped_mm(wide, weight, offs=ends)[:, :5]

    def case(engine):
        records = []
        logging.getLogger("torch._subclasses.fake_tensor").addFilter(records.append)
        with torch.no_grad():
            engine.prepare(Chain(lambda: Grouped(5, 5)))(table(4).tensors[0].to(DEVICE))
        return len(records)

    assert run_engine(case, "pp=2") == [0, 0]
