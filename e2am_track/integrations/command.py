"""Measures another program, for `e2am run`."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

import psutil

from e2am_track.integrations.monitor import monitor
from e2am_track.run.run import Origin, Run

_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_ENDING = (signal.SIGTERM, signal.SIGINT)
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "busybox")
_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.005
_GRACE_S = 30.0


def measure_command(command: list[str] | str, measuring: monitor, name: str) -> tuple[Run, int]:
    """The finished run, and the exit code as a shell would give it. A string is run by the shell."""
    program = _Program(command)
    with measuring.start(name, Origin.COMMAND) as run, run.stopping_gracefully():
        program.start()
        while run.budget and not program.has_ended(wait=False) and not run.should_stop():
            time.sleep(_POLL_S)
        if is_stopped := not program.has_ended(wait=False) and run.should_stop():
            program.send(signal.SIGTERM)
        returncode = program.wait()
        if is_stopped:
            run.finish("stopped")
        elif -returncode in _ENDING or any(number in _ENDING for number in program.received):
            run.finish("interrupted")
        elif returncode:
            error = ChildProcessError(f"{name} ended with exit code {returncode}")
            run.finish("killed" if returncode == -9 else "failed", error)
    return run, 128 - returncode if returncode < 0 else returncode


class _Program:
    """From its making on, this process's signals are the program's."""

    def __init__(self, command: list[str] | str) -> None:
        self._command = command
        self._child: subprocess.Popen[bytes] | None = None
        self._told_to_end: set[psutil.Process] = set()
        self._helpers: set[psutil.Process] = set()  # children that a sink started, such as W&B's
        self.received: list[int] = []
        for number in (getattr(signal, each) for each in _FORWARDED if hasattr(signal, each)):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the child then inherits
                signal.signal(number, self._forward)

    def start(self) -> None:
        if sys.platform == "linux":  # what the program leaves running in the background stays our descendant
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        early, self._helpers = self.received[:], set(psutil.Process().children())
        self._child = subprocess.Popen(self._command, shell=isinstance(self._command, str), close_fds=False)
        for number in early:
            self.send(number)

    def has_ended(self, wait: bool) -> bool:
        assert self._child is not None
        while sys.platform == "linux" and self._child.returncode is None:
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | (0 if wait else os.WNOHANG))
            if ended is None or ended.si_pid == self._child.pid:
                break
            os.waitpid(ended.si_pid, 0)  # one that we adopted
        return (self._child.wait() if wait else self._child.poll()) is not None

    def wait(self) -> int:
        """For the program. If it was told to end, then also for what it leaves behind, which may be saving its work."""
        assert self._child is not None
        self.has_ended(wait=True)
        deadline_at = time.monotonic() + _GRACE_S * bool(self._told_to_end)
        while time.monotonic() < deadline_at and (left := self._left_behind()):
            for process in left - self._told_to_end:
                self._signal(process, signal.SIGTERM)
            time.sleep(10 * _POLL_S)
        return self._child.returncode

    def send(self, number: int) -> None:
        if self._child is not None and self._child.returncode is None:
            with suppress(psutil.Error):
                self._signal(psutil.Process(self._child.pid), number)

    def _left_behind(self) -> set[psutil.Process]:
        return set(filter(_is_alive, psutil.Process().children())) - self._helpers

    def _signal(self, process: psutil.Process, number: int) -> None:
        """A shell passes no signal on to the program that it is waiting for, so that one gets it from us."""
        with suppress(psutil.Error):
            programs = process.children() if os.path.basename(process.exe()) in _SHELLS else []
            if number in _ENDING:
                self._told_to_end.add(process)
            if number in _ENDING or not programs:  # any other signal would kill the shell, and end the run early
                process.send_signal(number)
            for program in programs:
                self._signal(program, number)

    def _forward(self, number: int, frame: Any) -> None:
        self.received.append(number)
        if number not in (signal.SIGINT, getattr(signal, "SIGQUIT", None)) or not _terminal_signals_child():
            self.send(number)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _terminal_signals_child() -> bool:
    """Ctrl-C reaches the whole foreground process group, and a second SIGINT would cut the child's clean-up short."""
    if sys.platform == "win32":
        return True
    with suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
