"""How our own failures surface: a clear error before training, one warning during it."""

import os
import signal
import threading
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from types import TracebackType

_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    """Warn through the `e2am` logger, once per topic. Not `warnings`, which `-W error` turns into exceptions."""
    if topic not in _warned:
        _warned.add(topic)
        import logging

        logging.getLogger("e2am").warning("e2am: %s", message)


class guarded:
    """Turns an exception in our own code into one warning. With E2AM_STRICT set, as in our tests, it re-raises."""

    def __init__(self, activity: str) -> None:
        self.activity = activity

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if not isinstance(error, Exception) or os.environ.get("E2AM_STRICT"):
            return False
        warn_once(self.activity, f"{self.activity} failed ({type(error).__name__}: {error}); training is unaffected.")
        return True


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread | None:
    """A daemon, or None where no thread can be started: at a process limit, or while Python shuts down."""

    def serve() -> None:
        if hasattr(signal, "pthread_sigmask"):  # or we would take a signal that the user's threads are holding back
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
        work()

    thread = threading.Thread(target=serve, name=f"e2am-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        warn_once("threads", f"cannot start a thread ({error}); runs get totals, but no curves or delivery.")
        return None
    return thread


def require(module: str, extra: str) -> None:
    """Raise with the install command unless `module` is installed. Does not import it."""
    if find_spec(module) is None:
        raise ImportError(f"This needs {module}. Install it with: pip install 'e2am-track[{extra}]'")


def did_you_mean(name: str, valid: Iterable[str], cutoff: float = 0.0) -> str:
    """A sentence naming the nearest valid name, or "" if none is as close as `cutoff`."""
    import difflib

    by_folded = {choice.casefold(): choice for choice in valid}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=cutoff)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
