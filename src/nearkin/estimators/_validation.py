"""Validate the arguments that describe rows: `y`, `classes`, `sample_weight`, `groups`, and those of `remove`."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
from scipy.sparse import issparse
from sklearn.base import is_classifier
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from nearkin._logging import format_list
from nearkin.model.metadata import RowMetadata
from nearkin.preprocessing.column_types import NumberColumn
from nearkin.preprocessing.conversion import to_exact_array
from nearkin.preprocessing.dataframes import parse_numeric_target, to_target_array
from nearkin.preprocessing.parsing.labels import find_missing_labels, normalize_interval
from nearkin.preprocessing.row_ids import RowIds, id_to_string, to_id_array
from nearkin.preprocessing.target import (
    Target,
    build_class_target,
    build_numeric_target,
    check_target,
    concatenate_targets,
)
from nearkin.search.results import Ints
from nearkin.search.validation import as_row_numbers, convert_to_numpy


def select_labeled_rows(
    estimator: Any, y: Any, sample_weight: Any, row_count: int, train_target: Target | None = None
) -> tuple[np.ndarray, Target, int]:
    """Return the indices of the labeled rows with positive weight, their `Target`, and the count of unlabeled rows.

    Numeric strings in `y` are parsed in the format of `train_target`, if it is given.
    """
    y, column = parse_text_target(estimator, convert_to_numpy(y), train_target)
    labeled_rows, weights = _find_labeled_rows(y, row_count), validate_sample_weight(sample_weight, row_count)
    rows = labeled_rows if weights is None else labeled_rows[weights[labeled_rows] > 0]
    target = validate_target(estimator, y, row_count, rows if len(rows) < row_count else None)
    check_target(target)
    if column is not None:
        target = replace(target, name=column.name, format=column.format, unit=column.unit)
    target = replace(target, sample_weights=None if weights is None else weights[rows])
    return rows, target, row_count - len(labeled_rows)


def parse_text_target(estimator: Any, y: Any, train_target: Target | None) -> tuple[Any, NumberColumn | None]:
    """Parse a regressor's `y` if it contains strings, and return its values and format. Otherwise return (y, None)."""
    if is_classifier(estimator) or not _contains_strings(y):
        return y, None
    column = (
        NumberColumn(train_target.name, format=train_target.format, unit=train_target.unit) if train_target else None
    )
    return parse_numeric_target(np.asarray(y, object), str(getattr(y, "name", None) or "target"), column)


def _contains_strings(y: Any) -> bool:
    values = np.asarray(y)
    return values.ndim == 1 and values.dtype.kind in "OU" and any(isinstance(value, str) for value in values)


def score_predictions(
    estimator: Any, y_pred: np.ndarray, y: Any, sample_weight: Any, train_target: Target | None = None
) -> float:
    """Return the accuracy of `y_pred`, or its R squared for a regressor, on the rows where `y` is not missing."""
    rows, target, _ = select_labeled_rows(estimator, y, sample_weight, len(y_pred), train_target)
    scorer = r2_score if target.classes is None else accuracy_score
    return float(scorer(target.decode_labels(target.values), y_pred[rows], sample_weight=target.sample_weights))


def _find_labeled_rows(y: Any, row_count: int) -> np.ndarray:
    """Return the indices where `y` is not missing. For an invalid `y` return all, so that `validate_target` raises."""
    values = to_target_array(y)
    if values.dtype.kind not in "fOUmM" or values.ndim == 0 or not values.size == len(values) == row_count:
        return np.arange(row_count)
    is_missing = get_missing_target_mask(values.ravel())
    return np.arange(row_count) if is_missing.all() else np.flatnonzero(~is_missing)


def get_missing_target_mask(targets: np.ndarray) -> np.ndarray:
    """Return a mask of the `targets` that are None, NaN, pandas' NA or NaT, or a missing-value string."""
    if targets.dtype.kind not in "OU":
        return targets != targets
    values, nulls = targets.tolist(), ("None", "nan", "<NA>", "NaT")
    markers = find_missing_labels({value for value in values if isinstance(value, str)})
    return np.array([value in markers if isinstance(value, str) else str(value) in nulls for value in values], bool)


