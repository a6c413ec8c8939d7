"""Convert a column of any library to NumPy or Python values without running polars, and those to a polars series."""

from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import polars as pl

from nearkin._fork_safety import would_polars_deadlock
from nearkin.preprocessing.column_names import escape_series_name
from nearkin.preprocessing.parsing.labels import normalize_interval
from nearkin.preprocessing.parsing.numbers import FLOAT64_INTEGER_LIMIT, format_round_trip, may_be_rounded

_NUMBER_TYPES = int, float, Decimal, np.integer, np.floating


class RawColumn(NamedTuple):
    """An unparsed column that can be sent to another process, because polars may deadlock in a forked one."""

    name: str
    data: Any  # An array, 2-D for embeddings; a list of strings or booleans, None where missing; or a polars series.
    categories: list[str] | bool = False  # Whether it is categorical; or its categories, if they are ordered.
    formatted_floats: frozenset[str] = frozenset()  # Strings with a decimal point that came from non-string cells.
    time_zone: str | None = None  # The original zone of an array of timestamps, which are in UTC.

    def to_series(self) -> pl.Series:
        if isinstance(self.data, pl.Series):
            return self.data.alias(escape_series_name(self.name))
        if isinstance(self.data, np.ma.MaskedArray):
            return pl.Series(escape_series_name(self.name), self.data.data).scatter(
                np.flatnonzero(self.data.mask), None
            )
        series = pl.Series(escape_series_name(self.name), self.data, nan_to_null=True)
        if self.time_zone:
            return series.dt.replace_time_zone("UTC")
        if isinstance(self.categories, list):
            return series.cast(pl.Enum(self.categories))
        if self.categories:
            return series.cast(pl.Categorical)
        return series.cast(pl.String) if series.dtype == pl.Null else series


def to_raw_column(column: Any, name: str, is_numeric: bool = False) -> RawColumn:
    """Convert a column to a library-independent form.

    Parameters
    ----------
    column : narwhals.Series, numpy.ndarray or list
        The cells.
    name : str
        The column name.
    is_numeric : bool
        Whether strings in `column` will be parsed as numbers.

    Returns
    -------
    RawColumn
    """
    if isinstance(column, list):
        return _convert_objects(column, name, is_numeric)
    if isinstance(column, np.ndarray):
        if column.dtype == object:
            return _convert_objects(column.tolist(), name, is_numeric)
        return RawColumn(name, column.astype(f"{column.dtype.kind}8[us]") if column.dtype.kind in "mM" else column)
    if isinstance(native := column.to_native(), pl.Series):
        if native.dtype != pl.Object and not would_polars_deadlock():
            return RawColumn(name, native)
        cells = native.to_list()
    elif column.dtype.is_numeric():
        needs_floats = column.dtype.is_decimal() or column.null_count()
        # Arrow raises on casting an integer that float64 would round.
        numbers = (column.cast(nw.Float64) if needs_floats and not column.dtype.is_integer() else column).to_numpy()
        numbers = np.asarray(numbers, np.float64 if needs_floats else None)
        if is_numeric or not needs_floats or column.dtype.is_float() or not may_be_rounded(numbers):
            return RawColumn(name, numbers)
        cells = list_cells(column)
    elif isinstance(column.dtype, nw.Datetime | nw.Duration):
        time_zone = getattr(column.dtype, "time_zone", None)
        return to_raw_column(convert_to_naive_utc(column).to_numpy(), name)._replace(time_zone=time_zone)
    else:
        cells = list_cells(column)
    if not isinstance(column.dtype, nw.Categorical | nw.Enum):
        return to_raw_column(cells, name, is_numeric)
    labels = [cell if type(cell) is str else format_cell(cell) for cell in cells]
    if isinstance(column.dtype, nw.Enum):
        return RawColumn(name, labels, [str(format_cell(category)) for category in column.dtype.categories])
    return RawColumn(name, labels, categories=True)


def convert_to_naive_utc(column: nw.Series[Any]) -> nw.Series[Any]:
    """Convert zoned timestamps to naive timestamps in UTC. Return any other `column` unchanged."""
    if getattr(column.dtype, "time_zone", None):
        return column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    return column


def list_cells(column: nw.Series[Any]) -> list[Any]:
    """Return the cells of `column` as Python objects, with None for each missing value."""
    pairs = zip(column.to_list(), column.is_null().to_list(), strict=True)
    return [None if is_missing else cell for cell, is_missing in pairs]


