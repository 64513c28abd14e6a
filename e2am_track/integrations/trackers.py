"""Ties our runs to the user's tracker runs."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from e2am_track.backends.registry import active_tracker_runs, notifiers_from_environment, watch_trackers
from e2am_track.config import Settings
from e2am_track.patches import SharedPatches
from e2am_track.run import active
from e2am_track.run.ancestry import ancestors_notes
from e2am_track.run.run import Origin, Run, publisher_of
from e2am_track.run.sink import Sink
from e2am_track.safety import guarded

_SET_UP_S = 60.0  # a tracker run that starts this soon, before any step, is for the same training
# Writers are made late, closed early or never, and their folder can be added to at any time. So where anything else
# says when a training begins and ends, a writer goes along with that.
_WRITER = "tensorboard"


class _Fitting(threading.local):
    """What an adapter asks of the listener while its framework fits on this thread."""

    adopter: Run | None = None  # a callback's run, which takes the framework's tracker runs even under autolog
    is_relaying = False  # the adapter records these metrics itself, once for all trackers
    before_ending: Callable[[], None] | None = None  # its last chance to add to a tracker run's totals


class _Listener:
    def __init__(self) -> None:
        self.fitting = _Fitting()
        self.start_run: Callable[[Sink, str | None, bool], object] | None = None  # set while autolog is on
        self.open_to_trackers: set[Run] = set()
        self.closed_writers: dict[Run, set[str]] = {}  # the targets of those that a run still publishes to
        # A writer that was open before a run may be left over from the trial before. It is joined once it is used, or
        # at the end if no other has turned up.
        self.unproven_writers: dict[str, tuple[Run, Sink]] = {}  # by target

    def started(self, sink: Sink, name: str | None, beside: bool = False) -> None:
        run = active.enclosing_run()
        self.prove(sink.target)
        if run is not None and sink.name == _WRITER:
            for target in self.closed_writers.pop(run, set()) - {sink.target}:
                run.release(target)
        if sink.target is None or publisher_of(sink.target) or (run and run.ranks.is_follower):
            return
        if run is not None and self._is_same_training(run, sink):
            join(run, sink)
        elif self.start_run is not None:
            self.start_run(sink, name, beside)

    def is_followed(self, target: str) -> bool:
        return publisher_of(target) is not None

    def abandoned(self, target: str) -> None:
        if (run := publisher_of(target)) is not None and self._ends_with(run, target):
            self.ending(target)

    def ending(self, target: str, status: str | None = None, error: BaseException | None = None) -> None:
        if (run := publisher_of(target)) is None:
            return
        if self.fitting.before_ending is not None:
            self.fitting.before_ending()
        sinks = [sink for sink in run.outbox.open_sinks if sink.target == target]
        _take_params(run, sinks)
        if self._ends_with(run, target):
            for inner in reversed(active.process.runs):
                if inner.parent is run and inner.origin is Origin.TRACKER and self._joined(inner) == {_WRITER}:
                    inner.finish(status, error)
            run.finish(status, error)
        elif any(sink.name == _WRITER for sink in sinks):
            self.closed_writers.setdefault(run, set()).add(target)
        else:
            run.release(target, status, error)

    def logged(self, target: str, metrics: dict[str, Any], step: int | None) -> bool:
        if self.unproven_writers:
            self.prove(target)
        if (run := publisher_of(target)) is not None and not self.fitting.is_relaying:
            run.observe(metrics, step)
        return run is not None

    def configured(self, target: str, params: dict[str, Any]) -> None:
        self.prove(target)
        if (run := publisher_of(target)) is not None:
            run.log_params(params)

    def prove(self, target: str | None) -> None:
        if (unproven := self.unproven_writers.pop(target or "", None)) is not None:
            join(*unproven)

    def forget(self, run: Run) -> None:
        """As it ends, while its sinks are still open."""
        for target, (owner, sink) in list(self.unproven_writers.items()):
            if owner is run:
                self.unproven_writers.pop(target, None)
                if not _has(run, _WRITER):
                    run.outbox.add(sink)
        self.open_to_trackers.discard(run)
        self.closed_writers.pop(run, None)

    def _is_same_training(self, run: Run, sink: Sink) -> bool:
        if run not in self.open_to_trackers or _has(run, sink.name):
            return False
        if run is self.fitting.adopter:
            return True
        if run.origin is Origin.BLOCK and self.start_run is not None:
            return False  # under autolog it gets a run of its own, as each trial inside a block around a sweep must
        if run.origin is Origin.FIT or sink.name == _WRITER:
            return True
        return not run.tally.steps and run.recorder.age_s < _SET_UP_S

    def _joined(self, run: Run, besides: str | None = None) -> set[str]:
        """The names of the trackers in which it has joined a run that is still open."""
        ignored = {None, besides, *self.closed_writers.get(run, ())}
        return {sink.name for sink in run.outbox.open_sinks if sink.target not in ignored}

    def _ends_with(self, run: Run, target: str) -> bool:
        if run.origin is not Origin.TRACKER:
            return False
        others = self._joined(run, besides=target)
        return not others or (others == {_WRITER} and run.outbox.sinks[0].name != _WRITER)


listener = _Listener()
watchers = SharedPatches(lambda patches: watch_trackers(patches, listener))


def start_run(settings: Settings, sinks: Sequence[Sink], join_trackers: bool, origin: Origin, **options: Any) -> Run:
    """A run that publishes to `sinks`, to the environment's notifiers and, if asked, to the user's tracker runs."""
    # A sweep's workers cannot tell each other what they have posted, so only the process at its top notifies.
    if (notifiers := notifiers_from_environment(besides=sinks)) and not ancestors_notes():
        sinks = [*sinks, *notifiers]
    bound = [sink.bind() for sink in sinks]
    found = [sink for sink, _ in active_tracker_runs()] if join_trackers else []
    for sink in (*bound, *found):
        listener.prove(sink.target)  # or this run and the one around it would both add to that writer's total
    unproven = {s.target: s for s in found if s.name == _WRITER and s.target and not publisher_of(s.target)}
    bound += [sink for sink in found if sink.target not in unproven]
    by_target = {sink.target or id(sink): sink for sink in reversed(bound)}
    run = Run(settings, list(by_target.values())[::-1], origin, **options)
    with run.ended_if_interrupted():
        run.at_end += [lambda: listener.forget(run), lambda: watchers.release(run)]
        _take_params(run, bound)
        listener.unproven_writers |= {key: (run, sink) for key, sink in unproven.items() if key not in by_target}
        watchers.hold(run)
        if join_trackers:
            listener.open_to_trackers.add(run)
    return run


def join(run: Run, sink: Sink) -> None:
    """Add a bound sink to a run that has begun, unless its tracker run is being published to already."""
    with guarded(f"joining the {sink.name} run"):
        listener.prove(sink.target)
        if not run.ranks.is_follower and (sink.target is None or publisher_of(sink.target) is None):
            run.outbox.add(sink)
            _take_params(run, [sink])
            active.finish_at_exit()


def _has(run: Run, sink_name: str) -> bool:
    return any(sink.name == sink_name for sink in run.outbox.sinks)


def _take_params(run: Run, sinks: Sequence[Sink]) -> None:
    for sink in sinks:
        with guarded(f"reading the {sink.name} run's parameters"):
            if params := sink.params():
                run.log_params(params)
