"""Conversion of a file's table to training data: the target and its task, row IDs, groups, times and weights."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from nearkin._logging import ColumnErrors, truncate_text
from nearkin.io.raw_table import can_cast_to_string
from nearkin.io.read import FileTable
from nearkin.model.member import check_choice
from nearkin.model.metadata import RowMetadata
from nearkin.model_selection.split import CrossValidationConfig
from nearkin.preprocessing.column_names import find_column, is_id_name, match_names
from nearkin.preprocessing.column_types import NumberColumn
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.parsing.numbers import is_integer_valued
from nearkin.preprocessing.parsing.parser import convert_durations
from nearkin.preprocessing.row_ids import RowIds, find_id_column, select_id_column
from nearkin.preprocessing.schema_inference import (
    IGNORED_REASON,
    MIN_INFERENCE_ROWS,
    ColumnOverrides,
    fit_dataset,
    warn_sentinels,
)
from nearkin.preprocessing.target import Target, build_class_target, build_numeric_target, check_target

TASKS = ("classification", "regression")

# An integer target with at most this many distinct values is inferred to be classes. A higher limit detects more
# numeric class codes, but misclassifies more counts and ratings.
MAX_INTEGER_CLASSES = 20

# Above this ratio of classes to rows, most classes have one row, so no neighbor can have the correct class.
MAX_CLASSES_PER_ROW = 2 / 3


@dataclass(frozen=True, eq=False)
class TrainingData:
    """A file's table, with the features and the target that were extracted from it."""

    table: FileTable
    dataset: Dataset
    target: Target
    is_task_ambiguous: bool  # The task was inferred from an integer target.
    lines_without_target: list[int]
    row_indices: np.ndarray  # The rows of `table` that are in `dataset`.
    ids: RowIds | None  # One per row of `table`.


def build_row_metadata(table: FileTable, ids: RowIds | None) -> RowMetadata:
    """Return the file name, line numbers and `ids` of all rows of `table`."""
    raw = table.raw_table
    return RowMetadata(
        np.arange(len(raw)),
        len(raw),
        raw.line_numbers,
        file_name=Path(raw.source).name,
        line_unit=raw.line_unit,
        ids=ids,
    )


def read_table_ids(table: FileTable, overrides: ColumnOverrides, dataset: Dataset) -> RowIds | None:
    """Return the IDs in the column that --id names, or else in a column that `dataset` dropped as an ID."""
    id_name = overrides.resolve_names(table.names).id or find_id_column(dataset)
    return None if id_name is None else _read_ids(table, table.names.index(str(id_name)))


def read_query_ids(table: FileTable, dataset: Dataset, id_name: str | None) -> RowIds | None:
    """Return the IDs in the column `id_name`, or else in a column with an ID-like name that `dataset` does not use."""
    if not table.has_names:
        has_training_layout = len(table.names) >= len(dataset.input_names) and id_name == dataset.input_names[0]
        return _read_ids(table, 0) if has_training_layout else None
    used_indices = set(match_names(dataset.names, table.names))
    unused_names = [
        name
        for index, name in enumerate(table.names)
        if index not in used_indices and dataset.dropped_columns.get(name) != IGNORED_REASON
    ]
    id_name = id_name if id_name in table.names else select_id_column(filter(is_id_name, unused_names))
    return None if id_name is None else _read_ids(table, table.names.index(id_name))


def _read_ids(table: FileTable, column_index: int) -> RowIds | None:
    """Return the column as IDs with the file's text unchanged, or None if its dtype has no text form."""
    values = table.columns[column_index]
    if not can_cast_to_string(values):
        return None
    if values.dtype.is_float() and is_integer_valued(values.drop_nulls()):
        values = values.cast(pl.Int128, strict=False)
    return RowIds(table.names[column_index], table.parser.parse_text(values).to_numpy())


