"""A small run with everything in it that a resume could get wrong."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.harness import weights

STEPS_PER_EPOCH, EPOCHS = 4, 2


class Net(nn.Module):
    def __init__(self, dropout=0.0, width=6):
        super().__init__()
        self.embed = nn.Embedding(11, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 7), nn.Tanh(), nn.Dropout(dropout), nn.Linear(7, width))
            for _ in range(2)
        )
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.never_used = nn.Parameter(torch.randn(3))
        self.blocks[0][0].bias.requires_grad_(False)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(self.norm(hidden))


class Box:
    """A registered object."""

    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def build(engine, optimizer="adamw", dropout=0.0, width=6, seed=0, workers=0):
    seed_all(seed)
    model = Net(dropout, width).double()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    if optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 7], 0.5)
    rows = torch.arange(STEPS_PER_EPOCH * 6 - 1)
    data = TensorDataset(rows % 11, rows * rows % 7)
    loader = DataLoader(data, batch_size=6, shuffle=True, num_workers=workers)
    return engine.prepare(model, optimizer, loader, scheduler)


def train(engine, load=None, save=None, stop=None, blocking=True, each_step=None, **options):
    """The documented loop. With `stop`, it saves after that step and returns."""
    # A resumed run starts from other weights and other random numbers, and must not show it.
    model, optimizer, loader, scheduler = build(engine, seed=1 if load else 0, **options)
    if load:
        engine.load_state(load)
    losses = []
    for _ in range(getattr(loader, "epoch", 0), EPOCHS):
        for tokens, labels in loader:
            scale = 1 + 0.1 * (random.random() + np.random.rand())
            loss = nn.functional.cross_entropy(model(tokens) * scale, labels)
            losses.append(engine.backward(loss).clone())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if each_step:
                each_step(engine)
            if save and stop in (None, engine.step):
                engine.save_state(save, blocking=blocking)
            if stop and engine.step == stop:
                return None
    return {"losses": losses, "weights": weights(model)}


def from_step(result, step):
    return {**result, "losses": result["losses"][step:]}


def one_step(engine, model, optimizer):
    tokens = torch.arange(8, device=engine.device).tensor_split(engine.num_processes)[
        engine.process_index
    ]
    engine.backward(model(tokens).square().mean())
    optimizer.step()
    optimizer.zero_grad()


def flip(file, at=-1):
    data = bytearray(file.read_bytes())
    data[at] ^= 0x10
    file.write_bytes(data)
