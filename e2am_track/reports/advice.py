"""What a stored run says about spending less energy next time. No saving here is a fixed guess."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

from e2am_track import text
from e2am_track.green.quality import is_loss, scale_of
from e2am_track.records.document import RunDocument
from e2am_track.reports.charts import column

# How the energy at stake is known, from the firmest. Only the first two are savings.
REPLAYED, COMPUTED, AT_MOST, UNTESTED = BASES = ("replayed", "computed", "at most", "untested")
_PATIENCES = (3, 5, 10, 20)
_TOLERATED = 0.002  # what an early stop may give up: 0.2 points of a score, or 0.2% of any other metric
_WORTH_SAYING = 0.05  # of the run's energy
_COMPILE_PAYS_AFTER_S = 600


@dataclass(frozen=True)
class Suggestion:
    name: str  # stable, for programs
    title: str
    evidence: str
    change: str
    at_stake_wh: float  # the saving or its limit; where untested, the energy that the change acts on
    basis: str  # one of BASES
    measured_share: float | None = None  # of the energy that a saving was replayed on

    def stake(self) -> str:
        amount = text.si(self.at_stake_wh, "Wh")
        energy = (
            f"energy, {text.percent(self.measured_share)} of it measured" if self.measured_share else "estimated energy"
        )
        return {
            REPLAYED: f"Saves {amount}, replayed on this run's {energy}.",
            COMPUTED: f"Saves about {amount}, worked out from this run's phases.",
            AT_MOST: f"Saves at most {amount}.",
            UNTESTED: f"Acts on {amount}; the saving is unknown until `e2am optimize model.py --measure` tries it.",
        }[self.basis]


def advise(document: RunDocument) -> list[Suggestion]:
    """Changes that the run does not make already: the firmest evidence first, then the most energy."""
    energy_j = document.summary.energy_j
    if not energy_j or energy_j < 0:
        return []
    rules = (_early_stopping, _validation, _starved_gpu, _training_speed, _memory, _inference)
    found = [each for rule in rules for each in rule(document, energy_j)]
    worthwhile = (each for each in found if each.at_stake_wh * 3600 >= _WORTH_SAYING * energy_j)
    return sorted(worthwhile, key=lambda each: (BASES.index(each.basis), -each.at_stake_wh))


def format_advice(document: RunDocument, suggestions: Sequence[Suggestion]) -> str:
    """The suggestions as text for a terminal."""
    summary = document.summary
    lines = [
        text.printable(f"{summary.run_name}: {text.energy(summary.energy_j)} in {text.duration(summary.duration_s)}")
    ]
    for rank, each in enumerate(suggestions, 1):
        lines += ["", f"{rank}. {each.title}"]
        for label, words in (("At stake", each.stake()), ("Evidence", each.evidence), ("Change", each.change)):
            first = f"   {label + ':':10}"
            lines += textwrap.wrap(text.printable(words), 100, initial_indent=first, subsequent_indent=" " * len(first))
    return "\n".join(lines if suggestions else [*lines, "Nothing in this run's record points to a saving."])


def stopping_point(merits: Sequence[float], patience: int, min_delta: float) -> int:
    """The index of the evaluation after which `EarlyStopping` ends the run, where a higher merit is better."""
    best, waited = merits[0], 0
    for index in range(1, len(merits)):
        best, waited = (merits[index], 0) if merits[index] > best + min_delta else (best, waited + 1)
        if waited >= patience:
            return index
    return len(merits) - 1


def _early_stopping(document: RunDocument, energy_j: float) -> Iterator[Suggestion]:
    summary, name = document.summary, document.summary.quality_metric or ""
    curve = document.metrics.get(name)
    if not curve or len(curve.value) < 5 or summary.sessions > 1 or document.settings.get("early_stopping_patience"):
        return
    # The rule counts evaluations, so a replay needs every one, and a long curve is stored thinned.
    by_epoch = len(curve.value) == len(document.epochs)
    crowded = sum(len(each.value) for each in document.metrics.values()) > 6000
    if not by_epoch and (document.epochs or len(curve.value) > 600 or crowded):
        return
    merits = [-value for value in curve.value] if is_loss(name) else curve.value
    scale = scale_of(name, curve.value)
    unit = scale or abs(max(merits))
    rules = []
    for patience, min_delta in product(_PATIENCES, (0.0, float(f"{unit / 1000:.1g}"))):
        stop = stopping_point(merits, patience, min_delta)
        if (lost := max(merits) - max(merits[: stop + 1])) <= _TOLERATED * unit:
            rules.append((stop, min_delta, -patience, lost))
    if not rules:
        return
    stop, min_delta, impatience, lost = min(rules)
    given_up = f"{text.number(100 * lost / scale)} points" if scale else text.number(lost)
    yield Suggestion(
        "early_stopping",
        "Stop once the model has converged",
        f"This rule would have stopped after {'epoch' if by_epoch else 'evaluation'} {stop + 1} of {len(merits)}, "
        f"giving up {given_up if lost else 'none'} of the best {name} ({summary.quality_value or 0:.4g}).",
        f"Add `EarlyStopping(patience={-impatience}, min_delta={min_delta:g})` and keep the best checkpoint.",
        (curve.energy_j[-1] - curve.energy_j[stop]) / 3600,
        REPLAYED,
        summary.measured_share,
    )


def _validation(document: RunDocument, energy_j: float) -> Iterator[Suggestion]:
    for phase in document.phases:
        if phase.name == "validation" and phase.count >= 4 and phase.energy_j >= 0.15 * energy_j:
            yield Suggestion(
                "validation",
                "Validate less",
                f"{phase.count:,} validations took {text.percent(phase.energy_j / energy_j)} of the energy.",
                "Validate half as often, or on half of the data until the last epoch.",
                phase.energy_j / 2 / 3600,
                COMPUTED,
            )


def _starved_gpu(document: RunDocument, energy_j: float) -> Iterator[Suggestion]:
    """Looks only between the first step and the last: setting up and saving are not the loader's doing."""
    steps = column(document, "steps") or column(document, "samples")
    moving = [end for (_, before), (end, after) in pairwise([(0, 0), *steps]) if after > before]
    if len(moving) < 5 or not _on_gpu(document):
        return
    usage = dict(column(document, "gpu_percent"))
    rows = [
        (end - start, after - before, 1 - usage[end] / 100)
        for (start, before), (end, after) in pairwise(column(document, "energy_j"))
        if moving[0] <= start < end <= moving[-1] and end in usage
    ]
    if len(rows) >= 4 and (idle := sum(s * idle for s, _, idle in rows) / sum(s for s, _, _ in rows)) >= 0.3:
        yield Suggestion(
            "input_pipeline",
            "Keep the GPU fed",
            f"The GPU was idle for {text.percent(idle)} of the time between the first step and the last, "
            "which usually means that it waits for data or for Python.",
            "Give the DataLoader more workers, prepare the data ahead of time, and avoid `.item()` in every step.",
            sum(row_j * idle for _, row_j, idle in rows) / 3600,
            AT_MOST,
        )


