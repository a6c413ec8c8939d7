"""What other code expects of a scikit-learn estimator: fitting on a tree, overriding a search, setting attributes."""

import copy

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors as sklearn_neighbors

import nearkin

rng = np.random.default_rng(0)
X, QUERIES, y = rng.random((60, 2)), rng.random((9, 2)), rng.integers(3, size=60)


@pytest.mark.parametrize("package", [nearkin, sklearn_neighbors], ids=["nearkin", "sklearn"])
@pytest.mark.parametrize(
    "options",
    [
        {"metric": "haversine"},
        {"metric": "chebyshev"},
        {"metric": "canberra"},
        {"p": 3},
        {"p": 3, "w": np.array([1.0, 5.0])},
        {"metric": "seuclidean", "V": np.array([1.0, 5.0])},
        {"metric": "mahalanobis", "V": np.array([[2.0, 1.0], [1.0, 3.0]])},
        {"metric": lambda a, b: np.abs(a - b).sum()},
    ],
    ids=lambda options: "-".join(value if isinstance(value, str) else name for name, value in options.items()),
)
def test_fit_on_a_tree_uses_its_metric(package, options):
    expected = sklearn_neighbors.BallTree(X, **options).query(QUERIES, 5)
    assert_allclose(nearkin.NearestNeighbors().fit(package.BallTree(X, **options)).kneighbors(QUERIES), expected)


@pytest.mark.parametrize("package", [nearkin, sklearn_neighbors], ids=["nearkin", "sklearn"])
def test_fit_on_an_estimator_uses_its_metric(package):
    fitted = package.NearestNeighbors(metric="manhattan").fit(X)
    assert_allclose(nearkin.NearestNeighbors().fit(fitted).kneighbors(QUERIES), fitted.kneighbors(QUERIES))


def test_explicit_metric_overrides_that_of_an_estimator_without_a_tree():
    model = nearkin.NearestNeighbors(metric="cosine").fit(nearkin.NearestNeighbors().fit(X))
    assert model.effective_metric_ == "cosine"


def test_refit_on_an_array_restores_the_estimators_metric():
    model = nearkin.KNeighborsRegressor().fit(nearkin.KDTree(X, p=1), y)
    assert model.effective_metric_ == "manhattan"
    assert model.fit(X, y).effective_metric_ == "euclidean"


@pytest.mark.parametrize("include_self", [True, False])
def test_graph_of_a_tree_uses_its_metric(include_self):
    options = {"mode": "distance", "include_self": include_self}
    graph = nearkin.kneighbors_graph(nearkin.KDTree(X, p=1), 3, **options)
    assert_allclose(graph.toarray(), sklearn_neighbors.kneighbors_graph(X, 3, p=1, **options).toarray())


def make_subclass(package, name):
    """Return a subclass whose searches swap the queries' columns, and whose `kneighbors` reverses its results."""

    class Subclass(getattr(package, name)):
        def kneighbors(self, X=None, n_neighbors=None, return_distance=True):
            distances, rows = super().kneighbors(X if X is None else X[:, ::-1], n_neighbors)
            step = 1 if name == "LocalOutlierFactor" else -1
            return (distances[:, ::step], rows[:, ::step]) if return_distance else rows[:, ::step]

        def radius_neighbors(self, X=None, *args, **kwargs):
            return super().radius_neighbors(X if X is None else X[:, ::-1], *args, **kwargs)

    return Subclass


@pytest.mark.parametrize("queries", [QUERIES, QUERIES[:1], None], ids=["batch", "one row", "training rows"])
@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: 1 / (1 + distances)])
@pytest.mark.parametrize(
    ("name", "k_or_radius", "method"),
    [
        ("KNeighborsClassifier", 5, "predict_proba"),
        ("KNeighborsRegressor", 5, "predict"),
        ("RadiusNeighborsClassifier", 0.4, "predict_proba"),
        ("RadiusNeighborsRegressor", 0.4, "predict"),
    ],
)
def test_prediction_uses_an_overridden_search(name, k_or_radius, method, weights, queries):
    actual, expected = (
        getattr(make_subclass(package, name)(k_or_radius, weights=weights).fit(X, y * 1.0), method)(queries)
        for package in (nearkin, sklearn_neighbors)
    )
    assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize("weights", ["gaussian", "linear"])
def test_delegating_override_keeps_sample_weights_and_row_numbers(weights):
    class Delegating(nearkin.KNeighborsRegressor):
        def kneighbors(self, *args, **kwargs):
            return super().kneighbors(*args, **kwargs)

    actual, expected = (
        estimator(9, weights=weights).fit(X, y, np.arange(60) % 4).remove([1, 7]).predict(QUERIES)
        for estimator in (Delegating, nearkin.KNeighborsRegressor)
    )
    assert_allclose(actual, expected)


def test_empty_neighborhood_from_an_override_gets_the_outlier_label():
    model = make_subclass(nearkin, "RadiusNeighborsClassifier")(0.3, outlier_label="most_frequent").fit(X, y)
    assert model.predict(np.array([[9.0, 9.0]])).tolist() == [np.bincount(y).argmax()]


def test_override_that_returns_an_unknown_row_is_rejected():
    model = nearkin.KNeighborsRegressor(1).fit(X, y)
    model.kneighbors = lambda X: (np.zeros((1, 1)), np.array([[60]]))
    with pytest.raises(ValueError, match="returned row 60"):
        model.predict(QUERIES[:1])


def test_outlier_scores_use_an_overridden_search():
    actual, expected = (
        make_subclass(package, "LocalOutlierFactor")(novelty=True).fit(X).score_samples(QUERIES)
        for package in (nearkin, sklearn_neighbors)
    )
    assert_allclose(actual, expected)


def test_radius_graph_uses_an_overridden_search():
    actual, expected = (
        make_subclass(package, "NearestNeighbors")(radius=0.3).fit(X).radius_neighbors_graph(QUERIES, mode="distance")
        for package in (nearkin, sklearn_neighbors)
    )
    assert_allclose(actual.toarray(), expected.toarray())


@pytest.mark.parametrize("estimator", [nearkin.AutoKNNClassifier, nearkin.AutoKNNRegressor])
def test_feature_names_can_be_cleared_on_a_copy(estimator):
    """SHAP's KernelExplainer does this, and then predicts from arrays."""
    frame = pd.DataFrame(X, columns=["a", "b"])
    model = estimator(plain=True, k=3).fit(frame, y)
    predict = copy.deepcopy(model.predict)
    predict.__self__.feature_names_in_ = None
    assert_array_equal(predict(X), model.predict(frame))
    assert model.feature_names_in_.tolist() == ["a", "b"]
