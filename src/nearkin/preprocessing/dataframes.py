"""Convert data frames, arrays, dicts and lists of rows to a `Dataset`, and results back to the caller's frame type."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import narwhals as nw
import numpy as np
import polars as pl

from nearkin._fork_safety import call_with_polars
from nearkin.preprocessing.column_names import escape_series_name, find_column, generate_default_names, match_names
from nearkin.preprocessing.column_types import DateColumn, NumberColumn, SparseColumn
from nearkin.preprocessing.column_types.feature import get_feature_columns
from nearkin.preprocessing.conversion import RawColumn, convert_to_naive_utc, list_cells, to_exact_array, to_raw_column
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.parsing.numbers import may_be_rounded
from nearkin.preprocessing.parsing.parser import ColumnParser
from nearkin.preprocessing.queries import QueryReader
from nearkin.preprocessing.row_ids import DEFAULT_INDEX_NAME, RowIds, find_id_column, read_index_ids, to_id_array
from nearkin.preprocessing.schema_inference import ColumnOverrides, fit_dataset
from nearkin.search.validation import convert_to_numpy, is_sparse

# A sparse matrix is stored as a single column with this name.
SPARSE_COLUMN_NAME = "features"


def read_training_dataset(
    X: Any,
    overrides: ColumnOverrides | None = None,
    row_indices: np.ndarray | None = None,
    for_imputation: bool = False,
) -> Dataset:
    """Infer the schema of a table, and copy its values.

    Parameters
    ----------
    X : frame, array, sparse matrix or list of rows
        The training rows.
    overrides : ColumnOverrides, optional
        The user's column options. Without any, every column of a numeric array is used.
    row_indices : numpy.ndarray, optional
        The rows to train on. The default is all rows.
    for_imputation : bool
        Whether the dataset is for an imputer, which keeps constant columns.

    Returns
    -------
    Dataset
    """
    X, _ = materialize_table(X)
    overrides = overrides or ColumnOverrides()
    if is_sparse(X):
        return _read_sparse_training(X, overrides, row_indices)
    labels, columns = _split_columns(X)
    if len(columns) == 0:
        raise ValueError(f"X is empty: it has 0 feature(s) (shape={np.shape(X)}) while a minimum of 1 is required.")
    explicit_names = _get_explicit_names(labels)
    names = explicit_names or generate_default_names(len(columns))
    if isinstance(columns, np.ndarray) and overrides == ColumnOverrides():
        values = np.array(columns.T if row_indices is None else columns.T[row_indices], np.float64, order="C")
        return Dataset(
            schema=tuple(map(NumberColumn, names)), values=values, has_names=False, input_names=names
        ).validate_magnitude()
    raw_columns = [*map(to_raw_column, columns, names, strict=True)]
    dataset = call_with_polars(
        _parse_training, raw_columns, overrides, explicit_names is not None, row_indices, for_imputation
    )
    return replace(dataset, has_non_string_labels=_are_non_string(labels))


def _read_sparse_training(X: Any, overrides: ColumnOverrides, row_indices: np.ndarray | None) -> Dataset:
    if overrides != ColumnOverrides():
        raise ValueError("The features of a sparse X form one column, so none can be ignored or given a role. Slice X.")
    _check_matrix(X)
    values, column = SparseColumn(SPARSE_COLUMN_NAME, length=int(X.shape[1])).encode_matrix(X)
    dataset = Dataset(schema=(column,), values=values[:, None], has_names=False, input_names=(SPARSE_COLUMN_NAME,))
    return dataset if row_indices is None else dataset.subset_and_prune(row_indices)


def _parse_training(
    columns: list[RawColumn],
    overrides: ColumnOverrides,
    has_names: bool,
    row_indices: np.ndarray | None,
    for_imputation: bool,
) -> Dataset:
    return fit_dataset(
        _create_parser(columns), overrides, has_names=has_names, row_indices=row_indices, for_imputation=for_imputation
    )


def count_input_columns(training: Dataset) -> int:
    """Return the number of columns in the table that `training` was read from."""
    return first.length if isinstance(first := training.schema[0], SparseColumn) else len(training.input_names)


def get_input_columns(X: Any, training: Dataset) -> list[tuple[int, Any]]:
    """Return the index in `X` and the raw cells of each `training` column. `X` must have them all."""
    labels, columns = _split_columns(X)
    return [(index, columns[index]) for index in _match_columns(labels, len(columns), training) or ()]


def _match_columns(labels: Sequence[Any], column_count: int, training: Dataset) -> list[int] | None:
    """Return the index of each `training` column in a table with these `labels`, or None if `column_count` is wrong."""
    names = _resolve_names(labels, training)
    return training.match_by_name(names, "X") if names else training.match_by_position(column_count)


def _resolve_names(labels: Sequence[Any], training: Dataset) -> tuple[str, ...] | None:
    """Return the names by which columns with these `labels` match those of `training`, or None to match by position.

    Non-string labels, such as pandas' default 0 and 1, are names if they include those of all the training columns.
    """
    if not _are_non_string(labels):
        return _get_explicit_names(labels) if training.has_names else None
    names = tuple(map(str, labels))
    if not training.has_names:
        if not training.has_non_string_labels:
            return None
        name_by_default_label = {str(index): name for index, name in enumerate(training.input_names)}
        names = tuple(name_by_default_label.get(name, name) for name in names)
    elif training.has_non_string_labels and _get_explicit_names(labels):
        return names
    return names if {*training.names} <= {*names} else None


def read_training_times(X: Any, time: str | int, dataset: Dataset, row_indices: np.ndarray) -> np.ndarray:
    """Return the values of the column `time` at `row_indices` of `X`, even if the training `dataset` dropped it."""
    name = dataset.input_names[find_column(time, dataset.input_names)]
    if name in dataset.dropped_columns:
        overrides = ColumnOverrides(use=[name], ignore=[other for other in dataset.input_names if other != name])
        dataset = read_training_dataset(X, overrides, row_indices)
    column_index = dataset.names.index(name)
    if not isinstance(dataset.schema[column_index], NumberColumn | DateColumn):
        raise ValueError(f"time needs a column of dates or numbers, and {name!r} is neither.")
    if (is_missing := np.isnan(dataset.values[:, column_index])).any():
        raise ValueError(
            f"Row {row_indices[is_missing.argmax()]} has nothing in {name!r}, the time column. Fill it in."
        )
    return dataset.values[:, column_index]


def read_training_ids(X: Any, dataset: Dataset) -> RowIds | None:
    """Return the row IDs of `X`: a named pandas index, or else the ID column of `dataset`, or else any pandas index."""
    index_ids, name = read_index_ids(X), find_id_column(dataset)
    if name is None or (index_ids is not None and index_ids.name != DEFAULT_INDEX_NAME):
        return index_ids
    return _read_column_ids(X, name, dataset)


def read_added_ids(X: Any, training: Dataset, existing: RowIds | None) -> RowIds | None:
    """Return the IDs of the added rows `X`, from the same source as the `existing` IDs. A Series' ID is its name."""
    if existing is not None and existing.is_index and are_records(X):
        return existing._replace(values=to_id_array([getattr(record, "name", None) for record in X]))
    return read_index_ids(X) if existing is None or existing.is_index else _read_column_ids(X, existing.name, training)


