"""A row gets the same prediction from a frame, a dict, a list and each file format, alone or in a batch.

Each case is one dtype of pandas, polars or Arrow. Cases with the same kind of value have the same rows, so they
can share the predictions from the containers that do not store a dtype.
"""

import csv
import pickle
import zlib
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from numpy.testing import assert_allclose

from nearkin import AutoKNNRegressor, read_table
from nearkin.io.queries import iter_queries
from nearkin.io.read import FileOptions

# The names that libsvm gives its columns. The first has the dtype under test, and the second holds floats.
COLUMN_NAMES = ["feature 1", "feature 2"]

# The last query rows have values that are not in training.
TRAINING_ROW_COUNT, ROW_COUNT = 8, 10
MISSING_ROW = 2

# The shortest text of a float32 differs from its value in the 8th digit.
TOLERANCE = 1e-4

NEW_YORK = ZoneInfo("America/New_York")


def build_timestamp(number, zone=None):
    naive = datetime(2024, 1, 1) + timedelta(days=3 * number, seconds=617 * number)
    return naive if zone is None else naive.replace(tzinfo=UTC).astimezone(zone)


# Each maps an integer from 1 to 99 to a value.
VALUE_FACTORIES = {
    "boolean": lambda number: number % 2 == 0,
    "small integer": lambda number: number,
    "signed integer": lambda number: number - 50,
    "int64 code": lambda number: 1234567890123456000 + number,
    "uint64 code": lambda number: 18200000000000000000 + number,
    "int128 code": lambda number: 10**30 + number,
    "float16": lambda number: number / 8,
    "float": lambda number: (number - 30) / 10,
    "tiny float": lambda number: number * 1e-7,
    "huge float": lambda number: number * 1e17,
    "decimal": lambda number: (Decimal(number) / 4).quantize(Decimal("0.001")),
    "decimal code": lambda number: Decimal(10**25 + number),
    "label": lambda number: f"größe {chr(97 + number % 26)}{chr(97 + number // 26)}",
    "date": lambda number: build_timestamp(number).date(),
    "timestamp": build_timestamp,
    "UTC timestamp": lambda number: build_timestamp(number, UTC),
    "zoned timestamp": lambda number: build_timestamp(number, NEW_YORK),
    "offset timestamp": lambda number: build_timestamp(number, timezone(timedelta(hours=5, minutes=30))),
    "time": lambda number: build_timestamp(number).time(),
    "duration": lambda number: timedelta(seconds=3617 * number),
    "month": lambda number: pd.Period("2020-01", "M") + number,
    "day": lambda number: pd.Period("2020-01-01", "D") + number,
    "interval": lambda number: pd.Interval(number, number + 1),
    "vector": lambda number: [number / 4, 25 - number / 8, 1.0],
    "null": lambda number: None,
}


class Case(NamedTuple):
    library: str
    value_kind: str
    dtype: Any  # Or a function from the distinct values to a dtype.
    is_nullable: bool = True

    def __str__(self):
        return f"{self.library}-{getattr(self.dtype, '__name__', self.dtype)}-{self.value_kind}"


def build_ordered_dtype(values):
    return pd.CategoricalDtype(values, ordered=True)


def build_enum_dtype(values):
    return pl.Enum(values)


BITS = 8, 16, 32, 64
UNITS = "s", "ms", "us", "ns"

