"""What the Lightning and transformers adapters share: one fit, and the runs that its events go to."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from e2am_track.integrations import trackers
from e2am_track.integrations.monitor import monitor
from e2am_track.patches import Patches
from e2am_track.run import active
from e2am_track.run.run import Origin, Run
from e2am_track.run.sink import Sink
from e2am_track.safety import guarded

if TYPE_CHECKING:
    from e2am_track.integrations.autolog import Session


def run_to_add_to() -> Run | None:
    """The run that a fit under autolog is part of. A plain loop's is over once a fit begins."""
    run = active.enclosing_run()
    return None if run is None or run.origin is Origin.LOOP else run


class CallbackSettings:
    """The arguments of an explicit callback, which are those of `monitor`. Bad ones raise here."""

    def __init__(
        self,
        project: str | None = None,
        run_name: str | None = None,
        sinks: Iterable[Sink | str] | None = None,
        **settings: Any,
    ) -> None:
        checked = monitor(project, run_name, sinks=sinks, **settings)
        self._arguments = {"project": project, "run_name": run_name, **settings}
        self._sinks, self._joins_trackers = checked.sinks, checked.joins_trackers

    def _start_fit(self, name: str, trackers_of_framework: Sequence[Sink] = ()) -> "Fit":
        sinks = [*self._sinks, *(trackers_of_framework if self._joins_trackers else ())]
        measuring = monitor(sinks=sinks, **self._arguments)
        measuring.joins_trackers = self._joins_trackers
        return Fit(measuring.start(name), is_own=True, joins_trackers=self._joins_trackers)


class Fit:
    """Used on the training thread. What it hooks into goes in `patches`, which are undone when it closes."""

    def __init__(self, run: Run, is_own: bool, joins_trackers: bool = True) -> None:
        self.patches = Patches()
        self.is_open = True
        self._runs, self._is_own, self._joins_trackers = [run], is_own, joins_trackers
        self._epoch, self._phase, self._stopping = ExitStack(), ExitStack(), ExitStack()
        self.phase_name: str | None = None
        self._stopping.enter_context(run.stopping_gracefully())
        if is_own and joins_trackers:
            fitting, outer = trackers.listener.fitting, trackers.listener.fitting.adopter
            fitting.adopter = run
            self.patches.on_undo(lambda: setattr(fitting, "adopter", outer))

    @classmethod
    def under_autolog(cls, session: "Session", name: str) -> "Fit":
        run = run_to_add_to()
        return cls(run or session.start_run(Origin.FIT, session.settings.run_name or name), is_own=run is None)

    def join_trackers(self, sinks: Iterable[Sink] = ()) -> None:
        """Once the framework has started its tracker runs. `sinks` are for those that it may have had before."""
        # Under autolog a tracker run can get a run of its own, inside ours, which must hear of the training too.
        if (inner := run_to_add_to()) is not None and inner.origin is Origin.TRACKER and inner not in self._runs:
            self._runs.append(inner)
            self._stopping.enter_context(inner.stopping_gracefully())
        for sink in sinks if self._joins_trackers else ():
            trackers.join(self._runs[-1], sink.bind())

    def describe(self, model: Any, optimizer: Any, params: Mapping[str, Any], remaining_steps: float) -> None:
        self._runs[-1].tally.watch(model, optimizer)
        for run in self._runs:
            run.log_params(params)
            if 0 < remaining_steps < float("inf"):
                run.plan(int(remaining_steps))

    def begin_epoch(self, number: int) -> None:
        self.end_epoch()
        for run in self._runs:
            self._epoch.enter_context(run.epoch(number))
        self.enter_phase("train")

    def end_epoch(self) -> None:
        self.enter_phase(None)
        self._epoch.close()

    def enter_phase(self, name: str | None) -> None:
        """Ends the one before."""
        self._phase.close()
        self.phase_name = name
        for run in self._runs if name else ():
            self._phase.enter_context(run.phase(str(name)))

    def relay(self, metrics: Mapping[str, Any], step: int | None, send: Callable[[], Any]) -> Any:
        """Record metrics, and have `send` pass them to the framework's trackers without their being recorded again."""
        with guarded("recording the framework's metrics"):
            for run in self._runs:
                run.observe(metrics, step)
        fitting = trackers.listener.fitting
        was_relaying, fitting.is_relaying = fitting.is_relaying, True
        try:
            return send()
        finally:
            fitting.is_relaying = was_relaying

    def should_stop(self) -> bool:
        return self._runs[-1].should_stop()

    def close(self, status: str | None = None, error: BaseException | None = None) -> None:
        if self.is_open:
            self.is_open = False
            self.end_epoch()
            self._stopping.close()
            if self._is_own:
                self._runs[0].finish(status, error)
            self.patches.undo()