def _read_column_ids(X: Any, name: str, training: Dataset) -> RowIds | None:
    labels, columns = _split_columns(X)
    names = _resolve_names(labels, training) or training.input_names
    if len(names) != len(columns) or (column_index := match_names([name], names)[0]) is None:
        return None
    cells = columns[column_index]
    if not isinstance(cells, list):
        cells = cells.tolist() if isinstance(cells, np.ndarray) else cells.to_list()
    return RowIds(name, to_id_array(cells))


def read_query_dataset(X: Any, training: Dataset, model_name: str = "the model") -> Dataset:
    """Read queries with the schema of the training rows.

    Parameters
    ----------
    X : frame, array, sparse matrix, list of rows, or one row as a dict or a pandas Series
        The queries. Columns are matched by name if both `X` and `training` have names, and otherwise by position.
    training : Dataset
        The training rows of the model.
    model_name : str
        The name of the model in error messages.

    Returns
    -------
    Dataset
        With the columns of `training`. Unseen categories are numbered after the training categories.
    """
    if isinstance(first := training.schema[0], SparseColumn):
        return _read_sparse_queries(X, first, training, model_name)
    if is_record(X):
        X, model_name = [X], f"a {type(X).__name__} is one row, and {model_name}"
    labels, columns = _split_columns(X)
    if (indices := _match_columns(labels, len(columns), training)) is None:
        _raise_feature_count_error(len(columns), training, model_name)
    if are_records(X):
        _check_records(X, indices, training)
    if (
        isinstance(columns, np.ndarray)
        and not training.missing_markers
        and {*map(type, training.schema)} == {NumberColumn}
    ):
        values = np.array((columns if len(indices) == len(columns) else columns[indices]).T, np.float64, order="C")
        return replace(training, values=values).validate_magnitude()

    pairs = zip(indices, training.schema, strict=True)
    raw_columns = [to_raw_column(columns[i], column.name, isinstance(column, NumberColumn)) for i, column in pairs]
    values = np.empty((len(raw_columns[0].data), len(raw_columns)))
    for column_index, column in enumerate(training.schema):
        if (
            training.missing_markers
            or (converted := column.try_fast_conversion(raw_columns[column_index].data)) is None
        ):
            return call_with_polars(_parse_queries, raw_columns, training.take(slice(0)))
        values[:, column_index] = converted
    return replace(training, values=values).validate_magnitude()


