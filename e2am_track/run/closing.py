"""What the user is left with when a run ends: its status, its files and a few lines in the terminal."""

import sys
from contextlib import suppress
from pathlib import Path

from e2am_track import text
from e2am_track.config import Settings
from e2am_track.green.carbon import WORLD
from e2am_track.records.document import RunDocument
from e2am_track.records.folder import save_document
from e2am_track.records.journal import cannot_write
from e2am_track.run import sigterm
from e2am_track.run.budget import BudgetExceeded
from e2am_track.run.sink import Sink
from e2am_track.safety import did_you_mean, guarded

_MAX_ERROR_CHARACTERS = 500
_hints_given: set[str] = set()


def status_after(error: BaseException | None) -> str:
    if error is None or isinstance(error, GeneratorExit):
        return "completed"
    if isinstance(error, BudgetExceeded) or type(error).__name__ == "TrialPruned":
        return "stopped"
    if isinstance(error, KeyboardInterrupt) or sigterm.raised_by_handler(error):
        return "interrupted"
    if isinstance(error, SystemExit):
        return "completed" if not error.code else "interrupted" if error.code in (130, 143) else "failed"
    return "failed"


def describe_error(error: BaseException) -> str:
    description = type(error).__name__
    with suppress(Exception):  # the user's own __str__
        description += f": {error}" if str(error) else ""
    return text.without_secrets(description[: 10 * _MAX_ERROR_CHARACTERS])[:_MAX_ERROR_CHARACTERS]


def write_files(document: RunDocument, run_dir: Path, settings: Settings, full: bool) -> None:
    with guarded("writing the reports"):
        try:
            save_document(document, run_dir)
            if settings.reports:
                from e2am_track.reports.files import refresh_leaderboard, write_reports

                write_reports(document, run_dir, full=full, pdf=settings.pdf)
                refresh_leaderboard(run_dir.parents[1], run_dir)
        except OSError as error:
            cannot_write(run_dir, error)


def say(*lines: str) -> None:
    """On stderr, which leaves the program's own output alone."""
    with suppress(OSError, ValueError, AttributeError):  # closed, full or absent
        sys.stderr.write("".join(f"{text.printable(line)}\n" for line in lines))
        sys.stderr.flush()


def print_summary(document: RunDocument, run_dir: Path, sinks: list[Sink]) -> None:
    summary = document.summary
    basis = text.basis(summary.measured_share, summary.shared) + ", partial" * summary.partial
    figures = [
        f"{text.energy(summary.energy_j)} ({basis})",
        f"{text.carbon(summary.co2_g)} CO2e ({summary.location})",
        f"cost {text.number(summary.cost)}" if summary.cost is not None else "",
        text.si(summary.flops, "FLOPs") if summary.flops else "",
        f"{summary.quality_metric} {summary.quality_value:.4g}" if summary.quality_value is not None else "",
    ]
    lines = [
        f"e2am: {summary.run_name} {summary.status} after {text.duration(summary.duration_s)}",
        "  " + ", ".join(filter(None, figures)),
        *(f"  {sink.name}: {sink.link}" for sink in sinks if sink.link),
        f"  folder: {run_dir}",
    ]
    if summary.quality_metric and summary.quality_value is None:
        hint = did_you_mean(summary.quality_metric, document.metrics)
        lines.append(f"  The quality metric {summary.quality_metric!r} was never logged as a number.{hint}")
    if summary.location == WORLD.location and "place" not in _hints_given:
        _hints_given.add("place")
        lines.append('  Carbon uses the world average. For your grid, pass country="FR" or set E2AM_COUNTRY.')
    say(*lines)
