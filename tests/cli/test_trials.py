import json
from pathlib import Path

import pytest
import yaml

from e2am_track.config import Settings, TrainingSettings, load_settings
from e2am_track.records.folder import config_yaml
from e2am_track.trials import findings, measure
from e2am_track.trials.changes import BASELINE, NUMERICS, OPTIMISATION, Change, changes_for, combined
from e2am_track.trials.measure import Findings, Outcome
from tests.workloads import local_runs

MODEL = """
import os, torch
from torch.utils.data import DataLoader, TensorDataset
from tests.workloads import burn

class Net(torch.nn.Linear):
    calls = 0
    def forward(self, x):
        self.calls += 1
        if len(x) == 16 and self.training:
            os.kill(os.getpid(), 9)
        burn(0.3 if self.calls == 2 else 0.01)  # a slow start, then the same for any size of batch
        return super().forward(x)

def get_model():
    return Net(6, 2)

def get_loaders():
    return DataLoader(TensorDataset(torch.randn(64, 6), torch.randint(2, (64,))), batch_size=4)
"""


@pytest.fixture(autouse=True)
def model_file():
    Path("net.py").write_text(MODEL)


def test_benchmark_leaves_warm_up_out(e2am_command):
    options = "--input-size", "8,6", "--device", "cpu", "--iterations", 40, "--warmup", 2, "--seconds", 0.1, "--json"
    found = json.loads(e2am_command("benchmark", "net.py", *options).stdout)
    assert (found["flops"], found["parameters"]) == (2 * 8 * 6 * 2, 14) and found["iterations"] >= 40
    assert 0.01 <= found["latency_p50_s"] <= found["latency_p90_s"] <= found["latency_p99_s"] < 0.2
    assert found["energy_per_sample_j"] == pytest.approx(found["energy_per_batch_j"] / 8)
    if not found["measured_share"]:
        assert found["energy_per_batch_j"] == pytest.approx(0.01 * 3.46, rel=0.3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("benchmark", "net.py", "--input-size", "8,a"), "8,3,224,224"),
        (("benchmark", "net.py", "--input-size", "8x5"), "fails on an input of size (8, 5)"),
        (("optimize", "net.py"), "--measure"),
        (("optimize", "absent.py", "--measure"), "--measure"),
    ],
)
def test_bad_input_is_one_line(e2am_command, arguments, message):
    (line,) = e2am_command(*arguments, returncode=2).stderr.splitlines()
    assert message in line


def test_measure_predicts_the_saving_of_a_full_run_and_a_killed_trial_is_a_row(e2am_command, monkeypatch):
    monkeypatch.setattr(measure, "changes_for", lambda *given: (c for c in changes_for(*given) if "batch" in c.name))
    found = measure.measure(Path("net.py"), TrainingSettings(epochs=10, device="cpu"), 1, 0.6, print)
    data = findings.as_data(found, Settings(reports=False))
    rows = {row["name"]: row for row in data["trials"]}
    assert "memory" in rows["batch size 16"]["error"] and "batch size 16: killed" in findings.as_text(data)
    assert (data["best"], data["alters"]) == ("batch size 8", [OPTIMISATION])
    assert rows["inference"]["energy_per_sample_j"] > 0

    Path("best.yaml").write_text(config_yaml(data["config"]))
    e2am_command("train", "net.py", "--epochs", 10, "--device", "cpu")
    e2am_command("train", "net.py", "--config", "best.yaml")
    before, after = local_runs()
    assert data["saving"] == pytest.approx(1 - after["energy_j"] / before["energy_j"], abs=0.1)
    assert json.loads(e2am_command("optimize", "results", "--json").stdout) is not None


def outcome(change, per_sample_j, start_up_j=0.0, noise=0.0):
    windows = [[1, 100 * per_sample_j * (1 + sign * noise), 10, 100] for sign in (1, -1)]
    facts = {"train_samples": 1000, "validation_samples": None, "device": "cpu", "measured_share": 0, "shared": False}
    return Outcome(change, [facts | {"windows": windows, "warm_up": [[1, start_up_j, 0, 0]], "peak_memory_bytes": 1}])


@pytest.mark.parametrize(("epochs", "best"), [(1, "as it is"), (100, "compile")])
def test_a_saving_must_outweigh_compiling_and_noise(epochs, best):
    compiled = outcome(Change("compile", {"compile": True}), 0.5, start_up_j=5000)
    noisy = outcome(Change("noisy", {"tf32": True}), 0.9, noise=0.2)
    data = findings.as_data(
        Findings(TrainingSettings(epochs=epochs), [outcome(BASELINE, 1), compiled, noisy]), Settings()
    )
    assert data["best"] == best and data["saved_wh"] == pytest.approx(max(0, 500 * epochs - 5000) / 3600)


def test_every_change_is_a_valid_setting_and_none_is_one_the_run_has():
    facts = {
        "has_tf32": True,
        "has_conv2d": True,
        "can_fuse": True,
        "batch_size": 32,
        "num_workers": 0,
        "train_samples": 999,
    }
    changes = list(changes_for(TrainingSettings(), facts))
    together = combined(changes)
    Path("all.yaml").write_text(yaml.safe_dump(together.settings))
    settings = load_settings(TrainingSettings, {"config": "all.yaml"})
    assert (settings.mixed_precision, settings.batch_size) == ("bf16", 64) and NUMERICS in together.alters
    left = changes_for(settings, facts | {"can_fuse": False, "batch_size": None, "num_workers": None})
    assert not list(left)