def is_record(X: Any) -> bool:
    """Return whether `X` is a record: a dict or a pandas Series, which maps column names to cells."""
    return isinstance(X, Mapping) or nw.dependencies.is_pandas_series(X)


def are_records(X: Any) -> bool:
    """Return whether `X` is a non-empty list or tuple of records."""
    return isinstance(X, list | tuple) and len(X) > 0 and all(map(is_record, X))


def _collect_keys(records: Iterable[Any]) -> list[Any]:
    """Return the union of the keys of `records`, in order of first occurrence."""
    return [*dict.fromkeys(key for record in records for key in record.keys())]  # noqa: SIM118


def _check_records(records: Sequence[Any], key_indices: list[int], training: Dataset) -> None:
    """Require every `training` column in each of `records`, so that a misspelled key is not read as a missing value."""
    keys, feature_columns = _collect_keys(records), get_feature_columns(training)
    for row_index, record in enumerate(records):
        for column_index, key in enumerate(keys[key_index] for key_index in key_indices):
            if key not in record:
                raise ValueError(f"Row {row_index} of X lacks the column {key!r}. For a missing value, pass None.")
            if column_index not in feature_columns and np.ndim(record[key]):
                raise ValueError(f"{key!r} has a list, but a dict is one row. Pass a list of dicts, or a frame.")


def _read_sparse_queries(X: Any, column: SparseColumn, training: Dataset, model_name: str) -> Dataset:
    X = X if is_sparse(X) else np.asarray(convert_to_numpy(X), np.float64)
    _check_matrix(X)
    if X.shape[1] != column.length:
        _raise_feature_count_error(X.shape[1], training, model_name)
    values, extended_column = column.encode_matrix(X)
    return replace(training, schema=(extended_column,), values=values[:, None])


def _check_matrix(X: Any) -> None:
    if X.ndim != 2 or not X.shape[1]:
        raise ValueError(f"X must be rows with at least 1 feature, but its shape is {X.shape}. Reshape your data.")


def _raise_feature_count_error(feature_count: int, training: Dataset, model_name: str) -> NoReturn:
    expected = count_input_columns(training)
    raise ValueError(f"X has {feature_count} features, but {model_name} is expecting {expected} features as input.")


def _parse_queries(columns: list[RawColumn], training: Dataset) -> Dataset:
    parser = _create_parser(columns)
    return QueryReader(training).read(parser.columns, parser)


def to_target_array(y: Any) -> np.ndarray:
    """Return `np.asarray(y)`, but without converting integers to floats. Zoned timestamps become datetime64 in UTC.

    Integers beside a missing value are returned as objects. So is a table whose integers float64 would round.
    """
    if isinstance(y, list | tuple):
        array = to_exact_array([*y])
        # NumPy converts NaN to text beside text, and integers to floats beside NaN.
        has_nan = array.dtype.kind in "fU" and array.ndim == 1 and any(cell != cell for cell in y)
        return np.array(y, object) if has_nan or _is_rounded_table(array) else array
    if not isinstance(y, np.ndarray) and nw.dependencies.is_into_dataframe(y):
        array = np.asarray(y)
        if array.shape[1:] == (1,):
            return to_target_array(_split_columns(y)[1][0].to_native())[:, None]
        return np.array([*map(list_cells, _split_columns(y)[1])], object).T if _is_rounded_table(array) else array
    if isinstance(series := nw.from_native(_wrap_in_series(y), series_only=True, pass_through=True), nw.Series):
        if isinstance(series.dtype, nw.Datetime | nw.Duration):
            return np.asarray(convert_to_naive_utc(series).to_numpy())
        if (array := np.asarray(y)).dtype.kind == "f" and not series.dtype.is_float():
            return np.array(list_cells(series), object)
        return array
    return np.asarray(y)


def _is_rounded_table(array: np.ndarray) -> bool:
    """Return whether `array` is a float matrix with a value that may be a rounded integer."""
    return array.ndim == 2 and array.dtype.kind == "f" and may_be_rounded(array)


def _wrap_in_series(values: Any) -> Any:
    """Convert a pandas index, an extension array or an Arrow array to a series. Return other `values` unchanged."""
    pd, pa = nw.dependencies.get_pandas(), nw.dependencies.get_pyarrow()
    if pd is not None and isinstance(values, pd.Index | pd.api.extensions.ExtensionArray):
        return values if isinstance(values, pd.MultiIndex) else pd.Series(values)
    return pa.chunked_array([values]) if pa is not None and isinstance(values, pa.Array) else values


