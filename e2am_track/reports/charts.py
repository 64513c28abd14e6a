"""Which charts a run has, and what each shows. `drawing` lays them out."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from e2am_track.green.metrics import per_kwh
from e2am_track.green.quality import choose_metric, is_loss, scale_of
from e2am_track.records.document import RunDocument
from e2am_track.records.series import thin_peaks

# Okabe and Ito's palette, which stays distinct with every common kind of colour blindness.
BLUE, VERMILION, GREEN, PURPLE, ORANGE, BLACK = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#222222"
PALETTE = (BLUE, VERMILION, GREEN, PURPLE, ORANGE)
_MAX_POINTS = 600  # a line, which is more than a chart can show apart
_MAX_PHASES, _MAX_BANDS = 3, 200

Points = list[tuple[float, float]]
Units = Sequence[tuple[float, str]]  # (size, name) from the smallest; the largest that the data fills is used
_ENERGY: Units = ((3.6e-3, "µWh"), (3.6, "mWh"), (3600, "Wh"), (3.6e6, "kWh"), (3.6e9, "MWh"))
_CARBON: Units = ((1e-6, "µg"), (1e-3, "mg"), (1, "g"), (1e3, "kg"), (1e6, "t"))
_BYTES: Units = ((1e6, "MB"), (1e9, "GB"), (1e12, "TB"))
_LATENCY: Units = ((1e-6, "µs"), (1e-3, "ms"), (1, "s"))


class Line(NamedTuple):
    label: str
    points: Points
    colour: str = BLUE
    marked: bool = False  # each point is an evaluation


class Axis(NamedTuple):
    label: str
    units: Units = ((1, ""),)
    from_zero: bool = True
    least_step: float = 0  # between ticks


class Chart(NamedTuple):
    name: str  # the file's, without its suffix
    title: str
    x: Axis
    y: Axis
    lines: list[Line]
    bands: dict[str, Points]  # the start and end of each entry into a phase


_TIME = Axis("Time", ((1, "s"), (60, "min"), (3600, "h"), (86400, "days")))


def charts_of(document: RunDocument) -> list[Chart]:
    """Those for which there is data, the most telling first."""
    bands = _bands(document)
    charts = [Chart(name, title, _TIME, y, lines, bands) for name, title, y, lines in _over_time(document)]
    charts[1:1] = _logged(document, bands)
    if (name := document.summary.quality_metric) in document.metrics:
        curve, energy = document.metrics[name], Axis("Energy used", _ENERGY)
        axis, scale = _metric_axis(name, curve.value)
        quality = Line("", [(e, v * scale) for e, v in zip(curve.energy_j, curve.value, strict=True)], marked=True)
        gain = Line("", list(zip(document.eag.energy_j, document.eag.value, strict=True)), marked=True)
        if any(curve.energy_j):
            charts.insert(0, Chart("quality_vs_energy", "Quality against energy", energy, axis, [quality], {}))
        charts.append(Chart("eag", "Energy-accuracy gradient", energy, Axis("Points gained per Wh"), [gain], {}))
    thinned = ((chart, [_thinned(line) for line in chart.lines if line.points]) for chart in charts)
    return [chart._replace(lines=lines) for chart, lines in thinned if lines]


def column(document: RunDocument, name: str) -> Points:
    """The known (time, value) pairs of one series."""
    pairs = zip(document.series.get("time_s", ()), document.series.get(name, ()), strict=False)
    return [(time_s, value) for time_s, value in pairs if time_s is not None and value is not None]


def fewer(points: Points, limit: int) -> Points:
    """About `limit` points at most, with the peaks kept."""
    return [points[index] for index in thin_peaks([y for _, y in points], limit)]


def _thinned(line: Line) -> Line:
    return line._replace(points=fewer(line.points, _MAX_POINTS))


def _over_time(document: RunDocument) -> Iterator[tuple[str, str, Axis, list[Line]]]:
    def held(name: str) -> Points:
        return _held(column(document, name))

    def so_far(name: str) -> Points:
        return [(0, 0), *points] if (points := column(document, name)) else []

    summary = document.summary
    mean, peak = held("power_w"), held("peak_power_w")
    power = [Line("Peak", peak if peak != mean else [], ORANGE), Line("Mean", mean)]
    yield "power", "Power", Axis("Power", ((1e-3, "mW"), (1, "W"), (1e3, "kW"))), power

    total = so_far("energy_j")
    kinds = zip(("GPU", "CPU", "RAM"), PALETTE, strict=False)
    parts = [Line(kind, so_far(f"{kind.lower()}_energy_j"), colour) for kind, colour in kinds]
    parts = [part for part in parts if part.points]
    lines = parts if len(parts) == 1 else [Line("Total", total, BLACK), *parts]
    yield "energy", "Energy so far", Axis("Energy", _ENERGY), lines
    if (g_per_j := per_kwh(1, summary.pue, summary.carbon_intensity_g_per_kwh)) is not None:
        yield "carbon", "Carbon so far", Axis("CO₂e", _CARBON), [Line("", [(t, j * g_per_j) for t, j in total])]

    yield "gpu_usage", "GPU usage", Axis("Utilisation (%)"), [Line("", held("gpu_percent"))]
    yield "cpu_usage", "CPU usage", Axis("Utilisation (% of one core)"), [Line("", held("cpu_percent"), VERMILION)]
    memory = [Line("GPU", held("gpu_memory_bytes")), Line("RAM", held("memory_bytes"), GREEN)]
    yield "memory", "Memory", Axis("Memory", _BYTES), memory

    rates = {count: _rates(column(document, count)) for count in ("tokens", "samples", "steps")}
    pauses = [(span.start_s, span.end_s) for span in document.spans if span.name == "validation"]
    if len(pauses) != sum(phase.count for phase in document.phases if phase.name == "validation"):
        pauses = []  # only the first are stored, and a chart must not change its meaning halfway
    latency = _held([(time_s, 1 / rate) for time_s, rate in _rates(column(document, "steps"), pauses)])
    title = "Step latency, without validation" if pauses else "Step latency"
    yield "latency", title, Axis("Time per step", _LATENCY), [Line("", latency)]
    counted = next((count for count in rates if rates[count]), "steps")
    yield "throughput", "Throughput", Axis(f"{counted.title()} per second"), [Line("", _held(rates[counted]))]


def _logged(document: RunDocument, bands: dict[str, Points]) -> Iterator[Chart]:
    """The user's scores and losses. Only metrics on one scale share a chart."""
    lead, curves = document.summary.quality_metric, document.metrics
    names = [name for name, curve in curves.items() if curve.value and (name == lead or choose_metric([name]))]
    names.sort(key=lambda name: name != lead)
    scores, losses = [name for name in names if not is_loss(name)], [name for name in names if is_loss(name)]
    in_percent = [name for name in scores if scale_of(name, curves[name].value)]
    epochs = [float(number) for number in range(1, len(document.epochs) + 1)]
    true_losses = [name for name in losses if "loss" in name.lower()]
    for file, title, shown in (
        ("accuracy", "Quality", in_percent if scores[:1] == in_percent[:1] else scores[:1]),
        ("loss", "Loss", true_losses or losses[:1]),
    ):
        by_epoch = all(len(curves[name].value) == len(epochs) > 1 for name in shown)
        lines = []
        for name, colour in zip(shown, PALETTE, strict=False):
            axis, scale = _metric_axis(name, curves[name].value, title if len(shown) > 1 else name)
            xs = epochs if by_epoch else curves[name].time_s
            points = [(x, value * scale) for x, value in zip(xs, curves[name].value, strict=True)]
            lines.append(Line(name if len(shown) > 1 else "", points, colour, marked=True))
        if lines:
            x, shaded = (Axis("Epoch", least_step=1), {}) if by_epoch else (_TIME, bands)
            yield Chart(file, title, x, axis, lines[::-1], shaded)  # the quality metric on top


