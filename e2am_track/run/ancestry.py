"""Runs in ancestor processes. A parent measures its whole process tree, so a child must not be added to it.

Each process leaves a note of its run under its process id, and a child looks for its ancestors' notes. A variable would
miss the workers of a pool or a Ray cluster that was started before the run.
"""

import json
import os
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from e2am_track.records.folder import write_file
from e2am_track.sampler.process_tree import ancestors_of


class Note(NamedTuple):
    run_id: str
    guests_dir: str | None  # the folder of an `e2am run`, which its descendants write into
    rank: str | None  # the place in a distributed job that it has taken
    settings: dict[str, Any]  # those that runs inside it fall back on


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


def leave_note(note: Note | None) -> None:
    with suppress(OSError):
        path = _notes_dir() / str(os.getpid())
        if note is None:
            path.unlink()
        else:
            path.parent.mkdir(mode=0o700, exist_ok=True)  # cleaners remove it
            write_file(path, json.dumps([psutil.Process().create_time(), *note]))


def ancestors_notes() -> list[Note]:
    """Nearest first."""
    notes = []
    with suppress(OSError):
        noted = set(os.listdir(_notes_dir())) - {str(os.getpid())}
        for pid in ancestors_of(os.getpid()) if noted else ():
            if str(pid) in noted:
                with suppress(OSError, ValueError, TypeError, psutil.Error):
                    created_s, *fields = json.loads((_notes_dir() / str(pid)).read_bytes())
                    if abs(created_s - psutil.Process(pid).create_time()) < 5:  # else a killed process's
                        notes.append(Note(*fields))
    return notes
