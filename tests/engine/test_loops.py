"""Loops as people write them, each in a data-parallel, a sharded and a pipelined layout."""

import copy
import io
import itertools
import tempfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.data import DataLoader

from tests.cases import classify, mlp, sgd, table, training
from tests.harness import RankFailure, assert_same, gradients, run_engine, weights

LOOPS = {}


def loop(function):
    """Register `function(engine, model, optimizer, loader)`, which may return more to compare."""

    def case(engine):
        model = mlp()
        prepared = engine.prepare(model, sgd(model.parameters()), DataLoader(table(15), 7, True))
        return function(engine, *prepared), weights(model)

    LOOPS[function.__name__] = case


def with_model(kind):
    def make():
        torch.manual_seed(0)
        return kind().double()

    LOOPS[kind.__name__] = training(make, data=lambda: table(15), epochs=1)


def with_loss(function):
    def loss(model, batch):
        return function(model(batch[0]), *batch)

    LOOPS[function.__name__] = training(loss=loss, data=lambda: table(15), epochs=1)


def update(engine, optimizer, loss):
    optimizer.zero_grad()
    loss = engine.backward(loss)
    optimizer.step()
    return loss


@with_model
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 4, 2), nn.Linear(4, 3)

    def forward(self, x):
        out, (hidden, _) = self.lstm(x.T.unsqueeze(-1))
        return self.head(out.mean(0) + hidden[-1])


@with_model
class Parametrized(nn.Sequential):
    def __init__(self):
        first = parametrizations.weight_norm(nn.Linear(5, 8))
        last = parametrizations.spectral_norm(nn.Linear(8, 3))
        super().__init__(first, nn.ReLU(inplace=True), last)


@with_model
class Functional(nn.Module):
    """Uses one layer's weight outside that layer, and a slice of a table."""

    def __init__(self):
        super().__init__()
        self.offsets = nn.Parameter(torch.randn(1, 9))
        self.layers = nn.ModuleList([nn.Linear(5, 3), nn.Linear(3, 3)])

    def forward(self, x):
        hidden = self.layers[0](x + self.offsets[:, :5])
        hidden += self.layers[1](hidden.tanh())
        return hidden @ self.layers[0].weight[:, :3]


@with_model
class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(5, 5), nn.Linear(5, 5)])

    def forward(self, x):
        for layer in [*self.layers] * 2:
            x = layer(x).tanh()
        return x[:, :3]


@with_loss
def focal(out, x, y):
    each = F.cross_entropy(out, y, reduction="none")
    return ((1 - torch.exp(-each)) ** 2 * each).mean()


@with_loss
def by_dimensions(out, x, y):
    return out.square().sum(1).mean(0).mean() + 0.1 * out.abs().sum(dim=(0, 1))


@with_loss
def averaged_terms(out, x, y):
    terms = [F.cross_entropy(out, y), out.square().mean(), F.l1_loss(out, x[:, :3])]
    return sum(terms) / len(terms)


@with_loss
def by_indexing(out, x, y):
    return -out.log_softmax(1)[torch.arange(len(y)), y].mean()


@with_loss
def likelihood(out, x, y):
    return -torch.distributions.Normal(out, 1.0).log_prob(x[:, :3]).sum(-1).mean()


@with_loss
def through_numpy(out, x, y):
    return F.cross_entropy(out, torch.from_numpy(y.cpu().numpy().copy()).to(out.device))


@with_loss
def balanced_by_size(out, x, y):
    first, second = F.cross_entropy(out, y), out.square().mean()
    return first + second * (first / second).detach()


@with_loss
def diffusion(out, x, y):
    times = torch.randint(1, 10, (x.shape[0],), device=x.device)
    return F.mse_loss(out / times[:, None], torch.randn_like(x)[:, :3])