def _training_speed(document: RunDocument, energy_j: float) -> Iterator[Suggestion]:
    summary, compute = document.summary, document.compute
    if not summary.steps:
        return
    training_wh = next((phase.energy_j for phase in document.phases if phase.name == "train"), energy_j) / 3600
    if _on_gpu(document) and compute.get("precision") == "fp32" and not document.settings.get("mixed_precision"):
        yield Suggestion(
            "mixed_precision",
            "Train in mixed precision",
            f"The model ran in fp32{' with TF32' if compute.get('tf32') else ''} on a GPU.",
            'Run the forward pass under `torch.autocast("cuda", torch.bfloat16)`. This alters the numerics.',
            training_wh,
            UNTESTED,
        )
    if compute.get("compiled") is False and summary.duration_s >= _COMPILE_PAYS_AFTER_S:
        yield Suggestion(
            "compile",
            "Compile the model",
            f"The model ran uncompiled for {summary.steps:,} steps and {text.duration(summary.duration_s)}.",
            "Use `model = torch.compile(model)`. Compiling costs energy too, once for each input shape.",
            training_wh,
            UNTESTED,
        )


def _memory(document: RunDocument, energy_j: float) -> Iterator[Suggestion]:
    summary = document.summary
    total: Any = document.system.get("gpu_memory_total_bytes")
    if not (summary.steps and summary.peak_gpu_memory_bytes and isinstance(total, int | float) and total > 0):
        return
    total *= max(1, sum(device.kind == "gpu" for device in document.devices))  # the peak is of all cards together
    used, energy_wh = summary.peak_gpu_memory_bytes / total, energy_j / 3600
    evidence = f"GPU memory peaked at {text.percent(used)} of {text.si(total, 'B')}"
    if used < 0.4 and (batch_size := document.compute.get("batch_size")):
        change = "Double the batch size and retune the learning rate. This alters the optimisation."
        evidence += f" with batches of {batch_size}."
        yield Suggestion("batch_size", "Use larger batches", evidence, change, energy_wh, UNTESTED)
    elif used > 0.9 and document.compute.get("checkpointing") is False:
        change = (
            "Wrap the largest blocks in `torch.utils.checkpoint.checkpoint` and raise the batch size. "
            "It repeats forward work, so it pays only if the larger batch runs much more efficiently."
        )
        evidence += ", so the batch cannot grow."
        yield Suggestion("checkpointing", "Try activation checkpointing", evidence, change, energy_wh, UNTESTED)


def _inference(document: RunDocument, energy_j: float) -> Iterator[Suggestion]:
    summary = document.summary
    trains = summary.backward_flops or summary.steps
    if summary.forward_flops and not trains and document.compute.get("quantised") is False:
        yield Suggestion(
            "quantisation",
            "Quantise the model for inference",
            f"The run made only forward passes, in {document.compute.get('precision') or 'floating point'}.",
            "Quantise the linear layers to int8, and check the quality: this alters the numerics.",
            energy_j / 3600,
            UNTESTED,
        )


def _on_gpu(document: RunDocument) -> bool:
    device = document.compute.get("device")
    return str(device).startswith("cuda") if device else bool(document.summary.gpu_energy_j)
