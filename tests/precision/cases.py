"""Tiny float32 models, and mixed precision written by hand in plain PyTorch."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.cases import sgd
from tests.harness import DEVICE, gradients, on_device, weights


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(5, 16)
        self.blocks = nn.ModuleList(block() for _ in range(2))
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def batches(count=3, rows=7):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count * rows, 5, generator=generator)
    data = torch.utils.data.TensorDataset(x, torch.randint(3, (len(x),), generator=generator))
    return torch.utils.data.DataLoader(data, rows)


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]).float(), batch[1])


def train(engine, make_model=Net, loss=loss_of, loader=batches):
    model = make_model()
    start = weights(model)
    model, optimizer, loader = engine.prepare(model, sgd(model.parameters()), loader())
    losses = []
    for batch in loader:
        optimizer.zero_grad()
        losses.append(engine.forward_backward(lambda part: loss(model, part), batch))
        optimizer.step()
        assert not engine.step_was_skipped
    return result(model, start, losses)


def by_hand(dtype, half_weights=False, make_model=Net, scale=1.0):
    """Autocast, with a half copy of all but the norms if `half_weights`, and a fixed scale."""
    model = make_model().to(DEVICE)
    start, optimizer, losses = weights(model), sgd(model.parameters()), []
    for batch in map(on_device, batches()):
        working = copy.deepcopy(model)
        for module in working.modules():
            if half_weights and isinstance(module, nn.Linear):
                module.to(dtype)
        with torch.autocast(DEVICE, dtype):
            loss = loss_of(working, batch)
        (loss * scale).backward()
        for master, used in zip(model.parameters(), working.parameters(), strict=True):
            master.grad = used.grad.float() / scale
        optimizer.step()
        losses.append(loss.detach())
    return result(model, start, losses)


def result(model, start, losses):
    updates = {name: value - start[name] for name, value in weights(model).items()}
    return {"losses": torch.stack(losses).cpu(), "gradients": gradients(model), "updates": updates}


def assert_near(found, expected, tolerance, note=""):
    """Losses, gradients and updates each agree as a whole, relative to their size."""
    for key, value in expected.items():
        ours, theirs = (
            torch.cat([t.flatten() for t in (x.values() if isinstance(x, dict) else x)])
            for x in (found[key], value)
        )
        assert ours.dtype == torch.float32
        error = (ours - theirs).norm() / theirs.norm()
        assert error <= tolerance, f"{note}: {key} differ by {error:.1e}"