@loop
def logging(engine, model, optimizer, loader):
    running, kept = 0, []
    assert "Linear" in str(model) and sum(p.numel() for p in model.parameters()) == 419
    for x, y in loader:
        out = model.to(engine.device)(x)
        loss = F.cross_entropy(out, y)
        running += loss.detach()
        torch.save([loss, copy.deepcopy(x)], buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
        update(engine, optimizer, loss)
        kept.append(engine.gather(out.argmax(1) == y))
    return kept


@loop
def evaluating(engine, model, optimizer, loader):
    test, found = engine.prepare(DataLoader(table(5), 4)), []
    for batch in loader:
        with torch.inference_mode():
            found += [engine.gather((model(x).argmax(1) == y).sum()) for x, y in test]
        update(engine, optimizer, classify(model, batch))
    return found


@loop
def gathering_after_the_loop(engine, model, optimizer, loader):
    outputs, correct = [], 0
    with torch.no_grad():
        for x, y in loader:
            outputs.append(model(x))
            for _ in range(400):
                correct += (y == 1).sum()
    joined = engine.gather(torch.cat(outputs).argmax(1))
    return engine.gather(joined), engine.gather(correct), engine.gather(outputs[0].sum(0))


@loop
def a_loss_for_each_of_many_steps(engine, model, optimizer, loader):
    out = model(next(iter(loader))[0])
    return update(engine, optimizer, sum((out - n / 300).square().mean() for n in range(300)) / 300)


@loop
def step_hooks(engine, model, optimizer, loader):
    seen = []
    optimizer.register_step_post_hook(lambda *_: seen.append(weights(model)))
    for batch in loader:
        update(engine, optimizer, classify(model, batch))
    return seen


@loop
def one_batch_many_times(engine, model, optimizer, loader):
    batch = next(iter(loader))
    return [update(engine, optimizer, classify(model, batch)) for _ in range(3)]


@loop
def batches_read_ahead(engine, model, optimizer, loader):
    return [update(engine, optimizer, classify(model, batch)) for batch in reversed(list(loader))]


@loop
def two_loaders(engine, model, optimizer, loader):
    other = itertools.cycle(engine.prepare(DataLoader(table(5), 4)))
    pairs = zip(loader, other, strict=False)
    return [update(engine, optimizer, classify(model, a) + classify(model, b)) for a, b in pairs]


@loop
def two_backward_passes(engine, model, optimizer, loader):
    for x, y in loader:
        out = model(x)
        optimizer.zero_grad(set_to_none=False)
        engine.backward(F.cross_entropy(out, y), retain_graph=True)
        engine.backward(out.square().mean())
        optimizer.step()
    return gradients(model)


@loop
def learnt_task_weights(engine, model, optimizer, loader):
    spreads = nn.Parameter(torch.zeros(2, dtype=torch.float64, device=engine.device))
    optimizer.add_param_group({"params": [spreads]})
    for x, y in loader:
        terms = torch.stack([classify(model, (x, y)), model(x).square().mean()])
        update(engine, optimizer, (terms * torch.exp(-spreads) + spreads).sum())
    return spreads.detach()


@loop
def best_weights_restored(engine, model, optimizer, loader):
    best = copy.deepcopy(model.state_dict())
    average = torch.optim.swa_utils.AveragedModel(model)
    for batch in loader:
        update(engine, optimizer, classify(model, batch))
        average.update_parameters(model)
        model.load_state_dict(best)
        for p in model.parameters():
            p.data.clamp_(-0.3, 0.3)
    update(engine, optimizer, classify(model, batch))
    return weights(average)


@loop
def adversarial_inputs(engine, model, optimizer, loader):
    for x, y in loader:
        (slope,) = torch.autograd.grad(
            F.cross_entropy(model(x.requires_grad_()), y, reduction="sum"), x
        )
        update(engine, optimizer, classify(model, (x.detach() + 0.1 * slope.sign(), y)))


@loop
def calling_a_part(engine, model, optimizer, loader):
    for x, y in loader:
        update(engine, optimizer, F.cross_entropy(model[0](x)[:, :3], y))
    return gradients(model)


@pytest.mark.parametrize("name", LOOPS)
def test_loop(name):
    pipelined = ["pp=2"] * (name != "adversarial_inputs")
    assert_same(LOOPS[name], "dp=2", "dp=2,zero=3", *pipelined)


def test_autograd_across_stages_is_refused():
    with pytest.raises(RankFailure, match="cannot cross pipeline stages"):
        run_engine(LOOPS["adversarial_inputs"], "pp=2")


def test_zipped_loaders_resume_in_their_order():
    def case(engine):
        torch.manual_seed(0)
        model = mlp()
        made = [DataLoader(table(rows), 4, True) for rows in (16, 19)]
        _, optimizer, *loaders = engine.prepare(model, sgd(model.parameters()), *made)
        seen = []
        for first, second in zip(*loaders, strict=False):
            seen.append(update(engine, optimizer, classify(model, first) + classify(model, second)))
            if engine.step == 2:
                engine.save_state(folder)
        engine.load_state(folder)
        pairs = zip(*loaders, strict=False)
        again = [
            update(engine, optimizer, classify(model, a) + classify(model, b)) for a, b in pairs
        ]
        assert again == seen[2:] and len(again) == 2

    with tempfile.TemporaryDirectory() as folder:
        run_engine(case, "dp=2")
