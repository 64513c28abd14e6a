from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from e2am_track.backends.registry import make_sinks
from e2am_track.backends.sync import deliver, pending_deliveries
from e2am_track.config import Settings, load_settings
from e2am_track.records.folder import find_run_dirs
from e2am_track.run.delivery import Delivery
from e2am_track.text import printable, without_secrets


def sync(
    folder: Annotated[Path | None, typer.Argument(help="A run's folder, or a results folder.")] = None,
    sink: Annotated[list[str] | None, typer.Option(help="Also publish runs that were never sent there.")] = None,
) -> None:
    """Send what runs could not deliver, and publish killed runs."""
    folder = folder or Path(load_settings(Settings, {}).output_dir)
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder.")
    sinks = make_sinks(sink or ())
    for each in sinks:
        if each.bind().address() is None:
            raise ValueError(f"{each.name} is not a tracker: news of a past run would be stale.")
    pending: list[Delivery] = []
    failures, failures_in_a_row = [], Counter[str]()
    for run_dir in find_run_dirs(folder):
        try:
            pending += pending_deliveries(run_dir, sinks)
        except Exception as error:  # one run must not hold back the others
            failures.append(f"{run_dir}: {error}")
    # Oldest first, as the sessions of a resumed run build on each other.
    for delivery in sorted(pending, key=lambda each: each.ledger.started_s):
        name = delivery.ledger.head.summary.run_name
        try:
            if failures_in_a_row[delivery.sink.service] >= 3:
                raise ConnectionError("not tried, as it has just failed three times")
            deliver(delivery)
            failures_in_a_row[delivery.sink.service] = 0
            outcome = "left as it is, as it has since been continued in" if delivery.is_outdated else "sent to"
            print(printable(f"{name}: {outcome} {delivery.sink.name} {delivery.sink.link or ''}"))
        except Exception as error:
            failures_in_a_row[delivery.sink.service] += 1
            failures.append(f"{name}: not sent to {delivery.sink.name}: {error}")
    for failure in failures:
        typer.echo(printable(without_secrets(f"e2am: {failure}"))[:400], err=True)
    if not pending and not failures:
        print("Nothing is waiting to be sent.")
    raise typer.Exit(1 if failures else 0)
