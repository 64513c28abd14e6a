"""A run as it stands in a tracker. One that is running, or was killed, has newer totals there than its document."""

import time
from collections.abc import Sequence
from dataclasses import replace

from e2am_track.green.metrics import ratio
from e2am_track.records.document import RunDocument, Summary
from e2am_track.records.series import CUMULATIVE, thin

_SILENCE_S = 3600


def is_current(document: RunDocument, summary: Summary) -> bool:
    return (document.summary.sessions, document.summary.duration_s) >= (summary.sessions, summary.duration_s)


def standing(document: RunDocument | None, summaries: Sequence[Summary]) -> RunDocument | None:
    """The document, extended by those of the successive summaries that came after it."""
    newer = {each.duration_s: each for each in summaries if document is None or not is_current(document, each)}
    if not newer:
        return document
    rows = [newer[duration_s] for duration_s in sorted(newer)]
    old = document.series if document else {}
    old_times = old.get("time_s", [])
    new = {name: [getattr(row, name) for row in rows] for name in CUMULATIVE}
    new["time_s"] = [row.duration_s for row in rows]
    before = [document.summary if document else Summary(""), *rows]
    new["power_w"] = [
        ratio((b.energy_j or 0) - (a.energy_j or 0), b.duration_s - a.duration_s)
        for a, b in zip(before, rows, strict=False)
    ]
    series = {name: old.get(name, [None] * len(old_times)) + new.get(name, [None] * len(rows)) for name in old | new}
    return replace(document or RunDocument(rows[-1]), summary=rows[-1], series=thin(series))


def as_of(document: RunDocument, last_written_s: float) -> RunDocument:
    """Marked as killed if it claims to be running, but has been silent for far longer than a live run ever is."""
    summary = document.summary
    if summary.status == "running" and time.time() - last_written_s > _SILENCE_S + summary.duration_s / 200:
        return replace(document, summary=replace(summary, status="killed"))
    return document
