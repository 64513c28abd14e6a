"""The run's time series: named columns beside `time_s`, the seconds since it started."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

# Totals so far.
CUMULATIVE = (
    "energy_j", "gpu_energy_j", "cpu_energy_j", "ram_energy_j", "power_readings", "steps", "samples", "tokens", "flops",
)  # fmt: skip
# Means since the previous row. cpu_percent is of one core, so it can exceed 100.
MEANS = ("power_w", "cpu_percent", "gpu_percent")
# Highest values since the previous row.
PEAKS = ("peak_power_w", "memory_bytes", "gpu_memory_bytes", "gpu_temperature_c")
# Projected totals of this session, where its steps are planned.
FORECAST = ("forecast_energy_j", "forecast_low_energy_j", "forecast_high_energy_j", "forecast_duration_s")
COLUMNS = ("time_s", *CUMULATIVE, *MEANS, *PEAKS, *FORECAST)
MAX_ROWS = 1500

Columns = dict[str, list[float | None]]


def thin(columns: Mapping[str, Sequence[float | None]], max_rows: int = MAX_ROWS) -> Columns:
    """At most about `max_rows` rows, evenly spread in time, with totals, means and peaks kept. NaN counts as None."""
    times: Sequence[float] = columns.get("time_s", ())  # type: ignore[assignment]
    ends = list(range(len(times)))
    if len(times) > max_rows:
        width_s = (times[-1] - times[0]) / max_rows or 1.0
        last_in_bucket = {(time_s - times[0]) // width_s: row for row, time_s in enumerate(times)}
        ends = sorted({0, *last_in_bucket.values()})
    groups = [range(start + 1, end + 1) for start, end in pairwise([-1, *ends])]
    return {
        name: [_merge(name, column, times, rows) for rows in groups]
        for name, column in columns.items()
        if any(value is not None and value == value for value in column)
    }


def _merge(name: str, column: Sequence[float | None], times: Sequence[float], rows: range) -> float | None:
    known = [(row, value) for row in rows if (value := column[row]) is not None and value == value]
    if len(known) > 1 and name in PEAKS:
        return max(value for _, value in known)
    if len(known) > 1 and name in MEANS:
        weights = [max(times[row] - times[row - 1], 1e-9) for row, _ in known]
        return round(sum(w * value for w, (_, value) in zip(weights, known, strict=True)) / sum(weights), 3)
    return known[-1][1] if known else None


def thin_peaks(values: Sequence[float], max_points: int) -> list[int]:
    """Indices of at most about `max_points` values: the first, the last, and each stretch's lowest and highest."""
    if len(values) <= max_points:
        return list(range(len(values)))
    width = -(-2 * len(values) // max_points)
    kept = {0, len(values) - 1}
    for start in range(0, len(values), width):
        stretch = range(start, min(start + width, len(values)))
        kept |= {min(stretch, key=values.__getitem__), max(stretch, key=values.__getitem__)}
    return sorted(kept)
