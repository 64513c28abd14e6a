import json
from pathlib import Path
from typing import Annotated

import typer

from e2am_track.cli.options import SOURCE_HELP, AsJson, TrackingUri, read_runs
from e2am_track.config import Settings, TrainingSettings, load_settings
from e2am_track.records.folder import config_yaml
from e2am_track.reports.advice import advise, format_advice


def optimize(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=f"{SOURCE_HELP} With --measure, a model file.")],
    measure: Annotated[bool, typer.Option("--measure", help="Try the changes on a file for e2am train.")] = False,
    config: Annotated[Path | None, typer.Option(help="With --measure: the settings to start from.")] = None,
    epochs: Annotated[int | None, typer.Option(help="With --measure: the length of the full run.")] = None,
    device: Annotated[str | None, typer.Option(help="With --measure: such as cpu or cuda:1.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="With --measure: fresh processes for each change.")] = 2,
    seconds: Annotated[float, typer.Option(min=0.01, help="With --measure: measured time in each.")] = 3.0,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="With --measure: write optimized.yaml there.")] = None,
    tracking_uri: TrackingUri = None,
    as_json: AsJson = False,
) -> None:
    """Suggest how a stored run could use less energy, or try the changes on a model file."""
    if measure != (source.lower().endswith(".py") and Path(source).is_file()):
        raise ValueError(
            "Give a stored run, or a Python file that defines get_model() and get_loaders() with --measure."
        )
    if not measure:
        _advise(source, tracking_uri, as_json)
        return
    from e2am_track.trials import findings
    from e2am_track.trials.measure import measure as try_changes

    run_settings = load_settings(Settings, {"config": config})
    settings = load_settings(TrainingSettings, {"config": config, "epochs": epochs, "device": device})
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)  # an error now, not after the trials
    found = try_changes(Path(source), settings, rounds, seconds, lambda line: typer.echo(line, err=True))
    data = findings.as_data(found, run_settings)
    print(json.dumps(data, indent=2) if as_json else findings.as_text(data))
    if out is not None:
        (out / "optimized.yaml").write_text(config_yaml(data["config"]), encoding="utf-8")


def _advise(source: str, tracking_uri: str | None, as_json: bool) -> None:
    runs = read_runs([source], tracking_uri)
    newest = max(runs, key=lambda run: run.summary.started_at or "")
    if len(runs) > 1:
        typer.echo(f"e2am: this is the newest of {len(runs)} runs; name one to see another.", err=True)
    suggestions = advise(newest.document)
    print(
        json.dumps(list(map(vars, suggestions)), indent=2) if as_json else format_advice(newest.document, suggestions)
    )
