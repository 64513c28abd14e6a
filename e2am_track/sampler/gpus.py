"""All GPUs. Drivers can hang, so they are called on a thread that can be left waiting."""

from queue import Empty, SimpleQueue

from e2am_track.safety import guarded, start_thread, warn_once
from e2am_track.sampler.amd import Amd
from e2am_track.sampler.nvidia import Nvidia
from e2am_track.sampler.process_tree import ProcessTree
from e2am_track.sampler.reading import Reading

_OPEN_DEADLINE_S = 15.0  # a driver without persistence mode takes seconds to wake many cards
_READ_DEADLINE_S = 2.0


class Gpus:
    def __init__(self, tree: ProcessTree) -> None:
        self.vendors: list[Nvidia | Amd] = []
        self._requests: SimpleQueue[None] = SimpleQueue()
        self._replies: SimpleQueue[list[Reading]] = SimpleQueue()
        self._overdue = False
        self._thread = start_thread("gpus", lambda: self._serve(tree))
        if self._thread is None:
            self._open(tree)
        else:
            self._await_reply(_OPEN_DEADLINE_S)

    def read(self) -> list[Reading]:
        """Empty while the driver is not answering. Counters make up for that once it does."""
        if self._thread is None:
            return self._read()
        if self._overdue and not self._replies.empty():
            self._await_reply(0)
        if self._overdue or not self.vendors:
            return []
        self._requests.put(None)
        return self._await_reply(_READ_DEADLINE_S)

    def _await_reply(self, deadline_s: float) -> list[Reading]:
        self._overdue = True  # stays so if Ctrl-C ends the wait, so that the reply is not taken for a later one's
        for wait_s in (deadline_s, 0.2):  # twice, because the first may only have been spent waiting for the GIL
            try:
                readings = self._replies.get(timeout=wait_s)
            except Empty:
                continue
            self._overdue = False
            return readings
        warn_once("gpu hang", "the GPU driver is not answering; GPU energy is missing until it does.")
        return []

    def _serve(self, tree: ProcessTree) -> None:
        self._open(tree)
        self._replies.put([])
        while self.vendors:
            self._requests.get()
            self._replies.put(self._read())

    def _open(self, tree: ProcessTree) -> None:
        for kind in (Nvidia, Amd):
            with guarded(f"opening {kind.__name__} GPUs"):
                if (vendor := kind(tree)).names:
                    self.vendors.append(vendor)

    def _read(self) -> list[Reading]:
        readings = []
        for vendor in self.vendors:
            with guarded("reading the GPUs"):
                readings += vendor.read()
        return readings
