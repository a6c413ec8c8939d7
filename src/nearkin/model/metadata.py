"""What a model records about its training rows: their source, and how tuning used them."""

from typing import NamedTuple

import numpy as np

from nearkin.neighbors.source import RowIdMap
from nearkin.preprocessing.row_ids import DEFAULT_INDEX_NAME, RowIds, id_to_string
from nearkin.preprocessing.transform import StateDict, validate_state

# The fold index of a row that no fold tests.
NOT_TESTED = -1


class RowMetadata(NamedTuple):
    """The row numbers, line numbers and IDs that locate rows in the user's data."""

    numbers: np.ndarray  # Each row's index in the input, ascending. Rows with no target or no weight are skipped.
    input_row_count: int  # The number of input rows so far, which is the next row number.
    # The 1-based line on which each row starts in its file, or 0 for an added row.
    line_numbers: np.ndarray | None = None
    file_name: str = ""  # The file's name without its directory, since a model may be shared.
    line_unit: str = "line"  # The unit of `line_numbers`.
    ids: RowIds | None = None

    def format_label(self, row_index: int) -> str:
        """Return the ID and line of the row at `row_index` or, if it has neither, its 0-based row number."""
        short_label, line = self.format_short_label(row_index), self.format_line(row_index)
        return short_label if line in ("", short_label) else f"{short_label} ({line})"

    def format_short_label(self, row_index: int) -> str:
        """Return the first that exists of the ID, line and row number of the row at `row_index`."""
        return (
            (self.ids and self.ids.format_row(row_index))
            or self.format_line(row_index)
            or f"row {self.numbers[row_index]}"
        )

    def format_line(self, row_index: int) -> str:
        """Return text such as "line 7" for the row at `row_index`, or "" if it is not from a file."""
        return (
            ""
            if self.line_numbers is None or not self.line_numbers[row_index]
            else f"{self.line_unit} {self.line_numbers[row_index]}"
        )

    def append_rows(self, input_count: int, indices: np.ndarray, ids: RowIds | None) -> RowMetadata:
        """Return a copy with the rows at `indices` of `input_count` new input rows, which have `ids`."""
        id_map = RowIdMap(self.numbers, self.input_row_count).add_rows(input_count, indices)
        line_numbers = None if self.line_numbers is None else np.append(self.line_numbers, np.zeros_like(indices))
        old_ids = self.ids
        if (
            old_ids is None
            and ids is not None
            and line_numbers is None
            and not is_default_index(ids, self.input_row_count)
        ):
            old_ids = ids._replace(
                values=self.numbers if ids.name == DEFAULT_INDEX_NAME else np.full(len(self.numbers), None)
            )
        new_ids = np.full(len(indices), None) if ids is None else ids.values[indices]
        if line_numbers is not None:  # IDs from a file are strings.
            new_ids = np.array([None if value is None else id_to_string(value) for value in new_ids], object)
        ids = old_ids and old_ids.concatenate(new_ids)
        return self._replace(numbers=id_map.row_ids, input_row_count=id_map.next_id, line_numbers=line_numbers, ids=ids)

    def select_rows(self, indices: np.ndarray) -> RowMetadata:
        """Return the metadata of the rows at `indices`, with no data from other rows."""
        line_numbers = None if self.line_numbers is None else self.line_numbers[indices]
        return self._replace(
            numbers=self.numbers[indices], line_numbers=line_numbers, ids=self.ids and self.ids.take(indices)
        )


def create_row_metadata(input_count: int, indices: np.ndarray, ids: RowIds | None) -> RowMetadata:
    """Return the metadata of the rows at `indices` of a model's first `input_count` input rows, which have `ids`."""
    return RowMetadata(indices, input_count, ids=None if ids is None or is_default_index(ids, 0) else ids.take(indices))


def is_default_index(ids: RowIds, start: int) -> bool:
    """Return whether `ids` is an unnamed pandas index that counts up from 0 or from the row number `start`."""
    if not ids.is_index or ids.name != DEFAULT_INDEX_NAME or ids.values.dtype == object:
        return False
    return ids.values[0] in (0, start) and bool((np.diff(ids.values) == 1).all())


class TuningRecord(NamedTuple):
    """The inputs to tuning that are needed to learn and validate a model again without removed rows.

    The defaults are for a model whose file has no record.
    """

    row_count: int  # Only the first `row_count` rows influenced what was learned. Later ones came from `partial_fit`.
    seed: int = 0
    may_rescale: bool = True  # As in `LearningSettings`.
    class_balance: float = 0.0  # The exponent that gave the class factors, or 0 if they do not depend on the rows.
    fold_indices: np.ndarray | None = None  # For each row passed to `fit`, its first test fold. None if shuffled.
    is_ordered: bool = False  # Whether a fold is predicted only from rows with a lower fold index.
    is_temporal: bool = False  # Whether the validation groups are times.

    def select_rows(self, indices: np.ndarray) -> TuningRecord:
        """Return the record of a model that is learned again from the rows at `indices`."""
        old_folds = self.fold_indices
        fold_indices = None if old_folds is None else old_folds[indices[indices < len(old_folds)]]
        return self._replace(row_count=len(indices), fold_indices=fold_indices)

    def to_dict(self) -> StateDict:
        return {
            "row_count": self.row_count,
            "seed": self.seed,
            "may_rescale": self.may_rescale,
            "class_balance": self.class_balance,
            "fold_indices": self.fold_indices,
            "is_ordered": self.is_ordered,
            "in_time": self.is_temporal,
        }

    @classmethod
    def from_dict(cls, saved: StateDict, row_count: int, /) -> TuningRecord:
        indices = None if saved["fold_indices"] is None else np.asarray(saved["fold_indices"], np.int32)
        record = cls(
            row_count=int(saved["row_count"]),
            seed=int(saved["seed"]),
            may_rescale=bool(saved["may_rescale"]),
            class_balance=float(saved["class_balance"]),
            fold_indices=indices,
            is_ordered=bool(saved["is_ordered"]),
            is_temporal=bool(saved["in_time"]),
        )
        is_valid = 0 <= record.row_count <= row_count and 0 <= record.seed < 2**31 and 0 <= record.class_balance <= 1
        validate_state(is_valid, "the tuning record is out of range")
        if indices is not None:
            has_valid_shape = indices.ndim == 1 and len(indices) <= record.row_count
            validate_state(has_valid_shape and bool((indices >= NOT_TESTED).all()), "the fold indices are out of range")
        return record
