"""Two encoders with CLIP's loss. Every other row of the global batch is a negative.

isotrain launch -n 2 examples/contrastive.py
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from isotrain import Engine


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16))
        self.text = nn.Sequential(nn.Linear(24, 64), nn.GELU(), nn.Linear(64, 16))
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, images, texts):
        """The similarity of every image to every text."""
        images, texts = F.normalize(self.image(images)), F.normalize(self.text(texts))
        return self.log_scale.exp() * images @ texts.T


engine = Engine(view="global")
torch.manual_seed(0)
# An "image" and its "text" are two noisy views of one hidden vector.
hidden = torch.randn(1152, 8)
images, texts = (hidden @ torch.randn(8, n) + torch.randn(len(hidden), n) for n in (32, 24))
train = DataLoader(TensorDataset(images[:1024], texts[:1024]), batch_size=128, shuffle=True)
test = DataLoader(TensorDataset(images[1024:], texts[1024:]), batch_size=128)

model = TwoTowers()
optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
model, optimizer, train, test = engine.prepare(model, optimizer, train, test)

for epoch in range(3):
    for batch in train:
        scores = model(*batch)  # 128 × 128, on any number of ranks
        matches = torch.arange(len(scores), device=engine.device)
        loss = (F.cross_entropy(scores, matches) + F.cross_entropy(scores.T, matches)) / 2
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        (scores,) = [model(*batch) for batch in test]
        recall = (scores.argmax(1) == matches).float().mean()
    engine.print(f"epoch {epoch}  loss {loss.item():.4f}  recall@1 of 128: {recall.item():.3f}")
