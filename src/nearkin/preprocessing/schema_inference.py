"""Inferring the type of each training column, and dropping the columns that would only add noise to distances.

Sentinel values such as -999, which probably mean a missing value, are logged but not changed.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import polars as pl

from nearkin._logging import ColumnErrors, Option, format_list, log_warning
from nearkin.preprocessing.column_names import (
    find_column,
    generate_default_names,
    get_column_name,
    is_id_name,
    is_pandas_index_name,
    is_quantity_name,
    may_be_id_name,
)
from nearkin.preprocessing.column_types import (
    COLUMN_TYPES,
    CategoryColumn,
    Column,
    GeoCoordinateColumn,
    NumberColumn,
    OrderedColumn,
    TextColumn,
)
from nearkin.preprocessing.column_types.categorical import to_labels
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.parsing.labels import is_missing_label
from nearkin.preprocessing.parsing.numbers import is_integer_valued
from nearkin.preprocessing.parsing.parser import ColumnParser

# The reasons in `Dataset.dropped_columns`. They are printed, and saved in the model file.
IGNORED_REASON, CONSTANT_REASON, ROW_ID_REASON, NAMES_OR_CODES_REASON = (
    "ignored",
    "constant",
    "a row ID",
    "names or codes",
)
UNSUPPORTED_TYPE_REASON = "not numbers, dates or text"

# With fewer rows, any column may be sequential or unique by chance.
MIN_INFERENCE_ROWS = 10

# A string column with more distinct labels than this, and more than half as many as rows, holds names.
MAX_NEAR_UNIQUE_LABELS = 20

# IDs identify the rows if more than this fraction are then distinct. The few remaining duplicates change no metric.
MIN_DISTINCT_FRACTION = 0.99

# IDs are a row counter if their range is below this multiple of the row count. The excess allows for dropped rows.
MAX_COUNTER_RANGE_RATIO = 1.25

# Under a quantity's name, unique numbers are IDs if this many collisions were expected, or if one is this large.
MIN_EXPECTED_COLLISIONS, MIN_LARGE_ID = 5, 10_000

# The sample size for sentinel detection. More rows would find rarer sentinels, and slow the fit of a wide table.
MAX_SENTINEL_SAMPLE_ROWS = 5000

# A sentinel occurs this often, among this many other distinct values. With fewer, it may be an outlier or a code.
MIN_SENTINEL_COUNT, MIN_OTHER_VALUES = 3, 20

# Conventional sentinels: a negative integer, one such as 999, 998 or 777, or the maximum of an integer type.
_SENTINEL = re.compile(r"-[0-9]+|9+[6-8]|([1-9])\1+|255|32767|65535|2147483647")


@dataclass(frozen=True, kw_only=True)
class ColumnOverrides:
    """The user's overrides of schema inference. Each column is a name or an index, as for `find_column`."""

    ignore: Sequence[str | int] = ()
    use: Sequence[str | int] = ()
    categorical: Sequence[str | int] = ()
    text: Sequence[str | int] = ()
    ordered: Mapping[str | int, Sequence[str]] = field(default_factory=dict)
    geo_columns: Sequence[Sequence[str | int]] = ()  # Pairs of a latitude and a longitude column.
    id: str | int | None = None  # The column that identifies the rows.

    def resolve_names(self, names: Sequence[str]) -> ColumnOverrides:
        """Return the overrides with each column resolved to its exact name in `names`."""

        def resolve(columns: Iterable[str | int]) -> list[str]:
            return [names[find_column(column, names)] for column in columns]

        ordered: dict[str | int, Sequence[str]] = dict(zip(resolve(self.ordered), self.ordered.values(), strict=True))
        if conflicts := set(resolve(self.text)) & {*resolve(self.categorical), *ordered}:
            raise ValueError(f"The column {min(conflicts)!r} is to be both text and categories. Choose one.")
        return ColumnOverrides(
            ignore=resolve(self.ignore),
            use=resolve(self.use),
            categorical=resolve(self.categorical),
            text=resolve(self.text),
            ordered=ordered,
            geo_columns=[resolve(pair) for pair in self.geo_columns],
            id=None if self.id is None else resolve([self.id])[0],
        )

    @property
    def forced_columns(self) -> set[str | int]:
        """The columns that inference must not drop."""
        return {*self.use, *self.categorical, *self.text, *self.ordered, *chain(*self.geo_columns)}


