"""What is settled when a run starts: its origin, its place among other runs, and its journal's first record."""

import os
import time
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import psutil

from e2am_track.config import Settings
from e2am_track.records.derive import grid_fields
from e2am_track.records.folder import JOURNAL, run_dir_for
from e2am_track.records.journal import Record
from e2am_track.records.schema import FORMAT_VERSION
from e2am_track.run.ancestry import ancestors_notes
from e2am_track.sampler.system import describe_machine, node_name


class Origin(Enum):
    """What started a run, and so what ends it."""

    BLOCK = "monitor() or the Trainer"
    COMMAND = "e2am run"
    TRACKER = "a tracker run, under autolog"
    FIT = "a framework's fit, under autolog"
    LOOP = "a plain loop's first step, under autolog"
    RANK = "autolog on a rank other than the first"


class Place(NamedTuple):
    run_id: str
    name: str
    parent_id: str | None
    run_dir: Path
    is_guest: bool = False  # the folder is that of an `e2am run` around this process, which the run joins
    takes_guests: bool = False

    @property
    def journal(self) -> Path:
        return self.run_dir / (JOURNAL.with_stem(self.run_id) if self.is_guest else JOURNAL)

    @property
    def guests_dir(self) -> str | None:
        """Where runs inside this one write, if not in folders of their own."""
        return str(self.run_dir) if self.is_guest or self.takes_guests else None


def find_place(settings: Settings, origin: Origin, parent: Place | None) -> Place:
    run_id, name = os.urandom(16).hex(), settings.run_name or time.strftime("run-%Y%m%d-%H%M%S")
    around = parent or next(iter(ancestors_notes()), None)
    if around and around.guests_dir:
        return Place(run_id, name, around.run_id, Path(around.guests_dir), is_guest=True)
    run_dir = run_dir_for(settings.output_dir, settings.project, name, run_id)
    return Place(run_id, name, around.run_id if around else None, run_dir, takes_guests=origin is Origin.COMMAND)


def start_record(settings: Settings, place: Place, started_at: float, also_in_parent: Sequence[str] = ()) -> Record:
    """`also_in_parent` has "counts" and "notes" if an enclosing run records those of this one too."""
    summary = {
        "run_id": place.run_id,
        "parent_id": place.parent_id,
        "project": settings.project[:250],
        "run_name": place.name[:250],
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
        "also_in_parent": also_in_parent,
        "summary": summary,
        "settings": vars(settings),
        "system": describe_machine(),
    }
