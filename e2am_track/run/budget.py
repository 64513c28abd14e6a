"""Stops a run, or warns, at its energy or carbon budget."""

import math
from collections.abc import Callable

from e2am_track import text
from e2am_track.config import Settings
from e2am_track.green.metrics import per_kwh
from e2am_track.records.document import Summary
from e2am_track.run.recorder import Recorder

_POWER_WINDOW_S = 3.0
_MIN_GAP_S = 0.02


class BudgetExceeded(Exception):
    """Raised at a step boundary of a plain loop, once the run has used its `budget_wh` or `budget_co2_g`."""


class Budget:
    """The sampler thread works out when the budget will be reached; a step only compares the clock with that."""

    def __init__(self, settings: Settings, recorder: Recorder, notify: Callable[[str], None]) -> None:
        self._settings, self._recorder, self._notify = settings, recorder, notify
        self._g_per_j = per_kwh(1.0, settings.pue, settings.grid().g_per_kwh)
        self.stops = settings.on_budget == "stop"
        self.reached_at = math.inf  # on the monotonic clock
        self._told: set[str] = set()
        recorder.due_at = min(recorder.due_at, recorder.timeline.started_at + _MIN_GAP_S)

    @property
    def name(self) -> str:
        wh, g = self._settings.budget_wh, self._settings.budget_co2_g
        limits = (text.energy(wh * 3600) if wh else "", f"{text.carbon(g)} CO2e" if g else "")
        return " or ".join(filter(None, limits))

    def update(self, earlier: Summary | None) -> None:
        """`earlier` holds the sessions before a resume, which spent from the same budget."""
        recorder, limit_j = self._recorder, self._limit_j(earlier)
        at, energy_j = recorder.timeline.latest
        window_s = min(recorder.age_s / 2, max(_POWER_WINDOW_S, self._settings.interval_s))
        power_w = recorder.timeline.power_w(window_s)
        left_s = 0.0 if energy_j >= limit_j else (limit_j - energy_j) / power_w if power_w else math.inf
        self.reached_at = at + left_s
        if left_s == 0:
            self.tell_reached()
        else:  # sample faster as the moment nears, and while the power is still uncertain
            recorder.due_at = min(recorder.due_at, at + max(_MIN_GAP_S, min(left_s / 3, recorder.age_s)))
            if recorder.forecast and recorder.forecast.energy_j > limit_j:
                forecast = text.energy(recorder.forecast.energy_j)
                self._tell("forecast", f"is on course to use {forecast}, which is over its budget of {self.name}")

    def tell_reached(self) -> None:
        self._tell("reached", f"has reached its budget of {self.name}{' and is stopping' * self.stops}")

    def _limit_j(self, earlier: Summary | None) -> float:
        wh, g, limits_j = self._settings.budget_wh, self._settings.budget_co2_g, [math.inf]
        if wh is not None:
            limits_j.append(wh * 3600 - ((earlier and earlier.energy_j) or 0.0))
        if g is not None and self._g_per_j:
            limits_j.append((g - ((earlier and earlier.co2_g) or 0.0)) / self._g_per_j)
        return min(limits_j)

    def _tell(self, event: str, message: str) -> None:
        if event not in self._told:
            self._told.add(event)
            self._notify(message)
