"""Writes a run's reports into its folder. Safe on any thread and at interpreter exit."""

from pathlib import Path

from e2am_track.records.document import RunDocument
from e2am_track.records.folder import PAGE, write_file
from e2am_track.safety import require

PDF, README = "report.pdf", "README.md"


def write_reports(document: RunDocument, folder: Path, *, full: bool, pdf: bool = False) -> None:
    """Write report.html; if `full`, also README.md, a PNG of each chart and compute.csv; if `pdf`, report.pdf."""
    from e2am_track.reports.content import compute_rows, report_of
    from e2am_track.reports.page import render_page

    folder.mkdir(parents=True, exist_ok=True)
    write_file(folder / PAGE, render_page(document))
    if not (full or pdf):
        return
    report = report_of(document)
    if full:
        from e2am_track.reports.plots import chart_png
        from e2am_track.reports.readme import render_readme
        from e2am_track.reports.sheet import csv_text

        write_file(folder / README, render_readme(report))
        if rows := compute_rows(document.summary):
            write_file(folder / "compute.csv", csv_text([("part", "flops", "bops"), *rows]))
        for chart in report.charts:
            write_file(folder / f"{chart.name}.png", chart_png(chart))
    if pdf:
        require("reportlab", "pdf")
        from e2am_track.reports.pdf import render_pdf

        write_file(folder / PDF, render_pdf(report))


def refresh_leaderboard(output_dir: Path, run_dir: Path) -> None:
    """Bring `output_dir`'s leaderboard.csv up to date, now that the run in `run_dir` has saved its document."""
    from e2am_track.reports.sheet import refresh

    refresh(output_dir, run_dir)
