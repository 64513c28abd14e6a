"""Turns a run's samples, counts and notes into journal records. Every method needs the sampler's lock."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from e2am_track.config import Settings
from e2am_track.green.forecast import Forecast, Pace, Progress
from e2am_track.profiler.tally import Tally
from e2am_track.records.document import Device
from e2am_track.records.journal import Journal, Record
from e2am_track.records.ledger import Ledger
from e2am_track.records.series import FORECAST
from e2am_track.run.notes import Notes
from e2am_track.run.timeline import Timeline
from e2am_track.sampler.meter import Meter
from e2am_track.sampler.reading import Sample

_ROW_SPACING = 1 / 1000  # of the run's age: all that a kill can cost a long run, and why its journal stays small
_EAGER_SPACING, _MIN_GAP_S = 1 / 20, 0.02


@dataclass
class Totals:
    """What this process has measured. Ranks and joined processes add theirs."""

    devices: list[Device]
    counts: dict[str, int]
    machine_cpu_energy_j: float | None
    partial: bool
    ranks: int = 1


class Recorder:
    def __init__(self, ledger: Ledger, first: Sample, tally: Tally, settings: Settings, to_last_step: bool) -> None:
        self.ledger, self.meter, self.timeline = ledger, Meter(first), Timeline(first.at)
        self.notes = Notes(self.timeline)
        self.share = 1.0  # of the process's energy, where runs go on side by side
        self.total_steps = settings.total_steps
        self.forecast: Forecast | None = None
        self.power_w: float | None = None
        self.contributors: list[Callable[[Totals, float], None]] = []
        self.after_tick: list[Callable[[], None]] = []
        self._tally, self._interval_s, self._to_last_step = tally, settings.interval_s, to_last_step
        self._journal: Journal | None = None
        self._pace = Pace()
        self._totals = Totals([], {}, None, False)
        self._tick_from = self._row_from = (first, 0.0)  # a sample and the energy at it
        self._peaks: dict[str, float] = {}
        self._busy: list[float] = []
        self._readings, self._is_ticked = 1, False
        self._stepped_at = tally.last_step_at
        self._described: dict[str, Any] = {}
        self._described_counts: dict[str, int] | None = None
        self._row: Record | None = None  # the latest that is not in the ledger
        self.due_at = first.at + self._gap_s(eager=to_last_step or self.total_steps is not None)

    def write_to(self, journal: Journal) -> None:
        """Call before the first sample, or never."""
        self._journal = journal
        journal.append([self.ledger.start])

    def add(self, *records: Record) -> None:
        for record in records:
            self.ledger.add(record)
        if self._journal is not None:
            self._journal.append(list(records))

    def describe(self, part: str, facts: dict[str, Any]) -> None:
        """Record what has changed in the document's `params`, `settings`, `system` or `compute`."""
        known = getattr(self.ledger.head, part)
        if changed := {name: value for name, value in facts.items() if known.get(name) != value}:
            self.add({"type": "facts", part: changed})

    def own_totals(self) -> Totals:
        return Totals(self.meter.devices(), self._tally.totals(), self.meter.machine_cpu_j, self.meter.partial)

    def on_sample(self, sample: Sample) -> None:
        self.meter.advance(sample, self.share)
        self._totals, self._is_ticked = self._all_totals(), False
        self.timeline.add(sample.at, sum(device.energy_j for device in self._totals.devices))
        self.notes.settle()
        if sample.at >= self.due_at:
            self._tick()
            age_s, unsaved_s = self.age_s, sample.at - self._row_from[0].at
            if unsaved_s + self._interval_s > age_s * _ROW_SPACING:
                self._write_row()
            for action in self.after_tick:
                action()

    def flush(self) -> None:
        """Record everything up to the latest sample."""
        if not self._is_ticked:
            self._tick()
        self._write_row()

    def end(self, status: str, error: str | None) -> None:
        if self.contributors:  # they may have reported since the last sample
            self._totals, self._is_ticked = self._all_totals(), False
            self.timeline.correct(sum(device.energy_j for device in self._totals.devices))
        if not self._to_last_step or not self.ledger.sample:
            self.notes.close_all(self.age_s, self.timeline.latest[1])
        self.flush()
        # Counts can still grow after the last row: by a last validation pass, or by a rank that ended after us.
        totals, last = self._totals, self.ledger.sample
        final = totals.counts | {"partial": totals.partial, "ranks": totals.ranks}
        self.notes.close_all(last["time_s"], last["energy_j"])
        self.describe("compute", self._tally.details())
        notes = self.notes.take_records(last["time_s"], last["energy_j"])
        self.add(*notes, {"type": "end", "status": status, "error": error, "totals": final})
        if self._journal is not None:
            self._journal.close()

    @property
    def age_s(self) -> float:
        return self.meter.latest.at - self.timeline.started_at

    def _all_totals(self) -> Totals:
        totals = self.own_totals()
        for contribute in self.contributors:
            contribute(totals, self.meter.latest.at)
        return totals

    def _gap_s(self, eager: bool) -> float:
        return min(self._interval_s, max(_MIN_GAP_S, self.age_s * _EAGER_SPACING)) if eager else self._interval_s

    def _tick(self) -> None:
        sample, energy_j = self.meter.latest, self.timeline.latest[1]
        before, self._tick_from = self._tick_from[0], (sample, energy_j)
        self._readings, self._is_ticked = self._readings + 1, True
        # Over a sliver of time, one jump of a counter would look like a spike.
        self.power_w = self.timeline.power_w(min(self.age_s, max(sample.at - before.at, min(self._interval_s, 0.5))))
        gpus = [reading for reading in sample.readings if reading.kind == "gpu" and reading.scope]
        gauges = {
            "peak_power_w": self.power_w,
            "memory_bytes": sample.memory_bytes,
            "gpu_memory_bytes": sum(gpu.memory_bytes or 0 for gpu in gpus) or None,
            "gpu_temperature_c": max((gpu.temperature_c for gpu in gpus if gpu.temperature_c), default=None),
        }
        for name, value in gauges.items():
            if value is not None:
                self._peaks[name] = max(round(value, 3), self._peaks.get(name, 0))
        self._busy += [gpu.busy_percent for gpu in gpus if gpu.busy_percent is not None]

        steps, stepped_at = self._tally.steps, self._tally.last_step_at
        stepped, self._stepped_at = stepped_at > self._stepped_at, stepped_at
        if stepped and self.total_steps:
            at = min(stepped_at, sample.at)
            self._pace.add(Progress(steps, at - self.timeline.started_at, self.timeline.energy_j(at)))
            self.forecast = self._pace.forecast(self.total_steps)
        if stepped or not self._to_last_step or not self.ledger.sample:
            self._row = self._make_row()
            if stepped and self._to_last_step:
                self._row["time_s"] = min(stepped_at, sample.at) - self.timeline.started_at
        # Early on, a forecast and a run that ends at its last step both need finer samples than the interval.
        self.due_at = sample.at + self._gap_s(eager=stepped and (self._to_last_step or bool(self.total_steps)))

    def _make_row(self) -> Record:
        sample, totals, energy_j = self.meter.latest, self._totals, self.timeline.latest[1]
        row: Record = {"type": "sample", "time_s": self.age_s, "energy_j": energy_j, "power_readings": self._readings}
        for device in totals.devices:
            row[f"{device.kind}_energy_j"] = row.get(f"{device.kind}_energy_j", 0.0) + device.energy_j
        row["devices"] = {device.id: (device.energy_j, device.measured_j) for device in totals.devices}
        before, before_j = self._row_from
        if (elapsed_s := sample.at - before.at) > 0:
            mean_w = (energy_j - before_j) / elapsed_s
            row["power_w"] = round(mean_w if elapsed_s >= self._interval_s else self.power_w or mean_w, 4)
            row["cpu_percent"] = round(100 * (sample.cpu_s - before.cpu_s) / max(elapsed_s, 0.01), 1)
        if self._busy:
            row["gpu_percent"] = round(sum(self._busy) / len(self._busy), 1)
        optional = {
            "phases": self.notes.phase_totals(self.age_s, energy_j),
            "machine_cpu_energy_j": totals.machine_cpu_energy_j,
            "partial": totals.partial,
            "ranks": totals.ranks if totals.ranks > 1 else None,
            **(dict(zip(FORECAST, vars(self.forecast).values(), strict=True)) if self.forecast else {}),
        }
        return row | totals.counts | self._peaks | {name: value for name, value in optional.items() if value}

    def _write_row(self) -> None:
        if (row := self._row) is None:
            return
        self._row, self._row_from, self._peaks, self._busy = None, self._tick_from, {}, []
        records = [*self.notes.take_records(row["time_s"], row["energy_j"]), row]
        described = {device.id: (device.method, device.scope) for device in self._totals.devices}
        if described != self._described:
            self._described = described
            devices = [vars(replace(device, energy_j=0.0, measured_j=0.0)) for device in self._totals.devices]
            records.insert(0, {"type": "devices", "devices": devices})
        if self._totals.counts != self._described_counts:  # nothing is learnt about a model that does no work
            self._described_counts = self._totals.counts
            self.describe("compute", self._tally.details())
        self.add(*records)
