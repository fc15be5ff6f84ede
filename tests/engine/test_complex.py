"""Complex weights, activations and sums, as in Fourier operators and state-space models."""

import pytest
import torch
from torch import nn

from tests.harness import assert_same, gradients, weights


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(6, 8, dtype=torch.complex128)
        self.down = nn.Linear(8, 6, dtype=torch.complex128)
        self.filter = nn.Parameter(torch.randn(4, 6, dtype=torch.complex128))

    def forward(self, x):
        filtered = torch.fft.ifft(torch.fft.fft(x, dim=1) * self.filter, dim=1)
        return x + self.down((0.1 * self.up(filtered)).tanh())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.gain = nn.Parameter(torch.tensor(1 - 1j, dtype=torch.complex128))

    def forward(self, x):
        x = torch.complex(x, x.sin())
        for block in self.blocks:
            x = block(x)
        x = x * self.gain
        x += 1j
        return x


def case(engine, make=torch.optim.SGD):
    torch.manual_seed(0)
    model, rows = Model(), torch.randn(14, 4, 6, dtype=torch.float64)
    optimizer, loader = make(model.parameters(), lr=0.05), torch.utils.data.DataLoader(rows, 7)
    model, optimizer, loader = engine.prepare(model, optimizer, loader)

    def loss_of(x):
        return ((y := model(x)).mean() * (2 + 1j)).real.sin() + y.abs().square().mean()

    losses = []
    for x in loader:
        optimizer.zero_grad()
        losses.append(engine.forward_backward(loss_of, x))
        losses.append(engine.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
    return losses, gradients(model), weights(model)


@pytest.mark.parametrize("view", ["local", "global"])
def test_every_layout_equals_one_process(view):
    pipelines = ("pp=2,micro=2", "pp=2,micro=2,schedule=zero-bubble")
    sharded = ("dp=2,zero=0", "dp=2,micro=2", "dp=2,zero=3", "tp=2", "tp=2,sp=true", "cp=2")
    assert_same(case, *sharded, *pipelines, view=view)


def test_adam_steps_the_two_parts_of_a_shard():
    assert_same(lambda engine: case(engine, torch.optim.Adam), "dp=2", "dp=2,zero=3", "tp=2")
