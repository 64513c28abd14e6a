import json
import sys
from pathlib import Path

import pytest
import torch

from e2am_track.trainer.model_file import build_trainer
from tests.trainer.toys import QUIET, weights
from tests.workloads import local_runs

MODEL = """
import torch
from toy_shapes import WIDTH

class Points(torch.utils.data.Dataset):
    def __init__(self):
        self.x = torch.randn(40, WIDTH)
    def __len__(self):
        return len(self.x)
    def __getitem__(self, index):
        return self.x[index], self.x[index].sum()

def get_model():
    return torch.nn.Linear(WIDTH, 1)

def get_loaders():
    return torch.utils.data.DataLoader(Points(), 8, shuffle=True), torch.utils.data.DataLoader(Points(), 8)
"""


@pytest.fixture
def model_file(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = Path("my project")
    folder.mkdir()
    (folder / "toy_shapes.py").write_text("WIDTH = 4")

    def write(source=MODEL, name="toy_model.py"):
        (folder / name).write_text(source, encoding="utf-8-sig", newline="\r\n")
        return folder / name

    yield write
    for name in ("toy_model", "toy_shapes"):
        sys.modules.pop(name, None)


def test_the_saved_config_reproduces_a_run_of_the_command(model_file, e2am_command):
    Path("first.yaml").write_text("task: regression\nseed: 3\nmixed_precision: True\nbatch_size: 5\nreports: no")
    done = e2am_command("train", model_file(), "--config", "first.yaml", "--epochs", 2, "--run-name", "a", "--json")
    first = json.loads(done.stdout)
    assert (first["run_name"], first["steps"], first["quality_metric"]) == ("a", 16, "val_r2")
    again = build_trainer(model_file(), config=Path(first["run_dir"], "config.yaml"))
    assert again.fit().val_loss == first["final_metrics"]["val_loss"]
    assert torch.equal(again.model.weight, torch.load(Path(first["run_dir"], "model.pt"))["weight"])


def test_spawned_workers_find_the_classes_of_the_file(model_file):
    source = MODEL.replace("shuffle=True)", "num_workers=1, multiprocessing_context='spawn')")
    assert build_trainer(model_file(source), task="regression", **QUIET).fit().samples == 40


def test_optional_functions_are_used(model_file):
    extras = """
def get_optimizer(model):
    return torch.optim.SGD([{"params": model.weight}, {"params": model.bias, "lr": 0.02}], lr=0.01)
def get_loss():
    return lambda output, target: (output[:, 0] - target).abs().mean()
def get_scheduler(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
"""
    trainer = build_trainer(model_file(MODEL + extras), learning_rate=0.1, **QUIET)
    before = weights(trainer.model)
    trainer.fit()
    assert [group["lr"] for group in trainer.optimizer.param_groups] == pytest.approx([0.05, 0.1])
    assert not torch.equal(before, weights(trainer.model))
    assert local_runs()[0]["compute"]["optimizer"] == "SGD"


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (MODEL.replace("get_loaders", "get_loader"), "toy_model.py", r"define get_loaders\(\).*'get_loader'"),
        (MODEL + "def get_model(): pass", "toy_model.py", "must return an nn.Module"),
        (MODEL + "def get_loaders(): pass", "toy_model.py", "must return a loader"),
        (MODEL, "random.py", "Rename random.py"),
        (MODEL, "model.txt", "not a Python file"),
    ],
)
def test_a_wrong_file_is_explained(model_file, source, name, message):
    with pytest.raises(ValueError, match=message):
        build_trainer(model_file(source, name))


def test_the_users_own_error_keeps_its_traceback(model_file, e2am_command):
    done = e2am_command("train", model_file("int('ten')"), returncode=1)
    assert 'toy_model.py", line 1' in done.stderr


def test_a_bad_config_is_one_line(model_file, e2am_command):
    Path("config.yaml").write_text("epoch: 3")
    done = e2am_command("train", model_file(), "--config", "config.yaml", returncode=2)
    assert done.stderr.count("\n") == 1 and "Did you mean 'epochs'" in done.stderr
