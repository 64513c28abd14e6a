"""Reads runs back from the W&B service, from its search alone, and from a run's local folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from e2am_track import text
from e2am_track.backends.progress import as_of, is_current, standing
from e2am_track.backends.wandb.layout import FOLDER, SUMMARY_KEY, TIMEOUT_S, download_document
from e2am_track.backends.wandb.offline import stored_document
from e2am_track.records.document import RunDocument, Summary
from e2am_track.records.stored import Skipped, StoredRun
from e2am_track.safety import require

_PAGE_RUNS = 200


def read_offline(folder: Path) -> Iterator[StoredRun]:
    if not (folder / "files" / FOLDER).is_dir():  # spares reading the whole log of a run that we never wrote to
        return
    require("wandb", "wandb")
    if (stored := stored_document(folder)) is not None:
        document = as_of(stored, max(path.stat().st_mtime for path in folder.glob("*.wandb")))
        yield StoredRun(document.summary, str(folder), lambda: document, document.params)


def read_service(path: str) -> Iterator[StoredRun | Skipped]:
    """`path` is `entity/project` or `entity/project/run`."""
    parts = path.strip("/").replace("/runs/", "/").split("/")
    if len(parts) not in (2, 3) or not all(parts):
        raise ValueError("A W&B source is wandb:<entity>/<project> or wandb:<entity>/<project>/<run>.")
    require("wandb", "wandb")
    import wandb

    with _plain_errors():
        api, path = wandb.Api(timeout=TIMEOUT_S), "/".join(parts)
        for run in [api.run(path)] if len(parts) == 3 else api.runs(path, per_page=_PAGE_RUNS, lazy=False):
            if SUMMARY_KEY not in run.summary_metrics:
                continue
            source = f"wandb:{parts[0]}/{parts[1]}/{run.id}"
            try:
                summary = _summary(run, project=parts[1])
            except ValueError as error:
                yield Skipped(source, str(error))
                continue
            params = {name: text.parameter(name, value) for name, value in run.config.items()}
            yield StoredRun(summary, source, partial(_document, run, summary), params, text.without_secrets(run.url))


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(text.without_secrets(f"W&B: {error}")) from None


def _summary(run: Any, project: str) -> Summary:
    summary = Summary.from_json(str(run.summary_metrics[SUMMARY_KEY]))
    if summary.status == "running" and run.state in ("crashed", "failed", "killed", "preempted"):
        summary = replace(summary, status="killed")
    return replace(summary, project=project) if summary.project == Summary.project else summary


def _document(run: Any, summary: Summary) -> RunDocument:
    with _plain_errors():
        stored = download_document(run)
    return stored if stored and is_current(stored, summary) else standing(stored, [summary]) or RunDocument(summary)
