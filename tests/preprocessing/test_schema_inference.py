"""Tests of the columns and rows that fitting drops."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from nearkin import AutoKNNClassifier, AutoKNNRegressor, load
from nearkin.preprocessing.dataframes import read_training_dataset

ROW_COUNT = 40
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=ROW_COUNT), np.arange(ROW_COUNT) % 2


def get_dropped_columns(first_column, **options):
    return AutoKNNClassifier(k=1, **options).fit(pl.DataFrame({**first_column, "x": X}), Y).left_out_


@pytest.mark.parametrize(
    ("column", "reason"),
    [
        ({"CustomerID": RNG.permutation(ROW_COUNT) * 7}, "a row ID"),
        ({"学号": [f"S{n}" for n in range(ROW_COUNT)]}, "a row ID"),
        ({"rank": range(1, ROW_COUNT + 1)}, "a row ID"),
        ({"column 1": RNG.permutation(ROW_COUNT) * 3}, "a row ID"),  # the index of a pandas sample, read from a file
        ({"name": [f"n{n % 30}" for n in range(ROW_COUNT)]}, "names or codes"),
        ({"site": ["Anvers"] * ROW_COUNT}, "constant"),
        ({"empty": [None] * ROW_COUNT}, "constant"),
        ({"tags": [[1]] * ROW_COUNT}, "not numbers, dates or text"),
        ({"year": range(1980, 1980 + ROW_COUNT)}, None),
        ({"miles": RNG.permutation(ROW_COUNT) * 1013}, None),
        ({"paid": RNG.permutation(ROW_COUNT) * 3}, None),
        ({"flag": ["x", None] * (ROW_COUNT // 2)}, None),
        ({"day": [f"2024-{n // 20 + 1:02}-{n % 20 + 1:02}" for n in range(ROW_COUNT)]}, None),
    ],
)
def test_fit_reports_drop_reason(column, reason):
    assert get_dropped_columns(column) == (dict.fromkeys(column, reason) if reason else {})


def test_overrides_replace_inferred_drop_reason():
    ids = {"id": range(ROW_COUNT)}
    assert get_dropped_columns(ids, use="ID") == get_dropped_columns(ids, categorical=[0]) == {}
    assert get_dropped_columns({"y": -X}, ignore="y") == {"y": "ignored"}
    with pytest.raises(ValueError, match="both ignored and to be used"):
        get_dropped_columns(ids, use="id", ignore="id")


def test_predict_accepts_queries_with_or_without_dropped_columns():
    frame = pd.DataFrame({"id": range(ROW_COUNT), "x": X})
    model = AutoKNNClassifier(k=1).fit(frame, Y)
    for queries in frame, frame[["x"]], frame.to_numpy(), X[:, None]:
        assert model.predict(queries).tolist() == Y.tolist()


@pytest.mark.parametrize("y", [["a", None, "b", "a"], [1, np.nan, 2, 1], pd.Series([1, None, 2, 1], dtype="Int64")])
def test_fit_drops_rows_without_target(y):
    model = AutoKNNClassifier(k=1).fit([[0], [1], [5], [2]], y)
    assert (model.n_without_target_, len(model.classes_)) == (1, 2)
    assert model.predict([[1]])[0] == y[0]


@pytest.mark.parametrize("name", ["NO", "index", "key"])
def test_ambiguous_id_name_alone_does_not_drop_column(name):
    measurements, serials = np.random.default_rng(0).integers(100, size=ROW_COUNT), RNG.permutation(ROW_COUNT) * 3
    for cells in measurements, measurements % 5, [f"{1000 + value:,}.0" for value in measurements]:
        assert name in read_training_dataset(pl.DataFrame({"x": X, name: cells})).names
        assert read_training_dataset(pl.DataFrame({"x": X, name: cells})).schema[-1].kind == "number"
    assert (
        get_dropped_columns({name: serials}) == get_dropped_columns({name: np.sort(measurements)}) == {name: "a row ID"}
    )


def test_small_sample_of_unique_measurements_is_not_id():
    measurements = np.random.default_rng(0).choice(400, 30, replace=False)
    assert read_training_dataset(pl.DataFrame({"x": X[:30], "NO": measurements})).names == ("x", "NO")
    for ids in measurements + 70_000, measurements.argsort():
        assert read_training_dataset(pl.DataFrame({"x": X[:30], "NO": ids})).names == ("x",)


@pytest.mark.parametrize(
    ("extreme_value", "is_sentinel"), [(180, False), (500, False), (999, True), (998, True), (-200, True)]
)
def test_fit_warns_only_for_probable_sentinel(caplog, extreme_value, is_sentinel):
    read_training_dataset(pl.DataFrame({"x": X[:33], "vitamin": [extreme_value] * 3 + [*range(30)]}))
    assert ("looks like a mark" in caplog.text) == is_sentinel


def test_score_drops_rows_without_target():
    rows = [[0], [1], [5], [2]]
    assert (
        AutoKNNClassifier(k=1).fit(rows, ["a", None, "b", "a"]).score(rows, ["a", None, "b", "b"], [1, 9, 1, 2]) == 0.5
    )
    assert AutoKNNRegressor(k=1).fit(rows, [1, np.nan, 2, 3]).score(rows, [1, np.nan, 2, 3]) == 1


def test_fit_treats_pandas_intervals_as_classes(tmp_path):
    y = pd.cut(pd.Series([1, 2, 7, 8, 99]), [0, 5, 10])
    rows = [[1], [2], [7], [8], [99]]
    AutoKNNClassifier(k=1).fit(rows, y).save(tmp_path / "m")
    assert load(tmp_path / "m").predict([[0], [9]]).tolist() == ["(0, 5]", "(5, 10]"]
    assert load(tmp_path / "m").score(rows[:4], y[:4]) == 1
