import json
import os
import shutil
import socket
import time
from dataclasses import replace
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.entities import Metric

import e2am_track as e2am
from e2am_track.backends.mlflow.layout import ARTIFACT_FOLDER, SUMMARY_TAG
from e2am_track.reports import terminal
from e2am_track.reports.page import render_page
from tests.reports.documents import brief, store, training

START_MS = 1_790_000_000_000


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    return MlflowClient(f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db")


@pytest.fixture
def experiment(client, tmp_path):
    """The name of an empty experiment."""
    client.create_experiment(tmp_path.name, (tmp_path / "artifacts").as_uri())
    return tmp_path.name


@pytest.fixture
def add_run(client, experiment):
    """Adds a run with metrics given as {key: [(seconds, value), ...]}, and returns its id."""

    def add(document=None, metrics=(), tags=(), finished=True, end_s=None):
        tags = dict(tags) | ({SUMMARY_TAG: document.summary.to_json()} if document else {})
        run_id = client.create_run(client.get_experiment_by_name(experiment).experiment_id, START_MS, tags).info.run_id
        for key, points in dict(metrics).items():
            batch = [Metric(key, value, START_MS + 1000 * at_s, step) for step, (at_s, value) in enumerate(points)]
            client.log_batch(run_id, batch)
        if document and finished:
            client.log_text(run_id, document.to_json(), f"{ARTIFACT_FOLDER}/run.json")
        if end_s:
            client.set_terminated(run_id, end_time=START_MS + 1000 * end_s)
        return run_id

    return add


@pytest.fixture
def load(client, experiment):
    return lambda *others: e2am.load(*others, f"mlflow:{experiment}", tracking_uri=client.tracking_uri)


def test_a_stored_run_reads_like_its_summary():
    document = training(epochs=1)
    folder = store(document)
    for source in ("results", folder, folder / "metrics.json"):
        (run,) = e2am.load(source)
        assert (run.energy_j, run.params, run.run_dir.absolute()) == (
            document.summary.energy_j,
            document.params,
            folder,
        )
        assert run.document == document
    assert not hasattr(run, "energy")


def test_an_unreadable_run_is_named_and_skipped(caplog):
    store(brief("good", 1))
    (store(brief("repairable", 1)) / "metrics.json").write_text("")
    for name, content in (("cut", "{"), ("newer", '{"format_version": 99}')):
        for path in store(brief(name, 1)).glob("*.json"):
            path.write_text(content)
    assert [run.run_name for run in e2am.load("results")] == ["good", "repairable"]
    assert "cut-id-cut: not valid JSON" in caplog.text
    with pytest.raises(ValueError, match="format 99 is newer"):
        e2am.load(*Path("results/default").glob("newer*"))


def test_files_saved_by_a_windows_editor_read_the_same():
    document = brief("run", 1)
    for path in store(document).glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    (run,) = e2am.load("results")
    assert (run.summary, run.document) == (document.summary, document)


@pytest.mark.parametrize(
    ("source", "message"),
    [("nowhere", "no folder nowhere"), ("https://me:secret@host", "not a source"), ("mlflow:x", "no MLflow database")],
)
def test_a_bad_source_is_refused_and_creates_nothing(source, message):
    with pytest.raises(ValueError, match=message) as refusal:
        e2am.load(source, tracking_uri="sqlite:///typo.db")
    assert "secret" not in str(refusal.value)
    assert not os.listdir()


def test_long_work_shows_progress(monkeypatch, capsys):
    clock = iter(range(0, 100, 2))
    monkeypatch.setattr(terminal, "monotonic", lambda: next(clock))
    assert list(terminal.progress("abc", "Reading runs")) == ["a", "b", "c"]
    assert capsys.readouterr().err == "Reading runs: 2 of 3\n"


def test_listing_mlflow_downloads_nothing(add_run, load, client, caplog):
    document = training(epochs=1)
    run_id = add_run(document)
    add_run(metrics={"loss": [(1, 0.5)]})
    damaged = add_run(tags={SUMMARY_TAG: "{"})
    (by_id,) = e2am.load(f"mlflow:{run_id}", tracking_uri=client.tracking_uri)
    assert by_id.document == document
    shutil.rmtree("artifacts")
    assert [(run.summary, run.source) for run in load()] == [(document.summary, f"mlflow:{run_id}")]
    assert f"skipped mlflow:{damaged}" in caplog.text
    assert document.summary in [run.summary for run in e2am.load("mlflow:", tracking_uri=client.tracking_uri)]


def test_every_page_of_a_search_is_read(add_run, load, monkeypatch):
    for index in range(5):
        add_run(brief(f"r{index}", 1), finished=False)
    search = MlflowClient.search_runs
    monkeypatch.setattr(MlflowClient, "search_runs", lambda *given, **named: search(*given, **named, max_results=2))
    assert len(load()) == 5


def test_a_misspelt_experiment_names_the_nearest(client, experiment):
    with pytest.raises(ValueError, match=f"Did you mean '{experiment}'"):
        e2am.load(f"mlflow:{experiment}x", tracking_uri=client.tracking_uri)


def test_a_dead_server_is_an_error_without_the_password(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        with pytest.raises(ValueError, match="MLflow") as refusal:
            e2am.load("mlflow:x", tracking_uri=f"http://me:hunter2@127.0.0.1:{unlistening.getsockname()[1]}")
    assert "hunter2" not in str(refusal.value)


def test_a_run_in_two_sources_is_listed_once(add_run, load):
    first, second, single = brief("first", 10), brief("second", 20), brief("single", 5)
    for document in (first, second, single):
        store(document)
    add_run(single)
    add_run(replace(brief("first", 30, sessions=2), system={"session_ids": "id-first id-second"}))
    assert sorted((run.energy_j, run.run_dir is None) for run in load("results", "results")) == [(5, False), (30, True)]


def test_an_unfinished_mlflow_run_gets_its_curves_from_the_metrics(add_run, load):
    summary = brief("killed", 4 * 3600, [0.9], status="running", duration_s=40.0, sessions=2)
    stamps = (10, 20, 5000, 5010)  # resumed after a long break
    metrics = {"e2am/energy_wh": zip(stamps, (1, 2, 3, 4), strict=True), "val_accuracy": [(15, 0.5), (5010, 0.9)]}
    add_run(summary, metrics, finished=False)
    (run,) = load()
    assert run.document.series == {"time_s": [10, 20, 30, 40], "energy_j": [3600, 7200, 10_800, 14_400]}
    assert run.document.metrics["val_accuracy"].energy_j == [5400, 14_400]
    assert 'id="quality_vs_energy"' in render_page(run.document)


def test_a_run_from_before_e2am_is_integrated_and_labelled(add_run, load):
    metrics = {
        "system/gpu_0_power_usage_watts": [(10, 100), (20, 200), (30, 300)],
        "system/node-b/gpu_0_power_usage_watts": [(10, 50), (20, float("nan")), (30, 50)],
        "val_accuracy": [(20, 0.8), (30, 0.7)],
    }
    add_run(metrics=metrics, end_s=35)
    (run,) = load()
    assert run.energy_j == pytest.approx(10 * (100 + 200 + 300) + 5 * 300 + 35 * 50)
    assert (run.status, run.quality, run.partial, run.cpu_energy_j) == ("completed", 0.8, False, None)
    assert run.document.metrics["val_accuracy"].energy_j[0] == pytest.approx(3000 + 1000)
    assert "MLflow system metrics" in run.energy_method
    assert "made without e2am" in render_page(run.document)


def test_an_experiment_is_one_project_unless_its_runs_name_theirs(add_run, load, experiment):
    add_run(metrics={"system/gpu_0_power_usage_watts": [(10, 100)]})
    assert {run.project for run in load()} == {experiment}
    add_run(brief("named", 1, project="vision"))
    assert {run.project for run in load()} == {"vision"}
    store(unnamed := brief("unnamed", 1))
    add_run(unnamed)
    assert {run.run_name: run.project for run in load("results")}["unnamed"] == experiment


def test_a_run_long_silent_counts_as_killed(add_run, load):
    for name, started_at in (("silent", "2020-01-01T00:00:00Z"), ("live", time.strftime("%FT%TZ", time.gmtime()))):
        add_run(brief(name, 1, status="running", started_at=started_at), finished=False)
    assert [run.status for run in load()] == ["killed", "running"]


def test_time_without_readings_is_not_filled_in(add_run, load):
    add_run(metrics={"system/gpu_0_power_usage_watts": [(10, 100), (20, 100), (30, 100), (9000, 100)]}, end_s=9000)
    (run,) = load()
    assert (run.energy_j, run.partial) == (pytest.approx(4000), True)


def test_the_report_from_mlflow_equals_the_local_one(client, experiment, e2am_command):
    run_id = client.create_run(client.get_experiment_by_name(experiment).experiment_id).info.run_id
    with e2am.monitor(sinks=[e2am.MLflowSink(run_id=run_id, tracking_uri=client.tracking_uri)]) as run:
        run.count(samples=64)
        run.log({"val_accuracy": 0.9})
    local = {
        name: (run.run_dir / name).read_bytes() for name in ("metrics.json", "report.html", "README.md", "power.png")
    }
    shutil.rmtree("results")
    e2am_command("report", f"mlflow:{run_id}", "--tracking-uri", client.tracking_uri, "--out", "copy")
    assert {name: Path("copy", name).read_bytes() for name in local} == local
    assert json.loads(local["metrics.json"])["quality"] == 0.9
