"""A real two-rank torchrun job. One launch for every case, because starting costs most."""

import json
import sys
from pathlib import Path

import pytest
import torch

import e2am_track as e2am
from tests.servers import free_port
from tests.trainer.toys import QUIET, loader, network, points, weights
from tests.workloads import local_runs

JOB = """
import json, os, torch
import e2am_track as e2am
from tests.trainer.toys import *

def fit(name, **options):
    model, data = network(), (loader(*points(48)), loader(*points(37, seed=1)))
    trainer = e2am.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), *data, run_name=name, **QUIET, **options)
    result = trainer.fit()
    return {"metrics": result.metrics, "steps": trainer.run.tally.steps, "weights": weights(model).tolist()}

whole = fit("whole", epochs=2, gradient_accumulation_steps=2)
stopped = fit("stopped", epochs=10**6, budget_wh=1 / 3600)
early = fit("early", epochs=100, learning_rate=1e-12, early_stopping_patience=2)
json.dump([whole, stopped, early], open(f"rank{os.environ['RANK']}.json", "w"))
"""


def test_two_ranks_train_as_one_and_stop_together(script):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}")
    script(JOB, launcher=torchrun, env={"PYTHONPATH": str(Path(__file__).parents[2])})
    runs = {run["run_name"]: run for run in local_runs()}
    assert len(local_runs()) == 3 and all(run["ranks"] == 2 and not run["partial"] for run in runs.values())
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2))
    assert [each["steps"] for each in first] == [each["steps"] for each in second]
    assert (runs["stopped"]["status"], runs["early"]["steps"]) == ("stopped", 9)

    model, data = network(), (loader(*points(48), batch_size=32), loader(*points(37, seed=1)))
    alone = e2am.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), *data, epochs=2, **QUIET).fit()
    assert first[0]["weights"] == pytest.approx(weights(model).tolist(), abs=1e-6)
    for name in ("val_loss", "val_accuracy", "val_f1", "train_accuracy"):
        assert first[0]["metrics"][name] == second[0]["metrics"][name] == pytest.approx(alone[name])
    assert [runs["whole"][name] for name in ("steps", "samples", "forward_flops")] == [4, 96, alone.forward_flops]
