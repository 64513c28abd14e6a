"""Publishes to an MLflow run, through a client only: MLflow's fluent state is the user's."""

import copy
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from e2am_track.backends.mlflow import calls
from e2am_track.backends.mlflow.layout import ARTIFACT_FOLDER, SUMMARY_TAG, download_document, run_url
from e2am_track.records.document import RunDocument, Summary
from e2am_track.records.schema import UnreadableRun
from e2am_track.run.sink import LABELS, Point, Sink, stored_files
from e2am_track.safety import require
from e2am_track.text import without_secrets

_MAKER_TAG = "e2am.made_for"
_FINAL_STATUS = {"failed": "FAILED", "interrupted": "KILLED", "killed": "KILLED"}


class MLflowSink(Sink):
    """Joins the active MLflow run, or the one named by `run_id`. Only if there is none does it make a run of its own,
    in `experiment_name`, or else the experiment that is set, or else one named after the project."""

    name = "mlflow"

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment_name: str | None = None,
        run_name: str | None = None,
        run_id: str | None = None,
    ) -> None:
        require("mlflow", "mlflow")
        self._uri, self._experiment_name, self._run_name = tracking_uri and str(tracking_uri), experiment_name, run_name
        self._run_id, self._stored_uri = run_id, ""
        self._experiment_id: str | None = None
        self._client: Any = None
        self._made_the_run = False
        self._sent_tags: dict[str, str] = {}

    @property
    def service(self) -> str:
        return f"mlflow/{self._uri}"

    def bind(self) -> "MLflowSink":
        import mlflow

        bound, users_uri = copy.copy(self), mlflow.get_tracking_uri()
        # A stored address has lost its password; the user's setting for the same server still has it.
        is_users_store = self._uri is None or _absolute(self._uri) in map(
            _absolute, (users_uri, without_secrets(users_uri))
        )
        bound._uri = uri = str(users_uri if is_users_store else self._uri)
        if bound._run_id is None and is_users_store:
            bound._run_id = getattr(getattr(mlflow.active_run(), "info", None), "run_id", None)
            bound._experiment_id = getattr(mlflow.tracking.fluent, "_active_experiment_id", None)
        bound.target = bound._run_id and target_of(bound._run_id)
        bound.link = bound._run_id and f"run {bound._run_id}"
        if uri.startswith(("sqlite:", "file:")) or "://" not in uri:
            # Making a new database takes seconds, which would outlast the wait at the end of a short run.
            bound._client = mlflow.MlflowClient(uri)
        bound._stored_uri = without_secrets(_absolute(uri))
        return bound

    def address(self) -> dict[str, Any]:
        return {
            "tracking_uri": self._stored_uri,
            "experiment_name": self._experiment_name,
            "run_name": self._run_name,
            "run_id": self._run_id,
        }

    def open(self, document: RunDocument) -> RunDocument | None:
        import mlflow

        with calls.ours(may_be_refused=False):
            client = self._client = self._client or mlflow.MlflowClient(self._uri)
            run = client.get_run(self._run_id) if self._run_id else self._own_run(document.summary)
            self._run_id, self._made_the_run = run.info.run_id, run.data.tags.get(_MAKER_TAG) == document.summary.run_id
            self.link = run_url(self._stored_uri, run.info.experiment_id, run.info.run_id) or (
                f"run {run.info.run_name} ({run.info.run_id}) in {self._stored_uri}"
            )
            with suppress(KeyError, UnreadableRun):
                summary = Summary.from_json(run.data.tags[SUMMARY_TAG])
                return replace(download_document(client, run.info.run_id) or RunDocument(summary), summary=summary)
        return None

    def write(self, points: list[Point], summary: Summary) -> None:
        from mlflow.entities import Metric, RunTag

        metrics = [Metric(_valid_key(p.key), p.value, int(p.timestamp_s * 1000), p.step) for p in points]
        tags = {f"e2am.{name}": value for name in LABELS if (value := getattr(summary, name))}
        tags[SUMMARY_TAG] = summary.to_json()
        changed = [RunTag(key, value) for key, value in tags.items() if self._sent_tags.get(key) != value]
        with calls.ours():
            # A batch is not atomic, and a job killed in between must resume from no less than its last point.
            if summary.status == "running":
                self._client.log_batch(self._run_id, tags=changed, synchronous=True)
                changed = []
            self._client.log_batch(self._run_id, metrics=metrics, tags=changed, synchronous=True)
        self._sent_tags = tags

    def finish(self, document: RunDocument) -> None:
        from mlflow.entities import Param, RunStatus

        with calls.ours(), tempfile.TemporaryDirectory() as folder:
            for name, content in stored_files(document).items():
                Path(folder, name).write_bytes(content.encode())
            self._client.log_artifacts(self._run_id, folder, ARTIFACT_FOLDER)
            if self._made_the_run:
                params = {_valid_key(name): value for name, value in document.params.items()}
                self._client.log_batch(self._run_id, params=[Param(*pair) for pair in params.items()], synchronous=True)
                status = RunStatus.from_string(_FINAL_STATUS.get(document.summary.status, "FINISHED"))
                end_ms = _start_ms(document.summary) + int(document.summary.duration_s * 1000)
                # Not set_terminated, which prints to the user's stdout and stops the user's asynchronous logging.
                self._client._tracking_client.store.update_run_info(self._run_id, status, end_ms, None)

    def _own_run(self, summary: Summary) -> Any:
        client, name = self._client, self._experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        experiment_id = None if self._experiment_name else self._experiment_id or os.environ.get("MLFLOW_EXPERIMENT_ID")
        if experiment_id is None:
            name = name or ("Default" if summary.project == "default" else summary.project)
            experiment = client.get_experiment_by_name(name)
            experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        # An earlier attempt may have made the run without living to hear of it.
        if summary.run_id.isalnum():
            for run in client.search_runs([experiment_id], f"tags.`{_MAKER_TAG}` = '{summary.run_id}'"):
                return run
        run_name = self._run_name or summary.run_name
        return client.create_run(experiment_id, _start_ms(summary), {_MAKER_TAG: summary.run_id}, run_name)


def target_of(run_id: str) -> str:
    return f"mlflow:{run_id}"


def _absolute(uri: str) -> str:
    if uri.startswith("sqlite:///"):
        return "sqlite:///" + os.path.abspath(uri.removeprefix("sqlite:///"))
    return uri if ":" in uri or uri == "databricks" else os.path.abspath(uri)


def _valid_key(key: str) -> str:
    """One bad key would make MLflow refuse its whole batch."""
    parts = re.sub(r"[^\w/. -]", "_", key[:250]).split("/")
    return "/".join(part if part.strip(".") and not part.startswith("..") else "_" for part in parts)[:250].rstrip("/")


def _start_ms(summary: Summary) -> int:
    return int(datetime.strptime(summary.started_at or "", "%Y-%m-%dT%H:%M:%S%z").timestamp() * 1000)
