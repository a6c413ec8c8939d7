"""Format imputed values like the other cells of their column, and write them into a copy of the input table.

A number is formatted anew. Any other value becomes a copy of the training cell with the nearest value, so a category
keeps its spelling, and a date keeps its column's format and granularity.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import polars as pl

from nearkin._fork_safety import require_polars
from nearkin.preprocessing.column_types import Column, NumberColumn
from nearkin.preprocessing.parsing.numbers import are_exact_integers

# The quantile of a column's decimal places that an imputed number gets. Longer cells may be floating-point noise.
DECIMALS_QUANTILE = 0.95

# Captures the prefix, the digits with their separators, and the suffix. Scientific notation does not match.
_NUMBER_PATTERN = re.compile(r"([^\d.,]*)([0-9.,'’\s]*[0-9])(?![eE][-+]?\d)([^\d].*|)")

type CellFormatter = NumericFormatter | NearestCellFormatter | NumericStringFormatter

# Maps the index of a column in the table to row indices and their new cells.
type CellUpdates = Mapping[int, tuple[np.ndarray, list[Any]]]


class FormattedCells(NamedTuple):
    cells: list[Any]
    values: np.ndarray  # The result of parsing `cells`.


class NumericFormatter(NamedTuple):
    """Produces the cells of a column with a numeric dtype."""

    is_integer: bool

    def format_values(self, values: np.ndarray) -> FormattedCells:
        values = values.round() if self.is_integer else values
        return FormattedCells([*map(int if self.is_integer else float, values)], values)


@dataclass(frozen=True, eq=False)
class NearestCellFormatter:
    """Replaces each value with the training cell whose value is nearest."""

    values: np.ndarray  # Unique, in ascending order.
    cells: list[Any]  # The most frequent representation of each value.

    def find_nearest(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(np.searchsorted((self.values[:-1] + self.values[1:]) / 2, values))

    def format_values(self, values: np.ndarray) -> FormattedCells:
        indices = self.find_nearest(values)
        return FormattedCells([self.cells[index] for index in indices], self.values[indices])


class NumberFormat(NamedTuple):
    """The format of one numeric string, such as $1,200.50 or (3,5 %)."""

    prefix: str
    suffix: str
    multiplier: float  # The value divided by the digits: -1 for a negative number, or 0.01 for a percentage.
    zero_pad_width: int
    decimals: int
    thousands_separator: str

    @classmethod
    def from_cell(cls, cell: Any, value: float, decimal_mark: str) -> NumberFormat | None:
        """Infer the format in which `cell` represents `value`. Return None if it cannot be inferred."""
        if not (isinstance(cell, str) and value and (match := _NUMBER_PATTERN.fullmatch(cell.strip()))):
            return None
        prefix, digits, suffix = match.groups()
        integer_part, _, fraction = digits.partition(decimal_mark)
        integer_digits = re.sub(r"\D", "", integer_part)
        if not (fraction.isdigit() or not fraction) or not (magnitude := float(f"0{integer_digits}.{fraction}")):
            return None
        exponent = math.log10(abs(value) / magnitude)
        if abs(exponent - round(exponent)) > 1e-9:
            return None
        return cls(
            prefix=prefix,
            suffix=suffix,
            multiplier=math.copysign(10.0 ** round(exponent), value),
            zero_pad_width=len(integer_part) if integer_part.startswith("0") else 0,
            decimals=len(fraction),
            thousands_separator=re.sub(r"\d", "", integer_part)[:1],
        )


@dataclass(frozen=True, eq=False)
class NumericStringFormatter:
    """Formats each number like the nearest training cell, or copies that cell if its format cannot be inferred."""

    observed: NearestCellFormatter
    decimal_mark: str
    is_integer: bool

    def format_values(self, values: np.ndarray) -> FormattedCells:
        observed, decimal_mark = self.observed, self.decimal_mark
        formats = [
            NumberFormat.from_cell(*pair, decimal_mark)
            for pair in zip(observed.cells, observed.values.tolist(), strict=True)
        ]
        decimals_by_multiplier = _select_decimals([*filter(None, formats)])
        separator = next(
            filter(None, (number_format.thousands_separator for number_format in formats if number_format)), ""
        )
        values = values.round() if self.is_integer else values
        cells, parsed_values = observed.format_values(values)
        for row, (index, value) in enumerate(zip(observed.find_nearest(values), values.tolist(), strict=True)):
            if not observed.values[index] and value:  # 0 has no sign or multiplier, so use the adjacent cell.
                index = np.clip(index + (1 if value > 0 else -1), 0, len(formats) - 1)
            if (number_format := formats[index]) is None or value == parsed_values[row]:
                continue
            decimals = decimals_by_multiplier[abs(number_format.multiplier)]
            if (magnitude := round(value / number_format.multiplier, decimals)) > 0:
                integer_part, _, fraction = f"{magnitude:,.{decimals}f}".partition(".")
                digits = integer_part.replace(",", separator).zfill(number_format.zero_pad_width) + (
                    fraction and decimal_mark + fraction
                )
                cells[row], parsed_values[row] = (
                    number_format.prefix + digits + number_format.suffix,
                    magnitude * number_format.multiplier,
                )
        return FormattedCells(cells, parsed_values)


def _select_decimals(formats: list[NumberFormat]) -> dict[float, int]:
    """Map each absolute multiplier in `formats` to the number of decimal places to write."""
    decimals: dict[float, list[int]] = {}
    for number_format in formats:
        decimals.setdefault(abs(number_format.multiplier), []).append(number_format.decimals)
    return {key: int(np.quantile(counts, DECIMALS_QUANTILE, method="higher")) for key, counts in decimals.items()}


def build_cell_formatter(column: Column, values: np.ndarray, cells: Any, keep_whole: bool = True) -> CellFormatter:
    """Build the formatter of `column` from its parsed `values` and raw `cells` (an array or a series).

    An integer column gets integers. With `keep_whole`, so does a float column whose values are all integral, because
    pandas converts integers with missing values to floats.
    """
    is_numeric, rows = isinstance(column, NumberColumn), np.flatnonzero(~np.isnan(values))
    is_integer, first_cell = are_exact_integers(values), cells[int(rows[0])]
    if is_numeric and isinstance(first_cell, int | float | np.number) and not isinstance(first_cell, np.timedelta64):
        return NumericFormatter(is_integer and (keep_whole or not isinstance(first_cell, float | np.floating)))
    raw_cells = cells.to_list() if hasattr(cells, "to_list") else cells
    counts = Counter(zip(values[rows].tolist(), (raw_cells[row] for row in rows.tolist()), strict=True))
    modal_cells = dict(pair for pair, _ in reversed(counts.most_common()))
    observed = NearestCellFormatter(np.array(sorted(modal_cells)), [modal_cells[key] for key in sorted(modal_cells)])
    return NumericStringFormatter(observed, column.default_format or ".", is_integer) if is_numeric else observed


def update_table(table: Any, updates: CellUpdates) -> Any:
    """Return a copy of `table` with `updates` applied.

    Each column keeps its dtype, unless that cannot hold the new cells, as when it was inferred from None alone.
    """
    if isinstance(table, pl.DataFrame):
        require_polars("Filling a polars frame")
        return pl.DataFrame(
            [
                update_polars_series(column, *updates[index]) if index in updates else column
                for index, column in enumerate(table)
            ]
        )
    if nw.dependencies.is_pandas_dataframe(table):
        table = table.copy()
        for column_index, (rows, cells) in updates.items():
            table.isetitem(column_index, _update_pandas_series(table.iloc[:, column_index], rows, cells))
        return table
    if isinstance(table, np.ma.MaskedArray):
        mask = np.ma.getmaskarray(table).copy()
        for column_index, (rows, _) in updates.items():
            mask[rows, column_index] = False
        return np.ma.masked_array(_update_array(table.data, updates), mask)
    return _update_array(table, updates)


def _update_array(table: np.ndarray, updates: CellUpdates) -> np.ndarray:
    has_strings = any(isinstance(cells[0], str) for _, cells in updates.values())
    array = np.array(table, object if table.dtype.kind in "US" or has_strings else None)  # Fixed widths would truncate.
    for column_index, (rows, cells) in updates.items():
        array[rows, column_index] = cells
    return array.astype(str) if table.dtype.kind == "U" else array


def update_polars_series(column: pl.Series, rows: np.ndarray, cells: list[Any]) -> pl.Series:
    """Return a copy of `column` that has `cells` at the indices `rows`."""
    imputed = pl.Series(column.name, cells, strict=False)
    if column.dtype.is_integer() and imputed.dtype.is_float():
        imputed = imputed.round()
    if column.dtype == pl.Null or (
        column.dtype.is_float() and not imputed.dtype.is_numeric() and len(rows) == len(column)
    ):
        return imputed
    if (cast := imputed.cast(column.dtype, strict=False)).has_nulls():
        raise ValueError(
            f"The column {column.name!r} is {column.dtype}, which cannot hold {cells[cast.is_null().arg_max() or 0]!r}."
        )
    indices = np.arange(len(column))
    indices[rows] = len(column) + np.arange(len(rows))
    return pl.concat([column, cast]).gather(indices)


def _update_pandas_series(column: Any, rows: np.ndarray, cells: list[Any]) -> Any:
    import pandas as pd

    if isinstance(column.dtype, pd.SparseDtype):  # A sparse series does not support assignment.
        return _update_pandas_series(column.sparse.to_dense(), rows, cells).astype(column.dtype)
    column, imputed = column.copy(), pd.Series(cells)
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.cat.add_categories([cell for cell in dict.fromkeys(cells) if cell not in column.cat.categories])
    elif column.dtype.kind in "iu" and imputed.dtype.kind == "f":
        imputed = imputed.round()
    elif column.dtype.kind == "f" and imputed.dtype.kind not in "iuf" and len(rows) == len(column):
        return imputed.set_axis(column.index)
    column.iloc[rows] = imputed.astype(column.dtype).array
    return column
