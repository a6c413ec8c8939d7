"""The drop-in classifiers and regressors, against scikit-learn and a brute-force oracle."""

import math
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import vote_oracle
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn import neighbors as sklearn_neighbors
from sklearn.exceptions import NotFittedError

import nearkin
from nearkin import KNeighborsClassifier, KNeighborsRegressor


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("metric", [{}, {"p": 1}, {"p": 3}, {"metric": "cosine"}, {"metric": "manhattan"}])
@pytest.mark.parametrize("column_count", [3, 40])
def test_predictions_match_sklearn(weights, metric, column_count):
    rng = np.random.default_rng(0)
    X, Q, y = rng.normal(size=(300, column_count)), rng.normal(size=(50, column_count)), rng.integers(4, size=300)
    options = {"n_neighbors": 6, "weights": weights, **metric}
    model, expected = (
        KNeighborsClassifier(ties="first", **options).fit(X, y),
        sklearn_neighbors.KNeighborsClassifier(**options).fit(X, y),
    )
    for queries in (Q, None):
        assert_allclose(model.predict_proba(queries), expected.predict_proba(queries), atol=1e-9)
        assert_array_equal(model.predict(queries), expected.predict(queries))
        assert_array_equal(model.kneighbors(queries)[1], expected.kneighbors(queries)[1])
    assert_allclose(
        KNeighborsRegressor(**options).fit(X, y).predict(Q),
        sklearn_neighbors.KNeighborsRegressor(**options).fit(X, y).predict(Q),
    )


@pytest.mark.parametrize("name", ["optdigits", "pendigits"])
def test_score_reproduces_published_accuracies(name, data):
    published = pl.read_csv(data / "published.tsv", separator="\t").filter(dataset=name)
    table, train_count = pl.read_csv(data / "tables" / f"{name}.csv.gz").to_numpy(), published["n_train"][0]
    X, y = table[:, :-1], table[:, -1]
    model = KNeighborsClassifier(ties="first").fit(X[:train_count], y[:train_count])
    scores = [
        round(100 * model.set_params(n_neighbors=k).score(X[train_count:], y[train_count:]), 2) for k in published["k"]
    ]
    assert len(scores) == 11
    assert scores == published["accuracy"].to_list()


def test_kneighbors_excludes_self_only_for_training_rows():
    model = KNeighborsRegressor(1).fit([[0], [0], [5]], [1, 2, 3])
    assert_array_equal(model.kneighbors(return_distance=False), [[1], [0], [0]])
    assert_array_equal(model.kneighbors([[4]], 3), [[[1, 4, 4]], [[2, 0, 1]]])


def test_fit_copies_input_and_model_is_picklable():
    X, y = np.array([[0.0], [1], [5]]), np.array([1.0, 2, 3])
    model = KNeighborsRegressor(1).fit(X, y)
    X[:], y[:] = 9, 9
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(None), [2, 1, 2])


def test_predict_rejects_reordered_columns():
    frame = pd.DataFrame({"a": [0, 1], "b": [5, 9]})
    with pytest.raises(ValueError, match="feature names"):
        KNeighborsClassifier(1).fit(frame, [0, 1]).predict(frame[["b", "a"]])


def test_invalid_input_raises_descriptive_errors():
    X, y = [[0], [1]], [0, 1]
    with pytest.raises(NotFittedError):
        KNeighborsClassifier().predict(X)
    with pytest.raises(ValueError, match="n_neighbors = 5, n_samples_fit = 2"):
        KNeighborsClassifier().fit(X, y).predict(X)
    with pytest.raises(ValueError, match="n_neighbors < n_samples_fit"):
        KNeighborsClassifier(2).fit(X, y).predict(None)
    with pytest.raises(ValueError, match="NaN"):
        KNeighborsClassifier(1).fit(X, y).predict(np.array([[np.nan]]))
    with pytest.raises(ValueError, match="missing labels"):
        KNeighborsClassifier(1).fit(X, ["a", None])
    with pytest.raises(ValueError, match="must hold numbers"):
        KNeighborsRegressor(1).fit(X, ["a", "b"])


def test_sample_weight_scales_votes_and_zero_excludes_row():
    X, y = [[0], [1], [2]], [*"abb"]
    assert KNeighborsClassifier(3).fit(X, y, [5, 1, 1]).predict_proba([[1]])[0, 0] == 5 / 7
    assert KNeighborsClassifier(3, class_weight={"a": 5}).fit(X, y).predict_proba([[1]])[0, 0] == 5 / 7
    model = KNeighborsClassifier(1).fit(X, [*"abc"], [1, 0, 1])
    assert model.predict([[1.1]]) == "c"
    assert model.kneighbors([[1.1]], return_distance=False) == 2


