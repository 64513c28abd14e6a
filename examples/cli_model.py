"""A model file for the command line: a small CNN on scikit-learn's digits.

e2am train examples/cli_model.py --epochs 5
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


def block(channels_in, channels_out):
    return nn.Sequential(nn.Conv2d(channels_in, channels_out, 3, padding=1), nn.BatchNorm2d(channels_out), nn.ReLU())


class DigitNet(nn.Sequential):
    def __init__(self):
        super().__init__(block(1, 16), block(16, 32), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10))


def get_model():
    return DigitNet()


def get_loaders():
    digits = load_digits()
    data = TensorDataset(torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target))
    train, validation = random_split(data, [0.8, 0.2], torch.Generator().manual_seed(0))
    return DataLoader(train, batch_size=32, shuffle=True), DataLoader(validation, batch_size=256)


def get_optimizer(model):  # optional; AdamW otherwise
    return torch.optim.AdamW(model.parameters(), lr=2e-3)


def get_loss():  # optional; cross-entropy otherwise
    return nn.CrossEntropyLoss()


if __name__ == "__main__":
    import e2am_track as e2am

    model = get_model()
    e2am.Trainer(model, get_optimizer(model), *get_loaders(), get_loss(), epochs=3).fit()
