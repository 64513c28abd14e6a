"""A journal's first record."""

import os
import time

import psutil

from e2am_track.config import Settings
from e2am_track.records.derive import grid_fields
from e2am_track.records.journal import Record
from e2am_track.records.schema import FORMAT_VERSION
from e2am_track.sampler.system import describe_machine, node_name


def start_record(settings: Settings, run_id: str, name: str, parent_id: str | None, started_at: float) -> Record:
    summary = {
        "run_id": run_id,
        "parent_id": parent_id,
        "project": settings.project[:250],
        "run_name": name[:250],
        "pue": settings.pue,
        "price_per_kwh": settings.price_per_kwh,
        "green_reference_kwh": settings.green_reference_kwh,
        **grid_fields(settings.grid()),
    }
    return {
        "type": "start",
        "format_version": FORMAT_VERSION,
        "started_s": time.time() - (time.monotonic() - started_at),  # the only wall-clock time; the rest are offsets
        "writer": {"host": node_name(), "pid": os.getpid(), "created_s": psutil.Process().create_time()},
        "summary": summary,
        "settings": vars(settings),
        "system": describe_machine(),
    }
