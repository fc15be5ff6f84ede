"""A block's second run repeats its first, whoever asks for it."""

import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.cases import classify, language, llama, table, training
from tests.harness import RankFailure, assert_same, gradients, on_device, run_engine


class Chain(nn.Module):
    def __init__(self, block, run=lambda block, x: block(x)):
        super().__init__()
        torch.manual_seed(0)
        random.seed(0)
        self.first, self.blocks = nn.Linear(5, 5), nn.ModuleList([block(), block()])
        self.run = run
        self.double()

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = self.run(block, x)
        return x


class InPlace(nn.Module):
    """Changes its products: one that torch's counter follows, and two that it does not."""

    def __init__(self):
        super().__init__()
        self.plain, self.biased = nn.Linear(5, 5, bias=False), nn.Linear(5, 5)
        self.recurrent = nn.GRU(5, 5, batch_first=True)
        self.register_buffer("scale", torch.rand(5))

    def forward(self, x):
        x = x[:, None].repeat(1, 2, 1)
        y = self.plain(x)
        y += x
        return self.recurrent(self.biased(y.tanh() * self.scale.clone()).relu_())[0].mean(1)


def test_selective_recomputation_with_buffers_changed_products_and_a_retained_graph():
    def case(engine):
        model = engine.prepare(Chain(InPlace))
        loss = classify(model, on_device(table(4).tensors))
        return engine.backward(loss, retain_graph=True), engine.backward(loss), gradients(model)

    assert_same(case, "recompute=selective")


class Remembering(nn.Linear):
    """Depends on Python's generator, its last call, and a list that grows after the call."""

    def __init__(self):
        super().__init__(5, 5)
        self.memory = 0

    def forward(self, x, earlier):
        mixed = sum(earlier, x) * random.uniform(0.5, 1.5) + self.memory
        self.memory = x.detach()[0]
        return super().forward(mixed).tanh()


def test_recomputation_starts_from_what_the_first_run_found():
    def run(block, x):
        earlier = [x]
        earlier.append(block(x, earlier))
        return earlier[-1]

    assert_same(training(lambda: Chain(Remembering, run)), "recompute=full")


def test_a_cache_that_a_wrapped_model_makes_is_filled_once_or_refused():
    class Wrapping(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = llama()

        def forward(self, **batch):
            return self.inner(**batch)

    assert_same(language(Wrapping), "recompute=full", tolerance=1e-5)
    with pytest.raises(RankFailure, match="with use_cache=False"):
        run_engine(language(Wrapping), "pp=2")


def test_a_models_own_checkpoints_in_a_pipeline():
    def layers():
        return nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))

    class Inside(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = layers()

        def forward(self, x):
            return checkpoint(self.layers, x, use_reentrant=False)

    def around():
        return Chain(layers, lambda block, x: checkpoint(block, x, use_reentrant=False))

    cases = [training(make, epochs=1, plain=False) for make in (around, lambda: Chain(Inside))]
    layouts = ["pp=2", "pp=2,micro=2,schedule=zero-bubble"]
    assert_same(lambda engine: [case(engine) for case in cases], *layouts)


def test_a_models_own_checkpoints_around_frozen_weights():
    def adapted():
        from peft import LoraConfig, get_peft_model

        model = llama()
        model.gradient_checkpointing_enable()
        config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return get_peft_model(model, config)

    assert_same(language(adapted), "pp=2", "tp=2,sp=true", tolerance=1e-5)
