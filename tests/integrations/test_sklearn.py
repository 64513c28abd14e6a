import pickle
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import e2am_track as e2am
from e2am_track.integrations import sklearn as adapter
from e2am_track.sampler.host import W_PER_BUSY_CPU
from tests.servers import wait_until
from tests.workloads import burn, local_runs, train

X, y = make_classification(120, random_state=0)


@pytest.fixture(autouse=True)
def autolog():
    e2am.autolog(silent=True, reports=False)


@pytest.fixture
def every_fit_is_brief(monkeypatch):
    """On a loaded machine any fit can take a tenth of a second."""
    monkeypatch.setattr(adapter, "_WORTH_A_RUN_S", 30)


def doing(work):
    """An estimator whose fit does this."""
    return make_pipeline(FunctionTransformer(lambda rows: (work(), rows)[1]), LogisticRegression())


def test_a_search_is_one_run_whose_samples_are_its_rows():
    search = GridSearchCV(doing(lambda: time.sleep(0.01)), {"logisticregression__C": [0.01, 1]}, cv=3).fit(X, y)
    (run,) = local_runs()
    assert (run["run_name"], run["status"], run["samples"]) == ("GridSearchCV", "completed", 120)
    assert (run["quality_metric"], run["quality"]) == ("cv_accuracy", search.best_score_)
    assert run["params"]["logisticregression__C"] == str(search.best_params_["logisticregression__C"])


def test_brief_fits_leave_nothing(every_fit_is_brief):
    for _ in range(50):
        scaler = StandardScaler().fit(X)
    with pytest.raises(ValueError):
        LogisticRegression().fit(X, y[:5])
    assert not list(Path().iterdir()) and e2am.active_run() is None
    assert np.array_equal(pickle.loads(pickle.dumps(scaler)).transform(X), scaler.transform(X))


def test_a_long_fit_has_a_live_run_that_counts_from_its_beginning(monkeypatch):
    monkeypatch.setattr("e2am_track.sampler.host.open_counters", lambda: None)
    monkeypatch.setattr("e2am_track.run.active.process.sampler", None)
    doing(lambda: (burn(0.15), wait_until(e2am.active_run))).fit(X, y)
    (run,) = local_runs()
    assert run["duration_s"] >= 0.15 and run["cpu_energy_j"] >= 0.15 * W_PER_BUSY_CPU


def test_a_fit_that_keeps_the_interpreter_to_itself_is_measured_whole():
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(5)
    try:
        doing(lambda: burn(0.15)).fit(X, y)
    finally:
        sys.setswitchinterval(interval_s)
    assert [run["duration_s"] >= 0.15 for run in local_runs()] == [True]


def test_a_crash_gives_a_failed_run():
    with pytest.raises(ZeroDivisionError):
        doing(lambda: time.sleep(0.12) or 1 / 0).fit(X, y)
    assert [run["status"] for run in local_runs()] == ["failed"]


def test_fits_on_two_threads_stand_side_by_side():
    both = threading.Barrier(2)
    model = lambda: doing(lambda: (wait_until(lambda: len(list(Path().glob("results/*/*"))) == 2), both.wait()))  # noqa: E731
    threads = [threading.Thread(target=model().fit, args=(X[:rows], y[:rows])) for rows in (60, 120)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert sorted((run["samples"], run["parent_id"]) for run in local_runs()) == [(60, None), (120, None)]


def test_in_a_tracker_run_the_models_rows_count_and_the_scalers_do_not(mlflow):
    with mlflow.start_run() as users:
        LogisticRegression().fit(scaled := StandardScaler().fit_transform(X), y).predict(scaled)
    (stored,) = e2am.load(f"mlflow:{users.info.run_id}")
    assert (stored.samples, stored.flops_label, len(local_runs())) == (120, "estimated", 1)
    assert stored.forward_flops > 0 and stored.backward_flops > 0


def test_a_watched_estimator_counts_once():
    model = LogisticRegression()
    with e2am.monitor(model=model, silent=True, reports=False) as run:
        model.fit(X, y)
    assert run.result.samples == 120


def test_a_probe_does_not_change_a_networks_run():
    with e2am.monitor(silent=True, reports=False) as run:
        train(2)
        LogisticRegression().fit(X, y)
    assert (run.result.samples, run.result.flops_label) == (32, "counted")


@pytest.mark.parametrize("wait_s", [0, 30])
@pytest.mark.parametrize("searches", [False, True])
def test_beside_mlflows_own_autolog(mlflow, monkeypatch, wait_s, searches):
    monkeypatch.setattr(adapter, "_WORTH_A_RUN_S", wait_s)
    mlflow.sklearn.autolog(log_models=False, log_datasets=False, log_post_training_metrics=False, silent=True)
    monkeypatch.setattr("mlflow.sklearn.utils._get_classifier_artifacts", lambda *args: [])  # plots take seconds
    try:
        (GridSearchCV(LogisticRegression(), {"C": [0.1, 1]}, cv=2) if searches else LogisticRegression()).fit(X, y)
    finally:
        mlflow.sklearn.autolog(disable=True)
    (stored,) = e2am.load(f"mlflow:{mlflow.last_active_run().info.run_id}")
    assert (stored.samples, len(local_runs())) == (120, 1) and stored.flops > 0
