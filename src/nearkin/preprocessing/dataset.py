"""A table as a schema and a float64 matrix, independent of any data frame library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from nearkin._logging import format_list
from nearkin.preprocessing.column_names import match_names
from nearkin.preprocessing.column_types import COLUMN_TYPES, Column
from nearkin.preprocessing.column_types.feature import get_feature_columns
from nearkin.preprocessing.transform import StateDict, validate_state

# Beyond this magnitude, a squared difference overflows float64.
MAX_VALUE_MAGNITUDE = 1e150


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset:
    """Training rows or queries, with the `Column` that converted each column. `to_dict` omits `values`."""

    schema: tuple[Column, ...]
    values: np.ndarray  # Rows by columns of float64, with NaN for a missing value.
    has_names: bool  # False if the names are generated, so that queries are matched by position.
    input_names: tuple[str, ...]  # The names of all input columns in order, including the dropped ones.
    dropped_columns: Mapping[str, str] = field(default_factory=dict)  # The reason for dropping each, by column name.
    missing_markers: tuple[str, ...] = ()  # User-defined markers of a missing value, which also apply to queries.
    has_id_column: bool = False  # A dropped column of IDs or names distinguishes equal training rows.
    has_non_string_labels: bool = False  # The columns had labels, such as 0 and 1 or 2023 and 2024, but none was text.

    def __len__(self) -> int:
        return len(self.values)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.schema)

    def take(self, row_indices: np.ndarray | slice) -> Self:
        """Return the rows at `row_indices`, with the same schema."""
        return replace(self, values=self.values[row_indices])

    def subset_and_prune(self, row_indices: np.ndarray) -> Self:
        """Return the rows at `row_indices`, and erase the categories and texts that only other rows had."""
        values = self.values[row_indices]
        schema = tuple(column.prune_unused(used) for column, used in zip(self.schema, values.T, strict=True))
        return replace(self, schema=schema, values=values)

    def concatenate(self, added: Dataset) -> Self:
        """Return these rows and the `added` rows, which were read as queries and may have new categories and texts."""
        values = np.concatenate([self.values, added.values])
        schema = [new if new.is_nominal else old for old, new in zip(self.schema, added.schema, strict=True)]
        for column_index, column in get_feature_columns(added).items():
            schema[column_index] = column.prune_unused(values[:, column_index])
        return replace(self, schema=tuple(schema), values=values)

    def find_encoded_columns(self, encoding: type) -> np.ndarray:
        """Return the indices of the columns that use `encoding`."""
        return np.flatnonzero([column.encoding is encoding for column in self.schema])

    def match_by_name(self, names: Sequence[str], source: str, allow_absent: bool = False) -> list[Any]:
        """Return the index of each column in `names`, the header of the query table that errors call `source`.

        An absent column raises ValueError, or has the index None if `allow_absent` is true.
        """
        indices = match_names(self.names, names)
        if None in indices and not allow_absent:
            absent = (repr(name) for name, index in zip(self.names, indices, strict=True) if index is None)
            raise ValueError(f"{source} lacks the column {format_list(absent)}, which rows are compared by.")
        return indices

    def match_by_position(self, column_count: int, target_index: int | None = None) -> list[int] | None:
        """Return the index of each column in a table of `column_count` unnamed columns, or None if they do not match.

        The table may have only the used columns, all input columns, or those and the target at `target_index`.
        """
        if column_count == len(self.schema):
            return list(range(column_count))
        names: list[str | None] = [*self.input_names]
        if column_count > len(names) and target_index is not None:
            names.insert(target_index, None)
        if column_count != len(names):
            return None
        return [index for index, name in enumerate(names) if name is not None and name not in self.dropped_columns]

    def validate_magnitude(self) -> Self:
        """Return this dataset, or raise ValueError if a value exceeds `MAX_VALUE_MAGNITUDE`."""
        values = self.values
        if values.size and max(np.fmax.reduce(values, None), -np.fmin.reduce(values, None)) > MAX_VALUE_MAGNITUDE:
            row, column = np.argwhere(np.abs(values) > MAX_VALUE_MAGNITUDE)[0]
            raise ValueError(
                f"Column {self.names[column]!r} holds {values[row, column]} in row {row}. Infinity and numbers "
                f"beyond {MAX_VALUE_MAGNITUDE:g} have no distance: correct the cell or leave it empty."
            )
        return self

    def to_dict(self) -> StateDict:
        return {
            "columns": [column.to_dict() for column in self.schema],
            "named": self.has_names,
            "layout": self.input_names,
            "left_out": self.dropped_columns,
            "missing": self.missing_markers,
            "are_identified": self.has_id_column,
            "has_non_string_labels": self.has_non_string_labels,
        }

    @classmethod
    def from_dict(cls, state: StateDict, values: np.ndarray, /) -> Self:
        type_by_kind = {column_type.kind: column_type for column_type in COLUMN_TYPES}
        pairs = zip(state["columns"], values.T, strict=True)
        schema = tuple(type_by_kind[entry["kind"]].from_dict(entry, column_values) for entry, column_values in pairs)
        names, dropped, markers = tuple(state["layout"]), dict(state["left_out"]), tuple(state["missing"])
        validate_state(
            all(isinstance(text, str) for text in (*names, *dropped.values(), *markers)), "a name is not a string"
        )
        dataset = cls(
            schema=schema,
            values=values,
            has_names=bool(state["named"]),
            input_names=names,
            dropped_columns=dropped,
            missing_markers=markers,
            has_id_column=bool(state["are_identified"]),
            has_non_string_labels=bool(state.get("has_non_string_labels")),
        )
        validate_state(
            tuple(name for name in names if name not in dropped) == dataset.names, "inconsistent column names"
        )
        return dataset.validate_magnitude()
