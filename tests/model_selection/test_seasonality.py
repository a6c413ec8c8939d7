"""Detection and encoding of cycles and trends in date columns."""

from datetime import date, datetime, time, timedelta

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nearkin import AutoKNNRegressor, load
from nearkin.model.member import MetricSpaceConfig
from nearkin.model_selection.seasonality import detect_cycles, detect_time_column, find_time_correlated_columns
from nearkin.preprocessing.column_types.datetime import CyclicalDateEncoder
from nearkin.preprocessing.dataframes import read_training_dataset
from nearkin.preprocessing.target import build_class_target, build_numeric_target

START = datetime(2021, 1, 4)  # a Monday


def make_date_frame(days, **other_columns):
    return pl.DataFrame({"when": [START + timedelta(float(day)) for day in days], **other_columns})


def detect_cycle_names(frame, y):
    return detect_cycles(read_training_dataset(frame), build_numeric_target(y)).cycle_names


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("days", "expected"),
    [
        (np.arange(800), ["weekday", "season"]),
        (np.arange(0, 800, 7), ["season"]),
        (np.round(np.arange(60) * 30.44), ["season"]),
        (np.arange(100), ["weekday"]),
        (np.arange(72) / 24, ["time of day"]),
        (np.arange(0, 800, 0.25), ["time of day", "weekday", "season"]),
        (np.round(np.arange(40) * 365.25), []),
    ],
)
def test_detect_cycles_requires_sufficient_span_and_resolution(days, expected, rng):
    y = np.cos(2 * np.pi * days) + (days % 7 >= 5) + np.sin(days / 58.13) + 0.1 * rng.normal(size=len(days))
    assert detect_cycle_names(make_date_frame(days), y) == expected


def test_detect_cycles_handles_trend_covariate_and_interaction(rng):
    days, x, noise = np.arange(400), rng.choice([-1, 1], 400), 0.1 * rng.normal(size=400)
    weekend = days % 7 >= 5
    for y in weekend + days / 4, weekend + 50 * x, weekend * x:
        assert detect_cycle_names(make_date_frame(days, x=x), y + noise) == ["weekday"]
    labels = build_class_target(np.where(weekend, "off", rng.choice(["early", "late"], 400)))
    assert detect_cycles(read_training_dataset(make_date_frame(days)), labels).cycle_names == ["weekday"]


def test_uninformative_date_is_treated_as_number(rng):
    days, x = rng.integers(15_000, size=150), rng.normal(size=150)
    y = x + 0.3 * rng.normal(size=150)
    with_date, with_number = (
        make_date_frame(days, x=x),
        pl.DataFrame({"when": days + (START.date() - date(1970, 1, 1)).days, "x": x}),
    )
    model = AutoKNNRegressor().fit(with_date, y)
    assert len(model.model_.scenarios) == 1
    assert np.isnan(model.forward_error_)
    assert_array_equal(model.predict(with_date), AutoKNNRegressor().fit(with_number, y).predict(with_number))


def test_detect_cycles_has_few_false_positives_with_repeated_dates(rng):
    frames = (make_date_frame(np.repeat(rng.choice(3000, 100, replace=False), 5)) for _ in range(40))
    assert sum(bool(detect_cycle_names(frame, np.repeat(rng.normal(size=100), 5))) for frame in frames) <= 3


def test_cyclic_encoding_wraps_and_maps_missing_date_to_origin():
    days = [date(2023, 12, 31), date(2024, 1, 1), date(2024, 7, 1), None]
    dataset = read_training_dataset(pl.DataFrame({"when": days}))
    date_encoder = CyclicalDateEncoder(((0, "weekday"), (0, "season")), no_trend_columns=(0,))
    encoder = MetricSpaceConfig(
        metric="euclidean", scale="standard", ties="fair", date_encoder=date_encoder
    ).fit_encoder(dataset)
    trend, missing_indicator, *cyclic_coordinates = encoder.encode(dataset).coordinates.T
    weekdays, seasons = (
        cyclic_coordinates[0] + 1j * cyclic_coordinates[1],
        cyclic_coordinates[2] + 1j * cyclic_coordinates[3],
    )
    assert not trend.any()
    assert missing_indicator.tolist() == [0, 0, 0, 1]
    assert not encoder.coordinate_to_column.any()
    assert weekdays[1] == weekdays[2]
    assert weekdays[3] == seasons[3] == 0
    assert_allclose(np.angle(weekdays[1] / weekdays[0]), 2 * np.pi / 7)
    assert_allclose(np.abs(seasons[1] - seasons[[0, 2]]), [2 * np.pi / 365, 2], rtol=0.01)


def test_time_of_day_wraps_at_midnight_unless_plain(tmp_path):
    frame = pl.DataFrame({"at": [time(hour) for hour in (0, 6, 12, 20)] * 5})
    y, query = [0, 1, 2, 3] * 5, pl.DataFrame({"at": [time(23, 50)]})
    AutoKNNRegressor(k=1).fit(frame, y).save(tmp_path / "m")
    assert_allclose(load(tmp_path / "m").predict(query), 0, atol=1e-9)
    assert_allclose(AutoKNNRegressor(k=1, plain=True).fit(frame, y).predict(query), 3)


def test_detect_time_column_prefers_latest_date_and_finds_correlated_columns(rng):
    days, born = np.arange(300), -rng.integers(7000, 20_000, size=300)
    frame = make_date_frame(
        days, born=make_date_frame(born)["when"], paid=make_date_frame(days + rng.integers(9, size=300))["when"]
    )
    dataset, noise = read_training_dataset(frame.select("born", "when", "paid")), rng.normal(size=300)
    assert detect_time_column(dataset, build_numeric_target(born / 1000 + days / 30 + noise)) in (1, 2)
    assert detect_time_column(dataset, build_numeric_target(noise)) is None
    assert find_time_correlated_columns(dataset, days) == (1, 2)
