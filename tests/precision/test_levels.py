"""Autocast, half weights and fp8, alone and in every layout."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from isotrain import Engine, InputError, IsotrainWarning
from tests.cases import STAGES, llama, own_loss, sentences
from tests.harness import DEVICE, assert_close, gradients, on_device, run_ranks, weights
from tests.precision.cases import Net, assert_near, batches, by_hand, loss_of, train

LEVELS = {
    "bf16": (torch.bfloat16, False, 1),
    "bf16,weights=half": (torch.bfloat16, True, 1),
    "fp16,initial_scale=1024": (torch.float16, False, 1024),
    "fp16,weights=half,initial_scale=1024": (torch.float16, True, 1024),
}


def reference(precision):
    dtype, half_weights, scale = LEVELS[precision]
    return by_hand(dtype, half_weights, scale=scale)


def rounding(precision):
    return 3e-3 if "fp16" in precision else 2e-2


@pytest.mark.quick
@pytest.mark.parametrize("precision", LEVELS)
def test_one_process_equals_mixed_precision_by_hand(precision):
    assert_near(train(Engine(precision=precision)), reference(precision), 1e-6)


def test_every_layout_of_two_ranks():
    layouts = [*STAGES, "dp=2,zero=3,micro=2,recompute=full", "dp=2,recompute=selective"]
    layouts += ["tp=2", "pp=2", "pp=2,micro=2,schedule=1f1b", "pp=2,micro=3,schedule=zero-bubble"]
    # Each layout meets both dtypes and both levels, and every two meet all four combinations.
    names = list(LEVELS)
    runs = [(x, names[k]) for i, x in enumerate(layouts) for k in (i % 2, 3 - i % 2)]
    expected = {precision: reference(precision) for precision in LEVELS}
    for results in run_ranks(lambda: [train(Engine(*run)) for run in runs], 2):
        for run, found in zip(runs, results, strict=True):
            assert_near(found, expected[run[1]], rounding(run[1]), run)


def test_llama_in_model_parallel_layouts():
    def case(layout, precision):
        return train(
            Engine(layout, precision), llama, own_loss, lambda: DataLoader(sentences(4), 4)
        )

    precisions = ["bf16,deny=lm_head,deny=silu", "fp16,weights=half,initial_scale=1024"]
    layouts = ["dp=2,zero=3", "tp=2,sp=true", "cp=2", "pp=2,micro=2,schedule=1f1b"]
    runs = [(layout, precision) for layout in layouts for precision in precisions]
    expected = case("micro=1", "fp32")
    for results in run_ranks(lambda: [case(*run) for run in runs], 2):
        for run, found in zip(runs, results, strict=True):
            assert_near(found, expected, rounding(run[1]), run)


def test_half_weights_are_what_modules_see_and_masters_what_the_user_does():
    def case():
        engine, model, seen = Engine("dp=2,zero=1", "bf16,weights=half"), Net(), {}
        before, parameters = weights(model), list(model.parameters())
        for name in ("up", "norm"):
            getattr(model.blocks[0], name).register_forward_hook(
                lambda module, *_, name=name: seen.update({name: module.weight.dtype})
            )
        engine.prepare(model)
        assert model(torch.ones(2, 5, device=DEVICE)).dtype == torch.float32
        assert seen == {"up": torch.bfloat16, "norm": torch.float32}
        assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
        assert_close(weights(model), before, 0)
        return sum(p.to_local().numel() for p in model.blocks[0].up.parameters())

    assert sum(run_ranks(case, 2)) == 32 * 16 + 32


@pytest.mark.quick
def test_masters_keep_updates_too_small_for_a_model_that_came_in_half():
    engine, model = Engine(precision="bf16,weights=half"), nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    model, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters(), lr=2**-12))
    for _ in range(64):
        optimizer.zero_grad()
        engine.backward(model(torch.ones(1, 1, device=DEVICE)).sum())
        optimizer.step()
    assert model(torch.ones(1, 1, device=DEVICE)).item() == 1 - 2**-6


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.cell = nn.GRU(8, 8), nn.LSTMCell(8, 8)

    def forward(self, x):
        return self.cell(self.gru(x)[0])[0]


@pytest.mark.parametrize("dtype", ["bf16", "fp16,initial_scale=64"])
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.BatchNorm1d(8),
        lambda: nn.GroupNorm(2, 8),
        lambda: nn.RMSNorm(8),
        lambda: nn.TransformerEncoderLayer(8, 2, 8, dropout=0),
        lambda: nn.PReLU(),
        Recurrent,
    ],
)
def test_layers_under_half_weights(layer, dtype):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(5, 8), layer(), nn.Linear(8, 3))

    found = train(Engine(precision=f"{dtype},weights=half"), make)
    assert_near(found, train(Engine(), make), 3 * rounding(dtype))


def test_autocast_may_stay_open_across_steps():
    engine = Engine(precision="bf16")
    with engine.autocast():
        ones = torch.ones(2, 2, device=DEVICE)
        assert (ones @ ones).dtype == torch.bfloat16
        found = train(engine)
    assert_near(found, reference("bf16"), 1e-6)


def test_weights_that_do_not_suit_the_precision():
    with pytest.raises(InputError, match=r"'weight' is torch.float16.*weights=half"):
        Engine(precision="fp16").prepare(nn.Linear(2, 2).half())
    with pytest.warns(IsotrainWarning, match="no effect on Linear, whose weights are float64"):
        Engine(precision="bf16").prepare(nn.Linear(2, 2).double())


def test_fp8_equals_torchaos_own_layers_and_keeps_the_parameters():
    float8 = pytest.importorskip("torchao.float8")
    engine, model, batch = Engine(precision="fp8"), Net(), on_device(next(iter(batches())))
    named, theirs = dict(model.named_parameters()), copy.deepcopy(model).to(DEVICE)
    config = float8.Float8LinearConfig(emulate=True, round_scales_to_power_of_2=True)
    float8.convert_to_float8_training(theirs.blocks, config=config)
    for layer in (layer for block in theirs.blocks for layer in (block.up, block.down)):
        layer.forward = torch.autocast(DEVICE, enabled=False)(layer.forward)
        layer.register_forward_pre_hook(lambda _, args: args[0].bfloat16())
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = loss_of(theirs, batch)
    loss.backward()

    assert engine.backward(loss_of(engine.prepare(model), batch)) == loss
    assert_close(gradients(model), gradients(theirs), 0)
    assert all(named[name] is p for name, p in model.named_parameters())
    assert loss != loss_of(Engine(precision="bf16").prepare(Net()), batch)


def test_fp8_in_layouts():
    pytest.importorskip("torchao")
    layouts = ["dp=2,zero=0", "dp=2,zero=3,recompute=full", "pp=2"]
    runs = [(layout, p) for layout in layouts for p in ("fp8", "fp8,weights=half")]

    def case():
        with pytest.raises(InputError, match="Use the layout 'dp=2,zero=3', or bf16"):
            Engine("tp=2", "fp8")
        return [train(Engine(*run), loader=lambda: batches(1)) for run in runs]

    for run, found in zip(runs, run_ranks(case, 2)[1], strict=True):
        assert_near(found, train(Engine(precision=run[1]), loader=lambda: batches(1)), 1e-2, run)
    with pytest.warns(IsotrainWarning, match="leaves all of Linear in bf16"):
        Engine(precision="fp8").prepare(nn.Linear(5, 3))
