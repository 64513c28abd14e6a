"""Notices the user's MLflow runs, and what is logged to them. MLflow has no callbacks for either."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from e2am_track.backends.mlflow import calls
from e2am_track.backends.mlflow.sink import MLflowSink, target_of
from e2am_track.backends.registry import Listener
from e2am_track.patches import Patches
from e2am_track.run.sink import Sink
from e2am_track.safety import guarded

_STATUS = {"FAILED": "failed", "KILLED": "interrupted"}


def active() -> list[tuple[Sink, str | None]]:
    run = sys.modules["mlflow"].active_run()
    return [] if run is None else [(MLflowSink().bind(), run.info.run_name)]


def install(mlflow: ModuleType, patches: Patches, listener: Listener) -> None:
    def after(owner: type, method: str, react: Callable[..., None]) -> None:
        def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not calls.is_ours():
                with guarded("following the MLflow run"):
                    react(result, *args, **kwargs)
            return result

        patches.wrap(owner, method, call)

    def activated(_: None, active_run: Any, *args: Any, **kwargs: Any) -> None:
        listener.started(MLflowSink(run_id=active_run.info.run_id).bind(), active_run.info.run_name)

    def created(run: Any, client: Any, experiment_id: str, start_time: Any = None, *args: Any, **kwargs: Any) -> None:
        # Beside an active run, only its children are this training's. A given start time marks a record of past work.
        users_run = mlflow.active_run()
        is_related = users_run is None or run.data.tags.get("mlflow.parentRunId") == users_run.info.run_id
        if is_related and start_time is None:
            listener.started(MLflowSink(client.tracking_uri, run_id=run.info.run_id).bind(), run.info.run_name)

    def metric(
        _: Any,
        client: Any,
        run_id: str,
        key: str,
        value: Any,
        timestamp: Any = None,
        step: Any = None,
        *a: Any,
        **k: Any,
    ) -> None:
        if not key.startswith("system/"):
            listener.logged(target_of(run_id), {key: value}, step)

    def param(_: Any, client: Any, run_id: str, key: str, value: Any, *args: Any, **kwargs: Any) -> None:
        listener.configured(target_of(run_id), {key: value})

    def batch(_: Any, client: Any, run_id: str, metrics: Any = (), params: Any = (), *args: Any, **kwargs: Any) -> None:
        for each in metrics:
            metric(None, client, run_id, each.key, each.value, step=each.step)
        if params:
            listener.configured(target_of(run_id), {each.key: each.value for each in params})

    def terminate(
        original: Callable[..., Any], client: Any, run_id: str, status: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        with guarded("following the MLflow run"):
            # Inside `with start_run()` the exception that is ending the run is still being handled.
            error = sys.exc_info()[1] if status == "FAILED" else None
            listener.ending(target_of(run_id), None if error else _STATUS.get(status), error)
        return original(client, run_id, status, *args, **kwargs)

    # An ActiveRun is made for a resumed run too, however `start_run` was imported.
    after(mlflow.ActiveRun, "__init__", activated)
    after(mlflow.MlflowClient, "create_run", created)
    after(mlflow.MlflowClient, "log_metric", metric)
    after(mlflow.MlflowClient, "log_param", param)
    after(mlflow.MlflowClient, "log_batch", batch)
    patches.wrap(mlflow.MlflowClient, "set_terminated", terminate)
