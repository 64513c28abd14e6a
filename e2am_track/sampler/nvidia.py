"""NVIDIA cards, through NVML."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from e2am_track.sampler.masks import apply_mask
from e2am_track.sampler.ownership import Ownership
from e2am_track.sampler.process_tree import ProcessTree
from e2am_track.sampler.reading import Method, Reading
from e2am_track.sampler.system import node_name

DRIVER_FILE = "/dev/nvidia-uvm"
_COUNTER = Method("NVML energy counter", measured=True)
_POWER = Method("NVML power, integrated", measured=True)
_LIMIT = Method("power limit × utilisation estimate", measured=False)


class Nvidia:
    def __init__(self, tree: ProcessTree) -> None:
        """Finds no cards where there is no driver."""
        import pynvml

        self._nvml = nvml = pynvml
        self._ownership = Ownership(tree, DRIVER_FILE)
        self._handles: dict[str, Any] = {}  # by UUID, in PCI order
        self._used: set[str] = set()
        self.facts: dict[str, str | int | None] = {}
        self._ask(nvml.nvmlInit)
        for index in range(self._ask(nvml.nvmlDeviceGetCount) or 0):
            if (handle := self._ask(nvml.nvmlDeviceGetHandleByIndex, index)) is not None:
                self._handles[self._ask(nvml.nvmlDeviceGetUUID, handle) or f"{node_name()}/gpu{index}"] = handle
        self.names = {uuid: self._ask(nvml.nvmlDeviceGetName, h) or "NVIDIA GPU" for uuid, h in self._handles.items()}
        self._split = {u for u, h in self._handles.items() if (self._ask(nvml.nvmlDeviceGetMigMode, h) or [0])[0]}
        self._fastest_first = sorted(self._handles, key=self._speed, reverse=True)
        if self._handles:
            self.facts["nvidia_driver"] = self._ask(nvml.nvmlSystemGetDriverVersion)

    def _ask(self, query: Callable[..., Any], *arguments: Any) -> Any:
        """Any query can be unsupported on some card or fail at any time, and that must not cost the others."""
        with suppress(self._nvml.NVMLError):
            return query(*arguments)
        return None

    def _speed(self, uuid: str) -> tuple[int, ...]:
        return tuple(self._ask(self._nvml.nvmlDeviceGetCudaComputeCapability, self._handles[uuid]) or ())

    def _parent_of(self, mig_uuid: str) -> str | None:
        nvml = self._nvml
        with suppress(nvml.NVMLError):
            slice_handle = nvml.nvmlDeviceGetHandleByUUID(mig_uuid)
            uuid = nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(slice_handle))
            self._split.add(uuid)
            return uuid
        return None

    def read(self) -> list[Reading]:
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        visible = apply_mask(mask, list(self._handles) if by_bus else self._fastest_first, self._parent_of)
        # Among unlike cards CUDA's order is only our guess, so the hidden ones are watched for our processes too.
        order_is_guessed = not by_bus and (mask or "")[:1].isdigit() and len(set(self.names.values())) > 1
        watched = [uuid for uuid in self._handles if order_is_guessed or uuid in visible or uuid in self._used]
        self._ownership.refresh()
        return [self._read_card(uuid, uuid in visible) for uuid in watched]

    def _read_card(self, uuid: str, visible: bool) -> Reading:
        nvml, ask, handle = self._nvml, self._ask, self._handles[uuid]
        counter_mj = ask(nvml.nvmlDeviceGetTotalEnergyConsumption, handle)
        busy_percent = getattr(ask(nvml.nvmlDeviceGetUtilizationRates, handle), "gpu", None)
        power_mw, power_method = ask(nvml.nvmlDeviceGetPowerUsage, handle), _POWER
        if not power_mw:
            limit_mw = ask(nvml.nvmlDeviceGetEnforcedPowerLimit, handle)
            limit_mw = limit_mw or ask(nvml.nvmlDeviceGetPowerManagementLimit, handle)
            power_mw = limit_mw * busy_percent / 100 if limit_mw and busy_percent is not None else None
            power_method = _LIMIT
        processes = ask(nvml.nvmlDeviceGetComputeRunningProcesses, handle)
        pids = None if processes is None else [process.pid for process in processes]
        if uuid in self._split:  # MIG slices have no sensor of their own, so the whole card is charged
            scope = self._ownership.scope_of_split_card(uuid, pids, visible)
        else:
            scope = self._ownership.scope(uuid, pids, busy_percent, visible)
        reading = Reading(
            uuid, "gpu", self.names[uuid], scope,
            None if counter_mj is None else counter_mj / 1000, _COUNTER,
            None if power_mw is None else power_mw / 1000, power_method,
            busy_percent,
        )  # fmt: skip
        if scope is None:
            return reading
        self._used.add(uuid)
        memory = ask(nvml.nvmlDeviceGetMemoryInfo, handle)
        self.facts.update(gpu=self.names[uuid], gpu_memory_total_bytes=memory and memory.total)
        temperature_c = ask(nvml.nvmlDeviceGetTemperature, handle, nvml.NVML_TEMPERATURE_GPU)
        return reading._replace(memory_bytes=memory and memory.used, temperature_c=temperature_c)
