"""Reading training rows and queries from data frames, arrays and lists."""

from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from nearkin.preprocessing.dataframes import read_query_dataset, read_training_dataset
from nearkin.preprocessing.schema_inference import ColumnOverrides

COLUMNS = {"size": [1, None, 3], "color": ["red", "blue", None], "ripe": [True, None, False]}
ROWS = [list(row) for row in zip(*COLUMNS.values(), strict=True)]
DATES = [date(1970, 1, 3), None, date(1971, 1, 1)]


@pytest.mark.parametrize(
    "X",
    [
        pl.DataFrame(COLUMNS),
        pl.DataFrame(COLUMNS).cast({"color": pl.Categorical}),
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS).convert_dtypes(),
        pd.DataFrame(COLUMNS).astype({"color": "category"}),
        pd.DataFrame(COLUMNS).astype(object),
        pd.DataFrame(ROWS),
        np.array(ROWS, dtype=object),
        ROWS,
    ],
)
def test_read_training_dataset_is_independent_of_container(X):
    dataset = read_training_dataset(X)
    assert [(column.kind, column.categories) for column in dataset.schema] == [
        ("number", ()),
        ("category", ("blue", "red")),
        ("boolean", ()),
    ]
    assert_array_equal(dataset.values, [[1, 1, 1], [np.nan, 0, np.nan], [3, np.nan, 0]])


def test_read_query_dataset_matches_frame_columns_by_name():
    training = read_training_dataset(pl.DataFrame(COLUMNS))
    reordered = pd.DataFrame({"extra": [date(2020, 1, 1)] * 3, **dict(reversed(COLUMNS.items()))})
    assert_array_equal(read_query_dataset(reordered, training).values, training.values)
    with pytest.raises(ValueError, match="lacks the column 'color'"):
        read_query_dataset(reordered.drop(columns="color"), training)


def test_read_query_dataset_matches_floats_to_integer_categories():
    training = read_training_dataset(pd.DataFrame({"zone": pd.Categorical([3, 1])}))
    assert_array_equal(read_query_dataset(np.array([[1.0], [3.0], [np.nan]]), training).values, [[0], [1], [np.nan]])


def test_read_query_dataset_matches_codes_reformatted_by_excel_or_pandas():
    training = read_training_dataset(pl.DataFrame({"zip": ["01234", "98765"]}))
    assert_array_equal(read_query_dataset([["1234"], ["98765.0"], ["12340"]], training).values.ravel(), [0, 1, 2])


def test_read_training_dataset_infers_type_of_pandas_integers_with_missing_value():
    X = pd.DataFrame({"store_id": [7, 7, 9, 9, None], "day": [20240131, 20240201, 20240202, 20240203, None]})
    assert [column.kind for column in read_training_dataset(X).schema] == ["category", "date"]


@pytest.mark.parametrize(
    "X",
    [
        pl.DataFrame({"day": DATES}),
        pd.DataFrame({"day": DATES}),
        pd.DataFrame({"day": pd.to_datetime(DATES)}),
        pd.DataFrame({"day": pd.to_datetime(DATES, utc=True).tz_convert("Asia/Shanghai")}),
        pd.DataFrame({"day": ["3 Jan 1970", None, "1971-01-01"]}),
        np.array(DATES, "datetime64[D]")[:, None],
    ],
)
def test_dates_convert_to_days_from_every_container(X):
    expected = [2, np.nan, 365]
    assert_array_equal(read_training_dataset(X).values.ravel(), expected)
    assert_array_equal(
        read_query_dataset(X, read_training_dataset(pl.DataFrame({"day": DATES}))).values.ravel(), expected
    )


@pytest.mark.parametrize(
    "X",
    [
        pl.DataFrame({"size": pl.Series(["L", "S", None], dtype=pl.Enum(["S", "M", "L"]))}),
        pd.DataFrame({"size": pd.Categorical(["L", "S", None], ["S", "M", "L"], ordered=True)}),
    ],
)
def test_read_training_dataset_preserves_category_order(X):
    training = read_training_dataset(X)
    assert_array_equal(training.values.ravel(), [2, 0, np.nan])
    assert_array_equal(read_query_dataset([["m"], ["XL"]], training).values.ravel(), [1, np.nan])


def test_read_query_dataset_matches_names_and_labels_case_insensitively():
    training = read_training_dataset(pl.DataFrame(COLUMNS))
    queries = pl.DataFrame({"RIPE": ["yes", "0"] * 200, " Size": [1, 2] * 200, "Color": ["RED ", "pink"] * 200})
    assert_array_equal(read_query_dataset(queries, training).values[:2], [[1, 1, 1], [2, 2, 0]])


def test_read_training_dataset_copies_values():
    X = np.ones((2, 2))
    assert not np.shares_memory(read_training_dataset(X).values, X)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ([1, 2], "rows of equal length"),
        ([[1, 2], [3]], "rows of equal length"),
        (np.empty((0, 2)), "empty"),
        ([[1], [np.inf]], "inf in row 1"),
        ([["1.5"], ["2.5"], ["x"], ["3"]], "Row 2: 'x' in the column 'column 1'"),
        (np.array([[1j]]), "Complex"),
    ],
)
def test_read_training_dataset_rejects_invalid_input(X, message):
    with pytest.raises(ValueError, match=message):
        read_training_dataset(X)


@pytest.mark.parametrize(("Q", "message"), [([[1]], "has 1 features"), ([[1, "x"]], "'column 2' is not a number")])
def test_read_query_dataset_rejects_invalid_input(Q, message):
    with pytest.raises(ValueError, match=message):
        read_query_dataset(Q, read_training_dataset([[1, 2]]))


@pytest.mark.parametrize("dtype", [pd.ArrowDtype(pa.decimal128(6, 3)), object])
def test_decimals_convert_to_numbers(dtype):
    X = pd.DataFrame({"price": pd.Series([Decimal("1.250"), Decimal("2.5")], dtype=dtype), "size": ["1,5", "2,5"]})
    dataset, expected = read_training_dataset(X), [[1.25, 1.5], [2.5, 2.5]]
    assert dataset.values.tolist() == expected
    assert read_query_dataset(X, dataset).values.tolist() == expected


def test_ordered_override_can_rank_a_missing_value_marker():
    dataset = read_training_dataset(
        pd.DataFrame({"cellar": ["good", "NA"]}), ColumnOverrides(ordered={"cellar": ["NA", "good"]})
    )
    assert dataset.values.ravel().tolist() == [1, 0]
