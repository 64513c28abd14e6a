"""Hooks into the Trainer's loop."""

import math
from typing import TYPE_CHECKING

from torch import Tensor

from e2am_track import text
from e2am_track.green.metrics import energy_accuracy_gradient
from e2am_track.green.quality import choose_metric, is_loss, scale_of
from e2am_track.run.sink import Sink
from e2am_track.safety import did_you_mean, warn_once
from e2am_track.trainer.result import FitResult

if TYPE_CHECKING:
    from e2am_track.trainer.loop import Trainer


class Callback:
    """Override what you need. Epochs count from 1 and batches from 0. An exception in a hook fails the fit.

    Set `trainer.should_stop = True` to end it after this step, or under several ranks after this epoch.
    """

    sink: Sink | None = None  # each fit publishes to it as well

    def on_fit_start(self, trainer: "Trainer") -> None:
        """`trainer.run` is open."""

    def on_fit_end(self, trainer: "Trainer", result: FitResult) -> None:
        """The run has ended and its files are written. Not called after an exception."""

    def on_epoch_start(self, trainer: "Trainer", epoch: int) -> None:
        pass

    def on_epoch_end(self, trainer: "Trainer", epoch: int, metrics: dict[str, float]) -> None:
        """After validation. The metrics are those of all ranks together."""

    def on_batch_start(self, trainer: "Trainer", index: int) -> None:
        pass

    def on_batch_end(self, trainer: "Trainer", index: int, loss: Tensor) -> None:
        """After the optimizer's step, if this batch ends one. Reading `loss` waits for the device."""

    def on_exception(self, trainer: "Trainer", error: BaseException) -> None:
        """The run is still open. The exception is raised again afterwards."""


class EarlyStopping(Callback):
    """Ends a fit after `patience` epochs in a row in which `monitor` did not beat its best by more than `min_delta`.

    `monitor` is by default the run's quality metric, and `mode` ("min" or "max") follows from its name. With `min_eag`,
    a new best must also have bought that many percentage points per Wh since the last one.
    """

    def __init__(
        self,
        monitor: str | None = None,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: str | None = None,
        min_eag: float | None = None,
    ) -> None:
        if not isinstance(monitor, str | None):
            raise TypeError(f"monitor must be a metric's name, such as 'val_loss', not {monitor!r}.")
        if mode not in (None, "min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {mode!r}.")
        if patience < 1 or not min_delta >= 0 or not (min_eag or 0) >= 0:
            raise ValueError("patience must be at least 1, and neither min_delta nor min_eag may be negative.")
        if min_eag is not None and monitor and is_loss(monitor):
            raise ValueError(f"min_eag needs a score such as val_accuracy; {monitor} has no percentage points.")
        self.monitor, self.patience, self.mode = monitor, patience, mode
        self.min_delta, self.min_eag = min_delta, min_eag
        self._reset()

    def _reset(self) -> None:
        self.best: float | None = None
        self.best_epoch: int | None = None
        self.stopped_epoch: int | None = None
        self._best_energy_j, self._waited = 0.0, 0

    def on_fit_start(self, trainer: "Trainer") -> None:
        self._reset()

    def on_epoch_end(self, trainer: "Trainer", epoch: int, metrics: dict[str, float]) -> None:
        # The first rank decides, since only it knows the whole job's energy.
        if trainer.should_stop or not trainer.is_first_rank:
            return
        name = self.monitor or trainer.run.settings.quality_metric or choose_metric(metrics) or "train_loss"
        if name not in metrics:
            warn_once("early stopping", f"EarlyStopping finds no metric {name!r}.{did_you_mean(name, metrics)}")
            return
        value = metrics[name]
        energy_j = 0.0 if self.min_eag is None else trainer.run.snapshot().energy_j or 0.0
        if math.isfinite(value) and self._improves(name, value, energy_j):
            self.best, self.best_epoch, self._best_energy_j, self._waited = value, epoch, energy_j, 0
            return
        self._waited += 1
        if self._waited >= self.patience:
            self.stopped_epoch, trainer.should_stop = epoch, True
            enough = "improved" if self.min_eag is None else f"gained {text.number(self.min_eag)} points per Wh"
            trainer.say(f"Stopping early: {name} has not {enough} since epoch {self.best_epoch or 1}.")

    def _improves(self, name: str, value: float, energy_j: float) -> bool:
        if self.best is None:
            return True
        lower_is_better = self.mode == "min" if self.mode else is_loss(name)
        sign = -1 if lower_is_better else 1
        if not sign * value > sign * self.best + self.min_delta:
            return False
        if self.min_eag is None:
            return True
        if is_loss(name):
            warn_once("min_eag", f"min_eag is ignored, because {name} has no percentage points.")
            return True
        scale = sign * (scale_of(name, [self.best, value]) or 1.0)
        eag = energy_accuracy_gradient([self.best / scale, value / scale], [self._best_energy_j, energy_j])[-1]
        return eag is None or eag >= self.min_eag
