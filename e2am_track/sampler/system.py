"""The machine and software that a run used."""

import os
import platform
import sys
from contextlib import suppress
from functools import cache

import psutil

from e2am_track.version import __version__

_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "transformers", "sklearn", "numpy", "mlflow", "wandb")


@cache
def node_name() -> str:
    return platform.node()


@cache
def cpu_name() -> str:
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as info:
        for line in info:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return f"{platform.machine()} CPU"


@cache
def describe_machine() -> dict[str, str | int | None]:
    return {
        "os": f"{platform.system()} {platform.release()}",
        "python": platform.python_version(),
        "cpu": cpu_name(),
        "cpu_count": os.cpu_count(),
        "memory_total_bytes": psutil.virtual_memory().total,
        "e2am_track": __version__,
    }


def library_versions() -> dict[str, str]:
    """Of those that the job has imported."""
    versions = {name: getattr(sys.modules.get(name), "__dict__", {}).get("__version__") for name in _LIBRARIES}
    return {name: str(version) for name, version in versions.items() if version}
