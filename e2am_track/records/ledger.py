"""Folds journal records into a run document. A live run and a recovered one go through the same code."""

import math
import threading
import time
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from e2am_track.green.quality import choose_metric
from e2am_track.records import schema
from e2am_track.records.derive import derive
from e2am_track.records.document import COUNTS, Curve, Device, Phase, RunDocument, Scalar, Span, Summary
from e2am_track.records.journal import Record
from e2am_track.records.series import COLUMNS, PEAKS, Columns, thin, thin_peaks

_MAX_METRIC_POINTS = 20_000  # in a document, over all metrics
_MAX_EPOCHS = 5000
_COMPUTE_IN_SUMMARY = ("flops_label", "flops_reason", "parameters", "trainable_parameters")


@dataclass
class Logged:
    """One metric's points, in arrays because a month of them must stay small."""

    ours: bool  # given to `run.log`, rather than seen on its way to a tracker that has it already
    time_s: "array[float]" = field(default_factory=lambda: array("d"))
    step: "array[float]" = field(default_factory=lambda: array("d"))
    value: "array[float]" = field(default_factory=lambda: array("d"))
    energy_j: "array[float]" = field(default_factory=lambda: array("d"))


class Ledger:
    """Everything recorded so far. Rows and points are only ever appended, so an index is a cursor.

    `add` and `document` lock; hold `lock` to read the attributes from another thread.
    """

    def __init__(self, start: Record) -> None:
        schema.check_version(start)
        self.start = start
        self.lock = threading.RLock()
        self.columns = {name: array("d") for name in COLUMNS}
        self.logged: dict[str, Logged] = {}
        self.epochs: list[Span] = []
        self.events: list[str] = []  # news for the sinks; not journalled, as it is stale by any later delivery
        self.sample: Record = {}
        self.end: Record | None = None
        self.head = schema.build(RunDocument, start)  # the parts that are not series
        self.started_s: float = _number(start.get("started_s"))
        self._devices: list[Device] = []

    def add(self, record: Record) -> None:
        """Raises `UnreadableRun` on a record of the wrong shape. An unknown type of record is ignored."""
        with self.lock:
            try:
                self._add(record)
            except (TypeError, KeyError, AttributeError, ValueError) as error:
                raise schema.UnreadableRun(f"damaged journal record ({error!r})") from None

    def _add(self, record: Record) -> None:
        match record.get("type"):
            case "sample":
                row = [math.nan if (value := record.get(name)) is None else _number(value) for name in COLUMNS]
                _number(record["time_s"])
                for column, value in zip(self.columns.values(), row, strict=True):
                    column.append(value)
                self.sample = record
            case "log":
                points = [(_number(t), _number(s), _number(v), _number(e)) for t, s, v, e in record["points"]]
                logged = self.logged.setdefault(str(record["key"]), Logged(bool(record["ours"])))
                for time_s, step, value, energy_j in points:
                    logged.time_s.append(time_s)
                    logged.step.append(step)
                    logged.value.append(value)
                    logged.energy_j.append(energy_j)
            case "devices":
                self._devices = [schema.build(Device, device) for device in record["devices"]]
            case "epoch":
                self.epochs.append(schema.build(Span, record))
            case "span":
                self.head.spans.append(schema.build(Span, record))
            case "facts":
                facts = schema.build(RunDocument, record | {"summary": {"run_id": ""}})
                for part in ("params", "settings", "system", "compute"):
                    getattr(self.head, part).update(getattr(facts, part))
            case "end":
                self.end, self.sample = record, self.sample | record.get("totals", {})

    def document(self, status: str = "running", brief: bool = False) -> RunDocument:
        """The run so far. `status` applies until an end has been recorded.

        A brief document is cheap at any length of run. Its summary is whole, but of the curves it has only extremes.
        """
        with self.lock:
            try:
                return derive(self._document(status, brief))
            except (TypeError, KeyError, AttributeError, ValueError, ArithmeticError) as error:
                raise schema.UnreadableRun(f"damaged journal ({error!r})") from None

    def _document(self, status: str, brief: bool) -> RunDocument:
        sample, head = self.sample, self.head
        compute: dict[str, Scalar] = {name: value for name, value in head.compute.items() if value is not None}
        figures: dict[str, Any] = {
            **vars(head.summary),
            **{name: sample.get(name) for name in (*COUNTS, "machine_cpu_energy_j")},
            **{name: compute.pop(name, None) for name in _COMPUTE_IN_SUMMARY},
            **{name: sample[name] for name in ("ranks", "partial", "power_readings") if name in sample},
            "started_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.started_s)),
            "duration_s": sample.get("time_s", 0.0),
            "status": self.end["status"] if self.end else status,
            "error": self.end.get("error") if self.end else None,
        }
        energies = sample.get("devices", {})
        devices = [
            replace(device, energy_j=_number(energies[device.id][0]), measured_j=_number(energies[device.id][1]))
            for device in self._devices
            if device.id in energies
        ]
        return RunDocument(
            summary=schema.build(Summary, figures),
            devices=devices,
            phases=[Phase(name, *map(_number, total)) for name, total in sample.get("phases", {}).items()],  # type: ignore[arg-type]
            epochs=[] if brief else merge_epochs(self.epochs),
            params=dict(head.params),
            settings=dict(head.settings),
            system=dict(head.system),
            compute=compute,
            spans=list(head.spans),
            series=self._peaks() if brief else thin(self.columns),
            metrics=self._quality_extremes() if brief else thin_metrics(self.logged),
        )

    def _peaks(self) -> Columns:
        return {name: [max(filter(math.isfinite, self.columns[name]), default=None)] for name in PEAKS} | {
            "time_s": [0]
        }

    def _quality_extremes(self) -> dict[str, Curve]:
        name = str(self.head.settings.get("quality_metric") or choose_metric(self.logged))
        if name not in self.logged or not (values := self.logged[name].value):
            return {}
        return {name: _points(self.logged[name], sorted({values.index(min(values)), values.index(max(values))}))}


def thin_metrics(metrics: Mapping[str, Logged | Curve]) -> dict[str, Curve]:
    """Curves that together fit a document. Short ones stay whole, and long ones share what is left."""
    room, curves = _MAX_METRIC_POINTS, {}
    for position, (name, whole) in enumerate(sorted(metrics.items(), key=lambda item: len(item[1].value))):
        kept = thin_peaks(whole.value, min(2000, max(8, room // (len(metrics) - position))))
        room -= len(kept)
        curves[name] = _points(whole, kept)
    return {name: curves[name] for name in metrics}


def _points(whole: Logged | Curve, kept: list[int]) -> Curve:
    return Curve(
        [whole.time_s[i] for i in kept],
        [int(whole.step[i]) for i in kept],
        [whole.value[i] for i in kept],
        [whole.energy_j[i] for i in kept],
    )


def merge_epochs(epochs: list[Span]) -> list[Span]:
    """Beyond the limit, neighbouring epochs are stored together under the last one's number."""
    width = -(-len(epochs) // _MAX_EPOCHS) or 1
    groups = (epochs[start : start + width] for start in range(0, len(epochs), width))
    return [replace(g[-1], start_s=g[0].start_s, energy_j=sum(epoch.energy_j for epoch in g)) for g in groups]


def _number(value: Any) -> float:
    if not schema.is_number(value):
        raise schema.UnreadableRun("damaged journal record (expected a finite number)")
    return value
