"""Notices the user's MLflow runs, and what is logged to them. MLflow has no callbacks for either."""

import sys
from collections.abc import Callable
from contextlib import suppress
from traceback import walk_stack
from types import ModuleType
from typing import Any

from e2am_track.backends.mlflow import calls
from e2am_track.backends.mlflow.sink import MLflowSink, target_of
from e2am_track.backends.registry import Listener
from e2am_track.patches import Patches
from e2am_track.run.sink import Sink
from e2am_track.safety import guarded, start_thread

_STATUS = {"FAILED": "failed", "KILLED": "interrupted"}
_LOOK_UP_S = 0.5  # once for each experiment; a slow tracker costs a run only its project's name
_experiment_names: dict[tuple[str, str], str | None] = {}


def active() -> list[tuple[Sink, str | None]]:
    run = sys.modules["mlflow"].active_run()
    return [] if run is None else [_sink_and_name(run.info)]


def _sink_and_name(info: Any, tracking_uri: str | None = None) -> tuple[Sink, str | None]:
    sink = MLflowSink(tracking_uri, run_id=info.run_id).bind()
    if (key := (sink.service, info.experiment_id)) not in _experiment_names and info.experiment_id != "0":
        _experiment_names[key] = None

        def look_up() -> None:
            with suppress(Exception), calls.ours():
                _experiment_names[key] = sys.modules["mlflow"].MlflowClient(tracking_uri).get_experiment(key[1]).name

        if thread := start_thread("experiment", look_up):
            thread.join(_LOOK_UP_S)
    sink.project = _experiment_names.get(key)
    return sink, info.run_name


def _is_inside_start_run() -> bool:
    callers = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in walk_stack(sys._getframe()))
    return ("mlflow.tracking.fluent", "start_run") in callers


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
        listener.started(*_sink_and_name(active_run.info))

    def created(run: Any, client: Any, experiment_id: str, start_time: Any = None, *args: Any, **kwargs: Any) -> None:
        # Beside an active run, only its children are this training's. A given start time marks a record of past work.
        users_run, parent_id = mlflow.active_run(), run.data.tags.get("mlflow.parentRunId")
        is_related = users_run is None or parent_id == users_run.info.run_id
        if is_related and start_time is None and not _is_inside_start_run():
            # A driver makes a run for each of its trials, and they overlap without being inside one another.
            is_clients_child = users_run is None and parent_id is not None
            listener.started(*_sink_and_name(run.info, client.tracking_uri), beside=not is_clients_child)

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

    def terminate(original: Callable[..., Any], client: Any, run_id: str, *args: Any, **kwargs: Any) -> Any:
        status = str(args[0] if args else kwargs.get("status"))
        with guarded("following the MLflow run"):
            # Inside `with start_run()` the exception that is ending the run is still being handled.
            error = sys.exc_info()[1] if status == "FAILED" else None
            listener.ending(target_of(run_id), None if error else _STATUS.get(status), error)
        return original(client, run_id, *args, **kwargs)

    # An ActiveRun is made for a resumed run too, however `start_run` was imported.
    after(mlflow.ActiveRun, "__init__", activated)
    after(mlflow.MlflowClient, "create_run", created)
    after(mlflow.MlflowClient, "log_metric", metric)
    after(mlflow.MlflowClient, "log_param", param)
    after(mlflow.MlflowClient, "log_batch", batch)
    patches.wrap(mlflow.MlflowClient, "set_terminated", terminate)
    patches.wrap(mlflow.MlflowClient, "delete_run", terminate)
