"""Runs ranked against each other, and their totals."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from e2am_track import text
from e2am_track.green.metrics import energy_to_target_j
from e2am_track.green.pareto import pareto_front
from e2am_track.green.quality import reaches
from e2am_track.records.document import RunDocument, Summary
from e2am_track.records.stored import StoredRun, is_imported
from e2am_track.reports.content import cost_text, quality_text
from e2am_track.reports.sheet import COLUMNS, cells_of, csv_text, point_of, standing
from e2am_track.reports.terminal import clip, format_table, progress, report_skipped

_TO_TARGET = "energy_to_target_j"


class Entry(NamedTuple):
    run: StoredRun
    on_front: bool
    included: bool  # in the total of another of these runs
    to_target_j: float | None


class Standings(NamedTuple):
    entries: list[Entry]  # by project and metric, the best first
    target: float | None


def rank(runs: Sequence[StoredRun], target: float | None = None) -> Standings:
    """By quality, or by the energy used until it reached `target`."""
    points = [point_of(run.summary) for run in runs]
    front, included = pareto_front(points), _included(runs)
    costs = (
        [None] * len(runs)
        if target is None
        else [_to_target_j(run, target) for run in progress(runs, "Reading curves")]
    )

    def place(index: int) -> tuple[object, ...]:
        usual = standing(points[index])
        return *usual[:3], costs[index] is None, costs[index] or 0, *usual[3:]

    order = sorted(range(len(runs)), key=place)
    return Standings([Entry(runs[at], at in front, included[at], costs[at]) for at in order], target)


def document_of(run: StoredRun) -> RunDocument | None:
    """Names the run if it cannot be read. Keeps nothing, so that thousands can be read in turn."""
    try:
        return run.fetch()
    except (ValueError, OSError) as error:
        report_skipped(run.source, error)
        return None


def _to_target_j(run: StoredRun, target: float) -> float | None:
    s, name = run.summary, run.summary.quality_metric or ""
    # The summary holds the best value, so a run that never got there needs no download.
    best, scale = (s.quality_value, None) if s.quality is None else (s.quality + 1e-9, 1.0)
    if best is None or s.energy_j is None or not reaches(name, best, target, scale):
        return None
    curve = document.metrics.get(name) if (document := document_of(run)) else None
    return energy_to_target_j(name, curve.value, curve.energy_j, target) if curve else None


def _included(runs: Sequence[StoredRun]) -> list[bool]:
    holders = {run.summary.run_id: run.summary for run in runs}
    if any(run.summary.parent_id and run.summary.parent_id not in holders for run in runs):
        for run in runs:  # a parent may be a later session of a resumed run
            with suppress(ValueError, OSError):
                holders.update(dict.fromkeys(run.session_ids() - holders.keys(), run.summary))

    def has_holder(child: Summary) -> bool:
        parent = holders.get(child.parent_id or "")
        return parent is not None and parent is not child and parent.energy_j is not None

    return [has_holder(run.summary) for run in runs]


def total(entries: Sequence[Entry], name: str) -> float | None:
    """The sum of one of the summary's figures, with no run counted twice. None if no run knows it."""
    known = [
        value for entry in entries if not entry.included and (value := getattr(entry.run.summary, name)) is not None
    ]
    return sum(known) if known else None


def totals_text(entries: Sequence[Entry]) -> tuple[str, str, str]:
    """Energy, carbon and cost."""
    cost, priced = total(entries, "cost"), sum(entry.run.summary.cost is not None for entry in entries)
    coverage = f" ({priced:,} of {len(entries):,} priced)" if 0 < priced < len(entries) else ""
    return text.energy(total(entries, "energy_j")), text.carbon(total(entries, "co2_g")), cost_text(cost) + coverage


