"""`e2am.monitor`."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar, cast

from e2am_track.backends.registry import make_sinks, notifiers_from_environment
from e2am_track.config import Settings, load_settings
from e2am_track.integrations.autolog import inherited_settings
from e2am_track.integrations.trackers import start_run
from e2am_track.run.run import Origin, Run
from e2am_track.run.sink import Sink
from e2am_track.safety import guarded

_Function = TypeVar("_Function", bound=Callable[..., Any])


class monitor:
    """Measure a `with` block, or each call of a decorated function.

    `sinks=None` joins whichever tracker runs are active; a list takes names or `Sink` instances. Naming the `model`
    and `optimizer` is optional. Bad settings raise here. Exceptions from the block pass through.
    """

    def __init__(
        self,
        project: str | None = None,
        run_name: str | None = None,
        model: Any = None,
        optimizer: Any = None,
        sinks: Iterable[Sink | str] | None = None,
        **settings: Any,
    ) -> None:
        if callable(project):
            raise TypeError("As a decorator, monitor needs its parentheses: @e2am.monitor()")
        self._arguments = {"project": project, "run_name": run_name, **settings}
        self.settings = load_settings(Settings, self._arguments, inherited_settings())
        self.sinks = [] if sinks is None else make_sinks(sinks)
        self.joins_trackers = sinks is None
        notifiers_from_environment(besides=self.sinks)  # a bad webhook address is an error now
        self._model, self._optimizer = model, optimizer
        self._entered: list[Run] = []

    def start(self, default_name: str | None = None, origin: Origin = Origin.BLOCK) -> Run:
        """Begin a run that the caller ends with `run.finish()`."""
        settings = load_settings(Settings, self._arguments, inherited_settings())  # anew, for a decorator's sake
        settings = replace(settings, run_name=settings.run_name or default_name)
        run = start_run(settings, self.sinks, self.joins_trackers, origin)
        if self._model is not None or self._optimizer is not None:
            with run.ended_if_interrupted(), guarded("watching the model"):
                run.tally.watch(self._model, self._optimizer)
        return run

    def __enter__(self) -> Run:
        self._entered.append(run := self.start())
        return run

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        here = (each for each in reversed(self._entered) if each.thread_id == threading.get_ident())
        self._entered.remove(run := next(here, self._entered[-1]))
        run.finish(error=error)

    def __call__(self, function: _Function) -> _Function:
        if inspect.isasyncgenfunction(function):
            raise TypeError("monitor cannot decorate an async generator. Use `with e2am.monitor():` inside it.")
        name = getattr(function, "__name__", None)

        def measured(*args: Any, **kwargs: Any) -> Any:
            with self.start(name):
                return function(*args, **kwargs)

        async def measured_coroutine(*args: Any, **kwargs: Any) -> Any:
            with self.start(name):
                return await function(*args, **kwargs)

        def measured_generator(*args: Any, **kwargs: Any) -> Any:
            with self.start(name):
                return (yield from function(*args, **kwargs))

        wrapper = measured_generator if inspect.isgeneratorfunction(function) else measured
        wrapper = measured_coroutine if inspect.iscoroutinefunction(function) else wrapper
        return cast(_Function, functools.wraps(function)(wrapper))
