"""Our values ride on the user's own rows. A row of ours would move their steps, or make W&B drop their rows."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from e2am_track.patches import after_fork


def next_step(run: Any) -> int:
    """That of the row being built. The public `run.step` asks W&B's process, and older releases use another name."""
    return run._local_step if hasattr(run, "_local_step") else run._step


class Rider:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: dict[str, float] = {}
        self._row_step, self._row_keys = -1, set[str]()  # of our latest ride, whose row may not be committed yet

    def offer(self, run: Any, values: dict[str, float]) -> None:
        with self._lock:
            self._waiting |= values
            # W&B copies a row into the summary as it commits it, which would put stale values over our totals.
            if next_step(run) == self._row_step and (stale := self._row_keys & values.keys()):
                run._partial_history_callback({key: values[key] for key in stale}, None, False)

    def log(self, original: Callable[..., Any], run: Any, data: Any, step: int | None, commit: bool | None) -> Any:
        with self._lock:
            row_step = next_step(run) if step is None else step
            if not self._waiting or not data or row_step < next_step(run):  # W&B drops a row from the past
                return original(run, data, step, commit)
            result = original(run, {**self._waiting, **data}, step, commit)
            self._row_keys = {*self._waiting, *(self._row_keys if row_step == self._row_step else ())}
            self._row_step, self._waiting = row_step, {}
            return result


riders: "WeakKeyDictionary[Any, Rider]" = WeakKeyDictionary()  # by W&B run
after_fork(riders.clear)
