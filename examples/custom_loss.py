"""A loss that depends on the whole batch, and an evaluation, both written as for one device.

isotrain launch -n 2 examples/custom_loss.py
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from isotrain import Engine

CLASSES = 4

engine = Engine(view="global")
torch.manual_seed(0)
labels = torch.multinomial(torch.tensor([0.7, 0.2, 0.07, 0.03]), 1500, replacement=True)
points = torch.randn(CLASSES, 8)[labels] + torch.randn(len(labels), 8)
train = DataLoader(TensorDataset(points[:1000], labels[:1000]), batch_size=128, shuffle=True)
test = DataLoader(TensorDataset(points[1000:], labels[1000:]), batch_size=128)

model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, CLASSES))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
model, optimizer, train, test = engine.prepare(model, optimizer, train, test)


def balanced_focal_loss(logits, y):
    """Each class of the batch counts equally. Under DDP, each rank would count its own rows."""
    errors = F.cross_entropy(logits, y, reduction="none")
    focal = (1 - torch.exp(-errors)) ** 2 * errors
    weights = 1 / torch.bincount(y, minlength=CLASSES)[y]
    return (weights * focal).sum() / weights.sum()


@torch.no_grad()
def evaluate():
    """The 500 rows do not divide into batches, and each is counted once."""
    total, guesses, truths = 0.0, [], []
    for x, y in test:
        logits = model(x)
        total += F.cross_entropy(logits, y).item() * len(x)
        guesses += logits.argmax(1).tolist()
        truths += y.tolist()
    found = [guess for guess, truth in zip(guesses, truths, strict=True) if guess == truth]
    recall = sum(found.count(c) / truths.count(c) for c in range(CLASSES)) / CLASSES
    return f"rows {len(truths)}  test loss {total / len(truths):.4f}  mean recall {recall:.3f}"


for epoch in range(3):
    for x, y in train:
        loss = balanced_focal_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    engine.print(f"epoch {epoch}  loss {loss.item():.4f}  {evaluate()}")
