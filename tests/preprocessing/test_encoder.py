"""Scaling, one-hot encoding and missing values in `Encoder`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler

from nearkin import AutoKNNClassifier, AutoKNNRegressor
from nearkin.preprocessing.dataframes import read_query_dataset, read_training_dataset
from nearkin.preprocessing.encoder import fit_encoder
from nearkin.preprocessing.scaling import SCALES

PLAIN_OPTIONS = {"plain": True, "scale": "minmax", "metric": "manhattan", "weights": "uniform"}


def encode_table(X, Q=None, scale="minmax", metric="manhattan"):
    dataset = read_training_dataset(X)
    queries = dataset if Q is None else read_query_dataset(Q, dataset)
    return fit_encoder(dataset, scale, metric).encode(queries).coordinates


@pytest.mark.parametrize(
    ("scale", "scaler"), [("minmax", MinMaxScaler), ("standard", StandardScaler), ("robust", RobustScaler)]
)
def test_scalers_match_scikit_learn(scale, scaler):
    X, Q = np.random.default_rng(0).lognormal(size=(2, 50, 4))
    assert_allclose(encode_table(X, Q, scale), scaler().fit(X).transform(Q), atol=1e-12)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("column", [[7, 7, 7], [0.3, 0.1 + 0.2, 0.3], [0, 0, 0]])
def test_constant_column_scales_to_zero(scale, column):
    X = np.column_stack([column, [1, 2, 3]])
    assert_array_equal(encode_table(X, scale=scale)[:, 0], 0)
    assert encode_table(X, [[1000, 2]], scale)[0, 0] == 0


def test_column_of_tiny_values_is_not_constant():
    assert_allclose(encode_table([[0], [1e-16], [2e-16]]).ravel(), [0, 0.5, 1])


def test_robust_scaler_is_unit_invariant_with_zero_interquartile_range():
    X = np.array([[0.0]] * 9 + [[1]])
    assert_allclose(encode_table(X * 1000, scale="robust"), encode_table(X, scale="robust"))


@pytest.mark.parametrize(("metric", "order"), [("manhattan", 1), ("euclidean", 2)])
def test_one_hot_distance_between_categories_is_one(metric, order):
    points = encode_table([["red"], ["blue"], [None], ["red"]], metric=metric)
    assert_allclose(np.linalg.norm(points - points[0], order, axis=1), [0, 1, 1, 0])


def test_category_mismatch_equals_full_minmax_range():
    model = AutoKNNClassifier(k=1, **PLAIN_OPTIONS).fit([[0, "red"], [10, "blue"]], ["first", "second"])
    assert model.predict([[4, "blue"]]) == ["second"]


@pytest.mark.parametrize("scale", SCALES)
def test_missing_indicator_adds_distance_one(scale):
    first, second = encode_table([[1, None], [None, 5]], scale=scale)
    assert np.abs(first - second).sum() == 2


def test_missing_value_unseen_in_training_adds_distance_offset():
    model = AutoKNNRegressor(k=3, **PLAIN_OPTIONS | {"weights": "distance"}).fit([[0], [5], [10]], [0, 7, 0])
    # From the median, the rows are 0.5, 0 and 0.5 away, and the missing value adds 1 to each.
    assert_allclose(model.predict([[None], [5]]), [7 / (1 + 2 / 1.5), 7])


def test_unseen_category_is_at_distance_one_from_every_row():
    model = AutoKNNRegressor(k=2, **PLAIN_OPTIONS | {"weights": "distance"}).fit([[0, "red"], [1, "blue"]], [0, 3])
    assert_allclose(model.predict([[0, "green"], [0, None]]), [1, 1])


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("X", [[[None, 1], [None, 2]], [["a"], ["b"]], [[None], [None]]])
def test_encode_handles_empty_columns_and_non_numeric_tables(X, scale):
    points = encode_table(X, scale=scale)
    assert points.shape[1] > 0
    assert np.isfinite(points).all()


def test_one_hot_codes_are_bounded_and_distinct_at_high_cardinality():
    points = encode_table([[f"zip{row % 3000}"] for row in range(9000)])
    assert points.shape == (9000, 66)
    assert len(np.unique(points, axis=0)) == 3000
    distances = np.abs(points[1:3000] - points[0]).sum(axis=1)
    assert 0.49 < distances.min() < 0.9 < distances.mean() < distances.max() < 1.001


def test_quantile_scaler_returns_interpolated_rank():
    X = np.array([[1, 10, 10, 10, 1e6, np.nan]]).T
    assert_allclose(encode_table(X, [[1], [5.5], [10], [1e6], [-9], [1e9]], "quantile")[:, 0], [0, 0.25, 0.5, 1, 0, 1])


def test_encode_imputes_missing_number_with_exact_median():
    rng = np.random.default_rng(0)
    X = np.where(rng.random((21, 30)) < np.linspace(0, 0.7, 30), np.nan, rng.normal(size=(21, 30)))
    assert_array_equal(encode_table(X, np.full((1, 30), np.nan), "none")[0, :30], np.nanmedian(X, axis=0))
