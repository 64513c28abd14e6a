import json
import signal
import threading
import time
from pathlib import Path

import pytest

import e2am_track as e2am
from e2am_track.records.document import RunDocument, Summary
from tests.servers import wait_until
from tests.workloads import burn, local_runs, train


def stored(mlflow, run):
    return mlflow.get_run(run.info.run_id).data


def summary_of(mlflow, run):
    return Summary.from_json(stored(mlflow, run).tags["e2am.summary"])


def document_of(mlflow, run):
    return RunDocument.from_json(
        Path(mlflow.MlflowClient().download_artifacts(run.info.run_id, "e2am/run.json")).read_bytes()
    )


def test_a_plain_loop_gets_totals_quality_and_files(mlflow):
    e2am.autolog(country="FR")
    with mlflow.start_run(run_name="baseline") as run:
        train(steps=7)
        mlflow.log_param("lr", 0.1)
        mlflow.log_metric("val_acc", 0.8, step=0)
        mlflow.log_metrics({"val_acc": 0.9, "loss": float("nan")}, step=1)

    data, (local,) = stored(mlflow, run), local_runs()
    assert (local["run_name"], local["steps"], local["quality"], local["params"]) == ("baseline", 7, 0.9, {"lr": "0.1"})
    assert data.metrics["e2am/energy_wh"] == pytest.approx(local["energy_j"] / 3600)
    assert data.metrics["e2am/co2_g"] == pytest.approx(local["co2_g"])
    assert data.metrics["e2am/green_score"] == pytest.approx(local["green_score"])
    assert data.metrics["e2am/flops"] == local["flops"]
    assert {key for key in data.metrics if not key.startswith("e2am/")} == {"val_acc", "loss"}
    assert "e2am/val_acc" not in data.metrics
    assert data.tags["e2am.status"] == "completed"
    assert json.loads(document_of(mlflow, run).metrics_json()) == local
    assert "e2am/report.html" in [file.path for file in mlflow.MlflowClient().list_artifacts(run.info.run_id, "e2am")]
    assert len(mlflow.search_runs(output_format="list")) == 1


def test_called_inside_the_run_and_twice(mlflow):
    with mlflow.start_run() as run:
        e2am.autolog()
        e2am.autolog()
        train(steps=3)
    assert summary_of(mlflow, run).steps == 3
    assert len(local_runs()) == 1


def test_disable_removes_every_hook(mlflow):
    before = dict(vars(mlflow.MlflowClient)), dict(vars(mlflow.ActiveRun))
    e2am.autolog()
    e2am.autolog(disable=True)
    with mlflow.start_run() as run:
        train(steps=1)
    assert (dict(vars(mlflow.MlflowClient)), dict(vars(mlflow.ActiveRun))) == before
    assert not stored(mlflow, run).metrics and not local_runs()


def test_a_client_made_run_is_joined_but_an_unrelated_one_is_not(mlflow):
    e2am.autolog()
    client = mlflow.MlflowClient()
    with mlflow.start_run() as outer:
        unrelated = client.create_run(outer.info.experiment_id)
        train(steps=2)
        client.set_terminated(unrelated.info.run_id)
    made = client.create_run(outer.info.experiment_id)
    train(steps=3)
    client.log_metric(made.info.run_id, "accuracy", 0.5)
    client.set_terminated(made.info.run_id)

    assert summary_of(mlflow, outer).steps == 2
    assert (summary_of(mlflow, made).steps, summary_of(mlflow, made).quality) == (3, 0.5)
    assert not stored(mlflow, unrelated).metrics


def test_client_made_runs_that_overlap_divide_the_energy_and_take_the_experiments_name(mlflow, monkeypatch):
    monkeypatch.setattr("e2am_track.backends.mlflow.watch._LOOK_UP_S", 60)
    e2am.autolog()
    client = mlflow.MlflowClient()
    experiment_id = client.create_experiment(name := f"trials-{time.time_ns()}", Path("artifacts").absolute().as_uri())
    runs = [client.create_run(experiment_id) for _ in range(2)]
    burn(0.1)
    for run in runs:
        client.set_terminated(run.info.run_id)
    summaries = [summary_of(mlflow, run) for run in runs]
    assert [(each.parent_id, each.shared, each.project) for each in summaries] == [(None, True, name)] * 2


@pytest.mark.parametrize(("error", "status"), [(ValueError("no"), "failed"), (KeyboardInterrupt(), "interrupted")])
def test_an_exception_passes_through_and_sets_the_status(mlflow, error, status):
    e2am.autolog()
    with pytest.raises(type(error)), mlflow.start_run() as run:
        raise error
    assert stored(mlflow, run).tags["e2am.status"] == status
    assert mlflow.get_run(run.info.run_id).info.status == "FAILED"


def test_a_resumed_run_continues_its_totals_without_the_wait(mlflow, tmp_path):
    e2am.autolog(country="FR", output_dir="first")
    with mlflow.start_run() as run:
        train(steps=4)
        mlflow.log_metric("val_acc", 0.9)
    time.sleep(0.3)
    e2am.autolog(country="PL", output_dir="second")
    with mlflow.start_run(run_id=run.info.run_id):
        train(steps=3)
        mlflow.log_metric("val_acc", 0.7)

    sessions, whole = local_runs("first") + local_runs("second"), summary_of(mlflow, run)
    assert (whole.sessions, whole.steps, whole.quality) == (2, 7, 0.9)
    for name in ("energy_j", "co2_g", "duration_s", "flops"):
        assert getattr(whole, name) == pytest.approx(sum(session[name] for session in sessions))
    assert stored(mlflow, run).metrics["e2am/energy_wh"] == pytest.approx(whole.energy_j / 3600)
    assert document_of(mlflow, run).series["energy_j"][-1] == pytest.approx(whole.energy_j)


