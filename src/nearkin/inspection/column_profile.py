"""The columns of a fitted model, for display: their ranges, ranks and importance, and their decoded values."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from nearkin._fork_safety import require_polars
from nearkin._formatting import make_number_formatter
from nearkin.model.cross_validation import get_importances
from nearkin.model.ensemble import Model, cache_per_model
from nearkin.model.member import EnsembleMember
from nearkin.model.metadata import RowMetadata
from nearkin.preprocessing.column_types import Column
from nearkin.preprocessing.column_types.feature import FeatureColumn
from nearkin.preprocessing.column_types.geo import find_location_columns
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.encoder import METRIC_POWERS
from nearkin.preprocessing.row_ids import RowIds, id_to_string

# Rows sampled to estimate each column's ranks. More rows are more precise, and slower to sort.
RANK_SAMPLE_ROWS = 4000

# Two numbers are dissimilar if more than this fraction of the rows, or this many standard deviations, separates them.
MAX_SIMILAR_RANK_DIFFERENCE, MAX_SIMILAR_STANDARD_DEVIATIONS = 0.2, 0.7

# Random row pairs that estimate each column's weight in the distance, with a relative error of a few percent.
WEIGHT_SAMPLE_PAIRS = 1000

# The maximum number of columns that a summary names.
MAX_TOP_COLUMNS = 3

# Significant digits of a cell: enough for typed input, and too few to show float32 rounding.
CELL_DIGITS = 7


class ColumnProfile(NamedTuple):
    """Statistics of the training rows, with one item per column in every field but `longitude_indices`."""

    sorted_samples: list[np.ndarray]  # without missing values
    minima: np.ndarray
    maxima: np.ndarray
    is_categorical: np.ndarray
    is_feature_column: np.ndarray  # Texts and vectors compare like categories, but an unseen value is normal.
    longitude_indices: list[int]

    def is_mostly_unmatched(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the rows in which most `values` are unseen categories, or missing in a dense column."""
        is_dense = 2 * np.array([*map(len, self.sorted_samples)]) > max(map(len, self.sorted_samples))
        is_unseen = self.is_categorical & ~self.is_feature_column & (values > self.maxima)
        return np.asarray((is_unseen | (np.isnan(values) & is_dense)).mean(axis=1) > 0.5)

    def is_dissimilar(self, left: np.ndarray, right: np.ndarray, column_indices: np.ndarray) -> np.ndarray:
        """Compare `left` with `right` in `column_indices`: categories by equality, and numbers with a tolerance."""
        right = self._wrap_longitudes(right, reference=left)
        differs = (left != right) & ~(np.isnan(left) & np.isnan(right))
        for index in column_indices[~self.is_categorical[column_indices]]:
            sample, pair = self.sorted_samples[index], np.stack([left[:, index], right[:, index]])
            if len(sample) and (deviation := sample.std()):
                ranks = (np.searchsorted(sample, pair) + np.searchsorted(sample, pair, "right")) / (2 * len(sample))
                has_close_rank = np.abs(ranks[0] - ranks[1]) <= MAX_SIMILAR_RANK_DIFFERENCE
                has_close_value = np.abs(pair[0] - pair[1]) <= MAX_SIMILAR_STANDARD_DEVIATIONS * deviation
                differs[:, index] &= ~(has_close_rank & has_close_value)
        return np.asarray(differs[:, column_indices])

    def is_out_of_range(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the numeric `values` that lie outside their column's range by more than its extent."""
        values, extent = self._wrap_longitudes(values, (self.minima + self.maxima) / 2), self.maxima - self.minima
        is_outside = (values < self.minima - extent) | (values > self.maxima + extent)
        return np.asarray(~self.is_categorical & (extent > 0) & is_outside)

    def _wrap_longitudes(self, values: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """Shift each longitude in `values` to within 180 degrees of `reference`: -178 and 182 are one meridian."""
        if not (indices := self.longitude_indices):
            return values
        values = values.copy()
        values[..., indices] += 360 * np.nan_to_num(np.round((reference[..., indices] - values[..., indices]) / 360))
        return values


@cache_per_model
def get_column_profile(model: Model) -> ColumnProfile:
    values, saved = model.dataset.values, model.novelty_reference
    minima, maxima = saved.ranges if saved else (np.fmin.reduce(values), np.fmax.reduce(values))
    return ColumnProfile(
        sorted_samples=[
            column[~np.isnan(column)] for column in np.sort(values[model.sample_row_indices(RANK_SAMPLE_ROWS)].T)
        ],
        minima=minima,
        maxima=maxima,
        is_categorical=np.array([column.is_nominal for column in model.dataset.schema]),
        is_feature_column=np.array([isinstance(column, FeatureColumn) for column in model.dataset.schema]),
        longitude_indices=[longitude for _, longitude in find_location_columns(model.dataset)],
    )


def rank_columns_by_importance(model: Model) -> np.ndarray:
    """Return column indices by descending permutation importance, or by distance weight if that was not measured."""
    if (importances := get_importances(model)) is None:
        return rank_columns_by_weight(model)
    return np.argsort(-np.nan_to_num(importances.loss_increases), kind="stable")


def rank_columns_by_weight(model: Model) -> np.ndarray:
    """Return column indices by descending weight in the distance. This runs no neighbor search."""
    return np.argsort(-get_column_weights(model), kind="stable")


def get_top_column_names(model: Model) -> list[str]:
    """Return the names of up to `MAX_TOP_COLUMNS` columns with the largest significant permutation importance."""
    if (importances := get_importances(model)) is None:
        return []
    top_indices = importances.ranked_columns[:MAX_TOP_COLUMNS]
    return [model.dataset.names[index] for index in top_indices if importances.is_significant(index)]


@cache_per_model
def get_column_weights(model: Model) -> np.ndarray:
    """Return each column's weight in the distance: its displacement, averaged over members. The weights sum to 1."""
    sample = model.dataset.take(np.random.default_rng(0).permutation(model.sample_row_indices(WEIGHT_SAMPLE_PAIRS)))
    by_member = (
        sum(member.ensemble_weights.values()) * _normalize_sum(_compute_displacements(member, sample))
        for member in model.members
    )
    return _normalize_sum(sum(by_member))


def _compute_displacements(member: EnsembleMember, sample: Dataset) -> np.ndarray:
    """Return, per column, how far a row moves in the space of `member` when it takes another row's value there."""
    power, coordinate_to_column = METRIC_POWERS[member.space.metric], member.encoder.coordinate_to_column
    points = member.encoder.encode(sample).coordinates
    paired_points = np.roll(points, 1, axis=0)
    if member.embedding is None:
        mean_terms = (np.abs(points - paired_points) ** power).mean(axis=0)
        totals = np.bincount(coordinate_to_column, mean_terms, len(sample.schema))
    else:
        embedded = member.embedding.transform(points)
        swapped = (
            np.where(coordinate_to_column == index, paired_points, points) for index in range(len(sample.schema))
        )
        differences = (member.embedding.transform(swapped_points) - embedded for swapped_points in swapped)
        totals = np.array([(np.abs(difference) ** power).sum(axis=1).mean() for difference in differences])
    return np.asarray(totals ** (1 / power))


def _normalize_sum(values: np.ndarray | float) -> np.ndarray:
    return np.asarray(values / (np.sum(values) or 1))


def decode_rows(model: Model, values: np.ndarray) -> list[pl.Series]:
    """Decode rows of encoded `values` to one series of numbers, dates, booleans or text per column."""
    columns = zip(model.dataset.schema, values.T, get_column_profile(model).sorted_samples, strict=True)
    return [decode_column(column, *arrays).alias(column.name) for column, *arrays in columns]


def decode_column(column: Column, values: np.ndarray, reference_values: np.ndarray) -> pl.Series:
    """Decode `values` of `column`, in the type that suits `reference_values`. Raise if polars would deadlock."""
    require_polars("Showing rows")
    return column.decode_values(values, reference_values)


def build_id_series(ids: RowIds, row_indices: np.ndarray) -> pl.Series:
    """Return the IDs at `row_indices`: as integers if every row has an integer ID, and otherwise as text."""
    if (values := ids.values[row_indices]).dtype != object:
        return pl.Series(values)
    return pl.Series([None if value is None else id_to_string(value) for value in values], dtype=pl.String)


def build_row_metadata_columns(metadata: RowMetadata, row_indices: np.ndarray) -> dict[str, object]:
    """Return the `row`, `line` and `id` columns of `row_indices`, for `build_result_frame`."""
    id_column = {"id": build_id_series(metadata.ids, row_indices)} if metadata.ids else {}
    line_numbers = None if metadata.line_numbers is None else metadata.line_numbers[row_indices]
    return {"row": metadata.numbers[row_indices], "line": line_numbers, **id_column}


def build_result_frame(result_columns: dict[str, object], data_columns: Sequence[pl.Series]) -> pl.DataFrame:
    """Build a frame of `result_columns`, then `data_columns`, which get a suffix where the names collide."""
    columns = [pl.Series(name, values) for name, values in result_columns.items() if values is not None]  # type: ignore[arg-type]
    used_names = {*result_columns, *(column.name for column in data_columns)}
    for column in data_columns:
        name = column.name
        while column.name in result_columns and name in used_names:
            name += " (column)"
        columns.append(column.alias(name))
    return pl.DataFrame(columns)


def format_value(value: object, digits: int = 6) -> str:
    """Format a decoded value or a target for display. A float gets `digits` significant digits."""
    if isinstance(value, float):
        return f"{value:.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:.{digits}g}"
    return "missing" if value is None else ("no", "yes")[value] if isinstance(value, bool) else str(value)


def truncate_label(label: str, max_length: int) -> str:
    """Truncate the plot label `label` to `max_length` characters, including the ellipsis."""
    return label if len(label) <= max_length else label[: max_length - 1] + "…"


def format_series(series: pl.Series) -> list[str]:
    """Format the values of `series`, with the same number of decimals for all floats."""
    formatter = make_number_formatter(series.to_numpy()) if series.dtype.is_float() else None
    return [
        formatter(value) if formatter and value is not None else format_value(value, CELL_DIGITS) for value in series
    ]


def format_distinct_values(column: Column, values: np.ndarray) -> list[str]:
    """Decode and format `values` of `column`, with enough digits that distinct values get distinct strings."""
    series = decode_column(column, values, values[~np.isnan(values)])
    texts = [format_value(value, CELL_DIGITS) for value in series]
    return texts if len(set(texts)) == series.n_unique() else [format_value(value, 17) for value in series]


@cache_per_model
def get_target_formatter(model: Model) -> Callable[[Any], str]:
    """Return the formatter that the targets, predictions and interval bounds of `model` share."""
    return make_number_formatter(model.target.values, averaged=True) if model.target.classes is None else str
