"""Adds a session to the earlier ones of the same tracker run. The time between them is not counted."""

from dataclasses import replace
from typing import Any

from e2am_track.green.carbon import J_PER_KWH
from e2am_track.green.metrics import ratio
from e2am_track.records.derive import derive
from e2am_track.records.document import (
    COUNTS,
    FLOP_LABELS,
    Curve,
    Device,
    Phase,
    RunDocument,
    Span,
    Summary,
    add_devices,
)
from e2am_track.records.ledger import merge_epochs, thin_metrics
from e2am_track.records.series import CUMULATIVE, PEAKS, Columns, thin

_ADDED = (*COUNTS, "duration_s", "sessions", "power_readings", "machine_cpu_energy_j")
_LABELS = (None, *FLOP_LABELS)


def session_ids(document: RunDocument) -> list[str]:
    return str(document.system.get("session_ids") or document.summary.run_id).split()


def continued(earlier: RunDocument, later: RunDocument) -> RunDocument:
    """`earlier` may be from a killed session, whose summary is then ahead of its other parts."""
    before = earlier.summary
    after_s, after_j = before.duration_s, before.energy_j or 0.0

    def shifted(span: Span) -> Span:
        return replace(span, start_s=span.start_s + after_s, end_s=span.end_s + after_s)

    metrics = _with_best_quality(earlier)
    for name, curve in later.metrics.items():
        old = metrics.get(name, Curve())
        metrics[name] = Curve(
            old.time_s + [time_s + after_s for time_s in curve.time_s],
            old.step + curve.step,
            old.value + curve.value,
            old.energy_j + [energy_j + after_j for energy_j in curve.energy_j],
        )
    phases = {phase.name: phase for phase in earlier.phases}
    for new in later.phases:
        was = phases.get(new.name, Phase(new.name, 0, 0.0, 0.0))
        phases[new.name] = Phase(
            new.name, was.count + new.count, was.duration_s + new.duration_s, was.energy_j + new.energy_j
        )
    document = replace(
        later,
        summary=_summary(before, later.summary),
        devices=add_devices([*_all_devices(earlier), *later.devices]),
        phases=list(phases.values()),
        epochs=merge_epochs([*earlier.epochs, *map(shifted, later.epochs)]),
        params=earlier.params | later.params,
        system=later.system | {"session_ids": " ".join(session_ids(earlier) + session_ids(later))},
        compute=earlier.compute | later.compute,
        spans=[*earlier.spans, *map(shifted, later.spans)][:2000],
        series=_series(earlier, later),
        metrics=thin_metrics(metrics),
    )
    return derive(document)


def _summary(a: Summary, b: Summary) -> Summary:
    def both(name: str) -> Any:
        values = [value for value in (getattr(a, name), getattr(b, name)) if value is not None]
        return sum(values) if values else None

    # Sessions may have run on different grids and tariffs. These mean rates give the sums of their carbon and cost.
    facility_kwh = (both("energy_j") or 0.0) / J_PER_KWH * b.pue
    same_grid = (a.carbon_intensity_g_per_kwh, a.pue) == (b.carbon_intensity_g_per_kwh, b.pue)
    same_tariff = (a.price_per_kwh, a.pue) == (b.price_per_kwh, b.pue) or None in (a.cost, b.cost)
    return replace(
        b,
        **{name: both(name) for name in _ADDED},
        run_id=a.run_id,
        started_at=a.started_at,
        partial=a.partial or b.partial,
        flops_label=max(
            a.flops_label, b.flops_label, key=lambda label: _LABELS.index(label) if label in _LABELS else 0
        ),
        flops_reason=b.flops_reason or a.flops_reason,
        parameters=b.parameters or a.parameters,
        trainable_parameters=b.trainable_parameters or a.trainable_parameters,
        carbon_intensity_g_per_kwh=b.carbon_intensity_g_per_kwh if same_grid else ratio(both("co2_g"), facility_kwh),
        location=b.location if a.location == b.location else "several",
        carbon_source=b.carbon_source if same_grid else "mean over sessions",
        price_per_kwh=b.price_per_kwh if same_tariff else ratio(both("cost"), facility_kwh),
    )


def _all_devices(document: RunDocument) -> list[Device]:
    summary, devices = document.summary, list(document.devices)
    for kind in ("gpu", "cpu", "ram"):
        listed_j = sum(device.energy_j for device in document.devices if device.kind == kind)
        if (missing_j := (getattr(summary, f"{kind}_energy_j") or 0.0) - listed_j) > 1e-9 * listed_j:
            scope, measured_j = "shared" if summary.shared else "job", missing_j * (summary.measured_share or 0.0)
            name = f"{kind.upper()} of a killed session"
            devices.append(Device(f"killed/{kind}", kind, name, "unknown", "as then", scope, missing_j, measured_j))
    return devices


def _with_best_quality(document: RunDocument) -> dict[str, Curve]:
    summary, metrics = document.summary, dict(document.metrics)
    if summary.quality_metric and summary.quality_value is not None:
        curve = metrics.get(summary.quality_metric, Curve())
        if summary.quality_value not in curve.value:
            point = (summary.duration_s, summary.steps or 0, summary.quality_value, summary.energy_j or 0.0)
            columns: Any = ([*column, value] for column, value in zip(vars(curve).values(), point, strict=True))
            metrics[summary.quality_metric] = Curve(*columns)
    return metrics


def _series(earlier: RunDocument, later: RunDocument) -> Columns:
    before = earlier.summary
    offsets = {name: getattr(before, name) for name in CUMULATIVE} | {"time_s": before.duration_s}
    peaks = dict(
        zip(PEAKS, (before.peak_power_w, before.peak_memory_bytes, before.peak_gpu_memory_bytes), strict=False)
    )
    old_times, new_rows = earlier.series.get("time_s", []), len(later.series.get("time_s", ()))
    cut_short = not old_times or (old_times[-1] or 0.0) < before.duration_s
    columns = {}
    for name in {**offsets, **peaks, **earlier.series, **later.series}:
        old = earlier.series.get(name, [None] * len(old_times)) + [(offsets | peaks).get(name)] * cut_short
        offset, new = offsets.get(name), later.series.get(name, [None] * new_rows)
        columns[name] = old + (new if offset is None else [offset + (value or 0) for value in new])
    return thin(columns)
