"""Runs in parent and child processes. A parent measures its whole process tree, so a child must not be added to it.

Each process leaves a note of its run under its process id, and a child looks for its ancestors' notes. A variable would
miss the workers of a pool or a Ray cluster that was started before the run.
"""

import json
import os
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from e2am_track.records.document import COUNTS
from e2am_track.records.folder import JOURNAL, write_file
from e2am_track.records.journal import JournalReader, Record
from e2am_track.run.notes import Stretch
from e2am_track.run.recorder import Recorder, Totals
from e2am_track.sampler.process_tree import ancestors_of

if TYPE_CHECKING:
    from e2am_track.run.run import Run


class Ancestor(NamedTuple):
    run_id: str
    guests_dir: str | None  # the folder of an `e2am run`, which its descendants write into
    created_s: float


@cache
def _notes_dir() -> Path:
    if os.name != "posix":
        return Path(os.environ.get("TEMP", "."), "e2am")
    folder = Path(f"/tmp/e2am-{os.getuid()}")  # not TMPDIR, which launchers change for their children
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to someone else")
    return folder


def announce(run: "Run | None") -> None:
    with suppress(OSError):
        path = _notes_dir() / str(os.getpid())
        if run is None:
            path.unlink()
        else:
            path.parent.mkdir(mode=0o700, exist_ok=True)  # cleaners remove it
            write_file(path, json.dumps(Ancestor(run.run_id, run.place.guests_dir, psutil.Process().create_time())))


def find_ancestor() -> Ancestor | None:
    """The run of the nearest ancestor process that has one."""
    with suppress(OSError):
        noted = set(os.listdir(_notes_dir())) - {str(os.getpid())}
        for pid in ancestors_of(os.getpid()) if noted else ():
            if str(pid) in noted:
                with suppress(OSError, ValueError, TypeError, psutil.Error):
                    ancestor = Ancestor(*json.loads((_notes_dir() / str(pid)).read_bytes()))
                    if abs(ancestor.created_s - psutil.Process(pid).create_time()) < 5:  # else a killed process's
                        return ancestor
    return None


class Guests:
    """Brings what the children of an `e2am run` count and log into that run. Their energy is in it already."""

    def __init__(self, run_dir: Path, recorder: Recorder) -> None:
        self._folder, self._recorder = run_dir / JOURNAL.parent, recorder
        self._readers: dict[str, JournalReader] = {}
        self._starts: dict[str, Record] = {}
        self._counts: dict[str, Record] = {}
        self._ended: set[str] = {JOURNAL.name}

    def contribute(self, totals: Totals, at: float) -> None:
        with suppress(OSError):
            for name in sorted(set(os.listdir(self._folder)) - self._ended):
                if name.endswith(".jsonl"):
                    for record in self._readers.setdefault(name, JournalReader(self._folder / name)).read():
                        self._take(name, record)
        for counts in self._counts.values():
            totals.counts |= {name: totals.counts.get(name, 0) + count for name, count in counts.items()}

    def _take(self, name: str, record: Record) -> None:
        recorder, kind = self._recorder, record["type"]
        start = self._starts.setdefault(name, record)
        if kind == "end":
            self._ended.add(name)
        if start["summary"].get("parent_id") != recorder.ledger.head.summary.run_id:
            return  # nested in another guest, whose counts include it
        started_at = recorder.timeline.started_at + start["started_s"] - recorder.ledger.started_s
        if kind in ("sample", "end"):
            figures = record.get("totals", record)
            self._counts[name] = {count: figures[count] for count in COUNTS if figures.get(count)}
        elif kind == "log":
            for time_s, step, value, _ in record["points"]:
                recorder.notes.add("log", ({record["key"]: value}, step, True), started_at + time_s)
        elif kind in ("span", "epoch"):
            stretch = Stretch(recorder.notes.add, record["name"], kind == "epoch")
            recorder.notes.add("enter", stretch, started_at + record["start_s"])
            recorder.notes.add("exit", stretch, started_at + record["end_s"])
        elif kind == "facts":
            for part in ("params", "compute"):
                recorder.describe(part, record.get(part, {}))
