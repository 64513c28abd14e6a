"""A stand-in for libnvidia-ml, underneath the real pynvml binding."""

import ctypes
import os
import time
from dataclasses import dataclass, field

import pynvml

SLICE_HANDLE = 1000


@dataclass
class Card:
    """Draws constant power. `pids` of None, like a name in `unsupported`, makes that query fail."""

    uuid: str
    power_w: float = 100.0
    pids: list | None = field(default_factory=lambda: [os.getpid()])
    name: str = "Stand-in A100"
    capability: tuple = (8, 0)
    busy_percent: int = 50
    unsupported: tuple = ()
    refresh_s: float = 0.0  # of the counter
    counter_offset_j: float = 5e6
    slices: tuple = ()
    before_reading: object = None


class FakeNvml:
    def __init__(self, cards, clock=time.monotonic):
        self.cards, self.clock = cards, clock

    def install(self):
        pynvml.nvmlLib = self
        pynvml._nvmlGetFunctionPointer_cache.clear()
        return self

    def __getattr__(self, function):
        query = function.removeprefix("nvmlDeviceGet").removeprefix("nvml").removesuffix("_v2").removesuffix("_v3")
        answer = getattr(type(self), query)  # an AttributeError is how a library lacks a function

        def call(*arguments):
            arguments = [getattr(each, "_obj", each) for each in arguments]
            if arguments and isinstance(arguments[0], pynvml.c_nvmlDevice_t):
                arguments[0] = card = self.cards[ctypes.cast(arguments[0], ctypes.c_void_p).value % SLICE_HANDLE - 1]
                if query in card.unsupported:
                    return pynvml.NVML_ERROR_NOT_SUPPORTED
            return answer(self, *arguments) or pynvml.NVML_SUCCESS

        return call

    @staticmethod
    def _point(handle, address):
        ctypes.memmove(ctypes.addressof(handle), ctypes.byref(ctypes.c_void_p(address)), ctypes.sizeof(ctypes.c_void_p))

    def InitWithFlags(self, flags):
        pass

    def SystemGetDriverVersion(self, text, size):
        text.value = b"999.1"

    def Count(self, count):
        count.value = len(self.cards)

    def HandleByIndex(self, index, handle):
        self._point(handle, index.value + 1)

    def HandleByUUID(self, uuid, handle):
        for index, card in enumerate(self.cards):
            if uuid.value.decode() in card.slices:
                return self._point(handle, SLICE_HANDLE + index + 1)
        return pynvml.NVML_ERROR_NOT_FOUND

    def DeviceHandleFromMigDeviceHandle(self, card, handle):
        self._point(handle, self.cards.index(card) + 1)

    def UUID(self, card, text, size):
        text.value = card.uuid.encode()

    def Name(self, card, text, size):
        text.value = card.name.encode()

    def MigMode(self, card, current, pending):
        current.value = bool(card.slices)

    def CudaComputeCapability(self, card, major, minor):
        major.value, minor.value = card.capability

    def TotalEnergyConsumption(self, card, millijoules):
        if card.before_reading:
            card.before_reading()
        now = self.clock() // card.refresh_s * card.refresh_s if card.refresh_s else self.clock()
        millijoules.value = round(1000 * (card.counter_offset_j + card.power_w * now))

    def PowerUsage(self, card, milliwatts):
        milliwatts.value = round(1000 * card.power_w)

    def EnforcedPowerLimit(self, card, milliwatts):
        milliwatts.value = 300_000

    def UtilizationRates(self, card, rates):
        rates.gpu = card.busy_percent

    def MemoryInfo(self, card, memory):
        memory.total, memory.used = 40 * 2**30, 2**30

    def Temperature(self, card, sensor, degrees):
        degrees.value = 61

    def ComputeRunningProcesses(self, card, count, processes):
        if card.pids is None:
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        count.value = len(card.pids)
        if card.pids and processes is None:
            return pynvml.NVML_ERROR_INSUFFICIENT_SIZE
        for process, pid in zip(processes or (), card.pids, strict=False):
            process.pid = pid
        return None
