"""The training pipeline, and nested cross-validation."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import KFold, cross_val_predict

from nearkin import AutoKNNClassifier, AutoKNNRegressor, load
from nearkin.model import member
from nearkin.model_selection.grid_search import TuningConfig
from nearkin.model_selection.search_space import SearchSpace
from nearkin.model_selection.split import CrossValidationConfig
from nearkin.model_selection.train import run_nested_cv
from nearkin.preprocessing.dataframes import read_training_dataset
from nearkin.preprocessing.target import build_class_target

NEAREST_ROW = {"plain": True, "k": 1, "metric": "euclidean", "scale": "none", "weights": "uniform"}
LOCATIONS = pl.DataFrame({"lat": [0.0, 1.0, 2.0, 3.0], "lon": [179.5, -170.0, 0.0, 90.0]})


@pytest.mark.parametrize(
    ("place", "expected"), [(None, 1), ([], 1), (("lat", "lon"), 0), ([0, 1], 0), ([("lat", "lon")], 0)]
)
def test_place_finds_neighbors_across_antimeridian(place, expected, tmp_path):
    query = pl.DataFrame({"lat": [0.0], "lon": [-179.5]})
    model = AutoKNNRegressor(place=place, **NEAREST_ROW).fit(LOCATIONS, range(4))
    model.save(tmp_path / "model")
    assert model.predict(query).tolist() == [expected]
    assert load(tmp_path / "model").predict(query).tolist() == [expected]


@pytest.mark.parametrize("place", ["lat", ("lat", "lat"), ("lat", "lon", "lat"), [("lat", "lon"), "lat"]])
def test_place_rejects_anything_but_pairs(place):
    with pytest.raises(ValueError, match="place must be a"):
        AutoKNNRegressor(place=place).fit(LOCATIONS, range(4))


@pytest.mark.parametrize("plain", [True, False])
def test_fit_tunes_with_requested_engine(plain, monkeypatch):
    X = np.random.default_rng(0).normal(size=(60, 3))
    expected = AutoKNNRegressor(plain=plain, k=[1, 3]).fit(X, X[:, 0]).predict(X)
    engines, create_source = set(), member.NeighborSource

    def record_engine(*arguments, **options):
        engines.add(options["engine"])
        return create_source(*arguments, **options)

    monkeypatch.setattr(member, "NeighborSource", record_engine)
    model = AutoKNNRegressor(plain=plain, k=[1, 3], engine="scan").fit(X, X[:, 0])
    assert engines == {"scan"}
    assert_array_equal(model.predict(X), expected)


def make_noise(row_count, column_count=4):
    rng = np.random.default_rng(0)
    return rng.normal(size=(row_count, column_count)), rng.integers(2, size=row_count)


def estimate_nested_error(X, y, validation, **params):
    target = build_class_target(y)
    config = TuningConfig(search_space=SearchSpace(**params), validation=validation)
    calibration_set = run_nested_cv(read_training_dataset(X), target, config)
    return calibration_set and calibration_set.error


@pytest.mark.parametrize("plain", [True, False])
def test_run_nested_cv_matches_cross_val_predict(plain):
    X, y = make_noise(90)
    y_pred = cross_val_predict(AutoKNNClassifier(plain=plain, cv=3, shuffle=False), X, y, cv=KFold(3))
    assert estimate_nested_error(X, y, CrossValidationConfig(3, shuffle=False), plain=plain).value == pytest.approx(
        np.mean(y_pred != y)
    )


def test_run_nested_cv_excludes_holdout_from_tuning():
    X, y = make_noise(100)
    y_pred = AutoKNNClassifier(plain=True, cv=0.2, shuffle=False).fit(X[20:], y[20:]).predict(X[:20])
    assert estimate_nested_error(X, y, CrossValidationConfig(0.2, shuffle=False), plain=True).value == pytest.approx(
        np.mean(y_pred != y[:20])
    )


def test_run_nested_cv_scores_random_labels_at_chance():
    estimate = estimate_nested_error(*make_noise(600, 30), CrossValidationConfig())
    assert estimate.standard_error == pytest.approx(0.5 / np.sqrt(600), rel=0.25)
    assert estimate.value == pytest.approx(0.5, abs=3 * estimate.standard_error)
    assert estimate.baseline == pytest.approx(0.5, abs=0.05)


def test_run_nested_cv_with_groups_prevents_near_duplicate_leakage():
    X, y = make_noise(60)
    groups = np.repeat(np.arange(60), 5)
    X, y = X[groups] + 0.01 * make_noise(300)[0], y[groups]
    ungrouped, grouped = (
        estimate_nested_error(X, y, CrossValidationConfig()),
        estimate_nested_error(X, y, CrossValidationConfig(groups=groups)),
    )
    assert ungrouped.value < 0.05 < 0.3 < grouped.value
    assert grouped.standard_error > 0.04


def test_run_nested_cv_returns_none_for_too_few_rows():
    assert estimate_nested_error(*make_noise(2), CrossValidationConfig()) is None
