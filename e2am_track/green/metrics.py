"""The green metrics. Each gives None where an input is unknown."""

from collections.abc import Sequence

from e2am_track.green.carbon import J_PER_KWH
from e2am_track.green.quality import reaches, scale_of


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def per_kwh(energy_j: float | None, pue: float, rate_per_kwh: float | None) -> float | None:
    """Grams of CO2e or money for this energy, with the facility's overhead."""
    return None if energy_j is None or rate_per_kwh is None else energy_j / J_PER_KWH * pue * rate_per_kwh


def green_score(quality: float | None, energy_j: float | None, reference_kwh: float) -> float | None:
    if quality is None or energy_j is None:
        return None
    return 100 * quality * reference_kwh / (reference_kwh + energy_j / J_PER_KWH)


def energy_accuracy_gradient(qualities: Sequence[float], energies_j: Sequence[float]) -> list[float | None]:
    """Percentage points of quality gained per Wh since the previous evaluation; None for the first."""
    gains = zip(qualities, qualities[1:], energies_j, energies_j[1:], strict=False)
    return [None, *(ratio(100 * (q1 - q0), (e1 - e0) / 3600) for q0, q1, e0, e1 in gains)][: len(qualities)]


def energy_to_target_j(name: str, values: Sequence[float], energies_j: Sequence[float], target: float) -> float | None:
    """The energy used when the metric first reached `target`."""
    scale = scale_of(name, values)
    return next((e for value, e in zip(values, energies_j, strict=False) if reaches(name, value, target, scale)), None)
