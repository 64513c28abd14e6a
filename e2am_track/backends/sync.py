"""Sends what finished or killed runs could not, for `e2am sync`."""

import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from e2am_track.backends.registry import sink_class
from e2am_track.records.folder import JOURNAL, is_running, read_ledger, read_limited
from e2am_track.run.delivery import SUFFIX, Delivery, state_path
from e2am_track.run.sink import Rejected, Sink


def pending_deliveries(run_dir: Path, new_sinks: Sequence[Sink]) -> Iterator[Delivery]:
    """The run's unfinished deliveries, and one for each of `new_sinks` of a kind that it has never been sent to."""
    for journal in sorted((run_dir / JOURNAL.parent).glob("*.jsonl")):
        states = {path: json.loads(read_limited(path)) for path in journal.parent.glob(f"{journal.stem}.*{SUFFIX}")}
        unfinished = {path: state for path, state in sorted(states.items()) if not state["done"]}
        wanted = [sink for sink in new_sinks if journal.name == JOURNAL.name]
        wanted = [sink for sink in wanted if all(state["sink"] != sink.name for state in states.values())]
        if not unfinished and not wanted:
            continue
        ledger = read_ledger(run_dir, journal.relative_to(run_dir))
        if is_running(ledger, run_dir):
            continue
        document = ledger.document("killed")
        for path, state in unfinished.items():
            delivery = Delivery(sink_class(state["sink"])(**state["address"]).bind(), ledger, path)
            delivery.restore(state, document)
            yield delivery
        for number, sink in enumerate(wanted, len(states)):
            delivery = Delivery(sink.bind(), ledger, state_path(journal, number, sink))
            delivery.close(document)
            yield delivery


def deliver(delivery: Delivery) -> None:
    """Raises what the sink raises."""
    while not delivery.done:
        try:
            delivery.advance()
        except Rejected:  # given up after a few attempts, so this ends
            time.sleep(0.2)
    delivery.flush(exiting=True)
