"""Notices SIGTERM without a Python handler, which would never run while the process is stuck in a native call.

faulthandler's C handler writes to a pipe instead, and `signal.getsignal` shows no trace of us.
- Where the user has a handler, it runs as ever, and we only learn that the signal came.
- Where there is none, a thread closes the runs and then lets the signal kill the process. A native call that holds the
  GIL starves that thread too, so a shell that watches the same pipe kills the process unless the thread answers.
"""

import ctypes
import faulthandler
import os
import select
import signal
import stat
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from e2am_track.safety import start_thread

_STUCK_S = 3
_CLOSING_S = 20
_SUPPORTED = hasattr(faulthandler, "register")
_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))


class Sigterm:
    def __init__(self, close_runs: Callable[[], None]) -> None:
        self._close_runs = close_runs
        self._ours: int | None = None
        self._fatal: tuple[int, int] | None = None  # pipes
        self._handled: tuple[int, int] | None = None
        self._handled_count = 0
        self._thread: threading.Thread | None = None
        self._masks = threading.local()
        if _SUPPORTED:
            os.register_at_fork(before=self._block, after_in_parent=self._unblock, after_in_child=self._forget)

    def arm(self) -> None:
        """Cheap when nothing has changed, so it can be called again to follow the user's `signal.signal` calls."""
        if not _SUPPORTED or (self._ours and _c_handler(signal.SIGTERM) == self._ours):
            return
        self.disarm()
        if callable(signal.getsignal(signal.SIGTERM)):
            self._handled = self._handled or os.pipe()
            os.set_blocking(self._handled[1], False)
            faulthandler.register(signal.SIGTERM, self._handled[1], all_threads=False, chain=True)
        elif _c_handler(signal.SIGTERM) is None and os.getpid() != 1:  # it would kill: not ignored, or taken in C
            self._fatal = self._fatal or self._watch()
            if self._thread is None:
                return
            faulthandler.register(signal.SIGTERM, self._fatal[1], all_threads=False)
        else:
            return
        self._ours = _c_handler(signal.SIGTERM)

    def disarm(self) -> None:
        if self._ours and not self._is_dying():
            current = _c_handler(signal.SIGTERM)
            faulthandler.unregister(signal.SIGTERM)
            if current != self._ours:  # the user has set a handler since, and unregistering just replaced it
                _set_c_handler(signal.SIGTERM, current)
            self._ours = None

    def count(self) -> int:
        """Grows when the signal arrives."""
        if self._handled and _has_data(self._handled[0], 0):
            self._handled_count += len(os.read(self._handled[0], 1 << 16))
        return self._handled_count + self._is_dying()

    def halt_if_dying(self) -> None:
        """Keep the user's code from running on past a signal that should have killed it."""
        if self._is_dying() and threading.current_thread() is not self._thread:
            time.sleep(_CLOSING_S)

    def _block(self) -> None:
        """Held back across a fork, or a child that is terminated at once would write to its parent's pipe."""
        self._masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._masks.before)

    def _forget(self) -> None:
        pipes, self._fatal, self._handled = (self._fatal, self._handled), None, None
        self.disarm()
        for descriptor in (end for pipe in pipes if pipe for end in pipe):
            os.close(descriptor)
        self._unblock()

    def _is_dying(self) -> bool:
        return self._fatal is not None and _has_data(self._fatal[0], 0)

    def _watch(self) -> tuple[int, int]:
        pipe, shell = os.pipe(), None
        # The shell takes one of the several lines that the handler writes, so the pipe stays readable for us. It is
        # orphaned at once, so that the user's `os.wait()` never meets it, and ends when the pipe closes.
        script = f"trap '' TERM INT HUP; exec 3<&0; (read x <&3 && sleep {_STUCK_S} && kill -KILL {os.getpid()}) &"
        with suppress(OSError):
            quiet = subprocess.DEVNULL
            shell = subprocess.Popen(
                ["/bin/sh", "-c", script], stdin=pipe[0], stdout=quiet, stderr=quiet, cwd="/", start_new_session=True
            )
            shell.wait()
        self._thread = start_thread("sigterm", lambda: self._die(pipe[0], shell))
        return pipe

    def _die(self, pipe: int, shell: "subprocess.Popen[bytes] | None") -> None:
        if not _has_data(pipe, None):
            return
        try:
            faulthandler.dump_traceback_later(_CLOSING_S, exit=True, file=os.open(os.devnull, os.O_WRONLY))
            if shell is not None:
                with suppress(OSError):
                    os.killpg(shell.pid, signal.SIGKILL)
            self._close_runs()
        finally:
            _set_c_handler(signal.SIGTERM, None)
            os.kill(os.getpid(), signal.SIGTERM)


def _has_data(descriptor: int, timeout_ms: int | None) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    # A program that closes all its descriptors, and reuses their numbers for files, has not been signalled.
    is_ready = any(event & select.POLLIN for _, event in poll.poll(timeout_ms))
    return is_ready and stat.S_ISFIFO(os.fstat(descriptor).st_mode)


def raised_by_handler(error: BaseException) -> bool:
    """Whether the exception comes from the user's SIGTERM handler, however recently it was set."""
    code, traceback = getattr(signal.getsignal(signal.SIGTERM), "__code__", None), error.__traceback__
    while traceback is not None and traceback.tb_frame.f_code is not code:
        traceback = traceback.tb_next
    return traceback is not None or "SIGTERM" in type(error).__name__
