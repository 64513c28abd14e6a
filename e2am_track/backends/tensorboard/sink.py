"""Writes event files of our own, in a subfolder: a second file beside the user's can freeze their curves."""

import copy
import os
import time
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from e2am_track.backends.tensorboard import events, writers
from e2am_track.backends.tensorboard.read import DOCUMENT_TAG, FILE_NAME, SUMMARY_TAG, stored_document
from e2am_track.records.document import RunDocument, Summary
from e2am_track.records.folder import PAGE, write_file
from e2am_track.records.schema import UnreadableRun, finite
from e2am_track.run.sink import Point, Sink
from e2am_track.text import file_name

_SUBFOLDER = "e2am"


class TensorBoardSink(Sink):
    """Joins the open SummaryWriter, if `log_dir` is its folder or is not given. Otherwise each run gets a folder of its
    own in `log_dir`, which defaults to `runs`. `run_dir` names the folder of a TensorBoard run to continue."""

    name = "tensorboard"

    def __init__(
        self, log_dir: str | os.PathLike[str] | None = None, run_dir: str | os.PathLike[str] | None = None
    ) -> None:
        if "://" in f"{log_dir} {run_dir}":
            raise ValueError("TensorBoardSink writes to local folders only. Mount the bucket, or copy to it.")
        self._log_dir, self._run_dir = _absolute(log_dir), _absolute(run_dir)
        self._path, self._size = Path(), 0

    def bind(self) -> "TensorBoardSink":
        bound = copy.copy(self)
        bound._run_dir = self._run_dir or writers.home_of_open(self._log_dir)
        bound._log_dir = self._log_dir or _absolute("runs")
        bound.target = bound._run_dir and target_of(bound._run_dir)
        bound.link = bound._run_dir
        return bound

    def address(self) -> dict[str, Any]:
        return {"log_dir": self._log_dir, "run_dir": self._run_dir}

    def open(self, document: RunDocument) -> RunDocument | None:
        own_name = f"{file_name(document.summary.run_name)}-{file_name(document.summary.run_id[:8])}"
        folder = Path(self._run_dir, _SUBFOLDER) if self._run_dir else Path(self._log_dir or "", own_name)
        self.link = self._run_dir or str(folder)
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names, and W&B only those that name this host.
        self._path = folder / FILE_NAME.format(f"{time.time():.6f}")
        with suppress(UnreadableRun):
            return stored_document(folder)
        return None

    def write(self, points: list[Point], summary: Summary) -> None:
        # The summary comes first: a job killed in between must resume from no less than its last point.
        records = [events.event(time.time(), summary.power_readings, events.json_text(SUMMARY_TAG, summary.to_json()))]
        for (timestamp_s, step), group in groupby(points, lambda point: (point.timestamp_s, point.step)):
            records.append(events.event(timestamp_s, step, *(events.scalar(p.key, p.value) for p in group)))
        self._append(b"".join(records))

    def finish(self, document: RunDocument) -> None:
        from e2am_track.reports.page import render_page

        summary, now_s = document.summary, time.time()
        params = {"e2am/run": summary.run_name} | {name: _typed(value) for name, value in document.params.items()}
        row = events.hparams(f"{summary.run_name}-{summary.run_id[:8]}", params, now_s - summary.duration_s)
        stored = events.json_text(DOCUMENT_TAG, document.to_json())
        with suppress(FileNotFoundError):
            write_file(self._path.with_name(PAGE), render_page(document))
        self._append(events.event(now_s, 0, row) + events.event(now_s, summary.power_readings, stored))

    def _append(self, records: bytes) -> None:
        """Writes over whatever a full disk left of the last attempt. A folder that the user has deleted stays so."""
        with suppress(FileNotFoundError), self._path.open("ab") as file:
            size = self._size if file.tell() >= self._size else 0
            file.truncate(size)
            size += file.write(records if size else events.header(time.time()) + records)
            file.flush()
            self._size = size


def target_of(run_dir: str) -> str:
    return f"tensorboard:{run_dir}"


def _absolute(folder: str | os.PathLike[str] | None) -> str | None:
    return None if folder is None else os.path.abspath(os.path.expanduser(folder))


def _typed(value: str) -> str | float:
    """Numbers as numbers, which the table can sort and plot, and all of the type that they have in the user's rows."""
    if value in ("True", "False"):
        return value == "True"
    with suppress(ValueError):
        if finite(float(value)) is not None:
            return float(value)
    return value
