"""`AutoKNNImputer`: imputed values, preserved cells and dtypes, and independence of the query rows."""

import pickle
from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.impute import KNNImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from nearkin import AutoKNNImputer
from nearkin.impute.linear_models import RIDGE_PENALTIES, fit_covariance, fit_ridge, impute_conditional_means

NAN = np.nan


def generate_numeric_table(row_count=300, missing_fraction=0.1):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 6))
    complete = np.column_stack([x, x[:, 0] + x[:, 1], np.abs(x[:, 2])])
    return complete, np.where(rng.random(complete.shape) < missing_fraction, NAN, complete)


def test_impute_conditional_means_matches_gaussian_formula():
    _, points = generate_numeric_table(40, 0.3)
    covariance, coefficients = fit_covariance(points), np.arange(8.0)[:, None]
    for row, imputed, variance in zip(points, *impute_conditional_means(points, covariance, coefficients), strict=True):
        is_missing, is_observed = np.isnan(row), ~np.isnan(row)
        gain = covariance[np.ix_(is_missing, is_observed)] @ np.linalg.inv(covariance[np.ix_(is_observed, is_observed)])
        conditional_covariance = (
            covariance[np.ix_(is_missing, is_missing)] - gain @ covariance[np.ix_(is_observed, is_missing)]
        )
        assert imputed[is_missing] == pytest.approx(gain @ row[is_observed])
        assert variance == pytest.approx(
            (coefficients[is_missing].T @ conditional_covariance @ coefficients[is_missing]).item()
        )


def test_fit_ridge_residuals_match_explicit_leave_one_out():
    complete, _ = generate_numeric_table(30)
    features, y_true = np.hsplit(complete - complete.mean(axis=0), [6])
    scales = np.arange(1.0, 7)

    def iter_residuals(penalty):
        for row in range(30):
            fitted = Ridge(penalty).fit(np.delete(features / scales, row, 0), np.delete(y_true, row, 0))
            yield y_true[row] - fitted.predict(features[row, None] / scales)[0]

    expected = min((np.array([*iter_residuals(penalty)]) for penalty in RIDGE_PENALTIES), key=np.linalg.norm)
    assert fit_ridge(features, y_true, np.diag(scales**2))[1] == pytest.approx(expected)


def test_missing_dominant_predictor_uses_pattern_submodel():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(340, 3))
    y = np.abs(x[:, 0]) + x[:, 1] * x[:, 2]
    complete = np.column_stack([y, x, y + rng.normal(0, 0.01, 340)])
    queries = np.where([True, False, False, False, True], NAN, complete[300:])
    with_predictor, without_predictor = (
        AutoKNNImputer().fit(complete[:300, :stop]).transform(queries[:, :stop]) for stop in (5, 4)
    )
    assert with_predictor[:, 0] == pytest.approx(without_predictor[:, 0], abs=0.05)


def test_imputer_beats_sklearn_on_linear_and_nonlinear_columns():
    complete, incomplete = generate_numeric_table(600, 0.04)
    nearkin_error, sklearn_error = (
        (imputer.fit_transform(incomplete) - complete) ** 2 for imputer in (AutoKNNImputer(), KNNImputer())
    )
    assert not nearkin_error[~np.isnan(incomplete)].any()
    assert (nearkin_error[:, 6:].sum(axis=0) < 0.6 * sklearn_error[:, 6:].sum(axis=0)).all()


def test_transform_is_independent_of_batch_and_pickling():
    complete, incomplete = generate_numeric_table()
    imputer = AutoKNNImputer().fit(complete[:200])
    assert not imputer._imputer._models
    unpickled, batch_result = pickle.loads(pickle.dumps(imputer)), imputer.transform(incomplete[200:])
    assert not np.isnan(batch_result).any()
    assert np.array_equal(
        np.vstack([unpickled.transform(incomplete[row, None]) for row in range(200, 220)]), batch_result[:20]
    )
    assert np.array_equal(pickle.loads(pickle.dumps(unpickled)).transform(incomplete[200:]), batch_result)


def test_imputer_works_in_pipeline():
    complete, incomplete = generate_numeric_table()
    assert (
        make_pipeline(AutoKNNImputer(), Ridge()).fit(complete, complete[:, 6]).score(incomplete, complete[:, 6]) > 0.95
    )


def repeat_pair(*pair):
    return [*pair] * 15