def fit_dataset(
    parser: ColumnParser,
    overrides: ColumnOverrides,
    *,
    has_names: bool,
    target_index: int | None = None,
    row_indices: np.ndarray | None = None,
    keep_constants: bool = False,
    for_imputation: bool = False,
) -> Dataset:
    """Infer the schema of a table, and parse its training columns.

    Parameters
    ----------
    parser : ColumnParser
        The parser of the table.
    overrides : ColumnOverrides
        The user's overrides.
    has_names : bool
        Whether the column names are the user's, and not generated defaults.
    target_index : int, optional
        The index of the target column, which is skipped.
    row_indices : numpy.ndarray, optional
        The indices of the training rows. By default, all rows.
    keep_constants : bool
        Whether to keep constant columns.
    for_imputation : bool
        Whether missing cells will be imputed. Constants are then kept, and IDs are dropped even if nothing remains.

    Returns
    -------
    Dataset
        The retained columns, and the reason for dropping each other column.
    """
    overrides = overrides.resolve_names([*map(get_column_name, parser.columns)])
    indices = {get_column_name(cells): index for index, cells in enumerate(parser.columns) if index != target_index}
    input_names, (first_default, second_default) = tuple(indices), generate_default_names(2)
    has_index = has_names and input_names[0] in ("", first_default) and second_default not in input_names
    usable: dict[str, tuple[pl.Series, type[Column]]] = {}
    dropped, errors, id_columns = {}, ColumnErrors(), []
    for name, index in indices.items():
        if name in overrides.ignore:
            if name in overrides.forced_columns:
                raise ValueError(f"The column {name!r} is both ignored and to be used. Choose one.")
            dropped[name] = IGNORED_REASON
            continue
        if name == overrides.id and name not in overrides.forced_columns:
            dropped[name], ids = ROW_ID_REASON, _parse_ids(parser, index)
            id_columns.append(ids if row_indices is None else ids.gather(row_indices))
            continue
        is_text, is_categorical = name in overrides.text, name in overrides.categorical or name in overrides.ordered
        with errors.collect_errors():
            if is_text and not parser.columns[index].dtype.is_nested():
                parsed = parser.parse_text(parser.columns[index])
            else:
                parsed = parser.parse_column(index, as_labels=is_categorical)
        if errors.args:
            continue
        parsed = parsed if row_indices is None else parsed.gather(row_indices)
        column_type = (
            TextColumn
            if is_text
            else next((candidate for candidate in COLUMN_TYPES[::-1] if candidate.accepts(parsed)), None)
        )
        if column_type is None or (parsed.dtype.is_nested() and is_categorical):
            dropped[name] = UNSUPPORTED_TYPE_REASON
            continue
        usable[name] = parsed, CategoryColumn if name in overrides.categorical else column_type
        reason = _get_drop_reason(parsed, column_type, is_first=name == input_names[0], has_index=has_index)
        if (
            reason
            and name not in overrides.forced_columns
            and not ((keep_constants or for_imputation) and reason == CONSTANT_REASON)
        ):
            dropped[name] = reason
    errors.raise_if_any()
    if for_imputation and usable.keys() <= dropped.keys():
        reasons = format_list(f"{name} ({reason})" for name, reason in dropped.items())
        raise ValueError(f"No column can be filled, since all are left out: {reasons}.")
    if not usable:
        raise ValueError("No column is left to predict from. Ignore fewer columns.")

    # A heuristic must not drop every column. The first fallback is to use the columns of names as text.
    retained = {name: entry for name, entry in usable.items() if name not in dropped}
    retained = (
        retained or {name: entry for name, entry in usable.items() if dropped[name] == NAMES_OR_CODES_REASON} or usable
    )
    schema, values = [], np.empty((len(parsed), len(retained)))
    for index, (name, (parsed, column_type)) in enumerate(retained.items()):
        if dropped.pop(name, None) == NAMES_OR_CODES_REASON:
            column_type = TextColumn
        if name in overrides.ordered:
            levels = tuple(dict.fromkeys(overrides.ordered[name]))
            values[:, index], column = _encode_ordinal(parsed, OrderedColumn(name, levels))
        else:
            values[:, index], column = column_type.fit(parsed, parser.columns[indices[name]], parser).to_values(parsed)
        schema.append(column)
    for location_index, pair in enumerate(overrides.geo_columns):
        for axis, coordinate_name in enumerate(pair):
            if coordinate_name not in retained:
                raise ValueError(
                    f"The column {coordinate_name!r} cannot be part of a place. Name two columns of degrees."
                )
            index = [*retained].index(coordinate_name)
            schema[index] = GeoCoordinateColumn.from_number_column(
                schema[index], values[:, index], location_index, is_longitude=axis == 1
            )
    id_columns += [
        parsed for name, (parsed, _) in usable.items() if dropped.get(name) in (ROW_ID_REASON, NAMES_OR_CODES_REASON)
    ]
    dataset = Dataset(
        schema=tuple(schema),
        values=values,
        has_names=has_names,
        input_names=input_names,
        dropped_columns=dropped,
        missing_markers=tuple(parser.options.missing),
        has_id_column=_are_rows_identified(id_columns, [parsed for parsed, _ in retained.values()]),
    ).validate_magnitude()
    numeric = ((column.name, values[:, index]) for index, column in enumerate(schema) if type(column) is NumberColumn)
    warn_sentinels(numeric, parser.is_file)
    return dataset


