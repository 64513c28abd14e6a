"""Small real work for tests to measure."""

import json
import time
from pathlib import Path


def burn(cpu_s):
    until = time.thread_time() + cpu_s
    while time.thread_time() < until:
        sum(range(500))


def train(steps, each_step=lambda: None):
    """An ordinary loop on batches of 16. Returns the model."""
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(16, 2))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(torch.randn(16, 8)), torch.randint(2, (16,))).backward()
        each_step()
        optimizer.step()
    return model


def local_runs(folder="results"):
    """Each run's metrics.json, in the order in which they ended."""
    paths = sorted(Path(folder).glob("*/*/metrics.json"), key=lambda path: path.stat().st_mtime_ns)
    return [json.loads(path.read_text()) for path in paths]
