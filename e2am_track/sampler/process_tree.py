"""CPU time and memory of this process and all that it started, at a cost that other processes do not raise."""

import mmap
import os
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

_SCAN_CPU_SHARE = 1e-4  # of one core
_MAX_SCAN_GAP_S = 30.0
_READS_PER_LOOK = 3  # at memory, and for a first child: both change rarely, and cost the most


@dataclass
class _Child:
    process: psutil.Process
    forked_from: psutil.Process | None
    cpu_s: float = 0.0  # with reaped_s
    reaped_s: float = 0.0  # of its own children that have ended


class ProcessTree:
    def __init__(self) -> None:
        self._root = psutil.Process()
        self._children: dict[int, _Child] = {}  # parents come before their children
        self._kernel_lists_children = os.path.exists(f"/proc/{self._root.pid}/task/{self._root.pid}/children")
        self._statm = f"/proc/{self._root.pid}/statm"
        self._next_scan_at = 0.0
        self._children_bytes = self._root_bytes = self._reads = 0
        self._reaped_s = self._unreaped_s = self._cpu_s = 0.0

    def read(self, exact: bool) -> tuple[float, int]:
        """CPU seconds so far, and resident bytes. Unless `exact`, a new descendant may be noticed a little late."""
        is_due = exact or self._reads % _READS_PER_LOOK == 0
        if self._children or (is_due and _has_children()):
            started_s, now = time.thread_time(), time.monotonic()
            if exact or now >= self._next_scan_at or self._main_thread_has_new_child():
                self._scan()
                self._next_scan_at = now + min((time.thread_time() - started_s) / _SCAN_CPU_SHARE, _MAX_SCAN_GAP_S)
        self._cpu_s = max(self._cpu_s, self._total_cpu_s())
        self._reads += 1
        if is_due:
            self._root_bytes = self._own_bytes()
        return self._cpu_s, self._root_bytes + (self._children_bytes if self._children else 0)

    def owns(self, pid: int) -> bool:
        return pid == self._root.pid or pid in self._children or self._root.pid in ancestors_of(pid)

    def has_open(self, path: str, or_root: bool) -> bool:
        for pid in [self._root.pid] * or_root + list(self._children):
            with suppress(OSError):
                for descriptor in os.listdir(f"/proc/{pid}/fd"):
                    with suppress(OSError):
                        if os.readlink(f"/proc/{pid}/fd/{descriptor}") == path:
                            return True
        return False

    def _own_bytes(self) -> int:
        if not self._kernel_lists_children:
            return self._root.memory_info().rss
        return int(_read(self._statm).split()[1]) * mmap.PAGESIZE  # through psutil, a quarter of a sample's cost

    def _total_cpu_s(self) -> float:
        gone_s = 0.0
        while True:
            reaped_s, vanished = sum(os.times()[2:4]), []
            total_s = time.process_time() + reaped_s
            for pid, child in self._children.items():
                try:
                    times = child.process.cpu_times()
                except psutil.Error:
                    vanished.append(pid)
                    continue
                child.cpu_s, child.reaped_s = sum(times[:4]), sum(times[2:4])
                reaped_s += child.reaped_s
                total_s += child.cpu_s
            if not vanished:
                break
            # Its time has just moved to its parent, which may have been read before that: read again.
            gone_s += sum(child.cpu_s - child.reaped_s for child in map(self._children.pop, vanished))
            self._next_scan_at = 0.0
        # An orphan's time moves to no parent of ours, so we keep what we last saw of it.
        self._unreaped_s += max(0.0, gone_s - (reaped_s - self._reaped_s))
        self._reaped_s = reaped_s
        return total_s + self._unreaped_s

    def _main_thread_has_new_child(self) -> bool:
        pid = self._root.pid
        return self._kernel_lists_children and not self._children.keys() >= set(_children_of_thread(pid, pid))

    def _scan(self) -> None:
        queue, resident_bytes = [self._root, *(child.process for child in self._children.values())], 0
        for parent in queue:
            for pid in self._child_pids(parent):
                if pid not in self._children:
                    with suppress(psutil.Error):
                        process = psutil.Process(pid)
                        self._children[pid] = _Child(process, parent)
                        queue.append(process)
        for child in self._children.values():
            with suppress(psutil.Error):
                if child.forked_from and child.process.cmdline() != child.forked_from.cmdline():
                    child.forked_from = None
                # A forked worker shares its parent's pages; only what it holds beyond them is new memory.
                shared_bytes = child.forked_from.memory_info().rss if child.forked_from else 0
                resident_bytes += max(0, child.process.memory_info().rss - shared_bytes)
        self._children_bytes = resident_bytes

    def _child_pids(self, parent: psutil.Process) -> list[int]:
        with suppress(OSError, psutil.Error):
            if not self._kernel_lists_children:
                return [child.pid for child in parent.children()]  # reads every process on the machine
            threads = os.listdir(f"/proc/{parent.pid}/task")
            return [pid for thread in threads for pid in _children_of_thread(parent.pid, int(thread))]
        return []


def ancestors_of(pid: int) -> list[int]:
    """Nearest first."""
    ancestors: list[int] = []
    with suppress(psutil.Error, ValueError):
        while (pid := psutil.Process(pid).ppid()) and pid not in ancestors:
            ancestors.append(pid)
    return ancestors


def _children_of_thread(pid: int, thread: int) -> list[int]:
    try:
        return [int(child) for child in _read(f"/proc/{pid}/task/{thread}/children").split()]
    except OSError:
        return []


def _read(path: str) -> bytes:
    descriptor, content = os.open(path, os.O_RDONLY), b""
    try:
        while len(page := os.read(descriptor, 4096)) > 4000:  # the kernel gives about a page at a time
            content += page
        return content + page
    finally:
        os.close(descriptor)


def _has_children() -> bool:
    if hasattr(os, "waitid"):
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # asks without reaping
        except ChildProcessError:
            return False
    return True
