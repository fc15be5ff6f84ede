"""Sharding is real: count the bytes that a rank keeps alive, without asking isotrain."""

import gc

import pytest
import torch
from torch import nn

from tests.cases import gpt2, llama, sentences
from tests.harness import DEVICE, RankFailure, assert_close, on_device, run_engine, weights

WIDTH, DEPTH = 256, 8
WEIGHT_BYTES = DEPTH * (WIDTH + 1) * WIDTH * 4


def live_bytes():
    gc.collect()
    with torch._C.DisableTorchFunction():
        plain = [x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter)]
        storages = [x.untyped_storage() for x in plain if x.device.type == DEVICE]
    total = end = 0
    # Storages may overlap: a weight is a window onto its bucket.
    for start, size in sorted((storage.data_ptr(), storage.nbytes()) for storage in storages):
        total += max(start + size - max(start, end), 0)
        end = max(end, start + size)
    return total


def stack():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))


@pytest.mark.parametrize(
    ("layout", "shares"),
    [
        ("dp=4,zero=0", (1, 1, 1)),
        ("dp=4", (1, 1 / 4, 1 / 4)),
        ("dp=4,zero=2", (1, 1 / 4, 1 / 4)),
        pytest.param("dp=3,zero=3", (1 / 3, 1 / 3, 1 / 3), marks=pytest.mark.quick),
        ("dp=4,zero=3,replicas=2", (1 / 2, 1 / 2, 1 / 2)),
        ("pp=2", (1 / 2, 1 / 2, 1 / 2)),
        ("dp=2,pp=2,zero=3", (1 / 4, 1 / 4, 1 / 4)),
    ],
)
def test_bytes_of_weights_gradients_and_state(layout, shares):
    def case(engine):
        gc.freeze()
        sizes = [live_bytes()]
        model = stack()
        model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
        sizes.append(live_bytes())
        engine.backward(model(torch.ones(1, WIDTH, device=DEVICE)).mean())
        sizes.append(live_bytes())
        optimizer.step()
        sizes.append(live_bytes())
        return torch.tensor(sizes).diff() / torch.tensor([1, 1, 2]) / WEIGHT_BYTES

    for found in run_engine(case, layout):
        assert found.tolist() == pytest.approx(shares, abs=0.02)


def test_zero_3_holds_a_few_blocks_at_most():
    def case(engine):
        gc.freeze()
        with torch.device("meta"):
            model = stack()
        sizes = []
        for layer in model:
            layer.reset_parameters = lambda layer=layer: (
                nn.Linear.reset_parameters(layer),
                sizes.append(live_bytes()),
            )
        engine.prepare(model)
        x = torch.ones(1, WIDTH, device=DEVICE)
        for layer in model:
            x = layer(x)
            sizes.append(live_bytes())
            x.register_hook(lambda _: sizes.append(live_bytes()))
        engine.backward(x.mean(), weight=1)
        return max(sizes) / WEIGHT_BYTES

    # A quarter of the weights and of the gradients, and a few blocks in use or in flight.
    assert max(run_engine(case, "dp=4,zero=3")) < 0.5 + 3.5 / DEPTH


def test_reduction_overlaps_the_backward_pass():
    def case(engine):
        model = engine.prepare(stack())
        x, sent = torch.ones(1, WIDTH, device=DEVICE, requires_grad=True), []
        hidden = model[0](x)
        hidden.register_hook(lambda _: sent.append(engine.mesh.traffic["dp"]))
        engine.backward(model[1:](hidden).mean(), weight=1)
        return sent[0] / engine.mesh.traffic["dp"]

    assert min(run_engine(case, "dp=2")) > 0.8


def test_recompute_saves_less():
    def case(engine):
        gc.freeze()
        model = engine.prepare(llama(4))
        batch = on_device(torch.utils.data.default_collate(sentences(8, 32)))
        with torch.profiler.profile(profile_memory=True) as profile:
            loss = model(**batch).loss
        engine.backward(loss)
        return sum(event.self_cpu_memory_usage for event in profile.events())

    kept = [run_engine(case, f"recompute={mode}")[0] for mode in ("none", "selective", "full")]
    assert kept[0] > 1.5 * kept[1] > 3 * kept[2]


@pytest.mark.parametrize("make", [stack, llama, gpt2])
def test_a_meta_model_gets_the_same_first_values_in_every_layout(make):
    def case(engine):
        with torch.device("meta"):
            model = make()
        torch.manual_seed(5)
        return weights(engine.prepare(model))

    (alone,) = run_engine(case, "dp=1")
    assert all(value.isfinite().all() for value in alone.values())
    if make is stack:
        torch.manual_seed(5)
        with torch.device(DEVICE):
            assert_close(alone, weights(stack()), 0)
    for layout in ("dp=2", "dp=3,zero=3", "pp=2"):
        assert_close(run_engine(case, layout)[-1], alone, 0)


def test_a_meta_weight_that_nothing_initialises_is_refused_by_name():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(4, device="meta"))

        def forward(self, x):
            return x * self.gain

    with pytest.raises(RankFailure, match="no values yet: gain"):
        run_engine(lambda engine: engine.prepare(Scaled())(torch.ones(4)), "dp=2,zero=3")
