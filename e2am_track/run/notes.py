"""Metrics, phases and epochs. The training thread notes when they happened; the sampler adds their energy later."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from e2am_track.records.journal import Record
from e2am_track.records.schema import finite
from e2am_track.run.timeline import Timeline
from e2am_track.safety import warn_once

MAX_NAMES = 1000  # of metrics, and of phases
MAX_NAME_CHARACTERS = 250
_WHOLE_POINTS = 1000  # per metric; after these, each journal row keeps its lowest, highest and last
_MAX_SPANS = 2000

_Point = tuple[float, int, float, float]  # time_s, step, value, energy_j


def as_numbers(metrics: Mapping[Any, Any], complain: bool) -> dict[str, float]:
    """The finite numbers among the metrics. Nested mappings become `outer/inner`."""
    numbers: dict[str, float] = {}
    for name, value in metrics.items():
        if type(value) is not float:
            if isinstance(value, Mapping):
                numbers |= as_numbers({f"{name}/{inner}": item for inner, item in value.items()}, complain)
                continue
            try:
                value = float(value.item() if hasattr(value, "item") else value)
            except (TypeError, ValueError, RuntimeError, OverflowError):
                if complain and value is not None:
                    warn_once("log", f"{name!r} is a {type(value).__name__}, not a number, and is not recorded.")
                continue
        if finite(value) is not None:
            numbers[str(name)[:MAX_NAME_CHARACTERS]] = value
    return numbers


class Stretch:
    """A phase or an epoch, as a context manager. Its name is None for the next epoch."""

    def __init__(self, note: Callable[[str, "Stretch"], None], name: str | None, is_epoch: bool) -> None:
        self._note, self.name, self.is_epoch = note, name, is_epoch

    def __enter__(self) -> None:
        self._note("enter", self)

    def __exit__(self, *exception: object) -> None:
        self._note("exit", self)


class _Bucket:
    """One metric's points that are not in the journal yet."""

    def __init__(self, ours: bool) -> None:
        self.ours, self.count = ours, 0
        self.points: list[_Point] = []
        self.extremes: list[_Point] = []

    def add(self, point: _Point) -> None:
        self.count += 1
        if self.count <= _WHOLE_POINTS:
            self.points.append(point)
        elif not self.extremes:
            self.extremes = [point] * 3
        else:
            low, high, _ = self.extremes
            self.extremes = [point if point[2] < low[2] else low, point if point[2] > high[2] else high, point]

    def take(self) -> list[_Point]:
        points, self.points, self.extremes = self.points + sorted(set(self.extremes)), [], []
        return points


class Notes:
    def __init__(self, timeline: Timeline) -> None:
        self.queue: deque[tuple[float, str, Any]] = deque()
        self._timeline = timeline
        self._buckets: dict[str, _Bucket] = {}
        self._open: dict[Stretch, tuple[float, float]] = {}
        self._phases: dict[str, tuple[int, float, float]] = {}
        self._records: list[Record] = []
        self._epochs = self._spans = 0

    def add(self, kind: str, payload: Any, at: float | None = None) -> None:
        """Safe on any thread. A "log" has (numbers, step, ours), an "enter" or "exit" a Stretch, a "record" itself."""
        self.queue.append((at or time.monotonic(), kind, payload))

    def settle(self) -> None:
        """Work out the energy of every note up to the latest sample."""
        timeline, queue = self._timeline, self.queue
        until_at = timeline.latest[0]
        while queue and queue[0][0] <= until_at:
            at, kind, payload = queue.popleft()
            moment = max(0.0, at - timeline.started_at), timeline.energy_j(at)
            if kind == "log":
                self._log(moment, *payload)
            elif kind == "record":
                self._records.append(payload)
            elif kind == "enter":
                self._open[payload] = moment
            elif payload in self._open:
                self._close(payload, moment)

    def close_all(self, time_s: float, energy_j: float) -> None:
        for stretch in list(self._open):
            self._close(stretch, (time_s, energy_j))

    def phase_totals(self, time_s: float, energy_j: float) -> dict[str, tuple[int, float, float]]:
        """Entries, seconds and joules by name, with what the open phases have used so far."""
        totals = dict(self._phases)
        starts = {str(each.name): start for each, start in reversed(self._open.items()) if not each.is_epoch}
        for name, start in starts.items():
            _add_entry(totals, name, start, (time_s, energy_j))
        return totals

    def take_records(self, time_s: float, energy_j: float) -> Iterator[Record]:
        """What is new, placed no later than the given moment."""
        records, self._records = self._records, []
        yield from records
        for name, bucket in self._buckets.items():
            if bucket.points or bucket.extremes:
                points = [(min(t, time_s), step, value, min(e, energy_j)) for t, step, value, e in bucket.take()]
                yield {"type": "log", "key": name, "ours": bucket.ours, "points": points}

    def _log(self, moment: tuple[float, float], numbers: dict[str, float], step: int | None, ours: bool) -> None:
        for name, value in numbers.items():
            if name not in self._buckets:
                if len(self._buckets) >= MAX_NAMES:
                    warn_once("names", f"only the first {MAX_NAMES} metric names of a run are recorded.")
                    continue
                self._buckets[name] = _Bucket(ours)
            bucket = self._buckets[name]
            bucket.add((moment[0], bucket.count if step is None else step, value, moment[1]))

    def _close(self, stretch: Stretch, end: tuple[float, float]) -> None:
        start = self._open.pop(stretch)
        for other, its_start in self._open.items():
            if other.name == stretch.name and not (other.is_epoch or stretch.is_epoch):  # overlapping entries are one
                self._open[other] = min(start, its_start)
                return
        span = {"start_s": start[0], "end_s": max(start[0], end[0]), "energy_j": max(0.0, end[1] - start[1])}
        if stretch.is_epoch:
            self._epochs += 1
            self._records.append({"type": "epoch", "name": stretch.name or str(self._epochs), **span})
            return
        _add_entry(self._phases, str(stretch.name), start, end)
        self._spans += 1
        if self._spans <= _MAX_SPANS:
            self._records.append({"type": "span", "name": stretch.name, **span})


def _add_entry(
    totals: dict[str, tuple[int, float, float]], name: str, start: tuple[float, float], end: tuple[float, float]
) -> None:
    name = name if name in totals or len(totals) < MAX_NAMES else "other"
    count, duration_s, energy_j = totals.get(name, (0, 0.0, 0.0))
    totals[name] = count + 1, duration_s + max(0.0, end[0] - start[0]), energy_j + max(0.0, end[1] - start[1])
