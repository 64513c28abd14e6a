"""Remembers what one kind of call costs, and decides when it must be counted again."""

from e2am_track.profiler.fit import Fit, Sizes
from e2am_track.profiler.tally import Cost, Doubt, Tally, pack, unpack

Answer = tuple[int, Doubt | None]  # a packed cost, and why it may be off
_FITTED = ("extrapolated", "some input sizes were fitted from the sizes that were counted")
_SAMPLED = ("extrapolated", "the work depends on the data, and a sample of the calls was counted")
_LONGEST_GAP = 1024
_ALL_COUNTED, _SAMPLING_GAP = 64, 31  # for work that varies. A prime, so as not to fall in step with a cycle.
_MAX_POINTS, _MAX_REMEMBERED, _WINDOW = 128, 20_000, 64


class Meter:
    """Calls of one kind differ only in their sizes. Repeats are recounted ever more rarely while they agree."""

    def __init__(self) -> None:
        self.doubts: set[Doubt] = set()
        self.told: Tally | None = None  # the last run that was told of these
        self.varies = False
        self._answers: dict[Sizes, Answer] = {}
        self._counts: dict[Sizes, list[Cost]] = {}
        self._fit: Fit | None = None
        self._gap = self._until_recount = self._patience = 1
        self._surprises = self._agreements = 0
        self._skipped = False  # some calls may have been answered from memory

    def recall(self, sizes: Sizes) -> Answer | None:
        """None if this call must be counted."""
        self._until_recount -= 1
        return (self._answers.get(sizes) or self._predict(sizes)) if self._until_recount > 0 else None

    def hurry(self) -> None:
        """Something hints that a call did other work than when it was counted."""
        if self._until_recount > self._patience:  # hints that keep coming, as from experts, are followed ever less
            self._until_recount, self._patience = self._patience, min(_LONGEST_GAP // 4, 2 * self._patience + 1)

    def _predict(self, sizes: Sizes) -> Answer | None:
        if len(self._counts) < 2:
            return None
        self._fit = self._fit or Fit({each: _mean(counts) for each, counts in self._counts.items()})
        if (cost := self._fit.predict(sizes)) is None:
            return None
        if len(self._answers) >= _MAX_REMEMBERED:
            self._forget_predictions()
        # A number that makes no difference, such as the batch's index, leaves nothing to extrapolate.
        repeat = self._fit.exact and any(cost == counts[-1] for counts in self._counts.values())
        answer = self._answers[sizes] = (pack(cost), _SAMPLED if self.varies else None if repeat else _FITTED)
        return answer

    def _forget_predictions(self) -> None:
        self._answers = {sizes: answer for sizes, answer in self._answers.items() if sizes in self._counts}

    def learn(self, sizes: Sizes, cost: Cost, wary: bool = False, settled: bool = False) -> Doubt | None:
        """Take a count. `wary`: it may depend on the data. `settled`: a recount would be no better.

        Returns a doubt if the count shows that earlier answers may have been wrong.
        """
        counts = self._counts.get(sizes)
        self._skipped |= self._gap > 1
        expected = (pack(counts[-1]), None) if counts else self._answers.get(sizes) or self._predict(sizes)
        surprised = expected is not None and not _agree(cost, unpack(expected[0]), 0 if counts else 0.005)
        if surprised:
            self._surprises, self._agreements = self._surprises + 1, 0
            self.varies |= counts is not None
            self._gap = 1 if self._surprises < _ALL_COUNTED else _SAMPLING_GAP
        elif expected is not None:
            self._agreements += 1
            if self.varies and self._agreements >= 16:  # it changed once, and has stayed that way
                self.varies, self._surprises = False, 0
                self._counts, self._answers, self._fit, counts = {}, {}, None, None
            if not self.varies:
                self._gap = min(
                    _LONGEST_GAP, self._gap + 1 if wary and self._gap < 4 else self._gap * (2 if wary else 8)
                )
        self._until_recount = 1 << 62 if settled else self._gap
        if counts is None and len(self._counts) >= _MAX_POINTS:
            del self._counts[next(iter(self._counts))]
        if surprised or expected is None or (self._fit is not None and not self._fit.exact):
            self._fit = None
        if surprised:
            self._forget_predictions()
        counts = self._counts[sizes] = [*(counts or ())[-_WINDOW:], cost]
        self._answers[sizes] = (pack(_mean(counts)), _SAMPLED) if self.varies else (pack(cost), None)
        return _SAMPLED if surprised and self.varies and self._skipped else None


def _agree(cost: Cost, expected: Cost, tolerance: float) -> bool:
    return abs(sum(cost[::2]) - sum(expected[::2])) <= tolerance * sum(cost[::2])


def _mean(costs: list[Cost]) -> Cost:
    return costs[0] if len(costs) == 1 else tuple(sum(column) // len(costs) for column in zip(*costs, strict=True))
