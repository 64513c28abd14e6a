"""The progress bar: one line that is redrawn in a terminal or a notebook, and a line an epoch everywhere."""

import shutil
import sys
import time
from contextlib import suppress

from e2am_track import text
from e2am_track.run import closing
from e2am_track.run.run import Run

_REDRAW_S = 0.25
_BAR_CELLS = 10
_SHOWN = ("train_loss", "val_loss", "val_accuracy", "val_r2")


class ProgressBar:
    def __init__(self, run: Run, epochs: int, batches: int | None, is_shown: bool) -> None:
        self._run, self._epochs, self._batches, self._is_shown = run, epochs, batches, is_shown
        is_live = "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", lambda: False)()
        self.due_at = 0.0 if is_shown and is_live else float("inf")  # on the monotonic clock
        self._started_at, self._width = time.monotonic(), 0

    def draw(self, epoch: int, batches: int, loss: float | None) -> None:
        self.due_at = time.monotonic() + _REDRAW_S
        done = f"batch {batches:,}"
        if self._batches:
            filled = min(_BAR_CELLS, _BAR_CELLS * batches // self._batches)
            done = f"[{'#' * filled:-<{_BAR_CELLS}}] {batches:,}/{self._batches:,}"
        power_w, energy_j, forecast = self._run.progress()
        parts = [f"Epoch {epoch}/{self._epochs} {done}"]
        if loss is not None:
            parts.append(f"loss {loss:.3g}")
        if power_w is not None:
            parts += [text.si(power_w, "W"), text.energy(energy_j)]
        if forecast is not None:
            margin = (forecast.high_energy_j - forecast.energy_j) / (forecast.energy_j or 1)
            left_s = max(0.0, forecast.duration_s - (time.monotonic() - self._started_at))
            parts[-1] += f" of ~{text.energy(forecast.energy_j)} ±{margin:.0%}"
            parts.append(f"{text.duration(round(left_s))} left")
        self._write(", ".join(parts)[: shutil.get_terminal_size((120, 0)).columns - 1])

    def end_epoch(self, epoch: int, metrics: dict[str, float]) -> None:
        if self._is_shown:
            scores = (f"{name} {metrics[name]:.4g}" for name in _SHOWN if name in metrics)
            self.say(f"Epoch {epoch}/{self._epochs}: {', '.join(scores)}, {text.duration(metrics['epoch_time_s'])}")

    def say(self, line: str) -> None:
        if self._is_shown:
            self.clear()
            closing.say(line)

    def clear(self) -> None:
        if self._width:
            self._write("")

    def _write(self, line: str) -> None:
        # The cursor goes back to the start, so that whatever else is printed covers the bar.
        with suppress(OSError, ValueError):
            sys.stderr.write(f"\r{line:<{self._width}}\r")
            sys.stderr.flush()
        self._width = len(line)
