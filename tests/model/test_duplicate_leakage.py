import numpy as np
import polars as pl
import pytest

from nearkin import AutoKNNClassifier, AutoKNNRegressor, load
from nearkin.model.cross_validation import get_calibration
from nearkin.model.duplicate_leakage import find_leaking_duplicates
from nearkin.model_selection.grid_search import TuningConfig
from nearkin.model_selection.train import train_model
from nearkin.preprocessing.dataframes import read_query_dataset, read_training_dataset
from nearkin.preprocessing.target import build_class_target

FIXED_OPTIONS = {"plain": True, "k": 1, "metric": "euclidean", "scale": "none", "weights": "uniform"}


def make_ratings(row_count, rng):
    """Return ratings that are mostly 1 in the negative class, so nearly all chance matches have that class."""
    is_ill = rng.random(row_count) < 0.35
    low_ratings = np.where(rng.random((row_count, 8)) < 0.88, 1, rng.integers(2, 5, (row_count, 8)))
    return np.where(is_ill[:, None], rng.integers(1, 11, (row_count, 8)), low_ratings), is_ill ^ (
        rng.random(row_count) < 0.05
    )


def make_ages(row_count, rng):
    age = rng.integers(18, 90, row_count)
    return age[:, None], (age > 50) ^ (rng.random(row_count) < 0.1)


def make_survey(row_count, rng):
    X = rng.integers(4, size=(row_count, 5))
    return X, X.sum(axis=1) + 2 * rng.normal(size=row_count) > 7.5


def make_sales(row_count, rng):
    X = np.random.default_rng(0).normal(size=(100, 8))[rng.integers(100, size=row_count)]
    return X, X[:, 0] + rng.normal(size=row_count) > 0


def make_continuous(row_count, rng):
    X = rng.normal(size=(row_count, 4))
    return X, X[:, 0] + rng.normal(size=row_count) > 0


def make_zero_inflated(row_count, rng):
    X, y = make_continuous(row_count, rng)
    is_nonzero = rng.random(row_count) < 0.6
    return X * is_nonzero[:, None], y & is_nonzero


def find_duplicates(X, y):
    return find_leaking_duplicates(read_training_dataset(X), build_class_target(y))


@pytest.mark.parametrize(
    ("make_data", "row_count"),
    [
        (make_ratings, 700),
        (make_ages, 80),
        (make_survey, 400),
        (make_survey, 5000),
        (make_sales, 800),
        (make_zero_inflated, 600),
    ],
)
def test_find_leaking_duplicates_ignores_chance_matches(make_data, row_count):
    assert not any(find_duplicates(*make_data(row_count, np.random.default_rng(seed))) for seed in range(10))


@pytest.mark.parametrize("copy_count", [2, 3, 10])
def test_find_leaking_duplicates_groups_oversampled_rows(copy_count):
    X, _ = make_continuous(500, np.random.default_rng(0))
    rows = np.append(np.arange(500), np.tile(np.arange(40), copy_count - 1))
    assert find_duplicates(X[rows], rows < 40).group_ids.tolist() == rows.tolist()


def test_find_leaking_duplicates_splits_naturally_frequent_rows():
    X, y = make_zero_inflated(500, np.random.default_rng(0))
    assert find_duplicates(np.tile(X, (2, 1)), np.tile(y, 2)).sizes.max() == 2


@pytest.mark.parametrize("duplicate_fraction", [0, 0.4, 1])
@pytest.mark.parametrize("make_data", [make_ratings, make_survey, make_continuous, make_zero_inflated])
def test_train_model_estimates_error_and_baseline_of_new_rows(make_data, duplicate_fraction):
    rng = np.random.default_rng(0)
    (X, y), (Q, y_true) = make_data(500, rng), make_data(5000, rng)
    rows = np.append(np.arange(500), np.arange(int(500 * duplicate_fraction)))
    dataset, target = read_training_dataset(X[rows]), build_class_target(y[rows])
    model = train_model(dataset, target, TuningConfig(), full_assessment=True).model
    error, test_error = (
        model.calibration_set.error,
        np.mean(model.predict_outputs(read_query_dataset(Q, dataset)).argmax(axis=1) != y_true),
    )
    assert error.value == pytest.approx(test_error, abs=2.5 * error.standard_error)
    assert error.baseline == pytest.approx(min(y_true.mean(), 1 - y_true.mean()), abs=0.06)


@pytest.mark.parametrize("options", [{}, {"cv": "loo"}, {"plain": True}, {"plain": True, "cv": "loo"}, FIXED_OPTIONS])
def test_duplicates_do_not_reduce_error_or_standard_error(options, caplog):
    X, noise = np.random.default_rng(0).normal(size=(300, 3)), np.random.default_rng(1).normal(size=300)
    error = get_calibration(AutoKNNRegressor(**options).fit(np.tile(X, (3, 1)), np.tile(noise, 3)).model_).error
    assert error.value > 0.9 * noise.std() and error.standard_error > 0.03
    assert "600 rows look like copies" in caplog.text


def make_product_types(row_count, rng):
    """Return rows of 150 product types, whose features determine their class."""
    X = np.random.default_rng(0).normal(size=(150, 4))[rng.integers(150, size=row_count)]
    return pl.DataFrame(X, [*"abcd"]), np.sin(1000 * X[:, 0]) > 0


@pytest.mark.parametrize("options", [{}, FIXED_OPTIONS])
@pytest.mark.parametrize("ids", [{"tail": [f"N{n}" for n in range(600)]}, {"id": 7 * np.arange(600)}])
def test_rows_with_distinct_ids_are_not_duplicates(ids, options, tmp_path, caplog):
    rng = np.random.default_rng(1)
    (X, y), (Q, y_true) = make_product_types(600, rng), make_product_types(3000, rng)
    AutoKNNClassifier(**options).fit(X.hstack(pl.DataFrame(ids)), y).save(tmp_path / "m")
    model = load(tmp_path / "m")
    assert model.expected_error_ == pytest.approx(np.mean(model.predict(Q) != y_true), abs=0.03)
    assert "taken for separate cases" in caplog.text


@pytest.mark.parametrize("ids", [np.arange(500), 7 * (np.arange(500) % 300)], ids=["sequential", "duplicated"])
def test_find_leaking_duplicates_ignores_sequential_or_duplicated_ids(ids):
    X, y = make_continuous(300, np.random.default_rng(0))
    rows = np.arange(500) % 300
    dataset = read_training_dataset(pl.DataFrame(X[rows], [*"abcd"]).with_columns(id=ids))
    assert (
        "id" in dataset.dropped_columns
        and find_leaking_duplicates(dataset, build_class_target(y[rows])).group_ids.tolist() == rows.tolist()
    )


def test_find_leaking_duplicates_ignores_table_with_few_distinct_rows():
    X = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], [170, 10, 20, 40], axis=0)
    assert find_duplicates(X, X[:, 1] - X[:, 0]) is None
