"""Classify points by their quadrant, with Lightning.

isotrain launch -n 2 --layout zero=3 examples/lightning_module.py
"""

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from isotrain.integrations.lightning import IsotrainStrategy


class Classifier(lightning.LightningModule):
    def __init__(self, width=32):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(2, width), nn.GELU(), nn.Linear(width, 4))

    def training_step(self, batch, index):
        points, labels = batch
        self.log("loss", loss := F.cross_entropy(self.layers(points), labels), prog_bar=True)
        return loss

    def validation_step(self, batch, index):
        points, labels = batch
        self.log("accuracy", (self.layers(points).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.03)


def quadrants(count):
    points = torch.randn(count, 2)
    return TensorDataset(points, ((points > 0) * torch.tensor([1, 2])).sum(1))


lightning.seed_everything(0)
training, held_out = DataLoader(quadrants(640), 64, shuffle=True), DataLoader(quadrants(200), 64)
trainer = lightning.Trainer(strategy=IsotrainStrategy(), max_epochs=2, log_every_n_steps=5)
trainer.fit(Classifier(), training, held_out)
trainer.validate(dataloaders=held_out, ckpt_path="best")
