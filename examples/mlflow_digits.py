"""An ordinary PyTorch and MLflow script. `e2am.autolog()` is the only line that is ours."""

import sys
from pathlib import Path

import mlflow
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import e2am_track as e2am

e2am.autolog()

MODELS = {
    "linear": lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10)),
    "mlp-small": lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
    "mlp-wide": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(64, 768), nn.ReLU(), nn.Linear(768, 768), nn.ReLU(), nn.Linear(768, 10)
    ),
    "cnn": lambda: nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)
    ),
}
EPOCHS = 12

torch.manual_seed(0)
digits = load_digits()
data = TensorDataset(torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target))
training, validation = random_split(data, [0.8, 0.2])
val_images, val_labels = validation[:]

store = f"sqlite:///{Path('mlflow.db').absolute()}"
mlflow.set_tracking_uri(store)
mlflow.set_experiment("digits")

for name, make_model in MODELS.items():
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    with mlflow.start_run(run_name=name):
        mlflow.log_params({"model": name, "epochs": EPOCHS})
        for epoch in range(EPOCHS):
            for images, labels in DataLoader(training, batch_size=32, shuffle=True):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images), labels)
                loss.backward()
                optimizer.step()
            with torch.no_grad():
                accuracy = (model(val_images).argmax(1) == val_labels).float().mean()
            mlflow.log_metrics({"loss": loss.item(), "val_accuracy": accuracy.item()}, step=epoch)

print(f"""
To see the runs:

    {Path(sys.prefix).resolve() / "bin" / "mlflow"} ui --backend-store-uri {store}

Then open http://127.0.0.1:5000, choose Model training, and open the experiment "digits".""")
