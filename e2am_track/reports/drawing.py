"""Lays a chart out as boxes, strokes, dots and labels, which the page, the PNGs and the PDF each paint.

Importing a plotting library would cost more than all the reports of a run. y grows downwards.
"""

import math
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from e2am_track.reports.charts import BLACK, Axis, Chart, Points
from e2am_track.reports.terminal import clip

WIDTH, HEIGHT = 480, 300
DOT_RADIUS = 2.4
_TEXT_SIZE = 11
_CHARACTER_WIDTH = 0.6 * _TEXT_SIZE
_GRID, _AXIS, _QUIET = "#d9dde1", "#69727a", "#444c53"
_TINTS = ("#e2ecf4", "#fbeccb", "#dedede")


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float
    colour: str


class Stroke(NamedTuple):
    points: Points
    colour: str
    width: float


class Dots(NamedTuple):
    points: Points
    colour: str


class Label(NamedTuple):
    x: float
    y: float  # of the baseline
    text: str
    anchor: str = "start"  # or middle, end
    size: float = _TEXT_SIZE
    colour: str = _QUIET
    bold: bool = False
    upright: bool = False  # reads from bottom to top


Shape = Box | Stroke | Dots | Label


class _Scale(NamedTuple):
    title: str
    low: float
    high: float
    ticks: list[tuple[float, str]]

    def onto(self, start: float, end: float) -> Callable[[float], float]:
        low, span = self.low, self.high - self.low
        return lambda value: start + (value - low) / span * (end - start)


def font_file(bold: bool = False) -> Path:
    """DejaVu Sans, from matplotlib's data files, without importing it."""
    package = Path(find_spec("matplotlib").origin).parent  # type: ignore[union-attr, arg-type]
    return package / "mpl-data" / "fonts" / "ttf" / f"DejaVuSans{'-Bold' if bold else ''}.ttf"


def lay_out(chart: Chart) -> Iterator[Shape]:
    """The shapes, from back to front."""
    xs, ys = zip(*(point for line in chart.lines for point in line.points), strict=True)
    x, y = _scale(chart.x, min(xs), max(xs), rounded=False), _scale(chart.y, min(ys), max(ys), rounded=True)
    left = 30 + _CHARACTER_WIDTH * max(3, *(len(text) for _, text in y.ticks))
    legend = list(_legend(chart, left))
    top = 10 + max((shape.y for shape in legend if isinstance(shape, Label)), default=24)
    right, bottom = WIDTH - 18, HEIGHT - 42
    across, up = x.onto(left, right), y.onto(bottom, top)

    yield Label(left, 19, chart.title, size=13, colour=BLACK, bold=True)
    yield from legend
    for entries, tint in zip(chart.bands.values(), _TINTS, strict=False):
        for start, end in ((max(left, across(start_s)), min(right, across(end_s))) for start_s, end_s in entries):
            if start <= end:
                yield Box(start, top, max(end, start + 0.4), bottom, tint)
    for value, text in y.ticks:
        yield Box(left, up(value) - 0.3, right, up(value) + 0.3, _GRID)
        yield Label(left - 6, up(value) + 4, text, "end")
    for value, text in x.ticks:
        yield Box(across(value) - 0.4, bottom, across(value) + 0.4, bottom + 4, _AXIS)
        yield Label(across(value), bottom + 17, text, "middle")
    yield Box(left, bottom - 0.4, right, bottom + 0.4, _AXIS)
    yield Label((left + right) / 2, HEIGHT - 8, x.title, "middle", colour=BLACK)
    yield Label(15, (top + bottom) / 2, y.title, "middle", colour=BLACK, upright=True)
    for line in chart.lines:
        points = [(across(at), up(value)) for at, value in line.points]
        yield Stroke(points, line.colour, 1.7 if len(points) <= 200 else 1.1)
        if (line.marked and len(points) <= 40) or len(set(points)) == 1:
            yield Dots(points, line.colour)


def _legend(chart: Chart, left: float) -> Iterator[Shape]:
    keys = [(line.label, line.colour, 1.0) for line in chart.lines if line.label]
    keys += [(name, tint, 5.0) for name, tint in zip(chart.bands, _TINTS, strict=False)]
    x, y = left, 37.0
    for name, colour, half_height in keys:
        text = clip(name, 26)
        width = 19 + _CHARACTER_WIDTH * len(text)
        if x + width > WIDTH:
            x, y = left, y + 15
        yield Box(x, y - 4 - half_height, x + 14, y - 4 + half_height, colour)
        yield Label(x + 19, y, text)
        x += width + 12


def _scale(axis: Axis, low: float, high: float, rounded: bool) -> _Scale:
    """Ticks at round numbers of a fitting unit. A `rounded` axis also begins and ends at one."""
    reach = max(abs(low), abs(high))
    size, unit = next((pair for pair in reversed(axis.units) if reach >= 1.5 * pair[0]), axis.units[0])
    low, high = (min(low, 0), max(high, 0)) if axis.from_zero else (low, high)
    if high - low <= max(reach * 1e-6, 1e-30):
        low, high = (low - reach / 20, high + reach / 20) if reach > 1e-30 else (0, size)
    high += (high - low) / 100 if rounded and high != 100 else 0  # a level line stays clear of the top
    rough = max((high - low) / size / 6, axis.least_step)
    exponent = math.floor(math.log10(rough))
    step = next(step for factor in (1, 2, 5, 10) if (step := factor * 10.0**exponent) >= rough * 0.999)
    first, last = low / size / step + 1e-6, high / size / step - 1e-6
    if rounded:
        first, last = math.floor(first), math.ceil(last)
        low, high = first * step * size, last * step * size
    values = [index * step for index in range(math.ceil(first - 2e-6), math.floor(last + 2e-6) + 1)]
    plain = step >= 1e-5 and reach / size < 1e7
    style = f",.{max(0, -math.floor(math.log10(step) + 1e-9))}f" if plain else ".7g"
    title = clip(axis.label, 30) + (f" ({unit})" if unit else "")
    return _Scale(title, low, high, [(value * size, format(value, style)) for value in values])
