"""The main job, from an installation outside the checkout. `make installs` runs the slow cases."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.workloads import local_runs

ROOT = Path(__file__).parents[1]
WORK = "sum(range(2_000_000))"
BLOCK = f"with e2am.monitor({{}}) as run:\n    {WORK}\n    run.log({{{{'val_acc': 0.9}}}})"
MLFLOW = f"""
import mlflow
e2am.autolog()
with mlflow.start_run() as run:
    {WORK}
    mlflow.log_metric('val_acc', 0.9)
assert e2am.load('mlflow:' + run.info.run_id)[0].document.summary.quality == 0.9
"""
WANDB = f"""
import wandb
e2am.autolog()
with wandb.init(settings=wandb.Settings(x_disable_stats=True)):
    {WORK}
    wandb.log({{'val_acc': 0.9}})
assert e2am.load('wandb')[0].document.summary.quality == 0.9
"""
TENSORBOARD = BLOCK.format("sinks=[e2am.TensorBoardSink('logs')]") + "\nassert e2am.load('logs')[0].quality == 0.9"
DASHBOARD = BLOCK.format("") + "\nimport os; assert not os.system('venv/bin/e2am dashboard')"
TORCH = """
import torch
e2am.autolog()
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    model(torch.ones(5, 4)).sum().backward()
    optimizer.step()
e2am.active_run().log({'val_acc': 0.9})
assert e2am.active_run().snapshot().forward_flops == 3 * 2 * 5 * 4 * 2
"""
# The extra, what else is installed, and the job.
SLOW = {
    "mlflow": ("mlflow", [], MLFLOW),
    "mlflow-skinny": ("", ["mlflow-skinny"], MLFLOW),
    "oldest-mlflow": ("mlflow", ["mlflow==2.16.0", "setuptools<80"], MLFLOW),
    "wandb": ("wandb", [], WANDB),
    "oldest-wandb": ("wandb", ["wandb==0.30.0"], WANDB),
    "tensorboard": ("tensorboard", [], TENSORBOARD),
    "torch": ("torch", ["torch==2.13.0"], TORCH),
    "carbon": ("carbon", [], BLOCK.format("region='Quebec'")),
    "pdf": ("pdf", [], BLOCK.format("pdf=True") + "\nassert (run.run_dir / 'report.pdf').exists()"),
    "dashboard": ("dashboard", [], DASHBOARD),
    "amd": ("amd", [], BLOCK.format("")),
    "apple": ("apple", [], BLOCK.format("")),
}  # fmt: skip


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def install_and_run(requirements, job, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "-q", "--no-compile"]
    subprocess.run([*pip, *requirements], check=True, env=environment)
    program = f"import e2am_track as e2am\nassert 'venv' in e2am.__file__\n{job}"
    subprocess.run(["venv/bin/python", "-c", program], check=True, env=environment)
    subprocess.run(
        ["venv/bin/e2am", "report", "results", "--country", "FR", "--out", "out"], check=True, env=environment
    )
    (run,) = local_runs()
    assert run["energy_j"] > 0 and run["quality"] == 0.9 and list(Path("out").rglob("power.png"))


def test_the_core_alone_from_a_wheel(wheel):
    install_and_run([wheel], BLOCK.format(""))


@pytest.mark.installs
def test_the_core_alone_from_a_git_url():
    install_and_run([f"git+{ROOT.as_uri()}"], BLOCK.format(""))


@pytest.mark.installs
@pytest.mark.parametrize("case", SLOW)
def test_each_extra_alone(wheel, case, request):
    extra, others, job = SLOW[case]
    variables = {"MLFLOW_TRACKING_URI": request.getfixturevalue("mlflow_server").uri} if "skinny" in case else {}
    install_and_run([f"{wheel}[{extra}]" if extra else wheel, *others], job, **variables)