def test_blocks_inside_one_run_add_up(mlflow):
    with mlflow.start_run() as run:
        blocks = []
        for _ in range(2):
            with e2am.monitor(reports=False) as block:
                burn(0.05)
                block.log({"loss (mean) %": 1.0})
            blocks.append(block.result.energy_j)
        assert mlflow.active_run().info.run_id == run.info.run_id
    assert stored(mlflow, run).metrics["e2am/energy_wh"] == pytest.approx(sum(blocks) / 3600)
    assert stored(mlflow, run).metrics["e2am/loss _mean_ _"] == 1.0


def test_a_block_under_autolog_is_not_counted_twice(mlflow):
    e2am.autolog()
    with mlflow.start_run() as run, e2am.monitor(sinks=["mlflow"], reports=False) as block, block.phase("train"):
        train(steps=5)
        block.log({"val_f1": 0.6})
    whole = document_of(mlflow, run)
    assert (whole.summary.sessions, whole.summary.steps, whole.summary.quality) == (1, 5, 0.6)
    assert [phase.name for phase in whole.phases] == ["train"]
    assert block.result.parent_id == whole.summary.run_id


def test_nested_runs_have_their_own_figure_and_the_parent_the_total(mlflow):
    e2am.autolog()
    with mlflow.start_run() as parent:
        trials = []
        for steps in (2, 3):
            with mlflow.start_run(nested=True) as trial:
                train(steps=steps)
            trials.append(summary_of(mlflow, trial))
    whole = summary_of(mlflow, parent)
    assert [trial.steps for trial in trials] == [2, 3] and whole.steps == 5
    assert {trial.parent_id for trial in trials} == {whole.run_id}
    assert whole.energy_j > sum(trial.energy_j for trial in trials)


def test_runs_of_different_threads_keep_their_own_steps(mlflow):
    e2am.autolog()
    runs, both_open = {}, threading.Barrier(2)

    def trial(steps):
        with mlflow.start_run() as runs[steps]:
            both_open.wait(60)
            train(steps=steps)
            both_open.wait(60)

    threads = [threading.Thread(target=trial, args=(steps,)) for steps in (2, 5)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert {steps: summary_of(mlflow, run).steps for steps, run in runs.items()} == {2: 2, 5: 5}
    assert all(summary_of(mlflow, run).shared for run in runs.values())


def test_the_sink_makes_a_run_only_if_there_is_none(mlflow, sqlite_uri, tmp_path):
    sink = e2am.MLflowSink(tracking_uri=sqlite_uri, experiment_name=tmp_path.name, run_name="own")
    with pytest.raises(ValueError), e2am.monitor(sinks=[sink], reports=False):
        raise ValueError
    with mlflow.start_run() as users, e2am.monitor(sinks=[sink], reports=False):
        pass
    (own,) = mlflow.search_runs(experiment_names=[tmp_path.name], output_format="list")
    assert (own.info.run_name, own.info.status, own.data.tags["e2am.status"]) == ("own", "FAILED", "failed")
    assert stored(mlflow, users).tags["e2am.status"] == "completed"
    assert mlflow.active_run() is None


def test_beside_mlflows_own_autolog_with_imports_in_any_order(mlflow, script):
    script(
        """
        import e2am_track as e2am
        e2am.autolog()
        import mlflow
        from sklearn.linear_model import LogisticRegression
        mlflow.autolog(log_models=False, log_datasets=False)
        LogisticRegression().fit([[0], [1]], [0, 1])
        mlflow.start_run(run_name="never ended")
        raise RuntimeError("uncaught")
    """,
        returncode=1,
    )
    crashed, fitted = mlflow.search_runs(output_format="list")
    assert fitted.data.metrics["e2am/quality"] == fitted.data.metrics["training_accuracy_score"]
    assert crashed.data.tags["e2am.status"] == "failed" and crashed.data.metrics["e2am/energy_wh"] > 0


PREEMPTED = """
    import sys, time, mlflow, e2am_track as e2am
    e2am.autolog(interval_s=0.05)
    with mlflow.start_run(run_id=sys.argv[1]):
        print("started", flush=True)
        while True:
            sum(range(10000))
"""


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_preempted_job_resumes_on_an_empty_disk(mlflow, spawn, e2am_command, how):
    with mlflow.start_run() as run:
        pass
    job = spawn(PREEMPTED, run.info.run_id)
    wait_until(lambda: "e2am.summary" in stored(mlflow, run).tags and summary_of(mlflow, run).energy_j)
    job.send_signal(how)
    assert job.wait(60) == -how
    before = summary_of(mlflow, run)
    assert before.status == ("interrupted" if how == signal.SIGTERM else "running")

    e2am.autolog(output_dir="elsewhere")
    with mlflow.start_run(run_id=run.info.run_id):
        burn(0.05)
    whole = summary_of(mlflow, run)
    assert whole.energy_j == pytest.approx(before.energy_j + local_runs("elsewhere")[0]["energy_j"])
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "e2am/energy_wh")
    values = [point.value for point in sorted(history, key=lambda point: point.step)]
    assert values == sorted(values) and len({point.step for point in history}) == len(history)
    if how == signal.SIGKILL:
        e2am_command("sync", "results")
        assert summary_of(mlflow, run) == whole
