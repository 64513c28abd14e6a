"""The one sampler of a process."""

import threading
import time
from contextlib import suppress
from typing import Protocol

from e2am_track.safety import guarded, start_thread
from e2am_track.sampler.gpus import Gpus
from e2am_track.sampler.host import Host
from e2am_track.sampler.process_tree import ProcessTree
from e2am_track.sampler.reading import Sample

_MAX_GAP_S = 60.0  # a RAPL counter can wrap in minutes
_MIN_EXTRA_GAP_S = 0.1  # GPU sensors refresh no faster


class Listener(Protocol):
    due_at: float  # when it next needs a sample, on the monotonic clock

    def on_sample(self, sample: Sample) -> None: ...


class Sampler:
    """Every sample goes to every listener, with `lock` held. The thread runs only while there are listeners."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._listeners: list[Listener] = []
        self._wakeup = threading.Lock()  # released to wake the thread; the cheapest thing there is to wait on
        self._thread: threading.Thread | None = None
        self._extra_wanted_at = self._sampled_at = 0.0
        self._under_way: Sample | None = None
        self._tree = ProcessTree()
        self._gpus = Gpus(self._tree)
        self._host = Host(*self._tree.read(exact=True))

    def add(self, listener: Listener) -> None:
        with self.lock:
            self._listeners.append(listener)
            self._thread = self._thread or start_thread("sampler", self._serve)
            self.reschedule()

    def remove(self, listener: Listener) -> None:
        with self.lock, suppress(ValueError):
            self._listeners.remove(listener)
            self.reschedule()

    def reschedule(self) -> None:
        """Call after moving a listener's `due_at` forward."""
        with suppress(RuntimeError):  # it is about to wake anyway
            self._wakeup.release()

    def sample_soon(self) -> None:
        """Ask for an extra sample without waiting for it, as at the edge of a phase. Frequent asks are ignored."""
        if (now := time.monotonic()) - self._extra_wanted_at >= _MIN_EXTRA_GAP_S:
            self._extra_wanted_at = now
            self.reschedule()

    def sample(self, exact: bool = True) -> Sample:
        """Read the sensors now, on the calling thread."""
        with self.lock:
            if self._under_way is not None:  # a signal handler has cut in
                return self._under_way
            cpu_s, memory_bytes = self._tree.read(exact)
            gpus = self._gpus.read()
            at = self._sampled_at = time.monotonic()
            readings = gpus + self._host.read(at, cpu_s, memory_bytes)
            sample = Sample(at, readings, cpu_s, memory_bytes, self._host.machine_cpu_j)
            try:
                self._under_way = sample
                for listener in list(self._listeners):
                    with guarded("recording a sample"):
                        listener.on_sample(sample)
            finally:
                self._under_way = None
            if threading.current_thread() is not self._thread:
                self.reschedule()
            return sample

    def gpu_facts(self) -> dict[str, str | int | None]:
        return {name: value for vendor in self._gpus.vendors for name, value in dict(vendor.facts).items()}

    def _serve(self) -> None:
        while True:
            with self.lock:
                if not self._listeners:
                    self._thread = None
                    return
                if self._extra_wanted_at > self._sampled_at or self._wait_s() <= 0:
                    with guarded("reading the sensors"):
                        self.sample(exact=False)
                wait_s = self._wait_s()
            self._wakeup.acquire(timeout=wait_s if wait_s > 0 else 0.01)  # a failing listener must not make us spin

    def _wait_s(self) -> float:
        return min(self._sampled_at + _MAX_GAP_S, *(each.due_at for each in self._listeners)) - time.monotonic()
