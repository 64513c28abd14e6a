"""The whole chip's energy on Apple Silicon, through zeus-apple-silicon."""

from e2am_track.sampler.reading import Method

_FIELDS = {"cpu": ("cpu_total_mj",), "ram": ("dram_mj",), "gpu": ("gpu_mj", "gpu_sram_mj", "ane_mj")}


class AppleSilicon:
    method = Method("IOReport", measured=True)

    def __init__(self) -> None:
        from zeus_apple_silicon import AppleEnergyMonitor

        self._monitor = AppleEnergyMonitor()
        self._last_j = self._totals_j()

    def _totals_j(self) -> dict[str, float]:
        totals = self._monitor.get_cumulative_energy()
        known = {kind: [mj for f in names if (mj := getattr(totals, f)) is not None] for kind, names in _FIELDS.items()}
        return {kind: sum(parts_mj) / 1000 for kind, parts_mj in known.items() if parts_mj}

    def used_j(self) -> dict[str, float | None]:
        """By kind of device, since the last call."""
        before_j, self._last_j = self._last_j, self._totals_j()
        used_j = {kind: total_j - before_j.get(kind, total_j) for kind, total_j in self._last_j.items()}
        return {kind: joules if joules >= 0 else None for kind, joules in used_j.items()}
