"""Predicts a call's cost at new sizes from the sizes that were counted.

Matrix work is a polynomial in the input's sizes: batch × (a × length + b × length²) for a transformer. A prediction is
made only where the counted points determine it, and only once spare points have confirmed the fit.
"""

from collections.abc import Mapping
from itertools import combinations_with_replacement
from math import prod
from operator import mul

import numpy as np

from e2am_track.profiler.tally import Cost

Sizes = tuple[int, ...]
_EXACT, _CLOSE, _ROUGH = 1e-9, 2e-3, 0.2  # relative errors
_ENOUGH_POINTS = 48  # past this a rough fit is better than counting for ever


class Fit:
    def __init__(self, points: Mapping[Sizes, Cost]) -> None:
        columns = list(zip(*points, strict=True))
        self._first = next(iter(points))
        # Sizes that have always been equal, such as the length of the ids and of the mask, are one variable.
        self._twin = [columns.index(column) if len(set(column)) > 1 else None for column in columns]
        self._variables = sorted({twin for twin in self._twin if twin is not None})
        self._largest = [max(map(abs, columns[variable])) for variable in self._variables]
        degree = 3 if len(self._variables) <= 4 else 2 if len(self._variables) <= 6 else 1
        self._terms = [
            term
            for order in range(degree + 1)
            for term in combinations_with_replacement(range(len(self._variables)), order)
            if all(term.count(variable) <= 2 for variable in term)
        ]
        costs = np.array(list(points.values()), dtype=float)
        totals = np.maximum(costs[:, ::2].sum(axis=1, keepdims=True), 1.0)
        weights = totals.max() / totals  # errors are relative
        design = np.array([self._features(sizes) for sizes in points])
        left, strengths, right = np.linalg.svd(design * weights)
        rank = int((strengths > strengths[0] * 1e-11).sum())
        coefficients = right[:rank].T @ (left[:, :rank].T @ (costs * weights) / strengths[:rank, None])
        self._unseen = right[rank:].tolist()  # the mixes of terms about which the points say nothing
        self._rates: list[list[float]] = [rates if any(rates) else [] for rates in coefficients.T.tolist()]
        errors = np.abs(design @ coefficients - costs)[:, ::2].sum(axis=1, keepdims=True) / totals
        spare = len(points) - rank
        self.exact = spare >= 1 and errors.max() < _EXACT
        self.trusted = (
            self.exact
            or (spare >= 4 and errors.max() < _CLOSE)
            or (spare >= 4 and len(points) >= _ENOUGH_POINTS and errors.mean() < _ROUGH)
        )

    def _features(self, sizes: Sizes) -> list[float]:
        scaled = [sizes[variable] / largest for variable, largest in zip(self._variables, self._largest, strict=True)]
        return [prod([scaled[variable] for variable in term]) for term in self._terms]

    def predict(self, sizes: Sizes) -> Cost | None:
        """None where the counted points do not determine the cost."""
        if not self.trusted:
            return None
        for size, twin, first in zip(sizes, self._twin, self._first, strict=True):
            if size != (first if twin is None else sizes[twin]):
                return None
        reach = 3 if self.exact else 1.1  # far out, a window or a chunk size may set in
        if any(abs(sizes[each]) > reach * top for each, top in zip(self._variables, self._largest, strict=True)):
            return None
        # Plain Python: between two steps, numpy would cost more in cache misses than it saves.
        features = self._features(sizes)
        if any(abs(sum(map(mul, direction, features))) > 1e-8 for direction in self._unseen):
            return None
        cost = tuple([round(sum(map(mul, rates, features))) for rates in self._rates])
        return cost if min(cost) >= 0 else None
