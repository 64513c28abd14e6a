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
from e2am_track.text import sheet_cell

LEADERBOARD = "leaderboard.csv"
_LEADING = ("project", "run_name", "status", "quality_metric", "quality_value", "quality", "energy_j", "partial")
_FIELDS = (*_LEADING, *(name for name in Summary.__dataclass_fields__ if name not in _LEADING))
COLUMNS = ("pareto", *_FIELDS, "url", "source")
_ON, _OFF = b"yes,", b"no,"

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
    safe = (map(sheet_cell, row) for row in rows)
    csv.writer(buffer, lineterminator="\n").writerows(safe)
    return buffer.getvalue()


def claim(folder: Path) -> bytes:
    """The file as it is, which is about to be replaced. One that another program wrote is first copied aside."""
    try:
        content = (folder / LEADERBOARD).read_bytes()
    except FileNotFoundError:
        return b""
    if content and b"pareto" not in content[:16]:
        write_file(folder / "leaderboard.previous.csv", content)
    return content


def refresh(output_dir: Path, run_dir: Path) -> None:
    """Bring the file in line with the finished runs in `output_dir`, reading only `run_dir` and those it lacks.

    There is no lock, which network file systems may not honour. Each writer looks again after it has written, so
    whichever writes last also adds the runs of those that it overwrote.
    """
    own, written = os.fsencode(f"{run_dir.parent.name}/{run_dir.name}"), None
    header = csv_text([COLUMNS]).encode().rstrip()
    # Rows stay bytes, unparsed: at 10,000 runs the file is 8 MB. The last cell of each is its run's folder.
    first, *rest = claim(output_dir).split(b"\n")
    listed = {line[line.rfind(b",") + 1 :]: line for line in rest[:-1]} if first == header else {}
    # The row of a run that was still going leaves, until the run has finished.
    current = {folder for folder, line in listed.items() if b",running," not in line} - {own}
    while (finished := _finished(output_dir, current)) != written:
        kept, wanted = dict(listed), current & finished
        gone = [kept.pop(folder) for folder in listed.keys() - wanted]
        front_intact = not any(line.startswith(_ON) for line in gone)
        try:
            lines = _merged([*kept.values()], _read_lines(output_dir, finished - wanted), front_intact)
        except (ValueError, csv.Error):  # someone has edited the file
            lines = _merged([], _read_lines(output_dir, finished), front_intact)
        write_file(output_dir / LEADERBOARD, b"\n".join([header, *lines, b""]))
        written = finished


def _finished(output_dir: Path, known: set[bytes]) -> set[bytes]:
    """As project/run. Listing is cheap and asking after a file is not, so only new folders are asked."""
    root = os.fsencode(output_dir)
    found: set[bytes] = set()
    for project in os.listdir(root):
        with suppress(OSError):
            found.update(map((project + b"/").__add__, os.listdir(os.path.join(root, project))))
    found -= {name for name in found - known if not os.path.exists(os.path.join(root, name, METRICS.encode()))}
    return found


def _read_lines(output_dir: Path, folders: set[bytes]) -> list[bytes]:
    """Marked as on the front, until `_merged` finds otherwise."""
    rows = []
    for folder in map(os.fsdecode, sorted(folders)):
        with suppress(ValueError, OSError):  # `e2am leaderboard` names an unreadable run; a training run stays quiet
            rows.append(cells_of(read_summary(output_dir / folder), True, None, folder))
    return csv_text(rows).encode().split(b"\n")[:-1]


def _merged(lines: list[bytes], new: list[bytes], front_intact: bool) -> list[bytes]:
    """Only the front and the new rows can be on the new front, unless a row has left it."""
    if len(new) > len(lines) / 20:
        lines = sorted(lines + new, key=_line_standing)
    else:
        for line in new:
            insort(lines, line, key=_line_standing)
    rivals = [at for at, line in enumerate(lines) if not front_intact or line.startswith(_ON)]
    front = pareto_front([_line_point(lines[at]) for at in rivals])
    for index, at in enumerate(rivals):
        lines[at] = (_ON if index in front else _OFF) + lines[at].partition(b",")[2]
    return lines


def _line_point(line: bytes) -> Point:
    _, project, _, _, metric, *figures, partial = next(csv.reader([line.decode()]))[: 1 + len(_LEADING)]
    value, quality, energy_j = (float(cell) if cell else None for cell in figures)
    return (project, metric), None if partial.lower() == "true" else energy_j, merit(metric, quality, value)


def _line_standing(line: bytes) -> tuple[object, ...]:
    return standing(_line_point(line))
