"""A diffusion model of points on a circle, with an exponential moving average of its weights.

isotrain launch -n 2 --layout zero=3 examples/diffusion.py
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from isotrain import Engine


class Denoiser(nn.Module):
    """Predicts the clean point from a noisy one and the time, which is 0 for no noise."""

    def __init__(self):
        super().__init__()
        layers = [nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2)]
        self.layers = nn.Sequential(*layers)

    def forward(self, x, time):
        return self.layers(torch.cat([x, time], dim=1))


def mix(clean, noise, time):
    return torch.cos(time * torch.pi / 2) * clean + torch.sin(time * torch.pi / 2) * noise


@torch.no_grad()
def sample(denoiser, count=256, steps=10):
    """DDIM. All ranks draw the same noise, and each denoises its share of it."""
    x = torch.randn(count, 2, device=engine.device)
    for step in range(steps, 0, -1):
        time = torch.full((count, 1), step / steps, device=engine.device)
        clean = denoiser(x, time)
        noise = (x - mix(clean, 0, time)) / mix(0, 1, time)
        x = mix(clean, noise, time - 1 / steps)
    return x


engine = Engine(view="global")
torch.manual_seed(0)
loader = DataLoader(2 * F.normalize(torch.randn(4096, 2)), batch_size=128, shuffle=True)
model = Denoiser()
ema = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
# Prepared like the model, the average is sharded like it, and is a part of every checkpoint.
model, ema, optimizer, loader = engine.prepare(model, ema, optimizer, loader)

for epoch in range(3):
    for clean in loader:
        # These are one process's own draws, whatever the layout.
        time, noise = torch.rand(len(clean), 1, device=engine.device), torch.randn_like(clean)
        loss = F.mse_loss(model(mix(clean, noise, time), time), clean)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for average, weight in zip(ema.parameters(), model.parameters(), strict=True):
                average.lerp_(weight, 0.1)
    error = (sample(ema).norm(dim=1) - 2).abs().mean()
    engine.print(f"epoch {epoch}  loss {loss.item():.4f}  off the circle by {error.item():.3f}")
engine.save_model(ema, "out")
