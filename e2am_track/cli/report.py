from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from e2am_track.cli.options import Source, TrackingUri, read_runs
from e2am_track.green.carbon import Grid, find_grid
from e2am_track.records.derive import with_grid
from e2am_track.records.document import RunDocument
from e2am_track.records.folder import CONFIG, DOCUMENT, JOURNAL, METRICS, PAGE, read_summary, run_dir_for, save_document
from e2am_track.records.stored import StoredRun
from e2am_track.reports.files import PDF, README, refresh_leaderboard, write_reports
from e2am_track.reports.sheet import LEADERBOARD
from e2am_track.reports.standings import document_of
from e2am_track.safety import require
from e2am_track.text import file_name, printable


def report(
    source: Source,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default a run's own folder, or reports/ for a tracker's run.")
    ] = None,
    pdf: Annotated[bool, typer.Option("--pdf", help="Also write report.pdf.")] = False,
    country: Annotated[str | None, typer.Option(help="Recompute carbon for this country.")] = None,
    region: Annotated[str | None, typer.Option(help="Recompute carbon for this region.")] = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Write the page, plots, README and metrics.json of each stored run."""
    grid = find_grid(country, region) if country or region else None
    if pdf:
        require("reportlab", "pdf")
    runs = read_runs([source], tracking_uri)
    written = 0
    for run in runs:
        if (document := run.document if len(runs) == 1 else document_of(run)) is None:
            continue
        folder = out if out and len(runs) == 1 else _folder_for(run, out)
        if grid:
            document = _moved(document, grid, country, region)
        _save(document, folder, changed=grid is not None)
        write_reports(document, folder, full=True, pdf=pdf or (folder / PDF).exists())  # never leave a stale one
        print(printable(folder / PAGE), flush=True)
        written += 1
    if not written:
        raise ValueError(f"None of the runs in {source} could be read.")


def _folder_for(run: StoredRun, out: Path | None) -> Path:
    if run.run_dir and not out:
        return run.run_dir
    return run_dir_for(str(out or "reports"), run.project, run.run_name, file_name(run.run_id))


def _moved(document: RunDocument, grid: Grid, country: str | None, region: str | None) -> RunDocument:
    place = {"country": country, "region": region, "carbon_intensity_g_per_kwh": None}
    return with_grid(replace(document, settings=document.settings | place), grid)


def _save(document: RunDocument, folder: Path, changed: bool) -> None:
    """Store the document, unless that would replace other files or mask a journal that is still growing."""
    has_journal, has_document = (folder / JOURNAL).exists(), (folder / DOCUMENT).exists()
    if has_journal or has_document:
        held = read_summary(folder)
        if held.run_id != document.summary.run_id:
            raise ValueError(f"{folder} holds another run. Choose another --out.")
        if has_journal and "running" in (held.status, document.summary.status):
            return
        if has_document and held == document.summary and not changed and (folder / METRICS).exists():
            return
    elif taken := [name for name in (README, CONFIG, METRICS) if (folder / name).exists()]:
        raise ValueError(f"{folder / taken[0]} is not a report's and would be replaced. Choose another --out.")
    save_document(document, folder)
    output_dir = folder.absolute().parent.parent
    if has_journal and (output_dir / LEADERBOARD).exists():
        refresh_leaderboard(output_dir, folder.absolute())
