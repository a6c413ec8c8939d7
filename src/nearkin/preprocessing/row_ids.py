"""User-facing row IDs, from an ID column or a pandas index. They are never used as features."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from nearkin._logging import truncate_text
from nearkin.preprocessing.column_names import is_counter_name, is_private_name
from nearkin.preprocessing.conversion import format_cell
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.schema_inference import ROW_ID_REASON
from nearkin.preprocessing.transform import StateDict, validate_state

# The name for a pandas index that has none.
DEFAULT_INDEX_NAME = "index"


class RowIds(NamedTuple):
    """One ID per row."""

    name: str  # Of the column or the index.
    values: np.ndarray  # Integers; or objects from `_normalize_id`, with None for a row that has no ID.
    is_index: bool = False

    def take(self, row_indices: np.ndarray) -> RowIds:
        return self._replace(values=self.values[row_indices])

    def concatenate(self, values: np.ndarray) -> RowIds:
        return self._replace(values=np.concatenate([self.values, values])) if len(values) else self

    def format_row(self, row_index: int) -> str | None:
        """Format the ID at `row_index` for display. A number is prefixed with `name`, to tell it from a row number."""
        if (value := self.values[row_index]) is None:
            return None
        text = truncate_text(id_to_string(value))
        return text if any(map(str.isalpha, text)) else f"{truncate_text(self.name)} {text}"

    def to_dict(self) -> StateDict:
        return {"name": self.name, "values": self.values.tolist(), "is_index": self.is_index}

    @classmethod
    def from_dict(cls, state: StateDict, row_count: int) -> RowIds:
        validate_state(
            isinstance(state["values"], list) and len(state["values"]) == row_count, "expected one ID per row"
        )
        return cls(str(state["name"]), to_id_array(state["values"]), bool(state["is_index"]))


def id_to_string(value: Any) -> str:
    """Return the ID `value` as a string, with commas between the levels of a MultiIndex."""
    return ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def to_id_array(cells: list[Any]) -> np.ndarray:
    """Convert `cells` to an int64 array if they fit one, and otherwise to an object array of normalized IDs."""
    cell_types = set(map(type, cells))
    if cell_types == {int} and max(max(cells), -min(cells)) < 2**63:
        return np.array(cells, np.int64)
    return np.fromiter(cells if cell_types <= {str, type(None)} else map(_normalize_id, cells), object, len(cells))


def _normalize_id(cell: Any) -> Any:
    """Convert `cell` to a number, a string, or a tuple for a MultiIndex, which JSON and `DataFrame.loc` accept."""
    if isinstance(cell, tuple | list):
        return tuple(map(_normalize_id, cell))
    if isinstance(cell, int | np.integer):
        return int(cell)
    if isinstance(cell, float) and math.isfinite(cell):
        return int(cell) if cell.is_integer() else float(cell)
    return str(cell) if hasattr(cell, "total_seconds") and cell == cell else format_cell(cell)


def select_id_column(names: Iterable[str]) -> str | None:
    """Return the first of `names`, with row counters last. Phone and account numbers are never selected by default."""
    return min((name for name in names if not is_private_name(name)), key=is_counter_name, default=None)


def find_id_column(dataset: Dataset) -> str | None:
    """Return the name of the dropped column that identifies the rows of `dataset`, if there is one."""
    return select_id_column(name for name, reason in dataset.dropped_columns.items() if reason == ROW_ID_REASON)


def read_index_ids(X: Any) -> RowIds | None:
    """Return the index of `X` as IDs, or None if `X` is not a pandas frame."""
    if not nw.dependencies.is_pandas_like_dataframe(X):
        return None
    name = ", ".join(str(name) for name in X.index.names if name is not None)
    is_integer = isinstance(X.index.dtype, np.dtype) and X.index.dtype.kind == "i"
    values = X.index.to_numpy(np.int64, copy=True) if is_integer else to_id_array(X.index.tolist())
    return RowIds(name or DEFAULT_INDEX_NAME, values, is_index=True)