def read_training_data(
    table: FileTable, target_column: str | None, task: str | None, overrides: ColumnOverrides
) -> TrainingData:
    """Split `table` into features and target, and drop the rows that have no target or have weight 0.

    `target_column` defaults to the last column. If `task` is None, it is inferred from the target's values.
    """
    source, names = table.raw_table.source, table.names
    if len(names) < 2:
        raise ValueError(f"{source} has one column, and fitting needs two or more. If it has more, give --separator.")
    target_index = len(names) - 1 if target_column is None else find_column(target_column, names)
    target_name, overrides = names[target_index], overrides.resolve_names(names)
    if target_name in overrides.ignore:
        raise ValueError(f"{target_name!r} is both the target and ignored. Name another column with --target.")
    if target_name == overrides.id:
        raise ValueError(f"{target_name!r} is both the target and the ID. Name another column with --target.")
    if task is None and (target_name in overrides.categorical or target_name in overrides.ordered):
        task = "classification"
    errors = ColumnErrors()
    with errors.collect_errors():
        values, is_classification, is_task_ambiguous = _parse_target(table, target_index, task)
    if errors.args:  # Report the errors in the feature columns in the same run.
        with errors.collect_errors():
            fit_dataset(table.parser, overrides, has_names=table.has_names, target_index=target_index)
    errors.raise_if_any()
    keep_mask = has_target = values.is_not_null().to_numpy()
    if not has_target.any():
        raise ValueError(f"The target column {target_name!r} of {source} is empty. Name another with --target.")
    if (weights := table.raw_table.row_weights) is not None:
        keep_mask = has_target & (weights > 0)
        if not keep_mask.any():
            raise ValueError(f"Every row of {source} that has a target has weight 0.")
        values, weights = values.set(pl.Series(~keep_mask), None), weights[keep_mask]
    target = (build_class_target if is_classification else build_numeric_target)(values.drop_nulls().to_numpy())
    target = replace(target, name=target_name, column_index=target_index, sample_weights=weights)
    if task is None and is_classification:
        _check_class_count(target_name, values.drop_nulls())
    check_target(target)
    if not is_classification:
        column = NumberColumn.fit(values, table.columns[target_index], table.parser)
        target = replace(target, format=column.format, unit=column.unit)
        warn_sentinels([(target_name, target.values)])

    row_indices = np.flatnonzero(keep_mask)
    dataset = fit_dataset(
        table.parser,
        overrides,
        has_names=table.has_names,
        target_index=target_index,
        row_indices=None if keep_mask.all() else row_indices,
    )
    return TrainingData(
        table=table,
        dataset=dataset,
        target=target,
        is_task_ambiguous=is_task_ambiguous,
        lines_without_target=table.raw_table.line_numbers[~has_target].tolist(),
        row_indices=row_indices,
        ids=read_table_ids(table, overrides, dataset),
    )


def _check_class_count(target_name: str, labels: pl.Series) -> None:
    """Raise ValueError, with the likely cause, if `labels` has nearly as many classes as rows."""
    class_count, row_count = labels.n_unique(), len(labels)
    max_class_count = max(MAX_INTEGER_CLASSES, MAX_CLASSES_PER_ROW * row_count)
    if not (class_count > max_class_count or class_count == row_count >= MIN_INFERENCE_ROWS):
        return
    cause = "It is likely names, IDs or free text: name another column with --target."
    if 2 * labels.cast(pl.String).str.contains("^[^A-Za-z]?[-0-9]").sum() > row_count:
        cause = "It is likely numbers that cannot be parsed: --task regression reports the first invalid cell."
    raise ValueError(
        f"The target {target_name!r} has {class_count:,} classes in {row_count:,} rows, such as "
        f"{truncate_text(str(labels[0]))!r}. {cause} If they are classes, give --task classification."
    )


def _parse_target(table: FileTable, target_index: int, task: str | None) -> tuple[pl.Series, bool, bool]:
    """Return the target's values, whether the task is classification, and whether it was inferred from integers."""
    parser, raw_values = table.parser, table.columns[target_index]
    if task is not None and check_choice("--task", task, TASKS) == "regression":
        numbers = parser.parse_numbers(raw_values, "Correct it, or use --task classification.")
        return numbers.cast(pl.Float64).fill_nan(None), False, False
    try:
        values = convert_durations(parser.parse_column(target_index))
    except ValueError:
        if task is None:
            raise
        values = parser.parse_labels(raw_values)
    if values.dtype.is_temporal() and task is None:
        raise ValueError(f"The target {table.names[target_index]!r} holds dates. Name another column with --target.")
    if not values.dtype.is_numeric():
        is_boolean_text = values.dtype == pl.Boolean and raw_values.dtype == pl.String
        labels = (
            parser.parse_labels(raw_values).set(values.is_null(), None) if is_boolean_text else values.cast(pl.String)
        )
        return _cast_to_integers_if_lossless(labels), True, False
    values = values.fill_nan(None) if values.dtype.is_float() else values
    unique_values = values.drop_nulls().unique().cast(pl.Float64)
    is_integer = is_integer_valued(unique_values)
    max_class_count = (
        values.count() - 1 if values.count() < MIN_INFERENCE_ROWS else MAX_CLASSES_PER_ROW * values.count()
    )
    if task is None and not (is_integer and len(unique_values) <= min(MAX_INTEGER_CLASSES, max_class_count)):
        return values.cast(pl.Float64), False, is_integer
    # Labels keep their original text, such as 01 or +1, unless one class has several representations.
    label_texts = parser.parse_text(raw_values).set(values.is_null(), None)
    if raw_values.dtype != pl.String or label_texts.n_unique() != values.n_unique():
        if not is_integer:
            return values.cast(pl.Float64), True, task is None
        integers = values.cast(pl.Int64, strict=False)
        return integers if integers.count() == values.count() else label_texts, True, task is None
    return _cast_to_integers_if_lossless(label_texts), True, task is None


