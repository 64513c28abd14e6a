"""The Trainer on scikit-learn's digits, with early stopping, an energy budget and TensorBoard curves."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import e2am_track as e2am
from e2am_track.plugins import TensorBoardPlugin
from e2am_track.trainer import EarlyStopping

torch.manual_seed(0)
pixels, labels = load_digits(return_X_y=True)
train, validation = random_split(TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(labels)), [0.8, 0.2])
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

trainer = e2am.Trainer(
    model,
    torch.optim.AdamW(model.parameters(), lr=3e-3),
    DataLoader(train, batch_size=32, shuffle=True),
    DataLoader(validation, batch_size=256),
    epochs=50,
    callbacks=[EarlyStopping(patience=3), TensorBoardPlugin()],
    budget_wh=1,
    project="digits",
    run_name="mlp",
)
result = trainer.fit()
print(f"{result.val_accuracy:.1%} accurate after {len(result.history)} epochs and {result.energy_j:.1f} J")
print(f"Report: {result.run_dir / 'report.html'}")