def test_radius_regressor_predicts_nan_for_empty_neighborhood_with_integer_targets():
    with pytest.warns(UserWarning, match="no neighbors"):
        assert_array_equal(nearkin.RadiusNeighborsRegressor().fit([[0], [1]], [3, 5]).predict([[9], [1]]), [np.nan, 4])


def test_mahalanobis_defaults_to_training_covariance():
    X = np.random.default_rng(0).normal(size=(50, 3)) @ [[1, 2, 0], [0, 1, 5], [0, 0, 9]]
    expected = sklearn_neighbors.NearestNeighbors(
        metric="mahalanobis", metric_params={"VI": np.linalg.inv(np.cov(X.T))}
    )
    assert_allclose(nearkin.NearestNeighbors(metric="mahalanobis").fit(X).kneighbors(), expected.fit(X).kneighbors())


@pytest.mark.parametrize("ties", ["fair", "first"])
@pytest.mark.parametrize("input_format", ["dense", "sparse", "precomputed", "graph", "callable", "single queries"])
def test_classifier_matches_oracle_for_every_input_format(input_format, ties):
    rng = np.random.default_rng(0)
    X, Q, y = rng.integers(4, size=(90, 3)), rng.integers(4, size=(25, 3)), rng.integers(3, size=90)
    options, rows, queries = {"metric": "manhattan"}, X, Q
    if input_format == "sparse":
        rows, queries = csr_array(X), csr_array(Q)
    elif input_format == "precomputed":
        options, rows, queries = {"metric": input_format}, cdist(X, X, "cityblock"), cdist(Q, X, "cityblock")
    elif input_format == "graph":
        graph = nearkin.RadiusNeighborsTransformer(radius=3, **options).fit(X)
        options, rows, queries = {"metric": "precomputed"}, graph.transform(X), graph.transform(Q)
    elif input_format == "callable":
        options = {"metric": lambda a, b, scale: scale * np.abs(a - b).sum(), "metric_params": {"scale": 2}}
    for weights, name in ("distance", "distance"), (np.ones_like, "uniform"):
        model = KNeighborsClassifier(6, weights=weights, ties=ties, **options).fit(rows, y)
        for query_input, points in (queries, Q), (None, None):
            labels, probabilities = vote_oracle.classify(X, y, points, 6, name, ties, "manhattan")
            batches = Q[:, None] if input_format == "single queries" and query_input is not None else [query_input]
            assert_allclose(np.vstack([*map(model.predict_proba, batches)]), probabilities, atol=1e-12)
            assert_array_equal(np.hstack([*map(model.predict, batches)]), labels)


def test_callable_weights_receive_all_distances_in_rank_order():
    rng = np.random.default_rng(0)
    X, Q, y = rng.normal(size=(50, 2)), rng.normal(size=(40_000, 2)), rng.normal(size=(50, 2))

    def weights(distances):
        return np.exp(-distances / distances.mean()) * np.arange(5, 0, -1)

    model, expected = (
        estimator_class(weights=weights).fit(X, y)
        for estimator_class in (KNeighborsRegressor, sklearn_neighbors.KNeighborsRegressor)
    )
    assert_allclose(model.predict(Q), expected.predict(Q))


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: 1 / (1 + distances)])
def test_multioutput_radius_predictions_match_sklearn(weights):
    rng = np.random.default_rng(0)
    X, y = rng.integers(5, size=(200, 2)) + 0.0, rng.integers(3, size=(200, 2))
    for name, method in ("RadiusNeighborsClassifier", "predict_proba"), ("RadiusNeighborsRegressor", "predict"):
        model, expected = (
            getattr(package, name)(1.2, weights=weights).fit(X, y) for package in (nearkin, sklearn_neighbors)
        )
        for queries in X[:20] + 0.25, None:
            assert_allclose(getattr(model, method)(queries), getattr(expected, method)(queries))


@pytest.mark.parametrize(
    "metric", sorted({*sklearn_neighbors.VALID_METRICS["brute"], *sklearn_neighbors.VALID_METRICS["ball_tree"]})
)
@pytest.mark.filterwarnings("ignore")
def test_kneighbors_distances_match_sklearn_for_every_metric(metric):
    rng = np.random.default_rng(0)
    X = rng.random((30, 2 if metric == "haversine" else 30))
    X -= 0.3 * (metric != "precomputed")
    X *= (rng.random(X.shape) < 0.7) | (metric == "haversine")
    metric_params = {"seuclidean": {"V": np.ones(30)}, "mahalanobis": {"VI": np.eye(30)}, "pyfunc": {"func": math.dist}}
    options = {"metric": metric, "metric_params": metric_params.get(metric)}
    options["algorithm"] = "ball_tree" if metric == "pyfunc" else "auto"
    model, expected = (package.NearestNeighbors(**options).fit(X) for package in (nearkin, sklearn_neighbors))
    assert_allclose(model.kneighbors(X[::-1] / 2)[0], expected.kneighbors(X[::-1] / 2)[0], atol=1e-7)
