"""Runs side by side, each against the first."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from e2am_track import text
from e2am_track.green.metrics import ratio
from e2am_track.records.document import Summary
from e2am_track.records.schema import finite
from e2am_track.records.stored import StoredRun
from e2am_track.reports.content import cost_text, quality_text
from e2am_track.reports.standings import caveats, document_of
from e2am_track.reports.terminal import clip, format_table

MAX_RUNS = 20
_FIGURES: dict[str, tuple[str, Callable[[float | None], str]]] = {
    "energy_j": ("Energy", text.energy),
    "co2_g": ("CO₂e", text.carbon),
    "cost": ("Cost", cost_text),
    "duration_s": ("Time", text.duration),
    "avg_power_w": ("Mean power", partial(text.si, unit="W")),
    "energy_per_sample_j": ("Energy per sample", partial(text.si, unit="J")),
    "energy_per_token_j": ("Energy per token", partial(text.si, unit="J")),
    "samples_per_s": ("Samples per second", text.number),
    "steps": ("Steps", text.number),
    "flops": ("Compute", partial(text.si, unit="FLOP")),
    "peak_gpu_memory_bytes": ("Peak GPU memory", partial(text.si, unit="B")),
    "green_score": ("Green Score", text.number),
}
# These say where and under which name a run was stored, not how it trained.
_NOT_PARAMETERS = {"project", "run_name", "output_dir", "session_ids"}


def compare_runs(runs: Sequence[StoredRun]) -> dict[str, Any]:
    """As JSON data. A change is a share of the first run's figure."""
    if not 2 <= len(runs) <= MAX_RUNS:
        raise ValueError(
            f"compare takes 2 to {MAX_RUNS} runs and found {len(runs):,}. `e2am leaderboard` takes any number."
        )
    summaries = [run.summary for run in runs]
    described = [_parameters(run) for run in runs]
    values = {name: [each.get(name) for each in described] for name in sorted(set().union(*described))}
    warnings = list(caveats(summaries))
    if len({(s.carbon_intensity_g_per_kwh, s.pue) for s in summaries}) > 1:
        warnings.append("The carbon intensity or the PUE differs, so CO₂e does not follow energy.")
    return {
        "runs": [vars(run.summary) | {"source": run.source, "url": run.url} for run in runs],
        "changes": {
            name: [_change(getattr(summaries[0], name), getattr(s, name)) for s in summaries] for name in _FIGURES
        },
        "parameters": {name: row for name, row in values.items() if len(set(row)) > 1},
        "caveats": warnings,
    }


def _parameters(run: StoredRun) -> dict[str, Any]:
    document = document_of(run)
    stored = {**document.system, **document.settings, **document.compute, **document.params} if document else {}
    return {name: value for name, value in (stored | run.params).items() if name not in _NOT_PARAMETERS}


def _change(base: float | None, value: float | None) -> float | None:
    return None if base is None or value is None else finite(ratio(value - base, abs(base)))


def format_comparison(runs: Sequence[StoredRun], comparison: dict[str, Any]) -> str:
    base, *others = summaries = [run.summary for run in runs]
    rows = [["", *(s.run_name for s in summaries)], ["Id", *(s.run_id[:8] for s in summaries)]]
    rows.append(["Status", *(s.status for s in summaries)])
    if any(s.quality_value is not None for s in summaries):
        rows.append(["Metric", *(s.quality_metric or text.UNKNOWN for s in summaries)])
        rows.append(["Best", quality_text(base), *(quality_text(s) + _gain(base, s) for s in others)])
    for name, (label, show) in _FIGURES.items():
        values, changes = [getattr(s, name) for s in summaries], [None, *comparison["changes"][name][1:]]
        if any(value is not None for value in values):
            notes = ("" if change is None else f" ({change:+.1%})" for change in changes)
            rows.append([label, *(show(value) + note for value, note in zip(values, notes, strict=True))])
    rows.append(["Measured", *(text.percent(s.measured_share) for s in summaries)])
    if comparison["parameters"]:
        rows += ([label, *[""] * len(runs)] for label in ("", "Parameters that differ"))
    for name, values in comparison["parameters"].items():
        rows.append([f"  {name}", *(text.UNKNOWN if value is None else clip(value, 32) for value in values)])
    notes_below = (f"Compare with care. {caveat}" for caveat in comparison["caveats"])
    return "\n".join([format_table(rows), *[""] * bool(comparison["caveats"]), *notes_below])


def _gain(base: Summary, other: Summary) -> str:
    if base.quality_metric != other.quality_metric or base.quality_value is None or other.quality_value is None:
        return ""
    if base.quality is not None and other.quality is not None:
        return f" ({100 * (other.quality - base.quality):+.2f} points)"
    return f" ({other.quality_value - base.quality_value:+.3g})"
