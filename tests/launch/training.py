"""The start of a training script, and the weights that plain PyTorch reaches from it."""

import torch

SETUP = """
import torch
torch.manual_seed(0)
rows = torch.utils.data.TensorDataset(torch.randn(22, 4).double(), torch.randn(22, 2).double())
loader = torch.utils.data.DataLoader(rows, batch_size=6, shuffle=True)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)).double()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
"""


def unbroken_weights():
    exec(SETUP, names := {})
    for _ in range(3):
        for inputs, targets in names["loader"]:
            torch.nn.functional.mse_loss(names["model"](inputs), targets).backward()
            names["optimizer"].step()
            names["optimizer"].zero_grad()
    return dict(names["model"].state_dict())
