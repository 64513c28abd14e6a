"""Small seeded problems for the Trainer and the adapters."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

QUIET = {"reports": False, "silent": True}


def network(outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, outputs))


def points(rows=50, classes=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 8, generator=generator)
    return x, (x[:, :classes] + 0.5 * torch.randn(rows, classes, generator=generator)).argmax(1)


def loader(*tensors, batch_size=8, **options):
    return DataLoader(TensorDataset(*(tensors or points())), batch_size, **options)


def weights(model):
    return torch.cat([each.detach().flatten().double() for each in model.state_dict().values()])