ARROW_TYPES = [
    ("null", pa.null()),
    ("boolean", pa.bool_()),
    *(("signed integer", pa.type_for_alias(f"int{bits}")) for bits in BITS),
    *(("small integer", pa.type_for_alias(f"uint{bits}")) for bits in BITS),
    ("int64 code", pa.int64()),
    ("uint64 code", pa.uint64()),
    ("float16", pa.float16()),
    ("float", pa.float32()),
    ("float", pa.float64()),
    *(("decimal", build(8, 3)) for build in (pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256)),
    ("decimal code", pa.decimal128(38, 0)),
    *(("label", dtype) for dtype in (pa.string(), pa.large_string(), pa.string_view())),
    ("label", pa.dictionary(pa.int32(), pa.string())),
    ("int64 code", pa.dictionary(pa.int32(), pa.int64())),
    *(("date", dtype) for dtype in (pa.date32(), pa.date64())),
    *(("timestamp", pa.timestamp(unit)) for unit in UNITS),
    ("UTC timestamp", pa.timestamp("us", "UTC")),
    ("zoned timestamp", pa.timestamp("ms", NEW_YORK.key)),
    *(("time", dtype) for dtype in (pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns"))),
    *(("duration", pa.duration(unit)) for unit in UNITS),
    *(("vector", dtype) for dtype in (pa.list_(pa.float64()), pa.large_list(pa.float32()), pa.list_(pa.float32(), 3))),
]
POLARS_TYPES = [
    ("null", pl.Null),
    ("boolean", pl.Boolean),
    *(("signed integer", getattr(pl, f"Int{bits}")) for bits in (*BITS, 128)),
    *(("small integer", getattr(pl, f"UInt{bits}")) for bits in (*BITS, 128)),
    ("int64 code", pl.Int64),
    ("uint64 code", pl.UInt64),
    ("int128 code", pl.Int128),
    ("float16", pl.Float16),
    ("float", pl.Float32),
    *((kind, pl.Float64) for kind in ("float", "tiny float", "huge float")),
    ("decimal", pl.Decimal(8, 3)),
    ("decimal code", pl.Decimal(38, 0)),
    *(("label", dtype) for dtype in (pl.String, pl.Categorical, build_enum_dtype, pl.Object)),
    ("date", pl.Date),
    *(("timestamp", pl.Datetime(unit)) for unit in UNITS[1:]),
    ("UTC timestamp", pl.Datetime("us", "UTC")),
    ("zoned timestamp", pl.Datetime("us", NEW_YORK.key)),
    ("time", pl.Time),
    *(("duration", pl.Duration(unit)) for unit in UNITS[1:]),
    *(("vector", dtype) for dtype in (pl.List(pl.Float64), pl.Array(pl.Float32, 3))),
]
NUMPY_TYPES = [
    ("boolean", "bool"),
    *(("signed integer", f"int{bits}") for bits in BITS),
    *(("small integer", f"uint{bits}") for bits in BITS),
    ("int64 code", "int64"),
    ("uint64 code", "uint64"),
    ("small integer", "Sparse[int]"),
]
PANDAS_TYPES = [
    ("boolean", "boolean"),
    *(("signed integer", f"Int{bits}") for bits in BITS),
    *(("small integer", f"UInt{bits}") for bits in BITS),
    ("int64 code", "Int64"),
    ("uint64 code", "UInt64"),
    ("float16", "float16"),
    *(("float", dtype) for dtype in ("float32", "float64", "Float32", "Float64", "Sparse[float]")),
    *((kind, "float64") for kind in ("small integer", "tiny float", "huge float")),
    *(("label", dtype) for dtype in ("str", "string[python]", "string[pyarrow]")),
    *((kind, "category") for kind in ("label", "boolean", "small integer", "int64 code", "float", "timestamp")),
    *((kind, build_ordered_dtype) for kind in ("label", "small integer", "interval")),
    *(("timestamp", f"datetime64[{unit}]") for unit in UNITS),
    ("UTC timestamp", "datetime64[us, UTC]"),
    ("zoned timestamp", f"datetime64[ns, {NEW_YORK.key}]"),
    ("offset timestamp", "datetime64[us, UTC+05:30]"),
    *(("duration", f"timedelta64[{unit}]") for unit in UNITS),
    ("month", "period[M]"),
    ("day", "period[D]"),
    ("interval", "interval"),
    *((kind, "object") for kind in VALUE_FACTORIES),
    *((kind, pd.ArrowDtype(dtype)) for kind, dtype in ARROW_TYPES),
]
CASES = [
    *(Case("arrow", *pair) for pair in ARROW_TYPES),
    *(Case("polars", *pair) for pair in POLARS_TYPES),
    *(Case("pandas", *pair, is_nullable=False) for pair in NUMPY_TYPES),
    *(Case("pandas", *pair) for pair in PANDAS_TYPES),
]

# Labels depend on the values more than on the dtype, so each library has one case for each kind of value.
CATEGORICAL_CASES = [
    *{(case.library, case.value_kind): case for case in CASES[::-1] if case.value_kind != "vector"}.values(),
    Case("polars", "float", pl.Float64),
]


def generate_rows(case):
    rng = np.random.default_rng(zlib.crc32(case.value_kind.encode()))
    values = [*map(VALUE_FACTORIES[case.value_kind], rng.choice(range(1, 100), ROW_COUNT, replace=False).tolist())]
    if case.is_nullable:
        values[MISSING_ROW] = None
    return [*zip(values, (rng.permutation(ROW_COUNT) + 0.25).tolist(), strict=True)]


def build_frame(case, rows):
    values, floats = map(list, zip(*rows, strict=True))
    dtype = case.dtype
    if dtype in (build_ordered_dtype, build_enum_dtype):
        dtype = dtype([value for value in values if value is not None])
    if case.library == "arrow":
        return pa.table([pa.array(values, dtype), floats], names=COLUMN_NAMES)
    if case.library == "polars":
        return pl.DataFrame([pl.Series(COLUMN_NAMES[0], values, dtype), pl.Series(COLUMN_NAMES[1], floats)])
    column = pd.Series(values, dtype=object).astype(dtype) if dtype == "category" else pd.Series(values, dtype=dtype)
    return pd.DataFrame({COLUMN_NAMES[0]: column, COLUMN_NAMES[1]: floats})


def list_records(frame):
    """Return the rows as the frame's own library converts them to dicts."""
    if isinstance(frame, pd.DataFrame):
        return frame.to_dict("records")
    return frame.to_dicts() if isinstance(frame, pl.DataFrame) else frame.to_pylist()


def format_cell(value):
    """Text formats have no duration type, so they hold seconds."""
    return str(value.total_seconds() if isinstance(value, timedelta) else value)


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [COLUMN_NAMES, *(["" if cell is None else format_cell(cell) for cell in row] for row in rows)]
        )


def write_xlsx(path, rows):
    """A value that no cell type holds exactly is written as text."""
    formats = {date: "yyyy-mm-dd", datetime: "yyyy-mm-dd hh:mm:ss", time: "hh:mm:ss", timedelta: "[h]:mm:ss"}
    with xlsxwriter.Workbook(path, {"in_memory": True}) as book:
        sheet = book.add_worksheet()
        for row_index, row in enumerate([COLUMN_NAMES, *rows]):
            for column_index, value in enumerate(row):
                is_number = isinstance(value, int | Decimal) and abs(value) < 10**15
                if type(value) in formats and not getattr(value, "tzinfo", None):
                    cell_format = book.add_format({"num_format": formats[type(value)]})
                    sheet.write_datetime(row_index, column_index, value, cell_format)
                elif (isinstance(value, float) and float(f"{value:.16g}") == value) or is_number:
                    sheet.write(row_index, column_index, value)
                elif value is not None:
                    sheet.write_string(row_index, column_index, str(value))


def write_parquet(path, frame):
    if isinstance(frame, pa.Table):
        pq.write_table(frame, path)
    elif isinstance(frame, pl.DataFrame):
        frame.write_parquet(path)
    else:
        frame.to_parquet(path)


def write_arff(path, rows):
    is_numeric = all(isinstance(value, int | float | None) and not isinstance(value, bool) for value, _ in rows)
    lines = ["@relation rows", f"@attribute '{COLUMN_NAMES[0]}' {'numeric' if is_numeric else 'string'}"]
    lines += [f"@attribute '{COLUMN_NAMES[1]}' numeric", "@data"]
    for value, number in rows:
        lines.append(f"{'?' if value is None else value if is_numeric else repr(format_cell(value))},{number}")
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def write_npy(path, frame):
    with path.open("wb") as file:
        np.save(file, frame.to_records(index=False), allow_pickle=False)


def write_libsvm(path, rows):
    path.write_text("".join(f"0 1:{value} 2:{number}\n" for value, number in rows))


def supports_parquet(case):
    """Return whether the case's library can write its dtype to Parquet, and nearkin can read that type."""
    if case.dtype is pl.Object or str(case.dtype).startswith("Sparse"):
        return False
    if case.value_kind == "offset timestamp":  # polars rejects the zone +05:30
        return False
    if case.value_kind == "interval":
        return case.dtype == "interval"
    return case.dtype != "object" or case.value_kind not in ("int128 code", "uint64 code", "month", "day")


def predict_file(estimator, write, content, path):
    write(path, content)
    model = estimator.model_
    batches = iter_queries(model.dataset, None, path, None, FileOptions())
    return np.concatenate([model.predict_outputs(queries, model.target.decode_predictions) for _, queries in batches])


def predict_typed_containers(estimator, case, frame, path):
    """Map the name of each container that is derived from `frame`, and so from its dtype, to its predictions."""
    records = list_records(frame)
    predictions = {
        "frame": estimator.predict(frame),
        "the library's dicts": estimator.predict(records[0] if len(records) == 1 else records),
    }
    if supports_parquet(case):
        predictions["write_parquet"] = predict_file(estimator, write_parquet, frame, path)
    dtype = frame.dtypes.iloc[0] if case.library == "pandas" else None
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        predictions["write_npy"] = predict_file(estimator, write_npy, frame, path)
    return predictions


def predict_untyped_containers(estimator, case, rows, path):
    """Map the name of each container that is built from `rows` alone to its predictions."""
    writers = [] if case.value_kind == "vector" else [write_csv, write_xlsx, write_arff]
    if all(type(value) in (int, float) and value == float(value) for value, _ in rows):
        writers.append(write_libsvm)
    return {
        "dicts": estimator.predict([dict(zip(COLUMN_NAMES, row, strict=True)) for row in rows]),
        "lists": estimator.predict([[*row] for row in rows]),
        **{write.__name__: predict_file(estimator, write, rows, path) for write in writers},
    }


@pytest.fixture(scope="module")
def prediction_cache():
    """Return a cache of `predict_untyped_containers`, keyed by the pickled training dataset and the query rows.

    Many dtypes produce the same dataset, and so the same model. Parsing the same files for each is slow.
    """
    return {}


def fit_model(frame, **overrides):
    """Every training row has a weight that depends on its distance, so any change to a query changes its prediction."""
    model = AutoKNNRegressor(
        plain=True, k=TRAINING_ROW_COUNT, weights="distance", metric="euclidean", scale="standard", **overrides
    )
    return model.fit(frame[:TRAINING_ROW_COUNT], np.arange(TRAINING_ROW_COUNT))


@pytest.mark.parametrize(
    ("case", "override"),
    [*((case, "use") for case in CASES), *((case, "categorical") for case in CATEGORICAL_CASES)],
    ids=str,
)
def test_prediction_is_identical_in_every_container(case, override, tmp_path, prediction_cache):
    rows = generate_rows(case)
    frame = build_frame(case, rows)
    estimator = fit_model(frame, **{override: COLUMN_NAMES[0]})
    expected = estimator.predict(frame)
    assert_allclose(expected[:TRAINING_ROW_COUNT], np.arange(TRAINING_ROW_COUNT), atol=TOLERANCE)
    path, dataset_key = tmp_path / "rows", pickle.dumps(estimator.model_.dataset)
    for batch in slice(None), slice(0, 1), slice(MISSING_ROW, MISSING_ROW + 1):
        if (key := (dataset_key, repr(rows[batch]))) not in prediction_cache:
            prediction_cache[key] = predict_untyped_containers(estimator, case, rows[batch], path)
        predictions = prediction_cache[key] | predict_typed_containers(estimator, case, frame[batch], path)
        for container, actual in predictions.items():
            assert_allclose(actual, expected[batch], atol=TOLERANCE, err_msg=f"{container}: {rows[batch]}", strict=True)


def test_read_table_error_names_unsupported_parquet_time_zone(tmp_path):
    pd.DataFrame({"timestamp": pd.to_datetime(["2024-01-01 12:00+05:30"])}).to_parquet(tmp_path / "rows")
    with pytest.raises(ValueError, match=r"has the time zone '\+05:30'"):
        read_table(tmp_path / "rows")
