"""Textbook operation counts for scikit-learn's single estimators, from what a fitted one says about itself.

A multiply-accumulate is 2 operations and a comparison is 1.
"""

from collections.abc import Callable
from math import log2
from typing import Any, NamedTuple

import numpy as np


class Data(NamedTuple):
    rows: float
    features: int
    stored: float  # rows × features, or the entries of a sparse matrix

    @classmethod
    def dense(cls, rows: float, features: int) -> "Data":
        return cls(rows, features, rows * features)

    @property
    def sparse(self) -> bool:
        return self.stored < self.rows * self.features

    def with_rows(self, rows: float) -> "Data":
        return Data(rows, self.features, self.stored * rows / max(self.rows, 1))


Count = Callable[[Any, Data], float]
FORMULAS: dict[str, tuple[Count, Count]] = {}  # class name -> fitting, and predicting or transforming


def _register(names: str, fit: Count, apply: Count) -> None:
    FORMULAS.update(dict.fromkeys(names.split(), (fit, apply)))


def _outputs(model: Any) -> int:
    return model.coef_.shape[0] if model.coef_.ndim > 1 else 1


def _iterations(model: Any) -> float:
    return max(1.0, float(np.mean(model.n_iter_)))


def _linear(model: Any, data: Data) -> float:
    return 2 * data.stored * _outputs(model)


def _descent(model: Any, data: Data) -> float:
    """Each iteration or epoch makes one product for the predictions and one for the gradient."""
    return 2 * _iterations(model) * _linear(model, data)


def _least_squares(model: Any, data: Data) -> float:
    if getattr(model, "n_iter_", None) is not None:
        return _descent(model, data)
    short, long = sorted((data.rows, data.features))
    if data.sparse:  # conjugate gradients, which do not report their iterations and rarely need more than these
        return 2 * min(short, 100) * _linear(model, data)
    return 2 * long * short**2 + 2 * short**3 / 3 + _linear(model, data)


_register("LinearRegression Ridge RidgeClassifier", _least_squares, _linear)
_register(
    "LogisticRegression Lasso ElasticNet LinearSVC LinearSVR SGDClassifier SGDRegressor SGDOneClassSVM Perceptron "
    "PassiveAggressiveClassifier PassiveAggressiveRegressor HuberRegressor PoissonRegressor GammaRegressor "
    "TweedieRegressor",
    _descent,
    _linear,
)


def _log(count: float) -> float:
    return log2(max(count, 2))


def _neighbours(model: Any, data: Data) -> float:
    known = model.n_samples_fit_
    if model._fit_method != "brute":  # a tree prunes less with every dimension
        known = min(known, (model.leaf_size + model.n_neighbors * _log(known)) * 2 ** min(data.features / 2, 60))
    return 2 * data.stored * known


_register(
    "KNeighborsClassifier KNeighborsRegressor NearestNeighbors",
    lambda model, data: data.stored * (1 if model._fit_method == "brute" else _log(data.rows)),
    _neighbours,
)


def _depth(tree: Any) -> float:
    """How many splits the average training row met."""
    rows = tree.tree_.n_node_samples
    return float(rows[tree.tree_.children_left >= 0].sum() / rows[0])


def _grow(tree: Any, data: Data) -> float:
    """Every split sorts its rows by each feature that it tries."""
    rows = tree.tree_.n_node_samples[tree.tree_.children_left >= 0]
    sorting = float((rows * (np.log2(rows) if tree.splitter == "best" else 1)).sum())
    return sorting * tree.max_features_ * data.stored / (data.rows * data.features)


def _trees(model: Any) -> list[Any]:
    members = getattr(model, "estimators_", [model])
    return members.ravel().tolist() if isinstance(members, np.ndarray) else members


_register(
    "DecisionTreeClassifier DecisionTreeRegressor RandomForestClassifier RandomForestRegressor ExtraTreesClassifier "
    "ExtraTreesRegressor GradientBoostingClassifier GradientBoostingRegressor IsolationForest",
    lambda model, data: sum(_grow(tree, data) for tree in _trees(model)),
    lambda model, data: data.rows * sum(map(_depth, _trees(model))),
)


