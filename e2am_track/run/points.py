"""What a tracker is sent: the journal's rows and metrics as points, spaced more widely as the run ages."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from e2am_track.green.metrics import per_kwh
from e2am_track.records.document import RunDocument, Summary
from e2am_track.records.ledger import Ledger
from e2am_track.run.sink import Point

PREFIX = "e2am/"
_SPACING = 1 / 250  # of the run's age, which makes about 2,500 points of a month
_WHOLE_POINTS = 1000  # of a logged metric, and of epochs
_MAX_PHASES = 10
_TOTALS = (
    "duration_s", "avg_power_w", "measured_share", "cost", "steps", "samples", "tokens", "bops", "forward_flops",
    "backward_flops", "parameters", "mfu", "quality", "green_score", "accuracy_per_joule", "flops_per_joule",
    "energy_per_sample_j", "energy_per_token_j", "co2_per_sample_g", "co2_per_token_g",
)  # fmt: skip
_OWN_NAMES = {*_TOTALS, "energy_wh", "co2_g", "power_w", "gpu_percent", "flops", "eag", "epoch_energy_wh"}

# For each stream, the index of its next entry and the time of the last one sent.
Cursor = dict[str, tuple[int, float]]


class Feed:
    """Reads a ledger as points that continue `earlier`, the sessions before a resume. Needs the ledger's lock.

    The step of our own series is the number of power readings so far, which never restarts, so that a tracker shows the
    total as the last value.
    """

    def __init__(self, ledger: Ledger, earlier: RunDocument | None) -> None:
        self._ledger = ledger
        self._before = earlier.summary if earlier else Summary("")
        self._epochs_before = len(earlier.epochs) if earlier else 0

    def after(self, cursor: Cursor, until_s: float | None) -> Iterator[list[Point]]:
        """Points in groups that belong together, moving `cursor` past each. `until_s` is the end, once there is one."""
        ledger = self._ledger
        for row in _due(cursor, "rows", ledger.columns["time_s"], 0, until_s):
            yield self._row(row, is_last=ledger.columns["time_s"][row] == until_s)
        for index in _due(cursor, "epochs", [epoch.end_s for epoch in ledger.epochs], _WHOLE_POINTS, until_s):
            epoch, number = ledger.epochs[index], self._epochs_before + index + 1
            yield self._points({"epoch_energy_wh": epoch.energy_j / 3600}, number, epoch.end_s)
        for name, logged in ledger.logged.items():
            key = f"logged/{name}" if name in _OWN_NAMES else name
            for i in _due(cursor, f"log/{name}", logged.time_s, _WHOLE_POINTS, until_s) if logged.ours else ():
                yield self._points({key: logged.value[i]}, int(logged.step[i]), logged.time_s[i])

    def totals(self, document: RunDocument) -> list[Point]:
        """The figures that are sent once, from the final document of all sessions."""
        summary, before_s = document.summary, self._before.duration_s
        figures = {name: getattr(summary, name) for name in _TOTALS}
        energies_j = {f"{kind}_energy_wh": getattr(summary, f"{kind}_energy_j") for kind in ("gpu", "cpu", "ram")}
        energies_j |= {f"phase/{phase.name}_wh": phase.energy_j for phase in document.phases[:_MAX_PHASES]}
        figures |= {name: energy_j / 3600 for name, energy_j in energies_j.items() if energy_j is not None}
        points = self._points(figures, summary.power_readings, summary.duration_s - before_s)
        for time_s, step, value in zip(document.eag.time_s, document.eag.step, document.eag.value, strict=True):
            if time_s > before_s:
                points += self._points({"eag": value}, step, time_s - before_s)
        return points

    def _row(self, index: int, is_last: bool) -> list[Point]:
        ledger, before, rates = self._ledger, self._before, self._ledger.head.summary
        row = {name: column[index] for name, column in ledger.columns.items()}  # unknown is NaN, and stays so
        if is_last:
            row["flops"] = ledger.sample.get("flops", row["flops"]) if ledger.end else row["flops"]

        def wh(column: str) -> float:
            return (row[column] + (before.energy_j or 0.0)) / 3600

        def priced(column: str, rate: float | None, so_far: float | None) -> float:
            return math.nan if rate is None else (per_kwh(row[column], rates.pue, rate) or 0.0) + (so_far or 0.0)

        figures = {
            "energy_wh": wh("energy_j"),
            "co2_g": priced("energy_j", rates.carbon_intensity_g_per_kwh, before.co2_g),
            "power_w": row["power_w"],
            "gpu_percent": row["gpu_percent"],
            "flops": row["flops"] + (before.flops or 0),
            "forecast/energy_wh": wh("forecast_energy_j"),
            "forecast/low_energy_wh": wh("forecast_low_energy_j"),
            "forecast/high_energy_wh": wh("forecast_high_energy_j"),
            "forecast/co2_g": priced("forecast_energy_j", rates.carbon_intensity_g_per_kwh, before.co2_g),
            "forecast/cost": priced("forecast_energy_j", rates.price_per_kwh, before.cost),
            "forecast/finish_unix_s": ledger.started_s + row["forecast_duration_s"],
        }
        return self._points(figures, before.power_readings + int(row["power_readings"]), row["time_s"])

    def _points(self, figures: dict[str, float], step: int, time_s: float) -> list[Point]:
        timestamp_s = self._ledger.started_s + time_s
        known = ((name, value) for name, value in figures.items() if value is not None and math.isfinite(value))
        return [Point(PREFIX + name, float(value), step, timestamp_s) for name, value in known]


def _due(cursor: Cursor, stream: str, times_s: Sequence[float], whole: int, until_s: float | None) -> Iterator[int]:
    start, sent_s = cursor.get(stream, (0, 0.0))
    stop = len(times_s) if until_s is None else bisect_right(times_s, until_s)
    for index in range(start, stop):
        is_last = until_s is not None and index == stop - 1
        if index < whole or is_last or times_s[index] - sent_s >= times_s[index] * _SPACING:
            sent_s = times_s[index]
            cursor[stream] = index + 1, sent_s
            yield index
