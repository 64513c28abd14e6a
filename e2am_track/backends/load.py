"""Reads stored runs back from any mix of sources. `records.stored` says what a reader yields and raises.

| Source | Reader |
|---|---|
| `mlflow:<run id or experiment name>`, `mlflow:` | `mlflow.read.read_tracker(name, tracking_uri)` |
| `wandb:<entity>/<project>[/<run>]` | `wandb.read.read_service(path)`, given the part after the colon |
| a folder with `run.json` or `journal/main.jsonl` | read here |
| a folder with a `*.wandb` file, which is one W&B run | `wandb.read.read_offline(folder)` |
| a folder with a `*tfevents*` file | `tensorboard.read.read_events(folder)` |

A folder source is searched to any depth, and a reader is called once for each folder that directly holds its files.
It does not search further itself. What it raises there skips that folder only.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from e2am_track.records import schema
from e2am_track.records.document import RunDocument, Summary
from e2am_track.records.folder import DOCUMENT, JOURNAL, METRICS, read_document, read_limited
from e2am_track.records.stored import Skipped, StoredRun
from e2am_track.reports.terminal import progress, report_skipped


def load(*sources: str | os.PathLike[str], tracking_uri: str | None = None) -> list[StoredRun]:
    """The runs stored in these sources, oldest first and each once.

    A source is a folder (one run, a results folder, TensorBoard logs, offline W&B runs), `mlflow:<run id or experiment
    name>` or `wandb:<entity>/<project>[/<run>]`. An unreadable run is named in a warning and skipped. A source that
    is missing, or holds only unreadable runs, raises ValueError.
    """
    if not sources:
        raise TypeError("load() needs a source: a folder, mlflow:<experiment> or wandb:<entity>/<project>.")
    runs: list[StoredRun] = []
    for source in sources:
        found = list(progress(_read(os.fspath(source), tracking_uri), "Reading runs"))
        skipped = [each for each in found if isinstance(each, Skipped)]
        refusal = skipped.pop() if skipped and len(skipped) == len(found) else None
        for each in skipped:
            report_skipped(each.source, each.reason)
        if refusal:
            raise ValueError(f"Cannot read {refusal.source}: {refusal.reason}")
        runs += (each for each in found if isinstance(each, StoredRun))
    return sorted(_each_once(runs), key=lambda run: run.summary.started_at or "")


def _read(source: str, tracking_uri: str | None) -> Iterable[StoredRun | Skipped]:
    scheme, colon, name = source.partition(":")
    if colon and scheme.lower() == "mlflow":
        from e2am_track.backends.mlflow.read import read_tracker

        return read_tracker(name, tracking_uri)
    if colon and scheme.lower() == "wandb":
        from e2am_track.backends.wandb.read import read_service

        return read_service(name)
    if "://" in source:  # not echoed, as it may hold a password
        raise ValueError("An address is not a source. Use mlflow:<experiment> with --tracking-uri, or wandb:<path>.")
    path = Path(source).expanduser()
    if path.name in (DOCUMENT, METRICS) and path.is_file():
        path = path.parent
    if not path.is_dir():
        kinds = "a folder, mlflow:<run id or experiment name> or wandb:<entity>/<project>[/<run>]"
        raise ValueError(f"There is no folder {source}. A source is {kinds}.")
    return _read_tree(path)


def _read_tree(root: Path) -> Iterator[StoredRun | Skipped]:
    unlisted: list[OSError] = []
    for name, subfolders, files in os.walk(root, onerror=unlisted.append):
        folder = Path(name)
        subfolders.sort()
        try:
            if DOCUMENT in files or (JOURNAL.parent.name in subfolders and (folder / JOURNAL).exists()):
                subfolders.clear()
                yield _read_run_dir(folder, finished=METRICS in files)
            elif any(file.endswith(".wandb") for file in files):
                from e2am_track.backends.wandb.read import read_offline

                subfolders.clear()
                yield from read_offline(folder)
            elif any("tfevents" in file for file in files):
                from e2am_track.backends.tensorboard.read import read_events

                yield from read_events(folder)
        except (ValueError, OSError, ImportError) as error:
            yield Skipped(name, str(error))
    yield from (Skipped(error.filename, str(error.strerror)) for error in unlisted)


def _read_run_dir(run_dir: Path, finished: bool) -> StoredRun:
    if finished:
        with suppress(schema.UnreadableRun):  # metrics.json is only the quick way; run.json has the last word
            data = schema.loads(read_limited(run_dir / METRICS))
            head = schema.build(RunDocument, {"summary": data, "params": data.get("params", {})})
            fetch = partial(read_document, run_dir.absolute())
            return StoredRun(head.summary, str(run_dir), fetch, head.params, run_dir=run_dir)
    document = read_document(run_dir)
    return StoredRun(document.summary, str(run_dir), lambda: document, document.params, run_dir=run_dir)


def _each_once(runs: list[StoredRun]) -> list[StoredRun]:
    """Of a run's copies the most complete stays, and gains the others' link, project and parameters."""
    best: dict[str, StoredRun] = {}
    for run in runs:
        if (other := best.get(run.summary.run_id)) is not None:
            kept, copy = sorted((other, run), key=_completeness, reverse=True)
            named = replace(kept.summary, project=copy.project) if kept.project == Summary.project else kept.summary
            run = replace(kept, summary=named, url=kept.url or copy.url, params=copy.params | kept.params)
        best[run.summary.run_id] = run
    # A resumed tracker run holds sessions that other sources list singly. One tracker's own list has no such overlap.
    trackers = {run.source.partition(":")[0] for run in runs}
    for run in list(best.values()) if len(trackers) > 1 else ():
        with suppress(ValueError, OSError):  # it is named when its document is needed
            for session_id in run.session_ids() - {run.summary.run_id}:
                if session_id in best and best[session_id].summary.sessions < run.summary.sessions:
                    del best[session_id]
    return list(best.values())


def _completeness(run: StoredRun) -> tuple[int, float, bool, bool]:
    summary = run.summary
    return summary.sessions, summary.duration_s, summary.status != "running", run.run_dir is not None
