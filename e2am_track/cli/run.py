import json
import re
import shutil
from pathlib import Path
from typing import Annotated

import typer

from e2am_track.integrations.command import measure_command
from e2am_track.integrations.monitor import monitor

CONTEXT = {"allow_interspersed_args": False}


def run(
    command: Annotated[list[str] | None, typer.Argument(help="The program and its arguments, after --.")] = None,
    cmd: Annotated[str | None, typer.Option(help="The same as one string, which a shell runs.")] = None,
    tag: Annotated[str | None, typer.Option(help="The run's name; by default the program's.")] = None,
    project: Annotated[str | None, typer.Option(help="The project that it belongs to.")] = None,
    interval: Annotated[float | None, typer.Option(help="Seconds between readings.")] = None,
    out_dir: Annotated[Path | None, typer.Option("--out-dir", "--out_dir", "--out", help="The results folder.")] = None,
    sink: Annotated[list[str] | None, typer.Option(help="Publish there too, such as mlflow. Repeatable.")] = None,
    country: Annotated[str | None, typer.Option(help="Where the electricity comes from.")] = None,
    budget_wh: Annotated[float | None, typer.Option(help="Send SIGTERM at this much energy.")] = None,
    budget_co2_g: Annotated[float | None, typer.Option(help="Send SIGTERM at this much carbon.")] = None,
    config: Annotated[Path | None, typer.Option(help="A YAML file of settings.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the totals as a last line of JSON.")] = False,
) -> None:
    """Measure any program and its children, and return its exit code."""
    if bool(command) == bool(cmd and cmd.strip()):
        raise ValueError('Give one command: e2am run -- python train.py, or e2am run --cmd "python train.py".')
    if command and shutil.which(command[0]) is None:
        typer.echo(f"e2am: {command[0]!r} was not found, or is not executable.", err=True)
        raise typer.Exit(127)
    measuring = monitor(
        project, tag, sinks=sink or (), interval_s=interval, output_dir=out_dir, country=country,
        budget_wh=budget_wh, budget_co2_g=budget_co2_g, config=config,
    )  # fmt: skip
    finished, returncode = measure_command(command or cmd or "", measuring, _program(command, cmd))
    if as_json:
        print(json.dumps({"returncode": returncode, "run_dir": str(finished.run_dir), **vars(finished.result)}))
    raise typer.Exit(returncode)


def _program(command: list[str] | None, shell_line: str | None) -> str:
    """Arguments and variables can hold secrets, so only this name is kept."""
    plain = re.match(r"\s*(?:\w+=[\w./:,-]*\s+)*([\w./-]+)(?:\s|$)", shell_line or "")
    return Path(command[0] if command else plain[1] if plain else "sh").name
