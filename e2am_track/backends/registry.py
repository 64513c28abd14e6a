"""Sinks and tracker watchers by name. None is imported until it is needed."""

import os
import sys
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType
from typing import Any, Protocol

from e2am_track.patches import Patches
from e2am_track.run.sink import Sink
from e2am_track.safety import did_you_mean, guarded

ENTRY_POINTS = "e2am_track.sinks"
_BUILT_IN = {
    "mlflow": ("mlflow.sink", "MLflowSink"),
    "wandb": ("wandb.sink", "WandbSink"),
    "tensorboard": ("tensorboard.sink", "TensorBoardSink"),
    "slack": ("slack", "SlackSink"),
    "discord": ("discord", "DiscordSink"),
}
# The user's module, and the tracker whose `watch` module knows it.
_WATCHED = {
    "mlflow": "mlflow",
    "wandb": "wandb",
    "torch.utils.tensorboard.writer": "tensorboard",
    "tensorboardX.writer": "tensorboard",
}


class Listener(Protocol):
    """What a watcher tells of the user's tracker runs. `target` is `Sink.target`."""

    def started(self, sink: Sink, name: str | None, beside: bool = False) -> None:
        """`beside`: it is not part of the others that were started so and are still open."""

    def is_followed(self, target: str) -> bool:
        """Whether a run publishes to it."""

    def abandoned(self, target: str) -> None:
        """It was never ended, but another training seems to have taken its place."""

    def ending(self, target: str, status: str | None = None, error: BaseException | None = None) -> None: ...

    def logged(self, target: str, metrics: dict[str, Any], step: int | None) -> bool:
        """Whether a run took them."""

    def configured(self, target: str, params: dict[str, Any]) -> None: ...


def sink_class(name: str) -> type[Sink]:
    key = name.strip().lower()
    if key in _BUILT_IN:
        module, class_name = _BUILT_IN[key]
        return getattr(import_module(f"{__package__}.{module}"), class_name)
    from importlib.metadata import entry_points

    others = {entry.name.lower(): entry for entry in entry_points(group=ENTRY_POINTS)}
    if key not in others:
        raise ValueError(f"Unknown sink {name!r}.{did_you_mean(name, [*_BUILT_IN, *others])}")
    return others[key].load()


def make_sinks(sinks: Iterable[Sink | str] | Sink | str) -> list[Sink]:
    """From names or instances."""
    listed = [sinks] if isinstance(sinks, str | Sink) else list(sinks)
    for sink in listed:
        if not isinstance(sink, str | Sink):
            raise TypeError(
                f"A sink is a name such as 'mlflow' or an instance of e2am.Sink, not a {type(sink).__name__}."
            )
    return [sink_class(sink)() if isinstance(sink, str) else sink for sink in listed]


def notifiers_from_environment(besides: Iterable[Sink]) -> list[Sink]:
    given = {sink.name for sink in besides}
    wanted = (name for name in ("slack", "discord") if os.environ.get(f"E2AM_{name.upper()}_WEBHOOK", "").strip())
    return make_sinks(name for name in wanted if name not in given)


def watch_trackers(patches: Patches, listener: Listener) -> None:
    """Each tracker's `watch` module has `install(module, patches, listener)` and `active()`."""
    for module_name, tracker in _WATCHED.items():
        patches.after_import(module_name, lambda module, t=tracker: _watcher(t).install(module, patches, listener))  # type: ignore[misc]


def active_tracker_runs() -> list[tuple[Sink, str | None]]:
    """A bound sink for each of the calling thread's tracker runs, with that run's name."""
    found = []
    for tracker in dict.fromkeys(tracker for module, tracker in _WATCHED.items() if module in sys.modules):
        with guarded(f"looking for a {tracker} run"):
            found += _watcher(tracker).active()
    return found


def _watcher(tracker: str) -> ModuleType:
    return import_module(f"{__package__}.{tracker}.watch")
