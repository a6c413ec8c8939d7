"""Columns whose cells are vectors: embeddings, and the rows of a sparse matrix. Both are stored as float32."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import polars as pl
import scipy

from nearkin.preprocessing.column_names import get_column_name
from nearkin.preprocessing.column_types.feature import FeatureColumn
from nearkin.preprocessing.feature_extraction.text import MAX_FEATURES, FeatureWeights
from nearkin.preprocessing.parsing.parser import ColumnParser
from nearkin.preprocessing.transform import StateDict, are_valid_indices, validate_state

# The number of leading elements of a vector that are displayed.
PREVIEW_LENGTH = 4

ELEMENT_DTYPE = np.dtype("<f4")
SPARSE_ENTRY_DTYPE = np.dtype([("feature", "<i4"), ("number", ELEMENT_DTYPE)])


@dataclass(frozen=True, eq=False)
class VectorColumn(FeatureColumn):
    """A column whose items are the bytes of vectors with `length` elements."""

    empty_item = b""

    length: int = 0

    @abstractmethod
    def _format_item(self, item: bytes) -> str:
        """Format the first `PREVIEW_LENGTH` elements of `item`."""

    def decode_values(self, values: np.ndarray, training_values: np.ndarray) -> pl.Series:
        items = self.decode_items(values)
        return pl.Series([None if item is None else self._format_item(item) for item in items], dtype=pl.String)

    def to_dict(self) -> StateDict:
        return {"kind": self.kind, "name": self.name, "length": self.length}

    def _to_float32(self, numbers: np.ndarray, get_row_index: Callable[[Any], Any]) -> np.ndarray:
        """Convert `numbers` to finite float32. `get_row_index` maps a flat index to its row, for the error message."""
        with np.errstate(over="ignore"):
            converted = numbers.astype(ELEMENT_DTYPE) + ELEMENT_DTYPE.type(0)  # Adding 0 turns -0.0 into 0.0.
        if not (is_finite := np.isfinite(converted)).all():
            index = is_finite.argmin()
            raise ValueError(
                f"Column {self.name!r} holds {numbers.flat[index]} in row {get_row_index(index)}. Its numbers must all "
                "be present, and below 3e38: NaN and infinity have no distance."
            )
        return converted


class EmbeddingColumn(VectorColumn):
    """Lists or arrays of equal length."""

    kind = "embedding"
    heading = "Embeddings"
    is_dense = True

    @classmethod
    def accepts(cls, parsed: pl.Series) -> bool:
        return len(lengths := _get_list_lengths(parsed)) == 1 and 2 <= lengths[0] <= MAX_FEATURES

    @classmethod
    def fit(cls, parsed: pl.Series, raw: pl.Series, parser: ColumnParser) -> Self:
        return cls(get_column_name(raw), length=_get_list_lengths(parsed)[0])

    def to_values(self, parsed: pl.Series) -> tuple[np.ndarray, Self]:
        items: list[bytes | None] = [None] * len(parsed)
        is_all_nan = parsed.dtype.is_float() and parsed.is_nan().all()
        if len(rows := parsed.is_not_null().arg_true().to_numpy()) and not is_all_nan:
            if (lengths := _get_list_lengths(parsed)) != [self.length]:
                actual = next((f"a list of {length}" for length in lengths if length != self.length), "something else")
                raise ValueError(
                    f"The column {self.name!r} must hold lists of {self.length} numbers, and has {actual}."
                )
            vectors = parsed.drop_nulls().cast(pl.Array(parsed.dtype.inner, self.length)).to_numpy()  # type: ignore[attr-defined]
            is_present = ~np.isnan(vectors).all(axis=1)
            rows, vectors = rows[is_present], vectors[is_present]
            for row, vector in zip(rows, self._to_float32(vectors, lambda i: rows[i // self.length]), strict=True):
                items[row] = vector.tobytes()
        return self.encode_items(items)

    def featurize(self, items: Sequence[bytes]) -> Any:
        data, indptr = np.frombuffer(b"".join(items), ELEMENT_DTYPE), _build_indptr(items, ELEMENT_DTYPE)
        indices = np.tile(np.arange(self.length, dtype=np.int32), len(data) // self.length)
        return scipy.sparse.csr_array((data, indices, indptr), shape=(len(items), self.length))

    def fit_weights(self, matrix: Any, is_supervised: bool) -> FeatureWeights:
        return FeatureWeights.fit_uniform(matrix)

    def _format_item(self, item: bytes) -> str:
        preview = [f"{number:.3g}" for number in np.frombuffer(item, ELEMENT_DTYPE)[:PREVIEW_LENGTH]]
        return _join_preview(preview, self.length, "[]")

    def to_dict(self) -> StateDict:
        items = self.items
        return super().to_dict() | {
            "starts": _build_indptr(items, ELEMENT_DTYPE).astype(np.int64),
            "numbers": np.frombuffer(b"".join(items), ELEMENT_DTYPE),
        }

    @classmethod
    def from_dict(cls, state: StateDict, values: np.ndarray, /) -> Self:
        length, indptr, data = state["length"], state["starts"], np.asarray(state["numbers"], ELEMENT_DTYPE).ravel()
        validate_state(type(length) is int and 2 <= length <= MAX_FEATURES, "invalid embedding length")
        validate_state(np.isin(np.diff(indptr), (0, length)).all() and np.isfinite(data).all(), "invalid embeddings")
        return cls(state["name"], length=length).restore_items(_split_items(data, indptr), values)


class SparseColumn(VectorColumn):
    """The rows of a SciPy sparse matrix, which is then the whole table. An item holds the nonzero entries of a row."""

    kind = "sparse"
    heading = "Sparse"

    @classmethod
    def accepts(cls, parsed: pl.Series) -> bool:
        return False

    def to_values(self, parsed: pl.Series) -> tuple[np.ndarray, Self]:
        raise ValueError("The model was fitted on a sparse matrix. Pass a sparse matrix or an array, in Python.")

    def encode_matrix(self, matrix: Any) -> tuple[np.ndarray, Self]:
        """Return the values of the rows of `matrix`, and this column extended with the unseen rows."""
        if self.length > (max_length := np.iinfo(np.int32).max):
            raise ValueError(f"X has {self.length:,} features, and the limit for sparse rows is {max_length:,}.")
        if matrix.dtype.kind not in "biuf":
            raise ValueError(f"X must hold real numbers, and not {matrix.dtype}. Complex data not supported.")
        csr = scipy.sparse.csr_array(matrix, dtype=np.float64, copy=True)
        csr.sum_duplicates()
        csr.data = self._to_float32(csr.data, lambda index: np.searchsorted(csr.indptr, index, "right") - 1)
        csr.eliminate_zeros()
        return self.encode_items(_split_items(_pack_entries(csr.indices, csr.data), csr.indptr))

    def featurize(self, items: Sequence[bytes]) -> Any:
        entries = np.frombuffer(b"".join(items), SPARSE_ENTRY_DTYPE)
        arrays = entries["number"].copy(), entries["feature"] % MAX_FEATURES, _build_indptr(items, SPARSE_ENTRY_DTYPE)
        return scipy.sparse.csr_array(arrays, shape=(len(items), min(self.length, MAX_FEATURES)))

    def fit_weights(self, matrix: Any, is_supervised: bool) -> FeatureWeights:
        return FeatureWeights.fit_max_abs(matrix)

    def _format_item(self, item: bytes) -> str:
        entries = np.frombuffer(item, SPARSE_ENTRY_DTYPE)
        preview = [f"{feature}: {number:.3g}" for feature, number in entries[:PREVIEW_LENGTH]]
        return _join_preview(preview, len(entries), "{}")

    def to_dict(self) -> StateDict:
        items = self.items
        entries = np.frombuffer(b"".join(items), SPARSE_ENTRY_DTYPE)
        return super().to_dict() | {
            "starts": _build_indptr(items, SPARSE_ENTRY_DTYPE).astype(np.int64),
            "features": entries["feature"],
            "numbers": entries["number"],
        }

    @classmethod
    def from_dict(cls, state: StateDict, values: np.ndarray, /) -> Self:
        length, entries = state["length"], _pack_entries(state["features"], state["numbers"])
        validate_state(type(length) is int and length > 0, "invalid sparse row length")
        validate_state(
            are_valid_indices(entries["feature"], length) and np.isfinite(entries["number"]).all(), "invalid CSR data"
        )
        return cls(state["name"], length=length).restore_items(_split_items(entries, state["starts"]), values)


def _get_list_lengths(parsed: pl.Series) -> list[int]:
    """Return the sorted distinct lengths of the numeric lists in `parsed`, or [] if it has another dtype."""
    if not isinstance(parsed.dtype, pl.List | pl.Array) or not parsed.dtype.inner.is_numeric():
        return []
    lengths = parsed.list.len() if isinstance(parsed.dtype, pl.List) else parsed.arr.len()
    return lengths.drop_nulls().unique().sort().to_list()


def _pack_entries(indices: Any, data: Any) -> np.ndarray:
    entries = np.empty(len(indices), SPARSE_ENTRY_DTYPE)
    entries["feature"], entries["number"] = indices, data
    return entries


def _build_indptr(items: Sequence[bytes], dtype: np.dtype) -> np.ndarray:
    indptr = np.cumsum([0, *map(len, items)]) // dtype.itemsize
    return indptr.astype(np.int32) if indptr[-1] < 2**31 else indptr  # With int64, SciPy would widen the indices too.


def _split_items(array: np.ndarray, indptr: Any) -> list[bytes]:
    """Split `array` at the offsets `indptr`, and return the bytes of each part."""
    validate_state(
        indptr[0] == 0 and indptr[-1] == len(array) and (np.diff(indptr) >= 0).all(), "invalid vector offsets"
    )
    return [array[start:stop].tobytes() for start, stop in pairwise(indptr)]


def _join_preview(preview: list[str], element_count: int, brackets: str) -> str:
    remainder = [f"and {element_count - PREVIEW_LENGTH:,} more"] * (element_count > PREVIEW_LENGTH)
    return brackets[0] + ", ".join(preview + remainder) + brackets[1]
