"""Target validation preserves labels and units when `y` has a missing value."""

from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

from nearkin import AutoKNNClassifier, AutoKNNRegressor, load

X = [[0], [1], [2]]
DAYS = [timedelta(days=1), timedelta(days=2), None]


@pytest.mark.parametrize(
    "y",
    [
        *(np.array(DAYS, "m8[us]").astype(f"m8[{unit}]") for unit in ("D", "s", "us", "ns")),
        *(pd.Series(DAYS, dtype=dtype) for dtype in ("m8[s]", "m8[ns]", "duration[ms][pyarrow]", object)),
        pl.Series(DAYS, dtype=pl.Duration("ms")),
        DAYS,
        [*DAYS[:2], pd.NaT],
        [*np.array(DAYS, "m8[ns]")],
        pd.Series(pd.to_datetime([1, 2, None], unit="D", utc=True)).dt.tz_convert("Asia/Tokyo"),
    ],
)
def test_temporal_target_is_converted_to_seconds_and_missing_rows_are_dropped(y):
    assert AutoKNNRegressor(plain=True, k=1).fit(X, y).predict(X).tolist() == [86_400, 172_800, 172_800]


@pytest.mark.parametrize("labels", [[2**60 + 1, 2**60 + 2], [1, 2**63 + 1], [2**63 + 1, 2**63 + 2]])
@pytest.mark.parametrize("has_missing", [False, True])
@pytest.mark.parametrize(
    "convert",
    [
        list,
        lambda y: [np.nan if label is None else label for label in y],
        lambda y: pd.Series(y, dtype="UInt64"),
        lambda y: pl.Series(y, dtype=pl.UInt64),
    ],
)
def test_large_integer_classes_stay_exact(labels, has_missing, convert, tmp_path):
    y = convert([*labels, None if has_missing else labels[1]])
    AutoKNNClassifier(plain=True, k=1).fit(X, y).save(tmp_path / "model")
    assert load(tmp_path / "model").predict(X[:2]).tolist() == labels


@pytest.mark.parametrize("dtype", ["boolean", object])
@pytest.mark.parametrize("last_label", [True, None])
def test_boolean_classes_stay_boolean(dtype, last_label):
    y = pd.Series([True, False, last_label], dtype=dtype)
    assert AutoKNNClassifier(plain=True, k=1).fit(X, y).classes_.dtype == bool
