"""The figures of a document that follow from its others. Every one is worked out here and nowhere else."""

from collections import Counter
from dataclasses import replace
from typing import Any

from e2am_track.green.carbon import Grid
from e2am_track.green.metrics import energy_accuracy_gradient, green_score, per_kwh, ratio
from e2am_track.green.quality import best_value, choose_metric, scale_of
from e2am_track.records.document import Curve, Device, RunDocument, Summary
from e2am_track.records.schema import finite

_KINDS = ("gpu", "cpu", "ram")


def derive(document: RunDocument) -> RunDocument:
    """Fill in energy totals from the devices, quality from the metrics, and then carbon, cost and every ratio."""
    quality, eag = _quality(document)
    summary = replace(document.summary, **_energy(document.devices), **_peaks(document), **quality)
    return replace(document, summary=replace(summary, **_ratios(summary, document)), eag=eag)


def with_grid(document: RunDocument, grid: Grid) -> RunDocument:
    """The same run on other electricity."""
    return derive(replace(document, summary=replace(document.summary, **grid_fields(grid))))


def grid_fields(grid: Grid) -> dict[str, Any]:
    return {"carbon_intensity_g_per_kwh": grid.g_per_kwh, "location": grid.location, "carbon_source": grid.source}


def _energy(devices: list[Device]) -> dict[str, Any]:
    if not devices:
        return {}
    by_kind = {kind: group for kind in _KINDS if (group := [device for device in devices if device.kind == kind])}
    energy_j = sum(device.energy_j for device in devices)
    gpus = Counter(device.name for device in by_kind.get("gpu", ()))
    cpus = sorted({device.name for device in by_kind.get("cpu", ())})
    methods = {kind: sorted({f"{d.method} ({d.scope})" for d in group}) for kind, group in by_kind.items()}
    return {
        "energy_j": energy_j,
        **{f"{kind}_energy_j": sum(device.energy_j for device in group) for kind, group in by_kind.items()},
        "measured_share": ratio(sum(device.measured_j for device in devices), energy_j),
        "energy_method": "; ".join(f"{kind.upper()}: {', '.join(names)}" for kind, names in methods.items())[:500],
        "shared": any(device.scope in ("shared", "assumed", "split") for device in devices),
        "hardware": ", ".join([*(f"{count} × {name}" for name, count in sorted(gpus.items())), *cpus])[:300],
    }


def _peaks(document: RunDocument) -> dict[str, Any]:
    def highest(column: str) -> float | None:
        return max((value for value in document.series.get(column, ()) if value is not None), default=None)

    return {
        "peak_power_w": highest("peak_power_w"),
        "peak_memory_bytes": highest("memory_bytes"),
        "peak_gpu_memory_bytes": highest("gpu_memory_bytes"),
    }


def _quality(document: RunDocument) -> tuple[dict[str, Any], Curve]:
    named = document.settings.get("quality_metric")
    name = str(named) if named else choose_metric(key for key, curve in document.metrics.items() if curve.value)
    curve = document.metrics.get(name or "", Curve())
    best, scale = best_value(name or "", curve.value), scale_of(name or "", curve.value)
    eag = Curve()
    if scale:
        gradients = energy_accuracy_gradient([value / scale for value in curve.value], curve.energy_j)
        points = zip(curve.time_s, curve.step, map(finite, gradients), curve.energy_j, strict=True)
        eag = Curve(*map(list, zip(*(point for point in points if point[2] is not None), strict=True)))
    return {"quality_metric": name, "quality_value": best, "quality": ratio(best, scale)}, eag


def _ratios(s: Summary, document: RunDocument) -> dict[str, Any]:
    co2_g = per_kwh(s.energy_j, s.pue, s.carbon_intensity_g_per_kwh)
    peak = document.compute.get("peak_flops_per_s")
    model_flops = None if s.forward_flops is None else s.forward_flops + (s.backward_flops or 0)
    figures = {
        "co2_g": co2_g,
        "cost": per_kwh(s.energy_j, s.pue, s.price_per_kwh),
        "avg_power_w": ratio(s.energy_j, s.duration_s),
        "step_time_s": ratio(s.duration_s, s.steps),
        "samples_per_s": ratio(s.samples, s.duration_s),
        "mfu": ratio(model_flops, peak * s.ranks * s.duration_s if isinstance(peak, int | float) else None),
        "green_score": green_score(s.quality, s.energy_j, s.green_reference_kwh),
        "accuracy_per_joule": ratio(s.quality, s.energy_j),
        "flops_per_joule": ratio(s.flops, s.energy_j),
        "energy_per_sample_j": ratio(s.energy_j, s.samples),
        "energy_per_token_j": ratio(s.energy_j, s.tokens),
        "co2_per_sample_g": ratio(co2_g, s.samples),
        "co2_per_token_g": ratio(co2_g, s.tokens),
    }
    return {name: finite(value) for name, value in figures.items()}
