"""The energy at any recent moment, between the samples around it."""

from bisect import bisect_left

_KEPT_POINTS = 256


class Timeline:
    def __init__(self, started_at: float) -> None:
        self.started_at = started_at  # every `at` is on the monotonic clock
        self._ats, self._energies_j = [started_at], [0.0]

    def add(self, at: float, energy_j: float) -> None:
        if len(self._ats) >= 2 * _KEPT_POINTS:
            del self._ats[1:-_KEPT_POINTS], self._energies_j[1:-_KEPT_POINTS]
        self._ats.append(at)
        self._energies_j.append(energy_j)

    def correct(self, energy_j: float) -> None:
        self._energies_j[-1] = energy_j

    @property
    def latest(self) -> tuple[float, float]:
        return self._ats[-1], self._energies_j[-1]

    def energy_j(self, at: float) -> float:
        ats, energies_j = self._ats, self._energies_j
        after = bisect_left(ats, at)
        if after in (0, len(ats)):
            return energies_j[-1 if after else 0]
        part = (at - ats[after - 1]) / (ats[after] - ats[after - 1])
        return energies_j[after - 1] + part * (energies_j[after] - energies_j[after - 1])

    def power_w(self, window_s: float) -> float:
        """The mean over the latest `window_s`."""
        at, energy_j = self.latest
        return (energy_j - self.energy_j(at - window_s)) / window_s if window_s > 0 else 0.0
