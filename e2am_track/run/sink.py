"""What a tracker or a notifier implements. The built-in sinks use nothing that a third party's cannot."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from e2am_track.records.document import RunDocument, Summary
from e2am_track.records.folder import DOCUMENT, METRICS, PAGE

# The summary's text that a tracker shows beside a run's figures.
LABELS = ("status", "hardware", "energy_method", "location", "quality_metric", "flops_label")


class Point(NamedTuple):
    """Resending gives the same point, timestamp included, so a tracker can drop the duplicate."""

    key: str  # starts with "e2am/"
    value: float  # finite
    step: int
    timestamp_s: float  # Unix time


class Rejected(Exception):
    """The service understood and said no. After three of these, what it refuses is left out and delivery goes on."""


class Sink:
    """Override what you need. `bind` and `params` run on the user's thread.

    `open` and those after it run on a background thread, one call at a time. They may block, as training does not
    wait for them, and one that raises is repeated later.
    """

    name = "sink"  # as in `sinks=["name"]`, and the name of its `e2am_track.sinks` entry point
    target: str | None = None  # the tracker run that it joins, so that two of our runs never publish to one at once
    project: str | None = None  # that run's project, which a run made by autolog takes as its own
    link: str | None = None  # where people find that run: a web address, or else words; free of secrets
    links: Mapping[str, str] = MappingProxyType({})  # the run's other sinks' `link`, set before `notify` and `finish`

    @property
    def service(self) -> str:
        """Sinks of one service share a thread, and one verdict on whether that service is down."""
        return f"{self.name}/{type(self).__qualname__}"

    def bind(self) -> "Sink":
        """The sink for one run. Look up the user's tracker run here, without touching the network."""
        return self

    def address(self) -> dict[str, Any] | None:
        """JSON keyword arguments, free of secrets, from which `e2am sync` can make this sink again. None: never."""
        return None

    def params(self) -> Mapping[str, Any]:
        """The hyperparameters that the joined tracker run holds, as far as they are known without the network."""
        return {}

    def open(self, document: RunDocument) -> RunDocument | None:
        """Make the tracker run if there is none. Return what it holds from earlier sessions, to be continued."""
        return None

    def write(self, points: list[Point], summary: Summary) -> None:
        """Take new points, and the totals so far."""

    def notify(self, message: str, summary: Summary) -> None:
        """Take news that should not wait for the end, such as a budget being reached."""

    def finish(self, document: RunDocument) -> None:
        """Take the final document. Every point has been written."""

    def flush(self, exiting: bool) -> bool:
        """Do what the end of the run need not wait for. Called after `finish`, now and then, until it returns True."""
        return True


def stored_files(document: RunDocument) -> dict[str, str]:
    """The files that every tracker keeps, by name."""
    from e2am_track.reports.page import render_page

    return {DOCUMENT: document.to_json(), METRICS: document.metrics_json(), PAGE: render_page(document)}
