"""What the commands that read stored runs share."""

import os
from collections.abc import Sequence
from typing import Annotated

import typer

from e2am_track.backends.load import load
from e2am_track.config import Settings
from e2am_track.records.stored import StoredRun

SOURCE_HELP = "A folder, mlflow:<run id or experiment name> or wandb:<entity>/<project>[/<run>]."
Source = Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCE_HELP, show_default=False)]
Sources = Annotated[
    list[str] | None, typer.Argument(metavar="SOURCE", help=f"{SOURCE_HELP} By default the results folder.")
]
TrackingUri = Annotated[
    str | None, typer.Option(metavar="URI", help="Where mlflow: sources are, if not at MLFLOW_TRACKING_URI.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def or_results_folder(sources: list[str] | None) -> list[str]:
    return sources or [os.environ.get("E2AM_OUTPUT_DIR", "").strip() or Settings.output_dir]


def read_runs(sources: Sequence[str], tracking_uri: str | None) -> list[StoredRun]:
    """Like `load`, but finding no run is an error."""
    # This process is ours. Left alone, MLflow would try a dead server for four minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    if runs := load(*sources, tracking_uri=tracking_uri):
        return runs
    raise ValueError(f"Found no runs in {', '.join(sources)}.")