def _parse_ids(parser: ColumnParser, index: int) -> pl.Series:
    """Return the column at `index` as integers, or else as strings. Any cell is a valid ID."""
    if (cells := parser.columns[index]).dtype.is_nested() or cells.dtype in (pl.Binary, pl.Duration):
        raise ValueError(
            f"The column {get_column_name(cells)!r} cannot name the rows. Give a column of text or numbers."
        )
    strings = parser.parse_text(cells)
    integers = strings.cast(pl.Int64, strict=False)
    return strings if integers.has_nulls() else integers


def _encode_ordinal(cells: pl.Series, column: OrderedColumn) -> tuple[np.ndarray, Column]:
    """Encode `cells` by the levels of `column`. One level may stand for missing values, as in NA,poor,good."""
    if missing_level := next(filter(is_missing_label, column.categories), None):
        cells = to_labels(cells).fill_null(missing_level)
    values, extended_column = column.to_values(cells)
    if unknown := extended_column.categories[len(column.categories) :]:
        raise ValueError(f"The order of {column.name!r} lacks {format_list(map(repr, unknown))}.")
    return values, column


def _get_drop_reason(column: pl.Series, column_type: type, is_first: bool, has_index: bool) -> str | None:
    """Return the reason to drop the parsed `column` of `column_type`, or None to keep it.

    `is_first` is whether it is the table's first column. `has_index` is whether the header names every column but the
    first, which is how pandas and R write their index.
    """
    # Even as no-ops, `fill_nan` and `drop_nulls` measurably slow the fit of a wide table.
    column = column.fill_nan(None) if column.dtype.is_float() and math.isnan(column.sum()) else column
    if column.head(64).n_unique() <= 1 and column.n_unique() <= 1:  # Null counts as a value.
        return CONSTANT_REASON
    non_null = column.drop_nulls() if column.has_nulls() else column
    is_pandas_index = is_pandas_index_name(column.name) and not column.dtype.is_temporal()
    if is_pandas_index or _is_id_column(non_null, is_index=is_first and has_index):
        return ROW_ID_REASON
    if column_type is CategoryColumn and column.dtype == pl.String and len(non_null) >= MIN_INFERENCE_ROWS:
        distinct_count = non_null.n_unique()
        is_near_unique = distinct_count > MAX_NEAR_UNIQUE_LABELS and 2 * distinct_count > len(non_null)
        return NAMES_OR_CODES_REASON if distinct_count == len(non_null) or is_near_unique else None
    if is_first and len(non_null) >= MIN_INFERENCE_ROWS and is_integer_valued(non_null):
        return (
            ROW_ID_REASON
            if _is_row_counter(non_null.cast(pl.Float64), column.name in generate_default_names(1))
            else None
        )
    return None


