"""Where our data lives in an MLflow run."""

import tempfile
from pathlib import Path
from typing import Any

from e2am_track.records.document import RunDocument
from e2am_track.records.folder import DOCUMENT, read_limited
from e2am_track.text import without_secrets

SUMMARY_TAG = "e2am.summary"
ARTIFACT_FOLDER = "e2am"


def run_url(tracking_uri: str, experiment_id: str, run_id: str) -> str | None:
    """The run's page, where the tracking address is that of a server."""
    if not tracking_uri.startswith(("http://", "https://")):
        return None
    return f"{without_secrets(tracking_uri).rstrip('/')}/#/experiments/{experiment_id}/runs/{run_id}"


def download_document(client: Any, run_id: str) -> RunDocument | None:
    """None for a run that has not stored one yet. Raises `UnreadableRun`."""
    path = f"{ARTIFACT_FOLDER}/{DOCUMENT}"
    if all(file.path != path for file in client.list_artifacts(run_id, ARTIFACT_FOLDER)):
        return None
    with tempfile.TemporaryDirectory() as folder:
        return RunDocument.from_json(read_limited(Path(client.download_artifacts(run_id, path, folder))))