def by_project(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    projects: dict[str, list[Entry]] = {}
    for entry in entries:
        projects.setdefault(entry.run.summary.project, []).append(entry)
    return projects


def caveats(summaries: Sequence[Summary]) -> Iterator[str]:
    """Why these runs' energies or qualities cannot be compared at face value."""

    def several(values: Iterator[str | None]) -> str:
        counts = Counter(value for value in values if value)
        names = [clip(name, 90) for name, _ in counts.most_common(3)] + ["…"] * (len(counts) > 3)
        return "; ".join(names) if len(counts) > 1 else ""

    if names := several(s.hardware for s in summaries):
        yield f"The hardware differs: {names}."
    shares = [s.measured_share for s in summaries if s.measured_share is not None]
    if shares and max(shares) - min(shares) > 0.25:
        spread = f"{text.percent(min(shares))} to {text.percent(max(shares))}"
        yield f"Estimated energy stands against measured: the measured share runs from {spread}."
    elif names := several(s.energy_method for s in summaries):
        yield f"The energy was obtained in different ways: {names}."
    if names := several(s.quality_metric for s in summaries):
        yield f"The quality metric differs: {names}."
    for count, words in (
        (sum(s.partial for s in summaries), "totals that are too low, as a rank or a sensor went silent"),
        (sum(s.shared for s in summaries), "energy that may include other work"),
        (sum(s.status not in ("completed", "stopped") for s in summaries), "not completed"),
    ):
        if count:
            yield f"{count:,} of {len(summaries):,} runs {'has' if count == 1 else 'have'} {words}."


def status_text(s: Summary, included: bool) -> str:
    remarks = {"nested": included, "partial": s.partial, "GPU watts only": is_imported(s)}
    return ", ".join([s.status, *(remark for remark, applies in remarks.items() if applies)])


def _rows(standings: Standings, folder: Path | None) -> Iterator[list[object]]:
    """The header and the rows. A source inside `folder` is given relative to it."""
    with_target, inside = standings.target is not None, f"{folder}/" if folder else ""
    yield [*COLUMNS, *[_TO_TARGET] * with_target]
    for run, on_front, _, to_target_j in standings.entries:
        yield cells_of(run.summary, on_front, run.url, run.source.removeprefix(inside)) + [to_target_j] * with_target


def as_csv(standings: Standings, folder: Path) -> str:
    return csv_text(_rows(standings, folder))


def as_records(standings: Standings) -> list[dict[str, Any]]:
    header, *rows = _rows(standings, None)
    return [dict(zip(map(str, header), row, strict=True)) | {"pareto": row[0] == "yes"} for row in rows]


def format_standings(standings: Standings, top: int) -> str:
    """A table for each project, of the `top` runs for each metric and the rest of the front."""
    blocks = []
    for project, entries in by_project(standings.entries).items():
        energy, carbon, cost = totals_text(entries)
        figures = [energy, f"{carbon} CO₂e", *[f"cost {cost}"] * (cost != text.UNKNOWN)]
        title = f"{clip(project, 80)}: {len(entries):,} run{'s' * (len(entries) > 1)}, {', '.join(figures)}"
        rows = list(_table_rows(entries, standings.target, top))
        notes = [f"Note: {caveat}" for caveat in caveats([entry.run.summary for entry in entries])]
        if hidden := len(entries) - len(rows) + 1:
            notes.insert(0, f"{hidden:,} more not shown (--top).")
        blocks.append("\n".join((title, format_table(rows, right=(0, *range(5, len(rows[0]) - 1))), *notes)))
    return "\n\n".join([*blocks, "* on the Pareto front: no other run is as good for less energy"])


def _table_rows(entries: Sequence[Entry], target: float | None, top: int) -> Iterator[list[str]]:
    aimed = target is not None
    yield [
        "#",
        "",
        "Run",
        "Id",
        "Metric",
        "Best",
        *[f"To {target or 0:g}"] * aimed,
        "Energy",
        "CO₂e",
        "Time",
        "Measured",
        "Status",
    ]
    places: Counter[str | None] = Counter()
    for run, on_front, included, to_target_j in entries:
        s = run.summary
        places[s.quality_metric] += 1
        if places[s.quality_metric] <= top or on_front:
            yield [
                f"{places[s.quality_metric]:,}",
                "*" * on_front,
                clip(s.run_name, 32),
                s.run_id[:8],
                clip(s.quality_metric or text.UNKNOWN, 24),
                quality_text(s),
                *[text.energy(to_target_j)] * aimed,
                text.energy(s.energy_j),
                text.carbon(s.co2_g),
                text.duration(s.duration_s),
                text.percent(s.measured_share),
                status_text(s, included),
            ]