def _histogram_depth(model: Any) -> float:
    trees = [tree.nodes for iteration in model._predictors for tree in iteration]
    return sum(float(nodes["count"][nodes["is_leaf"] == 0].sum() / nodes["count"][0]) for nodes in trees)


_register(
    "HistGradientBoostingClassifier HistGradientBoostingRegressor",
    # Binning, then a gradient and a hessian for each value in the smaller child of each split.
    lambda model, data: data.stored * (_log(data.rows) + _histogram_depth(model)),
    lambda model, data: data.rows * _histogram_depth(model),
)


def _boosted_depth(model: Any) -> float:
    classes = getattr(model, "n_classes_", 1)
    depth = model.max_depth if (model.max_depth or 0) > 0 else _log(getattr(model, "num_leaves", 64))
    return (model.n_estimators or 100) * (classes if classes > 2 else 1) * depth


_register(
    "XGBClassifier XGBRegressor LGBMClassifier LGBMRegressor",
    lambda model, data: data.stored * (_log(data.rows) + _boosted_depth(model)),
    lambda model, data: data.rows * _boosted_depth(model),
)


def _kernel_rows(model: Any, data: Data) -> float:
    return 2 * (data.stored + data.rows) * len(model.support_)


_register(
    "SVC SVR NuSVC NuSVR OneClassSVM",
    # A row of the kernel for each support vector, and a sweep of the gradient for each iteration.
    lambda model, data: _kernel_rows(model, data) + 4 * data.rows * _iterations(model),
    _kernel_rows,
)


def _distances(model: Any, data: Data) -> float:
    return 2 * data.stored * model.n_clusters


def _k_means(model: Any, data: Data) -> float:
    seeding = 2 + _log(model.n_clusters) if isinstance(model.init, str) and model.init == "k-means++" else 0
    return model._n_init * (seeding + _iterations(model)) * _distances(model, data)


_register("KMeans", _k_means, _distances)
_register("MiniBatchKMeans", lambda model, data: getattr(model, "n_iter_", 1) * _distances(model, data), _distances)


def _projection(model: Any, data: Data) -> float:
    return 2 * data.stored * len(model.components_)


def _decompose(model: Any, data: Data) -> float:
    solver = getattr(model, "_fit_svd_solver", None) or getattr(model, "algorithm", "full")
    if solver in ("randomized", "arpack"):  # about five rounds of two products, with ten spare directions
        return 2 * 6 * 2 * data.stored * (len(model.components_) + 10)
    if solver == "covariance_eigh":
        return 2 * data.stored * data.features + 9 * data.features**3
    short, long = sorted((data.rows, data.features))
    return 6 * long * short**2 + 20 * short**3


_register("PCA TruncatedSVD IncrementalPCA", _decompose, _projection)


def _per_value(operations: int) -> Count:
    return lambda model, data: operations * data.stored


_register("StandardScaler", _per_value(4), _per_value(2))
_register("MinMaxScaler MaxAbsScaler", _per_value(2), _per_value(2))
_register("RobustScaler", lambda model, data: data.stored * _log(data.rows), _per_value(2))
_register("Normalizer", _per_value(0), _per_value(3))
_register("SimpleImputer Binarizer OneHotEncoder OrdinalEncoder", _per_value(1), _per_value(1))
_register("PolynomialFeatures", _per_value(0), lambda model, data: data.rows * model.n_output_features_)
_register("GaussianNB", _per_value(4), lambda model, data: 4 * data.stored * len(model.classes_))
_register(
    "MultinomialNB BernoulliNB ComplementNB",
    lambda model, data: 2 * data.stored * len(model.classes_),
    lambda model, data: 2 * data.stored * len(model.classes_),
)


def _layers(model: Any, data: Data) -> tuple[float, float]:
    first, *rest = model.coefs_
    return 2 * data.stored * first.shape[1], 2 * data.rows * sum(weights.size for weights in rest)


def _train_network(model: Any, data: Data) -> float:
    first, rest = _layers(model, data)
    return _iterations(model) * (2 * first + 3 * rest)  # the first layer passes no gradient back


_register("MLPClassifier MLPRegressor", _train_network, lambda model, data: sum(_layers(model, data)))
