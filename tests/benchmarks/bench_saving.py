"""How close budgets, forecasts and `optimize --measure` come to what then happens."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress

import torch
from torch import nn

import e2am_track as e2am
from tests.benchmarks.tools import ROOT, print_head, print_row

QUIET = {"reports": False, "silent": True, "sinks": ()}
WORKLOADS = {
    "MLP": (lambda: nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10)), (64, 256), 20_000),
    "CNN": (lambda: nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3)), (16, 3, 32, 32), 2000),
    "Transformer": (lambda: nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), (16, 64, 128), 1000),
}


def steps_of(name):
    make, shape, steps = WORKLOADS[name]
    model, batch = make(), torch.randn(shape)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        yield step


def budget_error(name, budget_j):
    with suppress(e2am.BudgetExceeded), e2am.monitor(budget_wh=budget_j / 3600, **QUIET) as run:
        for _ in steps_of(name):
            pass
    return f"{run.result.energy_j / budget_j - 1:+.1%}"


def forecast_error(name):
    steps = WORKLOADS[name][2]
    with e2am.monitor(total_steps=steps, **QUIET) as run:
        for step in steps_of(name):
            if step == steps // 10:
                forecast = run.progress()[2]
    return f"{forecast.energy_j / run.result.energy_j - 1:+.1%} of a {run.result.duration_s:.0f} s run"


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", "e2am_track", *arguments, "--json"], capture_output=True, check=True)
    return json.loads(done.stdout)


def predicted_saving():
    model, epochs = str(ROOT / "examples" / "cli_model.py"), ("--epochs", "100")
    found = command("optimize", model, "--measure", *epochs, "--out", ".")
    both = (("train", model, *epochs), ("train", model, "--config", "optimized.yaml"))
    pairs = [[command(*arguments)["energy_j"] for arguments in both] for _ in range(3)]
    print_head(
        "`--measure` on examples/cli_model.py, 100 epochs", "Predicted saving", "Saving in three pairs of full runs"
    )
    print_row(
        found["config"], f"{found['saving']:.1%}", ", ".join(f"{1 - after / before:.1%}" for before, after in pairs)
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        print_head("Workload", "Stop against a 10 J budget", "Forecast after a tenth")
        for workload in WORKLOADS:
            print_row(workload, budget_error(workload, 10), forecast_error(workload))
        print()
        predicted_saving()
