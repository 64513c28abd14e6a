"""Notices the user's SummaryWriters, torch's and tensorboardX's, and the scalars that they are given."""

import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from e2am_track.backends.registry import Listener
from e2am_track.backends.tensorboard import writers
from e2am_track.backends.tensorboard.sink import TensorBoardSink, target_of
from e2am_track.backends.tensorboard.writers import Training, trainings
from e2am_track.patches import Patches
from e2am_track.run.sink import Sink
from e2am_track.safety import guarded, warn_once

_thread = threading.local()
# Each writer's training, and what its tags are prefixed with. None for a writer that is no training's.
_seen: "WeakKeyDictionary[Any, tuple[Training, str] | None]" = WeakKeyDictionary()


def active() -> list[tuple[Sink, str | None]]:
    return [_sink_and_name(training)] if (training := writers.current()) else []


def install(module: ModuleType, patches: Patches, listener: Listener) -> None:
    def after(method: str, react: Callable[..., None]) -> None:
        def call(original: Callable[..., Any], writer: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(_thread, "is_busy", False):  # `add_hparams` opens a writer of its own
                return original(writer, *args, **kwargs)
            _thread.is_busy = True
            try:
                result = original(writer, *args, **kwargs)
                with guarded("following the SummaryWriter"):
                    react(writer, *args, **kwargs)
            finally:
                _thread.is_busy = False
            return result

        patches.wrap(module.SummaryWriter, method, call)

    def made(writer: Any, *args: Any, **kwargs: Any) -> None:
        if _is_made_by_tune():
            _seen[writer] = None
        else:
            _open(writer, listener, is_new=True)

    def scalar(writer: Any, tag: str, scalar_value: Any, global_step: Any = None, *args: Any, **kwargs: Any) -> None:
        _log(writer, listener, {tag: scalar_value}, global_step)

    def scalars(writer: Any, main_tag: str, tag_scalar_dict: Any, global_step: Any = None, *a: Any, **k: Any) -> None:
        _log(writer, listener, {main_tag: tag_scalar_dict}, global_step)

    def hparams(writer: Any, hparam_dict: Any, metric_dict: Any, *args: Any, **kwargs: Any) -> None:
        if (folder := _folder(writer)) and (training := _training_in(folder)):
            listener.configured(target_of(training.home), hparam_dict)
            listener.logged(target_of(training.home), metric_dict, None)
            training.has_scalars = True

    def closed(writer: Any) -> None:
        folder, known = _folder(writer), _seen.pop(writer, None)
        if folder and (training := known[0] if known else _training_in(folder)):
            training.open_writers -= {id(writer)} if id(writer) in training.open_writers else {folder}
            if not training.open_writers and training in trainings:
                trainings.remove(training)
                # In a `with`, `except` or `finally` block, the exception that is ending the training is still in hand.
                listener.ending(target_of(training.home), None, sys.exc_info()[1])

    if not trainings and (found := writers.found_open()):
        trainings.append(found)
    patches.on_undo(trainings.clear)
    patches.on_undo(_seen.clear)
    after("__init__", made)
    after("add_scalar", scalar)
    after("add_scalars", scalars)
    after("add_hparams", hparams)
    after("close", closed)


def _open(writer: Any, listener: Listener, is_new: bool) -> None:
    """A writer that is not new was made unseen, or is being used again after `close`."""
    if (folder := _folder(writer)) is None:
        _seen[writer] = None
        return
    own = [each for each in trainings if each.thread_id == threading.get_ident() and each.replaced_by is None]
    training = _training_in(folder) or next((each for each in reversed(own) if each.takes(folder)), None)
    if training is None and own and not is_new:
        training = own[-1]
    if training is None:
        training = _begin(folder, own, listener)
    training.folders.add(folder)
    if is_new or folder not in training.open_writers:
        training.open_writers.add(id(writer))
    split = writers.split_of(folder)
    _seen[writer] = training, f"{split}/" if split and (training.home != folder or len(training.folders) > 1) else ""


def _begin(folder: str, open_before: list[Training], listener: Listener) -> Training:
    training = writers.new_training(folder)
    for other in reversed(open_before):  # sweeps seldom close their writers
        if other.has_scalars and not writers.is_inside(folder, other.home):
            listener.abandoned(target_of(other.home))
            if not listener.is_followed(target_of(other.home)):
                other.replaced_by = training
    listener.started(*_sink_and_name(training))
    if not listener.is_followed(target_of(training.home)):
        for other in reversed(open_before):
            if listener.is_followed(target_of(other.home)):
                return other  # one block around both
    trainings.append(training)
    return training


def _log(writer: Any, listener: Listener, metrics: dict[str, Any], step: Any) -> None:
    if writer not in _seen:
        _open(writer, listener, is_new=False)
    if (known := _seen[writer]) is None:
        return
    training, prefix = known
    if prefix:
        metrics = {f"{prefix}{tag}": value for tag, value in metrics.items()}
    is_followed = listener.logged(target_of(training.home), metrics, step)
    if not is_followed and (training.was_followed or training.replaced_by):
        _revive(training, listener)
        is_followed = listener.logged(target_of(training.home), metrics, step)
    training.has_scalars, training.was_followed = True, is_followed


def _revive(training: Training, listener: Listener) -> None:
    """It was taken for ended, but goes on. A writer that had seemed to replace it is then one of its own."""
    other, training.replaced_by = training.replaced_by, None
    if other in trainings:
        trainings.remove(other)
        listener.abandoned(target_of(other.home))
        training.folders |= other.folders
        training.open_writers |= other.open_writers
        _seen.update({writer: (training, known[1]) for writer, known in _seen.items() if known and known[0] is other})
    listener.started(*_sink_and_name(training))


def _training_in(folder: str) -> Training | None:
    return next((each for each in reversed(trainings) if folder in each.folders), None)


def _sink_and_name(training: Training) -> tuple[Sink, str]:
    return TensorBoardSink(run_dir=training.home).bind(), os.path.basename(training.home)


def _folder(writer: Any) -> str | None:
    folder = os.fspath(writer.logdir if hasattr(writer, "logdir") else writer.log_dir)
    if "://" in folder:
        warn_once("remote events", "TensorBoard logs in a bucket get no energy curves; the run folder has them.")
        return None
    return os.path.abspath(folder) if getattr(writer, "_write_to_disk", True) else None


def _is_made_by_tune() -> bool:
    """Ray Tune's driver keeps a writer for each trial, while the trials run in other processes."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("e2am_track."):
        frame = frame.f_back
    return bool(frame) and frame.f_globals.get("__name__", "").startswith("ray.")