def test_transform_preserves_pandas_index_dtypes_and_ids():
    complete = pd.DataFrame(
        {
            "key": repeat_pair(0.0, 9.0),
            "small": np.float32(repeat_pair(0.5, 8.5)),
            "count": pd.array(repeat_pair(3, 70), "Int16"),
            "flag": pd.array(repeat_pair(True, False), "boolean"),
            "kind": pd.Categorical(repeat_pair(7, 2)),
            "size": pd.Categorical(repeat_pair("low", "high"), ["low", "mid", "high"], ordered=True),
            "word": repeat_pair("007a", "b"),
            "mixed": pd.Series(repeat_pair(True, False), dtype=object),
            "price": repeat_pair("$1,200.50", "$3.25"),
            "when": pd.to_datetime(repeat_pair("2024-01-31", "2020-05-06")).tz_localize("Asia/Tokyo"),
            "span": pd.to_timedelta(repeat_pair(1, 50), "h"),
            "shop_id": repeat_pair("s1", "s2"),
            "name": [f"person {n}" for n in range(30)],
        }
    ).set_axis(repeat_pair("x", "y"))
    incomplete = complete.copy()
    for index in range(1, 13):
        incomplete.iloc[index, index] = None
    original, imputer = incomplete.copy(), AutoKNNImputer()
    imputed = imputer.fit_transform(incomplete)
    pd.testing.assert_frame_equal(
        imputed, complete.assign(shop_id=incomplete["shop_id"], name=incomplete["name"]), rtol=1e-3
    )
    pd.testing.assert_frame_equal(incomplete, original)
    assert imputer.unfilled_ == {"shop_id": "a row ID", "name": "names or codes"}
    all_missing = complete[:2].assign(word=NAN, when=NAN, flag=None).iloc[:, ::-1]
    assert imputer.transform(all_missing).to_dict("list") == complete[:2].to_dict("list")


def test_transform_preserves_polars_dtypes():
    complete = pl.DataFrame(
        {
            "key": repeat_pair(0.0, 9.0),
            "count": pl.Series(repeat_pair(3, 70), dtype=pl.UInt8),
            "flag": repeat_pair(True, False),
            "kind": pl.Series(repeat_pair("a", "b"), dtype=pl.Categorical),
            "size": pl.Series(repeat_pair("low", "high"), dtype=pl.Enum(["low", "high"])),
            "day": repeat_pair(date(2024, 1, 31), date(2020, 5, 6)),
            "span": repeat_pair(timedelta(1), timedelta(9)),
            "money": repeat_pair(Decimal("1.50"), Decimal("20.25")),
            "same": repeat_pair("x", "x"),
        }
    )
    incomplete = complete.select(
        pl.when(pl.int_range(30) != index).then(pl.nth(index)) for index in range(complete.width)
    )
    imputed = AutoKNNImputer(ignore="key").fit(complete).transform(incomplete)
    assert imputed.schema == complete.schema
    assert imputed.equals(complete.with_columns(incomplete["key"]))


@pytest.mark.parametrize(
    ("incomplete", "expected"),
    [
        ([[1.0], [NAN], [3.0]], [[1], [2], [3]]),
        ([[1, NAN], [NAN, NAN], [1, NAN]], [[1, NAN]] * 3),
        ([[1, 5], [NAN, NAN], [3, 9]], [[1, 5], [2, 7], [3, 9]]),
        ([[1, NAN], [NAN, 4]], [[1, 4]] * 2),
        ([[1, NAN]], [[1, NAN]]),
    ],
)
def test_fit_transform_handles_tiny_tables(incomplete, expected):
    np.testing.assert_allclose(AutoKNNImputer().fit_transform(incomplete), expected)


def test_small_noise_table_error_is_close_to_mean_baseline():
    rng, errors = np.random.default_rng(0), []
    for _ in range(30):
        X, Q = np.split(rng.normal(size=(62, 6)), [12])
        imputed = AutoKNNImputer().fit(X).transform(np.where(np.arange(6) == 0, NAN, Q))
        errors.append([np.mean((y_pred - Q[:, 0]) ** 2) for y_pred in (imputed[:, 0], X[:, 0].mean())])
    nearkin_error, baseline_error = np.mean(errors, axis=0)
    assert nearkin_error < 1.12 * baseline_error


