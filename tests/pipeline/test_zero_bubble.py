import pytest
import torch
import torch.nn.functional as F
from torch import nn

from isotrain.parallel.pipeline.deferred import DeferredWeightGradients
from isotrain.sharding.sharded import local_elements
from tests.cases import table, training
from tests.harness import PlainPyTorch, assert_same, gradients
from tests.tensor.models import batch_for, build

SCHEDULE = "pp=2,micro=2,schedule=zero-bubble"


def weight_size(root):
    """A root of the later pass is a weight, or stands for a product with one."""
    if "Linear" not in type(root.grad_fn).__name__:
        return root.numel()
    return root.grad_fn.saved_tensors[0].size(1) * root.size(1)


@pytest.mark.parametrize(
    "grids",
    [
        ["tp=1"],
        ["tp=2", "tp=2,sp=true", "cp=2"],
        ["tp=4,tp_mode=2d"],
        ["tp=8,tp_mode=2.5d,depth=2", "tp=8,tp_mode=3d"],
    ],
    ids=" ".join,
)
def test_the_blocks_matrices_get_their_gradients_in_the_later_pass(grids):
    def case(engine):
        model, late = engine.prepare(build("gpt2-nano")), []
        take = DeferredWeightGradients.take

        def watched_take(deferred):
            work = take(deferred)

            def watched():
                seeds = work()
                late.extend(weight_size(root) for root, _ in seeds)
                return seeds

            return watched

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(DeferredWeightGradients, "take", watched_take)
            loss = engine.forward_backward(lambda part: model(**part).loss, batch_for(model))
        if not isinstance(engine, PlainPyTorch):
            # The later pass has the whole of each, so the earlier one computed none of it.
            matrices = [local_elements(p.grad) for p in model.blocks.parameters() if p.ndim == 2]
            assert sum(late) == 2 * sum(g.numel() for g in matrices) > 0
        return loss, gradients(model)

    assert_same(case, *(f"{grid},{SCHEDULE}" for grid in grids))


class Hyper(nn.Module):
    """Multiplies by a computed matrix, whose history the input's gradient needs too."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(5, 5)

    def forward(self, x):
        shared = self.inner(self.inner.weight.tanh())
        return F.linear(self.inner(x).tanh(), shared) + shared[0].sin()


def test_a_computed_matrix_does_not_wait():
    def model():
        torch.manual_seed(0)
        return nn.Sequential(Hyper(), Hyper()).double()

    assert_same(training(model, data=lambda: table(7), epochs=1, plain=False), SCHEDULE)
