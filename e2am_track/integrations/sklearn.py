"""scikit-learn under autolog. Most fits are over in a moment, so a run is made only for one that has lasted."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from e2am_track.integrations import trackers
from e2am_track.integrations.fits import run_to_add_to
from e2am_track.patches import Patches, after_fork
from e2am_track.profiler.estimator_calls import FITS, intercept
from e2am_track.run import active
from e2am_track.run.run import Origin, Run
from e2am_track.safety import guarded
from e2am_track.sampler.reading import Sample

if TYPE_CHECKING:
    from e2am_track.integrations.autolog import Session

_WORTH_A_RUN_S = 0.1
_SAMPLE_LASTS_S = 0.01  # in a burst of tiny fits, reading the sensors for each would cost more than the fit
_following = guarded("following scikit-learn")


class _Call:
    """An outermost call of an estimator."""

    def __init__(self, estimator: Any, method: str, X: Any) -> None:
        self.estimator, self.method, self.X = estimator, method, X
        self.thread_id, self.due_at = threading.get_ident(), time.monotonic() + _WORTH_A_RUN_S
        self.run: Run | None = None  # its own
        self.is_counted = False

    def count_in(self, run: Run | None) -> None:
        """Beside other work, a scaler's rows and a probe's inside a network's training are not the run's samples."""
        estimator = self.estimator
        if run is None or self.is_counted:
            return
        self.is_counted = True
        is_model = hasattr(estimator, "predict") or hasattr(estimator, "fit_predict") or _is_search(estimator)
        if run is not self.run and (not is_model or run.tally.steps or run.tally.subject):
            return
        run.tally.count_estimator(estimator, self.method, self.X)
        if self.method == "fit" and hasattr(estimator, "best_score_"):
            run.log_params(estimator.best_params_)
            run.observe({f"cv_{_score_name(estimator)}": estimator.best_score_})

    def count_in_ending_run(self) -> None:
        """MLflow's own autolog starts and ends a tracker run within the fit, and one inside that for each candidate."""
        run = run_to_add_to()
        if run is not None and (run.parent is None or run is self.run) and _is_fitted(self.estimator):
            self.count_in(run)


class _Waiting:
    """The fits that have no run yet, and one timer for them all."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self.forget()

    def forget(self) -> None:
        self._lock = threading.RLock()
        self._calls: dict[_Call, Sample] = {}  # with the sample that each began at
        self._sample: Sample | None = None
        self._timer: threading.Timer | None = None

    def add(self, call: _Call) -> None:
        with self._lock:
            if self._sample is None or time.monotonic() - self._sample.at > _SAMPLE_LASTS_S:
                self._sample = active.sampler().sample(exact=False)
            self._calls[call] = self._sample
            if self._timer is None:
                self._set_timer()

    def remove(self, call: _Call) -> None:
        """The timer comes late to a fit that never lets go of the interpreter."""
        with self._lock:
            if call in self._calls and time.monotonic() >= call.due_at:
                self._start_run(call)
            self._calls.pop(call, None)

    def cancel(self) -> None:
        if (timer := self._timer) is not None:
            timer.cancel()

    def _set_timer(self) -> None:
        self._timer = threading.Timer(min(call.due_at for call in self._calls) - time.monotonic(), self._wake)
        self._timer.daemon = True
        self._timer.start()

    def _wake(self) -> None:
        with self._lock, _following:
            self._timer = None
            for call in [call for call in self._calls if time.monotonic() >= call.due_at]:
                self._start_run(call)
            if self._calls:
                self._set_timer()

    def _start_run(self, call: _Call) -> None:
        session, since = self._session, self._calls.pop(call)
        meanwhile = active.process.by_thread.get(call.thread_id)
        if not call.is_counted and (meanwhile is None or meanwhile.origin is Origin.LOOP):
            name = session.settings.run_name or type(call.estimator).__name__
            call.run = session.start_run(Origin.FIT, name, since=since, thread_id=call.thread_id)


def install(module: ModuleType, patches: Patches, session: "Session") -> None:
    waiting = _Waiting(session)
    after_fork(waiting.forget)
    patches.on_undo(waiting.cancel)
    intercept(patches, partial(_around, waiting))


@contextmanager
def _around(waiting: _Waiting, estimator: Any, method: str, X: Any) -> Iterator[None]:
    call, fitting, enclosing = _Call(estimator, method, X), trackers.listener.fitting, run_to_add_to()
    if enclosing is None and method in FITS:
        fitting.before_ending = call.count_in_ending_run
        with _following:
            waiting.add(call)
    try:
        yield
    except BaseException as error:
        _end(waiting, call, error)
        raise
    _end(waiting, call, None)


def _end(waiting: _Waiting, call: _Call, error: BaseException | None) -> None:
    trackers.listener.fitting.before_ending = None
    with _following:
        waiting.remove(call)
        if call.run is not None:
            params = call.estimator.get_params(deep=False)
            call.run.log_params({name: value for name, value in params.items() if isinstance(value, str | int | float)})
        if error is None:
            call.count_in(call.run or run_to_add_to())
    if call.run is not None:
        call.run.finish(error=error)


def _is_search(estimator: Any) -> bool:
    return hasattr(estimator, "refit") and hasattr(estimator, "scoring")


def _is_fitted(estimator: Any) -> bool:
    last = estimator.steps[-1][1] if hasattr(estimator, "steps") else estimator
    return any(name.endswith("_") and not name.startswith("_") for name in getattr(last, "__dict__", ()))


def _score_name(search: Any) -> str:
    from sklearn.base import is_classifier, is_regressor

    for named in (search.refit if getattr(search, "multimetric_", False) else None, search.scoring):
        if isinstance(named, str):
            return named
    by_default = "accuracy" if is_classifier(search) else "r2" if is_regressor(search) else "objective"
    return by_default if search.scoring is None else "objective"
