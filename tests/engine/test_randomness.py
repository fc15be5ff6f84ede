import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

from isotrain import IsotrainError
from tests.cases import gpt2, language, llama, table, training
from tests.harness import assert_close, assert_same, run_engine


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(64))

    def forward(self, x):
        return {
            "mask": F.dropout(x, 0.5),
            "noise": torch.randn(len(x), 8),
            "weights": F.dropout(self.weight, 0.5).detach(),
            "coin": torch.rand(()),
        }


class Augmented(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.ones(64), torch.rand(4)


@pytest.mark.quick
def test_rows_draw_independently_and_the_rest_alike():
    def case(engine):
        torch.manual_seed(0)
        model, loader = engine.prepare(Noisy(), DataLoader(Augmented(), 6))
        return [{**model(x), "augmented": extra, "loop": torch.rand(5)} for x, extra in loader]

    first, second = run_engine(case, "dp=2")
    for key in ("mask", "noise", "augmented"):
        rows = torch.cat([step[key] for step in first + second])
        assert len(rows.unique(dim=0)) == 12
    for key in ("weights", "coin", "loop"):
        assert all(torch.equal(a[key], b[key]) for a, b in zip(first, second, strict=True))
        assert not torch.equal(first[0][key], first[1][key])


def encoder():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.2, batch_first=True)
    body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    ends = nn.Linear(5, 20), nn.Unflatten(1, (5, 4)), nn.Flatten(), nn.Linear(20, 3)
    return nn.Sequential(*ends[:2], body, *ends[2:]).double()


CASES = {
    "gpt2": (lambda plain: language(lambda: gpt2(dropout=0.2), plain=plain), 1e-5),
    "llama": (lambda plain: language(lambda: llama(attention_dropout=0.3), plain=plain), 1e-5),
    "encoder": (lambda plain: training(encoder, plain=plain, epochs=1), 1e-10),
}


@pytest.mark.parametrize("name", CASES)
def test_exact_random_gives_the_same_dropout_in_every_layout(name):
    if name == "encoder" and not hasattr(torch.overrides, "redispatch_function"):
        pytest.skip("before torch 2.13, dropout inside stock attention is out of reach, and warns")
    make, tolerance = CASES[name]
    (alone,) = run_engine(make(True), "dp=1", exact_random=True)
    options = {"expected": alone, "tolerance": tolerance, "exact_random": True}
    layouts = ["dp=2,zero=3,recompute=full", "pp=2,micro=2", "tp=2", "cp=2", "dp=3"]
    assert_same(make(True), *layouts, **options)
    assert_same(make(False), "micro=3", "dp=2,micro=2", "pp=2,micro=3,recompute=full", **options)


def test_exact_random_drops_at_the_rate_and_changes_each_step():
    def case(engine):
        model = engine.prepare(nn.Dropout(0.25))
        return torch.stack([model(torch.ones(8, 1000)) for _ in range(2)])

    (masks,) = run_engine(case, "dp=1", exact_random=True)
    assert (masks == 0).double().mean().item() == pytest.approx(0.25, abs=0.02)
    assert masks.max().item() == pytest.approx(4 / 3)
    assert len(masks.flatten(0, 1).unique(dim=0)) == 16


def test_dropout_is_stable_under_recomputation():
    case = language(lambda: gpt2(dropout=0.2))
    assert_close(run_engine(case, "dp=2,recompute=full"), run_engine(case, "dp=2"), 1e-6)


def test_draws_for_rows_in_the_loop_are_the_references():
    def case(engine):
        torch.manual_seed(0)
        own, drawn = torch.Generator().manual_seed(1), []
        for x, _ in engine.prepare(DataLoader(table(12), 7)):
            x = x.cpu()
            draws = [
                torch.distributions.Normal(x, 1.0).rsample(),
                torch.distributions.Normal(x, 1.0).sample(),
                torch.distributions.Categorical(logits=x).sample(),
                torch.bernoulli(torch.full(x.shape, 0.5)),
                torch.multinomial(torch.ones(100), len(x), replacement=True),
                torch.randn(x.shape, generator=own),
            ]
            drawn.append(engine.gather(tuple(draws)))
        return drawn

    assert_same(case, "dp=2")


@pytest.mark.parametrize("exact", [False, True])
def test_a_checkpoint_outside_the_forward_pass_repeats_its_dropout(exact):
    def case(engine):
        model = nn.Sequential(nn.Sequential(nn.Linear(5, 64), nn.Dropout(0.5))).double()
        model, loader = engine.prepare(model, DataLoader(table(6), 6))
        for x, _ in loader:
            x.requires_grad_()
            out = checkpoint(model[0], x, use_reentrant=False)
            engine.backward(out.sum())
            assert_close(x.grad, 2 * (out != 0).double() @ model[0][0].weight)
            assert len(engine.gather(out == 0).unique(dim=0)) == 6
        with pytest.raises(IsotrainError, match="around a whole prepared model"):
            engine.backward(checkpoint(model, x, use_reentrant=False).sum())

    run_engine(case, "dp=2", exact_random=exact)
