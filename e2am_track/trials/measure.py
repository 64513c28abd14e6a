"""Tries changes to a training script, each in fresh processes, and finds the combination that uses least energy."""

import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from e2am_track.config import TrainingSettings
from e2am_track.text import file_name
from e2am_track.trials.changes import BASELINE, INFERENCE, INT8, Change, changes_for, combined
from e2am_track.trials.windows import Rate, Window, rate

_TRIAL_LIMIT_S = 1800
_MIN_SAVING = 0.02


@dataclass
class Outcome:
    """All the trials of one change."""

    change: Change
    replies: list[dict[str, Any]] = field(default_factory=list)
    error: str | None = None

    @property
    def windows(self) -> list[Window]:
        return [Window(*window) for reply in self.replies for window in reply["windows"]]

    @property
    def per_sample_j(self) -> Rate:
        return rate(self.windows)

    @property
    def start_up_j(self) -> float:
        """What compiling and warming up cost beyond steady work. Only the first trial met a cold compiler cache."""
        reply = self.replies[0]
        training_j = _excess_j([Window(*window) for window in reply["warm_up"]], self.per_sample_j.mean)
        return training_j + _excess_j(
            [Window(*window) for window in reply.get("validation", ())[:1]], self._validation_j()
        )

    def full_run_j(self, epochs: int) -> float | None:
        """None where the loader does not say how long an epoch is."""
        facts = self.replies[0]
        if not facts["train_samples"] or self.change.kind != "training":
            return None
        epoch_j = (
            facts["train_samples"] * self.per_sample_j.mean + (facts["validation_samples"] or 0) * self._validation_j()
        )
        return self.start_up_j + epochs * epoch_j

    def _validation_j(self) -> float:
        windows = [Window(*window) for reply in self.replies for window in reply.get("validation", ())[1:]]
        return rate(windows).mean if windows else 0.0


def _excess_j(windows: list[Window], per_sample_j: float) -> float:
    return max(0.0, sum(window.energy_j - window.samples * per_sample_j for window in windows))


@dataclass(frozen=True)
class Findings:
    settings: TrainingSettings
    outcomes: list[Outcome]  # the baseline first

    def saving(self, outcome: Outcome) -> float | None:
        """The share of the full run's energy, or for inference of a sample's. None for a failure."""
        base = next(
            each for each in self.outcomes if (each.change.kind == "training") == (outcome.change.kind == "training")
        )
        if outcome.error or base.error:
            return None
        base_j, its_j = (each.full_run_j(self.settings.epochs) for each in (base, outcome))
        return 1 - its_j / base_j if base_j and its_j else 1 - outcome.per_sample_j.mean / base.per_sample_j.mean

    def winners(self) -> list[Outcome]:
        """The training changes that save more than noise could, best first."""
        base = self.outcomes[0].per_sample_j

        def is_clear(outcome: Outcome) -> bool:
            noise = 2 * math.hypot(base.error, outcome.per_sample_j.error) / base.mean
            return (self.saving(outcome) or 0) > max(noise, _MIN_SAVING)

        tried = (each for each in self.outcomes[1:] if each.change.kind == "training" and not each.error)
        return sorted(filter(is_clear, tried), key=lambda each: -(self.saving(each) or 0))


def measure(
    model_file: Path, settings: TrainingSettings, rounds: int, seconds: float, announce: Callable[[str], None]
) -> Findings:
    """Raises ValueError only if the script fails as it is."""
    with tempfile.TemporaryDirectory() as folder:

        def attempt(outcome: Outcome, label: str) -> None:
            if outcome.error is None:
                announce(f"{label}: {outcome.change.name}")
                request = {"model_file": str(model_file), "kind": outcome.change.kind, "seconds": seconds}
                given = {name: value for name, value in vars(settings).items() if value is not None}
                reply = _in_new_process(request | {"settings": given | outcome.change.settings}, Path(folder), outcome)
                outcome.error = reply.get("error")
                outcome.replies += [reply] * (outcome.error is None)

        base = Outcome(BASELINE)
        attempt(base, f"round 1 of {rounds}")
        if base.error:
            raise ValueError(f"{model_file} does not train as it is: {base.error}")
        changes = [*changes_for(settings, base.replies[0]), INFERENCE, INT8]
        findings = Findings(settings, [base, *map(Outcome, changes)])
        # Interleaved, and every other round backwards, so that a machine that warms up favours no change.
        for number in range(rounds):
            for outcome in findings.outcomes[:: -1 if number % 2 else 1][number == 0 :]:
                attempt(outcome, f"round {number + 1} of {rounds}")
        winners = [each.change for each in findings.winners()]
        if winners and (change := combined(winners)) not in winners:
            findings.outcomes.insert(-2, together := Outcome(change))
            for _ in range(rounds):
                attempt(together, "last round")
                attempt(base, "last round")
    if base.error:
        raise ValueError(f"{model_file} does not train reliably as it is: {base.error}")
    return findings


def _in_new_process(request: dict[str, Any], folder: Path, outcome: Outcome) -> dict[str, Any]:
    request_path, reply_path = folder / "request.json", folder / "reply.json"
    request_path.write_text(json.dumps(request))
    reply_path.unlink(missing_ok=True)
    command = [sys.executable, "-m", "e2am_track.trials.worker", str(request_path), str(reply_path)]
    # A cache of its own, so that a change pays for compiling as a first real run would.
    variables = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder / file_name(outcome.change.name))}
    try:
        quiet = subprocess.DEVNULL
        code = subprocess.run(
            command, env=variables, stdin=quiet, stdout=quiet, stderr=quiet, timeout=_TRIAL_LIMIT_S
        ).returncode
    except subprocess.TimeoutExpired:
        return {"error": f"took more than {_TRIAL_LIMIT_S // 60} minutes"}
    if reply_path.exists():
        return json.loads(reply_path.read_text())
    return {"error": "killed, probably for lack of memory" if code == -9 else f"ended with exit code {code}"}
