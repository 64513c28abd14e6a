"""What every tracker's sink does alike: against an MLflow server, W&B offline and online, and TensorBoard's reader."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

import e2am_track as e2am
from e2am_track.run import courier
from tests.backends import stores
from tests.backends.driving import command, settle
from tests.workloads import burn, local_runs, train


class MlflowServer:
    name = "mlflow"

    def __init__(self, request):
        self.mlflow = request.getfixturevalue("mlflow")
        self.mlflow.set_tracking_uri(request.getfixturevalue("mlflow_server").uri)
        self.source = "mlflow:" + self.mlflow.set_experiment(request.getfixturevalue("tmp_path").name).name
        self.run_id = None

    @contextmanager
    def users_run(self):
        with self.mlflow.start_run(run_id=self.run_id) as run:
            self.run_id = run.info.run_id
            yield lambda name, value, step: self.mlflow.log_metric(name, value, step)

    def last_values(self):
        (run,) = self.mlflow.search_runs(output_format="list")
        return run.data.metrics


class WandbOffline:
    name, source = "wandb", "wandb"

    def __init__(self, request):
        self.wandb = request.getfixturevalue("wandb")

    @contextmanager
    def users_run(self):
        with self.wandb.init(project="e2am", id="users", resume="allow"):
            yield lambda name, value, step: self.wandb.log({name: value})

    def last_values(self):
        return stores.wandb_summary(stores.wandb_folders()[-1])


class WandbOnline(WandbOffline):
    source = "wandb:team/e2am"

    def __init__(self, request):
        self.service = request.getfixturevalue("wandb_service")
        super().__init__(request)

    def last_values(self):
        (run,) = self.service.runs.values()
        return run["summary"]


class TensorBoard:
    name, source = "tensorboard", "runs"

    def __init__(self, request):
        pass

    @contextmanager
    def users_run(self):
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter("runs/users") as writer:
            yield lambda name, value, step: writer.add_scalar(name, value, step)

    def last_values(self):
        (folder,) = {path.parent for path in Path("runs").rglob("*.e2am")}
        return {tag: series[-1][1] for tag, series in stores.tensorboard_series(folder).items()}


@pytest.fixture(params=[MlflowServer, WandbOffline, WandbOnline, TensorBoard])
def tracker(request):
    return request.param(request)


def test_the_report_from_the_tracker_alone_equals_the_local_one(tracker):
    e2am.autolog(country="FR", price_per_kwh=0.2, interval_s=0.02, silent=True)
    with tracker.users_run() as log:
        for step, accuracy in enumerate((0.5, 0.75)):
            train(steps=3)
            log("val_accuracy", accuracy, step)
    (path,) = Path("results").glob("*/*/metrics.json")
    local_text, (local,) = path.read_text(), local_runs()
    shutil.rmtree("results")

    assert (local["steps"], local["quality"], local["status"]) == (6, 0.75, "completed")
    values = tracker.last_values()
    assert values["e2am/energy_wh"] == pytest.approx(local["energy_j"] / 3600)
    for name in ("co2_g", "flops", "cost", "green_score", "steps"):
        assert values[f"e2am/{name}"] == pytest.approx(local[name])
    assert "e2am/val_accuracy" not in values
    command("report", tracker.source, "--out", "again")
    assert Path("again/metrics.json").read_text() == local_text


def test_blocks_and_sessions_add_up(tracker):
    sink, results = {"mlflow": e2am.MLflowSink, "wandb": e2am.WandbSink}.get(tracker.name, e2am.TensorBoardSink)(), []
    for session in range(2):
        with tracker.users_run():
            for sinks in (None, [sink]):
                with e2am.monitor(sinks=sinks, reports=False, silent=True) as block:
                    burn(0.02)
                    block.log({"val_f1": 0.9 - session / 2})
                results.append(block.result)
        shutil.rmtree("results")

    (stored,) = e2am.load(tracker.source)
    total_j = sum(result.energy_j for result in results)
    assert (stored.sessions, stored.quality, stored.run_id) == (4, 0.9, results[0].run_id)
    assert stored.energy_j == pytest.approx(total_j)
    assert stored.duration_s == pytest.approx(sum(result.duration_s for result in results))
    assert tracker.last_values()["e2am/energy_wh"] == pytest.approx(total_j / 3600)
    energies = stored.document.series["energy_j"]
    assert energies == sorted(energies) and len(stored.document.metrics["val_f1"].value) == 4


def test_a_failure_passes_through_and_is_recorded(tracker):
    e2am.autolog(silent=True)
    with pytest.raises(ZeroDivisionError), tracker.users_run():
        _ = 1 / 0
    (stored,) = e2am.load(tracker.source)
    assert (stored.status, stored.error) == ("failed", "ZeroDivisionError: division by zero")


def test_with_no_run_of_the_users_it_makes_one(tracker):
    with e2am.monitor(sinks=[tracker.name], run_name="ünï/cödé <b>", reports=False, silent=True) as run:
        run.log({"loss (mean) %": 2.0, "val_acc": 0.5}, step=-1)
    settle()
    (stored,) = e2am.load(tracker.source)
    assert stored.document == run.document
    assert tracker.last_values()["e2am/val_acc"] == 0.5
    assert "Nothing is waiting" in command("sync", "--sink", tracker.name)


def test_a_run_made_with_no_tracker_is_published_later(tracker):
    with e2am.monitor(sinks=[], reports=False, silent=True) as run:
        burn(0.02)
    assert f"sent to {tracker.name}" in command("sync", "--sink", tracker.name)
    assert "Nothing is waiting" in command("sync", "--sink", tracker.name)
    (stored,) = e2am.load(tracker.source)
    assert stored.document == run.document


def test_sync_completes_a_users_run_that_ended_before_it_had_everything(tracker, monkeypatch):
    with monkeypatch.context() as outage, tracker.users_run() as log:
        with e2am.monitor(reports=False, silent=True) as run:
            log("val_acc", 0.5, 0)
            (delivery,) = run.outbox._deliveries
            delivery.tried.wait(60)
            outage.setattr(courier, "WAIT_S", 0.0)
            delivery.sink.write = lambda *_: 1 / 0
        courier.courier_of(delivery).deliveries = []  # as if the process had ended
    assert not json.loads(delivery.path.read_text())["done"]
    assert f"sent to {tracker.name}" in command("sync")
    (stored,) = e2am.load(tracker.source)
    assert stored.document == run.document
