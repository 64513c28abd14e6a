"""AMD cards, through amdsmi."""

import os
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from e2am_track.sampler.masks import apply_mask
from e2am_track.sampler.ownership import Ownership
from e2am_track.sampler.process_tree import ProcessTree
from e2am_track.sampler.reading import Method, Reading

DRIVER_FILE = "/dev/kfd"
_COUNTER = Method("amdsmi energy counter", measured=True)
_POWER = Method("amdsmi power, integrated", measured=True)


class Amd:
    def __init__(self, tree: ProcessTree) -> None:
        """Finds no cards without the driver, where even importing amdsmi would print errors."""
        self._ownership = Ownership(tree, DRIVER_FILE)
        self._handles: dict[str, Any] = {}  # by UUID, in HIP's order
        self.names: dict[str, str] = {}
        self.facts: dict[str, str | int | None] = {}
        if not os.path.exists(DRIVER_FILE) or find_spec("amdsmi") is None:
            return
        import amdsmi

        self._smi = smi = amdsmi
        smi.amdsmi_init()
        handles = smi.amdsmi_get_processor_handles()
        for handle in sorted(handles, key=lambda h: self._figure("amdsmi_get_gpu_enumeration_info", h, "hip_id") or 0):
            uuid = f"GPU-{smi.amdsmi_get_gpu_device_uuid(handle)}"
            self._handles[uuid] = handle
            self.names[uuid] = (self._ask(smi.amdsmi_get_gpu_asic_info, handle) or {}).get("market_name", "AMD GPU")

    def _ask(self, query: Callable[..., Any], handle: Any) -> Any:
        with suppress(self._smi.AmdSmiException):
            return query(handle)
        return None

    def _figure(self, query: str, handle: Any, *keys: str) -> float | None:
        """The first of the keys that holds a number. Missing values come as "N/A", and names vary by release."""
        answer = self._ask(getattr(self._smi, query, lambda _: None), handle) or {}
        return next((answer[key] for key in keys if isinstance(answer.get(key), int | float)), None)

    def read(self) -> list[Reading]:
        visible = apply_mask(os.environ.get("ROCR_VISIBLE_DEVICES"), list(self._handles))
        visible = apply_mask(os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES")), visible)
        self._ownership.refresh()
        readings = [self._read_card(uuid, uuid in visible) for uuid in self._handles]
        for first in range(0, len(readings) - 1, 2):
            even, odd = readings[first : first + 2]
            if "MI250" in even.name:  # the even die reports both dies, and the odd one nothing
                alone = even.scope == odd.scope
                readings[first] = even._replace(scope=even.scope if alone else "shared")
                readings[first + 1] = odd._replace(scope=None)
        return readings

    def _read_card(self, uuid: str, visible: bool) -> Reading:
        handle, figure = self._handles[uuid], self._figure
        ticks = figure("amdsmi_get_energy_count", handle, "energy_accumulator", "power")
        tick_uj = figure("amdsmi_get_energy_count", handle, "counter_resolution")
        power_w = figure("amdsmi_get_power_info", handle, "current_socket_power", "average_socket_power")
        busy_percent = figure("amdsmi_get_gpu_activity", handle, "gfx_activity")
        used_mb = figure("amdsmi_get_gpu_vram_usage", handle, "vram_used")
        processes = self._ask(self._smi.amdsmi_get_gpu_process_list, handle)
        pids = None if processes is None else [process["pid"] for process in processes]
        if scope := self._ownership.scope(uuid, pids, busy_percent, visible):
            self.facts["gpu"] = self.names[uuid]
        counter_j = ticks * tick_uj / 1e6 if ticks is not None and tick_uj else None
        return Reading(
            uuid, "gpu", self.names[uuid], scope, counter_j, _COUNTER, power_w, _POWER,
            busy_percent, used_mb and used_mb * 2**20,
        )  # fmt: skip
