"""One run's energy, from the samples taken while it is open."""

from e2am_track.records.document import SCOPES, Device
from e2am_track.sampler.reading import Method, Reading, Sample
from e2am_track.sampler.system import node_name

_COUNTER_REFRESH_S = 0.1
_SHORT_RUN_S = 1.0
_MAX_GPU_W = 5000


class DeviceMeter:
    """Follows one device: by its counter where that is sound, and by integrating power across its gaps."""

    def __init__(self, reading: Reading, at: float) -> None:
        self.reading = reading
        self.energy_j = self.measured_j = 0.0  # what the run is charged
        self.scope: str | None = None
        self.silent = False
        self._by_method_j: dict[str, float] = {}
        self._started_at = self._power_at = at
        self._power_w = reading.power_w
        self._total_j = 0.0  # whether charged or not
        self._anchor(reading.counter_j, at, 0.0)

    def _anchor(self, counter_j: float | None, at: float, total_j: float) -> None:
        self._anchor_counter_j, self._anchor_at, self._anchor_total_j = counter_j, at, total_j
        self._integral_j = 0.0

    def advance(self, reading: Reading, at: float, share: float) -> None:
        total_j, method = self._follow(reading, at)
        used_j, self._total_j = max(0.0, total_j - self._total_j), max(total_j, self._total_j)
        # The interval in which the job took up or left the device is charged too.
        scope, self.reading = reading.scope or self.reading.scope, reading
        self.silent = scope is not None and method is None
        if scope is None or method is None:
            return
        self.scope = max(self.scope or scope, scope, "split" if share < 1 else scope, key=SCOPES.index)
        self.energy_j += used_j * share
        self.measured_j += used_j * share * method.measured
        self._by_method_j[method.label] = self._by_method_j.get(method.label, 0.0) + used_j * share

    def _follow(self, reading: Reading, at: float) -> tuple[float, Method | None]:
        power_w, counter_j = reading.power_w, reading.counter_j
        if power_w is not None:
            mean_w = power_w if self._power_w is None else (power_w + self._power_w) / 2
            self._integral_j += mean_w * (at - self._power_at)
            self._power_w, self._power_at = power_w, at
        by_power = self._anchor_total_j + self._integral_j, None if power_w is None else reading.power_method
        if counter_j is None:
            return by_power
        counted_j = -1.0 if self._anchor_counter_j is None else counter_j - self._anchor_counter_j
        if counted_j < 0 or (reading.kind == "gpu" and counted_j > _MAX_GPU_W * (at - self._anchor_at + 1)):
            self._anchor(counter_j, at, by_power[0])  # it has just appeared, was reset or is absurd
            return by_power[0], by_power[1] or reading.counter_method
        if power_w is not None and (counted_j == 0 or self._is_finer_than_counter(reading, counted_j, at)):
            return by_power  # the anchor stays, so the counter corrects this when it next moves
        self._anchor(counter_j, at, self._anchor_total_j + counted_j)
        self._power_at = at
        return self._anchor_total_j, reading.counter_method

    def _is_finer_than_counter(self, reading: Reading, counted_j: float, at: float) -> bool:
        """A counter moves in jumps. Over a short run, measured power that agrees to within one jump is closer."""
        if at - self._started_at >= _SHORT_RUN_S or not (reading.power_method and reading.power_method.measured):
            return False
        return abs(counted_j - self._integral_j) <= _COUNTER_REFRESH_S * (reading.power_w or 0)

    def device(self) -> Device | None:
        """None while the run has not been charged for it."""
        if self.scope is None:
            return None
        main, reading = list(self._by_method_j), self.reading
        if len(main) > 1:
            main = [label for label in main if self._by_method_j[label] > 0.02 * self.energy_j] or main
        return Device(
            reading.id, reading.kind, reading.name, node_name(), " + ".join(main), self.scope,
            self.energy_j, self.measured_j,
        )  # fmt: skip


class Meter:
    def __init__(self, first: Sample) -> None:
        self.first = self.latest = first
        self._meters = {reading.id: DeviceMeter(reading, first.at) for reading in first.readings}

    def advance(self, sample: Sample, share: float = 1.0) -> None:
        """`share` is this run's part of what was used since the last sample."""
        self.latest = sample
        for meter in self._meters.values():
            meter.silent = meter.reading.scope is not None
        for reading in sample.readings:
            if reading.id in self._meters:
                self._meters[reading.id].advance(reading, sample.at, share)
            else:
                self._meters[reading.id] = DeviceMeter(reading, sample.at)

    def devices(self) -> list[Device]:
        return [device for meter in self._meters.values() if (device := meter.device())]

    @property
    def partial(self) -> bool:
        """Whether a device in use gave nothing in the latest sample."""
        return any(meter.silent for meter in self._meters.values())

    @property
    def machine_cpu_j(self) -> float | None:
        total_j = self.latest.machine_cpu_j
        return None if total_j is None else total_j - (self.first.machine_cpu_j or 0.0)
