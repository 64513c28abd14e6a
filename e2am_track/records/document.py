"""The run document: everything that is known about a run, as stored in its folder and in every tracker."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from e2am_track.green.metrics import per_kwh
from e2am_track.records import schema
from e2am_track.records.series import COLUMNS
from e2am_track.safety import did_you_mean

Scalar = str | float | bool | None
SCOPES = ("job", "device", "split", "shared", "assumed")  # see Device; from most to least certain
FLOP_LABELS = ("counted", "extrapolated", "estimated", "partial")  # from most to least exact
FLOP_PARTS = ("forward", "backward", "loss_forward", "loss_backward", "optimizer")
# What a job accumulates, and so what adds up across ranks and resumed sessions.
COUNTS = (
    "steps", "samples", "tokens", "preprocessing_ops", "flops", "bops",
    *(f"{part}_{unit}" for part in FLOP_PARTS for unit in ("flops", "bops")),
)  # fmt: skip


@dataclass(frozen=True, repr=False)
class Summary:
    """A run's totals: `run.result`, the top level of `metrics.json` and a leaderboard row. Unknown is None."""

    run_id: str
    format_version: int = schema.FORMAT_VERSION
    parent_id: str | None = None  # the run whose total includes this one
    project: str = "default"
    run_name: str = ""
    status: str = "running"  # or completed, failed, interrupted, killed, stopped
    error: str | None = None
    started_at: str | None = None  # ISO 8601, UTC
    duration_s: float = 0.0
    sessions: int = 1  # more than one where a tracker run was resumed
    ranks: int = 1
    partial: bool = False  # a rank or a sensor went silent, so the totals are too low

    energy_j: float | None = None  # of the devices; PUE enters only carbon and cost
    gpu_energy_j: float | None = None
    cpu_energy_j: float | None = None
    ram_energy_j: float | None = None
    machine_cpu_energy_j: float | None = None  # all jobs' CPU energy, where it is measured
    measured_share: float | None = None
    energy_method: str | None = None
    shared: bool = False  # some device's figure may include, or was split with, other work
    hardware: str | None = None
    avg_power_w: float | None = None
    peak_power_w: float | None = None
    power_readings: int = 0
    peak_memory_bytes: float | None = None
    peak_gpu_memory_bytes: float | None = None

    co2_g: float | None = None
    carbon_intensity_g_per_kwh: float | None = None
    carbon_source: str | None = None
    location: str | None = None
    pue: float = 1.0
    price_per_kwh: float | None = None
    cost: float | None = None

    steps: int | None = None
    samples: int | None = None
    tokens: int | None = None
    preprocessing_ops: int | None = None
    flops: int | None = None
    forward_flops: int | None = None
    backward_flops: int | None = None
    loss_forward_flops: int | None = None
    loss_backward_flops: int | None = None
    optimizer_flops: int | None = None
    bops: int | None = None
    forward_bops: int | None = None
    backward_bops: int | None = None
    loss_forward_bops: int | None = None
    loss_backward_bops: int | None = None
    optimizer_bops: int | None = None
    flops_label: str | None = None  # counted, extrapolated, partial or estimated
    flops_reason: str | None = None  # why FLOPs are partial or unknown
    parameters: int | None = None
    trainable_parameters: int | None = None
    mfu: float | None = None  # model FLOPs utilisation, 0..1
    step_time_s: float | None = None
    samples_per_s: float | None = None

    quality: float | None = None  # 0..1; None for a loss
    quality_metric: str | None = None
    quality_value: float | None = None  # the metric's best value, as logged
    green_score: float | None = None
    green_reference_kwh: float = 0.1
    accuracy_per_joule: float | None = None
    flops_per_joule: float | None = None
    energy_per_sample_j: float | None = None
    energy_per_token_j: float | None = None
    co2_per_sample_g: float | None = None
    co2_per_token_g: float | None = None

    def known(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def __repr__(self) -> str:
        return f"Summary({', '.join(f'{name}={value!r}' for name, value in self.known().items())})"

    def to_json(self) -> str:
        """Short enough for a tracker's tag."""
        return schema.dumps(self.known())

    @classmethod
    def from_json(cls, text: str | bytes) -> "Summary":
        """Reads `to_json()`, `metrics.json` or a whole document. Raises `UnreadableRun`."""
        return schema.build(cls, schema.loads(text))


@dataclass  # not frozen, which would triple the cost of making one at every sample
class Device:
    id: str  # a GPU's UUID, or host/kind
    kind: str  # gpu, cpu or ram
    name: str
    node: str
    method: str
    # job: this job's part. device: all of a device that only this job used. shared: all of a device that others
    # used too. assumed: all of a device that this job may not have used. split: divided among concurrent runs.
    scope: str
    energy_j: float = 0.0
    measured_j: float = 0.0  # the part that came from a sensor rather than a model


def add_devices(devices: Iterable[Device]) -> list[Device]:
    """One entry for each id, with the energies added and the least certain scope."""
    by_id: dict[str, Device] = {}
    for device in devices:
        if (other := by_id.get(device.id)) is not None:
            scope = max(other.scope, device.scope, key=lambda each: SCOPES.index(each) if each in SCOPES else 0)
            energy_j, measured_j = other.energy_j + device.energy_j, other.measured_j + device.measured_j
            device = replace(device, scope=scope, energy_j=energy_j, measured_j=measured_j)
        by_id[device.id] = device
    return list(by_id.values())


@dataclass(frozen=True)
class Phase:
    """The total over every entry into a named phase."""

    name: str
    count: int
    duration_s: float
    energy_j: float


@dataclass(frozen=True)
class Span:
    """One epoch, named by its number from 1, or one entry into a phase."""

    name: str
    start_s: float
    end_s: float
    energy_j: float


@dataclass(frozen=True)
class Curve:
    """A logged metric, with the time and the run's energy so far at each point. Values are finite."""

    time_s: list[float] = field(default_factory=list)
    step: list[int] = field(default_factory=list)
    value: list[float] = field(default_factory=list)
    energy_j: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        if len({len(column) for column in vars(self).values()}) > 1:
            raise TypeError("a curve's columns differ in length")


@dataclass(frozen=True)
class RunDocument:
    summary: Summary
    devices: list[Device] = field(default_factory=list)
    phases: list[Phase] = field(default_factory=list)
    epochs: list[Span] = field(default_factory=list)
    params: dict[str, str] = field(default_factory=dict)  # the user's hyperparameters
    settings: dict[str, Scalar] = field(default_factory=dict)  # what config.yaml holds
    system: dict[str, Scalar] = field(default_factory=dict)  # hardware, OS and library versions
    compute: dict[str, Scalar] = field(default_factory=dict)  # model, loss, optimizer, device, precision and so on
    spans: list[Span] = field(default_factory=list)  # the first entries into phases, to mark them on plots
    series: dict[str, list[float | None]] = field(default_factory=dict)  # columns beside `time_s`; see records.series
    metrics: dict[str, Curve] = field(default_factory=dict)
    eag: Curve = field(default_factory=Curve)

    def __post_init__(self) -> None:
        times = self.series.get("time_s", [])
        if None in times or any(len(column) != len(times) for column in self.series.values()):
            raise TypeError("the series do not match their times")

    def points(self, name: str) -> list[tuple[float, float]]:
        """(seconds since the start, value) for a column, `energy_wh`, `co2_g`, `eag` or a logged metric."""
        summary = self.summary
        factors = {"energy_wh": 1 / 3600, "co2_g": per_kwh(1.0, summary.pue, summary.carbon_intensity_g_per_kwh)}
        if name in COLUMNS or name in factors:
            column, factor = self.series.get("energy_j" if name in factors else name, ()), factors.get(name, 1) or 0
            pairs = zip(self.series.get("time_s", ()), column, strict=False)
            return [(time_s or 0.0, value * factor) for time_s, value in pairs if value is not None]
        curves = {"eag": self.eag} | self.metrics
        if name not in curves:
            raise ValueError(f"This run has no series {name!r}.{did_you_mean(name, [*COLUMNS, *factors, *curves])}")
        return list(zip(curves[name].time_s, curves[name].value, strict=True))

    def _flat(self) -> dict[str, Any]:
        parts = dict(vars(self))
        return vars(parts.pop("summary")) | parts

    def to_json(self) -> str:
        """The whole document, as `run.json`."""
        return schema.dumps(self._flat())

    def metrics_json(self) -> str:
        """The document without its curves, indented, with the last value of each logged metric."""
        flat = {
            name: value for name, value in self._flat().items() if name not in ("spans", "series", "metrics", "eag")
        }
        last_values = {name: curve.value[-1] for name, curve in self.metrics.items() if curve.value}
        return schema.dumps(flat | {"final_metrics": last_values}, indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> "RunDocument":
        """Raises `UnreadableRun`."""
        data = schema.loads(text)
        return schema.build(cls, data | {"summary": data})