def test_transform_preserves_sparse_pandas_dtype():
    imputed = AutoKNNImputer().fit_transform(pd.DataFrame({"x": pd.arrays.SparseArray([1.0, NAN, 3.0])})).x
    assert imputed.dtype == pd.SparseDtype(float)
    assert imputed.tolist() == [1, 2, 3]


def test_transform_imputes_strings_in_lists_and_arrays():
    rows = [[1, "short"], [1, "short"], [9, "much longer"], [9, "much longer"]]
    assert AutoKNNImputer().fit(rows).transform([[9, None]]).tolist() == [[9, "much longer"]]
    assert AutoKNNImputer().fit(np.array(rows)).transform(np.array([["9", ""]])).tolist() == [["9", "much longer"]]


def test_transform_preserves_large_integers_in_lists():
    assert AutoKNNImputer().fit_transform([[2**60 + 1, 1.5], [3, None]]).tolist() == [[2**60 + 1, 1.5], [3, 1.5]]


def test_fit_rejects_table_without_usable_values():
    with pytest.raises(ValueError, match="no value to fill from"):
        AutoKNNImputer().fit(np.full((3, 2), NAN))
    with pytest.raises(ValueError, match="No column can be filled"):
        AutoKNNImputer().fit(pl.DataFrame({"id": [1, None, 3]}))


@pytest.mark.parametrize("dtype", [np.float32, np.int16, str])
def test_masked_cells_are_imputed_and_excluded_from_training(dtype):
    complete = np.array(repeat_pair([1, 20, 0], [9, 70, 0])).astype(dtype)
    mask = np.eye(30, 3, dtype=bool) | [False, False, True]
    incomplete = np.ma.masked_array(np.where(mask, np.array(999).astype(dtype), complete), mask.copy())
    imputed = AutoKNNImputer(keep_whole=True).fit_transform(incomplete)
    assert imputed.dtype.kind == complete.dtype.kind
    assert np.array_equal(incomplete.mask, mask)
    assert imputed.tolist() == [[*row[:2], None] for row in complete.tolist()]


def test_integral_floats_are_rounded_only_with_keep_whole():
    incomplete = pd.DataFrame({"count": [1, 2, 2, None], "flag": [0, 1, 1, None]})
    assert AutoKNNImputer(keep_whole=True).fit_transform(incomplete).iloc[3].tolist() == [2, 1]
    unrounded = AutoKNNImputer().fit_transform(incomplete).iloc[3]
    assert 1 < unrounded["count"] < 2
    assert 0 < unrounded["flag"] < 1


@pytest.mark.parametrize("categories", [(1, 1, 0), ("attached", "detached", "none")])
def test_missingness_indicator_column_does_not_bias_imputation(categories):
    rng = np.random.default_rng(0)
    built = rng.uniform(1900, 2020, 400)
    has_garage, year = rng.random(400) < np.where(built < 1950, 0.2, 0.9), built + rng.normal(0, 3, 400)
    garage = np.where(has_garage, rng.choice(categories[:2], 400), categories[2])
    incomplete = pd.DataFrame({"built": built, "garage": garage, "year": np.where(has_garage, year, np.nan)})
    errors = (AutoKNNImputer().fit_transform(incomplete)["year"] - year)[~has_garage]
    assert np.sqrt(np.mean(errors**2)) < 4


def test_rows_with_same_large_missing_pattern_share_one_inversion(monkeypatch):
    points = np.random.default_rng(0).normal(size=(200, 50))
    points[:60, :40] = points[50:70, 45] = np.nan
    inverted_shapes, invert, coefficients = [], np.linalg.inv, np.ones((50, 2))
    monkeypatch.setattr(np.linalg, "inv", lambda matrix: inverted_shapes.append(matrix.shape) or invert(matrix))
    covariance = fit_covariance(points)
    imputed, variances = impute_conditional_means(points, covariance, coefficients)
    assert {*inverted_shapes} == {(50, 50), (10, 1, 1), (1, 40, 40), (1, 41, 41)}

    monkeypatch.setattr("nearkin.impute.linear_models.MIN_MISSING_TO_SHARE_INVERSE", 51)
    np.testing.assert_allclose(fit_covariance(points), covariance, atol=1e-12)
    for actual, expected in zip(
        impute_conditional_means(points, covariance, coefficients), (imputed, variances), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-12)
