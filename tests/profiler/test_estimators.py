import inspect
import pickle
from contextlib import contextmanager

import numpy as np
import pytest
from scipy import sparse
from sklearn import cluster, decomposition, ensemble, linear_model, neighbors, preprocessing, svm, tree
from sklearn.base import BaseEstimator, clone
from sklearn.compose import ColumnTransformer
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

from e2am_track.patches import Patches
from e2am_track.profiler.estimator_calls import intercept
from tests.profiler.support import counting, model_flops

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS, FEATURES = 60, 8
X = np.random.default_rng(0).random((ROWS, FEATURES))
LABELS = np.arange(ROWS) % 3


def work(estimator, data=X, labels=LABELS):
    """Operations to predict and to fit."""
    with counting(estimator) as tally:
        estimator.fit(data, labels)
        getattr(estimator, "predict" if hasattr(estimator, "predict") else "transform")(data)
    assert (tally.totals()["samples"], tally.details()["flops_label"]) == (data.shape[0], "estimated")
    assert tally.totals()["flops"] == sum(model_flops(tally))
    return model_flops(tally)


def test_textbook_counts():
    values = ROWS * FEATURES
    assert work(linear_model.SGDClassifier(max_iter=7, tol=None)) == (2 * values * 3, 7 * 4 * values * 3)
    assert work(preprocessing.StandardScaler()) == (2 * values, 4 * values)
    assert work(neighbors.KNeighborsClassifier(algorithm="brute"))[0] == 2 * values * ROWS
    assert work(tree.DecisionTreeClassifier(max_depth=1)) == (ROWS, round(values * np.log2(ROWS)))
    assert work(cluster.KMeans(4))[0] == work(decomposition.PCA(4))[0] == 2 * values * 4
    assert work(MLPClassifier((5,), max_iter=3)) == (2 * ROWS * (40 + 15), 3 * 2 * ROWS * (2 * 40 + 3 * 15))


@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.LinearRegression(),
        linear_model.LogisticRegression(),
        svm.SVC(),
        ensemble.RandomForestClassifier(3, random_state=0),
        ensemble.GradientBoostingClassifier(n_estimators=2),
        ensemble.HistGradientBoostingRegressor(max_iter=2, min_samples_leaf=2),
        ensemble.AdaBoostClassifier(n_estimators=2),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_more_rows_cost_more(estimator):
    small, large = work(estimator, X[:15], LABELS[:15]), work(estimator)
    assert 0 < 2 * small[0] < large[0]
    assert 0 < 2 * small[1] < large[1]


def test_sparse_input_costs_its_entries():
    data = sparse.csr_matrix(X * (X > 0.8))
    model = make_pipeline(preprocessing.MaxAbsScaler(), linear_model.SGDRegressor(max_iter=5, tol=None))
    assert work(model, data) == ((2 + 2) * data.nnz, (2 + 2 + 5 * 4) * data.nnz)


def test_composites_add_up_their_parts():
    scaler, reducer, ridge = preprocessing.StandardScaler(), decomposition.PCA(3), linear_model.Ridge()
    parts = [work(scaler, X[:, :5]), work(reducer), work(ridge, X[:, :3])]
    columns = ColumnTransformer([("scale", scaler, list(range(5)))], remainder="passthrough")
    predict, fit = work(make_pipeline(columns, reducer, "passthrough", ridge))
    assert predict == sum(part[0] for part in parts)
    assert fit == sum(parts[0]) + sum(parts[1]) + parts[2][1]
    assert work(MultiOutputRegressor(ridge), labels=X[:, :2]) == pytest.approx(
        [2 * each for each in work(ridge)], abs=1
    )


def test_a_search_costs_every_candidate_on_every_fold():
    model = linear_model.SGDRegressor(max_iter=5, tol=None)
    predict, fit = work(model)
    assert work(GridSearchCV(model, {"alpha": [0.1, 0.2]}, cv=3)) == (predict, 2 * (2 * fit + predict) + fit)


@pytest.mark.parametrize(
    "model", [GaussianProcessClassifier(optimizer=None), make_pipeline(decomposition.NMF(2), svm.SVC())]
)
def test_an_unknown_estimator_works_and_gives_no_number(model):
    with counting(model) as tally:
        assert len(model.fit(X, LABELS).predict(X)) == ROWS
    assert tally.totals() == {"samples": ROWS}
    assert "has no formula" in tally.details()["flops_reason"]


def test_a_watched_estimator_is_unchanged():
    model = svm.SVC()
    signature = inspect.signature(model.fit)
    with counting(model):
        assert inspect.signature(model.fit) == signature
        assert not hasattr(model, "predict_proba")
        stored = pickle.dumps((model.fit(X, LABELS), model.predict))
        assert vars(clone(model)) == vars(svm.SVC())
    assert b"e2am" not in stored
    assert "__getattribute__" not in vars(BaseEstimator)


def test_two_interceptors_see_only_outermost_calls_and_count_once():
    model, calls, patches = ensemble.RandomForestClassifier(4, n_jobs=2, random_state=0), [], Patches()
    expected = work(model)

    @contextmanager
    def around(estimator, method, data):
        calls.append((estimator, method, data is X))
        yield
        tally.count_estimator(estimator, method, data)

    intercept(patches, around)
    try:
        with counting(model) as tally:
            model.fit(X, LABELS).predict(X=X)
            with pytest.raises(ValueError, match="features"):
                model.predict(X[:, :2])
    finally:
        patches.undo()
    assert calls == [(model, "fit", True), (model, "predict", True), (model, "predict", False)]
    assert model_flops(tally) == expected
