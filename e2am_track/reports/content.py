"""What a run's report says, as plain text. The page, the README and the PDF each escape and arrange it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from e2am_track import text
from e2am_track.green.metrics import ratio
from e2am_track.records.document import FLOP_PARTS, RunDocument, Summary
from e2am_track.records.stored import is_imported
from e2am_track.reports.advice import Suggestion, advise
from e2am_track.reports.charts import Chart, charts_of
from e2am_track.reports.terminal import clip

_MAX_ROWS, _MAX_CELL = 200, 300
_SCOPES = {
    "job": "this job's part",
    "device": "the whole device",
    "shared": "the whole device, which others used too",
    "assumed": "the whole device, assumed to be this job's",
    "split": "a share, split with concurrent runs",
}
_UNFINISHED = {
    "running": "This run is still going: these are its figures so far.",
    "killed": "This run was killed: its figures end at its last record.",
    "failed": "This run failed.",
    "interrupted": "This run was interrupted.",
    "stopped": "This run was stopped early.",
}


class Tile(NamedTuple):
    label: str
    value: str
    note: str


class Table(NamedTuple):
    header: Sequence[str]  # empty for a list of names and values
    rows: list[list[str]]
    figures: Sequence[int] = ()  # the columns aligned right
    shares: Sequence[float] = ()  # of the whole, for each row


class Code(NamedTuple):
    yaml: str


Part = str | Table | Code | Suggestion | list[Chart]


class Report(NamedTuple):
    title: str
    subtitle: str
    tiles: list[Tile]
    cautions: list[str]
    sections: dict[str, list[Part]]
    charts: list[Chart]


def report_of(document: RunDocument) -> Report:
    s, charts = document.summary, charts_of(document)
    sections: dict[str, list[Part]] = {
        "Where the energy went": [*_breakdown(document)],
        "How to spend less": [*advise(document)[:3]],
        "Charts": [charts] if charts else [],
        "Efficiency": _facts(_efficiency(s)),
        "Compute": [*_compute(document)],
        "Logged metrics": _facts((name, f"{c.value[-1]:.5g}") for name, c in document.metrics.items() if c.value),
        "For a paper or a model card": [] if s.energy_j is None else [_methods(document), *_model_card(s)],
        "Parameters": _facts(document.params.items()),
        "System": _facts((name, _readable(name, value)) for name, value in document.system.items()),
        "Settings": _facts(document.settings.items()),
    }
    sessions, ranks = (f"{n} {word}" if n > 1 else "" for n, word in ((s.sessions, "sessions"), (s.ranks, "ranks")))
    about = (s.project, s.status, started(s), s.hardware, sessions, ranks)
    return Report(
        clip(s.run_name or s.run_id, 120),
        " · ".join(clip(each, 120) for each in about if each),
        [Tile(*(clip(words, 80) for words in tile)) for tile in _tiles(s)],
        [clip(caution, 600) for caution in _cautions(s)],
        {title: parts for title, parts in sections.items() if parts},
        charts,
    )


def quality_text(s: Summary) -> str:
    if s.quality is not None:
        return f"{100 * s.quality:.2f}%"
    return text.UNKNOWN if s.quality_value is None else f"{s.quality_value:.4g}"


def cost_text(cost: float | None) -> str:
    return f"{cost:,.2f}" if cost is not None and cost >= 1 else text.number(cost)


def started(s: Summary) -> str:
    return f"{s.started_at[:16].replace('T', ' ')} UTC" if s.started_at else ""


def one_line(s: Summary) -> str:
    return " · ".join(f"{tile.label} {tile.value}" for tile in _tiles(s) if tile.value != text.UNKNOWN)


def compute_rows(s: Summary) -> list[tuple[str, int | None, int | None]]:
    """(part, FLOPs, BOPs) for each part that was counted, and then the total."""
    rows = [(part, getattr(s, f"{part}_flops"), getattr(s, f"{part}_bops")) for part in FLOP_PARTS]
    return [row for row in (*rows, ("total", s.flops, s.bops)) if row[1] is not None]


def _tiles(s: Summary) -> Iterator[Tile]:
    yield Tile("Energy", text.energy(s.energy_j), f"{text.si(s.avg_power_w, 'W')} on average")
    intensity = f"{text.number(s.carbon_intensity_g_per_kwh)} g/kWh"
    yield Tile("CO₂e", text.carbon(s.co2_g), f"{s.location}, {intensity}" if s.location else "")
    price = "set price_per_kwh" if s.price_per_kwh is None else f"at {s.price_per_kwh:g} per kWh"
    yield Tile("Cost", cost_text(s.cost), price)
    yield Tile(
        "Quality", quality_text(s), "no metric logged" if s.quality_value is None else f"best {s.quality_metric}"
    )
    yield Tile("Time", text.duration(s.duration_s), f"{s.steps:,} steps" if s.steps else "")
    share = s.measured_share
    note = "" if share is None else "all from sensors" if share >= 0.9995 else "the rest is estimated"
    yield Tile("Measured", text.percent(share), "all of it is estimated" if share == 0 else note)


def _cautions(s: Summary) -> Iterator[str]:
    if s.status in _UNFINISHED:
        yield f"{_UNFINISHED[s.status]} {s.error or ''}".strip()
    if is_imported(s):
        yield "This run was made without e2am. Its energy is that of the GPUs alone, integrated from MLflow's readings."
    if s.partial:
        yield "A rank or a sensor went silent, so the totals are too low."
    if s.shared:
        yield "A device's energy may include, or was split with, other work."
    if s.energy_j is None:
        yield "No energy was recorded."


def _breakdown(document: RunDocument) -> Iterator[Table]:
    total_j = document.summary.energy_j

    def table(header: Sequence[str], rows: Iterable[tuple[str, float, Sequence[str]]], figures: int) -> Table:
        ranked = sorted(rows, key=lambda row: -row[1])
        cells = ((name, text.energy(j), text.percent(ratio(j, total_j)), *rest) for name, j, rest in ranked)
        shares = [min(1, max(0, ratio(j, total_j) or 0)) for _, j, _ in ranked]
        return Table(header, _rows(cells), range(1, figures + 1), shares)

    if document.devices:
        many_nodes = len({device.node for device in document.devices}) > 1
        devices = [
            (
                (d.name if d.name.lower().startswith(d.kind) else f"{d.kind.upper()}: {d.name}")
                + (f" on {d.node}" if many_nodes else ""),
                d.energy_j,
                (text.percent(ratio(d.measured_j, d.energy_j)), d.method, _SCOPES.get(d.scope, d.scope)),
            )
            for d in document.devices
        ]
        yield table(("Device", "Energy", "Share", "Measured", "Method", "Covers"), devices, 3)
    elif total_j is not None:  # a tracker has only the summary of an unfinished run
        kinds = ((kind, getattr(document.summary, f"{kind.lower()}_energy_j")) for kind in ("GPU", "CPU", "RAM"))
        yield table(("Device", "Energy", "Share"), ((kind, j, ()) for kind, j in kinds if j is not None), 2)
    if document.phases:
        phases = [
            (
                p.name,
                p.energy_j,
                (text.duration(p.duration_s), text.si(ratio(p.energy_j, p.duration_s), "W"), f"{p.count:,}"),
            )
            for p in document.phases
        ]
        yield table(("Phase", "Energy", "Share", "Time", "Power", "Entries"), phases, 5)


def _efficiency(s: Summary) -> Iterator[tuple[str, str | None]]:
    for label, value, unit in (
        ("Energy per sample", s.energy_per_sample_j, "J"),
        ("Energy per token", s.energy_per_token_j, "J"),
        ("CO₂e per sample", s.co2_per_sample_g, "g"),
        ("CO₂e per token", s.co2_per_token_g, "g"),
        ("Compute per joule", s.flops_per_joule, "FLOP"),
        ("Time per step", s.step_time_s, "s"),
        ("Peak power", s.peak_power_w, "W"),
        ("Peak RAM", s.peak_memory_bytes, "B"),
        ("Peak GPU memory", s.peak_gpu_memory_bytes, "B"),
    ):
        yield label, None if value is None else text.si(value, unit)
    for label, value in (
        ("Samples", s.samples),
        ("Tokens", s.tokens),
        ("Samples per second", s.samples_per_s),
        ("Accuracy per joule", s.accuracy_per_joule),
        (f"Green Score (reference {s.green_reference_kwh:g} kWh)", s.green_score),
    ):
        yield label, None if value is None else text.number(value)
    yield "Model FLOPs utilisation", None if s.mfu is None else text.percent(s.mfu)


def _compute(document: RunDocument) -> Iterator[Part]:
    s = document.summary
    if parts := compute_rows(s):
        rows = [
            [
                name.replace("_", " ").capitalize(),
                text.si(flops, "FLOP"),
                text.percent(ratio(flops, s.flops)),
                text.si(bops, "BOP"),
            ]
            for name, flops, bops in parts
        ]
        yield Table(("Part", "FLOPs", "Share", "BOPs"), rows, (1, 2, 3))
    counts = ("parameters", "trainable_parameters", "preprocessing_ops")
    facts = {"FLOPs are": s.flops_label, "note": s.flops_reason} | {name: getattr(s, name) for name in counts}
    yield from _facts((name, _readable(name, value)) for name, value in (facts | document.compute).items())


def _methods(document: RunDocument) -> str:
    s = document.summary
    share = s.measured_share or 0
    how = f"Hardware sensors measured {text.percent(share)} of this energy"
    how = "This energy is an estimate" if share == 0 else how if share >= 0.9995 else f"{how}; the rest is an estimate"
    sentences = [
        f"The run took {text.duration(s.duration_s)}{f' on {s.hardware}' if s.hardware else ''} and used "
        f"{'at least ' if s.partial else ''}{text.energy(s.energy_j)}, according to e2am-track.",
        f"{how}{f' ({s.energy_method})' if s.energy_method else ''}.",
        s.shared and "Some devices may have done other work at the same time.",
        s.co2_g is not None
        and f"At a carbon intensity of {text.number(s.carbon_intensity_g_per_kwh)} g CO₂e/kWh ({s.location}; "
        f"{s.carbon_source}) and a PUE of {s.pue:g}, this corresponds to {text.carbon(s.co2_g)} CO₂e, "
        "not counting the manufacture of the hardware.",
        s.flops and f"It performed {s.flops:.2e} floating-point operations ({s.flops_label or 'counted'}).",
    ]
    return clip(" ".join(sentence for sentence in sentences if isinstance(sentence, str)), 2000)


def _model_card(s: Summary) -> Iterator[Part]:
    if s.co2_g is not None:
        words = {"source": "e2am-track", "geographical_location": s.location, "hardware_used": s.hardware}
        quoted = (
            f"  {key}: {json.dumps(clip(value, _MAX_CELL), ensure_ascii=False)}"
            for key, value in words.items()
            if value
        )
        grams = format(s.co2_g, ".2f" if s.co2_g >= 1 else ".8f")  # YAML would read 1e-05 as text
        yield "For the front matter of a Hugging Face model card, with emissions in grams:"
        yield Code("\n".join(("co2_eq_emissions:", f"  emissions: {grams}", *quoted)))


def _readable(name: str, value: object) -> object:
    if type(value) not in (int, float):
        return value
    figure = float(value)  # type: ignore[arg-type]
    return text.si(figure, "B") if name.endswith("_bytes") else text.number(figure)


def _facts(pairs: Iterable[tuple[str, object]]) -> list[Part]:
    rows = _rows(pair for pair in pairs if pair[1] is not None)
    return [Table((), rows)] if rows else []


def _rows(rows: Iterable[Sequence[object]]) -> list[list[str]]:
    remaining = iter(rows)
    shown = [[clip(cell, _MAX_CELL) for cell in row] for row in islice(remaining, _MAX_ROWS)]
    if more := sum(1 for _ in remaining):
        shown.append([f"and {more:,} more in metrics.json", *[""] * (len(shown[0]) - 1)])
    return shown