def _cast_to_integers_if_lossless(labels: pl.Series) -> pl.Series:
    """Return `labels` as integers, so that they sort numerically, if every label's text round-trips."""
    integers = labels.cast(pl.Int64, strict=False)
    return integers if integers.cast(pl.String).equals(labels) else labels


class SamplingColumns(NamedTuple):
    """The columns that --group, --time and --sample-weight name, which control how rows are split and weighted."""

    group: str | None
    time: str | None
    weight: str | None

    def exclude_from_features(self, overrides: ColumnOverrides, table: FileTable) -> ColumnOverrides:
        """Add the group and weight columns to `overrides.ignore`, unless forced. The time column stays a feature."""
        if self.group and self.time:
            raise ValueError("Give either --group or --time, not both.")
        resolved = overrides.resolve_names(table.names)
        names = [table.names[find_column(column, table.names)] for column in (self.group, self.weight) if column]
        return replace(
            resolved, ignore=[*resolved.ignore, *(name for name in names if name not in resolved.forced_columns)]
        )

    def attach_weights(self, table: FileTable) -> FileTable:
        """Return `table` with the weight column as its row weights, so that rows of weight 0 are never fitted on.

        An invalid weight becomes 1 here. `validate_weights` rejects it, unless its row has no target.
        """
        if not self.weight:
            return table
        raw_values = table.columns[find_column(self.weight, table.names)]
        weights = table.parser.parse_numbers(raw_values).cast(pl.Float64).to_numpy()
        return replace(table, raw_table=replace(table.raw_table, row_weights=np.where(weights >= 0, weights, 1)))

    def validate_weights(self, training: TrainingData) -> None:
        """Raise ValueError if a row of `training` has a missing, negative or infinite weight."""
        if self.weight:
            weights = _read_required_column(training, self.weight, "numbers").cast(pl.Float64).to_numpy()
            if not (np.isfinite(weights) & (weights >= 0)).all():
                raise ValueError(f"The weights in {self.weight!r} must be finite and 0 or more.")

    def configure_validation(self, training: TrainingData, validation: CrossValidationConfig) -> CrossValidationConfig:
        """Return `validation` with the group or the time rank of each row of `training`."""
        if self.time:
            times = _read_required_column(training, self.time, "inferred")
            if not (times.dtype.is_numeric() or times.dtype.is_temporal()):
                raise ValueError(f"--time needs a column of dates or numbers, and {self.time!r} is neither.")
            return validation.with_times(times.rank("dense").to_numpy())
        if self.group:
            labels = _read_required_column(training, self.group, "labels").cast(pl.String)
            return replace(validation, groups=labels.rank("dense").to_numpy())
        return validation


def _read_required_column(
    training: TrainingData, name: str, parse_as: Literal["numbers", "labels", "inferred"]
) -> pl.Series:
    """Return the values of the column `name` in the rows of `training`. Raise ValueError if one is missing."""
    table, row_indices = training.table, training.row_indices
    column_index = find_column(name, table.names)
    if parse_as == "numbers":
        values = table.parser.parse_numbers(table.columns[column_index]).gather(row_indices)
    else:
        values = table.parser.parse_column(column_index, as_labels=parse_as == "labels").gather(row_indices)
    if values.has_nulls():
        location = table.raw_table.format_location(row_indices[values.is_null().arg_true()[0]])
        raise ValueError(
            f"{location} has a missing value in {table.names[column_index]!r}, which requires one per row."
        )
    return values