def validate_target(estimator: Any, y: Any, row_count: int, retained_indices: np.ndarray | None = None) -> Target:
    """Validate a single-output `y` of length `row_count`, and return its `retained_indices` (by default all)."""
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    values = column_or_1d(y if issparse(y) else to_target_array(y), warn=True)
    if len(values) != row_count:
        raise ValueError(f"X has {row_count} rows but y has {len(values)}. Give one target for each row.")
    values = values if retained_indices is None else values[retained_indices]
    if values.dtype == object and (retained_indices is not None or isinstance(values.flat[0], bool)):
        values = _infer_label_dtype(values)
    target = _build_class_target(values) if is_classifier(estimator) else _build_numeric_target(values)
    name = getattr(y, "name", None)
    return replace(target, name=name) if isinstance(name, str) and name else target


def validate_multioutput_target(estimator: Any, y: Any, row_count: int) -> tuple[list[Target], bool]:
    """Return a `Target` for each output of `y`, and whether predictions are 2-D. A classifier flattens one column."""
    y = convert_to_numpy(y)
    array = None if y is None else y.toarray() if issparse(y) else to_target_array(y)
    if array is None or array.ndim != 2 or array.shape[1] <= is_classifier(estimator):
        return [validate_target(estimator, y, row_count)], False
    columns = map(_infer_label_dtype, array.T) if array.dtype == object else array.T
    return [validate_target(estimator, column, row_count) for column in columns], True


def validate_declared_classes(classes: Any, targets: list[Target]) -> list[Target]:
    """Check that `classes` covers `targets`, and return an empty `Target` with those classes for each output."""
    if classes is None:
        return []
    classes_by_output = classes if len(targets) > 1 else [classes]
    declared_targets = [_build_class_target(np.asarray(labels)).take(np.arange(0)) for labels in classes_by_output]
    for target, declared in zip(targets, declared_targets, strict=True):
        if concatenate_targets([declared, target]).output_count > declared.output_count:
            raise ValueError("y has labels that are not among the classes. List them all, or pass classes=None.")
    return declared_targets


def validate_sample_weight(sample_weight: Any, row_count: int, allow_all_zero: bool = False) -> np.ndarray | None:
    """Return `sample_weight` as `row_count` floats, or None. All may be 0 only with `allow_all_zero`."""
    if sample_weight is None:
        return None
    weights = np.array(convert_to_numpy(sample_weight), np.float64)
    weights = np.full(row_count, weights) if weights.ndim == 0 else weights
    if weights.shape != (row_count,) or not ((weights >= 0) & np.isfinite(weights)).all():
        raise ValueError(f"sample_weight must be {row_count} finite numbers, one for each row, and none negative.")
    if not (allow_all_zero or weights.any()):
        raise ValueError("Every sample_weight is zero. At least one must be positive.")
    return weights


def encode_groups(groups: Any, row_count: int) -> np.ndarray:
    """Encode the `row_count` labels in `groups` as consecutive integers."""
    labels = to_target_array(groups)
    if labels.shape != (row_count,):
        raise ValueError(f"groups must hold one label for each of the {row_count} rows; got shape {labels.shape}.")
    return np.unique(labels.astype(str) if labels.dtype == object else labels, return_inverse=True)[1]


def _infer_label_dtype(labels: np.ndarray) -> np.ndarray:
    """Restore the numeric dtype of `labels`, which a missing value or another output may have forced to object."""
    return labels if isinstance(labels.flat[0], str) else to_exact_array(labels.tolist())


def _build_class_target(labels: np.ndarray) -> Target:
    if labels.dtype == object and labels.size and hasattr(labels.flat[0], "closed"):  # Intervals from pandas.cut.
        strings = [normalize_interval(str(label)) if hasattr(label, "closed") else label for label in labels]
        labels = np.array(strings, object)
    try:
        target = build_class_target(labels)
    except TypeError:
        raise ValueError("y has missing labels, or mixes text with numbers. All labels must have one type.") from None
    assert_all_finite(target.classes, input_name="y")
    # scikit-learn warns if most labels are unique, so repeat them.
    check_classification_targets(np.repeat(np.asarray(target.classes), 3))
    return target


