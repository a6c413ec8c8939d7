"""The validation scenario for queries that are later than the training rows."""

import copy
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import KFold

from nearkin import AutoKNNClassifier, AutoKNNRegressor, load, read_table
from nearkin.model_selection.split import CrossValidationConfig
from nearkin.preprocessing.target import build_numeric_target
from nearkin.report import write_report

TRAIN_DAYS, MIXED_ROWS = 300, [310, 5, 299, 300, 150, 329]


def compute_rmse(y_pred, y):
    return np.sqrt(np.mean((y_pred - np.asarray(y)) ** 2))


def compute_coverage(intervals, y):
    return np.mean((intervals[:, 0] <= np.asarray(y)) & (np.asarray(y) <= intervals[:, 1]))


@pytest.fixture(scope="module")
def table():
    """Return a weekly pattern plus a random walk, for TRAIN_DAYS days and 30 more."""
    rng, days = np.random.default_rng(0), np.arange(TRAIN_DAYS + 30)
    X = pl.DataFrame({"day": [date(2023, 1, 2) + timedelta(int(day)) for day in days], "x": rng.random(len(days))})
    return X, 20 + 8 * (days % 7 >= 5) + np.cumsum(0.25 * rng.normal(size=len(days)))


@pytest.fixture(scope="module")
def model(table):
    X, y = table
    return AutoKNNRegressor().fit(X[:TRAIN_DAYS], y[:TRAIN_DAYS])


def test_later_queries_have_larger_error_and_wider_intervals(table, model, caplog):
    X, y = table
    assert model.expected_error_ < model.forward_error_ < 2
    assert compute_rmse(model.predict(X[TRAIN_DAYS:]), y[TRAIN_DAYS:]) < 2
    assert (
        np.ptp(model.predict_interval(X[TRAIN_DAYS:]), axis=1).mean()
        > np.ptp(model.predict_interval(X[:TRAIN_DAYS]), axis=1).mean()
    )
    assert "far from" not in caplog.text
    assert [*model.column_importances_] == ["day", "x"]


def test_scenario_routing_does_not_depend_on_batch(table, model, tmp_path):
    queries = pl.concat([table[0][MIXED_ROWS], table[0][:1].with_columns(day=pl.lit(None, pl.Date))])
    model.save(tmp_path / "m")
    loaded, explanations = load(tmp_path / "m"), model.explain(queries)
    assert [explanation.later for explanation in explanations] == [True, False, False, True, False, True, False]
    assert loaded.forward_error_ == model.forward_error_
    assert_allclose([explanation.weights @ explanation.targets for explanation in explanations], model.predict(queries))
    for method in "predict", "predict_interval":
        row_by_row = [getattr(loaded, method)(queries[index])[0] for index in range(len(queries))]
        assert_allclose(getattr(model, method)(queries), row_by_row, rtol=1e-12)
    assert "later than all of them" in str(explanations[0])
    assert explanations[0].frame().columns[-2:] == [
        "day",
        "x",
    ]


def test_predict_set_is_calibrated_per_scenario(table):
    X, rng = table[0], np.random.default_rng(0)
    y = np.repeat(rng.choice([*"abc"], 33), 10)  # Adjacent days reveal a label, but do not predict later ones.
    model = AutoKNNClassifier().fit(X[:TRAIN_DAYS], y[:TRAIN_DAYS])
    label_sets = model.predict_set(X[MIXED_ROWS], 0.8)
    assert label_sets == [model.predict_set(X[index], 0.8)[0] for index in MIXED_ROWS]
    assert model.forward_error_ > 2 * model.expected_error_
    assert len(label_sets[4]) == 1 < len(label_sets[5])


def test_time_boundary_tracks_added_and_removed_rows(table, model, tmp_path):
    (X, y), model = table, copy.copy(model)

    def get_later_flags():
        model.save(tmp_path / "m")
        assert_allclose(load(tmp_path / "m").predict_interval(X[MIXED_ROWS]), model.predict_interval(X[MIXED_ROWS]))
        return [explanation.later for explanation in model.explain(X[MIXED_ROWS])]

    model.partial_fit(X[TRAIN_DAYS:315], y[TRAIN_DAYS:315] + 100)
    assert get_later_flags() == [False] * 5 + [True]
    model.partial_fit(X[:1].with_columns(day=date(9999, 12, 31)), y[:1])
    assert get_later_flags() == [False] * 5 + [True]
    model.remove(range(100, 315))
    assert get_later_flags() == [True, False, True, True, True, True]
    assert np.isnan(model.forward_error_)
    assert model.explain(X[-1:])[0].rows.tolist()
    assert model.predict(X[-1:]) < 50


def test_time_argument_matches_detected_scenario(table, model):
    X, y = table
    explicit = AutoKNNRegressor(time="day").fit(X[:TRAIN_DAYS], y[:TRAIN_DAYS])
    assert_array_equal(explicit.predict_interval(X[TRAIN_DAYS:]), model.predict_interval(X[TRAIN_DAYS:]))
    assert explicit.expected_error_ == model.forward_error_


def test_time_accepts_ignored_numeric_column():
    X, y = np.column_stack([np.arange(100)[::-1], np.arange(100) % 3]), np.arange(100.0)
    model = AutoKNNRegressor(time=0, ignore=0, plain=True).fit(X, y).model_
    assert model.dataset.names == model.dataset.input_names[1:]
    assert model.calibration_set.rows.max() < 51