def _convert_objects(cells: list[Any], name: str, is_numeric: bool) -> RawColumn:
    """Convert `cells` to booleans, numbers or vectors if possible, and else to strings to be parsed as in a file."""
    cell_types = set(map(type, cells)) - {type(None)}
    if cell_types == {str}:
        return RawColumn(name, cells)
    if cell_types and cell_types <= {bool, np.bool_}:
        return RawColumn(name, [cell if cell is None else bool(cell) for cell in cells])
    if np.timedelta64 not in cell_types and all(issubclass(cell_type, _NUMBER_TYPES) for cell_type in cell_types):
        numbers = np.array(cells, np.float64)
        are_floats = all(issubclass(cell_type, float | np.floating) for cell_type in cell_types)
        if is_numeric or are_floats or not may_be_rounded(numbers):
            return RawColumn(name, numbers)
        if (integers := _to_masked_integers(cells, np.isnan(numbers))) is not None:
            return RawColumn(name, integers)
    if cell_types & {dict, list, set, tuple, np.ndarray}:
        return RawColumn(name, _stack_vectors(cells, name))
    texts = [format_round_trip(cell) if is_numeric and isinstance(cell, float) else format_cell(cell) for cell in cells]
    formatted = (text for cell, text in zip(cells, texts, strict=True) if text and not isinstance(cell, str))
    return RawColumn(name, texts, formatted_floats=frozenset(text for text in formatted if "." in text))


def _to_masked_integers(cells: list[Any], is_missing: np.ndarray) -> np.ma.MaskedArray | None:
    """Return numeric `cells` as int64 or uint64, or None if one is a float, has a fraction or is out of range."""
    numbers = [0 if missing else cell for cell, missing in zip(cells, is_missing, strict=True)]
    if any(isinstance(number, float | np.floating) or abs(number) >= 2**64 or number % 1 for number in numbers):
        return None
    integers = to_exact_array([*map(int, numbers)])
    return None if integers.dtype == object else np.ma.masked_array(integers, is_missing)


def to_exact_array(cells: list[Any]) -> np.ndarray:
    """Return `np.array(cells)`, but never as floats if all `cells` are integers."""
    array = np.array(cells)
    if array.dtype.kind == "f" and array.size and all(isinstance(cell, int | np.integer) for cell in cells):
        return np.array([*map(int, cells)], np.uint64 if array.min() >= 0 else object)
    return array


def to_seconds(values: np.ndarray) -> np.ndarray:
    """Convert timedelta64 `values` to seconds, and datetime64 to seconds since 1970. NaT becomes NaN."""
    durations = values - np.datetime64(0, "s") if values.dtype.kind == "M" else values
    return np.asarray(durations / np.timedelta64(1, "s"))


def convert_duration(cell: Any) -> Any:
    """Convert a Python, pandas or NumPy duration to seconds. Return any other `cell` unchanged."""
    if isinstance(cell, np.timedelta64):
        return float(to_seconds(np.array(cell)))
    return cell.total_seconds() if hasattr(cell, "total_seconds") else cell


def _stack_vectors(cells: list[Any], name: str) -> np.ndarray:
    """Stack `cells`, which are lists of numbers, as the rows of a matrix. The row of a missing cell is all NaN."""
    rows = [row for row, cell in enumerate(cells) if isinstance(cell, list | tuple | np.ndarray) or format_cell(cell)]
    with suppress(TypeError, ValueError):
        vectors = np.array([cells[row] for row in rows])
        if vectors.ndim == 2 and vectors.shape[1] and vectors.dtype.kind in "iuf":
            matrix = np.full((len(cells), vectors.shape[1]), np.nan, np.result_type(vectors, np.float32))
            matrix[rows] = vectors
            return matrix
    raise TypeError(
        f"In column {name!r}, each argument must be a string, a date or a number, or else all must be lists of "
        "equally many numbers."
    )


def format_cell(cell: Any) -> str | None:
    """Return `cell` as a string, or None if missing. 3.0 gives "3", because a missing value makes integers floats."""
    if cell is None or str(cell) in ("<NA>", "NaT") or cell != cell:
        return None
    if hasattr(cell, "closed"):  # a pandas Interval
        return normalize_interval(str(cell))
    cell = convert_duration(cell)
    is_integer = isinstance(cell, float) and cell.is_integer() and abs(cell) < FLOAT64_INTEGER_LIMIT
    return str(int(cell) if is_integer else cell)
