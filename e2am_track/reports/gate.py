"""Whether energy per sample has risen beyond a limit and beyond the runs' own noise, for CI."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from e2am_track import text
from e2am_track.records.document import RunDocument
from e2am_track.records.stored import StoredRun
from e2am_track.reports.charts import column

_STRETCHES, _FEWEST_STRETCHES = 10, 4
# One-sided 95% points of Student's t, by degrees of freedom from 1. The last stands for all beyond it.
_T_95 = (6.314, 2.920, 2.353, 2.132, 2.015, 1.943, 1.895, 1.860, 1.833, 1.812)
_DEVIATIONS_PER_MAD = 1.4826  # of a normal distribution


@dataclass(frozen=True)
class Verdict:
    """`rise`, `limit` and `noise` are shares of the base's energy per sample."""

    base_j: float
    new_j: float
    rise: float
    limit: float
    noise: float | None  # None where both sides are too short to show any
    failed: bool

    def __str__(self) -> str:
        noise = "the runs are too short to show their noise" if self.noise is None else f"noise {self.noise:.1%}"
        return (
            f"{'FAIL' if self.failed else 'PASS'}: energy per sample went from {text.si(self.base_j, 'J')} to "
            f"{text.si(self.new_j, 'J')} ({self.rise:+.1%}; limit {text.percent(self.limit)}, {noise})."
        )


def parse_limit(words: str) -> float:
    """Only a percentage is taken, since a bare 0.1 could mean 10% or 0.1%."""
    try:
        if words.strip().endswith("%") and 0 <= (limit := float(words.strip()[:-1]) / 100) < math.inf:
            return limit
    except ValueError:
        pass
    raise ValueError(f"--fail-above must be a percentage such as 10%, not {words!r}.")


def judge(base: Sequence[StoredRun], new: Sequence[StoredRun], limit: float) -> Verdict:
    """Each side is one run, or repeats of one."""
    (base_j, base_margin_j), (new_j, new_margin_j) = _level(base), _level(new)
    margins = [margin for margin in (base_margin_j, new_margin_j) if margin is not None]
    noise = math.hypot(*margins) / base_j if margins else None
    rise = (new_j - base_j) / base_j
    return Verdict(base_j, new_j, rise, limit, noise, failed=rise > max(limit, noise or 0) + 1e-9)


def _level(runs: Sequence[StoredRun]) -> tuple[float, float | None]:
    """Joules per sample, and their margin of error."""
    for run in runs:
        if not (run.summary.energy_per_sample_j or 0) > 0:
            raise ValueError(f"{run.source} has no energy per sample. Count samples with run.count(samples=...).")
        if run.summary.partial or run.summary.status not in ("completed", "stopped"):
            state = "partial" if run.summary.partial else run.summary.status
            raise ValueError(f"{run.source} is {state}, so its energy per sample cannot pass or fail a check.")
    levels: list[float] = [run.energy_per_sample_j for run in runs]
    if len(levels) > 1:
        return statistics.fmean(levels), _margin(statistics.stdev(levels), len(levels))
    stretches = _stretches(runs[0].document)
    if len(stretches) < _FEWEST_STRETCHES:
        return levels[0], None
    # By the median, so that the warm-up of the first stretch does not pass for noise and hide a real rise.
    middle = statistics.median(stretches)
    spread = _DEVIATIONS_PER_MAD * statistics.median(abs(stretch - middle) for stretch in stretches)
    return levels[0], _margin(spread, len(stretches))


def _margin(deviation: float, count: int) -> float:
    return _T_95[min(count - 1, len(_T_95)) - 1] * deviation / math.sqrt(count)


def _stretches(document: RunDocument) -> list[float]:
    """Joules per sample in successive parts of the run, each with about a tenth of its samples or more."""
    samples_at = dict(column(document, "samples"))
    size = max(1, (document.summary.samples or 0) // _STRETCHES)
    stretches, before_j, before = [], 0.0, 0.0
    for time_s, energy_j in column(document, "energy_j"):
        samples = samples_at.get(time_s, 0)
        if samples // size > before // size:
            stretches.append((energy_j - before_j) / (samples - before))
            before_j, before = energy_j, samples
    return stretches
