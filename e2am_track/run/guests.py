"""The runs of the programs that `e2am run` starts, which write their journals into its folder."""

import os
from contextlib import suppress
from pathlib import Path

from e2am_track.records.document import COUNTS
from e2am_track.records.folder import JOURNAL
from e2am_track.records.journal import JournalReader, Record
from e2am_track.run.notes import Stretch
from e2am_track.run.recorder import Recorder, Totals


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
        if ("counts" if kind in ("sample", "end") else "notes") in start["also_in_parent"]:
            return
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
