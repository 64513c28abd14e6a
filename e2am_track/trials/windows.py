"""Energy of repeated work, in windows long enough for a sensor to be trusted."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from e2am_track.run import active
from e2am_track.sampler.meter import Meter

WINDOW_S = 1.0  # GPU sensors refresh every 0.1 s


class Window(NamedTuple):
    duration_s: float
    energy_j: float
    calls: int
    samples: int


class Rate(NamedTuple):
    mean: float
    spread: float  # the standard deviation between windows
    error: float  # of the mean


def rate(windows: Sequence[Window], of: str = "energy_j", per: str = "samples") -> Rate:
    each = [getattr(window, of) / getattr(window, per) for window in windows]
    mean = sum(getattr(window, of) for window in windows) / sum(getattr(window, per) for window in windows)
    spread = statistics.stdev(each) if len(each) > 1 else 0.0
    return Rate(mean, spread, spread / math.sqrt(len(each)))


class Bench:
    """Measures this process, with no run."""

    def __init__(self, device: Any) -> None:
        self._device, self._sampler = device, active.sampler()
        self._meter = Meter(self._sampler.sample())

    def window(self, work: Callable[[], int | None], min_s: float, min_calls: int = 1) -> Window:
        """Call `work` until both minimums are met. It returns its samples, or None once it has run out."""
        started_at, before_j = self._read()
        calls = samples = 0
        while (calls < min_calls or time.monotonic() - started_at < min_s) and (done := work()) is not None:
            calls, samples = calls + 1, samples + done
        ended_at, after_j = self._read()
        return Window(ended_at - started_at, after_j - before_j, calls, samples)

    def wait_for_device(self) -> None:
        if self._device.type == "cuda":
            sys.modules["torch"].cuda.synchronize(self._device)
        elif self._device.type != "cpu":
            getattr(sys.modules["torch"], self._device.type).synchronize()

    def measured_share(self) -> float:
        devices = self._meter.devices()
        return sum(device.measured_j for device in devices) / (sum(device.energy_j for device in devices) or 1)

    def is_shared(self) -> bool:
        return any(device.scope not in ("job", "device") for device in self._meter.devices())

    def peak_memory_bytes(self) -> int:
        """Of tensors on a CUDA device, and of the whole process elsewhere."""
        if self._device.type == "cuda":
            return sys.modules["torch"].cuda.max_memory_allocated(self._device)
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def _read(self) -> tuple[float, float]:
        self.wait_for_device()
        self._meter.advance(self._sampler.sample())
        return self._meter.latest.at, sum(device.energy_j for device in self._meter.devices())
