"""The runs that are open in this process, and what they share: the sampler, the hooks, and the ways a process ends."""

import atexit
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from e2am_track.patches import SharedPatches, after_fork
from e2am_track.profiler import hooks
from e2am_track.profiler.tally import Tally
from e2am_track.run import courier, ranks
from e2am_track.run.ancestry import Note, leave_note
from e2am_track.run.sigterm import Sigterm
from e2am_track.safety import guarded
from e2am_track.sampler.thread import Sampler

if TYPE_CHECKING:
    from e2am_track.run.run import Run


class _Process:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.sampler: Sampler | None = None
        self.runs: tuple[Run, ...] = ()  # oldest first
        self.by_thread: dict[int, Run] = {}  # the innermost
        self.main_run: Run | None = None
        self.standby: Tally | None = None  # takes the work done outside any run, under autolog
        self.has_tasks = False  # runs of several coroutines are open
        self.exiting = False


process = _Process()
_opened_here: ContextVar[tuple[str, ...]] = ContextVar("e2am_runs", default=())  # a coroutine inherits its maker's


def active_run() -> "Run | None":
    """The calling thread's innermost open run. A thread without one works for the main thread's, or else the newest."""
    runs = process.runs
    if process.has_tasks and (run := enclosing_run()) is not None:
        return run
    return (process.by_thread.get(threading.get_ident()) or process.main_run or runs[-1]) if runs else None


def enclosing_run() -> "Run | None":
    """The run that one started now would be part of. Those of other worker threads and coroutines stand beside it."""
    thread_id, task, mine = threading.get_ident(), current_task(), _opened_here.get()
    for run in reversed(process.runs):
        if run.thread_id == thread_id and (run.task in (None, task) or run.run_id in mine or run.task.done()):
            return run
    return None if thread_id == threading.main_thread().ident else process.main_run


def current_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    loop = getattr(asyncio, "_get_running_loop", lambda: None)()
    return loop and asyncio and asyncio.current_task(loop)


def lineage(run: "Run | None") -> Iterator["Run"]:
    """The run and those around it, as far as they are open."""
    while run is not None:
        if run in process.runs:
            yield run
        run = run.parent


def sampler() -> Sampler:
    with process.lock:
        process.sampler = process.sampler or Sampler()
        return process.sampler


def enter(run: "Run") -> None:
    """Needs the sampler's lock, as `leave` does."""
    _opened_here.set((*(each.run_id for each in lineage(run.parent)), run.run_id))
    _set_runs((*process.runs, run))
    with guarded("watching for SIGTERM"):
        sigterm.arm()
    finish_at_exit()


def leave(run: "Run") -> None:
    _set_runs(tuple(other for other in process.runs if other is not run))
    if not process.runs:
        with guarded("watching for SIGTERM"):
            sigterm.disarm()


def finish_at_exit() -> None:
    """Move to the front of the exit handlers, ahead of any tracker that has been started since."""
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    multiprocessing = sys.modules.get("multiprocessing.util")
    if multiprocessing and multiprocessing.process.parent_process() and len(process.runs) == 1:
        multiprocessing.Finalize(None, _at_exit, exitpriority=100)  # its workers skip atexit


def _set_runs(runs: tuple["Run", ...]) -> None:
    by_thread = {run.thread_id: run for run in runs}
    process.by_thread, process.main_run = by_thread, by_thread.get(threading.main_thread().ident or 0)
    process.runs, process.has_tasks = runs, len({run.task for run in runs} - {None}) > 1
    # Innermost runs that go on at once divide the process's energy equally.
    parents = {parent for run in runs for parent in lineage(run.parent)}
    innermost = [run for run in runs if run not in parents]
    parts = Counter(each for run in innermost for each in lineage(run))
    for run in runs:
        run.recorder.share = parts[run] / len(innermost)
    tell_descendants()


def tell_descendants() -> None:
    if (run := process.main_run or next(iter(process.runs), None)) is None:
        leave_note(None)
    else:
        settings = run.settings.site_and_project() | {"output_dir": str(run.place.run_dir.parents[1])}
        leave_note(Note(run.run_id, run.place.guests_dir, run.ranks.place, settings))


def _current_tally() -> Tally | None:
    run = active_run()
    return process.standby if run is None else run.tally


def _finish_all(status: str | None = None, error: BaseException | None = None) -> None:
    process.exiting = True
    for run in reversed(process.runs):
        with guarded("closing a run"):
            run.finish(status, error)
    ranks.tidy_up()
    courier.wait_at_exit()


def _at_exit() -> None:
    sigterm.halt_if_dying()
    # At a prompt the last exception is one that the user has long since seen and survived.
    interactive = hasattr(sys, "ps1")
    _finish_all(error=None if interactive else getattr(sys, "last_value", None))


def _forget_runs() -> None:
    for run in process.runs:
        run.disown()
    process.__init__()  # type: ignore[misc]


profiler_hooks = SharedPatches(lambda patches: hooks.install(patches, _current_tally))
sigterm = Sigterm(lambda: _finish_all("interrupted"))
after_fork(_forget_runs)
