import json
import math
from pathlib import Path
from typing import Annotated

import typer

from e2am_track.cli.options import AsJson, Sources, TrackingUri, or_results_folder, read_runs
from e2am_track.records.folder import write_file
from e2am_track.reports.sheet import LEADERBOARD, claim
from e2am_track.reports.standings import as_csv, as_records, format_standings, rank
from e2am_track.text import printable


def leaderboard(
    sources: Sources = None,
    target: Annotated[float | None, typer.Option(help="Rank by the energy used to reach this quality.")] = None,
    top: Annotated[int, typer.Option(min=1, help="Rows to print for each metric, besides the Pareto front.")] = 20,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default the source, if it is one folder; otherwise here.")
    ] = None,
    as_json: AsJson = False,
    tracking_uri: TrackingUri = None,
) -> None:
    """Rank stored runs, mark the Pareto front of quality against energy, and write leaderboard.csv."""
    if target is not None and not math.isfinite(target):
        raise ValueError(f"--target must be a number, not {target}.")
    sources = or_results_folder(sources)
    standings = rank(read_runs(sources, tracking_uri), target)
    print(json.dumps(as_records(standings)) if as_json else format_standings(standings, top))
    only = Path(sources[0]).expanduser()
    folder = out or (only if len(sources) == 1 and only.is_dir() else Path())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        claim(folder)
        write_file(folder / LEADERBOARD, as_csv(standings, folder))
    except OSError as error:
        raise OSError(f"Cannot write {folder / LEADERBOARD} ({error.strerror}). Choose a folder with --out.") from None
    if not as_json:
        print(printable(f"Wrote {folder / LEADERBOARD}"))
