"""Lightning, under either of its package names. This module imports neither."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from e2am_track.backends.mlflow.sink import MLflowSink
from e2am_track.backends.tensorboard.sink import TensorBoardSink
from e2am_track.integrations.fits import CallbackSettings, Fit, run_to_add_to
from e2am_track.patches import Patches
from e2am_track.run.launch import find_launch
from e2am_track.run.sink import Sink
from e2am_track.safety import guarded

if TYPE_CHECKING:
    from e2am_track.integrations.autolog import Session

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_following = guarded("following Lightning")


class LightningCallback(CallbackSettings):
    """Measures each `fit` as a run, and publishes it to the Trainer's loggers. Takes the arguments of `monitor`."""

    _fit: Fit | None = None
    # Lightning times every hook that it can call, and these come with every batch.
    on_train_batch_start = on_before_backward = on_after_backward = None
    on_before_optimizer_step = on_before_zero_grad = on_validation_batch_start = on_validation_batch_end = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Each package accepts only subclasses of its own Callback."""
        loaded = [name for name in _PACKAGES if name in sys.modules]
        if not (names := loaded or [name for name in _PACKAGES if find_spec(name.partition(".")[0])]):
            raise ImportError("LightningCallback needs Lightning. Install it with: pip install lightning")
        bases: list[Any] = [cls, *(import_module(name).Callback for name in names)]
        return object.__new__(_with_bases(*bases))

    def __reduce__(self) -> tuple[Any, ...]:
        """For strategies that spawn. The class that `__new__` made cannot be imported, and a run stays here."""
        return LightningCallback.__new__, (type(self).__bases__[0],), vars(self) | {"_fit": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        with _following:
            if _leader(trainer) is not self:
                return
            sinks = list(_logger_sinks(trainer))
            fit = self._open(trainer, sinks)
            fit.join_trackers(sinks)
            fit.patches.wrap(trainer._logger_connector, "log_metrics", partial(_relay, fit, trainer))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        with _following:
            if fit := self._fit:
                optimizers, planned = trainer.optimizers, trainer.estimated_stepping_batches
                planned *= 1 if planned == trainer.max_steps else len(optimizers)
                fit.describe(pl_module, next(iter(optimizers), None), pl_module.hparams, planned - trainer.global_step)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.begin_epoch(trainer.current_epoch + 1)

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if (fit := self._fit) and fit.should_stop():
            with _following:
                if not trainer.fit_loop._should_accumulate():
                    _stop(trainer, fit.patches)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.enter_phase("sanity check" if trainer.sanity_checking else "validation")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            is_over = trainer.sanity_checking or trainer.is_last_batch or trainer.should_stop
            self._fit.enter_phase(None if is_over else "train")

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.end_epoch()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._close(trainer, None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(trainer, exception)

    def _open(self, trainer: Any, sinks: list[Sink]) -> Fit:
        if self._fit is None:
            announced = Patches()
            # Lightning sets this neither in the processes that it spawns nor again for a second fit.
            if trainer.world_size > 1 and find_launch() is None and "WORLD_SIZE" not in os.environ:
                os.environ["WORLD_SIZE"] = str(trainer.world_size)
                announced.on_undo(lambda: os.environ.pop("WORLD_SIZE", None))
            self._fit = self._start_fit(type(trainer.lightning_module).__name__, sinks)
            self._fit.patches.on_undo(announced.undo)
        return self._fit

    def _close(self, trainer: Any, error: BaseException | None) -> None:
        fit, self._fit = self._fit, None
        with _following:
            if fit is not None:  # on SIGTERM Lightning exits as if all were well
                fit.close("interrupted" if error and trainer.received_sigterm else None, error)


class _Autologged(LightningCallback):
    def __init__(self, session: "Session") -> None:
        self._session = session

    def _start_fit(self, name: str, trackers_of_framework: Any = ()) -> Fit:
        return Fit.under_autolog(self._session, name)


def install(package: ModuleType, patches: Patches, session: "Session") -> None:
    def fit(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        added = None
        with _following:
            if _leader(trainer) is None:
                added = _for_spawned_processes(session) if _spawns(trainer) else _Autologged(session)
                trainer.callbacks.insert(0, added)
        try:
            return original(trainer, *args, **kwargs)
        finally:
            if added is not None:
                added._close(trainer, sys.exc_info()[1])
                trainer.callbacks = [callback for callback in trainer.callbacks if callback is not added]

    def fit_in_this_process(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with _following:  # before any hook, because the loggers start their runs first
            if (callback := _leader(trainer)) is not None:
                callback._open(trainer, [])
        return original(trainer, *args, **kwargs)

    patches.wrap(package.Trainer, "fit", fit)
    patches.wrap(package.Trainer, "_fit_impl", fit_in_this_process)


@cache
def _with_bases(ours: type, *theirs: type) -> type:
    return type(ours.__name__, (ours, *theirs), {"__module__": ours.__module__, "__qualname__": ours.__qualname__})


def _leader(trainer: Any) -> LightningCallback | None:
    """The one callback that follows a fit, however many there are."""
    ours = [callback for callback in trainer.callbacks if isinstance(callback, LightningCallback)]
    return min(ours, key=lambda callback: isinstance(callback, _Autologged), default=None)


def _spawns(trainer: Any) -> bool:
    return hasattr(trainer.strategy.launcher, "_start_method")


def _for_spawned_processes(session: "Session") -> LightningCallback:
    """Autolog is not on there, so its settings travel in a callback. A run that is open here does the publishing."""
    is_outermost = run_to_add_to() is None
    callback = LightningCallback(sinks=session.sinks if is_outermost else (), **vars(session.settings))
    callback._joins_trackers = is_outermost
    return callback


def _logger_sinks(trainer: Any) -> Iterator[Sink]:
    """A W&B run needs none, being found wherever it was started."""
    for logger in trainer.loggers if trainer.is_global_zero else ():
        kinds = {kind.__name__ for kind in type(logger).__mro__}
        if "MLFlowLogger" in kinds:
            yield MLflowSink(logger._tracking_uri, run_id=logger.run_id)
        elif "TensorBoardLogger" in kinds and "://" not in logger.log_dir:
            yield TensorBoardSink(run_dir=logger.log_dir)


def _relay(fit: Fit, trainer: Any, original: Callable[..., Any], metrics: Mapping[str, Any], step: Any = None) -> Any:
    own = {name: value for name, value in metrics.items() if name not in ("step", "epoch")}
    return fit.relay(own, None, partial(original, metrics, step))


def _stop(trainer: Any, patches: Patches) -> None:
    """A budget outranks `min_epochs` and `min_steps`."""
    trainer.should_stop = True
    for loop, name in ((trainer.fit_loop, "min_epochs"), (trainer.fit_loop.epoch_loop, "min_steps")):
        patches.on_undo(partial(setattr, loop, name, getattr(loop, name)))
        setattr(loop, name, None)
