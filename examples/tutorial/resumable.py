"""Train a small transformer to predict the next byte of sums such as 12+24=36."""

import signal
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from isotrain import Engine


class Model(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.tokens = nn.Embedding(128, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 256, dropout=0, batch_first=True) for _ in range(4)
        )
        self.head = nn.Linear(width, 128)

    def forward(self, ids):
        x = self.tokens(ids)
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1], ids.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


torch.manual_seed(0)
text = " ".join(f"{a}+{b}={a + b}" for a in range(30) for b in range(30))
rows = torch.tensor(list(text.encode())).unfold(0, size=24, step=24)
loader = DataLoader(rows, batch_size=16, shuffle=True)
model = Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
engine = Engine(view="global")
model, optimizer, loader = engine.prepare(model, optimizer, loader)

engine.load_state("run", missing_ok=True)
for epoch in range(loader.epoch, 2):
    for ids in loader:
        logits = model(ids[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if engine.step % 10 == 0:
            engine.save_state("run", keep=2)
            engine.print(f"epoch {epoch}  step {engine.step}  loss {loss.item():.4f}")
        if "--crash" in sys.argv and engine.step == 15 and engine.process_index == 1:
            signal.raise_signal(signal.SIGKILL)