def _metric_axis(name: str, values: Sequence[float], label: str | None = None) -> tuple[Axis, float]:
    """The axis, and the factor that puts the values on it."""
    scale = scale_of(name, values)
    return Axis(label or name, ((1, "%" if scale else ""),), from_zero=False), 100 / scale if scale else 1


def _held(points: Points) -> Points:
    """Each value covers the time since the one before. Where there are few, show that as steps."""
    if len(points) > 100:
        return points
    return [(t, value) for (start, _), (end, value) in pairwise([(0, 0), *points]) for t in (start, end)]


def _rates(totals: Points, pauses: Sequence[tuple[float, float]] = ()) -> Points:
    """Counts per second, between the rows at which the count rose: a step may outlast many rows."""
    rates, (since_s, before) = [], (0.0, 0.0)
    ahead, paused_s = sorted(pauses, reverse=True), 0.0
    for time_s, total in totals:
        while ahead and ahead[-1][1] <= time_s:
            start_s, end_s = ahead.pop()
            paused_s += end_s - start_s
        working_s = min(time_s, ahead[-1][0] if ahead else time_s) - paused_s
        if total >= before + 1 and working_s > since_s + 1e-6:
            rates.append((time_s, (total - before) / (working_s - since_s)))
            since_s, before = working_s, total
    return rates


def _bands(document: RunDocument) -> dict[str, Points]:
    """Training is the unshaded background. So is a phase entered so often that its bands would run together."""
    entries: dict[str, Points] = {}
    for span in document.spans:
        if span.name != "train":
            entries.setdefault(span.name, []).append((span.start_s, span.end_s))
    counts = {phase.name: phase.count for phase in document.phases}
    distinct = ((name, at) for name, at in entries.items() if len(at) <= _MAX_BANDS)
    longest = sorted(distinct, key=lambda item: sum(start - end for start, end in item[1]))[:_MAX_PHASES]
    return {f"{name} (first {len(at)})" if counts.get(name, 0) > len(at) else name: at for name, at in longest}
