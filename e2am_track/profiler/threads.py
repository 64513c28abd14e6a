"""What each thread is in the middle of."""

import threading
from typing import TYPE_CHECKING

from e2am_track.profiler.tally import Tokens

if TYPE_CHECKING:
    from e2am_track.profiler.roots import Call


class Pass:
    """One call of a model. Its autograd nodes are those numbered from `start` up to `end`."""

    call: "Call"
    tokens: Tokens
    start: int
    end: int
    counted = False  # as it ran, rather than from memory
    age = 0  # backward passes since
    trained = False  # its samples have been credited
    differentiated = False  # by a backward pass that made nodes of its own


class ThreadState:
    def __init__(self) -> None:
        self.busy = False  # inside a pass, forward or backward
        self.under_compiler = False  # inside a compiled function, in a part that is not in a graph
        self.pending: list[Pass] = []  # passes that a backward pass may yet reach
        self.forgotten = 0  # autograd nodes numbered below this belong to passes that are no longer pending
        self.last: Pass | None = None
        self.loss: str | None = None  # the loss module that was called last
        # Autograd's own threads call modules too, for checkpointing on a GPU. They are not the main one.
        self.is_main = threading.get_ident() == threading.main_thread().ident


class _Local(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


local = _Local()