@pytest.mark.parametrize(
    ("options", "groups", "message"),
    [
        ({"time": "shop"}, None, "dates or numbers"),
        ({"time": "gappy"}, None, "Row 1 has nothing in 'gappy'"),
        ({"time": "none"}, None, "no column 'none'"),
        ({"time": "t"}, [0, 1] * 6, "would ignore the times"),
        ({"time": "t", "cv": KFold(2)}, None, "would ignore the times"),
    ],
)
def test_fit_rejects_invalid_time(options, groups, message):
    X = pl.DataFrame({"shop": [*"ab"] * 6, "gappy": [1.5, None, 2.5] * 4, "t": np.arange(12) / 2})
    with pytest.raises(ValueError, match=message):
        AutoKNNRegressor(**options).fit(X, range(12), groups=groups)


def test_plain_and_grouped_models_have_one_scenario(table):
    X, y = table
    plain = AutoKNNRegressor(plain=True).fit(X, y).model_
    assert len(plain.scenarios) == 1
    assert plain.members[0].encoder.coordinate_count == 2
    assert len(AutoKNNRegressor(k=5).fit(X, y, groups=np.arange(len(y)) % 4).model_.scenarios) == 1


@pytest.mark.parametrize("seed", range(20))
def test_default_temporal_folds_test_each_late_row_once_on_all_earlier_rows(seed):
    rng = np.random.default_rng(seed)
    times = np.append([0, 1, 2], rng.integers(rng.integers(3, 60), size=rng.integers(300)) ** 2)
    folds = CrossValidationConfig().with_times(times).split(build_numeric_target(times))
    for fold in folds:
        assert_array_equal(fold.train, np.flatnonzero(times < times[fold.test].min()))
    test_rows = np.sort(np.concatenate([fold.test for fold in folds]))
    assert_array_equal(test_rows, np.setdiff1d(np.arange(len(times)), folds[0].train))
    assert len(folds[0].train)
    assert len(test_rows) >= 0.3 * len(times)


def test_report_shows_forward_error(model, tmp_path):
    write_report(model, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    reported_error = page.partition('</b><span class="quiet">RMSE after 2023-10-28')[0].rpartition("<b>")[2]
    assert float(reported_error) == pytest.approx(model.forward_error_, rel=0.005)


@pytest.mark.parametrize(
    ("train_path", "test_path", "target", "max_rmse"),
    [
        ("business/rides.csv.gz", "business/rides_next.csv.gz", "ridership", 2.2),
        ("business/hotel_past.csv.gz", "business/hotel_jul_aug.csv.gz", "avg_price_per_room", 33),
        ("reported/hours_train.csv", "reported/hours_test.csv", "load", 0.3),
    ],
)
def test_forecast_error_and_coverage_on_real_tables(data, train_path, test_path, target, max_rmse):
    past, future = read_table(data / train_path), read_table(data / test_path)
    # `time` gives the same predictions for later rows, and skips the slow default scenario of the largest table.
    model = AutoKNNRegressor(time="arrival_date" if "hotel" in train_path else None).fit(
        past.drop(target), past[target]
    )
    assert compute_rmse(model.predict(future), future[target]) <= max_rmse
    assert compute_coverage(model.predict_interval(future), future[target]) >= 0.8


def test_smooth_series_triggers_no_novelty_or_leakage_warning():
    days = np.arange(330)
    X = pl.DataFrame({"day": [date(2023, 1, 2) + timedelta(int(day)) for day in days], "x": np.cos(days / 30)})
    model = AutoKNNRegressor(k=3, metric="euclidean", weights="uniform").fit(X[:250], np.sin(days[:250] / 50))
    assert [(explanation.later, explanation.far) for explanation in model.explain(X[250:])] == [(True, False)] * 80
    assert [explanation.far for explanation in model.explain([["2023-10-01", 2.5], ["2023-02-01", 0.54]])] == [
        True,
        False,
    ]
    assert model.audit()["leak"][0] is None


def test_later_date_only_query_is_not_novel(table, caplog):
    X, y = table
    model = AutoKNNRegressor(k=3, metric="euclidean", weights="uniform").fit(X[:TRAIN_DAYS, :1], y[:TRAIN_DAYS])
    model.predict(X[TRAIN_DAYS:, :1])
    assert model.explain(X[-1:, :1])[0].later
    assert "far from" not in caplog.text


def test_predict_interval_uses_final_ensemble_dispersions():
    """The folds select spaces with a trend, whose dispersion is lower than that of the final ensemble."""
    rng, days = np.random.default_rng(4), np.arange(900) + 240
    x, walk, noise = rng.normal(size=(3, 900))
    y = 40 + 3 * np.sin(days / 365 * 2 * np.pi) + 0.2 * np.cumsum(walk) + x + 0.5 * noise
    X = pl.DataFrame({"day": np.datetime64("2020-01-01") + days, "x": x})
    lower, upper = AutoKNNRegressor(time="day").fit(X[:820], y[:820]).predict_interval(X[820:]).T
    assert np.mean(upper - lower) < 17
    assert np.mean((lower < y[820:]) & (y[820:] < upper)) > 0.9
