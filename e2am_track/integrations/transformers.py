"""The Trainer of Hugging Face transformers. Its callbacks hear of no exception, so we wrap `train` itself."""

import weakref
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from transformers.trainer_callback import TrainerCallback

from e2am_track.integrations.fits import CallbackSettings, Fit
from e2am_track.patches import Patches, SharedPatches
from e2am_track.safety import guarded

if TYPE_CHECKING:
    from e2am_track.integrations.autolog import Session

_PARAMS = (
    "learning_rate", "num_train_epochs", "per_device_train_batch_size", "gradient_accumulation_steps", "weight_decay",
    "seed",
)  # fmt: skip
_following = guarded("following transformers")
_sessions: list["Session"] = []  # autolog's, while it is on


class E2AMCallback(CallbackSettings, TrainerCallback):
    """Measures each `train()` as a run, and publishes it where `report_to` says. Takes `monitor`'s arguments."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "E2AMCallback":
        """Not `__init__`, which a copy that is sent to another process skips."""
        callback, token = super().__new__(cls), object()
        _train_hook.hold(token)
        weakref.finalize(callback, _train_hook.release, token)
        return callback


class _Events(TrainerCallback):
    """Goes first among the callbacks, so that it has finished before they end their tracker runs."""

    def __init__(self, fit: Fit) -> None:
        self._fit, self._has_begun = fit, False

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        with _following:
            if not self._has_begun:
                self._has_begun = True
                self._fit.join_trackers()
                params = {name: getattr(args, name) for name in _PARAMS}
                self._fit.describe(kwargs["model"], kwargs["optimizer"], params, state.max_steps - state.global_step)
            self._fit.begin_epoch(int((state.epoch or 0) + 1e-9) + 1)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._fit.should_stop():
            control.should_training_stop = True
            control.should_save |= args.save_strategy == "steps"  # as it would at the last step

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._fit.enter_phase(None)  # the epoch stays open for its evaluation, which comes next

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._fit.end_epoch()

    def evaluate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = self._fit.phase_name
        if before == "validation":  # it calls itself for each of several datasets
            return original(*args, **kwargs)
        self._fit.enter_phase("validation")
        try:
            return original(*args, **kwargs)
        finally:
            self._fit.enter_phase(before)

    def log(self, original: Callable[..., Any], args: Any, state: Any, control: Any, logs: dict[str, Any]) -> Any:
        metrics = {name: value for name, value in logs.items() if name != "epoch"}
        return self._fit.relay(metrics, state.global_step, partial(original, args, state, control, logs))


def install(module: ModuleType, patches: Patches, session: "Session") -> None:
    _sessions.append(session)
    _train_hook.hold(session)
    patches.on_undo(_sessions.clear)
    patches.on_undo(lambda: _train_hook.release(session))


def _train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    fit = None
    with _following:
        if (fit := _start_fit(trainer)) is not None:
            events, handler = _Events(fit), trainer.callback_handler
            handler.callbacks.insert(0, events)
            fit.patches.on_undo(lambda: handler.pop_callback(events))
            fit.patches.wrap(trainer, "evaluate", events.evaluate)
            fit.patches.wrap(handler, "on_log", events.log)
    error = None
    try:
        return original(trainer, *args, **kwargs)
    except BaseException as raised:
        error = raised
        raise
    finally:
        with _following:
            if fit is not None:
                fit.close(error=error)
        del error  # its traceback holds this frame, and through it the batch


def _start_fit(trainer: Any) -> Fit | None:
    args = trainer.args
    name = args.run_name if args.run_name not in (None, args.output_dir) else type(trainer.model).__name__
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, E2AMCallback):
            return callback._start_fit(name)
    return Fit.under_autolog(_sessions[-1], name) if _sessions else None


_train_hook = SharedPatches(
    lambda patches: patches.wrap(import_module("transformers.trainer").Trainer, "train", _train)
)
