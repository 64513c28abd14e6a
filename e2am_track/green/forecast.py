"""Where a run will end up, from its pace so far."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

_WARM_UP_SHARE = 0.25
_STRETCHES = 5
_MIN_MARGIN = 0.02
_MAX_POINTS = 512


class Progress(NamedTuple):
    """The moment at which a step ended."""

    steps: int
    time_s: float
    energy_j: float


@dataclass(frozen=True)
class Forecast:
    """Totals at the last planned step."""

    energy_j: float
    low_energy_j: float
    high_energy_j: float
    duration_s: float


class Pace:
    def __init__(self) -> None:
        self._points: list[Progress] = []
        self._min_gap_steps = 1

    def add(self, point: Progress) -> None:
        points = self._points
        if points and point.steps <= points[-1].steps:
            return
        if len(points) > 2 and points[-1].steps - points[-2].steps < self._min_gap_steps:
            points.pop()
        points.append(point)
        if len(points) > _MAX_POINTS:
            del points[1:-1:2]
            self._min_gap_steps = max(1, 2 * (point.steps - points[0].steps) // _MAX_POINTS)

    def forecast(self, total_steps: int) -> Forecast | None:
        """None until there is a pace to go by. The first step and the first quarter of those so far are warm-up."""
        if len(self._points) < 3:
            return None
        last = self._points[-1]
        steady = [point for point in self._points if point.steps >= _WARM_UP_SHARE * last.steps]
        if len(steady) < 3:
            return None
        first, left = steady[0], max(0, total_steps - last.steps)
        j_per_step = (last.energy_j - first.energy_j) / (last.steps - first.steps)
        s_per_step = (last.time_s - first.time_s) / (last.steps - first.steps)
        count = min(_STRETCHES, len(steady) - 1)
        edges = [steady[i * (len(steady) - 1) // count] for i in range(count + 1)]
        rates = [(b.energy_j - a.energy_j) / (b.steps - a.steps) for a, b in pairwise(edges)]
        standard_error = math.sqrt(sum((rate - j_per_step) ** 2 for rate in rates) / (count - 1) / count)
        margin_j = left * max(3 * standard_error, _MIN_MARGIN * j_per_step)
        energy_j = last.energy_j + left * j_per_step
        low_j = max(last.energy_j, energy_j - margin_j)
        return Forecast(energy_j, low_j, energy_j + margin_j, last.time_s + left * s_per_step)
