"""Lists the runs in an MLflow tracker from its search alone, including those made before e2am was installed."""

import re
import statistics
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from heapq import nlargest
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from e2am_track.backends.mlflow.layout import SUMMARY_TAG, download_document, run_url
from e2am_track.green.carbon import WORLD
from e2am_track.green.metrics import ratio
from e2am_track.green.quality import choose_metric
from e2am_track.records.derive import derive, grid_fields
from e2am_track.records.document import Curve, Device, RunDocument, Summary
from e2am_track.records.ledger import thin_metrics
from e2am_track.records.schema import finite
from e2am_track.records.series import thin
from e2am_track.records.stored import IMPORTED_METHOD, Skipped, StoredRun
from e2am_track.run.points import PREFIX
from e2am_track.safety import did_you_mean, require
from e2am_track.text import without_secrets

_GPU_WATTS = re.compile(r"system/(?:(.+)/)?gpu_(\d+)_power_usage_watts")
_SERIES = {"energy_wh": ("energy_j", 3600), "power_w": ("power_w", 1), "gpu_percent": ("gpu_percent", 1)}
_SILENCE_S = 3600
_STATUSES = {"FINISHED": "completed", "FAILED": "failed", "KILLED": "killed"}

Points = list[tuple[float, float]]
History = list[tuple[float, int, float]]  # time, step and value


def read_tracker(name: str, tracking_uri: str | None) -> Iterator[StoredRun | Skipped]:
    """`name` is a run id, an experiment's name, or empty for every experiment."""
    require("mlflow", "mlflow")
    import mlflow

    uri = tracking_uri or mlflow.get_tracking_uri()
    # A client would create the database, and leave an empty one behind after a typo.
    if uri.startswith("sqlite:///") and not Path(uri.removeprefix("sqlite:///").partition("?")[0]).exists():
        raise ValueError(
            f"There is no MLflow database at {without_secrets(uri)}. Set MLFLOW_TRACKING_URI or --tracking-uri."
        )
    with _plain_errors():
        client = mlflow.MlflowClient(uri)
        experiment_of = cache(client.get_experiment)
        projects: dict[str, set[str]] = {}  # in each experiment
        for run in _ours_first(_search(client, name)):
            experiment_id, run_id = run.info.experiment_id, run.info.run_id
            source, url = f"mlflow:{run_id}", run_url(uri, experiment_id, run_id)
            known = projects.setdefault(experiment_id, set())
            # In MLflow it is the experiment that says which runs belong together.
            project = experiment_of(experiment_id).name if experiment_id != "0" else Summary.project
            try:
                with _plain_errors():
                    if SUMMARY_TAG in run.data.tags:
                        summary = _summary(run, project)
                        known.add(summary.project)
                        yield StoredRun(
                            summary, source, partial(_document, client, run_id, summary), run.data.params, url
                        )
                    elif document := _imported(client, run, min(known) if len(known) == 1 else project):
                        yield StoredRun(document.summary, source, partial(replace, document), run.data.params, url)
            except ValueError as error:
                yield Skipped(source, str(error))


@contextmanager
def _plain_errors() -> Iterator[None]:
    """MLflow passes on the errors of every store, driver and bucket, some with the address in them."""
    try:
        yield
    except Exception as error:
        kind = "" if isinstance(error, ValueError) else "MLflow: "
        raise ValueError(without_secrets(f"{kind}{error}")) from None


def _search(client: Any, name: str) -> Iterator[Any]:
    if name and (experiment := client.get_experiment_by_name(name)):
        ids = [experiment.experiment_id]
    elif re.fullmatch(r"[0-9a-fA-F]{32}", name):
        yield client.get_run(name.lower())
        return
    else:
        experiments = list(_pages(client.search_experiments))
        if name:
            hint = did_you_mean(name, (each.name for each in experiments))
            raise ValueError(f"MLflow has no experiment {name!r}, and a run id has 32 characters.{hint}")
        ids = [each.experiment_id for each in experiments]
    for start in range(0, len(ids), 100):  # some servers take no more experiments in one search
        yield from _pages(partial(client.search_runs, ids[start : start + 100]))


def _ours_first(runs: Iterator[Any]) -> Iterator[Any]:
    """Runs made without e2am come last, to join the project of those made with it."""
    others = []
    for run in runs:
        if SUMMARY_TAG in run.data.tags:
            yield run
        elif any(map(_GPU_WATTS.fullmatch, run.data.metrics)):
            others.append(run)
    yield from others


def _pages(search: Any) -> Iterator[Any]:
    yield from (page := search())
    while page.token:
        yield from (page := search(page_token=page.token))


def _summary(run: Any, project: str) -> Summary:
    summary = Summary.from_json(run.data.tags[SUMMARY_TAG])
    if summary.status == "running" and (run.info.status in ("KILLED", "FAILED") or _is_silent(summary)):
        summary = replace(summary, status="killed")
    return replace(summary, project=project) if summary.project == Summary.project else summary


def _is_silent(summary: Summary) -> bool:
    """MLflow leaves a killed run RUNNING for good. A live one reports far more often than this allows."""
    earliest_start = _iso(time.time() - 1.05 * summary.duration_s - _SILENCE_S)
    return summary.sessions == 1 and (summary.started_at or earliest_start) < earliest_start


def _iso(unix_s: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(unix_s))


def _document(client: Any, run_id: str, summary: Summary) -> RunDocument:
    with _plain_errors():
        stored = download_document(client, run_id)
        if stored and (stored.summary.sessions, stored.summary.duration_s) >= (summary.sessions, summary.duration_s):
            return stored
        return _unfinished(client, client.get_run(run_id), summary)


