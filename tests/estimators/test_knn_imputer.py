"""`KNNImputer` against a brute-force oracle and scikit-learn's; and `nan_euclidean` in the other estimators."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from incomplete_cases import DISTRIBUTIONS, compute_reference_distances, generate_case
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import impute

from nearkin import KNeighborsRegressor, KNNImputer, NearestNeighbors
from nearkin.estimators import _knn_imputer


def impute_brute_force(rows, queries, k, weights):
    """Return the imputed `queries`, and for each cell the largest magnitude among its donors' values."""
    imputed, magnitudes, matrix = (
        queries.astype(float),
        np.zeros(queries.shape),
        compute_reference_distances(queries, rows),
    )
    for query, column in zip(*np.nonzero(np.isnan(queries)), strict=True):
        values = rows[:, column].astype(float)
        donors = np.flatnonzero(~np.isnan(values) & ~np.isnan(matrix[query]))
        donors = donors[np.argsort(matrix[query, donors], kind="stable")[:k]]
        donor_distances, donor_weights = matrix[query, donors], None
        if not len(donors):
            donors = np.flatnonzero(~np.isnan(values))
        elif weights == "distance":
            donor_weights = donor_distances == 0 if donor_distances[0] == 0 else donor_distances[0] / donor_distances
        imputed[query, column] = np.average(values[donors], weights=donor_weights) if len(donors) else 0
        magnitudes[query, column] = np.abs(values[donors]).max(initial=0)
    imputed[:, np.isnan(rows).all(axis=0)] = 0
    return imputed, magnitudes


def generate_incomplete_rows(shape, missing_fraction, seed=0):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(shape) < missing_fraction, nan, rng.normal(size=shape))


@pytest.mark.parametrize("value_kind", DISTRIBUTIONS)
def test_transform_matches_oracle_on_extreme_values(value_kind, monkeypatch):
    monkeypatch.setattr(_knn_imputer, "MAX_DONORS_PER_BATCH", 2000)
    for seed in range(50, 58):
        (rows, queries, k), weights = generate_case(value_kind, seed), ["uniform", "distance"][seed % 2]
        model = KNNImputer(n_neighbors=k, weights=weights, keep_empty_features=True).fit(rows)
        imputed, (expected, magnitudes) = model.transform(queries), impute_brute_force(rows, queries, k, weights)
        assert (np.abs(imputed - expected) <= magnitudes * 100 * np.finfo(rows.dtype).eps).all(), seed
        assert_array_equal(model.transform(queries[-1:]), imputed[-1:])


@pytest.mark.parametrize("placeholder", [nan, 0, -1e300])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": "distance", "add_indicator": True},
        {"n_neighbors": 1000},
        {"weights": lambda donor_distances: np.exp(-donor_distances / donor_distances.max(axis=1, keepdims=True))},
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_transform_frame_matches_sklearn(options, placeholder):
    values = generate_incomplete_rows((300, 7), 0.2)
    values[:, 0], values[:200, 2], values[3:, 4], values[-1] = np.arange(1, 301) ** 0.5, nan, nan, nan
    frame = pd.DataFrame(values, np.arange(300)[::-1], list("abcdefg")).fillna(placeholder)
    model, reference = (
        imputer_class(missing_values=placeholder, **options).set_output(transform="pandas").fit(frame[:200])
        for imputer_class in (KNNImputer, impute.KNNImputer)
    )
    assert isinstance(model, impute.KNNImputer)
    pd.testing.assert_frame_equal(model.transform(frame), reference.transform(frame), rtol=1e-9)


@pytest.mark.parametrize("indicators", [[], ["missingindicator_a", "missingindicator_b"]])
def test_keep_empty_features_preserves_column_names(indicators):
    frame = pd.DataFrame({"a": [nan, nan, nan], "b": [1, 3, nan]})
    options = {"keep_empty_features": True, "add_indicator": bool(indicators)}
    imputed = KNNImputer(**options).set_output(transform="pandas").fit_transform(frame)
    assert list(imputed) == ["a", "b", *indicators]
    assert_array_equal(imputed, impute.KNNImputer(**options).fit_transform(frame))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32, object])
@pytest.mark.parametrize("copy", [True, False])
def test_output_dtype_and_copy_semantics_match_sklearn(dtype, copy):
    results = []
    for imputer_class in KNNImputer, impute.KNNImputer:
        values = np.array([[1, 2], [2, -1], [4, 8], [9, 1]], dtype)
        imputed = imputer_class(missing_values=-1, n_neighbors=2, copy=copy).fit_transform(values)
        results.append((imputed.dtype, imputed.tolist(), values.tolist()))
    assert results[0] == results[1]


def test_fit_copies_rows_and_transform_uses_current_params():
    rows, queries = np.split(generate_incomplete_rows((120, 4), 0.2), [100])
    expected, model = KNNImputer(n_neighbors=2).fit(rows).transform(queries), KNNImputer(copy=False).fit(rows)
    rows[:] = 0
    assert_array_equal(model.set_params(n_neighbors=2).transform(queries), expected)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [(np.ones_like, 15), (np.zeros_like, 40), (lambda donor_distances: np.where(donor_distances > 2, np.inf, 1), 20)],
    ids=["a row with no common column is excluded", "zero weights give the mean", "an infinite weight dominates"],
)
def test_callable_weights_edge_cases(weights, expected):
    assert KNNImputer(weights=weights).fit([[1, 10], [2, 20], [nan, 90]]).transform([[0, nan]])[0, 1] == expected


def test_transform_errors_identify_invalid_input():
    with pytest.raises(ValueError, match=r"queries contain 1e\+200 at row 1, column 0"):
        KNNImputer().fit([[1, 2]]).transform([[1, 2], [1e200, nan]])
    with pytest.raises(ValueError, match="same shape"):
        KNNImputer(weights=np.sum).fit([[1, 2]]).transform([[1, nan]])


def test_sklearn_imputer_test_suite_passes(tmp_path):
    modules = ["sklearn.impute.tests.test_knn", "sklearn.impute.tests.test_common"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "drop_in_plugin", "-k", "test_knn or KNNImputer", "--pyargs"]
    result = subprocess.run([*command, *modules], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("ties", ["fair", "first"])
@pytest.mark.parametrize("row_count", [100, 700])
def test_nan_euclidean_predictions_match_precomputed(ties, row_count):
    rng = np.random.default_rng(0)
    rows, y = rng.choice([nan, 0, 1, 3], (row_count, 3)), rng.normal(size=row_count)
    matrix = np.nan_to_num(compute_reference_distances(rows, rows), nan=1e150)
    model = KNeighborsRegressor(metric="nan_euclidean", ties=ties).fit(rows, y)
    reference = KNeighborsRegressor(metric="precomputed", ties=ties).fit(matrix, y)
    assert_allclose(model.predict(rows), reference.predict(matrix))
    assert_allclose(model.predict(None), reference.predict(None))
    assert_allclose([model.predict(row[None])[0] for row in rows[:50]], reference.predict(matrix[:50]))


def test_nan_euclidean_accepts_sklearn_metric_params():
    model = NearestNeighbors(n_neighbors=1, metric="nan_euclidean", metric_params={"squared": True})
    assert model.fit([[1, nan]]).kneighbors([[3, 0]])[0] == 8
