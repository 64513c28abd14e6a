"""The journal: one append-only file of JSON lines for each process that writes to a run."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from e2am_track.records import schema
from e2am_track.safety import warn_once

MAX_RECORD_BYTES = 10_000_000
_MAX_BACKLOG_BYTES = 4_000_000

Record = dict[str, Any]


class Journal:
    """Appends records. When the disk refuses, it keeps them in memory and carries on at the same byte later."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = -1
        self._backlog = bytearray()

    def append(self, records: list[Record]) -> None:
        # Totals are cumulative, so what a full backlog drops costs resolution only.
        if len(self._backlog) < _MAX_BACKLOG_BYTES or records[-1]["type"] == "end":
            self._backlog += "".join(schema.dumps(record) + "\n" for record in records).encode()
        try:
            if not self._is_open():
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
                self._opened: os.stat_result = os.fstat(self._descriptor)
            while self._backlog:
                del self._backlog[: os.write(self._descriptor, self._backlog)]
        except OSError as error:
            cannot_write(self.path.parent.parent, error)

    def close(self) -> None:
        if self._is_open():
            os.close(self._descriptor)
        self._descriptor = -1

    def _is_open(self) -> bool:
        """A program that closes all its descriptors may since have given this number to a file of its own."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._opened)
        except OSError:
            return False


def cannot_write(run_dir: Path, error: OSError) -> None:
    warn_once("disk", f"cannot write to {run_dir} ({error.strerror}); measuring goes on, but files may be missing.")


class JournalReader:
    """Follows a journal, which may still be growing or may have been cut anywhere."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0

    def read(self) -> Iterator[Record]:
        """The whole records added since the last call. A damaged line is skipped."""
        with self.path.open("rb") as file:
            file.seek(self._offset)
            while (line := file.readline(MAX_RECORD_BYTES)).endswith(b"\n"):
                self._offset += len(line)
                try:
                    record = json.loads(line, parse_constant=lambda _: None)
                except (ValueError, RecursionError):
                    continue
                if isinstance(record, dict):
                    yield record
            if len(line) == MAX_RECORD_BYTES:
                raise schema.UnreadableRun(f"a journal record is larger than {MAX_RECORD_BYTES:,} bytes, the limit")