def _build_numeric_target(values: np.ndarray) -> Target:
    try:
        target = build_numeric_target(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"y must hold numbers for regression ({error}). For labels, use a classifier.") from None
    assert_all_finite(target.values, input_name="y")
    return target


def resolve_rows_to_remove(metadata: RowMetadata, positional: Any, rows: Any, ids: Any) -> Ints:
    """Return the row numbers that exactly one of `positional`, `rows` and `ids` selects.

    Row numbers and IDs are easily confused, so an ambiguous argument raises. A row without an ID uses its number.
    """
    if sum(argument is not None for argument in (positional, rows, ids)) != 1:
        raise TypeError("Give either the numbers of the rows to remove, or their `ids`.")
    if ids is not None:
        return _resolve_ids(metadata, ids)
    selection = positional if rows is None else rows
    if metadata.ids is None:
        return as_row_numbers(selection)
    if _is_id_collection(selection, metadata.ids):
        raise ValueError(
            "These look like IDs, and `rows` takes row numbers. To remove rows by ID, call remove(ids=...)."
        )
    numbers = as_row_numbers(selection)
    if rows is None and _is_ambiguous(numbers, metadata.numbers, metadata.ids):
        raise ValueError(
            f"{format_list(map(str, numbers))} could be row numbers or values of {metadata.ids.name!r}, which select "
            "different rows, so nothing was removed. Call remove(rows=...) or remove(ids=...)."
        )
    return numbers


def _resolve_ids(metadata: RowMetadata, ids: Any) -> Ints:
    """Return the numbers of the rows that have `ids`. A tuple is a single ID, as in a MultiIndex.

    IDs are compared as strings, since those from a file are strings: 7 matches "7".
    """
    is_scalar = isinstance(ids, str | tuple) or not isinstance(ids, Iterable)
    requested = dict.fromkeys(map(id_to_string, to_id_array([ids] if is_scalar else [*ids]).tolist()))
    row_ids = (metadata.numbers if metadata.ids is None else metadata.ids.values).tolist()
    matches = {
        index: key
        for index, row_id in enumerate(row_ids)
        if row_id is not None and (key := id_to_string(row_id)) in requested
    }
    matched_ids = set(matches.values())
    if unknown_ids := [key for key in requested if key not in matched_ids]:
        raise ValueError(f"No training row has the ID {format_list(unknown_ids)}, so nothing was removed.")
    return np.asarray(metadata.numbers[[*matches]])


def _is_id_collection(rows: Any, ids: RowIds) -> bool:
    """Return whether `rows` holds strings or objects (as an explanation's `ids` do), or is an index or an ID column."""
    values, name = np.asarray([*rows] if isinstance(rows, set | frozenset) else rows), getattr(rows, "name", None)
    is_id_column = name in ("id", "conflicts_with_id", ids.name)
    return values.size > 0 and (values.dtype.kind in "OU" or is_id_column or nw.dependencies.is_pandas_index(rows))


def _is_ambiguous(numbers: Ints, row_numbers: Ints, ids: RowIds) -> bool:
    """Return whether any of `numbers` could be an ID, and would then select other rows than as a row number.

    Any value in the range of the integer IDs could be one: its row may have had no target, or be removed already.
    """
    values, id_row_numbers = ids.values, row_numbers
    if values.dtype == object:
        texts = [id_to_string(value) for value in values.tolist()]
        indices = [index for index, text in enumerate(texts) if re.fullmatch(r"-?[0-9]{1,18}", text)]
        values, id_row_numbers = np.array([int(texts[index]) for index in indices]), row_numbers[indices]
    if not len(values):
        return False
    candidates = numbers[(values.min() <= numbers) & (numbers <= values.max())]
    return not np.array_equal(
        id_row_numbers[np.isin(values, candidates)], np.intersect1d(candidates, row_numbers, True)
    )
