"""The Pareto front of quality against energy."""

from collections.abc import Hashable, Sequence

from e2am_track.green.quality import is_loss


def merit(metric: str | None, quality: float | None, value: float | None) -> float | None:
    """A run's quality on a scale where more is better: its 0..1 score if it has one, and a loss negated."""
    if quality is not None or value is None:
        return quality
    return -value if is_loss(metric or "") else value


def pareto_front(points: Sequence[tuple[Hashable, float | None, float | None]]) -> set[int]:
    """Of (group, energy, merit) points, the indices of those that no other in their group beats.

    One point beats another if it is as good in both respects and better in one. Unknown points are on no front.
    """
    known = [(e, -m, index) for index, (_, e, m) in enumerate(points) if e is not None and m is not None]
    leaders: dict[Hashable, tuple[float, float]] = {}
    front = set()
    for energy, shortfall, index in sorted(known):
        group = points[index][0]
        if group not in leaders or shortfall < leaders[group][1] or (energy, shortfall) == leaders[group]:
            leaders[group] = (energy, shortfall)
            front.add(index)
    return front
