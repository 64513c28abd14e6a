"""The sinks of one run."""

import time
from pathlib import Path

from e2am_track.patches import after_fork
from e2am_track.records.document import RunDocument, Summary
from e2am_track.records.ledger import Ledger
from e2am_track.run.courier import courier_of
from e2am_track.run.delivery import Delivery, state_path
from e2am_track.run.sink import Sink
from e2am_track.safety import guarded

_LINK_WAIT_S = 1.5
_REMEMBERED_TARGETS = 16  # each holds its run's ledger, and a sweep has thousands
_first_deliveries: dict[str, Delivery] = {}  # by target
after_fork(_first_deliveries.clear)


class Outbox:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._journal_path: Path | None = None
        self._deliveries: list[Delivery] = []
        self._resumed: list[Delivery] = []

    @property
    def sinks(self) -> list[Sink]:
        return [delivery.sink for delivery in self._deliveries]

    @property
    def open_sinks(self) -> list[Sink]:
        return [delivery.sink for delivery in self._deliveries if delivery.document is None]

    @property
    def earlier(self) -> Summary | None:
        """What other processes had put in the tracker run before this one resumed it."""
        return next((each.earlier.summary for each in self._resumed if each.earlier), None)

    def add(self, sink: Sink) -> None:
        delivery = Delivery(sink, self._ledger, None, self._links)
        self._deliveries.append(delivery)
        self._resumed.append(_first_deliveries.setdefault(sink.target, delivery) if sink.target else delivery)
        if len(_first_deliveries) > _REMEMBERED_TARGETS:
            _first_deliveries.pop(next(iter(_first_deliveries)), None)
        if self._journal_path is not None:
            self._dispatch(delivery, self._journal_path)

    def start(self, journal_path: Path) -> None:
        """Until this is called nothing is sent, which on all ranks but the first is for good."""
        self._journal_path = journal_path
        for delivery in self._deliveries:
            self._dispatch(delivery, journal_path)

    def hurry(self) -> None:
        for delivery in self._deliveries:
            courier_of(delivery).hurry()

    def close(self, document: RunDocument, target: str | None = None) -> list[Delivery]:
        """Close the delivery to one tracker run, or all. Returns those to wait for."""
        closing = [each for each in self._deliveries if each.document is None and target in (None, each.sink.target)]
        for delivery in closing:
            delivery.close(document)
            courier_of(delivery).hurry()
        return closing if self._journal_path else []

    def _dispatch(self, delivery: Delivery, journal_path: Path) -> None:
        delivery.path = state_path(journal_path, self._deliveries.index(delivery), delivery.sink)
        with guarded(f"starting to deliver to {delivery.sink.name}"):
            delivery.save()
            courier_of(delivery).add(delivery)

    def _links(self, asking: Delivery) -> dict[str, str]:
        """A notifier gives the trackers a moment to make their runs, which a very short run would end without."""
        others, deadline_at = [each for each in self._deliveries if each is not asking], time.monotonic() + _LINK_WAIT_S
        for each in others:
            if not asking.is_saved and each.is_saved and courier_of(each).health == "well":
                each.tried.wait(deadline_at - time.monotonic())
        return {each.sink.name: each.sink.link for each in others if each.sink.link}
