"""`e2am.autolog`."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

from e2am_track.backends.registry import active_tracker_runs, make_sinks, notifiers_from_environment
from e2am_track.config import Settings, load_settings
from e2am_track.integrations import trackers
from e2am_track.patches import Patches, after_fork
from e2am_track.profiler.tally import Tally
from e2am_track.run import active
from e2am_track.run.ancestry import ancestors_notes
from e2am_track.run.launch import find_launch
from e2am_track.run.run import Origin, Run
from e2am_track.run.sink import Sink
from e2am_track.safety import guarded

# A framework's module, and our adapter for it, which has `install(module, patches, session)`.
_ADAPTERS = {
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
    "transformers.trainer": "transformers",
    "sklearn.base": "sklearn",
}


class Session:
    """Autolog while it is on."""

    def __init__(self, settings: Settings, sinks: list[Sink]) -> None:
        self.settings, self.sinks = settings, sinks
        self.patches = Patches()

    def start_run(self, origin: Origin, name: str | None = None, sinks: Sequence[Sink] = (), **options: Any) -> Run:
        settings = replace(self.settings, run_name=name or self.settings.run_name)
        if settings.project == Settings.project and sinks and sinks[0].project:
            settings = replace(settings, project=sinks[0].project)
        # A loop or a rank goes without tracker runs, and a trial must not publish to its sweep's.
        run = trackers.start_run(settings, [*sinks, *self.sinks], origin is Origin.FIT, origin, **options)
        if origin is Origin.TRACKER:
            trackers.listener.open_to_trackers.add(run)
        return run

    def install(self) -> None:
        patches = self.patches
        for shared in (active.profiler_hooks, trackers.watchers):
            shared.hold(self)
            patches.on_undo(lambda shared=shared: shared.release(self))  # type: ignore[misc]
        trackers.listener.start_run = lambda sink, name, beside: self.start_run(
            Origin.TRACKER, name, [sink], beside=beside
        )
        self.stand_by()
        for module_name, adapter in _ADAPTERS.items():
            patches.after_import(module_name, lambda module, adapter=adapter: self._adapt(adapter, module))  # type: ignore[misc]
        if shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
            shell.events.register("post_run_cell", self._after_cell)
            patches.on_undo(lambda: shell.events.unregister("post_run_cell", self._after_cell))

    def uninstall(self) -> None:
        trackers.listener.start_run = active.process.standby = None
        for run in reversed(active.process.runs):
            if run.origin not in (Origin.BLOCK, Origin.COMMAND):
                run.finish()
        self.patches.undo()

    def join_what_is_running(self) -> None:
        if self.settings.distributed and (launch := find_launch()) and not launch.is_first:
            if not active.process.runs:
                self.start_run(Origin.RANK)
            return
        for sink, name in active_tracker_runs():
            with guarded(f"joining the {sink.name} run"):
                trackers.listener.started(sink, name)

    def stand_by(self) -> None:
        """Count the work done outside any run, so that a loop's first step finds its forward and backward pass."""
        active.process.standby = tally = Tally(self.settings.log_flops)
        tally.on_step = self._start_loop

    def _start_loop(self) -> None:
        tally = active.process.standby
        self.stand_by()
        with guarded("starting a run"):
            if tally is not None:
                tally.on_step = None
                self.start_run(Origin.LOOP, tally=tally)

    def _after_cell(self, result: Any) -> None:
        for run in active.process.runs:
            if run.origin is Origin.LOOP:
                run.finish(error=result.error_in_exec)
        self.stand_by()  # what an earlier cell computed is no part of a later loop

    def _adapt(self, adapter: str, module: Any) -> None:
        import_module(f"{__package__}.{adapter}").install(module, self.patches, self)


_session: Session | None = None


def autolog(
    sinks: Iterable[Sink | str] = (),
    log_flops: bool | None = None,
    disable: bool = False,
    silent: bool | None = None,
    **settings: Any,
) -> None:
    """Put energy, carbon and compute into every MLflow, W&B and TensorBoard run from now on.

    With no tracker run, a framework's fit or a plain loop's first optimizer step starts a local one. `sinks` are
    published to besides. `log_flops` is on and `silent` off unless set. Calling it again changes the settings of later
    runs, and `disable=True` ends its runs and removes every hook. Bad settings raise here.
    """
    global _session
    if disable:
        if _session is not None:
            session, _session = _session, None
            session.uninstall()
        return
    resolved = load_settings(Settings, {"log_flops": log_flops, "silent": silent, **settings}, _ancestors_settings())
    made = make_sinks(sinks or ())
    notifiers_from_environment(besides=made)  # a bad webhook address is an error now
    if _session is None:
        _session = Session(resolved, made)
        _session.install()
    else:
        _session.settings, _session.sinks = resolved, made
        _session.stand_by()
    _session.join_what_is_running()


def inherited_settings() -> dict[str, Any]:
    """What a block started now falls back on: the site and project of the run around it, or else all of autolog's."""
    run = active.enclosing_run()
    if run is not None and run.origin not in (Origin.LOOP, Origin.RANK):
        return run.settings.site_and_project()
    return dict(vars(_session.settings)) if _session else _ancestors_settings()


def _ancestors_settings() -> dict[str, Any]:
    return next((note.settings for note in ancestors_notes()), {})


after_fork(lambda: _session.stand_by() if _session else None)