def _unfinished(client: Any, run: Any, summary: Summary) -> RunDocument:
    """A killed or running run has stored no document, but its curves are among the tracker's metrics."""
    columns = {
        column: {stamp_s: value * factor for stamp_s, _, value in _history(client, run, PREFIX + key)}
        for key, (column, factor) in _SERIES.items()
    }
    if not (stamps := list(columns["energy_j"])):
        return RunDocument(summary, params=run.data.params)
    times = _times_s(stamps, summary)
    series = thin({"time_s": times} | {name: [*map(column.get, stamps)] for name, column in columns.items()})
    clock, energy = list(zip(stamps, times, strict=True)), list(zip(times, columns["energy_j"].values(), strict=True))
    name = summary.quality_metric or ""
    history = _history(client, run, name) or _history(client, run, PREFIX + name)
    metrics = _curves(name, [(_at(clock, stamp_s), step, value) for stamp_s, step, value in history], energy)
    return RunDocument(summary, params=run.data.params, series=series, metrics=metrics)


def _times_s(stamps: list[float], summary: Summary) -> list[float]:
    """Seconds into the run, counted back from its latest point. The longest gaps are the breaks between sessions."""
    gaps = [end - start for start, end in pairwise(stamps)]
    for index in nlargest(summary.sessions - 1, range(len(gaps)), key=gaps.__getitem__):
        gaps[index] = statistics.median_low(gaps)
    return [max(0, summary.duration_s - left_s) for left_s in accumulate(reversed(gaps), initial=0.0)][::-1]


def _imported(client: Any, run: Any, project: str) -> RunDocument | None:
    """A run with no trace of e2am, from the GPU watts that MLflow's own monitor logged."""
    start_s, curves, devices, partial_total = run.info.start_time / 1000, [], [], False
    end_s = run.info.end_time / 1000 - start_s if run.info.end_time else None
    for key in sorted(run.data.metrics):
        if not (gpu := _GPU_WATTS.fullmatch(key)):
            continue
        if watts := {time_s: value for time_s, _, value in _history(client, run, key, start_s) if time_s}:
            curve, has_gap = _integrate(watts, end_s)
            node, energy_j = gpu[1] or "unknown", curve[-1][1]
            # MLflow reads every card in the machine, whoever uses it.
            devices.append(Device(key, "gpu", "GPU", node, IMPORTED_METHOD, "assumed", energy_j, energy_j))
            curves.append(curve)
            partial_total |= has_gap
    if not curves:
        return None
    times = sorted({time_s for curve in curves for time_s, _ in curve})
    energy = [(time_s, sum(_at(curve, time_s) for curve in curves)) for time_s in times]
    power = [None, *(ratio(j1 - j0, t1 - t0) for (t0, j0), (t1, j1) in pairwise(energy))]
    joules = [energy_j for _, energy_j in energy]
    summary = Summary(
        run.info.run_id,
        parent_id=run.data.tags.get("mlflow.parentRunId"),
        project=project,
        run_name=run.info.run_name or "",
        status=_STATUSES.get(run.info.status, "running"),
        started_at=_iso(start_s),
        duration_s=max(end_s or 0, times[-1]),
        partial=partial_total,
        **grid_fields(WORLD),
    )
    series = thin({"time_s": times, "energy_j": joules, "gpu_energy_j": joules, "power_w": power})
    name = choose_metric(run.data.metrics) or ""
    metrics = _curves(name, _history(client, run, name, start_s), energy)
    return derive(RunDocument(summary, devices, params=run.data.params, series=series, metrics=metrics))


def _integrate(watts: dict[float, float], end_s: float | None) -> tuple[Points, bool]:
    """Joules so far, and whether readings were missing. MLflow stamps a reading at the end of the time it covers."""
    times, values = list(watts), list(watts.values())
    usual_s = statistics.median_low([end - start for start, end in pairwise(times)] or times)
    if end_s is not None and end_s > times[-1]:
        times, values = [*times, end_s], [*values, values[-1]]
    lengths = [end - start for start, end in pairwise([0, *times])]
    # A long silence is a resumed run or a monitor that gave up. Nothing is known about it, so it is not filled in.
    covered = [length if length <= 3 * usual_s else usual_s for length in lengths]
    totals = accumulate(seconds * value for seconds, value in zip(covered, values, strict=True))
    return [(0, 0), *zip(times, totals, strict=True)], covered != lengths


def _history(client: Any, run: Any, key: str, since_s: float = 0) -> History:
    points = client.get_metric_history(run.info.run_id, key) if key in run.data.metrics else ()
    known = (point for point in points if finite(point.value) is not None)
    return sorted((max(0, point.timestamp / 1000 - since_s), point.step, point.value) for point in known)


def _curves(name: str, history: History, energy: Points) -> dict[str, Curve]:
    rows = [(*point, _at(energy, point[0])) for point in history]
    return thin_metrics({name: Curve(*map(list, zip(*rows, strict=True)))}) if rows else {}


def _at(curve: Points, time_s: float) -> float:
    """Interpolated, and level beyond the ends."""
    after = bisect_left(curve, (time_s,))
    if after in (0, len(curve)):
        return curve[min(after, len(curve) - 1)][1]
    (t0, v0), (t1, v1) = curve[after - 1], curve[after]
    return v0 + (v1 - v0) * (time_s - t0) / (t1 - t0)