def _are_rows_identified(id_columns: list[pl.Series], feature_columns: list[pl.Series]) -> bool:
    """Return whether nearly all rows are distinct when `id_columns` are compared along with `feature_columns`.

    A row counter is ignored, because it may have been added after rows were duplicated.
    """
    ids = [
        cells
        for cells in id_columns
        if not (is_integer_valued(cells) and np.ptp(cells.to_numpy()) < MAX_COUNTER_RANGE_RATIO * len(cells))
    ]
    return bool(ids) and (
        pl.DataFrame(ids + feature_columns).hash_rows().n_unique() > MIN_DISTINCT_FRACTION * len(ids[0])
    )


def _is_id_column(cells: pl.Series, is_index: bool) -> bool:
    """Return whether `cells` are mostly distinct under an ID name, or also sorted or unique under an ambiguous one."""
    has_id_name = is_index or is_id_name(cells.name)
    if not (has_id_name or may_be_id_name(cells.name)) or not (cells.dtype == pl.String or is_integer_valued(cells)):
        return False
    distinct_count = cells.n_unique()
    if 2 * distinct_count <= len(cells):
        return False
    return has_id_name or cells.is_sorted() or (distinct_count == len(cells) and not _may_be_measurements(cells))


def _may_be_measurements(cells: pl.Series) -> bool:
    """Return whether `cells` have a quantity's name, and are small numbers too sparse for collisions to be expected."""
    if cells.dtype == pl.String or not is_quantity_name(cells.name):
        return False
    if (values := cells.cast(pl.Float64).to_numpy()).max() >= MIN_LARGE_ID:
        return False
    row_count, span = len(values), np.ptp(values) + 1
    pair_count = row_count * (row_count - 1) / 2
    return bool(span >= MAX_COUNTER_RANGE_RATIO * row_count and pair_count < MIN_EXPECTED_COLLISIONS * span)


def _is_row_counter(cells: pl.Series, is_unnamed: bool) -> bool:
    """Return whether `cells` count the rows from 0 or 1, or, if the column `is_unnamed`, look like serial numbers."""
    values, distinct_count = cells.to_numpy(), cells.n_unique()
    is_contiguous = distinct_count == len(values) == values.max() - values.min() + 1
    increasing_fraction = (values[1:] > values[:-1]).mean()
    if not is_unnamed:
        return bool(is_contiguous and increasing_fraction == 1 and values[0] in (0, 1))
    is_mostly_increasing = distinct_count > 0.85 * len(values) and increasing_fraction > 0.75
    return bool(is_contiguous or (is_mostly_increasing and 1e5 <= cells.median() < 1e9))  # type: ignore[operator]


def warn_sentinels(columns: Iterable[tuple[str, np.ndarray]], is_file: bool = True) -> None:
    """Log the probable sentinels in `columns`, pairs of a name and values. Only a file has the `missing` option."""
    names_by_sentinel: dict[float, list[str]] = {}
    for name, values in columns:
        if (sentinel := _find_sentinel(values[:: len(values) // MAX_SENTINEL_SAMPLE_ROWS + 1])) is not None:
            names_by_sentinel.setdefault(sentinel, []).append(name)
    for sentinel, names in names_by_sentinel.items():
        alternative = t" or give {Option('missing', f'{sentinel:.0f}')}" if is_file else ""
        log_warning(
            t"in {format_list(names)}, {sentinel:.0f} looks like a mark for a missing value, but is read as a number. "
            t"If it is one, empty those cells{alternative}."
        )


def _find_sentinel(values: np.ndarray) -> float | None:
    """Return a recurring extreme of `values` that matches `_SENTINEL` and is further from the rest than their range."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if len(distinct) > MIN_OTHER_VALUES:
        for extreme, adjacent in (0, 1), (-1, -2):
            is_outlier = 2 * abs(distinct[extreme] - distinct[adjacent]) > distinct[-1] - distinct[0]
            is_recurring = counts[extreme] >= MIN_SENTINEL_COUNT
            if is_outlier and is_recurring and _SENTINEL.fullmatch(str(distinct[extreme]).removesuffix(".0")):
                return float(distinct[extreme])
    return None
