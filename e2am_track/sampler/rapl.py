"""The whole machine's CPU and DRAM energy from Linux's RAPL counters."""

import time
from contextlib import suppress
from pathlib import Path

from e2am_track.sampler.reading import Method

POWERCAP = Path("/sys/class/powercap")
_MAX_ZONE_W = 1500


class _Zone:
    def __init__(self, folder: Path) -> None:
        self._counter = folder / "energy_uj"
        self.last_j: float | None = int(self._counter.read_bytes()) / 1e6
        self._last_at = time.monotonic()
        self._range_j = 0.0
        with suppress(OSError, ValueError):  # can be unreadable beside a readable counter
            self._range_j = int((folder / "max_energy_range_uj").read_bytes()) / 1e6

    def used_j(self) -> float | None:
        """Since the last call. None where that cannot be known: a failed read, a reset or a frozen counter."""
        before_j, before_at = self.last_j, self._last_at
        self.last_j, self._last_at = None, time.monotonic()
        with suppress(OSError, ValueError):
            self.last_j = int(self._counter.read_bytes()) / 1e6
        if before_j is None or self.last_j is None:
            return None
        used_j, elapsed_s = self.last_j - before_j, self._last_at - before_at
        if used_j < 0:
            used_j += self._range_j  # a reset looks like this wrap, but implies impossible power
        frozen = used_j == 0 and elapsed_s > 0.1
        return used_j if 0 <= used_j <= _MAX_ZONE_W * (elapsed_s + 0.1) and not frozen else None


class Rapl:
    method = Method("RAPL", measured=True)

    def __init__(self) -> None:
        """Raises OSError where no package counter can be read."""
        self._zones: dict[str, list[_Zone]] = {"cpu": [], "ram": []}
        dies: dict[str, list[float]] = {}
        # The pattern leaves out intel-rapl-mmio, which repeats a package. `psys` contains the packages, and
        # `core` and `uncore` lie inside them.
        for folder in sorted(POWERCAP.glob("intel-rapl:*")):
            name = (folder / "name").read_text().strip()
            if name == "dram":
                with suppress(OSError):
                    self._zones["ram"].append(_Zone(folder))
            elif name.startswith("package"):
                zone = _Zone(folder)
                others, counter_j = dies.setdefault(name.partition("-die")[0], []), zone.last_j or 0.0
                if all(abs(counter_j - other_j) > 1 for other_j in others):  # some chips mirror one counter per die
                    others.append(counter_j)
                    self._zones["cpu"].append(zone)
        if not self._zones["cpu"]:
            raise FileNotFoundError("no RAPL package zone")

    def used_j(self) -> dict[str, float | None]:
        """By kind of device, since the last call."""
        used = {kind: [zone.used_j() for zone in zones] for kind, zones in self._zones.items() if zones}
        return {kind: None if None in parts else sum(filter(None, parts)) for kind, parts in used.items()}
