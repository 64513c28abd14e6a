"""What `Trainer.fit` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from e2am_track.records.document import Summary
from e2am_track.safety import did_you_mean


@dataclass(frozen=True)
class FitResult:
    """The run's totals and the last metrics are attributes too: `result.energy_j`, `result.val_accuracy`."""

    summary: Summary
    metrics: dict[str, float]  # the last value of each
    history: list[dict[str, float]]  # one entry an epoch
    run_dir: Path

    def __getitem__(self, name: str) -> Any:
        figures = self.metrics | vars(self.summary)
        if name not in figures:
            raise KeyError(f"This result has no {name!r}.{did_you_mean(name, figures)}")
        return figures[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle and copy ask before there are any fields
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __repr__(self) -> str:
        figures = {"energy_j": self.summary.energy_j, "co2_g": self.summary.co2_g} | self.metrics
        shown = ", ".join(f"{name}={value:.4g}" for name, value in figures.items() if value is not None)
        return f"FitResult(status={self.summary.status!r}, {shown})"
