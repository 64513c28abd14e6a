"""One run's way to one sink. Live delivery, catching up after an outage and `e2am sync` all call `advance`."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from e2am_track.records.document import RunDocument, Summary
from e2am_track.records.folder import read_limited, write_file
from e2am_track.records.ledger import Ledger
from e2am_track.records.resume import continued, session_ids
from e2am_track.run.points import Cursor, Feed
from e2am_track.run.sink import Point, Rejected, Sink
from e2am_track.safety import warn_once
from e2am_track.text import file_name, without_secrets

SUFFIX = ".delivery.json"
_BATCH_POINTS = 900
_SUMMARY_GAP_S = 30.0
_MAX_REJECTIONS = 3


def state_path(journal_path: Path, number: int, sink: Sink) -> Path:
    return journal_path.with_suffix(f".{number}-{file_name(sink.name)}{SUFFIX}")


class Delivery:
    """Its cursor is saved in `path`, beside the journal, so that another process can carry on."""

    def __init__(self, sink: Sink, ledger: Ledger, path: Path | None) -> None:
        self.sink, self.ledger, self.path = sink, ledger, path
        self.earlier: RunDocument | None = None
        self.document: RunDocument | None = None  # set when the run, or the tracker run, has ended
        self.closed_at = 0.0
        self.done = False
        self._cursor: Cursor = {}
        self._knows_earlier = self._is_open = False
        self._batch: tuple[list[Point], Cursor] | None = None
        self._events_sent = self._rejections = 0
        self._written_s = 0.0

    def close(self, document: RunDocument) -> None:
        self.closed_at, self.document = time.monotonic(), document

    def advance(self) -> None:
        """Send all that is due. Raises what the sink raises, and can then be called again."""
        document = self.document
        if not self._is_open:
            self._open()
        if self.done:
            return
        feed = Feed(self.ledger, self.earlier)
        whole = document and self._with_earlier(document)
        while self._batch or self._next_batch(feed, document, whole):
            points, cursor = self._batch  # type: ignore[misc]
            self._attempt(self.sink.write, points, whole.summary if whole else self._summary_so_far())
            self._batch, self._cursor, self._written_s = None, cursor, self.ledger.sample.get("time_s", 0.0)
            self.save()
            if not whole and len(points) < _BATCH_POINTS:
                break  # caught up; with a slow tracker there would always be more, and no turn for other runs
        for message in self.ledger.events[self._events_sent :]:
            self._attempt(self.sink.notify, message, whole.summary if whole else self._summary_so_far())
            self._events_sent += 1
        if whole:
            self._attempt(self.sink.finish, whole)
            self.done = True
            self.save()

    def save(self) -> None:
        if self.path is not None and (address := self.sink.address()) is not None:
            state = {"sink": self.sink.name, "address": address, "cursor": self._cursor, "done": self.done}
            with suppress(OSError):  # the journal has warned of the disk
                write_file(self.path, json.dumps(state | {"knows_earlier": self._knows_earlier}))

    def restore(self, state: dict[str, Any]) -> None:
        """Carry on from a saved state."""
        self._cursor, self._knows_earlier = state["cursor"], state["knows_earlier"]
        if self.path is not None and self.path.with_suffix(".earlier").exists():
            self.earlier = RunDocument.from_json(read_limited(self.path.with_suffix(".earlier")))

    def _open(self) -> None:
        ours = self.ledger.document(brief=True)
        stored = self.sink.open(ours)
        if stored is not None and self._knows_earlier:
            # A later session has resumed the tracker run from what we had sent. It must not be overwritten.
            self.done = stored.summary.sessions > self._with_earlier(ours).summary.sessions
        elif stored is not None and ours.summary.run_id in session_ids(stored):
            self.done = stored.summary.status != "running" or stored.summary.sessions > 1
        elif stored is not None:
            self.earlier = stored
            if self.path is not None:
                with suppress(OSError):
                    write_file(self.path.with_suffix(".earlier"), stored.to_json())
        self._knows_earlier = self._is_open = True
        self.save()

    def _next_batch(self, feed: Feed, document: RunDocument | None, whole: RunDocument | None) -> bool:
        cursor, points = dict(self._cursor), []
        with self.ledger.lock:
            for group in feed.after(cursor, document.summary.duration_s if document else None):
                points += group
                if len(points) >= _BATCH_POINTS:
                    break
            else:
                if whole and "totals" not in cursor:
                    points += feed.totals(whole)
                    cursor["totals"] = (1, 0.0)
            # Points of an old run are far apart, but a job that is killed resumes from the summary.
            summary_is_stale = not whole and self.ledger.sample.get("time_s", 0.0) - self._written_s >= _SUMMARY_GAP_S
        self._batch = (points, cursor) if points or summary_is_stale else None
        return self._batch is not None

    def _summary_so_far(self) -> Summary:
        return self._with_earlier(self.ledger.document(brief=True)).summary

    def _with_earlier(self, document: RunDocument) -> RunDocument:
        return continued(self.earlier, document) if self.earlier else document

    def _attempt(self, call: Callable[..., None], *arguments: Any) -> None:
        try:
            call(*arguments)
        except Rejected as error:
            self._rejections += 1
            if self._rejections < _MAX_REJECTIONS:
                raise
            reason = without_secrets(str(error))
            warn_once(
                f"rejected {self.sink.service}", f"{self.sink.name} refused ({reason}); the run folder has it all."
            )
        self._rejections = 0
