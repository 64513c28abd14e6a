"""One run's way to one sink. Live delivery, catching up after an outage and `e2am sync` all call `advance`."""

import json
import threading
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
from e2am_track.text import file_name, printable, without_secrets

SUFFIX = ".delivery.json"
_EARLIER, _RELEASED = ".earlier", ".released"  # documents kept beside the state until the delivery is done
_BATCH_POINTS = 900
_SUMMARY_GAP_S = 30.0
_MAX_REJECTIONS = 3


def state_path(journal_path: Path, number: int, sink: Sink) -> Path:
    return journal_path.with_suffix(f".{number}-{file_name(sink.name)}{SUFFIX}")


class Delivery:
    """Its cursor is saved in `path`, beside the journal, so that another process can carry on."""

    def __init__(
        self, sink: Sink, ledger: Ledger, path: Path | None, links: Callable[["Delivery"], dict[str, str]] | None = None
    ) -> None:
        self.sink, self.ledger, self.path, self._links = sink, ledger, path, links
        self.service = sink.service
        self.earlier: RunDocument | None = None
        self.document: RunDocument | None = None  # set when the run, or the tracker run, has ended
        self.closed_at = 0.0
        self.tried = threading.Event()  # to open the sink, after which its link is as good as it gets
        self.done = self.is_outdated = self.is_saved = False
        self._cursor: Cursor = {}
        self._knows_earlier = self._is_open = self._is_flushed = False
        self._parts: list[list[Point]] = []  # of the batch in hand, which ends at `_batch_end`
        self._batch_end: Cursor = {}
        self._events_sent = self._rejections = 0
        self._written_s = 0.0

    def close(self, document: RunDocument) -> None:
        if self.is_saved and not self.ledger.end and document.summary.status != "killed":
            self._keep(_RELEASED, document)  # the journal goes on, but this tracker run's total ends here
        self.closed_at, self.document = time.monotonic(), document

    def advance(self) -> None:
        """Send all that is due. Raises what the sink raises, and can then be called again."""
        if not self._is_open:
            try:
                self._open()
            finally:
                self.tried.set()
        if self.done:
            return
        document, feed = self.document, Feed(self.ledger, self.earlier)
        whole = document and self._with_earlier(document)
        while self._parts or self._next_batch(feed, document, whole):
            is_full = sum(map(len, self._parts)) >= _BATCH_POINTS
            self._write(whole.summary if whole else self._summary_so_far())
            if not whole and not is_full:
                break  # caught up; with a slow tracker there would always be more, and no turn for other runs
        news = self.ledger.events[self._events_sent :]
        if self._links and (news or whole):
            self.sink.links = self._links(self)
        for message in news:
            self._attempt(self.sink.notify, message, whole.summary if whole else self._summary_so_far())
            self._events_sent += 1
        if whole:
            self._attempt(self.sink.finish, whole)
            if type(self.sink).flush is Sink.flush:  # so that nothing is written to the folder after the run has ended
                self.flush(exiting=False)
            self.done = True

    def flush(self, exiting: bool) -> bool:
        """Once it is done. Whether nothing is left, for this process or for `e2am sync`."""
        if not self._is_flushed and self.sink.flush(exiting):
            self._is_flushed = True
            self.save(done=True)
        return self._is_flushed

    def save(self, done: bool = False) -> None:
        if self.path is not None and (address := self.sink.address()) is not None:
            state = {"sink": self.sink.name, "address": address, "cursor": self._cursor, "done": done}
            with suppress(OSError):  # the journal has warned of the disk
                write_file(self.path, json.dumps(state | {"knows_earlier": self._knows_earlier}))
                self.is_saved = True
                for suffix in (_EARLIER, _RELEASED) if done else ():
                    self.path.with_suffix(suffix).unlink(missing_ok=True)

    def restore(self, state: dict[str, Any], document: RunDocument) -> None:
        """Carry on from a saved state, to the end of `document`."""
        self._cursor, self._knows_earlier = state["cursor"], state["knows_earlier"]
        self.earlier = self._kept(_EARLIER)
        self.close(self._kept(_RELEASED) or document)

    def _open(self) -> None:
        ours = self.document or self.ledger.document(brief=True)
        if (stored := self.sink.open(ours)) is not None:
            whole, holds_ours = self._with_earlier(ours).summary, ours.summary.run_id in session_ids(stored)
            # A running session's summary bears the first session's id, so it may be ours without saying so.
            is_running = stored.summary.status == "running"
            may_be_ours = self._knows_earlier and is_running and stored.summary.run_id == whole.run_id
            if not (holds_ours or may_be_ours or self._cursor):
                self.earlier = stored
                self._keep(_EARLIER, stored)
            elif self._knows_earlier:
                # A later session has resumed the tracker run from what we had sent. It must not be overwritten.
                self.is_outdated = stored.summary.sessions > whole.sessions
            else:
                self.is_outdated = not is_running or stored.summary.sessions > 1
        self._knows_earlier = self._is_open = True
        self.save()
        self.done = self.is_outdated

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
        self._parts, self._batch_end = [points] if points or summary_is_stale else [], cursor
        return bool(self._parts)

    def _write(self, summary: Summary) -> None:
        while self._parts:
            points, by_key = self._parts[0], dict[str, list[Point]]()
            if not self._attempt(self.sink.write, points, summary):
                for point in points:  # so that one bad key does not take the others with it
                    by_key.setdefault(point.key, []).append(point)
            self._parts[:1] = by_key.values() if len(by_key) > 1 else ()
        self._cursor, self._written_s = self._batch_end, self.ledger.sample.get("time_s", 0.0)
        self.save()

    def _summary_so_far(self) -> Summary:
        return self._with_earlier(self.ledger.document(brief=True)).summary

    def _with_earlier(self, document: RunDocument) -> RunDocument:
        return continued(self.earlier, document) if self.earlier else document

    def _attempt(self, call: Callable[..., None], *arguments: Any) -> bool:
        """Whether the call was taken. A sink that has meant its refusal once is believed at once from then on."""
        try:
            call(*arguments)
        except Rejected as error:
            self._rejections += 1
            if self._rejections < _MAX_REJECTIONS:
                raise
            reason = printable(without_secrets(str(error)))[:200]
            warn_once(f"rejected {self.service}", f"{self.sink.name} refused ({reason}); the run folder has it all.")
            return False
        if self._rejections < _MAX_REJECTIONS:
            self._rejections = 0
        return True

    def _keep(self, suffix: str, document: RunDocument) -> None:
        if self.path is not None:
            with suppress(OSError):
                write_file(self.path.with_suffix(suffix), document.to_json())

    def _kept(self, suffix: str) -> RunDocument | None:
        if self.path is None or not self.path.with_suffix(suffix).exists():
            return None
        return RunDocument.from_json(read_limited(self.path.with_suffix(suffix)))
