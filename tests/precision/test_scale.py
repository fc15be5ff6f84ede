"""fp16's loss scale."""

import functools
import math

import pytest
import torch
from torch import nn, optim

from isotrain import Engine, IsotrainError, IsotrainWarning
from tests.harness import DEVICE, assert_close, on_device, run_ranks, weights
from tests.precision.cases import Net, batches, loss_of


def run(settings):
    engine, model = Engine(precision=f"fp16,{settings}"), nn.Linear(1, 1)
    return engine, *engine.prepare(model, optim.SGD(model.parameters(), lr=0.01))


def scales(engine, model, optimizer, overflows):
    seen = []
    for overflow in overflows:
        optimizer.zero_grad()
        engine.backward(
            model(torch.ones(1, 1, device=DEVICE)).sum() * (1e9 if overflow == "x" else 1)
        )
        optimizer.step()
        assert engine.step_was_skipped == (overflow == "x")
        seen.append(engine.loss_scale)
    return seen


@pytest.mark.quick
def test_equals_torchs_grad_scaler():
    engine, model = Engine(precision="fp16,initial_scale=1048576,growth_interval=2"), Net()
    model, optimizer = engine.prepare(model, optim.SGD(model.parameters(), lr=0.1))
    scaler, plain = torch.amp.GradScaler(DEVICE, 2.0**20, growth_interval=2), Net().to(DEVICE)
    plain_optimizer, skips = optim.SGD(plain.parameters(), lr=0.1), 0
    for batch in map(on_device, batches(16)):
        optimizer.zero_grad(), plain_optimizer.zero_grad()
        engine.backward(loss_of(model, batch))
        optimizer.step()
        with torch.autocast(DEVICE, torch.float16):
            loss = loss_of(plain, batch)
        scaler.scale(loss).backward()
        scaler.step(plain_optimizer), scaler.update()
        assert engine.loss_scale == scaler.get_scale()
        skips += engine.step_was_skipped
    assert 2 < skips == 16 - engine.step < 12
    assert_close(weights(model), weights(plain), 1e-7)


@pytest.mark.quick
def test_growth_backoff_hysteresis_and_bounds():
    settings = "initial_scale=8,min_scale=2,max_scale=16,growth_interval=2,growth_factor=4"
    seen = scales(*run(f"{settings},hysteresis=2"), "x.xxx....xx")
    assert seen == [8, 8, 4, 2, 2, 2, 8, 8, 16, 16, 8]


def test_resume_keeps_the_scale_and_its_counts(tmp_path):
    settings = "initial_scale=8,growth_interval=3,hysteresis=2"
    for number, (before, after) in enumerate([("xx..", ".x"), (".x", "x.")]):
        unbroken, resumed = run(settings), run(settings)
        scales(*unbroken, before)
        unbroken[0].save_state(tmp_path / str(number))
        resumed[0].load_state(tmp_path / str(number))
        assert scales(*resumed, after) == scales(*unbroken, after)


def test_small_gradients_survive_and_are_published_unscaled():
    engine, model, _ = run("initial_scale=1073741824")
    for _ in range(2):
        engine.backward(model(torch.ones(1, 1, device=DEVICE)).sum() * 2.0**-30)
    assert model.bias.grad.item() == 2.0**-29


def test_an_overflow_on_one_rank_skips_every_optimizer_on_all():
    fused = functools.partial(optim.AdamW, fused=True)

    def case(layout):
        engine, model = Engine(layout, "fp16,initial_scale=64"), Net()
        rest = [*model.blocks.parameters(), *model.head.parameters()]
        optimizers = [fused(rest), optim.SGD(model.stem.parameters(), lr=0.1)]
        _, loader, *_ = engine.prepare(model, batches(3), *optimizers)
        overflow = False

        def spoil(_, __, output):
            # Only the first layer's gradients overflow, and only where its first row is.
            if overflow and engine.is_main_process:
                output.register_hook(lambda gradient: gradient.abs() * 1e9)

        model.stem.register_forward_hook(spoil)
        seen = []
        for overflow, batch in zip([False, True, False], loader, strict=True):  # noqa: B007
            before = weights(model)
            model.zero_grad()
            with engine.no_sync():
                engine.backward(loss_of(model, batch))
            engine.clip_grad_value_(model.parameters(), 0.1)
            skipped = [(o.step(), engine.step_was_skipped)[1] for o in optimizers]
            moved = {not torch.equal(before[k], v) for k, v in weights(model).items()}
            seen.append((skipped, moved, engine.loss_scale))
        steps = {state["step"].item() for state in optimizers[0].state.values()}
        return seen, steps, engine.step

    expected = [([False] * 2, {True}, 64), ([True] * 2, {False}, 32), ([False] * 2, {True}, 32)]
    layouts = ["dp=2,zero=0", "dp=2,zero=2", "dp=2,zero=3"]
    for results in run_ranks(lambda: [case(layout) for layout in layouts], 2):
        assert results == [(expected, {2}, 2)] * len(layouts)


def test_optimizers_with_losses_of_their_own_skip_apart():
    engine, first, second = Engine(precision="fp16,initial_scale=8"), Net(), Net()
    optimizers = [optim.SGD(model.parameters(), lr=0.1) for model in (first, second)]
    engine.prepare(first, second, *optimizers)
    batch = on_device(next(iter(batches())))
    engine.backward(loss_of(first, batch))
    engine.backward(loss_of(second, batch) * math.inf)
    assert [(o.step(), engine.step_was_skipped)[1] for o in optimizers] == [False, True]
    assert engine.loss_scale == 4


@pytest.mark.quick
@pytest.mark.parametrize(
    ("turns", "expected"), [("01" * 4, [4, 4, 4, 8, 8, 8, 8, 16]), ("0001", [4, 4, 8, 8])]
)
def test_a_round_of_several_optimizers_counts_once(turns, expected):
    engine = Engine(precision="fp16,initial_scale=4,growth_interval=2")
    models = [nn.Linear(1, 1) for _ in range(2)]
    pairs = [engine.prepare(model, optim.SGD(model.parameters(), lr=0.01)) for model in models]
    assert [scales(engine, *pairs[int(turn)], ".")[0] for turn in turns] == expected


def test_a_run_that_only_skips_says_so():
    with pytest.warns(IsotrainWarning, match="skipped at the lowest loss scale"):
        scales(*run("initial_scale=2"), "x" * 9)


def test_lbfgs_is_refused():
    with pytest.raises(IsotrainError, match="LBFGS cannot skip a step"):
        Engine(precision="fp16").prepare(optim.LBFGS(Net().parameters()))
