from pathlib import Path
from typing import Annotated

import typer

from e2am_track.cli.options import Sources, TrackingUri, or_results_folder, read_runs
from e2am_track.records.folder import write_file
from e2am_track.reports.dashboard import render_dashboard
from e2am_track.safety import require
from e2am_track.text import printable


def dashboard(
    sources: Sources = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where dashboard.html goes.")] = Path(),
    curves: Annotated[
        int, typer.Option(min=0, help="Runs to fetch curves for: the Pareto front, then the newest.")
    ] = 500,
    tracking_uri: TrackingUri = None,
) -> None:
    """Write one interactive page about many runs, which works offline."""
    require("plotly", "dashboard")
    page = render_dashboard(read_runs(or_results_folder(sources), tracking_uri), curves)
    out.mkdir(parents=True, exist_ok=True)
    write_file(out / "dashboard.html", page)
    print(printable(out / "dashboard.html"))
