"""Estimates the work of a scikit-learn call, through pipelines, searches and ensembles."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from e2am_track.patches import Patches
from e2am_track.profiler.estimator_calls import FITS, counted_by, intercept
from e2am_track.profiler.estimator_formulas import FORMULAS, Data
from e2am_track.profiler.hooks import Current
from e2am_track.profiler.tally import BACKWARD, FORWARD, NOTHING, Doubt, Tally, cost_of, pack, plus

_ESTIMATED = ("estimated", "scikit-learn's work is estimated from the sizes of the data and the fitted model")
_SEARCHES = {"GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV"}
_ENSEMBLES = {
    *("MultiOutputClassifier", "MultiOutputRegressor", "OneVsRestClassifier", "VotingClassifier", "VotingRegressor"),
    *("AdaBoostClassifier", "AdaBoostRegressor", "BaggingClassifier", "BaggingRegressor"),
}
_KNOWN = {"Pipeline", "ColumnTransformer", "FeatureUnion", *_SEARCHES, *_ENSEMBLES, *FORMULAS}
_PROPORTIONAL = ("n_estimators", "n_clusters")  # settings to which a candidate's work is proportional


class _Unknown(Exception):
    """Says what has no formula."""


def install(patches: Patches, current: Current) -> None:
    """Count the calls of each estimator that a run watches."""

    @contextmanager
    def around(estimator: Any, method: str, X: Any) -> Iterator[None]:
        yield
        if (tally := current()) is not None and any(each.estimator is estimator for each in tally.chain()):
            tally.count_estimator(estimator, method, X)

    intercept(patches, around)


def count_call(tally: Tally, estimator: Any, method: str, X: Any) -> None:
    counted = counted_by()
    if not (tallies := [each for each in tally.chain() if each not in counted and each.count_flops]):
        return
    counted.update(tallies)
    data, cost = _data(X), NOTHING
    doubt: Doubt = _ESTIMATED
    try:
        if data is None:
            raise _Unknown(f"the size of a {type(X).__name__} is not known")
        bits = 32 if getattr(X, "dtype", None) == np.float32 else 64
        if method in FITS:
            operations = round(_fit(estimator, data) / _earlier_epochs(estimator, method))
            cost = cost_of(BACKWARD, operations, operations * bits)
        if method not in ("fit", "partial_fit"):
            operations = round(_apply(estimator, data))
            cost = plus(cost, cost_of(FORWARD, operations, operations * bits))
    except _Unknown as unknown:
        doubt = ("partial", str(unknown))
    for each in tallies:
        each.add(pack(cost), doubt, alone=True)
        if data is not None and method in FITS:
            each.add_trained(int(data.rows), 0, alone=True)
        elif data is not None:
            each.add_inferred(id(estimator), int(data.rows), 0, alone=True)
    if method in FITS or "model" not in tally.details():
        tally.describe(model=type(estimator).__name__, device="cpu")


def _earlier_epochs(estimator: Any, method: str) -> float:
    """`partial_fit` makes one pass, whatever total an estimator reports."""
    return max(1.0, float(np.mean(getattr(estimator, "n_iter_", 1)))) if method == "partial_fit" else 1.0


def _data(X: Any) -> Data | None:
    shape = getattr(X, "shape", None)
    if shape is None and isinstance(X, list | tuple) and X:
        shape = (len(X), len(X[0]) if isinstance(X[0], list | tuple | np.ndarray) else 1)
    if not shape or not shape[0]:
        return None
    features = shape[1] if len(shape) > 1 else 1
    return Data(shape[0], features, X.nnz if hasattr(type(X), "nnz") else shape[0] * features)


def _family(estimator: Any) -> str:
    """A user's subclass counts as its base. The library's own do not: LogisticRegressionCV is many fits."""
    for base in type(estimator).__mro__:
        if base.__module__.startswith(("sklearn.", "xgboost.", "lightgbm.")):
            if base.__name__ in _KNOWN:
                return base.__name__
            break
    raise _Unknown(f"{type(estimator).__name__} has no formula")


def _fit(estimator: Any, data: Data) -> float:
    family = _family(estimator)
    if family in FORMULAS:
        return FORMULAS[family][0](estimator, data)
    if family in _SEARCHES:
        return _search(estimator, data)
    parts = list(_parts(estimator, family, data))
    feeding = parts[:-1] if family == "Pipeline" else []
    return sum(_fit(*part) for part in parts) + sum(_apply(*part) for part in feeding)


def _apply(estimator: Any, data: Data) -> float:
    family = _family(estimator)
    if family in FORMULAS:
        return FORMULAS[family][1](estimator, data)
    return sum(_apply(*part) for part in _parts(estimator, family, data))


def _parts(estimator: Any, family: str, data: Data) -> Iterator[tuple[Any, Data]]:
    """The fitted estimators inside one, each with the data that it is given."""
    if family == "Pipeline":
        previous = None
        for _, step in estimator.steps:
            if _is_estimator(step):
                data = data if previous is None else _output(previous, data, step)
                yield step, data
                previous = step
    elif family == "ColumnTransformer":
        for _, member, _ in estimator.transformers_:
            if _is_estimator(member) and (columns := getattr(member, "n_features_in_", 0)):
                yield member, Data(data.rows, columns, data.stored * columns / data.features)
    elif family == "FeatureUnion":
        yield from ((member, data) for _, member in estimator.transformer_list if _is_estimator(member))
    elif family in _SEARCHES:
        yield estimator.best_estimator_, data
    else:
        yield from ((member, data) for member in estimator.estimators_)


def _is_estimator(step: Any) -> bool:
    """Not "passthrough" or "drop", in any of the forms that they take."""
    passes_through = type(step).__name__ == "FunctionTransformer" and step.func is None
    return step is not None and not isinstance(step, str) and not passes_through


def _output(transformer: Any, data: Data, receiver: Any) -> Data:
    family, features = _family(transformer), getattr(receiver, "n_features_in_", data.features)
    encodes = family == "OneHotEncoder" and transformer.sparse_output
    if encodes or getattr(transformer, "sparse_output_", False):
        return Data(data.rows, features, data.stored)
    return data if features == data.features else Data.dense(data.rows, features)


def _search(search: Any, data: Data) -> float:
    """The candidates are not kept, so each is taken to cost what the best one does, on a fold's share of the rows."""
    if not hasattr(search, "best_estimator_"):
        raise _Unknown(f"{type(search).__name__} with refit=False keeps no fitted model to count")
    best, folds, results = search.best_estimator_, search.n_splits_, search.cv_results_
    whole = _fit(best, data)
    training_share = 1 - 1 / folds if folds > 1 else 0.75
    one = folds * (whole * training_share + _apply(best, data.with_rows(data.rows * (1 - training_share))))
    total = whole
    for index, candidate in enumerate(results["params"]):
        scale = results["n_resources"][index] / data.rows if getattr(search, "resource", "") == "n_samples" else 1.0
        for name, value in candidate.items():
            if name.endswith(_PROPORTIONAL) and value and search.best_params_.get(name):
                scale *= value / search.best_params_[name]
        total += one * scale
    return total
