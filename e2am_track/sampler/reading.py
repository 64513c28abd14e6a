"""What sensors report."""

from typing import NamedTuple


class Method(NamedTuple):
    label: str
    measured: bool


class Reading(NamedTuple):
    """One device at one moment. It has a counter, a power figure, both, or neither if its sensor failed."""

    id: str
    kind: str
    name: str
    scope: str | None  # see `Device.scope`; None while the job is not using the device
    counter_j: float | None = None
    counter_method: Method | None = None
    power_w: float | None = None
    power_method: Method | None = None
    busy_percent: float | None = None
    memory_bytes: float | None = None
    temperature_c: float | None = None


class Sample(NamedTuple):
    """Every device at one moment."""

    at: float  # on the monotonic clock
    readings: list[Reading]
    cpu_s: float
    memory_bytes: int
    machine_cpu_j: float | None
