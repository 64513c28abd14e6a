"""The job's CPU and RAM energy: its share of the machine's counters where they can be read, else a model."""

import sys
import time
from contextlib import suppress
from typing import Protocol

import psutil

from e2am_track.safety import guarded
from e2am_track.sampler.apple import AppleSilicon
from e2am_track.sampler.rapl import Rapl
from e2am_track.sampler.reading import Method, Reading
from e2am_track.sampler.system import cpu_name, node_name

# Cloud Carbon Footprint's coefficients: a fully busy vCPU on AWS, and memory.
W_PER_BUSY_CPU = 3.46
W_PER_GB = 0.392
_MODELS = {
    "cpu": Method("CPU-time estimate", measured=False),
    "ram": Method("resident-memory estimate", measured=False),
}
_KERNEL_TICK_S = 0.01


class MachineCounters(Protocol):
    method: Method

    def used_j(self) -> dict[str, float | None]: ...


def open_counters() -> MachineCounters | None:
    with suppress(OSError, ValueError, ImportError, RuntimeError):
        return AppleSilicon() if sys.platform == "darwin" else Rapl()
    return None


class Host:
    def __init__(self, cpu_s: float, memory_bytes: int) -> None:
        self.machine_cpu_j: float | None = None
        self._counters = open_counters()
        self._node = node_name()
        self._names = {"cpu": cpu_name(), "ram": "RAM", "gpu": f"{cpu_name()} GPU"}
        self._job_j = {"cpu": 0.0, "ram": 0.0}
        self._at, self._cpu_s, self._memory_bytes = time.monotonic(), cpu_s, memory_bytes
        self._machine_busy_s = _machine_busy_s() if self._counters else 0.0

    def read(self, at: float, cpu_s: float, memory_bytes: int) -> list[Reading]:
        job_cpu_s, mean_gb = cpu_s - self._cpu_s, (memory_bytes + self._memory_bytes) / 2e9
        used = {
            "cpu": (W_PER_BUSY_CPU * job_cpu_s, _MODELS["cpu"]),
            "ram": (W_PER_GB * mean_gb * (at - self._at), _MODELS["ram"]),
        }
        self._at, self._cpu_s, self._memory_bytes = at, cpu_s, memory_bytes
        if self._counters:
            with guarded("reading the CPU's energy"):
                used |= self._measured(self._counters, job_cpu_s)
        readings = []
        for kind, (used_j, method) in used.items():
            total_j = self._job_j[kind] = self._job_j.get(kind, 0.0) + used_j
            scope = "assumed" if kind == "gpu" else "job"  # nothing says who used an integrated GPU
            readings.append(Reading(f"{self._node}/{kind}", kind, self._names[kind], scope, total_j, method))
        return readings

    def _measured(self, counters: MachineCounters, job_cpu_s: float) -> dict[str, tuple[float, Method]]:
        before_s, self._machine_busy_s = self._machine_busy_s, _machine_busy_s()
        share = job_cpu_s / max(self._machine_busy_s - before_s, job_cpu_s, _KERNEL_TICK_S)
        machine_j = {kind: used_j for kind, used_j in counters.used_j().items() if used_j is not None}
        if "cpu" in machine_j:
            self.machine_cpu_j = (self.machine_cpu_j or 0.0) + machine_j["cpu"]
        return {kind: (used_j * (1 if kind == "gpu" else share), counters.method) for kind, used_j in machine_j.items()}


def _machine_busy_s() -> float:
    times = psutil.cpu_times()
    return sum(getattr(times, state, 0.0) for state in ("user", "nice", "system", "irq", "softirq"))
