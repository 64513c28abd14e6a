"""The fault matrix. In every cell training is unharmed, and nothing that was recorded is lost.

Strict mode is off, as it is for users. A journal cut at every byte is in tests/records.
"""

import csv
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import e2am_track as e2am
from e2am_track.records.folder import find_run_dirs, read_document
from e2am_track.run import courier
from e2am_track.run.sink import Rejected
from e2am_track.sampler import gpus as gpu_thread
from tests.backends.services import Webhook
from tests.fake_nvml import Card
from tests.servers import wait_until
from tests.ways import STEPS, WAYS, train_through
from tests.workloads import local_runs

pytestmark = pytest.mark.parametrize("way", WAYS)


@pytest.fixture(autouse=True)
def as_users_run_it(monkeypatch):
    monkeypatch.delenv("E2AM_STRICT")
    monkeypatch.setattr(courier, "WAIT_S", 0.5)
    monkeypatch.setattr(courier, "_couriers", {})


@pytest.fixture
def survives(way):
    """Trains, checks the weights against an unmeasured run's, and gives the stored totals."""

    def train(each_step=lambda step: time.sleep(0.01), is_stored=True, **settings):
        assert train_through(way, each_step, **settings) == train_through(None)
        if is_stored:
            run = local_runs()[-1]
            assert (run["status"], run["steps"]) == ("completed", STEPS) and run["energy_j"] > 0
            return run
        return None

    return train


ENDING = """
    import os, sys, time
    from tests.ways import train_through
    def each_step(step):
        time.sleep(0.05)
        if step == 8:
            if sys.argv[2] == "raise":
                raise ZeroDivisionError("mine")
            os.kill(os.getpid(), int(sys.argv[2]))
            time.sleep(60)
    train_through(sys.argv[1], each_step, reports=False)
"""


