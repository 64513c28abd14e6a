import json
from typing import Annotated

import typer

from e2am_track.cli.options import SOURCE_HELP, AsJson, TrackingUri, read_runs
from e2am_track.reports.comparison import compare_runs, format_comparison
from e2am_track.reports.gate import judge, parse_limit


def compare(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help=SOURCE_HELP, show_default=False)],
    fail_above: Annotated[
        str | None,
        typer.Option(
            metavar="10%", help="Given BASE and NEW, exit with 1 if energy per sample rose beyond this and the noise."
        ),
    ] = None,
    as_json: AsJson = False,
    tracking_uri: TrackingUri = None,
) -> None:
    """Show stored runs side by side, each against the first."""
    limit = None if fail_above is None else parse_limit(fail_above)
    if limit is not None and len(sources) != 2:
        raise ValueError("--fail-above needs two sources, BASE and NEW. Each may hold repeats of its run.")
    sides = [read_runs([source], tracking_uri) for source in sources]
    runs = [run for side in sides for run in side]
    comparison = compare_runs(runs)
    verdict = None if limit is None else judge(sides[0], sides[1], limit)
    if as_json:
        print(json.dumps(comparison | {"verdict": verdict and vars(verdict)}, indent=2))
    else:
        print(format_comparison(runs, comparison), *[verdict] * bool(verdict), sep="\n\n")
    if verdict and verdict.failed:
        raise typer.Exit(1)
