"""Intercepts the outermost calls of scikit-learn estimators, without touching any estimator or its class."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import MethodType, ModuleType
from typing import Any

from e2am_track.patches import Patches

Around = Callable[[Any, str, Any], AbstractContextManager[Any]]
FITS = frozenset({"fit", "partial_fit", "fit_transform", "fit_predict"})
METHODS = FITS | {
    *("predict", "predict_proba", "predict_log_proba", "decision_function"),
    *("transform", "score", "score_samples", "kneighbors"),
}
_arounds: list[Around] = []
_calls: dict[threading.Thread, set[Any]] = {}  # the outermost calls in progress, and who has counted each


def intercept(patches: Patches, around: Around) -> None:
    """Run each outermost call inside `around(estimator, method, X)`, until `patches` is undone.

    `around` must guard its own failures. What an estimator calls, on its thread or in its pool, is not outermost.
    """

    def start(base: ModuleType) -> None:
        def stop() -> None:
            _arounds.remove(around)
            if not _arounds:
                del base.BaseEstimator.__getattribute__

        # One attribute of the base covers mixins, conditional methods and classes that are not yet defined.
        base.BaseEstimator.__getattribute__ = _get_attribute
        _arounds.append(around)
        patches.on_undo(stop)

    patches.after_import("sklearn.base", start)


def counted_by() -> set[Any]:
    """Those who have counted the call in progress on this thread. Add to it."""
    return _calls.get(threading.current_thread(), set())


def _is_nested() -> bool:
    thread: Any = threading.current_thread()
    while thread is not None and thread not in _calls:
        thread = getattr(thread, "_parent", None)  # of a worker in joblib's thread pool
    return thread is not None


def _get_attribute(estimator: Any, name: str) -> Any:
    found = object.__getattribute__(estimator, name)
    if name not in METHODS or type(found) is not MethodType or _is_nested():
        return found

    @functools.wraps(found.__func__)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self, name, found, args, kwargs)

    return MethodType(method, estimator)


def _call(estimator: Any, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if _is_nested():
        return method(*args, **kwargs)
    thread = threading.current_thread()
    try:
        _calls[thread] = set()
        with ExitStack() as stack:
            for around in list(_arounds):
                stack.enter_context(around(estimator, name, args[0] if args else kwargs.get("X")))
            return method(*args, **kwargs)
    finally:
        del _calls[thread]
