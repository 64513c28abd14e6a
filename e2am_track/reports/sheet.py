"""leaderboard.csv, and keeping it current in a results folder at little cost however many runs there are."""

import csv
import io
import os
from bisect import insort
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from e2am_track.green.pareto import merit, pareto_front
from e2am_track.records.document import Summary
from e2am_track.records.folder import METRICS, read_summary, write_file
from e2am_track.text import printable

LEADERBOARD = "leaderboard.csv"
_LEADING = ("project", "run_name", "status", "quality_metric", "quality_value", "quality", "energy_j", "partial")
_FIELDS = (*_LEADING, *(name for name in Summary.__dataclass_fields__ if name not in _LEADING))
COLUMNS = ("pareto", *_FIELDS, "url", "source")
_ON, _OFF = "yes,", "no,"

Point = tuple[tuple[str, str], float | None, float | None]


def point_of(s: Summary) -> Point:
    """Runs compete within a project and a metric. A total known to be too low does not compete."""
    group = (s.project, s.quality_metric or "")
    return group, None if s.partial else s.energy_j, merit(s.quality_metric, s.quality, s.quality_value)


def standing(point: Point) -> tuple[object, ...]:
    """Sorts each group's best quality first, then its least energy, and the unknown last."""
    (project, metric), energy_j, quality = point
    return project, quality is None, metric, -(quality or 0), energy_j is None, energy_j or 0


def cells_of(summary: Summary, on_front: bool, url: str | None, source: str) -> list[object]:
    return ["yes" if on_front else "no", *map(vars(summary).__getitem__, _FIELDS), url, source]


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """One line a row, with text that a spreadsheet will not take for a formula."""
    buffer = io.StringIO()
    safe = ([_inert(cell) if type(cell) is str else cell for cell in row] for row in rows)
    csv.writer(buffer, lineterminator="\n").writerows(safe)
    return buffer.getvalue()


def _inert(cell: str) -> str:
    cell = cell if cell.isprintable() else printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def refresh(output_dir: Path, run_dir: Path) -> None:
    """Bring the file in line with the finished runs in `output_dir`, reading only `run_dir` and those it lacks.

    There is no lock, which network file systems may not honour. Each writer looks again after it has written, so
    whichever writes last also adds the runs of those that it overwrote.
    """
    header = csv_text([COLUMNS])
    lines: list[str] = []
    with suppress(OSError, ValueError):
        first, *rest = (output_dir / LEADERBOARD).read_text(encoding="utf-8").split("\n")
        lines = rest[:-1] if f"{first}\n" == header else []
    own = f"{run_dir.parent.name}/{run_dir.name}"
    listed = {_source(line) for line in lines}
    current = {_source(line) for line in lines if ",running," not in line} - {own}
    written = None
    while (finished := _finished(output_dir, listed)) != written:
        try:
            lines = _updated(lines, current & finished, _read_lines(output_dir, finished - current))
        except (ValueError, csv.Error):  # someone has edited the file
            lines = _updated([], set(), _read_lines(output_dir, finished))
        write_file(output_dir / LEADERBOARD, header + "\n".join([*lines, ""]))
        listed = current = written = finished


def _finished(output_dir: Path, listed: set[str]) -> set[str]:
    """As project/run. Listing is cheap and asking after a file is not, so only new folders are asked."""
    found: set[str] = set()
    for project in os.listdir(output_dir):
        with suppress(OSError):
            found.update([f"{project}/{name}" for name in os.listdir(output_dir / project)])
    return found - {name for name in found - listed if not os.path.exists(output_dir / name / METRICS)}


def _read_lines(output_dir: Path, folders: set[str]) -> list[str]:
    rows = []
    for folder in sorted(folders):
        with suppress(ValueError, OSError):  # `e2am leaderboard` names an unreadable run; a training run stays quiet
            rows.append(cells_of(read_summary(output_dir / folder), False, None, folder))
    return csv_text(rows).split("\n")[:-1]


def _updated(lines: list[str], keep: set[str], new: list[str]) -> list[str]:
    """Only the front and the new rows can be on the new front, unless a row has left it."""
    kept = [line for line in lines if _source(line) in keep]
    intact = sum(line.startswith(_ON) for line in kept) == sum(line.startswith(_ON) for line in lines)
    if len(new) > len(kept) / 20:
        kept = sorted(kept + new, key=_line_standing)
    else:
        for line in new:
            insort(kept, line, key=_line_standing)
    added = {id(line) for line in new}  # hashing the lines themselves would read all of them
    rivals = [at for at, line in enumerate(kept) if not intact or line.startswith(_ON) or id(line) in added]
    front = pareto_front([_line_point(kept[at]) for at in rivals])
    for index, at in enumerate(rivals):
        kept[at] = (_ON if index in front else _OFF) + kept[at].partition(",")[2]
    return kept


def _source(line: str) -> str:
    return line[line.rfind(",") + 1 :]


def _line_point(line: str) -> Point:
    _, project, _, _, metric, *figures, partial = next(csv.reader([line]))[: 1 + len(_LEADING)]
    value, quality, energy_j = (float(cell) if cell else None for cell in figures)
    return (project, metric), None if partial.lower() == "true" else energy_j, merit(metric, quality, value)


def _line_standing(line: str) -> tuple[object, ...]:
    return standing(_line_point(line))