@pytest.mark.parametrize(
    ("fault", "returncode", "status"),
    [
        (signal.SIGKILL, -9, "killed"),
        (signal.SIGTERM, -15, "interrupted"),
        (signal.SIGINT, -2, "interrupted"),
        ("raise", 1, "failed"),
    ],
)
def test_the_process_ends(script, tmp_path, way, fault, returncode, status):
    script(
        ENDING,
        way,
        getattr(fault, "value", fault),
        returncode=returncode,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    (run_dir,) = find_run_dirs(tmp_path)
    summary = read_document(run_dir).summary
    assert summary.status == status and summary.energy_j > 0
    assert summary.steps in ((6, 7, 8) if status == "killed" else (8,))


def test_the_disk_fills_up(script, tmp_path, way):
    source = """
        import resource, sys, time
        from tests.ways import train_through
        train_through(sys.argv[1], run_name="earlier")
        def each_step(step):
            time.sleep(0.03)
            if step == 6:
                resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
        assert train_through(sys.argv[1], each_step, run_name="later") == train_through(None)
    """
    assert script(source, way).stderr.count("cannot write") == 1
    runs = {run.run_name: run for run in e2am.load(tmp_path / "results")}
    assert runs["earlier"].steps == STEPS and 3 <= runs["later"].steps <= 6
    assert "earlier" in Path("results/leaderboard.csv").read_text()
    assert not list(Path("results").rglob(".run.json*"))


class Tracker(e2am.Sink):
    def __init__(self, fault=None):
        self.fault, self.is_back, self.points, self.document = fault, threading.Event(), [], None

    def write(self, points, summary):
        if self.fault == "hangs":
            self.is_back.wait()
        if self.fault == "is down" and not self.is_back.is_set():
            raise ConnectionError
        if self.fault == "rejects a batch" and not self.is_back.is_set():
            self.is_back.set()
            raise Rejected("no")
        self.points += points

    def finish(self, document):
        self.document = document


def test_the_folder_cannot_be_written(survives, caplog):
    Path("results").write_text("a file, where even root can make no folder")
    tracker = Tracker()
    survives(is_stored=False, sinks=[tracker])
    assert wait_until(lambda: tracker.document).summary.steps == STEPS and caplog.text.count("cannot write") == 1


@pytest.mark.parametrize("fault", ["is down", "hangs", "rejects a batch"])
def test_the_tracker(survives, fault):
    tracker = Tracker(fault)
    run = survives(sinks=[tracker])
    tracker.is_back.set()
    wait_until(lambda: tracker.document)
    steps = [point.step for point in tracker.points if point.key == "e2am/energy_wh"]
    assert steps == sorted(set(steps)) and len(steps) == len(tracker.document.series["time_s"])
    assert tracker.document.summary.energy_j == run["energy_j"] and steps[-1] == run["power_readings"]


@pytest.mark.parametrize("fault", [(429, {"Retry-After": "0"}), 500, "hang"], ids=["429", "500", "hang"])
def test_the_webhook(survives, fault, caplog):
    hook = Webhook()
    hook.script = [fault]
    try:
        survives(sinks=[e2am.SlackSink(hook.url)])
        assert len(wait_until(lambda: hook.posted)) == 1 and hook.secret not in caplog.text
    finally:
        hook.close()


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_loader_workers(survives, context):
    survives(loader_options={"num_workers": 1, "multiprocessing_context": context})
    assert len(list(find_run_dirs(Path("results")))) == 1


def test_sixteen_processes_finish_together(script, way):
    source = """
        import multiprocessing, sys
        from tests.ways import STEPS, train_through
        train_through(None)
        context = multiprocessing.get_context("fork")
        together = context.Barrier(16)
        options = {"each_step": lambda step: step == STEPS and together.wait(), "run_name": "same", "interval_s": 1}
        writers = [context.Process(target=train_through, args=(sys.argv[1],), kwargs=options) for _ in range(16)]
        [writer.start() for writer in writers]
        [writer.join() for writer in writers]
    """
    script(source, way)
    with open("results/leaderboard.csv", encoding="utf-8-sig") as table:
        assert len({row["run_id"] for row in csv.DictReader(table)}) == len(local_runs()) == 16


def test_nested_and_threaded_runs(survives):
    def trial(_):
        return train_through("monitor", reports=False, run_name="trial")

    def each_step(step):
        if step == 6:
            with ThreadPoolExecutor(3) as pool:
                assert list(pool.map(trial, range(3))) == [expected] * 3

    expected = train_through(None)
    survives(lambda step: (time.sleep(0.01), each_step(step)), is_stored=False)
    runs = sorted(local_runs(), key=lambda run: run["run_name"] == "trial")
    assert sum(run["steps"] for run in runs if run["parent_id"] is None) == 4 * STEPS
    assert [run["steps"] for run in runs[-3:]] == [STEPS] * 3


def test_metrics_are_nan(survives):
    survives(lambda step: e2am.active_run().log({"val_accuracy": float("nan"), "val_loss": float("inf")}))
    json.loads(next(Path("results").rglob("run.json")).read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    "name", ["../../up", "/etc/x", "=1+1", "<script>[/b]\x1b[2J\0", "ü" * 999, "\udc80"], ids=range(6)
)
def test_a_hostile_name(survives, name, tmp_path, capsys):
    survives(run_name=name, project=name, silent=False)
    assert [path.name for path in tmp_path.iterdir()] == ["results"] and "\x1b[2J" not in capsys.readouterr().err
    assert "<script>[" not in next(Path("results").rglob("report.html")).read_text()


def test_the_clock_steps(survives, monkeypatch):
    real = time.time

    def each_step(step):
        time.sleep(0.01)
        monkeypatch.setattr(time, "time", lambda: real() + 86_400 * (-1) ** step)

    assert survives(each_step)["duration_s"] < 60


@pytest.mark.parametrize("fault", ["fails", "hangs"])
@pytest.mark.parametrize("recovers", [True, False])
def test_the_sensor(survives, gpus, monkeypatch, fault, recovers):
    card, is_back = Card("GPU-a"), threading.Event()
    gpus(card)
    monkeypatch.setattr(gpu_thread, "_READ_DEADLINE_S", 0.1)

    def each_step(step):
        time.sleep(0.08)
        if step == 3:
            card.before_reading = is_back.wait if fault == "hangs" else None
            card.unsupported = ("TotalEnergyConsumption", "PowerUsage", "UtilizationRates") * (fault == "fails")
        if step == 8 and recovers:
            card.unsupported = ()
            is_back.set()

    run = survives(each_step)
    is_back.set()
    assert run["partial"] != recovers and run["gpu_energy_j"] > 0
    if recovers:
        assert run["gpu_energy_j"] == pytest.approx(100 * run["duration_s"], rel=0.2)