def parse_numeric_target(y: np.ndarray, name: str, column: NumberColumn | None) -> tuple[np.ndarray, NumberColumn]:
    """Parse the strings `y` as numbers, in the format and unit of `column`, or else in inferred ones. Return both."""
    if column is None:
        return call_with_polars(_parse_target, to_raw_column(y.tolist(), name, is_numeric=True))
    training = Dataset(schema=(column,), values=np.empty((0, 1)), has_names=False, input_names=(column.name,))
    return read_query_dataset(y[:, None], training).values[:, 0], column


def _parse_target(column: RawColumn) -> tuple[np.ndarray, NumberColumn]:
    parser = _create_parser([column])
    parsed = parser.parse_numbers(
        parser.columns[0], "y must hold numbers for regression. For labels, use a classifier."
    )
    return NumberColumn.fit(parsed, parser.columns[0], parser).to_values(parsed)


def _create_parser(columns: list[RawColumn]) -> ColumnParser:
    return ColumnParser(
        [column.to_series() for column in columns],
        formatted_floats={text for column in columns for text in column.formatted_floats},
        inferred={
            ("zone", escape_series_name(column.name)): column.time_zone for column in columns if column.time_zone
        },
    )


def materialize_table(X: Any) -> tuple[Any, int]:
    """Return `X` in a form that can be read more than once, and its row count."""
    X = convert_to_numpy(X) if isinstance(X, list | tuple) or hasattr(X, "shape") else np.asarray(X)
    shape = (len(X),) if isinstance(X, list | tuple) else X.shape
    if not shape or not shape[0]:
        raise ValueError("X is empty, or is not a table: fitting needs at least one row and one column.")
    return X, shape[0]


def _split_columns(X: Any) -> tuple[Sequence[Any], Sequence[Any] | np.ndarray]:
    """Return the column labels of `X`, if any, and its columns: narwhals series, lists or arrays.

    If `X` holds only numbers, the columns are one array. Python numbers stay objects, so that none is rounded.
    """
    if not isinstance(X, np.ndarray | list) and nw.dependencies.is_into_dataframe(X):
        columns = list(nw.from_native(X, eager_only=True).iter_columns())
        return [column.name for column in columns], columns
    if are_records(X):
        records, keys = [dict(record.items()) for record in X], _collect_keys(X)
        if any(len(record) < len(original) for record, original in zip(records, X, strict=True)):
            raise ValueError("A Series is one row, and this one has a label twice. For a column, call to_frame().")
        return keys, [[record.get(key) for record in records] for key in keys]
    if hasattr(X, "tocsr"):
        raise TypeError("X is sparse, and the model was fitted on dense rows. Call X.toarray() first.")
    array = np.array(X, dtype=object) if isinstance(X, list | tuple) else np.asarray(convert_to_numpy(X))
    if array.ndim != 2:
        raise ValueError(
            f"X must be rows of equal length, but its shape is {array.shape}. Reshape your data: one row is [[...]], "
            "and one column is [[a], [b], ...] or series.to_frame()."
        )
    are_python_numbers = array.dtype == object and all(
        issubclass(cell_type, int | float) for cell_type in {*map(type, array.flat)}
    )
    if are_python_numbers or array.dtype.kind in "biuf":
        return (), array.T
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported. Pass the real and imaginary parts as separate columns.")
    return (), list(array.T) if array.dtype.kind in "mM" else array.T.tolist()


def _get_explicit_names(labels: Sequence[Any]) -> tuple[str, ...] | None:
    """Return `labels` as strings, or None if they are the default labels of pandas or of this package."""
    names = tuple(map(str, labels))
    is_default = names == generate_default_names(len(names)) or [*labels] == [*range(len(labels))]
    return None if is_default else names


def _are_non_string(labels: Sequence[Any]) -> bool:
    return len(labels) > 0 and not any(isinstance(label, str) for label in labels)


def should_return_pandas(X: Any, default: bool = False) -> bool:
    """Return whether the results for `X` should be pandas frames, or `default` if `X` is neither pandas nor polars."""
    if nw.dependencies.is_pandas_dataframe(X) or nw.dependencies.is_pandas_series(X):
        return True
    return default and not isinstance(X, pl.DataFrame)


def to_pandas(frame: pl.DataFrame) -> Any:
    """Convert `frame` to pandas. Unlike polars' method, this needs no pyarrow, and keeps nullable ints and booleans."""
    import pandas as pd

    def convert_column(column: pl.Series) -> Any:
        if column.has_nulls() and (column.dtype.is_integer() or column.dtype == pl.Boolean):
            return pd.array(column.to_list(), "Int64" if column.dtype.is_integer() else "boolean")
        if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Date, pl.Datetime):
            return column.to_numpy()
        return pd.Series(column.to_list())

    return pd.DataFrame({column.name: convert_column(column.alias("")) for column in frame})
