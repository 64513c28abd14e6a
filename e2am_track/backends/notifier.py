"""Decides which runs get a message of their own, so that a sweep does not flood a channel."""

import copy
import time
from collections import deque

from e2am_track.backends.messages import BAD_ENDS, Digest, Message, digest_message, news_message, run_message
from e2am_track.backends.webhook import Webhook
from e2am_track.patches import after_fork
from e2am_track.records.document import RunDocument, Summary
from e2am_track.run.sink import Sink

_WINDOW_S = 900.0
_ALLOWED = {"end": 3, "bad end": 2, "news": 2}  # messages of each kind in a window; the rest go into a digest
_QUIET_S = 30.0  # with no run open for this long, a sweep is over


class _Channel:
    """What this process has told one webhook. Used on that webhook's delivery thread only."""

    def __init__(self, webhook: Webhook) -> None:
        self.webhook = webhook
        self.open_runs: dict[str, Digest] = {}  # by run id, with the runs that have ended inside it
        self.posted_at = {kind: deque[float](maxlen=count) for kind, count in _ALLOWED.items()}
        self.held: Digest | None = None
        self.held_run: Message | None = None  # the latest run's own message, for a digest of one
        self.held_since = self.ended_at = 0.0
        self.last_sink: Sink | None = None

    def has_room(self, kind: str) -> bool:
        times = self.posted_at[kind]
        return len(times) < _ALLOWED[kind] or time.monotonic() - times[0] > _WINDOW_S

    def digest(self) -> Digest:
        if self.held is None:
            self.held, self.held_since = Digest(), time.monotonic()
        return self.held


_channels: dict[str, _Channel] = {}
after_fork(_channels.clear)


class Notifier(Sink):
    """It has no `address`, so its webhook is never stored and `e2am sync` never sends stale news."""

    query = ""  # added to the address

    def __init__(self, url: str | None = None) -> None:
        self._webhook = Webhook(self.name, url, self.query)
        self._run_id = ""

    def encode(self, message: Message) -> tuple[bytes, str]:
        """The request's body and content type."""
        raise NotImplementedError

    @property
    def service(self) -> str:
        return f"{self.name}/{self._webhook.key}"

    def bind(self) -> "Notifier":
        return copy.copy(self)

    def open(self, document: RunDocument) -> None:
        self._run_id = document.summary.run_id
        self._channel.open_runs[self._run_id] = Digest()

    def notify(self, message: str, summary: Summary) -> None:
        if self._channel.has_room("news"):
            self._post(news_message(message, summary, self.links), "news")
        else:
            self._channel.digest().news.append(message)

    def finish(self, document: RunDocument) -> None:
        # Nothing is counted until the post has succeeded, as a call that raises is repeated.
        channel, summary = self._channel, document.summary
        kind = "bad end" if summary.status in BAD_ENDS else "end"
        message = run_message(document, self.links, channel.open_runs[self._run_id])
        if summary.parent_id in channel.open_runs:
            channel.open_runs[summary.parent_id].add(summary)
        elif channel.has_room(kind) and (kind == "bad end" or channel.held is None or channel.held.last is None):
            self._post(message, kind)
        else:
            channel.digest().add(summary)
            channel.held_run = message
        del channel.open_runs[self._run_id]
        channel.ended_at, channel.last_sink = time.monotonic(), self

    def flush(self, exiting: bool) -> bool:
        channel, now = self._channel, time.monotonic()
        if (digest := channel.held) is None or channel.last_sink is not self:
            return True
        is_over = exiting or (not channel.open_runs and now - channel.ended_at > _QUIET_S)
        if not is_over and now - channel.held_since < _WINDOW_S:
            return False
        alone = channel.held_run if digest.statuses.total() == 1 and not digest.news else None
        self._post(alone or digest_message(digest), "end")
        if not is_over:  # the sweep goes on, and gets one digest a window
            channel.posted_at["end"].extend([now] * _ALLOWED["end"])
        channel.held = channel.held_run = None
        return True

    @property
    def _channel(self) -> _Channel:
        return _channels.setdefault(self.service, _Channel(self._webhook))

    def _post(self, message: Message, kind: str) -> None:
        self._channel.webhook.post(*self.encode(message))
        self._channel.posted_at[kind].append(time.monotonic())
