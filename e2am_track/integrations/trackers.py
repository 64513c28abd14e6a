"""Ties our runs to the user's tracker runs."""

from collections.abc import Callable, Sequence
from typing import Any

from e2am_track.backends.registry import active_tracker_runs, notifiers_from_environment, watch_trackers
from e2am_track.config import Settings
from e2am_track.patches import SharedPatches
from e2am_track.run import active, family
from e2am_track.run.run import Origin, Run, publisher_of
from e2am_track.run.sink import Sink
from e2am_track.safety import guarded

_SET_UP_S = 60.0  # a tracker run that starts this soon, before any step, is for the same training


class _Listener:
    def __init__(self) -> None:
        self.start_run: Callable[[Sink, str | None], object] | None = None  # set while autolog is on
        self.open_to_trackers: set[Run] = set()

    def started(self, sink: Sink, name: str | None) -> None:
        run = active.enclosing_run()
        if sink.target is None or publisher_of(sink.target) or (run and run.ranks.is_follower):
            return
        if run is not None and self._is_same_training(run, sink):
            join(run, sink)
        elif self.start_run is not None:
            self.start_run(sink, name)

    def ending(self, target: str, status: str | None = None, error: BaseException | None = None) -> None:
        if (run := publisher_of(target)) is None:
            return
        if run.origin is Origin.TRACKER and all(sink.target in (None, target) for sink in run.outbox.open_sinks):
            run.finish(status, error)
        else:
            run.release(target, status, error)

    def logged(self, target: str, metrics: dict[str, Any], step: int | None) -> None:
        if (run := publisher_of(target)) is not None:
            run.observe(metrics, step)

    def configured(self, target: str, params: dict[str, Any]) -> None:
        if (run := publisher_of(target)) is not None:
            run.log_params(params)

    def _is_same_training(self, run: Run, sink: Sink) -> bool:
        if run not in self.open_to_trackers or any(other.name == sink.name for other in run.outbox.sinks):
            return False
        if run.origin is Origin.BLOCK and self.start_run is not None:
            return False  # under autolog it gets a run of its own, as each trial inside a block around a sweep must
        return run.origin is Origin.FIT or (not run.tally.steps and run.recorder.age_s < _SET_UP_S)


listener = _Listener()
watchers = SharedPatches(lambda patches: watch_trackers(patches, listener))


def start_run(settings: Settings, sinks: Sequence[Sink], join_trackers: bool, origin: Origin, **options: Any) -> Run:
    """A run that publishes to `sinks`, to the environment's notifiers and, if asked, to the user's tracker runs."""
    if active.enclosing_run() is None and family.find_ancestor() is None:  # or each trial of a sweep would notify
        sinks = [*sinks, *notifiers_from_environment(besides=sinks)]
    bound = [sink.bind() for sink in sinks]
    if join_trackers:
        bound += [sink for sink, _ in active_tracker_runs()]
    by_target = {sink.target or id(sink): sink for sink in reversed(bound)}
    run = Run(settings, list(by_target.values())[::-1], origin, **options)
    watchers.hold(run)
    if join_trackers:
        listener.open_to_trackers.add(run)
    run.at_end += [lambda: listener.open_to_trackers.discard(run), lambda: watchers.release(run)]
    return run


def join(run: Run, sink: Sink) -> None:
    """Add a bound sink to a run that has begun, unless its tracker run is being published to already."""
    with guarded(f"joining the {sink.name} run"):
        if not run.ranks.is_follower and (sink.target is None or publisher_of(sink.target) is None):
            run.outbox.add(sink)
            active.finish_at_exit()
