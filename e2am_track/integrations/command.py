"""Measures another program, for `e2am run`."""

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
_BUDGET_POLL_S = 0.005


def measure_command(command: list[str] | str, measuring: monitor, name: str) -> tuple[Run, int]:
    """The finished run, and the exit code as a shell would give it. A string is run by the shell."""
    child: subprocess.Popen[bytes] | None = None
    received: list[int] = []

    def send(number: int) -> None:
        with suppress(psutil.Error):
            if child is not None and child.returncode is None:
                # A shell passes no signal on to the program that it is waiting for.
                root = psutil.Process(child.pid)
                for process in [*(root.children() if isinstance(command, str) else ()), root]:
                    with suppress(psutil.Error):
                        process.send_signal(number)

    def forward(number: int, frame: Any) -> None:
        received.append(number)
        if number not in (signal.SIGINT, getattr(signal, "SIGQUIT", None)) or not _terminal_signals_child():
            send(number)

    for number in (getattr(signal, each) for each in _FORWARDED if hasattr(signal, each)):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the child then inherits
            signal.signal(number, forward)

    with measuring.start(name, Origin.COMMAND) as run, run.stopping_gracefully():
        child = subprocess.Popen(command, shell=isinstance(command, str), close_fds=False)
        for number in received[:]:
            send(number)
        while run.budget and child.poll() is None and not run.should_stop():
            time.sleep(_BUDGET_POLL_S)
        is_stopped = child.returncode is None and run.should_stop()
        if is_stopped:
            send(signal.SIGTERM)
        returncode = child.wait()
        if is_stopped:
            run.finish("stopped")
        elif -returncode in _ENDING or any(number in _ENDING for number in received):
            run.finish("interrupted")
        elif returncode:
            error = ChildProcessError(f"{name} ended with exit code {returncode}")
            run.finish("killed" if returncode == -9 else "failed", error)
    return run, 128 - returncode if returncode < 0 else returncode


def _terminal_signals_child() -> bool:
    """Ctrl-C reaches the whole foreground process group, and a second SIGINT would cut the child's clean-up short."""
    if sys.platform == "win32":
        return True
    with suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
