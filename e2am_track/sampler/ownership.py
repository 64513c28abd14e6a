"""Whether this job is using a card, and whether anyone else is."""

import os
import time
from functools import cache

import psutil

from e2am_track.sampler import torch_devices
from e2am_track.sampler.process_tree import ProcessTree, ancestors_of

_RECHECK_S = 10.0


class Ownership:
    """Call `refresh` once per sample, then `scope` for each card."""

    def __init__(self, tree: ProcessTree, driver_file: str) -> None:
        self._tree = tree
        self._driver_file = driver_file  # open in any process that computes on these cards
        self._pids_are_ours = False
        self._forget_at = 0.0

    def refresh(self) -> None:
        self._torch_cards = cache(torch_devices.cards_in_use)
        self._may_compute = cache(self._find_may_compute)
        if (now := time.monotonic()) >= self._forget_at:
            self._forget_at = now + _RECHECK_S
            self._whose = cache(self._find_whose)

    def scope(self, uuid: str, pids: list[int] | None, busy_percent: float | None, visible: bool) -> str | None:
        """See `Device.scope`. `pids` are the card's processes as its driver lists them, or None if it cannot."""
        owners = [self._whose(pid) for pid in pids or ()]
        if "job" in owners:
            self._pids_are_ours = True
            return "device" if set(owners) <= {"job", "rank"} else "shared"
        torch_cards = self._torch_cards()
        if uuid.removeprefix("GPU-") in (torch_cards or ()):
            return "shared" if len(owners) > 1 else "device"
        # In a container the driver reports the host's process ids, or none at all for a card that is clearly busy.
        unexplained = pids is None or "unknown" in owners or (not pids and bool(busy_percent))
        if not visible or not unexplained or self._pids_are_ours:
            return None
        return "assumed" if self._may_compute() else None

    def scope_of_split_card(self, uuid: str, pids: list[int] | None, visible: bool) -> str | None:
        """A card may hide the processes on its MIG slices, and torch knows a slice by another UUID than its card."""
        in_use = self.scope(uuid, pids or None, None, visible) or (visible and self._torch_cards())
        return "shared" if in_use else None

    def _find_may_compute(self) -> bool:
        """Whether any process of the job that torch does not speak for has opened the driver."""
        is_root_unknown = self._torch_cards() is None
        if not os.path.exists(self._driver_file):
            return is_root_unknown
        return self._tree.has_open(self._driver_file, or_root=is_root_unknown)

    def _find_whose(self, pid: int) -> str:
        if not psutil.pid_exists(pid):
            return "unknown"
        if self._tree.owns(pid):
            return "job"
        distributed = "LOCAL_RANK" in os.environ or "SLURM_LOCALID" in os.environ
        return "rank" if distributed and os.getppid() in [pid, *ancestors_of(pid)[:1]] else "stranger"
