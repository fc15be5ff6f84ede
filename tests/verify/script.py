"""A user's script, without a seed. Its argument plants a fault."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from isotrain import Engine

fault = sys.argv[1]
engine = Engine()


class CentredGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        # BatchNorm makes the first bias's gradient pure rounding, which Adam turns into steps.
        self.first = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2))
        self.second, self.last = nn.Linear(16, 16), nn.Linear(16, 3)

    def forward(self, x):
        x = self.second(self.first(x)).tanh()
        if fault == "batch mean":
            x = x - x.mean(0)
        if fault == "backward":
            x = CentredGradient.apply(x)
        return self.last(x)


model = Model()
if fault == "start":
    nn.init.constant_(model.last.bias, engine.num_processes)
generator = torch.Generator().manual_seed(engine.process_index if fault == "data" else 0)
data = TensorDataset(torch.randn(23, 5, generator=generator), torch.arange(23) % 3)
rate = 0.01 * (engine.num_processes if fault == "rate" else 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
loader = DataLoader(data, 7, shuffle=True, num_workers=int(fault == "saving"))
model, optimizer, loader = engine.prepare(model, optimizer, loader)
scheduler = engine.prepare(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
engine.load_state("run", missing_ok=True)

for _ in range(2):
    for x, y in loader:
        optimizer.zero_grad()
        engine.backward(F.cross_entropy(model(x), y))
        if fault == "factor" and engine.step >= 1:
            for parameter in model.parameters():
                parameter.grad /= engine.num_processes
        engine.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        scheduler.step()
        if fault == "saving":
            engine.save_state("run", keep=1)
            engine.save_model(model, "out")
            weights = engine.get_state_dict(model)
            if engine.is_main_process:
                torch.save(weights, "weights.pt")
                Path("progress.txt").write_text(str(engine.step))
        if fault == "saving" and len(sys.argv) > 2 and engine.step == 2:
            sys.exit()
