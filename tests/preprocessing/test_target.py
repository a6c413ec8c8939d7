"""Integer labels above 2**53 stay distinct in `y` and `groups`, whichever container holds them."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from nearkin import AutoKNNClassifier, AutoKNNRegressor, KNeighborsClassifier
from nearkin.estimators._validation import encode_groups

CODES = [617700169958293503, 617700169958293504, 617700169958293505]
LABELS = [*CODES, *CODES, None]
X = np.arange(len(LABELS), dtype=np.float64)[:, None]

VECTORS = {
    "pandas series": pd.Series(LABELS, dtype="Int64"),
    "pandas array": pd.array(LABELS, "Int64"),
    "pandas categorical": pd.Categorical(pd.array(LABELS, "Int64")),
    "pandas index": pd.Index(LABELS, "Int64"),
    "polars series": pl.Series(LABELS),
    "arrow array": pa.array(LABELS),
    "list with NaN": [*LABELS[:-1], np.nan],
}
COLUMN_VECTORS = {
    "pandas frame": pd.DataFrame({"cell": pd.array(LABELS, "Int64")}),
    "polars frame": pl.DataFrame({"cell": LABELS}),
    "arrow table": pa.table({"cell": LABELS}),
    "nested list with NaN": [[label] for label in VECTORS["list with NaN"]],
}


@pytest.mark.filterwarnings("ignore:A column-vector y")
@pytest.mark.parametrize("container", VECTORS | COLUMN_VECTORS)
def test_classes_stay_distinct_with_a_missing_label(container):
    model = AutoKNNClassifier(plain=True, k=1).fit(X, (VECTORS | COLUMN_VECTORS)[container])
    assert model.predict(X[:3]).tolist() == CODES


@pytest.mark.parametrize("container", VECTORS)
def test_groups_stay_distinct_with_a_missing_label(container):
    group_indices = encode_groups(VECTORS[container], len(LABELS)).tolist()
    assert len(set(group_indices)) == 4
    assert group_indices[:3] == group_indices[3:6]


def make_rows(columns):
    return [*zip(*columns.values(), strict=True)]


@pytest.mark.parametrize("make_table", [pd.DataFrame, pl.DataFrame, make_rows])
def test_classes_stay_distinct_with_a_float_output(make_table):
    model = KNeighborsClassifier(n_neighbors=1).fit(X[:3], make_table({"cell": CODES, "flag": [0.0, 1.0, 0.0]}))
    assert model.classes_[0].tolist() == CODES


def test_zoned_index_target_is_in_seconds():
    times = pd.date_range("2024-03-01", periods=len(X), freq="h", tz="Asia/Kolkata")
    model = AutoKNNRegressor(plain=True, k=1).fit(X, times)
    assert model.predict(X[:1]).tolist() == [times[0].timestamp()]
