"""Nominal and ordinal categorical columns, and one-hot encoding.

A *level* is 0 for a missing value, and otherwise the category index plus 1.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from nearkin.preprocessing.column_names import get_column_name, is_id_name
from nearkin.preprocessing.column_types.base import (
    Column,
    ColumnEncoding,
    DatasetLike,
    DatasetStatistics,
    EncoderSettings,
)
from nearkin.preprocessing.column_types.numeric import NumericEncoder
from nearkin.preprocessing.parsing.labels import is_missing_label, match_labels
from nearkin.preprocessing.parsing.numbers import FLOAT64_INTEGER_LIMIT, SPREADSHEET_ERRORS, is_integer_valued
from nearkin.preprocessing.parsing.parser import ColumnParser, convert_durations
from nearkin.preprocessing.transform import StateDict, are_valid_indices, validate_state

# Up to this many levels get one coordinate each. More would cost memory and search time for every row.
MAX_ONE_HOT_LEVELS = 64

# With more levels, each sets one coordinate in each of GROUP_COUNT groups (a Reed-Solomon code): the values of a
# polynomial modulo the prime GROUP_SIZE, whose coefficients are the digits of its frequency rank. Two polynomials of
# degree d agree at no more than d points, so the 11 most frequent levels share no coordinate, the first 121 at most one
# of their 6, and 1.7 million all differ.
GROUP_COUNT, GROUP_SIZE = 6, 11

# The coordinate index, or rank, of a level that no training row has.
UNSEEN = -1

# Below this many rows, a Python loop looks up labels faster than polars.
MIN_VECTORIZED_ROWS = 256


@dataclass(frozen=True, eq=False)
class OneHotEncoder:
    """An `Encoding` that puts two different levels at distance 1, which is a full range under min-max scaling."""

    name: ClassVar[str] = "one-hot"

    tables: dict[int, np.ndarray]  # By column index: for each level, the indices of its nonzero coordinates.

    @classmethod
    def fit(cls, dataset: DatasetLike, settings: EncoderSettings) -> Self:
        pairs = count_levels(dataset, settings.statistics).items()
        return cls(
            {index: assign_coordinates(counts) for index, counts in pairs if index not in settings.coded_columns}
        )

    @cached_property
    def coordinate_to_column(self) -> np.ndarray:
        return np.array([index for index, table in self.tables.items() for _ in range(table.max() + 1)], np.int64)

    def encode(self, dataset: DatasetLike, power: int) -> tuple[np.ndarray, np.ndarray]:
        coordinates, offsets, start = (
            np.zeros((len(dataset), len(self.coordinate_to_column))),
            np.zeros(len(dataset)),
            0,
        )
        for column_index, table in self.tables.items():
            indices = table.take(to_levels(dataset.values[:, column_index]), axis=0, mode="clip")
            is_seen = indices[:, 0] != UNSEEN
            # Each of two different levels contributes half of their distance.
            magnitude = (0.5 / indices.shape[1]) ** (1 / power)
            coordinates[np.flatnonzero(is_seen)[:, None], start + indices[is_seen]] = magnitude
            offsets += 0.5 * ~is_seen
            start += table.max() + 1
        return coordinates, offsets

    def to_dict(self) -> StateDict:
        return {"columns": [*self.tables], "slots": [*self.tables.values()]}

    @classmethod
    def from_dict(cls, state: StateDict, dataset: DatasetLike, /) -> Self:
        tables = [np.array(table, np.int64) for table in state["slots"]]
        for table in tables:
            is_valid = (
                table.ndim == 2 and table.size > 0 and are_valid_indices(table - UNSEEN, GROUP_COUNT * GROUP_SIZE + 1)
            )
            validate_state(is_valid, "invalid one-hot table")
        categorical = dataset.find_encoded_columns(cls).tolist()
        indices = [int(index) for index in state.get("columns", categorical)]  # Format 1 one-hot encodes all of them.
        validate_state({*indices} <= {*categorical}, "a one-hot column is not categorical")
        return cls(dict(zip(indices, tables, strict=True)))


def to_levels(values: np.ndarray) -> np.ndarray:
    """Convert `values`, which are category indices or NaN, to levels."""
    return np.fmax(values + 1, 0).astype(np.intp)


def count_levels(dataset: DatasetLike, statistics: DatasetStatistics | None) -> dict[int, np.ndarray]:
    """Return the row count of each level, by column index, from `statistics` or else from `dataset`.

    A trailing 0 represents all unseen categories.
    """
    counts = {}
    for index in dataset.find_encoded_columns(OneHotEncoder).tolist():
        if statistics is None:
            counts[index] = np.append(np.bincount(to_levels(dataset.values[:, index])), 0)
        else:
            category_counts = (
                statistics.category_counts[index][category] for category in dataset.schema[index].categories
            )
            counts[index] = np.array([statistics.moments.missing_count[index], *category_counts, 0])
    return counts


def rank_by_frequency(counts: np.ndarray) -> np.ndarray:
    """Return the rank of each of `counts`, with 0 for the largest."""
    return np.argsort(np.argsort(-counts, kind="stable"))


def assign_coordinates(counts: np.ndarray) -> np.ndarray:
    """Return the indices of the nonzero coordinates of each level, given the row `counts` of the levels."""
    indices = ranks = rank_by_frequency(counts)[:, None]
    if np.count_nonzero(counts) > MAX_ONE_HOT_LEVELS:
        groups = np.arange(GROUP_COUNT)
        coefficients = ranks // GROUP_SIZE**groups % GROUP_SIZE
        indices = coefficients @ groups ** groups[:, None] % GROUP_SIZE + GROUP_SIZE * groups
    return np.where(counts[:, None] > 0, indices, UNSEEN)


@dataclass(frozen=True)
class CategoryColumn(Column):
    """Nominal labels. A value is an index into `categories`, to which unseen query labels are appended."""

    kind = "category"
    heading = "Categories"
    encoding: ClassVar[type[ColumnEncoding]] = OneHotEncoder
    is_nominal = True

    errors_are_labels: bool = False  # Whether spreadsheet errors such as #DIV/0! are labels, as in format 1.

    @classmethod
    def accepts(cls, parsed: pl.Series) -> bool:
        if parsed.dtype in (pl.String, pl.Categorical) or _are_integer_codes(parsed):
            return True
        return (
            is_id_name(parsed.name)
            and is_integer_valued(parsed)
            and 2 * parsed.drop_nulls().n_unique() <= parsed.count()
        )

    @classmethod
    def fit(cls, parsed: pl.Series, raw: pl.Series, parser: ColumnParser) -> Self:
        # Sorting makes the categories independent of the row order.
        return cls(get_column_name(raw), tuple(to_labels(parsed).drop_nulls().unique().sort()))

    def to_values(self, parsed: pl.Series) -> tuple[np.ndarray, Self]:
        labels = to_labels(parsed)
        distinct = sorted({*(labels if len(labels) < MIN_VECTORIZED_ROWS else labels.unique())} - {None})
        categories, value_by_label = [*self.categories], {}
        for label, index in zip(distinct, match_labels(distinct, self.categories, self.name), strict=True):
            is_label = not is_missing_label(label) or (self.errors_are_labels and label.strip() in SPREADSHEET_ERRORS)
            if index is None and is_label:
                if self.is_nominal:  # An unseen category differs from all others, but has no rank in an ordinal column.
                    index = len(categories)
                categories.append(label.strip())
            value_by_label[label] = np.nan if index is None else float(index)
        column = replace(self, categories=tuple(categories))
        if len(labels) < MIN_VECTORIZED_ROWS or not value_by_label:
            return np.array([value_by_label.get(label) for label in labels], np.float64), column
        return labels.replace_strict(value_by_label, default=None).to_numpy(), column

    @cached_property
    def _value_by_label(self) -> dict[str | None, float]:
        return {None: np.nan, **{label: index for index, label in enumerate(self.categories)}}

    def try_fast_conversion(self, cells: Any) -> list[float] | None:
        if isinstance(cells, list) and self._value_by_label.keys() >= {*cells}:
            return [self._value_by_label[label] for label in cells]
        return None

    def decode_values(self, values: np.ndarray, training_values: np.ndarray) -> pl.Series:
        return pl.Series([None if value != value else self.categories[int(value)] for value in values], dtype=pl.String)

    def prune_unused(self, values: np.ndarray) -> Self:
        """Replace the categories that `values` do not refer to with "", since encodings store category indices."""
        if not self.is_nominal:
            return self
        used = set(np.unique(values))
        return replace(self, categories=tuple(label if i in used else "" for i, label in enumerate(self.categories)))

    def to_dict(self) -> StateDict:
        return super().to_dict() | {"errors_are_labels": self.errors_are_labels}

    @classmethod
    def from_dict(cls, state: StateDict, values: np.ndarray, /) -> Self:
        validate_state(all(isinstance(category, str) for category in state["categories"]), "a category is not a string")
        validate_state(
            are_valid_indices(values[~np.isnan(values)], len(state["categories"])), "a category index is out of range"
        )
        return replace(super().from_dict(state, values), errors_are_labels=state["errors_are_labels"])


class OrderedColumn(CategoryColumn):
    """Ordinal labels, such as small, medium and large. Their indices are encoded as numbers."""

    kind = "ordered"
    heading = "Ordered"
    encoding = NumericEncoder
    is_nominal = False

    @classmethod
    def accepts(cls, parsed: pl.Series) -> bool:
        return isinstance(parsed.dtype, pl.Enum)

    @classmethod
    def fit(cls, parsed: pl.Series, raw: pl.Series, parser: ColumnParser) -> Self:
        return cls(get_column_name(raw), tuple(parsed.dtype.categories))  # type: ignore[attr-defined]


def _are_integer_codes(parsed: pl.Series) -> bool:
    """Return whether float64 would merge distinct integers of `parsed`, and leave mostly repeated values.

    The second condition keeps measurements, such as nanosecond counts, as numbers when a few of them collide.
    """
    if not (parsed.dtype.is_integer() or parsed.dtype.is_decimal()) or not parsed.count():
        return False
    if max(parsed.max(), -parsed.min()) < FLOAT64_INTEGER_LIMIT:  # type: ignore[operator, type-var]
        return False
    present = parsed.drop_nulls()
    float_count = present.cast(pl.Float64).n_unique()
    return float_count < present.n_unique() and 2 * float_count <= len(present)


def to_labels(parsed: pl.Series) -> pl.Series:
    """Convert `parsed` to strings. 3 and 3.0 are one label, because a missing value makes pandas' integers floats."""
    parsed = convert_durations(parsed)
    if parsed.dtype.is_float():
        # A float that may be a rounded integer keeps its suffix, by which `match_labels` detects it.
        labels = parsed.fill_nan(None).cast(pl.String)
        return labels.zip_with(parsed.abs() >= FLOAT64_INTEGER_LIMIT, labels.str.strip_suffix(".0"))
    return parsed.cast(pl.String)
