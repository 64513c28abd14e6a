"""dashboard.html: the runs' data, Plotly and `dashboard.js` in one file."""

import json
from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from typing import Any
from urllib.parse import urlsplit

from e2am_track import text
from e2am_track.green.quality import is_loss, scale_of
from e2am_track.records.stored import StoredRun
from e2am_track.reports.charts import BLACK, PALETTE, Points, column, fewer
from e2am_track.reports.content import quality_text, started
from e2am_track.reports.markup import Html, asset, tag, whole_page
from e2am_track.reports.standings import Entry, by_project, caveats, document_of, rank, status_text, total, totals_text
from e2am_track.reports.terminal import clip, progress

_CURVE_POINTS = 120
_CURVES = {"quality": "Quality against energy", "power": "Power over time", "energy": "Energy over time"}


def render_dashboard(runs: Sequence[StoredRun], curves: int) -> str:
    """`curves` is how many runs' documents are fetched for their curves."""
    from plotly.offline import get_plotlyjs

    entries = rank(runs).entries
    wanted = sorted(entries, key=lambda entry: (entry.on_front, entry.run.summary.started_at or ""), reverse=True)
    fetched = {entry.run.summary.run_id: _curves(entry.run) for entry in progress(wanted[:curves], "Reading curves")}
    projects = by_project(entries)
    data = {
        "palette": [*PALETTE, "#56b4e9", BLACK],
        "runs": [_run(entry) | {"curves": fetched.get(entry.run.summary.run_id)} for entry in entries],
        "caveats": [[clip(name, 200), [*caveats([e.run.summary for e in own])]] for name, own in projects.items()],
    }
    stored = Html(json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"))
    scripts = Html(get_plotlyjs()), asset("dashboard.js")
    hashes = " ".join(f"'sha256-{b64encode(sha256(script.encode()).digest()).decode()}'" for script in scripts)
    return whole_page(
        "Energy dashboard",
        tag("main", tag("h1", "Energy dashboard"), _overview(entries, projects), _explorer()),
        tag("script", stored, type="application/json", id="data"),
        *(tag("script", script) for script in scripts),
        style=asset("dashboard.css"),
        allow=f"; script-src {hashes}; img-src data: blob:",  # the images are for saving a chart
    )


def _overview(entries: Sequence[Entry], projects: dict[str, list[Entry]]) -> list[Html]:
    def figures(own: Sequence[Entry]) -> list[str]:
        return [*totals_text(own), f"{len(own):,}"]

    labels = ("Energy", "CO₂e", "Cost", "Runs")
    tiles = (
        tag("div", tag("small", a), tag("b", b), class_="tile") for a, b in zip(labels, figures(entries), strict=True)
    )
    header = tag("tr", tag("th", "Project"), (tag("th", label, class_="figure") for label in labels))
    rows = (
        tag("tr", tag("td", clip(name, 200)), (tag("td", figure, class_="figure") for figure in figures(own)))
        for name, own in sorted(projects.items(), key=lambda item: -(total(item[1], "energy_j") or 0))
    )
    table = tag(
        "section", tag("h2", "Projects"), tag("div", tag("table", header, rows, id="projects"), class_="scroll short")
    )
    return [tag("div", tiles, class_="tiles"), *[table] * (len(projects) > 1)]


def _explorer() -> list[Html]:
    def labelled(words: str, control: Html) -> Html:
        return tag("label", tag("small", words), control)

    controls = (
        labelled("Project", tag("select", id="project")),
        labelled("Metric in the charts", tag("select", id="metric")),
        labelled("Filter", tag("input", id="filter", type="search", placeholder="name, status, hardware or lr=0.1")),
        tag("label", tag("input", id="front", type="checkbox"), " Pareto front only"),
    )
    choice = tag(
        "select", (tag("option", title, value=name) for name, title in _CURVES.items()), id="curve", aria_label="Curve"
    )
    plots = (
        tag("section", tag("h2", "Best quality against total energy"), tag("div", id="scatter", class_="plot")),
        tag("section", tag("h2", "Ticked runs ", choice), tag("div", id="curves", class_="plot")),
    )
    table = tag("div", tag("table", tag("thead"), tag("tbody"), id="runs"), class_="scroll")
    return [
        tag("noscript", tag("p", "The charts and the list of runs need JavaScript.", class_="caution")),
        tag("section", controls, class_="controls"),
        tag("div", id="caveats"),
        tag("div", plots, class_="pair"),
        tag("section", tag("h2", id="count"), table, tag("button", "Show more", id="more")),
    ]


def _run(entry: Entry) -> dict[str, Any]:
    """Each cell is the value to sort by and the text to show."""
    run, s = entry.run, entry.run.summary
    name, status = clip(s.run_name or s.run_id, 200), clip(status_text(s, entry.included), 80)
    metric = clip(s.quality_metric, 200) if s.quality_metric and s.quality_value is not None else ""
    return {
        "project": clip(s.project, 200),
        "metric": (metric or None, metric or text.UNKNOWN),
        "percent": s.quality is not None,
        "lowerIsBetter": is_loss(s.quality_metric or ""),
        "front": entry.on_front,
        "url": _link(run.url),
        "about": [
            clip(each, 200)
            for each in (s.run_id, s.hardware or "", *(text.without_secrets(f"{k}={v}") for k, v in run.params.items()))
        ],
        "name": (name, name),
        "quality": (s.quality_value if s.quality is None else 100 * s.quality, quality_text(s)),
        "energy": (s.energy_j, text.energy(s.energy_j)),
        "carbon": (s.co2_g, text.carbon(s.co2_g)),
        "perSample": (s.energy_per_sample_j, text.si(s.energy_per_sample_j, "J")),
        "time": (s.duration_s, text.duration(s.duration_s)),
        "measured": (s.measured_share, text.percent(s.measured_share)),
        "started": (s.started_at, clip(started(s).removesuffix(" UTC"), 16)),
        "status": (status, status),
    }


def _link(url: str | None) -> str | None:
    """Only a web address with no credentials in it."""
    parts = urlsplit(url or "")
    return (
        parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl() if parts.scheme in ("http", "https") else None
    )


def _curves(run: StoredRun) -> dict[str, Points] | None:
    if (document := document_of(run)) is None:
        return None
    curves = {"power": column(document, "power_w"), "energy": column(document, "energy_j"), "quality": []}
    if (name := document.summary.quality_metric) in document.metrics:
        curve = document.metrics[name]
        scale = scale_of(name, curve.value) or 100
        curves["quality"] = [(j, 100 * value / scale) for j, value in zip(curve.energy_j, curve.value, strict=True)]
    return {
        key: [(float(f"{x:.5g}"), float(f"{y:.5g}")) for x, y in fewer(points, _CURVE_POINTS)]
        for key, points in curves.items()
    }
