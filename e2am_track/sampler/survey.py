"""What the sensors of this machine can tell, and what would make them tell more."""

import os
import platform
import sys
import time
from typing import Any

from e2am_track.sampler import amd, rapl
from e2am_track.sampler.host import W_PER_BUSY_CPU, W_PER_GB
from e2am_track.sampler.reading import Reading
from e2am_track.sampler.system import describe_machine
from e2am_track.sampler.thread import Sampler


def survey() -> dict[str, Any]:
    sampler = Sampler()
    time.sleep(0.15)  # long enough for a frozen counter to show
    devices = [_describe(reading) for reading in sampler.sample().readings]
    return {"system": describe_machine(), "devices": devices, "advice": _advice(devices)}


def _describe(reading: Reading) -> dict[str, Any]:
    by_power = None if reading.power_w is None else reading.power_method
    method = by_power if reading.counter_j is None else reading.counter_method
    return {
        "kind": reading.kind,
        "name": reading.name,
        "id": reading.id,
        "method": method and method.label,
        "measured": bool(method and method.measured),
    }


def _advice(devices: list[dict[str, Any]]) -> list[str]:
    measured = {device["kind"] for device in devices if device["measured"]}
    advice = []
    if "cpu" not in measured:
        model = f"CPU energy is modelled as {W_PER_BUSY_CPU} W per busy core, and RAM as {W_PER_GB} W per GB."
        if sys.platform == "darwin" and platform.machine() == "arm64":
            advice.append(f"{model} To measure them: pip install 'e2am-track[apple]'")
        elif any(not os.access(path, os.R_OK) for path in rapl.POWERCAP.glob("intel-rapl:*/energy_uj")):
            command = f"chmod a+r {rapl.POWERCAP}/intel-rapl:*/energy_uj"
            advice.append(f"{model} RAPL is here, but only root may read it. An administrator can allow it: {command}")
        else:
            advice.append(f"{model} Measuring them needs RAPL, which Linux has on bare-metal Intel and AMD machines.")
    if not any(device["kind"] == "gpu" for device in devices):
        if os.path.exists(amd.DRIVER_FILE):
            advice.append("There is an AMD GPU driver. To read its cards: pip install 'e2am-track[amd]'")
        elif os.environ.get("CUDA_VISIBLE_DEVICES") is not None:
            advice.append("CUDA_VISIBLE_DEVICES is set, and leaves no card visible.")
        else:
            advice.append("If there is an NVIDIA GPU, check that nvidia-smi works here; a container needs --gpus.")
    return advice
